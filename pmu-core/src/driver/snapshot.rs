//! The last branches at any moment: "how did I get here?".
//!
//! Each branch that is taken before the LBR stops overwrites an entry, so the way there is inlined
//! and straight. It does not go through the gate, and works from an NMI or a callback too.

use super::{Installed, Pmu};
use crate::hardware::Hardware;
use crate::lbr::{BranchEntry, BranchFilter, Lbr, LbrRegisters, Sieve};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

/// The branches that led to a [`Pmu::snapshot_branches`].
#[derive(Clone, Debug)]
pub struct BranchSnapshot {
    entries: [BranchEntry; BranchEntry::MAX],
    len: usize,
}

impl BranchSnapshot {
    /// The branches, newest first.
    pub fn entries(&self) -> &[BranchEntry] {
        self.entries.get(..self.len).unwrap_or_default()
    }
}

/// What snapshots and the driver tell each other.
pub(super) struct Snapshots {
    /// The register whose bit 0 makes the LBR record; 0 while it is off.
    control: AtomicU32,
    /// What it records in the upper half, and what a snapshot shows of that in the lower.
    filters: AtomicU32,
    /// How many are being taken. An NMI can take one in the middle of another.
    under_way: AtomicU32,
    /// What the driver wanted meanwhile: `CHANGED`, and a filter or else zeros to stop.
    postponed: AtomicU32,
}

const CHANGED: u32 = 1 << 16;

impl Snapshots {
    pub(super) const fn new() -> Self {
        Self {
            control: AtomicU32::new(0),
            filters: AtomicU32::new(0),
            under_way: AtomicU32::new(0),
            postponed: AtomicU32::new(0),
        }
    }

    /// Says what the LBR is recording. If nothing is `wanted` of it, a snapshot shows all.
    pub(super) fn offer(&self, lbr: &Lbr, recorded: Option<BranchFilter>, wanted: BranchFilter) {
        let control = recorded.map_or(0, |_| lbr.control());
        let recorded = recorded.unwrap_or(BranchFilter::empty());
        let wanted = if wanted.is_empty() { recorded } else { wanted };
        self.filters.store(u32::from(recorded.bits()) << 16 | u32::from(wanted.bits()), Relaxed);
        self.control.store(control, Relaxed);
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.under_way.load(SeqCst) != 0
    }

    /// Starts or stops the LBR. Under a snapshot it stays stopped, and that starts it afterwards.
    pub(super) fn run<H: Hardware>(&self, lbr: &LbrRegisters<'_, H>, filter: Option<BranchFilter>) {
        if self.is_under_way() {
            self.postponed.store(CHANGED | filter.map_or(0, |it| it.bits().into()), SeqCst);
            lbr.run(None);
        } else {
            lbr.run(filter);
        }
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// The last branches before this call, or `None` if none are being
    /// [recorded](Self::record_branches). Recording goes on afterwards as it was.
    ///
    /// It is for a tracepoint, a failed assertion or a panic, and may be called from anywhere on
    /// this CPU. In an optimised build it takes no branch before the LBR has stopped, so the newest
    /// entry is the caller's own.
    #[inline(always)]
    pub fn snapshot_branches(&self) -> Option<BranchSnapshot> {
        let Some(installed) = self.installed.get() else {
            core::hint::cold_path();
            return None;
        };
        let hardware = &installed.hardware;
        hardware.without_interrupts(
            #[inline(always)]
            || {
                let control = self.snapshots.control.load(Relaxed);
                if control == 0 {
                    core::hint::cold_path();
                    return None;
                }
                self.snapshots.under_way.fetch_add(1, SeqCst);
                // SAFETY: the driver has been recording through this register, and only its enable
                // bit changes.
                let found = unsafe { hardware.rdmsr(control) };
                // SAFETY: as above.
                unsafe { hardware.wrmsr(control, found & !1) };
                finish(installed, &self.snapshots, control, found)
            },
        )
    }
}

/// Reads the stopped LBR, and puts back the value that was `found` in its `control` register.
#[inline(never)]
fn finish<H: Hardware>(
    Installed { hardware, setup, .. }: &Installed<H>,
    snapshots: &Snapshots,
    control: u32,
    found: u64,
) -> Option<BranchSnapshot> {
    let registers = LbrRegisters { hardware, lbr: &setup.lbr.get()?.lbr };
    let filter = |bits: u32| BranchFilter::from_bits_retain(bits as u16);
    let filters = snapshots.filters.load(Relaxed);
    let (wanted, recorded) = (filter(filters), filter(filters >> 16));
    let sieve = Sieve { wanted, recorded, may_see_kernel: true, options: &setup.options };

    let mut snapshot = BranchSnapshot { entries: [BranchEntry::new(0, 0); _], len: 0 };
    let entries = registers.entries().filter_map(|entry| sieve.pass(entry));
    snapshot.len = snapshot.entries.iter_mut().zip(entries).map(|(to, from)| *to = from).count();

    if snapshots.postponed.load(SeqCst) == 0 {
        // SAFETY: the register had this value a moment ago.
        unsafe { hardware.wrmsr(control, found) };
    }
    if snapshots.under_way.fetch_sub(1, SeqCst) == 1
        && let postponed @ CHANGED.. = snapshots.postponed.swap(0, SeqCst)
    {
        registers.run(Some(filter(postponed)).filter(|filter| !filter.is_empty()));
    }
    Some(snapshot)
}
