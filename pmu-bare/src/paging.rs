//! The size of the page that holds an address, by a walk that is safe in an NMI.

use core::arch::asm;
use pmu_core::PhysicalAddress;

const PRESENT: u64 = 1;
/// In an entry that is not present, this bit is the kernel's to use.
const IS_LEAF: u64 = 1 << 7;
const FRAME: u64 = 0x000F_FFFF_FFFF_F000;
const CR4_FIVE_LEVELS: u64 = 1 << 12;

/// One address space, with four or five levels of tables.
///
/// ```
/// use pmu_bare::PageTables;
/// use pmu_core::Options;
///
/// /// Where the kernel has mapped all physical memory.
/// const DIRECT_MAP: u64 = 0xFFFF_8000_0000_0000;
///
/// let options = Options::new().page_sizes(&|address| {
///     // SAFETY: the driver calls this in ring 0, and every page table is in the direct map.
///     unsafe { PageTables::live().page_size_at_offset(address, DIRECT_MAP) }
/// });
/// ```
///
/// In a guest, the answer is that of the guest's own tables. The TLB's entry may be smaller, if the
/// host has smaller pages under it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageTables {
    root: PhysicalAddress,
    levels: u32,
}

impl PageTables {
    /// The tables that a value of CR3 names.
    pub const fn new(cr3: u64, has_five_levels: bool) -> Self {
        Self { root: PhysicalAddress(cr3 & FRAME), levels: if has_five_levels { 5 } else { 4 } }
    }

    /// The tables that this processor is using.
    ///
    /// # Safety
    /// It must be called in ring 0.
    pub unsafe fn live() -> Self {
        let (cr3, cr4): (u64, u64);
        // SAFETY: the caller says that this is ring 0, and reading has no effect.
        unsafe {
            asm!("mov {}, cr3", "mov {}, cr4", out(reg) cr3, out(reg) cr4, options(nomem, nostack, preserves_flags));
        }
        Self::new(cr3, cr4 & CR4_FIVE_LEVELS != 0)
    }

    /// The bytes in the page that holds `address`; `None` if none does.
    ///
    /// `read` gives the entry at a physical address, or `None` if that cannot be read without a
    /// fault. Each entry is read once, so another CPU may change the tables meanwhile.
    pub fn page_size(
        self,
        address: u64,
        mut read: impl FnMut(PhysicalAddress) -> Option<u64>,
    ) -> Option<u64> {
        let unused = 52u32.wrapping_sub(self.levels.wrapping_mul(9));
        if (address.wrapping_shl(unused) as i64).wrapping_shr(unused) as u64 != address {
            return None;
        }
        let mut table = self.root.0;
        for level in (0..self.levels).rev() {
            let shift = level.wrapping_mul(9).wrapping_add(12);
            let entry = read(PhysicalAddress(table | (address.wrapping_shr(shift) & 0x1FF) << 3))?;
            if entry & PRESENT == 0 {
                return None;
            } else if level == 0 || entry & IS_LEAF != 0 {
                // Above 1 GiB the bit is reserved, and an access would fault.
                return (level <= 2).then(|| 1u64.wrapping_shl(shift));
            }
            table = entry & FRAME;
        }
        None
    }

    /// Like [`page_size`](Self::page_size), for a kernel that maps physical memory at `offset`.
    ///
    /// # Safety
    /// Every frame that an entry may name as a table is mapped there. A table that is freed is not
    /// used for anything else until every CPU has answered an interrupt, as after a TLB shootdown.
    pub unsafe fn page_size_at_offset(self, address: u64, offset: u64) -> Option<u64> {
        self.page_size(address, |PhysicalAddress(entry)| {
            let entry =
                core::ptr::with_exposed_provenance::<u64>(offset.wrapping_add(entry) as usize);
            // SAFETY: the caller says that it is mapped, and an aligned word is read whole.
            Some(unsafe { entry.read_volatile() })
        })
    }
}
