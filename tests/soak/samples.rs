//! What must be true of an event's samples, once it is closed.

use crate::accounts::assert_samples_add_up;
use crate::coverage::Coverage;
use crate::events::{CALLBACKS, What};
use crate::ledger::Entry;
use crate::tenant::GUEST_PAGES;
use crate::workload::{Workload, data_of, program_at};
use pmu_core::{BranchEntry, Details, Interrupted, Ring, Sample, SampleFlags};
use pmu_core::{Sampling, Totals};

/// The most events by which an erratum's shortest period can put an overflow off.
pub(crate) const LONGEST_DELAY: u64 = 128;
pub(crate) const PAGE_SIZE: u64 = 4096;
/// Where an SMI runs. It is in ring 0, though a PEBS record does not say so.
const FIRMWARE: std::ops::Range<u64> = 0x3_8000..0xA_0000;

/// The kernel's unwinder.
pub(crate) fn unwind(state: &Interrupted, frame: &mut dyn FnMut(u64) -> bool) {
    _ = frame(state.ip + 1) && frame(state.ip + 2);
}

fn is_kernels(address: u64) -> bool {
    address >> 63 == 1
}

pub(crate) fn check(entry: &Entry, totals: &Totals, workload: &Workload, coverage: &mut Coverage) {
    let (Totals { count, samples, .. }, wanted) = (*totals, entry.wanted);
    let case = (wanted, totals);
    assert_samples_add_up(totals, entry.samples.len() as u64, case);
    match wanted.event.sampling() {
        Sampling::Period(period) => assert_eq!(samples.overflows, count.raw() / period, "{case:?}"),
        Sampling::Frequency(_) => {}
        _ => assert_eq!(samples.overflows, 0, "{case:?}"),
    }
    if wanted.has_callback {
        let calls = CALLBACKS.with_borrow(|all| all.iter().filter(|id| **id == entry.id).count());
        let possible = samples.kept + samples.dropped..=samples.overflows;
        assert!(possible.contains(&(calls as u64)), "{calls} callbacks: {case:?}");
    }
    assert!(entry.samples.is_sorted_by_key(|(sample, _)| sample.count), "{case:?}");
    for (sample, details) in &entry.samples {
        assert!(sample.count <= count.raw(), "{sample:?}: {case:?}");
        check_place(entry, sample);
        if sample.flags.contains(SampleFlags::EXACT_IP) && samples.collisions == 0 {
            check_cause(entry, sample, coverage);
        }
        check_details(entry, sample, details, coverage);
        check_branches(details.branches(), workload, coverage);
    }
    coverage.note("samples kept", samples.kept);
    coverage.note("samples dropped", samples.dropped);
    coverage.note("samples lost", samples.lost);
    coverage.note("throttles", samples.throttled);
}

/// A sample shows only code that its event's owner may see.
fn check_place(entry: &Entry, sample: &Sample) {
    let (wanted, is_guests) = (entry.wanted, sample.flags.contains(SampleFlags::GUEST));
    let case = (sample, wanted);
    assert_eq!(sample.task.map(|task| task as usize), entry.task, "{case:?}");
    assert!(if is_guests { wanted.in_guests } else { wanted.in_host }, "{case:?}");
    let Some(Interrupted { ip, ring, .. }) = sample.interrupted else {
        return assert!(sample.flags.intersects(SampleFlags::LATE | SampleFlags::SCRUBBED));
    };
    if ring == Ring::Kernel || is_kernels(ip) {
        assert!(wanted.may_see_kernel(), "{case:?}");
    } else if FIRMWARE.contains(&ip) {
        assert!(wanted.event.counts_kernel(), "{case:?}");
    } else if is_guests {
        assert!(GUEST_PAGES.contains(&(ip & !0xFFF)), "{case:?}");
    } else {
        assert!(program_at(ip).is_some_and(|program| entry.is_here(program)), "{case:?}");
    }
}

/// A precise sample at a count of n has the address of the nth thing that was counted.
fn check_cause(entry: &Entry, sample: &Sample, coverage: &mut Coverage) {
    let (ip, case) = (sample.interrupted.map(|state| state.ip), (sample, entry.wanted));
    if let Some(&cause) = entry.causes.get(sample.count as usize - 1) {
        assert_eq!(ip, Some(cause), "{case:?}");
        coverage.note("precise addresses", true);
    }
    if let Some(access) = sample.access.filter(|_| entry.wanted.what == What::Loads) {
        assert_eq!(access.address, ip.map(data_of), "{case:?}");
    }
}

fn check_details(entry: &Entry, sample: &Sample, details: &Details, coverage: &mut Coverage) {
    let (event, case) = (entry.wanted.event, (sample, details, entry.wanted));
    let host_state = sample.interrupted.filter(|state| !state.is_guest);
    let has_size = event.has_code_page_size() && host_state.is_some();
    assert_eq!(sample.code_page_size, if has_size { PAGE_SIZE } else { 0 }, "{case:?}");
    assert!(event.branch_filter().is_some() || details.branches().len() == 0, "{case:?}");
    let ends = details.branches().flat_map(|branch| [branch.from, branch.to]);
    for address in ends.chain(details.stack().iter().copied()) {
        assert!(entry.wanted.may_see_kernel() || !is_kernels(address), "{case:?}");
        assert!(program_at(address).is_none_or(|program| entry.is_here(program)), "{case:?}");
    }
    let may_lack_stack = SampleFlags::STACK_CUT_SHORT | SampleFlags::PRECISE;
    match host_state.filter(|_| event.has_stack()) {
        Some(_) if sample.flags.intersects(may_lack_stack) => {}
        Some(Interrupted { ip, .. }) => {
            assert_eq!(details.stack(), [ip + 1, ip + 2], "{case:?}");
            coverage.note("call stacks", true);
        }
        None => assert_eq!(details.stack(), [], "{case:?}"),
    }
}

/// Each branch within user code is one that the host has run, and never a guest's.
pub(crate) fn check_branches(
    branches: impl Iterator<Item = BranchEntry>,
    workload: &Workload,
    coverage: &mut Coverage,
) {
    let mut checked = 0u64;
    for BranchEntry { from, to, .. } in branches.filter(|it| !is_kernels(it.from | it.to)) {
        assert!(workload.branches.contains(&(from, to)), "{from:#x} -> {to:#x} never ran");
        checked += 1;
    }
    coverage.note("branches", checked);
}
