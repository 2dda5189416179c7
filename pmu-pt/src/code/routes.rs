//! Routes: what a whole TNT packet does from a given address, worked out once.
//!
//! Each address at which a packet has begun has a row in one flat table of routes. The low bits of a
//! packet pick a route in the row, and the route has the index of the row at which it ends. So a
//! packet costs one load, however many blocks it covers. Only an address that comes from a TIP or
//! from the return stack has to be looked up.
//!
//! Most rows see only one or two different packets, and the table must stay in the processor's
//! caches. So a row starts with one slot, and moves to a larger place when two routes collide. The
//! old place stays right but incomplete, and a link to it is updated when that first matters.

use super::Blocks;
use super::blocks::Id;
use super::chains::Chains;
use super::route::{Lists, Route};
use rustc_hash::FxHashMap;

const RECENT: usize = 1 << 13;
/// Room that is asked for at once, since growing the table means copying it.
const ROOM: usize = 1 << 18;

/// The place of a row in the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Row {
    pub(super) first: u32,
    /// Its length, less one.
    pub(super) mask: u8,
}

impl Row {
    #[inline(always)]
    pub(crate) fn slot(self, outcomes: u8) -> usize {
        self.first as usize + usize::from(outcomes & self.mask)
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Recent {
    address: u64,
    first: u32,
    mask: u8,
    stamp: u16,
}

pub(crate) struct Routes {
    table: Vec<Route>,
    pub(crate) lists: Lists,
    pub(crate) chains: Chains,
    /// The present place of the row at each block that has one.
    rows: Vec<Option<Row>>,
    /// The blocks that have a row.
    with_rows: Vec<Id>,
    /// A direct-mapped cache of the rows by address.
    recent: Box<[Recent; RECENT]>,
    /// The address space and the mode in use, and the number that stands for them. After `clear`
    /// they get a new number, which spares clearing `recent`.
    setting: Option<usize>,
    stamp: u16,
    stamps: FxHashMap<usize, u16>,
    last_stamp: u16,
}

impl Routes {
    pub(super) fn new() -> Self {
        Self {
            table: Vec::with_capacity(ROOM),
            lists: Lists::default(),
            chains: Chains::default(),
            rows: Vec::new(),
            with_rows: Vec::new(),
            recent: vec![Recent::default(); RECENT].try_into().expect("the length is the same"),
            setting: None,
            stamp: 0,
            stamps: FxHashMap::default(),
            last_stamp: 0,
        }
    }

    /// Its time depends only on what was added since it was last called.
    pub(super) fn clear(&mut self) {
        self.table.clear();
        self.lists.clear();
        self.chains.clear();
        self.with_rows.drain(..).for_each(|id| self.rows[id as usize] = None);
        (self.stamps, self.setting) = Default::default();
    }

    /// Roughly how much memory it takes.
    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.table) + size_of_val(&*self.rows) + self.lists.bytes()
    }

    /// Takes the address space and the mode of `blocks` for the rows to come.
    #[inline]
    pub(crate) fn select(&mut self, blocks: &Blocks, lists_instructions: bool) {
        if self.setting != Some(blocks.setting()) && self.last_stamp >= u16::MAX - 1 {
            *self = Self::new();
        }
        if lists_instructions && !self.lists.has_instructions {
            self.clear();
            self.lists.has_instructions = true;
        }
        if self.setting != Some(blocks.setting()) {
            self.setting = Some(blocks.setting());
            self.stamp = *self.stamps.entry(blocks.setting()).or_insert_with(|| {
                self.last_stamp += 1;
                self.last_stamp
            });
        }
    }

    #[inline(always)]
    pub(crate) fn table(&self) -> &[Route] {
        &self.table
    }

    #[inline(always)]
    pub(crate) fn recent_row_at(&self, address: u64) -> Option<Row> {
        let Recent { address: known, first, mask, stamp } = self.recent[recent_index(address)];
        (known == address && stamp == self.stamp).then_some(Row { first, mask })
    }

    #[inline]
    pub(crate) fn row_at(&mut self, address: u64, blocks: &mut Blocks) -> Row {
        self.recent_row_at(address).unwrap_or_else(|| {
            let row = self.row_of(blocks.id_at(address));
            self.remember(address, row);
            row
        })
    }

    fn remember(&mut self, address: u64, Row { first, mask }: Row) {
        self.recent[recent_index(address)] = Recent { address, first, mask, stamp: self.stamp };
    }

    fn row_of(&mut self, id: Id) -> Row {
        if self.rows.len() <= id as usize {
            self.rows.resize(id as usize + 1, None);
        }
        *self.rows[id as usize].get_or_insert_with(|| {
            self.with_rows.push(id);
            self.table.push(Route::vacant(id));
            Row { first: self.table.len() as u32 - 1, mask: 0 }
        })
    }

    #[inline]
    pub(crate) fn start_of(&self, row: Row) -> Id {
        self.table[row.first as usize].start
    }

    pub(crate) fn address_of(&self, row: Row, blocks: &Blocks) -> u64 {
        blocks.start_of(self.start_of(row))
    }

    /// Sees to it that a row has a route for some outcomes, and gives the row's present place. The
    /// route in the slot `previous` may have led here.
    pub(crate) fn provide(
        &mut self,
        old: Row,
        outcomes: u8,
        previous: usize,
        blocks: &mut Blocks,
    ) -> Row {
        let start = self.start_of(old);
        let mut row = self.row_of(start);
        if self.table[row.slot(outcomes)].outcomes != outcomes {
            let (mut route, next) = self.lists.explore(start, outcomes, blocks);
            if let Some(next) = next {
                route.link(self.row_of(next));
            }
            row = self.make_room(row, outcomes);
            self.rows[start as usize] = Some(row);
            self.table[row.slot(outcomes)] = route;
        }
        if row != old {
            self.remember(blocks.start_of(start), row);
            if let Some(previous) = self.table.get_mut(previous).filter(|route| route.next() == old)
            {
                previous.link(row);
            }
        }
        row
    }

    /// Moves a row, if need be, to a place where the slot for these outcomes is vacant.
    fn make_room(&mut self, old: Row, outcomes: u8) -> Row {
        let rival = self.table[old.slot(outcomes)];
        if rival.is_vacant() {
            return old;
        }
        // As many bits as tell the two apart.
        let difference = rival.outcomes ^ outcomes;
        let row = Row { first: self.table.len() as u32, mask: difference ^ (difference - 1) };
        self.table.resize(row.slot(u8::MAX) + 1, Route::vacant(rival.start));
        for slot in old.slot(0)..=old.slot(u8::MAX) {
            let route = self.table[slot];
            if !route.is_vacant() {
                self.table[row.slot(route.outcomes)] = route;
            }
        }
        row
    }
}

#[inline(always)]
fn recent_index(address: u64) -> usize {
    (address ^ address >> 13) as usize % RECENT
}
