//! The memory that a simulated processor may write by itself.

use alloc::vec::Vec;
use core::cell::Cell;
use core::iter::repeat_with;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use spin::mutex::SpinMutex;

pub(crate) const PAGE: usize = 4096;
/// Above 32 bits, so that a driver that cuts an address short misses.
const FIRST_PHYSICAL: u64 = 1 << 32;

type Words = &'static [AtomicU64];

/// Pinned memory is never freed. What a simulator leaves behind waits here for the next one.
static POOL: SpinMutex<Vec<Words>> = SpinMutex::new(Vec::new());

#[derive(Clone, Copy)]
pub(crate) enum Address {
    Linear(u64),
    Physical(u64),
}

/// An access to this address found no memory, and did not happen.
pub(crate) struct Stray(pub(crate) u64);

pub(crate) struct Memory {
    /// Each with its physical address.
    pub(crate) mapped: Vec<(Words, u64)>,
    pub(crate) borrowed: Vec<Words>,
    pub(crate) next_physical: u64,
    /// The linear addresses at which the memory of guests starts.
    pub(crate) of_guests: Vec<u64>,
    pub(crate) is_in_guest: bool,
    /// The names of PEBS and of Intel PT, if they have written the memory of the side that was not
    /// running.
    pub(crate) crossed: Cell<[Option<&'static str>; 2]>,
}

impl Memory {
    pub(crate) const fn new() -> Self {
        Self {
            mapped: Vec::new(),
            borrowed: Vec::new(),
            next_physical: FIRST_PHYSICAL,
            of_guests: Vec::new(),
            is_in_guest: false,
            crossed: Cell::new([None; 2]),
        }
    }

    /// The words that hold `length` bytes at `address`, and the offset of those in them.
    fn find(&self, address: Address, length: usize) -> Result<(Words, usize), Stray> {
        let (Address::Linear(wanted) | Address::Physical(wanted)) = address;
        let within = |&(words, physical): &(Words, u64)| {
            let start = if let Address::Linear(_) = address { linear(words) } else { physical };
            let offset = usize::try_from(wanted.checked_sub(start)?).ok()?;
            (offset.checked_add(length)? <= size_of_val(words)).then_some((words, offset))
        };
        self.mapped.iter().find_map(within).ok_or(Stray(wanted))
    }

    pub(crate) fn read_word(&self, address: Address) -> Result<u64, Stray> {
        let (words, offset) = self.find(address, 8)?;
        let byte = |at: usize| words[at / 8].load(Relaxed).to_le_bytes()[at % 8];
        Ok(u64::from_le_bytes(core::array::from_fn(|index| byte(offset + index))))
    }

    /// Writes all of `bytes`, or none.
    pub(crate) fn write(&self, address: Address, mut bytes: &[u8]) -> Result<(), Stray> {
        let (words, mut offset) = self.find(address, bytes.len())?;
        if self.of_guests.contains(&linear(words)) != self.is_in_guest {
            self.crossed.update(|[pebs, trace]| match address {
                Address::Linear(_) => [Some("PEBS"), trace],
                Address::Physical(_) => [pebs, Some("Intel PT")],
            });
        }
        while !bytes.is_empty() {
            let (word, start) = (&words[offset / 8], offset % 8);
            let length = bytes.len().min(8 - start);
            let value = bytes.first_chunk().copied().filter(|_| start == 0).unwrap_or_else(|| {
                let mut old = word.load(Relaxed).to_le_bytes();
                old[start..start + length].copy_from_slice(&bytes[..length]);
                old
            });
            word.store(u64::from_le_bytes(value), Relaxed);
            (bytes, offset) = (&bytes[length..], offset + length);
        }
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        POOL.lock().append(&mut self.borrowed);
    }
}

pub(crate) fn linear(words: Words) -> u64 {
    words.as_ptr().addr() as u64
}

/// Zeroed memory of `size` bytes that starts a page.
pub(crate) fn borrow(size: usize) -> Words {
    let recycled = {
        let mut pool = POOL.lock();
        pool.iter().position(|words| size_of_val(*words) == size).map(|at| pool.swap_remove(at))
    };
    if let Some(words) = recycled {
        words.iter().for_each(|word| word.store(0, Relaxed));
        return words;
    }
    let all = Vec::from_iter(repeat_with(AtomicU64::default).take((size + PAGE) / 8)).leak();
    &all[all.as_ptr().addr().wrapping_neg() % PAGE / 8..][..size / 8]
}
