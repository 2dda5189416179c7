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
    /// The same while it keeps a call stack of ring 0, which the handler must stop; else 0.
    control_in_handler: AtomicU32,
    /// What it records in the upper half, and what a snapshot shows of that in the lower.
    filters: AtomicU32,
    /// How many are being taken. An NMI can take one in the middle of another.
    under_way: AtomicU32,
    /// What the driver wanted meanwhile: `CHANGED`, and a filter or else zeros to stop.
    postponed: AtomicU32,
}

/// An LBR that has been stopped, and the value that its control register had.
pub(super) struct Stopped {
    control: u32,
    found: u64,
}

const CHANGED: u32 = 1 << 16;

const fn filter_of(bits: u32) -> BranchFilter {
    BranchFilter::from_bits(bits as u16)
}

impl Snapshots {
    pub(super) const fn new() -> Self {
        Self {
            control: AtomicU32::new(0),
            control_in_handler: AtomicU32::new(0),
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
        let is_kernel_stack = recorded.contains(BranchFilter::CALL_STACK | BranchFilter::KERNEL);
        self.control_in_handler.store(if is_kernel_stack { control } else { 0 }, Relaxed);
    }

    /// Stops the LBR for the handler if its calls would go into it. Returns what to resume with.
    #[inline(always)]
    pub(super) fn stop_for_handler<H: Hardware>(&self, hardware: &H) -> Option<Stopped> {
        self.stop(hardware, self.control_in_handler.load(Relaxed))
    }

    /// It must be [resumed](Self::resume) in the same function. A call stack would otherwise keep
    /// calls that have returned, or lose some that have not.
    #[inline(always)]
    fn stop<H: Hardware>(&self, hardware: &H, control: u32) -> Option<Stopped> {
        if control == 0 {
            core::hint::cold_path();
            return None;
        }
        self.under_way.fetch_add(1, SeqCst);
        // SAFETY: the driver has been recording through this register.
        let found = unsafe { hardware.rdmsr(control) };
        // SAFETY: as above, and only its enable bit changes.
        unsafe { hardware.wrmsr(control, found & !1) };
        Some(Stopped { control, found })
    }

    #[inline(always)]
    pub(super) fn resume<H: Hardware>(&self, installed: &Installed<H>, stopped: Stopped) {
        if self.postponed.load(SeqCst) == 0 {
            // SAFETY: the register had this value a moment ago.
            unsafe { installed.hardware.wrmsr(stopped.control, stopped.found) };
        }
        if self.under_way.fetch_sub(1, SeqCst) == 1
            && let postponed @ CHANGED.. = self.postponed.swap(0, SeqCst)
            && let Some((unit, setup)) = installed.units.lbr.get().zip(installed.setup.lbr.get())
        {
            let filter = Some(filter_of(postponed)).filter(|filter| !filter.is_empty());
            (unit.run)(&LbrRegisters { hardware: &installed.hardware, lbr: &setup.lbr }, filter);
        }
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
    /// Starts the LBR again, which a debug exception stops. Call it at the end of the #DB handler, if
    /// the kernel has breakpoints or takes single steps. With the LBR off, it touches no MSR.
    pub fn after_debug_exception(&self) {
        let control = self.snapshots.control.load(Relaxed);
        if let Ok(hardware) = self.hardware()
            && control != 0
            && !self.snapshots.is_under_way()
        {
            // SAFETY: the driver has been recording through this register, and only its enable bit
            // changes.
            unsafe { hardware.wrmsr(control, hardware.rdmsr(control) | 1) };
        }
    }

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
                let stopped =
                    self.snapshots.stop(hardware, self.snapshots.control.load(Relaxed))?;
                let snapshot = read(installed, self.snapshots.filters.load(Relaxed));
                self.snapshots.resume(installed, stopped);
                snapshot
            },
        )
    }
}

#[inline(never)]
fn read<H: Hardware>(installed: &Installed<H>, filters: u32) -> Option<BranchSnapshot> {
    let Installed { hardware, setup, .. } = installed;
    let registers = LbrRegisters { hardware, lbr: &setup.lbr.get()?.lbr };
    let (wanted, recorded) = (filter_of(filters), filter_of(filters >> 16));
    let sieve = Sieve { wanted, recorded, may_see_kernel: true, options: &setup.options };

    let mut snapshot = BranchSnapshot { entries: [BranchEntry::new(0, 0); _], len: 0 };
    let entries = registers.entries().filter_map(|entry| sieve.pass(entry));
    snapshot.len = snapshot.entries.iter_mut().zip(entries).map(|(to, from)| *to = from).count();
    Some(snapshot)
}
