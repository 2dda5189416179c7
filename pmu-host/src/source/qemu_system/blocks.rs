//! The basic blocks that the plugin has defined, each decoded once.

use pmu_core::{Interrupted, Ring};
use pmu_qemu::system::Definition;
use pmu_qemu::system::monitor::CodeSegment;
use pmu_sim::Branch;
use pmu_sim::internal::Block;

/// An instruction's linear address, and the segment in which it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Location {
    pub(super) ip: u64,
    pub(super) code: CodeSegment,
}

impl Location {
    pub(super) fn new(rip: u64, code: CodeSegment) -> Self {
        Self { ip: code.linear(rip), code }
    }

    pub(super) fn ring(self) -> Ring {
        if self.code.privilege_level == 0 { Ring::Kernel } else { Ring::User }
    }

    pub(super) fn state(self) -> Interrupted {
        Interrupted::at(self.ip, self.ring())
    }
}

/// What an exit would do to the guest, if it came after a block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Plain,
    /// It ends in HLT, from which the CPU would wake.
    Halt,
    /// It ends in STI or a load of SS. QEMU 7.2 forgets that those hold interrupts off.
    Shadow,
}

#[derive(Clone)]
#[repr(C)] // The fields that each run needs come first.
pub(super) struct GuestBlock {
    /// The address of its last instruction.
    last_ip: u64,
    /// Whether a [`Run`](pmu_sim::internal::Run) can express each way in which it ends.
    is_plain: bool,
    pub(super) ending: Ending,
    pub(super) block: Block,
    pub(super) code: CodeSegment,
}

impl GuestBlock {
    fn decode(Definition { rip, code: bytes, .. }: &Definition, code: CodeSegment) -> Self {
        let instructions = || {
            let mut rest = &bytes[..];
            std::iter::from_fn(move || {
                let length = *rest.split_off_first()?;
                rest.split_off(..usize::from(length))
            })
        };
        let start = Location::new(*rip, code);
        let block = Block::decode_in_mode(start.ip, start.ring(), code.bits, instructions());
        let ending = match instructions().last().unwrap_or_default() {
            [0xF4] => Ending::Halt,
            [0xFB | 0x17] => Ending::Shadow,
            [0x8E, operand, ..] | [0x66, 0x8E, operand, ..] if operand >> 3 & 7 == 2 => {
                Ending::Shadow
            }
            _ => Ending::Plain,
        };
        // A target in 16-bit code wraps within its segment, which the decoder does not know.
        let is_plain = code.bits != 16
            && match block.branch() {
                Some(Branch::Far) => false,
                Some(Branch::NotTaken) => block.target() != block.end_ip(),
                _ => true,
            };
        Self { last_ip: block.ip_of(block.len() - 1), is_plain, ending, block, code }
    }

    pub(super) fn start(&self) -> Location {
        Location { ip: self.block.ip(), code: self.code }
    }

    /// Whether all of it has simply retired, if it was not cut and the code at `next_ip` ran next.
    #[inline]
    pub(super) fn retires_plainly_before(&self, next_ip: u64) -> bool {
        self.is_plain & (next_ip != self.last_ip)
    }
}

/// The table of blocks, which all of a guest's CPUs share.
#[derive(Default)]
pub(super) struct Blocks {
    all: Vec<GuestBlock>,
    /// How many at the start of the table are from before the plugin last had them forgotten.
    kept: u32,
    /// The next block, until its code segment is known.
    undecoded: Option<Definition>,
}

impl Blocks {
    /// Adds the block with the plugin's next number.
    pub(super) fn define(&mut self, definition: Definition) {
        let original = definition.alias_of.map(|number| self.get(self.index_of(number)).code);
        self.undecoded = Some(definition);
        original.inspect(|&code| self.decode(code));
    }

    /// RIP of the block that is waiting for [`decode`](Self::decode), if there is one.
    pub(super) fn undecoded(&self) -> Option<u64> {
        self.undecoded.as_ref().map(|definition| definition.rip)
    }

    pub(super) fn decode(&mut self, code: CodeSegment) {
        self.all.extend(self.undecoded.take().map(|it| GuestBlock::decode(&it, code)));
    }

    /// The index in this table of the block that the plugin knows by `number`.
    #[inline]
    pub(super) fn index_of(&self, number: u32) -> u32 {
        number + self.kept
    }

    #[inline]
    pub(super) fn get(&self, index: u32) -> &GuestBlock {
        &self.all[index as usize]
    }

    /// The blocks that are decoded, by the plugin's numbers.
    pub(super) fn by_number(&self) -> &[GuestBlock] {
        &self.all[self.kept as usize..]
    }

    /// The plugin numbers its blocks from 0 again. Those that are `in_use` are kept, and get new indices.
    pub(super) fn forget<'a>(&mut self, in_use: impl Iterator<Item = &'a mut u32>) {
        let old = std::mem::take(&mut self.all);
        for index in in_use {
            self.all.push(old[*index as usize].clone());
            *index = self.all.len() as u32 - 1;
        }
        self.kept = self.all.len() as u32;
    }
}
