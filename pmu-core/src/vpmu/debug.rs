//! The bits of a guest's IA32_DEBUGCTL and IA32_LBR_CTL that a debug exception clears.

use super::Vpmu;
use super::entry::{Entry, GUEST_DEBUGCTL, GUEST_LBR_CTL};
use crate::cpu::discovery::Capabilities;
use crate::hw::msr::debugctl;
use crate::util::bits::when;

const CLEARED_BY_DEBUG_EXCEPTION: u64 = debugctl::LBR | debugctl::BTF;
const LBR_ENABLE: u64 = 1;

/// Those of the bits that the last VM entry set.
#[derive(Clone, Copy, Default)]
pub(super) struct Loaded {
    debugctl: u64,
    lbr_control: u64,
    /// Whether a PMI clears the LBR bit too, as the freeze does before version 4.
    has_legacy_freeze: bool,
}

impl Loaded {
    pub(super) fn by(entry: &Entry, on: &Capabilities) -> Self {
        Self {
            debugctl: entry.debugctl & CLEARED_BY_DEBUG_EXCEPTION,
            lbr_control: entry.lbr_control.unwrap_or(0) & LBR_ENABLE,
            has_legacy_freeze: on.version() < 4
                && entry.debugctl & debugctl::FREEZE_LBRS_ON_PMI != 0,
        }
    }
}

impl Vpmu {
    /// Takes over what the processor has changed in the guest's IA32_DEBUGCTL and IA32_LBR_CTL. Call
    /// it right after [`exit`](Self::exit), with a function that runs VMREAD on a field's encoding.
    /// That is called only while the guest has BTF or its LBR on.
    pub fn read_back(&mut self, mut vmread: impl FnMut(u32) -> u64) {
        let loaded = core::mem::take(&mut self.loaded);
        if loaded.debugctl != 0 {
            // The PMI may have been the host's. For one of the guest's, the exit has done the freeze.
            let by_freeze = when(loaded.has_legacy_freeze && self.context.has_pmi, debugctl::LBR);
            let cleared = loaded.debugctl & !vmread(GUEST_DEBUGCTL);
            let is_exception = cleared & !by_freeze != 0;
            self.registers.debugctl &= !when(is_exception, CLEARED_BY_DEBUG_EXCEPTION);
        }
        if loaded.lbr_control != 0 && vmread(GUEST_LBR_CTL) & LBR_ENABLE == 0 {
            self.registers.branches.control &= !LBR_ENABLE;
        }
    }

    /// Clears BTF and stops the LBR, as a debug exception does. Call it when the hypervisor injects
    /// one, since the processor does not do so then.
    pub fn debug_exception(&mut self) {
        self.registers.debugctl &= !CLEARED_BY_DEBUG_EXCEPTION;
        if self.policy.lbr.is_some_and(|lbr| lbr.is_architectural()) {
            self.registers.branches.control &= !LBR_ENABLE;
        }
    }
}
