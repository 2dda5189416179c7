//! Answering the plugin's messages, for as long as QEMU runs.

use super::blocks::{Blocks, ring_of};
use super::control::Control;
use super::flow::{self, Flow};
use super::launch::Qemu;
use crate::os::vm::{AccessLog, GuestError, Vcpu};
use pmu_core::{Cpuid, Interrupted};
use pmu_qemu::system::{Answer, Cause, CodeAddress, Inbox, Message, Reply, Stop, Watch};
use pmu_sim::Instruction;
use std::io::{self, ErrorKind};

/// Fields of the APIC's LVT entry.
const MASKED: u32 = 1 << 16;
const DELIVERY_MODE: u32 = 0x700;

/// How far QEMU got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Nothing,
    Loaded,
    Booted,
}

/// The state of one of the guest's CPUs.
struct PerCpu {
    vcpu: Vcpu,
    flow: Flow,
    /// Whether an NMI is on its way, to make the guest exit so that it can be given a PMI.
    is_pmi_pending: bool,
}

pub(super) struct Server<'a> {
    /// By their numbers.
    cpus: Vec<PerCpu>,
    /// The CPU that last stopped. The blocks that the plugin reports are that one's.
    current: usize,
    blocks: Blocks,
    log: AccessLog<'a>,
    progress: Progress,
}

impl<'a> Server<'a> {
    pub(super) fn new(vcpus: Vec<Vcpu>, log: AccessLog<'a>) -> Self {
        let per_cpu = |vcpu| PerCpu { vcpu, flow: Flow::default(), is_pmi_pending: false };
        let cpus = vcpus.into_iter().map(per_cpu).collect();
        Self { cpus, current: 0, blocks: Blocks::default(), log, progress: Progress::Nothing }
    }

    pub(super) fn serve(mut self, qemu: &mut Qemu) -> Result<Progress, GuestError> {
        let mut inbox = Inbox::default();
        loop {
            match inbox.fill(&qemu.plugin) {
                Ok(true) => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() != ErrorKind::ConnectionReset => {
                    return Err(error.into());
                }
                _ => return Ok(self.progress),
            }
            while let Some(message) = inbox.take() {
                // Nearly all messages are of this kind, so it does not go through `receive`.
                if let Message::Ran(block, started) = message {
                    self.ran(block, started);
                } else if let Some(reply) = self.receive(message, &mut qemu.control)? {
                    // If QEMU has gone, the next read says so.
                    _ = reply.write_to(&qemu.plugin);
                }
            }
        }
    }

    #[inline]
    fn ran(&mut self, block: u32, started: u32) {
        let PerCpu { vcpu, flow, .. } = &mut self.cpus[self.current];
        flow.ran(block, started, &self.blocks, &mut vcpu.cpu);
    }

    fn receive(
        &mut self,
        message: Message<'_>,
        control: &mut Control,
    ) -> Result<Option<Reply>, GuestError> {
        let only = |answer| Ok(Some(Reply(answer, Watch::Nothing)));
        match message {
            Message::Hello(cpus) if cpus as usize == self.cpus.len() => {
                self.progress = Progress::Loaded;
                return only(Answer::Done);
            }
            Message::Hello(cpus) => return Err(GuestError::SeveralCpus(cpus)),
            Message::AskLevel => {
                let level = control.privilege_level(self.cpus[self.current].vcpu.cpu.number())?;
                return only(Answer::Value(level.into()));
            }
            Message::Stop(number, stop) => {
                self.current = number as usize;
                let Some(cpu) = self.cpus.get_mut(self.current) else {
                    return Err(io::Error::other(format!("it has no CPU {number}")).into());
                };
                return cpu.stop(stop, &self.blocks, &mut self.log, control).map(Some);
            }
            Message::Boot => self.boot()?,
            Message::Block(start, code) => self.blocks.define(start, code),
            Message::Ran(block, started) => self.ran(block, started),
            Message::Forget => {
                self.retire_queued();
                self.blocks.flush(self.cpus.iter_mut().filter_map(|cpu| cpu.flow.block_in_use()));
            }
        }
        Ok(None)
    }

