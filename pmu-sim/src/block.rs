//! Straight-line code, decoded once and run many times.

use crate::instruction::{Branch, Instruction};
use alloc::boxed::Box;
use pmu_core::Ring;

/// Up to 512 instructions of user code, of which only the last may branch.
///
/// A repeated string instruction is taken to make at least one turn.
#[derive(Clone, Debug)]
#[repr(C)] // What each run reads comes first.
pub struct Block {
    /// Its instructions, loads, stores and branches, in 16 bits each.
    pub(crate) needs: u64,
    /// One, its instructions that load or store, and its heavy ones, in 16 bits each.
    pub(crate) extras: u64,
    ip: u64,
    bytes: u32,
    last_offset: u16,
    branch: Option<Branch>,
    ends_in_repeat: bool,
    entries: Box<[Entry]>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    offset: u16,
    length: u8,
    branch: Option<Branch>,
    loads: bool,
    stores: bool,
    is_heavy: bool,
}

#[expect(clippy::len_without_is_empty, reason = "a block is never empty")]
impl Block {
    /// Decodes all of `code`, which is at `ip`. From the first byte that is no instruction, the
    /// rest is one plain instruction.
    ///
    /// # Panics
    ///
    /// If there is no instruction, or there are more than 512.
    #[cfg(feature = "decode")]
    pub fn decode(ip: u64, code: &[u8]) -> Self {
        use crate::decode::{classify, repeats};
        let mut factory = iced_x86::InstructionInfoFactory::new();
        let mut entries = alloc::vec::Vec::new();
        let (mut needs, mut extras, mut ends_in_repeat) = (0, 1, false);
        for decoded in iced_x86::Decoder::with_ip(64, code, ip, iced_x86::DecoderOptions::NONE) {
            let Instruction { length, branch, loads, stores, is_heavy, .. } =
                classify(&mut factory, &decoded, Ring::User);
            let offset = decoded.ip().wrapping_sub(ip) as u16;
            entries.push(Entry { offset, length, branch, loads, stores, is_heavy });
            needs += 1 | u64::from(loads) << 16 | u64::from(stores) << 32;
            extras += u64::from(loads || stores) << 16 | u64::from(is_heavy) << 32;
            ends_in_repeat = repeats(&decoded);
            if decoded.is_invalid() {
                break;
            }
        }
        assert!((1..=512).contains(&entries.len()), "a block of {} instructions", entries.len());
        let (others, last) = (&entries[..entries.len() - 1], entries[entries.len() - 1]);
        // A branch in the middle asks for more than any budget has, and so is retired singly.
        let branches = match others.iter().any(|entry| entry.branch.is_some()) {
            true => 0x8000,
            false => u64::from(last.branch.is_some()),
        };
        Self {
            needs: needs | branches << 48,
            extras,
            ip,
            bytes: code.len() as u32,
            last_offset: last.offset,
            branch: last.branch,
            ends_in_repeat,
            entries: entries.into(),
        }
    }

    /// The address of its first instruction.
    #[inline]
    pub fn ip(&self) -> u64 {
        self.ip
    }

    /// The address after its last byte.
    #[inline]
    pub fn end_ip(&self) -> u64 {
        self.ip.wrapping_add(self.bytes.into())
    }

    /// How many instructions it has.
    #[inline]
    pub fn len(&self) -> usize {
        usize::from(self.needs as u16)
    }

    /// The address of the instruction at `index`, which must exist.
    #[inline]
    pub fn ip_of(&self, index: usize) -> u64 {
        self.ip.wrapping_add(self.entries[index].offset.into())
    }

    /// How its last instruction branches. A conditional jump is [`Branch::NotTaken`].
    #[inline]
    pub fn branch(&self) -> Option<Branch> {
        self.branch
    }

    /// Whether its last instruction is a repeated string instruction.
    #[inline]
    pub fn ends_in_repeat(&self) -> bool {
        self.ends_in_repeat
    }

    /// The instruction at `index`, which must exist, in a run of the block that led to `next_ip`.
    pub fn instruction(&self, index: usize, next_ip: u64) -> Instruction {
        let Entry { length, branch, loads, stores, is_heavy, .. } = self.entries[index];
        let (branch, next_ip) = match index + 1 == self.len() {
            true => (self.branch_to(next_ip), next_ip),
            false => (branch, self.ip_of(index + 1)),
        };
        let plain = Instruction::at(self.ip_of(index), Ring::User);
        Instruction { next_ip, branch, loads, stores, length, is_heavy, ..plain }
    }

    #[inline]
    pub(crate) fn branch_to(&self, next_ip: u64) -> Option<Branch> {
        let is_taken = (self.branch == Some(Branch::NotTaken)) & (next_ip != self.end_ip());
        core::hint::select_unpredictable(is_taken, Some(Branch::Taken), self.branch)
    }

    #[inline]
    pub(crate) fn last_ip(&self) -> u64 {
        self.ip.wrapping_add(self.last_offset.into())
    }

    #[inline]
    pub(crate) fn heavy(&self) -> u64 {
        self.extras >> 32
    }

    pub(crate) fn loads_at(&self, index: usize) -> bool {
        self.entries.get(index).is_some_and(|entry| entry.loads)
    }

    /// How many of its instructions start below `ip`.
    pub(crate) fn count_below(&self, ip: u64) -> usize {
        self.entries.partition_point(|entry| self.ip.wrapping_add(entry.offset.into()) < ip)
    }
}
