//! The fast path: TNT and TIP packets, straight from their bytes along cached routes.
//!
//! It reports exactly the blocks that the walk would. At anything unusual, errors included, it
//! stops before the route in question and leaves that to the walk.

use super::hot_loop::{Halt, LoopState, NONE};
use super::replay::Follower;
use super::walk::IpState;
use super::{Engine, Sink};
use crate::code::Setting;
use crate::packet::parse::{self, Context, EXTENDED, MTC};
use crate::packet::{FastPath, Packet, Tnt};

/// Splits the oldest six outcomes, or all if there are fewer, from the rest.
fn split_oldest(Tnt(outcomes): Tnt) -> (u8, Tnt) {
    let later = outcomes.ilog2().saturating_sub(6);
    ((outcomes >> later) as u8, Tnt(outcomes & ((1 << later) - 1) | 1 << later))
}

/// The opposite of [`split_oldest`].
fn join(oldest: u8, Tnt(later): Tnt) -> Tnt {
    let count = later.ilog2();
    Tnt(u64::from(oldest) << count | later ^ 1 << count)
}

impl<S: Sink> FastPath for Engine<'_, '_, S> {
    #[inline]
    fn fast_path(&mut self, position: u64, bytes: &[u8], context: &mut Context) -> usize {
        let IpState::Before(address) = self.flow.ip_state else { return 0 };
        if !self.flow.workarounds.is_idle() || !self.flow.pending.is_empty() || self.is_tick_due() {
            return 0;
        }
        let steady = self.cache.move_to(position, self.flow.mode).saturating_sub(position);
        let bytes = &bytes[..bytes.len().min(steady.try_into().unwrap_or(usize::MAX))];
        self.cache.trim();
        self.cache.routes.select(&self.cache.blocks, S::READS_ADDRESSES);

        let mut state = LoopState::new(
            self.cache.routes.row_at(address, &mut self.cache.blocks),
            context.last_ip,
        );
        let later = self.run_hot_loop(&mut state, position, bytes);
        context.last_ip = state.last_ip;
        if let Some(last_at) = state.last_at() {
            self.position = position.wrapping_add(last_at as u64);
            self.anchor(self.cache.routes.address_of(state.row, &self.cache.blocks));
            self.flow.outcomes = join(state.outcomes, later);
            self.follow_outcomes().unwrap_or_else(|failure| self.fail(failure));
        }
        state.at
    }
}

impl<S: Sink> Engine<'_, '_, S> {
    /// Runs the hot loop, and restarts it after each halt that is simple to deal with. It returns the
    /// outcomes of a long TNT that the loop has not used yet.
    fn run_hot_loop(&mut self, state: &mut LoopState, position: u64, bytes: &[u8]) -> Tnt {
        let Self { options, cache, flow, sink, .. } = self;
        let setting = Setting { position, mode: flow.mode, is_speculative: flow.is_speculative };
        let mut later = Tnt::NONE;
        loop {
            // The rest of a long TNT comes before the next packet.
            let visible = if later == Tnt::NONE { bytes } else { &[] };
            let returns = &mut flow.returns;
            match (Follower { state, bytes: visible, cache, setting: &setting, returns }).run(*sink)
            {
                Halt::OtherPacket if later != Tnt::NONE => {
                    (state.outcomes, later) = split_oldest(later)
                }
                Halt::OtherPacket => {
                    debug_assert_eq!(state.outcomes, NONE);
                    let rest = &bytes[state.at..];
                    let (packet, size) = match *rest {
                        [EXTENDED, 0xA3, a, b, c, d, e, f, ..] => {
                            let outcomes = u64::from_le_bytes([a, b, c, d, e, f, 0, 0]);
                            if outcomes > Tnt::NONE.0 {
                                later = Tnt(outcomes);
                                state.take_packet(8);
                                continue;
                            }
                            return later;
                        }
                        _ if options.ticks => return later,
                        [MTC, payload, ..] => (Packet::Mtc(payload), 2),
                        [header, ..] if header & 3 == 3 => {
                            match parse::cyc(rest, &options.errata, false) {
                                Ok(cyc @ (Packet::Cyc(_), _)) => cyc,
                                _ => return later,
                            }
                        }
                        _ => return later,
                    };
                    flow.clock.advance(&packet);
                    state.at += size;
                }
                _ => return later,
            }
        }
    }
}
