//! What a guest asks of the driver for one run, and what it gets back.

use crate::bits::when;
use crate::counter::{Counter, CounterSet};
use crate::discovery::SLOTS_COUNTER;
use crate::event::needs::Needs;
use crate::msr::global;
use crate::schedule::Place;
use core::sync::atomic::{AtomicU64, Ordering};
use heapless::Vec;

/// As many as have addresses below version 6.
const MOST_LODGERS: usize = 17;

/// One of a guest's counters.
#[derive(Clone, Copy)]
pub(crate) struct Lodger {
    /// The guest's name for it.
    pub(crate) name: Counter,
    /// What it needs in order to count. Without, it only wants its value on its own counter.
    pub(crate) needs: Option<Needs>,
    /// Its ring and interrupt bits. The driver adds the rest.
    pub(crate) selector: u64,
    /// Its value at the entry, and after the exit its new one.
    pub(crate) value: u64,
    pub(crate) has_overflowed: bool,
    pub(crate) place: Option<Place>,
    /// What its counter was loaded with.
    pub(super) raw: u64,
}

impl Lodger {
    pub(crate) const fn new(
        name: Counter,
        needs: Option<Needs>,
        selector: u64,
        value: u64,
    ) -> Self {
        Self { name, needs, selector, value, has_overflowed: false, place: None, raw: 0 }
    }
}

#[derive(Default)]
pub(crate) struct Loan {
    pub(crate) lodgers: Vec<Lodger, MOST_LODGERS>,
    /// Whether each lodger is on the counter of its own name, where the guest can reach it. The
    /// driver clears this if it needs some for itself.
    pub(crate) is_direct: bool,
    /// The value of PERF_METRICS, if that is wanted, and whether it is to count.
    pub(crate) metrics: Option<u64>,
    pub(crate) runs_metrics: bool,
    pub(crate) takes_lbr: bool,
    /// What names the guest's entries in an LBR, or 0, and whether this one still held them.
    pub(crate) lbr_ticket: u64,
    pub(crate) is_lbr_loaded: bool,
    /// Whether the processor may freeze the counters for the guest.
    pub(crate) can_freeze: bool,
    /// Whether the VM entry must keep the freeze in SMM.
    pub(crate) freezes_in_smm: bool,
    /// Whether the counters ran in SMM during the run, and whether one overflowed.
    pub(crate) has_smi: bool,
    pub(crate) has_pmi: bool,
    /// GLOBAL_CTRL from the VM entry on, and from the VM exit on.
    pub(crate) guest_control: u64,
    pub(crate) host_control: u64,
    pub(crate) entered_at: u64,
    pub(crate) exited_at: u64,
    /// The guest's bits of GLOBAL_STATUS, by the processor's numbers.
    pub(crate) status: u64,
}

impl Loan {
    /// The lodgers that should count, and have no counter.
    pub(crate) fn unbacked(&self) -> CounterSet {
        let homeless = self.lodgers.iter().filter(|it| it.needs.is_some() && it.place.is_none());
        homeless.fold(CounterSet::EMPTY, |set, lodger| set | lodger.name.only())
    }

    pub(super) fn placed(&self) -> impl Iterator<Item = (&Lodger, Counter)> {
        self.lodgers.iter().filter_map(|lodger| Some((lodger, lodger.place?.counter?)))
    }

    pub(super) fn has_metrics(&self) -> bool {
        self.metrics.is_some() && self.placed().any(|(lodger, _)| lodger.name == SLOTS_COUNTER)
    }

    pub(super) fn has_anything(&self) -> bool {
        self.takes_lbr || self.placed().next().is_some()
    }

    pub(super) fn running_bits(&self) -> u64 {
        let counting = self.placed().filter(|(lodger, _)| lodger.needs.is_some());
        let metrics = when(self.runs_metrics && self.has_metrics(), global::METRICS);
        counting.fold(metrics, |bits, (_, counter)| bits | counter.global_bit())
    }
}

/// A number that no other load of an LBR gets, on any CPU.
pub(super) fn new_ticket() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
