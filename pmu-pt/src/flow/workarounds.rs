//! Workarounds for the errata that add or drop packets: BDM70, SKD010, APL11 and APL12.
//!
//! They repair the stream, so that the rest of the decoder sees only sequences that the architecture
//! allows.

use super::{Engine, Gap, Sink};
use crate::packet::{Ip, Packet};

/// After so many packets that decide nothing, a doubtful FUP is believed.
const MOST_HELD: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Workarounds {
    phase: Phase,
    /// A FUP that implies that tracing is on, but may be an erratum's, and the packets since.
    held: Vec<(u64, Packet)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Ordinary,
    InPsb,
    /// After an OVF, until a packet shows whether tracing is on.
    Overflowed,
    /// The same, but a TNT has shown that the OVF's own FUP was dropped.
    WithoutFup,
    /// This FUP came straight after an OVF. If the OVF's own was dropped, it is an interrupt's.
    AfterFup(Ip),
    /// The held FUP is that of a PSB+.
    DoubtingPsb,
    /// The held FUP came after an OVF, and a PSB+ may have begun since.
    DoubtingOverflow {
        in_psb: bool,
    },
}

impl Workarounds {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.phase == Phase::Ordinary
    }
}

impl<S: Sink> Engine<'_, '_, S> {
    pub(super) fn apply_workarounds(&mut self, position: u64, packet: Packet) {
        use Packet::*;
        if !self.flow.workarounds.held.is_empty() {
            return self.resolve_held(position, packet);
        }
        let errata = self.options.errata;
        let phase = self.flow.workarounds.phase;
        let is_overflowed = matches!(phase, Phase::Overflowed | Phase::WithoutFup);
        let mut has_lost_fup = is_overflowed
            && errata.skd010
            && matches!(packet, Tnt8(_) | Tnt64(_) | Tip(_) | TipPgd(_));
        let (phase, packet) = match packet {
            Psb => (Phase::InPsb, Some(packet)),
            Overflow => (Phase::Overflowed, Some(packet)),
            Fup(_) if phase == Phase::InPsb && errata.bdm70 => {
                return self.hold(Phase::DoubtingPsb, position, packet);
            }
            Fup(ip) if is_overflowed && errata.apl12 => match ip.address() {
                Some(address) if self.options.filters_out(address) => (Phase::Ordinary, None),
                _ => return self.hold(Phase::DoubtingOverflow { in_psb: false }, position, packet),
            },
            // This one has a meaning of its own, besides standing in for the lost one.
            Fup(_) if phase == Phase::WithoutFup && !self.flow.pending.expects_fup() => {
                self.bind(position, packet);
                (Phase::Ordinary, Some(packet))
            }
            Fup(ip) if phase == Phase::Overflowed && errata.skd010 => {
                (Phase::AfterFup(ip), Some(packet))
            }
            // No branch from there could send this packet without a TNT, so an interrupt has.
            Tip(_) | TipPgd(_)
                if let Phase::AfterFup(ip) = phase
                    && self.flow.pending.is_empty()
                    && (matches!(packet, Tip(_))
                        || self.options.filters.iter().all(Option::is_none))
                    && self.needs_tnt_first() =>
            {
                has_lost_fup = true;
                self.bind(position, Fup(ip));
                (Phase::Ordinary, Some(packet))
            }
            TipPgd(_) if is_overflowed && (errata.apl11 || errata.skd010) => {
                (Phase::Ordinary, None)
            }
            Tnt8(_) | Tnt64(_) if is_overflowed && errata.skd010 => (Phase::WithoutFup, None),
            Tip(ip) if is_overflowed && errata.skd010 => (Phase::Ordinary, Some(Fup(ip))),
            Fup(_) if phase == Phase::InPsb => (phase, Some(packet)),
            PsbEnd | Fup(_) | Tip(_) | TipPge(_) | TipPgd(_) | Tnt8(_) | Tnt64(_) => {
                (Phase::Ordinary, Some(packet))
            }
            _ => (phase, Some(packet)),
        };
        // Without the FUP, the calls up to the next address are unknown. The processor still compresses
        // their returns, so those cannot be followed.
        if has_lost_fup {
            self.flow.returns.unseen = Some(Gap::Call);
        }
        self.flow.workarounds.phase = phase;
        if let Some(packet) = packet {
            self.bind(position, packet);
        }
    }

    fn hold(&mut self, phase: Phase, position: u64, packet: Packet) {
        self.flow.workarounds.phase = phase;
        self.flow.workarounds.held.push((position, packet));
    }

    /// Sees whether a packet shows that tracing was on, or off, at the held FUP.
    fn resolve_held(&mut self, position: u64, packet: Packet) {
        use Packet::*;
        let mut phase = self.flow.workarounds.phase;
        let was_on = match (phase, packet) {
            (_, TipPge(_)) | (Phase::DoubtingOverflow { in_psb: true }, PsbEnd) => Some(false),
            _ if self.flow.workarounds.held.len() == MOST_HELD => Some(true),
            (Phase::DoubtingOverflow { .. }, Psb) => {
                phase = Phase::DoubtingOverflow { in_psb: true };
                None
            }
            (Phase::DoubtingOverflow { in_psb: false }, Stop) => Some(false),
            (
                _,
                PsbEnd | Pip { .. } | Vmcs(_) | ModeExec { .. } | ModeTsx { .. } | Cbr(_) | Mnt(_),
            ) => None,
            (
                _,
                Pwre { .. } | Pwrx { .. } | Mwait { .. } | ExStop { .. } | Cfe { .. } | Evd { .. },
            ) => None,
            // This FUP belongs to an EXSTOP, which has one even while branches are not traced.
            (_, Fup(_))
                if matches!(self.flow.workarounds.held.last(), Some((_, ExStop { fup: true }))) =>
            {
                None
            }
            _ => Some(true),
        };
        let Some(was_on) = was_on else { return self.hold(phase, position, packet) };
        self.release_held(was_on);
        self.apply_workarounds(position, packet);
    }

    /// Passes on the held packets, and the doubtful FUP if it is believed.
    pub(super) fn release_held(&mut self, believe: bool) {
        let Workarounds { phase, held } = std::mem::take(&mut self.flow.workarounds);
        if phase == (Phase::DoubtingOverflow { in_psb: true }) {
            self.flow.workarounds.phase = Phase::InPsb;
        }
        for (position, packet) in held.into_iter().skip(usize::from(!believe)) {
            self.bind(position, packet);
        }
    }
}
