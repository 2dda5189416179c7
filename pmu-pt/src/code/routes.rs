//! Routes: what a whole TNT packet does from a given address, worked out once.
//!
//! Each address at which a packet has begun has a row in one flat table, with a slot for each of
//! the 127 strings of up to six outcomes. A slot has the index of a route, and a route has the index
//! of the row at which it ends. So a packet costs two loads, however many blocks it covers. Only an
//! address that comes from a TIP or from the return stack has to be looked up.

use super::{Blocks, Class, Mode, Span};
use crate::packet::Tnt;
use rustc_hash::FxHashMap;

/// The most blocks in a route, and so the most calls.
pub(crate) const LONGEST_ROUTE: usize = 48;
const SLOTS: usize = 128;
const RECENT: usize = 1 << 13;

/// The index of a row's first slot.
pub(crate) type Row = u32;

/// What must happen after a route's last block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Finish {
    /// Nothing: the outcomes are used up, and it leads to `next`.
    Linked,
    /// A compressed return, whose call came before the route.
    Return,
    /// A branch that takes a TIP.
    Tip,
    /// A return that takes a TIP, and whose call came before the route.
    ReturnByTip,
    /// The outcomes do not fit the code, or the route is too long to keep.
    Impassable,
    /// The slot has not been filled yet.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
pub(crate) struct Route {
    /// The return address of the first call that the route leaves open.
    pub(crate) first_call: u64,
    pub(crate) next: Row,
    pub(crate) instructions: u32,
    spans: u32,
    later_calls: u32,
    blocks: u8,
    /// How many calls it leaves open.
    pub(crate) calls: u8,
    /// The outcomes that are left after it, with their marker.
    pub(crate) rest: u8,
    pub(crate) finish: Finish,
}

impl Route {
    const UNKNOWN: Self = Self {
        first_call: 0,
        next: 0,
        instructions: 0,
        spans: 0,
        later_calls: 0,
        blocks: 0,
        calls: 0,
        rest: 1,
        finish: Finish::Unknown,
    };
    const IMPASSABLE: Self = Self { finish: Finish::Impassable, ..Self::UNKNOWN };
}

/// An address space and a mode, in one word that is never 0.
type Setting = u64;

pub(crate) struct Routes {
    slots: Vec<u32>,
    routes: Vec<Route>,
    spans: Vec<Span>,
    later_calls: Vec<u64>,
    /// The address of each row.
    starts: Vec<u64>,
    rows: FxHashMap<(u64, Setting), Row>,
    /// A direct-mapped cache of `rows`, for the setting below.
    recent: Box<[(u64, Row, u32); RECENT]>,
    setting: Setting,
    /// Entries of `recent` count only if they have this number, which each setting has its own of.
    stamp: u32,
    stamps: FxHashMap<Setting, u32>,
    last_stamp: u32,
}

impl Routes {
    pub(super) fn new() -> Self {
        Self {
            slots: Vec::new(),
            routes: vec![Route::UNKNOWN, Route::IMPASSABLE],
            spans: Vec::new(),
            later_calls: Vec::new(),
            starts: Vec::new(),
            rows: FxHashMap::default(),
            recent: vec![(0, 0, 0); RECENT].try_into().expect("the length is the same"),
            setting: 0,
            stamp: 0,
            stamps: FxHashMap::default(),
            last_stamp: 0,
        }
    }

    pub(super) fn clear(&mut self) {
        if self.last_stamp > u32::MAX / 2 {
            *self = Self::new();
        }
        self.slots.clear();
        self.routes.truncate(2);
        self.spans.clear();
        self.later_calls.clear();
        self.starts.clear();
        // Clearing a map takes as long as it once was large.
        (self.rows, self.stamps, self.setting) = Default::default();
    }

    /// Roughly how much memory it takes.
    pub(super) fn bytes(&self) -> usize {
        self.starts.len() * (SLOTS * 4 + 56)
            + self.routes.len() * size_of::<Route>()
            + (self.spans.len() + self.later_calls.len()) * 8
    }

