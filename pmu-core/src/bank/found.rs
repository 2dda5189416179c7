//! The registers as the driver found them, which it puts back when it shuts down.

use super::Bank;
use crate::discovery::peek;
use crate::hardware::Hardware;
use crate::msr::{self, debugctl, fixed_control, select};
use heapless::Vec;

/// Enough for 24 counters and 8 extra registers, with PEBS, the LBR and Intel PT.
const MOST_REGISTERS: usize = 72;

/// Addresses and values, in the order in which the driver took the registers over.
pub(crate) struct Found {
    registers: Vec<(u32, u64), MOST_REGISTERS>,
    /// The bits of IA32_DEBUGCTL that the driver has taken over, and what they were.
    debugctl_mask: u64,
    debugctl: u64,
}

impl Found {
    pub(crate) const fn new() -> Self {
        Self { registers: Vec::new(), debugctl_mask: 0, debugctl: 0 }
    }

    /// Remembers the bits of a register that are in `kept`, unless it is known already. The caller
    /// leaves out any bit that would make the processor write memory.
    pub(crate) fn note<H: Hardware>(&mut self, hardware: &H, address: u32, kept: u64) {
        if self.registers.iter().all(|(known, _)| *known != address)
            && let Some(value) = peek(hardware, address)
        {
            _ = self.registers.push((address, value & kept));
        }
    }

    pub(crate) fn note_debugctl<H: Hardware>(&mut self, hardware: &H, bits: u64) {
        let new = bits & !self.debugctl_mask;
        self.debugctl |= peek(hardware, msr::DEBUGCTL).unwrap_or(0) & new;
        self.debugctl_mask |= new;
    }
}

impl<H: Hardware> Bank<'_, H> {
    /// Remembers what [`take_over`](Self::take_over) and the counting will change. Counters that
    /// were reclaimed will come back disabled, since nobody is there for their interrupts.
    pub(crate) fn note_counters(&self, found: &mut Found) {
        let (hardware, on) = (self.hardware, self.capabilities);
        found.note_debugctl(hardware, debugctl::FREEZE_ON_PMI | debugctl::FREEZE_IN_SMM);
        let mut note = |address, kept| found.note(hardware, address, kept);
        if self.has_global_registers() {
            note(msr::GLOBAL_CTRL, u64::MAX);
        }
        if on.metrics != 0 {
            note(msr::PERF_METRICS, u64::MAX);
        }
        let mut fixed_enables = 0;
        for counter in on.usable_counters().iter() {
            // A legacy write cannot put back more than 31 bits.
            let takes_any = counter.is_fixed() || on.full_width_writes;
            note(on.value_msr(counter), if takes_any { u64::MAX } else { i32::MAX as u64 });
            match counter.is_fixed() {
                true => {
                    fixed_enables |=
                        (fixed_control::KERNEL | fixed_control::USER) << (counter.number() * 4)
                }
                false => note(on.select_msr(counter), !select::ENABLE),
            }
        }
        if fixed_enables != 0 {
            note(msr::FIXED_CTR_CTRL, !fixed_enables);
        }
        for (position, register) in (0..8).zip(on.model.extra_registers) {
            if on.extra_registers >> position & 1 != 0 {
                note(register.msr(), u64::MAX);
            }
        }
    }

    /// Puts everything back, GLOBAL_CTRL last. Nothing of the driver's may be running.
    pub(crate) fn restore(&self, found: &Found) {
        self.acknowledge(self.status());
        _ = self.change_debugctl(found.debugctl_mask, found.debugctl);
        for &(address, value) in found.registers.iter().rev() {
            if peek(self.hardware, address) != Some(value) {
                // SAFETY: the register has held the value, and no bit is set that starts PEBS or a
                // trace.
                _ = unsafe { self.hardware.try_wrmsr(address, value) };
            }
        }
    }
}
