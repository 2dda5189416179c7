//! Reading and writing the MSRs of Intel PT.

use super::{Cpu, ERROR, PMI_PENDING, PSB_PENDING, STOPPED};
use crate::bits::ones;
use crate::machine::trace::Feature;
use crate::registers::Reason;
use crate::registers::TraceRegister::{self, *};
use crate::registers::trace_control::{Flag, RtitCtl};

impl Cpu {
    /// While TraceEn is set, the output registers show where it began.
    pub(in crate::cpu) fn read_trace(&self, register: TraceRegister) -> u64 {
        let trace = &self.trace;
        match register {
            OutputBase => trace.output_registers[0],
            OutputMaskPtrs => trace.output_registers[1] | 0x7F,
            Ctl => trace.settings.control.0,
            State => {
                let enables = trace.flow.as_ref().map_or(0, |flow| {
                    u64::from(flow.in_range) | u64::from(flow.in_context) << 1 | 1 << 2
                });
                let counts = self.profile.trace.has(Feature::CyclesAndPsb);
                enables
                    | trace.status
                    | if counts { trace.byte_count.min(ones(17)) << 32 } else { 0 }
            }
            Cr3Match => trace.settings.cr3_match,
            Bound(index) => trace.settings.bounds[index as usize],
        }
    }

    pub(in crate::cpu) fn check_trace(
        &self,
        register: TraceRegister,
        value: u64,
    ) -> Result<(), Reason> {
        match register {
            Ctl if self.registers.is_in_vmx_operation && !self.profile.traces_in_vmx => {
                Err(Reason::Rule(
                    "this processor cannot trace in VMX operation (IA32_VMX_MISC[14] is clear)",
                ))
            }
            Ctl => RtitCtl(value).check(self.trace.settings.control, &self.profile),
            _ if self.is_tracing() => Err(Reason::Rule("it is locked while TraceEn is set")),
            Bound(_) => self.check_canonical(value),
            _ => Ok(()),
        }
    }

    pub(in crate::cpu) fn write_trace(&mut self, register: TraceRegister, value: u64) {
        let trace = &mut self.trace;
        match register {
            OutputBase => trace.output_registers[0] = value,
            OutputMaskPtrs => trace.output_registers[1] = value,
            Ctl => {
                let old = core::mem::replace(&mut trace.settings.control, RtitCtl(value));
                match (old.has(Flag::TraceEn), RtitCtl(value).has(Flag::TraceEn)) {
                    (false, true) => self.start_trace(),
                    (true, false) => self.stop_trace(),
                    _ => {}
                }
            }
            State => {
                trace.status = value & (ERROR | STOPPED | PSB_PENDING | PMI_PENDING);
                trace.byte_count = value >> 32;
            }
            Cr3Match => trace.settings.cr3_match = value,
            Bound(index) => trace.settings.bounds[index as usize] = value,
        }
    }
}
