//! The processor's state: PSB+, which restates it, overflows, which lose it, and the mode.

use super::pending::{Execution, Status};
use super::walk::{Failure, Goal, IpState};
use super::{Engine, EventKind, Sink};
use crate::Error;
use crate::packet::Packet;

impl<S: Sink> Engine<'_, '_, S> {
    /// Takes a packet that comes inside a PSB+.
    pub(super) fn restate(&mut self, mut status: Status, packet: Packet) {
        match packet {
            Packet::Fup(ip) => status.address = ip.address(),
            Packet::ModeExec { cs_l, cs_d, interrupts } => {
                status.execution = Some(Execution::new(cs_l, cs_d, interrupts));
            }
            Packet::ModeTsx { in_transaction, .. } => status.is_speculative = Some(in_transaction),
            Packet::Pip { .. } | Packet::Vmcs(_) | Packet::Cbr(_) => {}
            Packet::Mnt(payload) => self.report(EventKind::Mnt(payload), None),
            Packet::PsbEnd => return self.adopt(status),
            Packet::Overflow => {
                self.adopt(status);
                return self.overflow();
            }
            _ => {
                self.report(EventKind::Error(Error::BadContext), None);
                self.forget(IpState::Unsynced);
                if packet != Packet::Psb {
                    return;
                }
                status = Status::default();
            }
        }
        self.flow.pending.status = Some(status);
    }

    /// Walks to the place of a PSB+, and compares the state there with it.
    fn check(&mut self, status: Status) -> Result<(), Failure> {
        let agrees = match status.address {
            Some(address) if self.flow.ip_state.is_known() => {
                self.walk(Goal::Address(address))?;
                !self.flow.is_mode_known
                    || status.execution.is_none_or(|it| it.mode == self.flow.mode)
            }
            Some(_) => !matches!(self.flow.ip_state, IpState::Off { .. }),
            None => !self.flow.ip_state.is_known(),
        };
        if agrees {
            Ok(())
        } else {
            Err(Failure(EventKind::Error(Error::BadStatus), self.flow.ip_state.next()))
        }
    }

    fn adopt(&mut self, status: Status) {
        // Whatever went wrong before it, this PSB is a place to start from.
        self.check(status).unwrap_or_else(|failure| self.fail(failure));
        match (status.address, self.flow.ip_state) {
            (Some(address), _) => self.anchor(address),
            (None, IpState::Off { .. }) => {}
            (None, _) => self.flow.ip_state = IpState::Off { resume: None },
        }
        if let Some(Execution { mode, interrupts }) = status.execution {
            (self.flow.mode, self.flow.is_mode_known) = (mode, true);
            self.flow.interrupts = Some(interrupts);
        }
        // A processor without transactions leaves MODE.TSX out.
        self.flow.is_speculative = status.is_speculative.unwrap_or(self.flow.is_speculative);
        // No return is compressed whose call came before a PSB.
        self.flow.returns.clear();
        // Without MTC, this may be the only time for a million instructions, and it belongs just here.
        if self.is_tick_due() && self.flow.reported_time.is_some() {
            self.report(EventKind::Tick, status.address);
        }
        self.flow.reported_time = if self.options.ticks { self.flow.clock.now() } else { None };
    }

    pub(super) fn overflow(&mut self) {
        self.flow.pending.drop_transactions();
        self.flush_waiting();
        self.forget(IpState::Undecided);
        self.flow.pending.overflow = Some(Vec::new());
        (self.flow.is_mode_known, self.flow.interrupts) = (false, None);
        self.flow.is_speculative = false;
    }

    /// Reports an overflow, if one is open. With tracing on it lasts until its FUP, which gives its
    /// address. Otherwise it was over at once.
    pub(super) fn end_overflow(&mut self, address: Option<u64>) {
        let Some(mut events) = self.flow.pending.overflow.take() else { return };
        events.insert(if address.is_some() { events.len() } else { 0 }, EventKind::Overflow);
        for kind in events {
            self.report(kind, if kind == EventKind::Overflow { address } else { None });
        }
    }

    /// Applies what takes effect where a branch arrives.
    pub(super) fn arrive(&mut self, address: Option<u64>) {
        let pending = &mut self.flow.pending;
        for kind in [pending.vmcs.take(), pending.paging.take()].into_iter().flatten() {
            self.report(kind, address);
        }
        let Some(Execution { mode, interrupts }) = self.flow.pending.execution.take() else {
            return;
        };
        if !self.flow.is_mode_known || mode != self.flow.mode {
            self.report(EventKind::ExecMode { bits: mode as u8 }, address);
        }
        if self.options.interrupt_flag && self.flow.interrupts != Some(interrupts) {
            self.report(EventKind::InterruptFlag(interrupts), address);
        }
        (self.flow.mode, self.flow.is_mode_known) = (mode, true);
        self.flow.interrupts = Some(interrupts);
    }
}
