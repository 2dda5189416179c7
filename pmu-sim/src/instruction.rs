//! Retired instructions: what every source of work gives the simulator.

use pmu_core::Ring;

/// A kind of control transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Branch {
    /// A conditional jump that was taken.
    Taken,
    /// A conditional jump that was not.
    NotTaken,
    /// A direct near jump.
    Jump,
    /// An indirect near jump.
    IndirectJump,
    /// A direct near call.
    Call,
    /// An indirect near call.
    IndirectCall,
    /// A near return.
    Return,
    /// A system call, a software interrupt, their returns, or a transfer to another segment.
    Far,
}

/// What became of the issue slots of one cycle. Those not named are back-end bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slots {
    /// Slots that retired work.
    pub retiring: u8,
    /// Slots wasted on wrong speculation.
    pub bad_speculation: u8,
    /// Slots that the front end left empty.
    pub frontend_bound: u8,
    /// The parts of the four classes that are heavy operations, branch mispredictions, fetch
    /// latency and memory bound.
    pub level_2: [u8; 4],
}

/// One retired instruction. It takes one cycle, and one tick of the time-stamp counter, unless a
/// [`Pipeline`](crate::Pipeline) with the model times it.
///
/// ```
/// use pmu_core::Ring;
/// use pmu_sim::{Branch, Instruction};
///
/// let load = Instruction::at(0x40_1000, Ring::User).load();
/// let syscall = Instruction::at(0x40_1004, Ring::User)
///     .branch(Branch::Far, 0xffff_ffff_8100_0000)
///     .entering(Ring::Kernel);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Instruction {
    /// Its address.
    pub ip: u64,
    /// The ring in which it ran.
    pub ring: Ring,
    /// The address of the instruction that runs next.
    pub next_ip: u64,
    /// The ring of that one.
    pub next_ring: Ring,
    /// How it transferred control, if it did.
    pub branch: Option<Branch>,
    /// Whether it read memory.
    pub loads: bool,
    /// Whether it wrote memory.
    pub stores: bool,
    pub(crate) length: u8,
    /// Whether the model takes it for a long sequence of micro-operations.
    pub(crate) is_heavy: bool,
    pub(crate) slots: Slots,
    pub(crate) scripted: Option<Scripted>,
}

/// Occurrences of an event that the simulator has no model for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scripted {
    pub(crate) code: u16,
    pub(crate) times: u8,
    pub(crate) filter_bits: u64,
}

impl Instruction {
    /// The length of an instruction in a script.
    pub const LENGTH: u64 = 4;

    /// A plain instruction: no branch, no access to memory, and one slot retired.
    pub const fn at(ip: u64, ring: Ring) -> Self {
        Self {
            ip,
            ring,
            next_ip: ip.wrapping_add(Self::LENGTH),
            next_ring: ring,
            branch: None,
            loads: false,
            stores: false,
            length: Self::LENGTH as u8,
            is_heavy: false,
            slots: Slots { retiring: 1, bad_speculation: 0, frontend_bound: 0, level_2: [0; 4] },
            scripted: None,
        }
    }

    /// Makes it a branch, after which the instruction at `next_ip` runs.
    pub const fn branch(self, kind: Branch, next_ip: u64) -> Self {
        Self { branch: Some(kind), next_ip, ..self }
    }

    /// Makes the next instruction run in `ring`.
    pub const fn entering(self, ring: Ring) -> Self {
        Self { next_ring: ring, ..self }
    }

    /// Makes it read memory.
    pub const fn load(self) -> Self {
        Self { loads: true, ..self }
    }

    /// Makes it write memory.
    pub const fn store(self) -> Self {
        Self { stores: true, ..self }
    }

    /// Says what became of the slots of its cycle.
    pub const fn slots(self, slots: Slots) -> Self {
        Self { slots, ..self }
    }

    /// Makes it cause, so many `times`, the event with this unit mask and number. An event with an
    /// extra register counts only while that has all of `filter_bits` set.
    pub const fn causing(self, code: u16, times: u8, filter_bits: u64) -> Self {
        Self { scripted: Some(Scripted { code, times, filter_bits }), ..self }
    }

    /// The same instruction, `steps` later in a run of its like. Branches stay where they are.
    pub(crate) fn advanced(&self, steps: u64) -> Self {
        let stride = if self.branch.is_some() { 0 } else { self.next_ip.wrapping_sub(self.ip) };
        let offset = stride.wrapping_mul(steps);
        Self {
            ip: self.ip.wrapping_add(offset),
            next_ip: self.next_ip.wrapping_add(offset),
            ..*self
        }
    }
}
