//! One route: the blocks that run from an address, for up to six outcomes of branches.

use super::blocks::Id;
use super::{Blocks, Class, Row, Span};
use crate::packet::Tnt;

/// The most blocks in a route, and so the most calls.
pub(crate) const LONGEST_ROUTE: usize = 48;

/// What must happen after a route's last block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Finish {
    /// Nothing: the outcomes are used up, and it leads to its next row.
    Linked,
    /// A compressed return, whose call came before the route.
    Return,
    /// A branch that takes a TIP.
    Tip,
    /// The outcomes do not fit the code, or the route is too long to keep.
    Impassable,
}

#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
pub(crate) struct Route {
    /// The return address of the first call that it leaves open.
    pub(crate) first_call: u64,
    next_first: u32,
    /// Its first block, which is that of its row.
    pub(super) start: Id,
    /// Where its parts of the [`Lists`] start.
    first_span: u32,
    first_word: u32,
    pub(super) instructions: u16,
    pub(super) blocks: u8,
    next_mask: u8,
    /// The outcomes that it is for, with their marker. With none, it leads to the next TIP.
    pub(crate) outcomes: u8,
    /// The outcomes that are left after it.
    pub(crate) rest: u8,
    /// How it changes the depth of the return stack: by the calls that it leaves open, or by -1 for
    /// a return whose call came before it.
    pub(crate) calls: i8,
    pub(crate) finish: Finish,
}

impl Route {
    pub(super) const fn vacant(start: Id) -> Self {
        Self {
            first_call: 0,
            next_first: u32::MAX,
            start,
            first_span: 0,
            first_word: 0,
            instructions: 0,
            blocks: 0,
            next_mask: 0,
            outcomes: 0,
            rest: 0,
            calls: 0,
            finish: Finish::Impassable,
        }
    }

    pub(super) fn is_vacant(&self) -> bool {
        self.outcomes == 0
    }

    #[inline(always)]
    pub(crate) fn next(&self) -> Row {
        Row { first: self.next_first, mask: self.next_mask }
    }

    pub(super) fn link(&mut self, next: Row) {
        (self.next_first, self.next_mask) = (next.first, next.mask);
    }
}

/// The parts of routes that vary in length.
#[derive(Debug, Default)]
pub(crate) struct Lists {
    spans: Vec<Span>,
    /// For each route: its address, in two words; then as distances from that, its instructions if
    /// they are listed, and the return addresses of its open calls.
    words: Vec<i32>,
    /// One loop over a route's instructions mispredicts less than one for each block, but the lists
    /// take time to make.
    pub(super) has_instructions: bool,
}

impl Lists {
    pub(super) fn clear(&mut self) {
        self.spans.clear();
        self.words.clear();
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.spans) + size_of_val(&*self.words)
    }

    #[inline(always)]
    pub(super) fn spans(&self, route: &Route) -> &[Span] {
        &self.spans[route.first_span as usize..][..route.blocks.into()]
    }

    /// An address, and the distances from it of a route's instructions, if they are listed.
    #[inline(always)]
    pub(super) fn instructions(&self, route: &Route) -> (u64, &[i32]) {
        let count = if self.has_instructions { route.instructions.into() } else { 0 };
        let words = &self.words[route.first_word as usize..][..2 + count];
        ((words[1] as u64) << 32 | u64::from(words[0] as u32), &words[2..])
    }

    /// Writes the return addresses of a route's open calls.
    #[inline]
    pub(crate) fn write_calls(&self, route: &Route, into: &mut [u64]) {
        let (start, instructions) = self.instructions(route);
        let calls = &self.words[route.first_word as usize + 2 + instructions.len()..];
        for (slot, &distance) in into.iter_mut().zip(&calls[..route.calls as usize]) {
            *slot = start.wrapping_add_signed(distance.into());
        }
    }

    /// A route with the blocks of all these, unless they are too many. It is only to be reported.
    pub(super) fn join(&mut self, routes: &[Route], theirs: &Self) -> Option<Route> {
        let mut joined = Route { first_span: self.spans.len() as u32, ..Route::vacant(0) };
        for route in routes {
            joined.blocks = joined.blocks.checked_add(route.blocks)?;
            joined.instructions = joined.instructions.checked_add(route.instructions)?;
        }
        routes.iter().for_each(|route| self.spans.extend(theirs.spans(route)));
        Some(joined)
    }

    /// Works out a route. If it is to be linked, it also gives the block that it leads to.
    pub(super) fn explore(
        &mut self,
        start: Id,
        outcomes: u8,
        blocks: &mut Blocks,
    ) -> (Route, Option<Id>) {
        let (first_span, first_word) = (self.spans.len() as u32, self.words.len() as u32);
        let impassable = Route { outcomes, first_span, first_word, ..Route::vacant(start) };
        self.follow(impassable, blocks).unwrap_or_else(|| {
            self.spans.truncate(first_span as usize);
            self.words.truncate(first_word as usize);
            (impassable, None)
        })
    }

    fn follow(&mut self, mut route: Route, blocks: &mut Blocks) -> Option<(Route, Option<Id>)> {
        let start = blocks.start_of(route.start);
        let distance = |address: u64| address.wrapping_sub(start) as i32;
        let is_near = |address: u64| i32::try_from(address.wrapping_sub(start) as i64).is_ok();
        self.words.extend([start as i32, (start >> 32) as i32]);
        let (mut id, mut outcomes) = (route.start, Tnt(route.outcomes.into()));
        // The blocks that end in the open calls.
        let mut calls = [0; LONGEST_ROUTE];
        route.finish = loop {
            let (span, last) = blocks.get(id).ok()?;
            if usize::from(route.blocks) == LONGEST_ROUTE
                || !is_near(blocks.start_of(id))
                || !is_near(last.next)
            {
                return None;
            }
            self.spans.push(span);
            if self.has_instructions {
                self.words.extend(span.of(blocks.addresses()).iter().copied().map(distance));
            }
            route.blocks += 1;
            route.instructions += span.instructions;
            if matches!(last.class, Class::Call | Class::IndirectCall) {
                calls[route.calls as usize] = id;
                route.calls += 1;
            }
            id = match last.class {
                Class::Conditional => blocks.after(id, &last, outcomes.next()?),
                Class::Return => {
                    route.calls -= 1;
                    let caller = match (outcomes.next(), usize::try_from(route.calls)) {
                        (None, _) => break Finish::Tip,
                        (Some(false), _) => return None,
                        (Some(true), Ok(depth)) => calls[depth],
                        (Some(true), Err(_)) => break Finish::Return,
                    };
                    let (_, call) = blocks.get(caller).ok()?;
                    blocks.after(caller, &call, false)
                }
                class if class.needs_packet() => break Finish::Tip,
                _ => blocks.after(id, &last, true),
            };
            if last.class.needs_packet() && outcomes == Tnt::NONE {
                break Finish::Linked;
            }
        };
        route.rest = outcomes.0 as u8;
        for &caller in &calls[..route.calls.max(0) as usize] {
            self.words.push(distance(blocks.get(caller).ok()?.1.next));
        }
        if route.calls > 0 {
            route.first_call = blocks.get(calls[0]).ok()?.1.next;
        }
        Some((route, (route.finish == Finish::Linked).then_some(id)))
    }
}
