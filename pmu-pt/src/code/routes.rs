//! Routes: what a whole TNT packet does from a given address, worked out once.
//!
//! Each address at which a packet has begun has a row in one flat table of routes. The low bits of a
//! packet pick a route in the row, and the route has the index of the row at which it ends. So a
//! packet costs one load, however many blocks it covers. Only an address that comes from a TIP or
//! from the return stack has to be looked up.
//!
//! Most rows see only one or two different packets, and the table must stay in the processor's
//! caches. So a row starts with one slot, and moves to a larger place when two routes collide. The
//! old place stays right but incomplete, and a link to it is mended when that first matters.

use super::route::{Lists, Route};
use super::{Blocks, Mode};
use rustc_hash::FxHashMap;

const RECENT: usize = 1 << 13;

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
    /// The address and the present place of each row, by its number.
    rows: Vec<(u64, Row)>,
    /// By address and stamp.
    numbers: FxHashMap<(u64, u16), u32>,
    /// A direct-mapped cache of those two.
    recent: Box<[Recent; RECENT]>,
    /// The address space and the mode in use, and the number that stands for them. After `clear`
    /// they get a new number, which spares clearing `recent`.
    setting: Option<(u32, Mode)>,
    stamp: u16,
    stamps: FxHashMap<(u32, Mode), u16>,
    last_stamp: u16,
}

impl Routes {
    pub(super) fn new() -> Self {
        Self {
            table: Vec::new(),
            lists: Lists::default(),
            rows: Vec::new(),
            numbers: FxHashMap::default(),
            recent: vec![Recent::default(); RECENT].try_into().expect("the length is the same"),
            setting: None,
            stamp: 0,
            stamps: FxHashMap::default(),
            last_stamp: 0,
        }
    }

    pub(super) fn clear(&mut self) {
        (self.table, self.lists, self.rows) = Default::default();
        (self.numbers, self.stamps, self.setting) = Default::default();
    }

    /// Roughly how much memory it takes.
    pub(super) fn bytes(&self) -> usize {
        self.table.len() * size_of::<Route>() + self.rows.len() * 64 + self.lists.bytes()
    }

    /// Chooses the address space and the mode of the rows to come.
    #[inline]
    pub(crate) fn select(&mut self, blocks: &Blocks, mode: Mode) {
        let setting = (blocks.space(), mode);
        if self.setting != Some(setting) {
            if self.last_stamp == u16::MAX {
                *self = Self::new();
            }
            self.setting = Some(setting);
            self.stamp = *self.stamps.entry(setting).or_insert_with(|| {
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
    pub(crate) fn row_at(&mut self, address: u64) -> Row {
        self.recent_row_at(address).unwrap_or_else(|| {
            let row = self.find_row(address);
            self.remember(address, row);
            row
        })
    }

    fn remember(&mut self, address: u64, Row { first, mask }: Row) {
        self.recent[recent_index(address)] = Recent { address, first, mask, stamp: self.stamp };
    }

    fn find_row(&mut self, address: u64) -> Row {
        let number = *self.numbers.entry((address, self.stamp)).or_insert_with(|| {
            let number = self.rows.len() as u32;
            self.rows.push((address, Row { first: self.table.len() as u32, mask: 0 }));
            self.table.push(Route::vacant(number));
            number
        });
        self.rows[number as usize].1
    }

    pub(crate) fn address_of(&self, row: Row) -> u64 {
        self.rows[self.table[row.first as usize].row as usize].0
    }

    /// Sees to it that a row has a route for some outcomes, and gives the row's present place. The
    /// route in the slot `previous` may have led here.
    pub(crate) fn provide(
        &mut self,
        old: Row,
        outcomes: u8,
        previous: usize,
        blocks: &mut Blocks,
        mode: Mode,
    ) -> Row {
        let number = self.table[old.first as usize].row;
        let (address, mut row) = self.rows[number as usize];
        if self.table[row.slot(outcomes)].outcomes != outcomes {
            let (mut route, next) = self.lists.explore(number, address, outcomes, blocks, mode);
            if let Some(next) = next {
                route.link(self.find_row(next));
            }
            row = self.make_room(row, outcomes);
            self.rows[number as usize].1 = row;
            self.table[row.slot(outcomes)] = route;
        }
        if row != old {
            self.remember(address, row);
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
        self.table.resize(row.slot(u8::MAX) + 1, Route::vacant(rival.row));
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