    /// Chooses the address space and the mode of the rows to come.
    #[inline]
    pub(crate) fn select(&mut self, blocks: &Blocks, mode: Mode) {
        let setting = u64::from(blocks.space()) << 8 | mode as u64;
        if setting != self.setting {
            self.setting = setting;
            self.stamp = *self.stamps.entry(setting).or_insert_with(|| {
                self.last_stamp += 1;
                self.last_stamp
            });
        }
    }

    #[inline(always)]
    pub(crate) fn row_at(&mut self, address: u64) -> Row {
        let index = (address ^ address >> 13) as usize % RECENT;
        let (known, row, stamp) = self.recent[index];
        if known == address && stamp == self.stamp { row } else { self.find_row(address, index) }
    }

    #[cold]
    fn find_row(&mut self, address: u64, index: usize) -> Row {
        let row = self.row_of(address);
        self.recent[index] = (address, row, self.stamp);
        row
    }

    fn row_of(&mut self, address: u64) -> Row {
        *self.rows.entry((address, self.setting)).or_insert_with(|| {
            self.starts.push(address);
            self.slots.extend([0; SLOTS]);
            (self.slots.len() - SLOTS) as Row
        })
    }

    #[inline]
    pub(crate) fn address_of(&self, row: Row) -> u64 {
        self.starts[row as usize / SLOTS]
    }

    /// The route for some outcomes, with their marker. With none, it leads to the next TIP.
    #[inline(always)]
    pub(crate) fn route(&self, row: Row, outcomes: u8) -> &Route {
        &self.routes[self.slots[row as usize + usize::from(outcomes)] as usize]
    }

    #[inline(always)]
    pub(crate) fn spans_of(&self, route: &Route) -> &[Span] {
        &self.spans[route.spans as usize..][..route.blocks.into()]
    }

    /// The return addresses of the open calls after the first.
    #[inline]
    pub(crate) fn later_calls_of(&self, route: &Route) -> &[u64] {
        &self.later_calls[route.later_calls as usize..][..usize::from(route.calls) - 1]
    }

    /// Fills a slot.
    #[cold]
    pub(crate) fn explore(&mut self, row: Row, outcomes: u8, blocks: &mut Blocks, mode: Mode) {
        let spans = self.spans.len();
        let route = self.follow(self.address_of(row), Tnt(outcomes.into()), blocks, mode);
        self.slots[row as usize + usize::from(outcomes)] = match route {
            Some(route) => {
                self.routes.push(route);
                self.routes.len() as u32 - 1
            }
            None => {
                self.spans.truncate(spans);
                1
            }
        };
    }

    fn follow(
        &mut self,
        mut address: u64,
        mut outcomes: Tnt,
        blocks: &mut Blocks,
        mode: Mode,
    ) -> Option<Route> {
        let mut route = Route { spans: self.spans.len() as u32, ..Route::UNKNOWN };
        let (mut calls, mut open) = ([0; LONGEST_ROUTE], 0);
        route.finish = loop {
            if usize::from(route.blocks) == LONGEST_ROUTE {
                return None;
            }
            let (span, last) = blocks.at(address, mode).ok()?;
            self.spans.push(span);
            route.blocks += 1;
            route.instructions += u32::from(span.instructions);
            if matches!(last.class, Class::Call | Class::IndirectCall) {
                calls[open] = last.next;
                open += 1;
            }
            address = match last.class {
                Class::Conditional if outcomes.next()? => last.target,
                Class::Conditional => last.next,
                Class::Return => match (outcomes.next(), open.checked_sub(1)) {
                    (Some(false), _) => return None,
                    (Some(true), None) => break Finish::Return,
                    (None, None) => break Finish::ReturnByTip,
                    (outcome, Some(caller)) => {
                        open = caller;
                        if outcome.is_none() {
                            break Finish::Tip;
                        }
                        calls[caller]
                    }
                },
                class if class.needs_packet() => break Finish::Tip,
                _ => last.target,
            };
            if last.class.needs_packet() && outcomes == Tnt::NONE {
                route.next = self.row_of(address);
                break Finish::Linked;
            }
        };
        (route.rest, route.calls, route.first_call) = (outcomes.0 as u8, open as u8, calls[0]);
        route.later_calls = self.later_calls.len() as u32;
        self.later_calls.extend(calls[..open].iter().skip(1));
        Some(route)
    }
}
