//! The memory that a simulated processor may write by itself.

use crate::Simulator;
use alloc::vec::Vec;
use core::cell::Cell;
use core::iter::repeat_with;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use pmu_core::{PhysicalAddress, PinnedMemory};
use spin::mutex::SpinMutex;

const PAGE: usize = 4096;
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
    mapped: Vec<(Words, u64)>,
    borrowed: Vec<Words>,
    next_physical: u64,
    /// The linear addresses at which the memory of guests starts.
    of_guests: Vec<u64>,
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

fn linear(words: Words) -> u64 {
    words.as_ptr().addr() as u64
}

/// Zeroed memory of `size` bytes that starts a page.
fn borrow(size: usize) -> Words {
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

impl Simulator {
    /// Zeroed memory for PEBS or Intel PT, of `bytes` rounded up to whole words. It starts a page.
    /// Its physical address is made up, and is aligned to its size rounded up to a power of two.
    ///
    /// Once the last handle to this processor is gone, another may be given the same memory.
    pub fn pin(&self, bytes: usize) -> PinnedMemory {
        let size = bytes.max(PAGE).next_power_of_two();
        let all = borrow(size);
        let words = &all[..bytes.div_ceil(8)];
        let physical = self.with(|cpu| {
            let memory = &mut cpu.memory;
            let physical = memory.next_physical.next_multiple_of(size as u64);
            // With a gap, so that an overrun finds nothing.
            memory.next_physical = physical + (size + PAGE) as u64;
            memory.borrowed.push(all);
            memory.mapped.push((words, physical));
            physical
        });
        // SAFETY: this processor finds the words at both addresses, whatever its CR3, and nobody
        // else is given them while it exists.
        unsafe { PinnedMemory::new(words, PhysicalAddress(physical)) }
    }

    /// Like [`pin`](Self::pin), for memory that is a [guest](crate::vmx)'s. All other is the host's.
    pub fn pin_for_guest(&self, bytes: usize) -> PinnedMemory {
        let pinned = self.pin(bytes);
        self.with(|cpu| cpu.memory.of_guests.push(pinned.linear()));
        pinned
    }

    /// Lets the processor reach memory that a kernel already has.
    pub fn adopt(&self, memory: &PinnedMemory) {
        // SAFETY: this is the processor, which writes only where the driver has told it to.
        let words = unsafe { memory.words() };
        self.with(|cpu| cpu.memory.mapped.push((words, memory.physical().0)));
    }

    /// Takes away the memory that starts at this linear address, as a kernel that frees it would.
    pub fn unmap(&self, start: u64) {
        self.with(|cpu| cpu.memory.mapped.retain(|(words, _)| linear(words) != start));
    }
}
