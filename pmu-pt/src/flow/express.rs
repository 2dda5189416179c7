//! The hot loop: TNT and TIP packets, straight from their bytes along cached routes.
//!
//! It reports exactly the blocks that the walk would. At anything unusual, errors included, it
//! stops before the route in question and leaves that to the walk.

use super::returns::Returns;
use super::walk::Place;
use super::{Engine, Sink};
use crate::Run;
use crate::code::{Finish, Row};
use crate::packet::parse::{self, Context, EXTENDED, MTC, TIP};
use crate::packet::{Packet, Skimmer, Tnt};

/// The longest packet that is read here: a TIP with a whole address.
const WINDOW: usize = 9;
/// Outcomes that are only their marker.
const NONE: u8 = 1;

/// Whether a header is that of a TIP with an address.
#[inline(always)]
fn is_tip(header: u8) -> bool {
    header & 0x1F == TIP && 0b0101_1110 >> (header >> 5) & 1 != 0
}

/// Splits the oldest six outcomes, or all if there are fewer, from the rest.
fn split_oldest(outcomes: u64) -> (u8, u64) {
    let later = outcomes.ilog2().saturating_sub(6);
    ((outcomes >> later) as u8, outcomes & ((1 << later) - 1) | 1 << later)
}

/// The opposite of [`split_oldest`].
fn join(oldest: u8, later: u64) -> Tnt {
    let count = later.ilog2();
    Tnt(u64::from(oldest) << count | later ^ 1 << count)
}

impl<S: Sink> Skimmer for Engine<'_, '_, S> {
    #[inline]
    fn skim(&mut self, position: u64, bytes: &[u8], context: &mut Context) -> usize {
        let Place::Before(address) = self.flow.place else { return 0 };
        if !self.flow.mender.is_idle() || !self.flow.pending.is_empty() || self.owes_tick() {
            return 0;
        }
        let steady = self.cache.move_to(position).saturating_sub(position);
        let bytes = &bytes[..bytes.len().min(steady.try_into().unwrap_or(usize::MAX))];
        self.cache.trim();
        self.cache.routes.select(&self.cache.blocks, self.flow.mode);
        let row = self.cache.routes.row_at(address);
        self.express(position, bytes, row, context)
    }
}

impl<S: Sink> Engine<'_, '_, S> {
    #[inline(never)]
    fn express(
        &mut self,
        position: u64,
        bytes: &[u8],
        mut row: Row,
        context: &mut Context,
    ) -> usize {
        let Self { options, cache, flow, sink, .. } = self;
        let (mode, is_speculative) = (flow.mode, flow.is_speculative);
        let (mut depth, mut last_ip) = (flow.returns.depth, context.last_ip);
        // Where the next packet is, and the last one that moved the flow.
        let (mut at, mut last_at) = (0, usize::MAX);
        // The outcomes for the next route, and those of a long TNT that come after them.
        let (mut outcomes, mut later) = (NONE, u64::from(NONE));

        while let Some(window) = bytes.get(at..).and_then(<[u8]>::first_chunk::<WINDOW>) {
            if outcomes == NONE {
                let header = window[0];
                if later != u64::from(NONE) {
                    (outcomes, later) = split_oldest(later);
                } else if header & 1 == 0 && header > EXTENDED {
                    (outcomes, last_at) = (header >> 1, at);
                    at += 1;
                } else if !is_tip(header) {
                    let (packet, size) = match *window {
                        [0, ..] => (Packet::Pad, 1),
                        [EXTENDED, 0xA3, a, b, c, d, e, f, _] => {
                            match u64::from_le_bytes([a, b, c, d, e, f, 0, 0]) {
                                0 | 1 => break,
                                all => (later, last_at) = (all, at),
                            }
                            (Packet::Pad, 8)
                        }
                        _ if options.ticks => break,
                        [MTC, payload, ..] => (Packet::Mtc(payload), 2),
                        _ if header & 3 == 3 => match parse::cyc(window, &options.errata, false) {
                            Ok(cyc @ (Packet::Cyc(_), _)) => cyc,
                            _ => break,
                        },
                        _ => break,
                    };
                    if packet != Packet::Pad {
                        flow.clock.advance(&packet);
                    }
                    at += size;
                    continue;
                }
            }

            let route = cache.routes.route(row, outcomes);
            // The address at which the route ends, unless it is linked to its row.
            let mut target = None;
            if depth > Returns::ROOMY {
                break;
            }
            match route.finish {
                Finish::Linked => {}
                Finish::Return if depth > 0 => {
                    depth -= 1;
                    target = Some(flow.returns.addresses[depth]);
                }
                Finish::Tip | Finish::ReturnByTip => {
                    let Some(&[header, ref payload @ ..]) = bytes[at..].first_chunk::<WINDOW>()
                    else {
                        break;
                    };
                    if !is_tip(header) {
                        break;
                    }
                    last_ip = parse::expand_ip(header >> 5, u64::from_le_bytes(*payload), last_ip);
                    last_at = at;
                    at += parse::ip_packet_size(header >> 5);
                    depth = depth.saturating_sub(usize::from(route.finish == Finish::ReturnByTip));
                    target = Some(last_ip);
                }
                Finish::Unknown if !cache.is_full() => {
                    cache.routes.explore(row, outcomes, &mut cache.blocks, mode);
                    continue;
                }
                _ => break,
            }

            sink.run(Run {
                spans: cache.routes.spans_of(route),
                addresses: cache.blocks.addresses(),
                instructions: route.instructions,
                position,
                mode,
                is_speculative,
            });
            flow.returns.addresses[depth] = route.first_call;
            if route.calls > 1 {
                let later_calls = cache.routes.later_calls_of(route);
                flow.returns.addresses[depth + 1..][..later_calls.len()]
                    .copy_from_slice(later_calls);
            }
            depth += usize::from(route.calls);
            (outcomes, row) = (route.rest, route.next);
            if let Some(target) = target {
                row = cache.routes.row_at(target);
            }
        }

        (flow.returns.depth, context.last_ip) = (depth, last_ip);
        if last_at != usize::MAX {
            self.position = position.wrapping_add(last_at as u64);
            self.anchor(self.cache.routes.address_of(row));
            self.flow.outcomes = join(outcomes, later);
            self.follow_outcomes().unwrap_or_else(|failure| self.fail(failure));
        }
        at
    }
}
