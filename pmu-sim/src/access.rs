//! Accesses to memory, packed so that an engine can log each with one store.

use crate::machine::Geometry;

/// One read or write of memory.
///
/// | Bits | Hold |
/// |---|---|
/// | 0 to 47 | The address |
/// | 48 to 56 | The index of the instruction in its block |
/// | 57 | Whether it is a store |
/// | 58 to 60 | The size, as a power of two |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Access(u64);

const ADDRESS: u64 = (1 << 48) - 1;

impl Access {
    /// The access with these bits, of which the top three are zero.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// An access by the first instruction of a block. The size is rounded up to a power of two, and
    /// is at most 128.
    #[inline]
    pub const fn new(address: u64, size_in_bytes: usize, is_store: bool) -> Self {
        let size = if size_in_bytes > 128 { 128 } else { size_in_bytes.next_power_of_two() };
        Self(address & ADDRESS | (is_store as u64) << 57 | (size.ilog2() as u64) << 58)
    }

    /// Its bits.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The same access, of another address.
    #[inline]
    pub const fn at(self, address: u64) -> Self {
        Self(self.0 & !ADDRESS | address & ADDRESS)
    }

    /// An access of a block's first instruction, as one of the instruction at `index`.
    pub const fn by_instruction(self, index: usize) -> Self {
        Self(self.0 | (index as u64) << 48)
    }

    /// The low 48 bits of the address of its first byte.
    #[inline]
    pub const fn address(self) -> u64 {
        self.0 & ADDRESS
    }

    /// The whole address, which in a kernel has its upper bits set.
    pub(crate) const fn canonical_address(self) -> u64 {
        ((self.0 << 16) as i64 >> 16) as u64
    }

    /// The index, in its block, of the instruction that made it.
    #[inline]
    pub const fn instruction(self) -> usize {
        (self.0 >> 48 & 0x1FF) as usize
    }

    /// Takes from the front of a block's `accesses` those of the instructions up to `index`.
    pub fn take_up_to<'a>(accesses: &mut &'a [Self], index: usize) -> &'a [Self] {
        let count = accesses.iter().take_while(|access| access.instruction() <= index).count();
        let taken;
        (taken, *accesses) = accesses.split_at(count);
        taken
    }

    /// Whether it writes.
    #[inline]
    pub const fn is_store(self) -> bool {
        self.0 >> 57 & 1 == 1
    }

    #[inline]
    pub(crate) const fn is_within_a_line(self) -> bool {
        // By the bits above the store's, which a table reads faster than a shift.
        const SIZES: [u8; 64] = {
            let (mut sizes, mut index) = ([0; 64], 0);
            while index < 64 {
                sizes[index] = 1 << (index % 8);
                index += 1;
            }
            sizes
        };
        self.0 as u8 % Geometry::LINE as u8 + SIZES[(self.0 >> 58) as usize] <= Geometry::LINE as u8
    }

    #[inline]
    pub(crate) const fn last_address(self) -> u64 {
        self.address() + (1 << (self.0 >> 58 & 7)) - 1
    }
}