    fn retire_queued(&mut self) {
        for PerCpu { vcpu, flow, .. } in &mut self.cpus {
            flow.retire_queued(&self.blocks, &mut vcpu.cpu);
        }
    }

    fn boot(&mut self) -> Result<(), GuestError> {
        let is_reboot = std::mem::replace(&mut self.progress, Progress::Booted) == Progress::Booted;
        if is_reboot {
            self.retire_queued();
            for cpu in &mut self.cpus {
                cpu.vcpu.reset()?;
                (cpu.flow, cpu.is_pmi_pending) = (Flow::default(), false);
            }
        }
        self.log.comment(self.cpus[self.current].vcpu.simulator(), "the machine boots")
    }
}

impl PerCpu {
    /// Catches up with the CPU, handles its exit, and tells it how far it may run.
    fn stop(
        &mut self,
        Stop { address: at, length, cause }: Stop,
        blocks: &Blocks,
        log: &mut AccessLog<'_>,
        control: &mut Control,
    ) -> Result<Reply, GuestError> {
        self.flow.stop(at, blocks, &mut self.vcpu.cpu);
        let state = Interrupted::at(at.ip, ring_of(at));
        let answer = match cause {
            Cause::Pause => Answer::Done,
            Cause::Nmi(lvt) => self.take_nmi(lvt, at, log, control)?,
            Cause::Cpuid(leaf, subleaf, [eax, ebx, ecx, edx]) => {
                let Cpuid { eax, ebx, ecx, edx } =
                    self.vcpu.cpuid(leaf, subleaf, Cpuid { eax, ebx, ecx, edx });
                Answer::Cpuid([eax, ebx, ecx, edx])
            }
            Cause::Rdmsr(msr) | Cause::Wrmsr(msr, _) if !Vcpu::intercepts(msr) => {
                // SVM always exits for MSRs outside the ranges of its bitmap. QEMU has no register
                // there and never faults, so this does what QEMU would.
                if cause == Cause::Rdmsr(msr) { Answer::Value(0) } else { Answer::Done }
            }
            access => {
                let result = self.vcpu.access(state, access)?;
                log.access(self.vcpu.simulator(), at.ip, access, &result)?;
                result.map_or(Answer::Fault, |value| value.map_or(Answer::Done, Answer::Value))
            }
        };
        let mut next = at;
        if !matches!(cause, Cause::Pause | Cause::Nmi(_)) && answer != Answer::Fault {
            let instruction = Instruction::at(at.ip, state.ring).of_length(length);
            next.ip = instruction.next_ip;
            if self.vcpu.cpu.run_ahead().counts {
                flow::retire(&mut self.vcpu.cpu, instruction);
            }
        }
        if self.vcpu.take_pmi(state)? && !std::mem::replace(&mut self.is_pmi_pending, true) {
            control.send_nmi()?;
        }
        let ahead = self.vcpu.cpu.run_ahead();
        log.warnings(self.vcpu.simulator(), at.ip);
        self.flow.resume(next, ahead.is_observed());
        let watch = if ahead.is_observed() {
            Watch::For(ahead.instructions_to_pmi)
        } else {
            Watch::Nothing
        };
        Ok(Reply(answer, watch))
    }

    /// Delivers a PMI as the guest's own APIC would, whose entry for it is `lvt`.
    fn take_nmi(
        &mut self,
        lvt: u32,
        at: CodeAddress,
        log: &mut AccessLog<'_>,
        control: &mut Control,
    ) -> Result<Answer, GuestError> {
        if !std::mem::take(&mut self.is_pmi_pending) {
            return Ok(Answer::Nmi);
        }
        let simulator = self.vcpu.simulator();
        if lvt & MASKED != 0 {
            const DROPPED: &str = "a PMI was dropped, since the LVT entry is masked";
            log.note_once(format!("warning: {DROPPED}"), at.ip);
            log.comment(simulator, DROPPED)?;
            return Ok(Answer::Done);
        }
        log.comment(simulator, &format!("a PMI came at {:#x}", at.ip))?;
        let is_vector = lvt & DELIVERY_MODE == 0;
        if is_vector {
            control.send_vector(lvt as u8)?;
        }
        Ok(Answer::Pmi(!is_vector))
    }
}
