//! The hot loop. It calls nothing but the sink, so that its state stays in registers.

use super::Sink;
use super::returns::Returns;
use crate::code::{Cache, Finish, Route, Row, Run, Setting};
use crate::packet::parse::{self, EXTENDED, TIP};
use std::hint::cold_path;

/// No outcomes: only the stop bit of a TNT is left.
pub(super) const NONE: u8 = 1;

/// The longest packet that is read here: a TIP with a whole address.
type Window = [u8; 9];

/// Why the loop has stopped.
#[derive(PartialEq)]
pub(super) enum Halt {
    /// The next packet is no short TNT, TIP or PAD, or is too near the end.
    OtherPacket,
    /// The next packet does not begin before the limit.
    Limit,
    /// The flow has come to this address, whose row is not at hand.
    NoRow(u64),
    /// The row has no route for the outcomes.
    NoRoute,
    /// The next route needs the general code in `walk`.
    Unusual,
}

#[derive(Clone, Copy)]
pub(super) struct LoopState {
    pub(super) row: Row,
    /// The outcomes of a TNT that have not been used, with their stop bit.
    pub(super) outcomes: u8,
    /// The slot of the last route.
    pub(super) previous: usize,
    pub(super) last_ip: u64,
    /// The index of the next packet, and of the last one that moved the flow.
    pub(super) at: usize,
    pub(super) last_at: usize,
}

/// The size of each TIP with an address, by its header. Else 0.
static TIP_SIZES: [u8; 256] = {
    let (mut sizes, mut form) = ([0; 256], 1);
    while form < 8 {
        sizes[(form << 5 | TIP) as usize] = parse::ip_packet_size(form) as u8;
        form += 1;
    }
    sizes
};

impl LoopState {
    pub(super) fn new(row: Row, last_ip: u64) -> Self {
        Self { row, outcomes: NONE, previous: usize::MAX, last_ip, at: 0, last_at: usize::MAX }
    }

    pub(super) fn last_at(&self) -> Option<usize> {
        (self.last_at != usize::MAX).then_some(self.last_at)
    }

    #[inline(always)]
    pub(super) fn take_packet(&mut self, size: usize) {
        (self.last_at, self.at) = (self.at, self.at + size);
    }

    #[inline(never)]
    pub(super) fn run(
        &mut self,
        bytes: &[u8],
        limit: usize,
        cache: &Cache,
        setting: &Setting,
        returns: &mut Returns,
        sink: &mut impl Sink,
    ) -> Halt {
        let (table, depth) = (cache.routes.table(), returns.depth);
        let within = &bytes[..bytes.len().min(limit.saturating_add(size_of::<Window>() - 1))];
        let mut local =
            Loop { state: *self, depth, bytes, within, table, cache, setting, returns, sink };
        let Err(halt) = local.run();
        (*self, returns.depth) = (local.state, local.depth);
        if halt == Halt::OtherPacket && self.at >= limit { Halt::Limit } else { halt }
    }
}

struct Loop<'a, S> {
    state: LoopState,
    depth: usize,
    bytes: &'a [u8],
    /// Those that have a window only before the limit. A deferred TIP may lie past it.
    within: &'a [u8],
    table: &'a [Route],
    cache: &'a Cache<'a>,
    setting: &'a Setting,
    returns: &'a mut Returns,
    sink: &'a mut S,
}

#[inline(always)]
fn halt<T>(halt: Halt) -> Result<T, Halt> {
    cold_path();
    Err(halt)
}

impl<'a, S: Sink> Loop<'a, S> {
    #[inline(always)]
    fn run(&mut self) -> Result<std::convert::Infallible, Halt> {
        if self.state.outcomes != NONE {
            self.use_outcomes()?;
        }
        loop {
            // This branch depends only on the trace's bytes, so the host resolves a misprediction early.
            let Some(window) = self.window(self.within) else { return halt(Halt::OtherPacket) };
            let header = window[0];
            if header & 1 != 0 {
                if TIP_SIZES[usize::from(header)] == 0 {
                    return halt(Halt::OtherPacket);
                }
                let route = self.route(NONE)?;
                if route.finish != Finish::Tip {
                    return halt(Halt::Unusual);
                }
                self.take_tip(route, window)?;
            } else if header > EXTENDED {
                self.state.outcomes = header >> 1;
                self.state.take_packet(1);
                self.use_outcomes()?;
            } else if header == 0 {
                self.state.at += 1;
            } else {
                return halt(Halt::OtherPacket);
            }
        }
    }

    #[inline(always)]
    fn window(&self, bytes: &'a [u8]) -> Option<&'a Window> {
        bytes.get(self.state.at..)?.first_chunk()
    }

    #[inline(always)]
    fn route(&mut self, outcomes: u8) -> Result<&'a Route, Halt> {
        let slot = self.state.row.slot(outcomes);
        match self.table.get(slot) {
            _ if self.depth > Returns::ROOMY => halt(Halt::Unusual),
            Some(route) if route.outcomes == outcomes => {
                self.state.previous = slot;
                Ok(route)
            }
            _ => halt(Halt::NoRoute),
        }
    }

    #[inline(always)]
    fn use_outcomes(&mut self) -> Result<(), Halt> {
        loop {
            let route = self.route(self.state.outcomes)?;
            if route.finish == Finish::Linked {
                self.travel(route);
                (self.state.row, self.state.outcomes) = (route.next(), NONE);
                return Ok(());
            } else if route.finish == Finish::Return && self.depth > 0 {
                self.report(route);
                self.depth -= 1;
                self.state.outcomes = route.rest;
                self.jump(self.returns.addresses[self.depth])?;
            } else {
                // The TIP was deferred past these outcomes.
                let tip =
                    self.window(self.bytes).filter(|window| TIP_SIZES[usize::from(window[0])] != 0);
                let (Finish::Tip, Some(window)) = (route.finish, tip) else {
                    return halt(Halt::Unusual);
                };
                self.state.outcomes = route.rest;
                self.take_tip(route, window)?;
            }
            if self.state.outcomes == NONE {
                return Ok(());
            }
        }
    }

    #[inline(always)]
    fn take_tip(
        &mut self,
        route: &Route,
        &[header, ref payload @ ..]: &Window,
    ) -> Result<(), Halt> {
        self.travel(route);
        self.state.take_packet(TIP_SIZES[usize::from(header)].into());
        self.state.last_ip =
            parse::expand_ip(header >> 5, u64::from_le_bytes(*payload), self.state.last_ip);
        self.jump(self.state.last_ip)
    }

    /// Reports a route, and does what it does to the return stack.
    #[inline(always)]
    fn travel(&mut self, route: &Route) {
        self.report(route);
        // Storing the address that may not be needed costs less than a branch.
        self.returns.addresses[self.depth] = route.first_call;
        if route.calls > 1 {
            cold_path();
            self.cache.routes.lists.write_calls(route, &mut self.returns.addresses[self.depth..]);
        }
        self.depth = (self.depth as isize + isize::from(route.calls)).max(0) as usize;
    }

    #[inline(always)]
    fn report(&mut self, route: &Route) {
        self.sink.run(Run::of_route(route, self.cache, self.setting));
    }

    #[inline(always)]
    fn jump(&mut self, address: u64) -> Result<(), Halt> {
        let Some(row) = self.cache.routes.recent_row_at(address) else {
            return halt(Halt::NoRow(address));
        };
        self.state.row = row;
        Ok(())
    }
}
