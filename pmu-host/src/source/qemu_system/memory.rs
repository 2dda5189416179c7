//! The guest's memory, as the simulator reaches it: through its page tables, and then in QEMU's process.
//!
//! QEMU says where it keeps each physical address, so any layout of memory works.

use super::control::Control;
use pmu_qemu::system::monitor::Paging;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub(super) const PAGE: u64 = 1 << 12;
/// Bits of an entry in a page table.
pub(super) const PRESENT: u64 = 1;
pub(super) const WRITABLE: u64 = 2;
pub(super) const USER: u64 = 4;
/// RAM is looked up in pieces of this size, where QEMU has them in one piece too.
const REGION: u64 = 1 << 20;
/// Firmware switches between ROM and RAM here, so no answer stays true.
const SHADOWED: Range<u64> = 0xA_0000..0x10_0000;
/// So much of a trace is gathered before it is written.
const MOST_UNWRITTEN: usize = 1 << 16;

/// The guest's physical memory.
pub(super) struct Ram {
    process: File,
    /// QEMU's address for each region, or else for each of its pages, that has been asked for.
    regions: HashMap<u64, Option<u64>>,
    pages: HashMap<u64, Option<u64>>,
    /// Bytes for consecutive addresses of QEMU's, and the first of those addresses.
    unwritten: (Vec<u8>, u64),
}

impl Ram {
    pub(super) fn of_process(pid: u32) -> io::Result<Self> {
        let path = format!("/proc/{pid}/mem");
        let opened = File::options().read(true).write(true).open(&path);
        let process = opened.map_err(|error| io::Error::other(format!("{path}: {error}")))?;
        let (regions, pages, unwritten) = Default::default();
        Ok(Self { process, regions, pages, unwritten })
    }

    /// Where QEMU keeps the byte at a physical address. The rest of its page follows it there.
    pub(super) fn locate(
        &mut self,
        physical: u64,
        control: &mut Control,
    ) -> io::Result<Option<u64>> {
        let (region, page) = (physical - physical % REGION, physical - physical % PAGE);
        if SHADOWED.contains(&physical) {
            return control.host_address(physical);
        }
        if region != 0 && !self.regions.contains_key(&region) {
            let first = control.host_address(region)?;
            let last = control.host_address(region + REGION - 1)?;
            self.regions.insert(region, first.filter(|first| last == Some(first + REGION - 1)));
        }
        if let Some(&Some(start)) = self.regions.get(&region) {
            return Ok(Some(start + physical % REGION));
        }
        let start = match self.pages.get(&page) {
            Some(&known) => known,
            None => *self.pages.entry(page).insert_entry(control.host_address(page)?).get(),
        };
        Ok(start.map(|start| start + physical % PAGE))
    }

    /// Reads at an address that [`locate`](Self::locate) gave.
    pub(super) fn read(&mut self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.flush()?;
        self.process.read_exact_at(bytes, address)
    }

    /// Writes at such an address, by the time of the next [`flush`](Self::flush).
    pub(super) fn write(&mut self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let (unwritten, start) = &self.unwritten;
        if start + unwritten.len() as u64 != address || unwritten.len() >= MOST_UNWRITTEN {
            self.flush()?;
            self.unwritten.1 = address;
        }
        self.unwritten.0.extend(bytes);
        Ok(())
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        let (unwritten, start) = &mut self.unwritten;
        let result = self.process.write_all_at(unwritten, *start);
        *start += unwritten.len() as u64;
        unwritten.clear();
        result
    }
}

/// The physical address of a `linear` one, if its page is present and has the bits that an access
/// `needs`. `read` gives the eight bytes at an aligned physical address, if there is memory.
pub(super) fn translate(
    paging: &Paging,
    linear: u64,
    needs: u64,
    mut read: impl FnMut(u64) -> Option<u64>,
) -> Option<u64> {
    const LARGE: u64 = 0x80;
    const ADDRESS: u64 = 0xF_FFFF_FFFF_F000;
    let has = |register: u64, bit: u32| register >> bit & 1 == 1;
    let (is_on, protects, has_pse, has_pae) =
        (has(paging.cr0, 31), has(paging.cr0, 16), has(paging.cr4, 4), has(paging.cr4, 5));
    let linear = if paging.is_long_mode() { linear } else { linear & 0xFFFF_FFFF };
    // The first table, and the bits of the address below each table's index.
    let (mut table, shifts): (u64, &[u32]) = match has_pae {
        _ if !is_on => return Some(linear),
        _ if paging.is_long_mode() => (paging.cr3 & ADDRESS, &[39, 30, 21, 12]),
        true => (paging.cr3 & 0xFFFF_FFE0, &[30, 21, 12]),
        false => (paging.cr3 & 0xFFFF_F000, &[22, 12]),
    };
    let needs = PRESENT | if protects { needs } else { needs & !WRITABLE };
    let size = if has_pae { 8 } else { 4 };
    for &shift in shifts {
        let place = table + (linear >> shift) % (PAGE / size) * size;
        let entry = read(place & !7)? >> (8 * (place % 8)) & u64::MAX >> (64 - 8 * size);
        // The top entries of PAE have no bits for protection.
        let needs = if shift == 30 && !paging.is_long_mode() { PRESENT } else { needs };
        if entry & needs != needs {
            return None;
        }
        table = entry & ADDRESS;
        if shift == 12 || entry & LARGE != 0 && (has_pae || has_pse) {
            return Some(table >> shift << shift | linear & ((1 << shift) - 1));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_paging_is_walked_with_its_large_pages_and_its_protection() {
        let walk = |[cr4, efer]: [u64; 2], words: &[(u64, u64)], linear, writes| {
            let paging = Paging { cr0: 0x8001_0001, cr3: 0x1000, cr4, efer };
            let read = |at| Some(words.iter().find(|word| word.0 == at).map_or(0, |word| word.1));
            translate(&paging, linear, if writes { WRITABLE } else { PRESENT }, read)
        };
        let (legacy, pae, long) = ([0x10, 0], [0x20, 0], [0x20, 0x500]);
        let tables = [(0x1000, 0x2003 << 32 | 0x80_0083), (0x2008, 0x7001 << 32)];
        assert_eq!(walk(legacy, &tables, 0x12_3456, true), Some(0x92_3456));
        assert_eq!(walk(legacy, &tables, 0x40_3456, false), Some(0x7456));
        assert_eq!(walk(legacy, &tables, 0x40_3456, true), None);
        assert_eq!(walk(legacy, &tables, 0x40_2456, false), None);
        let tables = [(0x1018, 0x2001), (0x2008, 1 << 63 | 0x1_0020_0083)];
        assert_eq!(walk(pae, &tables, 0xC021_2345, true), Some(0x1_0021_2345));
        let tables = [(0x1FF8, 0x2003), (0x2FF0, 0x3003), (0x3000, 0x4003), (0x4008, 0x9003)];
        assert_eq!(walk(long, &tables, 0xFFFF_FFFF_8000_1234, true), Some(0x9234));
        assert_eq!(walk(long, &tables, 0x1234, false), None);
        assert_eq!(translate(&Paging::default(), 0x1234, USER, |_| None), Some(0x1234));
    }
}
