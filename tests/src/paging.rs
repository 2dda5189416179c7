//! Real x86-64 page tables, in a made-up physical memory.

use std::collections::HashMap;

const PRESENT: u64 = 1;
const IS_LEAF: u64 = 1 << 7;
/// Writable, user, accessed and no-execute: bits that a walk must look past.
const OTHER_BITS: u64 = 0x8000_0000_0000_0026;
const FRAME: u64 = 0x000F_FFFF_FFFF_F000;

/// One address space.
pub struct AddressSpace {
    levels: u32,
    /// The entries that are not zero, by their physical addresses.
    entries: HashMap<u64, u64>,
    tables: u64,
}

impl AddressSpace {
    /// The top table, with a PCID beside it.
    pub const CR3: u64 = 0x1000 | 0x123;

    /// With nothing mapped, and four or five levels.
    pub fn new(levels: u32) -> Self {
        Self { levels, entries: HashMap::new(), tables: 1 }
    }

    /// The entry at a physical address.
    pub fn read(&self, physical: u64) -> u64 {
        self.entries.get(&physical).copied().unwrap_or(0)
    }

    /// Maps the page of `size` bytes that holds `address`, over whatever was there.
    pub fn map(&mut self, address: u64, size: u64) {
        // In the lowest level the same bit chooses the memory type.
        let place = self.place(address, size);
        self.entries.insert(place, 1 << 40 | OTHER_BITS | IS_LEAF | PRESENT);
    }

    /// Unmaps it as a kernel that swaps would: the entry keeps all its bits but the one.
    pub fn unmap(&mut self, address: u64, size: u64) {
        let place = self.place(address, size);
        self.entries.insert(place, self.read(place) & !PRESENT);
    }

    /// The place of the entry for a page, with tables made on the way to it.
    fn place(&mut self, address: u64, size: u64) -> u64 {
        let mut table = Self::CR3 & FRAME;
        for shift in (0..self.levels).rev().map(|level| 12 + 9 * level) {
            let place = table + (address >> shift & 0x1FF) * 8;
            if 1 << shift == size {
                return place;
            } else if self.read(place) & (PRESENT | IS_LEAF) != PRESENT {
                self.tables += 1;
                self.entries.insert(place, self.tables << 12 | OTHER_BITS | PRESENT);
            }
            table = self.read(place) & FRAME;
        }
        panic!("no page has {size} bytes")
    }
}
