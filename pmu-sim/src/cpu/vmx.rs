//! VM entry and exit. They switch what the VMCS's controls name, and nothing else: counters, event
//! selects, the status, the debug store and the LBR's entries run on across both.

use super::Cpu;
use crate::fault::{Fault, Warning};
use crate::vmcs::{Vmcs, field};

const DEBUGCTL: u32 = 0x1D9;
const GLOBAL_CTRL: u32 = 0x38F;
const RTIT_CTL: u32 = 0x570;
const LBR_CTL: u32 = 0x14CE;

/// The bit of each VM-entry control, with the register that it loads and the field for that.
const ENTRY_LOADS: [(u32, u32, u32); 4] = [
    (2, DEBUGCTL, field::GUEST_DEBUGCTL),
    (13, GLOBAL_CTRL, field::GUEST_GLOBAL_CTRL),
    (18, RTIT_CTL, field::GUEST_RTIT_CTL),
    (21, LBR_CTL, field::GUEST_LBR_CTL),
];
/// The same for the VM-exit controls that save a register.
const EXIT_SAVES: [(u32, u32, u32); 2] =
    [(2, DEBUGCTL, field::GUEST_DEBUGCTL), (30, GLOBAL_CTRL, field::GUEST_GLOBAL_CTRL)];
/// The VM-exit controls that clear a register.
const EXIT_CLEARS: [(u32, u32); 2] = [(25, RTIT_CTL), (26, LBR_CTL)];
const EXIT_LOADS_GLOBAL_CTRL: u32 = 12;

impl Cpu {
    /// VMXON or VMXOFF.
    pub(crate) fn set_vmx_operation(&mut self, is_on: bool) {
        self.registers.is_in_vmx_operation = is_on;
        if is_on && !self.profile.traces_in_vmx {
            self.clear_trace_enable();
            self.running_is_stale = true;
        }
    }

    /// After a failure, the host's state must be loaded as for an exit.
    pub(crate) fn vm_entry(&mut self, vmcs: &Vmcs) -> Result<(), Fault> {
        self.set_vmx_operation(true);
        // Up to version 4, a record that is still to be written does not hold the entry up.
        self.memory.pinned.is_in_guest = self.profile.version <= 4;
        self.land_late_record();
        self.memory.pinned.is_in_guest = true;
        for (control, register, value) in ENTRY_LOADS {
            if vmcs.has(field::ENTRY_CONTROLS, control) {
                self.load_by_control(register, vmcs.read(value))?;
            }
        }
        vmcs.entry_loads.iter().try_for_each(|&(register, value)| self.write(register, value))
    }

    pub(crate) fn vm_exit(&mut self, vmcs: &mut Vmcs) -> Result<(), Fault> {
        self.land_late_record();
        for (control, register, value) in EXIT_SAVES {
            if vmcs.has(field::EXIT_CONTROLS, control) {
                vmcs.write(value, self.without_counting_accesses(|cpu| cpu.rdmsr(register))?);
            }
        }
        if self.profile.lbr_depths != 0 {
            // No control governs this one.
            vmcs.write(field::GUEST_LBR_CTL, self.lbr.control);
        }
        for (register, value) in &mut vmcs.exit_stores {
            *value = self.without_counting_accesses(|cpu| cpu.rdmsr(*register))?;
        }
        for (control, register) in EXIT_CLEARS {
            if vmcs.has(field::EXIT_CONTROLS, control) {
                // A trace must be stopped before its other bits may change.
                let stopped = self.without_counting_accesses(|cpu| cpu.rdmsr(register))? & !1;
                [stopped, 0].into_iter().try_for_each(|value| self.write(register, value))?;
            }
        }
        self.write(DEBUGCTL, 0)?;
        self.memory.pinned.is_in_guest = false;
        if vmcs.has(field::EXIT_CONTROLS, EXIT_LOADS_GLOBAL_CTRL) {
            self.load_by_control(GLOBAL_CTRL, vmcs.read(field::HOST_GLOBAL_CTRL))?;
        }
        vmcs.exit_loads.iter().try_for_each(|&(register, value)| self.write(register, value))
    }

    /// Makes accesses that are not the host's own.
    pub(crate) fn without_counting_accesses<R>(&mut self, f: impl FnOnce(&mut Self) -> R) -> R {
        let tallies = (self.truth.accesses, self.truth.pmu_accesses, self.truth.faults);
        let result = f(self);
        (self.truth.accesses, self.truth.pmu_accesses, self.truth.faults) = tallies;
        result
    }

    /// Turns the writes that have crossed between host and guest into warnings.
    pub(crate) fn audit_cross_writes(&mut self) {
        let crossed = self.memory.pinned.cross_writes.take();
        self.warn_of(crossed.map(|by| by.map(|by| Warning::OtherSidesMemory { by })));
    }

    /// On Nehalem and Westmere, the controls for GLOBAL_CTRL lose the fixed counters' bits.
    fn load_by_control(&mut self, register: u32, value: u64) -> Result<(), Fault> {
        let has_erratum = matches!(self.profile.model, 0x1A | 0x1E | 0x25 | 0x2C | 0x2E);
        let lost = if has_erratum && register == GLOBAL_CTRL { 0b111 << 32 } else { 0 };
        self.write(register, value & !lost)
    }
}
