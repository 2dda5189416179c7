//! The basic blocks that QEMU has translated, each decoded once.

use pmu_core::Ring;
use pmu_qemu::system::CodeAddress;
use pmu_sim::internal::Block;

pub(super) fn ring_of(address: CodeAddress) -> Ring {
    if address.is_user { Ring::User } else { Ring::Kernel }
}

/// The table of blocks, which all of a guest's CPUs share.
#[derive(Default)]
pub(super) struct Blocks {
    all: Vec<Block>,
    /// How many at the start of the table are from before QEMU last flushed its translations.
    kept: u32,
}

impl Blocks {
    /// Adds the block with QEMU's next number. In `code`, each instruction is its length and then its
    /// bytes.
    pub(super) fn define(&mut self, start: CodeAddress, mut code: &[u8]) {
        let instructions = std::iter::from_fn(|| {
            let length = *code.split_off_first()?;
            code.split_off(..usize::from(length))
        });
        self.all.push(Block::decode_in_any_mode(start.ip, ring_of(start), instructions));
    }

    /// The index in this table of the block that QEMU knows by `number`.
    #[inline]
    pub(super) fn index_of(&self, number: u32) -> u32 {
        number + self.kept
    }

    #[inline]
    pub(super) fn get(&self, index: u32) -> &Block {
        &self.all[index as usize]
    }

    /// QEMU numbers its blocks from 0 again. Those that are `in_use` are kept, and get new indices.
    pub(super) fn flush<'a>(&mut self, in_use: impl Iterator<Item = &'a mut u32>) {
        let old = std::mem::take(&mut self.all);
        for index in in_use {
            self.all.push(old[*index as usize].clone());
            *index = self.all.len() as u32 - 1;
        }
        self.kept = self.all.len() as u32;
    }
}
