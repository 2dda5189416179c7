//! Gathering the packets of one event, and binding the event to its instruction.

use super::status::{Execution, Status};
use super::walk::{Failure, Goal, Place};
use super::{Engine, EventKind, Sink};
use crate::Error;
use crate::code::Class;
use crate::packet::Packet;

/// No valid trace has so many events wait for one packet.
const MOST_WAITING: usize = 8;

/// Packets that wait for a later one.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Pending {
    /// A PSB+ that has not ended.
    pub(super) status: Option<Status>,
    /// An overflow that has not been reported, with the events since.
    pub(super) overflow: Option<Vec<EventKind>>,
    /// The FUP of an asynchronous branch, which a TIP or TIP.PGD completes.
    pub(super) from: Option<u64>,
    /// What changes when the next branch arrives.
    pub(super) execution: Option<Execution>,
    pub(super) vmcs: Option<EventKind>,
    pub(super) paging: Option<EventKind>,
    /// Events that take the address of the next FUP or branch.
    waiting: Vec<EventKind>,
    /// Whether the next FUP is there for them alone, and so starts no branch.
    owns_fup: bool,
    /// MWAIT and PWRE, which belong to the EXSTOP after them.
    mwait: Option<EventKind>,
    pwre: Option<EventKind>,
    /// The EVD payloads for the next CFE, by type.
    data: [Option<u64>; 3],
}

impl Pending {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the next FUP belongs to an earlier packet. Under Event Trace, a change of the
    /// interrupt flag is a MODE.Exec and a FUP.
    pub(super) fn expects_fup(&self) -> bool {
        self.owns_fup || (self.execution.is_some() && self.waiting.is_empty())
    }

    /// Without its FUP, a MODE.TSX says nothing of which instructions it is about.
    pub(super) fn drop_transactions(&mut self) {
        self.waiting.retain(|kind| !is_transaction(kind));
    }
}

/// The kinds of packet that name no address, and are about the next instruction that could send them.
#[derive(Clone, Copy)]
enum Sender {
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

fn is_transaction(kind: &EventKind) -> bool {
    matches!(kind, EventKind::TsxBegin | EventKind::TsxCommit | EventKind::TsxAbort)
}

/// Whether an event is an instruction's own doing, and so comes after it.
fn follows_instruction(kind: &EventKind) -> bool {
    use EventKind::*;
    matches!(kind, PtWrite { .. } | Iret | Uiret | Rsm | VmEntry)
}

impl<S: Sink> Engine<'_, '_, S> {
    pub(super) fn bind(&mut self, position: u64, packet: Packet) {
        self.position = position;
        match (&mut self.flow.pending.overflow, packet) {
            (None, _) => {}
            (Some(since), Packet::Cbr(ratio)) if since.len() < MOST_WAITING => {
                return since.push(EventKind::Cbr(ratio));
            }
            (Some(since), Packet::Mnt(payload)) if since.len() < MOST_WAITING => {
                return since.push(EventKind::Mnt(payload));
            }
            (_, Packet::Fup(ip)) => self.end_overflow(ip.address()),
            _ => self.end_overflow(None),
        }
        if let Some(status) = self.flow.pending.status.take() {
            self.restate(status, packet);
        } else if packet == Packet::Psb {
            self.flow.pending.status = Some(Status::default());
        } else if self.flow.place != Place::Unsynced {
            self.dispatch(packet).unwrap_or_else(|failure| self.fail(failure));
        }
    }

