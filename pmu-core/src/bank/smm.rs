//! Keeping system-management mode (SMM) out of the counts.
//!
//! With IA32_DEBUGCTL.FREEZE_WHILE_SMM, an SMI clears IA32_PERF_GLOBAL_CTRL, and RSM then sets all
//! of its bits. So a counter that has a selector can be started by any SMI. Without that freeze,
//! MSR_SMI_COUNT tells which counts firmware has added to.

use super::Bank;
use crate::bits::when;
use crate::hardware::Hardware;
use crate::model::Microarch;
use crate::msr::{self, debugctl};

/// How SMM is dealt with on one CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Smm {
    /// It is counted: by choice, or because the processor neither freezes nor counts SMIs.
    Counted,
    /// The counters freeze.
    Frozen,
    /// A VM exit has cleared the freeze bit. It is set again before a counter starts.
    ClearedByExit,
    /// It is counted against the kernel's will, and MSR_SMI_COUNT tells when.
    Watched,
}

impl<H: Hardware> Bank<'_, H> {
    /// Also turns freeze-on-PMI off, which is in the same register.
    pub(super) fn set_up_smm(&mut self, exclude_smm: bool) {
        let on = self.capabilities;
        let wanted = when(exclude_smm && on.smm_freeze, debugctl::FREEZE_IN_SMM);
        let bits = self.change_debugctl(debugctl::FREEZE_ON_PMI, wanted).unwrap_or(0);
        // A hypervisor's SMIs are not the guest's to see. The register came with Nehalem and Silvermont.
        let may_count_smis = exclude_smm
            && !on.cpuid.hypervisor
            && on.version() >= 3
            && on.microarch != Microarch::Bonnell;
        if bits & debugctl::FREEZE_IN_SMM != 0 {
            self.shadow.smm = Smm::Frozen;
        } else if may_count_smis && let Ok(count) = self.try_read_msr(msr::SMI_COUNT) {
            (self.shadow.smm, self.shadow.smi_count) = (Smm::Watched, count as u32);
        }
    }

    /// Whether the counters freeze in SMM, so that an SMI can start any that has a selector.
    pub(crate) fn freezes_in_smm(&self) -> bool {
        matches!(self.shadow.smm, Smm::Frozen | Smm::ClearedByExit)
    }

    /// MSR_SMI_COUNT as [`has_new_smi`](Self::has_new_smi) last saw it, where that is watched.
    pub(crate) fn watched_smi_count(&self) -> Option<u32> {
        (self.shadow.smm == Smm::Watched).then_some(self.shadow.smi_count)
    }

    /// Whether the counters have run in SMM since the last call, although they should not have.
    pub(crate) fn has_new_smi(&mut self) -> bool {
        let Some(before) = self.watched_smi_count() else { return false };
        self.shadow.smi_count = self.read_msr(msr::SMI_COUNT) as u32;
        self.shadow.smi_count != before
    }

    /// Notes that a VM entry is about to load IA32_DEBUGCTL with the freeze bit, if that is in use.
    pub(crate) fn before_vm_entry(&mut self) {
        if self.freezes_in_smm() {
            (self.shadow.smm, self.shadow.is_control_unknown) = (Smm::Frozen, true);
        }
    }

    /// Notes that a VM exit has cleared IA32_DEBUGCTL, and whether it loaded GLOBAL_CTRL.
    pub(crate) fn after_vm_exit(&mut self, has_loaded_control: bool) {
        if self.freezes_in_smm() {
            self.shadow.smm = Smm::ClearedByExit;
            self.shadow.is_control_unknown = !has_loaded_control;
        }
    }

    pub(super) fn restore_smm_freeze(&mut self) {
        if self.shadow.smm == Smm::ClearedByExit {
            _ = self.change_debugctl(0, debugctl::FREEZE_IN_SMM);
            self.shadow.smm = Smm::Frozen;
        }
    }
}
