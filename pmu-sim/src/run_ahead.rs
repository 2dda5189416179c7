//! What a source of instructions needs in order to run ahead of the simulator, and catch up in bulk.

use crate::simulator::Simulator;
use pmu_core::Interrupted;

/// How far code may run before the simulator has to see it. This holds until an MSR is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunAhead {
    /// Whether a counter is enabled.
    pub counts: bool,
    /// Whether the LBR is recording.
    pub records_branches: bool,
    /// A lower bound on the instructions until a counter requests a PMI. It assumes that the model
    /// is off, so that each instruction takes one cycle and has no miss.
    pub instructions_to_pmi: u64,
}

impl RunAhead {
    /// Whether the PMU observes the code at all. If not, the source need not report it.
    pub fn is_observed(&self) -> bool {
        self.counts || self.records_branches
    }
}

impl Simulator {
    /// See [`RunAhead`].
    #[doc(hidden)]
    pub fn run_ahead(&self) -> RunAhead {
        self.with(|cpu| RunAhead {
            counts: cpu.is_counting(),
            records_branches: cpu.is_recording_branches(),
            instructions_to_pmi: cpu.instructions_to_pmi(),
        })
    }

    /// Shows the LBR an interrupt or an exception that did not come from the simulator. No
    /// instruction retires.
    #[doc(hidden)]
    pub fn record_interrupt(&self, from: Interrupted, to: Interrupted) {
        self.with(|cpu| cpu.record_interrupt(from, to));
    }
}