    fn dispatch(&mut self, packet: Packet) -> Result<(), Failure> {
        use EventKind as Kind;
        if !matches!(
            packet,
            Packet::Pwre { .. } | Packet::ExStop { .. } | Packet::Cbr(_) | Packet::Mnt(_)
        ) {
            self.flush_power();
        }
        let pending = &mut self.flow.pending;
        match packet {
            Packet::Tnt8(outcomes) | Packet::Tnt64(outcomes) => {
                self.flush_waiting();
                self.tnt(outcomes)?;
            }
            Packet::Tip(ip) => self.tip(ip.address())?,
            Packet::TipPge(ip) => self.enable(ip.address())?,
            Packet::TipPgd(ip) => self.disable(ip.address())?,
            Packet::Fup(ip) => self.fup(ip.address())?,
            Packet::Overflow => self.overflow(),
            Packet::PsbEnd => return Err(Error::BadContext.into()),
            Packet::ModeExec { cs_l, cs_d, interrupts } => {
                pending.execution = Some(Execution::new(cs_l, cs_d, interrupts));
            }
            Packet::ModeTsx { in_transaction, aborted } => {
                self.transaction(in_transaction, aborted)
            }
            Packet::Pip { cr3, non_root } if pending.from.is_some() => {
                pending.paging = Some(Kind::Paging { cr3, non_root });
            }
            Packet::Pip { cr3, non_root } => {
                self.after(Sender::Paging, Kind::Paging { cr3, non_root })
            }
            Packet::Vmcs(base) if pending.from.is_some() => pending.vmcs = Some(Kind::Vmcs(base)),
            Packet::Vmcs(base) => self.after(Sender::Vmcs, Kind::Vmcs(base)),
            Packet::Ptw { payload, bytes, fup: true } => {
                self.wait(Kind::PtWrite { payload, bytes }, true)
            }
            Packet::Ptw { payload, bytes, .. } => {
                self.after(Sender::PtWrite, Kind::PtWrite { payload, bytes })
            }
            Packet::Mwait { hints, extensions } => {
                pending.mwait = Some(Kind::Mwait { hints, extensions })
            }
            Packet::Pwre { state, sub_state, by_hardware } => {
                if pending.pwre.is_some() {
                    self.flush_power();
                }
                self.flow.pending.pwre = Some(Kind::Pwre { state, sub_state, by_hardware });
            }
            Packet::ExStop { fup } => {
                for kind in [pending.mwait.take(), Some(Kind::ExStop), pending.pwre.take()] {
                    match kind {
                        Some(kind) if fup => self.wait(kind, true),
                        Some(kind) => self.report(kind, None),
                        None => {}
                    }
                }
            }
            Packet::Pwrx { last, deepest, reasons } => {
                self.report(Kind::Pwrx { last, deepest, reasons }, None)
            }
            Packet::Evd { kind, payload } => {
                if let Some(known) = pending.data.get_mut(usize::from(kind)) {
                    *known = Some(payload);
                }
            }
            Packet::Cfe { kind, vector, fup } => self.control_flow_event(kind, vector, fup)?,
            Packet::Trig { triggers, multiple, instructions, fup } => {
                self.trigger(Kind::Trigger { triggers, multiple }, instructions, fup);
            }
            Packet::Bep { fup } => pending.owns_fup |= fup,
            Packet::Stop => self.report(Kind::Stop, None),
            Packet::Cbr(ratio) => self.report(Kind::Cbr(ratio), None),
            Packet::Mnt(payload) => self.report(Kind::Mnt(payload), None),
            _ => {}
        }
        Ok(())
    }

