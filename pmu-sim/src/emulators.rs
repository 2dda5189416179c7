//! What an emulator of whole machines needs, to run ahead of the simulator and catch up in bulk.

use crate::simulator::Simulator;
use pmu_core::Interrupted;

/// What the PMU wants to know of the code that runs next. It holds until an MSR is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outlook {
    /// Whether a counter is running.
    pub counts: bool,
    /// Whether the LBRs are recording.
    pub records_branches: bool,
    /// Whether a counter detects edges, and so depends on the order of instructions.
    pub minds_order: bool,
    /// No fewer instructions than this can make a counter request a PMI, if each takes one cycle
    /// and misses nowhere.
    pub instructions_to_pmi: u64,
}

impl Simulator {
    /// See [`Outlook`].
    #[doc(hidden)]
    pub fn outlook(&self) -> Outlook {
        self.with(|cpu| {
            let [counts, records_branches, minds_order] = cpu.interests();
            let instructions_to_pmi = cpu.instructions_to_pmi();
            Outlook { counts, records_branches, minds_order, instructions_to_pmi }
        })
    }

    /// Shows the LBRs an interrupt or an exception that did not come from the simulator. No
    /// instruction retires.
    #[doc(hidden)]
    pub fn divert(&self, from: Interrupted, to: Interrupted) {
        self.with(|cpu| cpu.record_interrupt(from, to));
    }
}
