//! Linux's own driver and perf's decoder as judges of Intel PT.

use super::console::{Console, releases_and_cpus};
use super::distribution::Linux;

/// The addresses of the instructions of `programs/calls.s`, in the order in which they run.
pub(super) fn instructions_of_calls() -> Vec<String> {
    let mut offsets = vec![0x00];
    for depth in (1..=10).rev().map(|turn| 30 * turn) {
        offsets.extend([0x05, 0x08]);
        offsets.extend([0x2A, 0x2E, 0x30, 0x32].repeat(depth - 1));
        offsets.extend([0x2A, 0x2E, 0x30]);
        offsets.extend([0x37, 0x3B].repeat(depth));
        offsets.extend([0x0D, 0x14, 0x3C, 0x43, 0x45, 0x16, 0x1B, 0x1D, 0x1F]);
    }
    offsets.extend([0x21, 0x26, 0x28]);
    offsets.iter().map(|offset| format!("{:x}", 0x40_1000 + offset)).collect()
}

#[test]
#[ignore = "needs qemu-system-x86, gcc, and apt for Debian's kernel"]
fn perf_decodes_exactly_what_ran_in_either_ring() {
    for (release, cpu) in releases_and_cpus("6.1", "skylake") {
        let linux = Linux::new(&release, "tracing")
            .with_program("calls.s", &[])
            .with_program("loop.s", &[]);
        let linux = linux.with_program("ptwrite.s", &[]).with_program("repeat.s", &[]);
        let console = Console::with_vpmu_if_asked(&linux, "nmi_watchdog=0", &["--cpu", &cpu]);
        let expected = instructions_of_calls();
        assert_eq!(console.counts("counted"), [expected.len() as u64]);
        assert!(console.results("decoded").flat_map(str::split_whitespace).eq(&expected));
        assert_eq!(console.tallies("filtered"), [(10, "40103c"), (10, "401043"), (10, "401045")]);

        // Each iteration of a REP takes a nanosecond, by the trace's clock as by the guest's.
        let times = console.counts("times");
        let [first, .., last] = times[..] else { panic!() };
        // There are six jumps. One more branch is an interrupt, whose handler takes its own time.
        let most = if times.len() == 6 { 110_000 } else { 1_000_000 };
        assert!((59_000..most).contains(&(last - first)), "{times:?}");

        let [(turns, "401007 => 401005"), (1, "401010 => 0")] = console.tallies("snapshot")[..]
        else {
            panic!("the snapshot is not the end of the loop");
        };
        assert!((100_000..6 * 65_536).contains(&turns), "{turns} turns");
        let [before, after] = console.counts("pmis")[..] else { panic!() };
        assert!(after - before >= 2, "{before} and {after} PMIs");
        assert_eq!(console.tallies("long"), [(19, "401005"), (1, "401010")]);

        // Each call has been made once in each process, at another address. An error would be a line too.
        let starts = console.tallies("starts");
        let is_call =
            |(count, ip): &(u64, &str)| *count == 1 && u64::from_str_radix(ip, 16).is_ok();
        assert!(starts.len() >= 2 && starts.len().is_multiple_of(2) && starts.iter().all(is_call));
        let symbols = Vec::from_iter(console.tallies("both-rings").into_iter().map(|it| it.1));
        assert_eq!(
            symbols,
            ["__switch_to", "asm_exc_page_fault", "asm_sysvec_apic_timer_interrupt", "leaf"]
        );
        let payloads = Vec::from_iter(console.results("ptwrite"));
        let has_ptwrite = !["skylake", "icelake"].contains(&&*cpu);
        assert_eq!(payloads, if has_ptwrite { &["0x1122334455667788", "0x4d2"][..] } else { &[] });
    }
}
