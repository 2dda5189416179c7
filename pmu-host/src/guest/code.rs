//! The guest's blocks of code, decoded once.

use pmu_core::Ring;
use pmu_qemu::system::Place;
use pmu_sim::{Branch, Instruction};

pub(super) fn ring_of(place: Place) -> Ring {
    if place.is_user { Ring::User } else { Ring::Kernel }
}

/// Whether an instruction loads, in bit 0, and whether it stores, in bit 1.
pub(super) type MemoryUse = u8;
pub(super) const MEMORY_USES: usize = 4;

/// What is kept of an instruction.
#[derive(Clone, Copy, Default)]
pub(super) struct Step {
    pub(super) ip: u64,
    /// Where it leads, if it is a direct branch and is taken.
    pub(super) target: u64,
    pub(super) length: u8,
    pub(super) memory: MemoryUse,
    /// A conditional jump is [`Branch::Taken`].
    pub(super) branch: Option<Branch>,
    pub(super) is_user: bool,
}

impl Step {
    /// The place of the instruction after its last byte.
    #[inline]
    pub(super) fn following(&self) -> Place {
        self.at(self.ip.wrapping_add(self.length.into()))
    }

    /// Another place in its ring.
    #[inline]
    pub(super) fn at(&self, ip: u64) -> Place {
        Place { ip, is_user: self.is_user }
    }

    /// As it retires if it does not branch.
    pub(super) fn instruction(&self) -> Instruction {
        let mut instruction = Instruction::at(self.ip, ring_of(self.at(self.ip)));
        (instruction.loads, instruction.stores) = (self.memory & 1 != 0, self.memory & 2 != 0);
        instruction.of_length(self.length)
    }
}

/// QEMU ends a block at any branch.
pub(super) struct Block {
    pub(super) ip: u64,
    pub(super) last: Step,
    /// The instructions before the last, by their [`MemoryUse`].
    pub(super) body_counts: [u16; MEMORY_USES],
    pub(super) body: Box<[Step]>,
}

impl Block {
    /// In `code`, each instruction is its length and then its bytes.
    pub(super) fn decode(place: Place, mut code: &[u8]) -> Self {
        let (mut steps, mut ip) = (Vec::new(), place.ip);
        while let Some((&length, rest)) = code.split_first() {
            let bytes;
            (bytes, code) = rest.split_at(length.into());
            let Instruction { next_ip, branch, loads, stores, .. } =
                Instruction::decode(ip, ring_of(place), bytes);
            let memory = u8::from(loads) | u8::from(stores) << 1;
            steps.push(Step {
                ip,
                target: next_ip,
                length,
                memory,
                branch,
                is_user: place.is_user,
            });
            ip = ip.wrapping_add(length.into());
        }
        let (last, mut body_counts) = (steps.pop().unwrap_or_default(), [0; MEMORY_USES]);
        steps.iter().for_each(|step| body_counts[usize::from(step.memory)] += 1);
        Self { ip: place.ip, last, body_counts, body: steps.into() }
    }

    #[inline]
    pub(super) fn place(&self) -> Place {
        self.last.at(self.ip)
    }
}
