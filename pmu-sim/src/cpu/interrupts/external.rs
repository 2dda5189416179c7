//! PMIs for an APIC that belongs to an emulator.
//!
//! The emulator can tell the state of its LVT entry only now and then, so the simulator's copy may be
//! out of date. A PMI therefore waits in front of the entry until the emulator takes it.

use super::MASKED;
use crate::cpu::Cpu;

#[derive(Default)]
pub(super) struct ExternalApic {
    /// The status bits whose PMI has not reached the LVT entry yet.
    pub(super) requested: u64,
    pub(super) has_pmi: bool,
}

impl Cpu {
    pub(crate) fn use_external_apic(&mut self) {
        self.lines.external = Some(ExternalApic::default());
    }

    /// Whether a PMI would follow from a write to the emulator's LVT entry alone.
    pub(crate) fn watches_external_lvt(&self) -> bool {
        self.lines.external.is_some() && self.lines.lvt & MASKED != 0 && self.is_early_to_unmask()
    }

    pub(crate) fn has_external_pmi(&self) -> bool {
        self.lines.external.as_ref().is_some_and(|apic| apic.has_pmi)
    }

    /// Takes the waiting PMI, if any, to the LVT entry as it was last set. Returns whether there was one.
    pub(crate) fn take_external_pmi(&mut self) -> bool {
        let lines = &mut self.lines;
        let Some(apic) = lines.external.as_mut().filter(|apic| apic.has_pmi) else { return false };
        let requested = core::mem::take(apic).requested;
        if lines.lvt & MASKED != 0 {
            self.truth.dropped_pmis += 1;
        } else {
            lines.requested |= requested;
            lines.lvt |= MASKED;
            self.truth.pmis += 1;
        }
        true
    }
}
