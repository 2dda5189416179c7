//! Answering the plugin, for as long as QEMU runs.

use super::GuestError;
use super::code::ring_of;
use super::control::Control;
use super::flow::Flow;
use super::hypervisor::Hypervisor;
use super::journal::Journal;
use super::launch::Qemu;
use pmu_core::{Cpuid, Interrupted};
use pmu_qemu::system::{Answer, Cause, Inbox, Message, Place, Reply, Stop, Watch};
use pmu_sim::{Instruction, Simulator};
use std::io::ErrorKind;

/// Fields of the APIC's LVT entry.
const MASKED: u32 = 1 << 16;
const DELIVERY_MODE: u32 = 0x700;

/// How far QEMU came.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Nothing,
    Loaded,
    Booted,
}

pub(super) struct Server<'a> {
    hypervisor: Hypervisor,
    simulator: Simulator,
    flow: Flow,
    journal: Journal<'a>,
    progress: Progress,
    /// Whether an NMI is on its way, to make the guest exit for a PMI.
    owes_pmi: bool,
}

impl<'a> Server<'a> {
    pub(super) fn new(hypervisor: Hypervisor, journal: Journal<'a>) -> Self {
        let simulator = hypervisor.simulator().clone();
        let flow = Flow::new(simulator.clone());
        Self { hypervisor, simulator, flow, journal, progress: Progress::Nothing, owes_pmi: false }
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
                if let Message::Ran(block, started) = message {
                    self.flow.ran(block, started);
                } else if let Some(reply) = self.receive(message, &mut qemu.control)? {
                    // If QEMU has gone, the next read says so.
                    _ = reply.write_to(&qemu.plugin);
                }
            }
        }
    }

    fn receive(
        &mut self,
        message: Message<'_>,
        control: &mut Control,
    ) -> Result<Option<Reply>, GuestError> {
        let only = |answer| Ok(Some(Reply(answer, Watch::Nothing)));
        match message {
            Message::Hello(1) => {
                self.progress = Progress::Loaded;
                return only(Answer::Done);
            }
            Message::Hello(cpus) => return Err(GuestError::SeveralCpus(cpus)),
            Message::AskLevel => return only(Answer::Value(control.privilege_level()?.into())),
            Message::Stop(stop) => return self.stop(stop, control).map(Some),
            Message::Boot => self.boot()?,
            Message::Block(place, code) => self.flow.define(place, code),
            Message::Ran(block, started) => self.flow.ran(block, started),
            Message::Forget => self.flow.forget_blocks(),
        }
        Ok(None)
    }

    fn boot(&mut self) -> Result<(), GuestError> {
        if std::mem::replace(&mut self.progress, Progress::Booted) == Progress::Booted {
            self.flow.reset();
            self.hypervisor.reset()?;
            self.owes_pmi = false;
        }
        self.journal.comment(&self.simulator, "the machine boots")
    }

    fn stop(&mut self, stop: Stop, control: &mut Control) -> Result<Reply, GuestError> {
        let Stop { place: at, length, cause } = stop;
        self.flow.stop(at);
        let state = Interrupted::at(at.ip, ring_of(at));
        let answer = match cause {
            Cause::Pause => Answer::Done,
            Cause::Nmi(lvt) => self.take_nmi(lvt, at, control)?,
            Cause::Cpuid(leaf, subleaf, [eax, ebx, ecx, edx]) => {
                let Cpuid { eax, ebx, ecx, edx } =
                    self.hypervisor.cpuid(leaf, subleaf, Cpuid { eax, ebx, ecx, edx });
                Answer::Cpuid([eax, ebx, ecx, edx])
            }
            Cause::Rdmsr(msr) | Cause::Wrmsr(msr, _) if !Hypervisor::intercepts(msr) => {
                // SVM cannot let some ranges through. QEMU has nothing there, and never faults.
                if cause == Cause::Rdmsr(msr) { Answer::Value(0) } else { Answer::Done }
            }
            access => {
                let result = self.hypervisor.access(state, access)?;
                self.journal.access(&self.simulator, at.ip, access, &result)?;
                result.map_or(Answer::Fault, |value| value.map_or(Answer::Done, Answer::Value))
            }
        };
        let mut next = at;
        if !matches!(cause, Cause::Pause | Cause::Nmi(_)) && answer != Answer::Fault {
            let instruction = Instruction::at(at.ip, state.ring).of_length(length);
            next.ip = instruction.next_ip;
            if self.simulator.outlook().counts {
                self.simulator.execute(instruction);
            }
        }
        if self.hypervisor.take_pmi(state)? && !std::mem::replace(&mut self.owes_pmi, true) {
            control.send_nmi()?;
        }
        let outlook = self.simulator.outlook();
        self.journal.warnings(&self.simulator, at.ip);
        self.flow.resume(next, &outlook);
        let is_watched = outlook.counts || outlook.records_branches;
        Ok(Reply(
            answer,
            if is_watched { Watch::For(outlook.instructions_to_pmi) } else { Watch::Nothing },
        ))
    }

    /// Delivers a PMI as the guest's own APIC would, whose entry for it is `lvt`.
    fn take_nmi(
        &mut self,
        lvt: u32,
        at: Place,
        control: &mut Control,
    ) -> Result<Answer, GuestError> {
        if !std::mem::take(&mut self.owes_pmi) {
            return Ok(Answer::Nmi);
        }
        if lvt & MASKED != 0 {
            const DROPPED: &str = "a PMI was dropped, since the LVT entry is masked";
            self.journal.note_once(format!("warning: {DROPPED}"), at.ip);
            self.journal.comment(&self.simulator, DROPPED)?;
            return Ok(Answer::Done);
        }
        self.journal.comment(&self.simulator, &format!("a PMI came at {:#x}", at.ip))?;
        let is_vector = lvt & DELIVERY_MODE == 0;
        if is_vector {
            control.send_vector(lvt as u8)?;
        }
        Ok(Answer::Pmi(!is_vector))
    }
}
