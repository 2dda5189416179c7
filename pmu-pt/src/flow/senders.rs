//! Events whose packet names no address, and the instruction that each belongs to.

use super::pending::follows_instruction;
use super::walk::{Failure, Goal, IpState};
use super::{Engine, EventKind, Sink};
use crate::code::Class;

/// The kinds of packet that name no address, and are about the next instruction that could send them.
#[derive(Clone, Copy)]
pub(super) enum Sender {
    Paging = 1,
    Vmcs = 2,
    PtWrite = 4,
    Transfer = 8,
}

impl Sender {
    fn fits(self, class: Class) -> bool {
        match self {
            Self::Paging => class == Class::WriteCr3 || class.is_far(),
            Self::Vmcs => class == Class::LoadVmcs || class.is_far(),
            Self::PtWrite => class == Class::PtWrite,
            Self::Transfer => class.is_far(),
        }
    }
}

impl<S: Sink> Engine<'_, '_, S> {
    pub(super) fn transaction(&mut self, in_transaction: bool, aborted: bool) {
        let kind = match (aborted, in_transaction) {
            (true, _) => EventKind::TsxAbort,
            (false, true) => EventKind::TsxBegin,
            (false, false) => EventKind::TsxCommit,
        };
        // A FUP follows only while tracing is on, which after an overflow is not yet known.
        if self.flow.ip_state == IpState::Undecided {
            self.flush_waiting();
        }
        self.wait(kind, true);
        if matches!(self.flow.ip_state, IpState::Off { .. }) {
            self.flush_waiting();
        }
    }

    pub(super) fn control_flow_event(
        &mut self,
        kind: u8,
        vector: u8,
        fup: bool,
    ) -> Result<(), Failure> {
        use EventKind::*;
        let [mut cr2, mut qualification, mut reason] = std::mem::take(&mut self.flow.pending.data);
        let kind = match kind {
            1 => Interrupt { vector, cr2: cr2.take() },
            2 => Iret,
            3 => Smi,
            4 => Rsm,
            5 => Sipi { vector },
            6 => Init,
            7 => VmEntry,
            8 | 9 => VmExit {
                vector: (kind == 9).then_some(vector),
                reason: reason.take(),
                qualification: qualification.take(),
            },
            10 => Shutdown,
            12 => UserInterrupt { vector },
            13 => Uiret,
            14 => SoftwareInterrupt { vector },
            15 => Syscall,
            _ => {
                self.flow.pending.owns_fup |= fup;
                return Ok(());
            }
        };
        if cr2.or(qualification).or(reason).is_some() {
            return Err(crate::Error::BadContext.into());
        }
        if fup || (self.flow.ip_state.is_on() && !follows_instruction(&kind)) {
            self.wait(kind, fup);
        } else {
            self.after(Sender::Transfer, kind);
        }
        Ok(())
    }

    pub(super) fn trigger(&mut self, kind: EventKind, instructions: Option<u16>, fup: bool) {
        if fup {
            return self.wait(kind, true);
        }
        if let Some(count) = instructions {
            self.walk(Goal::Count(count.into())).unwrap_or_else(|failure| self.fail(failure));
            self.flow.since_anchor = 0;
        }
        if self.flow.ip_state != IpState::Unsynced {
            self.report(kind, instructions.and(self.flow.ip_state.next()));
        }
    }

    /// Reports an event after the instruction that sent it, or at once if the place is not known.
    pub(super) fn after(&mut self, sender: Sender, kind: EventKind) {
        let bit = sender as u8;
        match self.walk_to(|last, bound| sender.fits(last.class) && bound & bit == 0) {
            Ok(last) => {
                if let IpState::After { bound, .. } = &mut self.flow.ip_state {
                    *bound |= bit;
                }
                self.report(kind, last.map(|last| last.address));
            }
            Err(failure) => {
                self.fail(failure);
                if self.flow.ip_state != IpState::Unsynced {
                    self.report(kind, None);
                }
            }
        }
    }
}