    fn fup(&mut self, address: Option<u64>) -> Result<(), Failure> {
        let pending = &mut self.flow.pending;
        let is_abort = pending.waiting.contains(&EventKind::TsxAbort);
        let is_undecided = self.flow.place == Place::Undecided;
        let is_owned = pending.expects_fup() || is_undecided;
        if pending.from.is_some() && !pending.owns_fup {
            pending.from = None;
            return Err(Error::BadContext.into());
        }
        let Some(address) = address else {
            self.flush_waiting();
            return if is_owned { Ok(()) } else { Err(Error::BadPacket.into()) };
        };
        if !is_owned {
            pending.from = Some(address);
            return Ok(());
        }

        let is_astray = is_abort && self.options.errata.bdm64 && !self.leads_to(address);
        if is_undecided {
            // Other events have their FUPs even while branches are not traced.
            let may_stand_in = |kind: &EventKind| {
                is_transaction(kind) || (self.options.errata.skd010 && follows_instruction(kind))
            };
            let is_on = self.flow.pending.waiting.iter().all(may_stand_in);
            self.flow.place = if is_on { Place::Adrift } else { Place::Off { resume: None } };
        } else if is_astray && self.flow.place.is_on() {
            self.anchor(address);
        }
        if !self.reach(address) {
            return Ok(());
        }
        if self.flow.pending.from.is_none() {
            self.arrive(Some(address));
        }
        if self.flow.pending.waiting.iter().any(follows_instruction) {
            self.walk(Goal::Count(1)).unwrap_or_else(|failure| self.fail(failure));
        }
        self.report_waiting(Some(address));
        if is_abort && self.flow.place.is_on() {
            self.flow.pending.from = Some(address);
        }
        Ok(())
    }

    fn transaction(&mut self, in_transaction: bool, aborted: bool) {
        let kind = match (aborted, in_transaction) {
            (true, _) => EventKind::TsxAbort,
            (false, true) => EventKind::TsxBegin,
            (false, false) => EventKind::TsxCommit,
        };
        // A FUP follows only while tracing is on, which after an overflow is not yet known.
        if self.flow.place == Place::Undecided {
            self.flush_waiting();
        }
        self.wait(kind, true);
        if matches!(self.flow.place, Place::Off { .. }) {
            self.flush_waiting();
        }
    }

    fn control_flow_event(&mut self, kind: u8, vector: u8, fup: bool) -> Result<(), Failure> {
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
        if fup || (self.flow.place.is_on() && !follows_instruction(&kind)) {
            self.wait(kind, fup);
        } else {
            self.after(Sender::Transfer, kind);
        }
        Ok(())
    }

    fn trigger(&mut self, kind: EventKind, instructions: Option<u16>, fup: bool) {
        if fup {
            return self.wait(kind, true);
        }
        if let Some(count) = instructions {
            self.walk(Goal::Count(count.into())).unwrap_or_else(|failure| self.fail(failure));
            self.flow.since_anchor = 0;
        }
        if self.flow.place != Place::Unsynced {
            self.report(kind, instructions.and(self.flow.place.next()));
        }
    }

    /// Reports an event after the instruction that sent it, or at once if the place is not known.
    fn after(&mut self, sender: Sender, kind: EventKind) {
        let bit = sender as u8;
        match self.walk_to(|last, bound| sender.fits(last.class) && bound & bit == 0) {
            Ok(last) => {
                if let Place::After { bound, .. } = &mut self.flow.place {
                    *bound |= bit;
                }
                self.report(kind, last.map(|last| last.address));
            }
            Err(failure) => {
                self.fail(failure);
                if self.flow.place != Place::Unsynced {
                    self.report(kind, None);
                }
            }
        }
    }

    fn wait(&mut self, kind: EventKind, owns_fup: bool) {
        if self.flow.pending.waiting.len() == MOST_WAITING {
            self.report_waiting(None);
        }
        self.flow.pending.waiting.push(kind);
        self.flow.pending.owns_fup |= owns_fup;
    }

    pub(super) fn report_waiting(&mut self, address: Option<u64>) {
        self.flow.pending.owns_fup = false;
        for kind in std::mem::take(&mut self.flow.pending.waiting) {
            if is_transaction(&kind) {
                self.flow.is_speculative = kind == EventKind::TsxBegin;
            }
            self.report(kind, address);
        }
    }

    /// Reports the events whose address will not come.
    pub(super) fn flush_waiting(&mut self) {
        self.flush_power();
        self.report_waiting(None);
    }

    fn flush_power(&mut self) {
        let pending = &mut self.flow.pending;
        for kind in [pending.mwait.take(), pending.pwre.take()].into_iter().flatten() {
            self.report(kind, None);
        }
    }
}
