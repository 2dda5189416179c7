//! The workaround for Skylake's microcode, which uses counter 3 during transactions unless
//! MSR_TSX_FORCE_ABORT makes them all abort. It is only for a core whose CPUID lists that register.

use crate::hw::hardware::Hardware;
use crate::hw::msr::MSR_TSX_FORCE_ABORT;
use crate::hw::probe::peek;

const RTM_FORCE_ABORT: u64 = 1;

pub(super) struct ForceAbort {
    is_set_by_driver: bool,
    /// If the kernel or firmware had set the bit, the driver leaves it alone.
    was_set_before: bool,
}

impl ForceAbort {
    pub(super) const fn new() -> Self {
        Self { is_set_by_driver: false, was_set_before: false }
    }

    pub(super) fn take_over<H: Hardware>(&mut self, hardware: &H) {
        self.was_set_before =
            peek(hardware, MSR_TSX_FORCE_ABORT).unwrap_or(0) & RTM_FORCE_ABORT != 0;
    }

    pub(super) fn set<H: Hardware>(&mut self, hardware: &H, on: bool) {
        if self.is_set_by_driver == on || self.was_set_before {
            return;
        }
        self.is_set_by_driver = on;
        // SAFETY: CPUID lists the register, and the bit only makes transactions abort.
        unsafe {
            let others = hardware.rdmsr(MSR_TSX_FORCE_ABORT) & !RTM_FORCE_ABORT;
            hardware.wrmsr(MSR_TSX_FORCE_ABORT, others | u64::from(on));
        }
    }
}
