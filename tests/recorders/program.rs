//! Random machine code, and a walk through it that knows where it went.

use pmu_core::Ring;
use pmu_sim::{Branch, Instruction, Simulator};
use std::ops::Range;

#[derive(Clone, Copy)]
enum Operation {
    Plain,
    Ptwrite,
    /// With the index of its target, if it is direct.
    Branch(Branch, usize),
}

/// Direct jumps and calls go forwards, so that every loop leaves a mark in a trace.
#[derive(Clone)]
pub(crate) struct Program {
    pub(crate) base: u64,
    pub(crate) code: Vec<u8>,
    /// Every instruction that has run.
    pub(crate) ran: Vec<u64>,
    ring: Ring,
    /// Each with its address and length.
    operations: Vec<(Operation, u64, u8)>,
    next: usize,
    stack: Vec<usize>,
    random: fastrand::Rng,
}

impl Program {
    const INSTRUCTIONS: usize = 300;

    pub(crate) fn user(seed: u64) -> Self {
        Self::at(Simulator::USER_IP, Ring::User, seed)
    }

    pub(crate) fn at(base: u64, ring: Ring, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut operations, mut code) = (Vec::new(), Vec::new());
        for index in 0..Self::INSTRUCTIONS {
            let last = Self::INSTRUCTIONS - 1;
            let (anywhere, ahead) = (random.usize(..=last), last.min(index + random.usize(1..30)));
            let branch = Operation::Branch;
            let (operation, bytes): (_, &[u8]) = match random.u8(..32) {
                _ if index == last => (branch(Branch::IndirectJump, 0), &[0xFF, 0xE0]),
                0..7 => (branch(Branch::Taken, anywhere), &[0x0F, 0x84, 0, 0, 0, 0]),
                7 => (branch(Branch::Jump, ahead), &[0xE9, 0, 0, 0, 0]),
                8..10 => (branch(Branch::Call, ahead), &[0xE8, 0, 0, 0, 0]),
                10 => (branch(Branch::IndirectJump, 0), &[0xFF, 0xE0]),
                11 => (branch(Branch::IndirectCall, 0), &[0xFF, 0xD0]),
                12..15 => (branch(Branch::Return, 0), &[0xC3]),
                15 if ring == Ring::User => (branch(Branch::Far, 0), &[0x0F, 0x05]),
                16 => (Operation::Ptwrite, &[0xF3, 0x48, 0x0F, 0xAE, 0xE0]),
                17..24 => (Operation::Plain, &[0x48, 0xFF, 0xC0]),
                _ => (Operation::Plain, &[0x90]),
            };
            operations.push((operation, base + code.len() as u64, bytes.len() as u8));
            code.extend(bytes);
        }
        for &(operation, ip, length) in &operations {
            if let Operation::Branch(Branch::Taken | Branch::Jump | Branch::Call, target) =
                operation
            {
                let end = ip + u64::from(length);
                let distance = operations[target].1.wrapping_sub(end) as u32;
                code[(end - base) as usize - 4..][..4].copy_from_slice(&distance.to_le_bytes());
            }
        }
        Self { base, code, ran: Vec::new(), ring, operations, next: 0, stack: Vec::new(), random }
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.base..self.base + self.code.len() as u64
    }

    /// The bytes of the instructions from the one at `first` to the one at `last`.
    pub(crate) fn code_between(&self, first: u64, last: u64) -> &[u8] {
        let (.., length) = self.operations.iter().find(|(_, ip, _)| *ip == last).unwrap();
        &self.code[(first - self.base) as usize..(last - self.base) as usize + usize::from(*length)]
    }

    pub(crate) fn run(&mut self, cpu: &Simulator, instructions: usize) {
        (0..instructions).for_each(|_| cpu.execute(self.step()));
    }

    /// The next instruction. A PTWRITE writes how many came before it.
    pub(crate) fn step(&mut self) -> Instruction {
        let (operation, ip, length) = self.operations[self.next];
        let instruction = Instruction::at(ip, self.ring).of_length(length);
        self.ran.push(ip);
        self.next += 1;
        let (kind, target) = match operation {
            Operation::Plain => return instruction,
            Operation::Ptwrite => return instruction.ptwrite(self.ran.len() as u64 - 1),
            Operation::Branch(kind, target) => (kind, target),
        };
        if matches!(kind, Branch::Call | Branch::IndirectCall) {
            self.stack.push(self.next);
        }
        let anywhere = self.random.usize(..Self::INSTRUCTIONS);
        let (kind, next) = match kind {
            Branch::Taken if self.random.bool() => (Branch::NotTaken, self.next),
            Branch::Taken | Branch::Jump | Branch::Call => (kind, target),
            // Now and then as after a longjmp.
            Branch::Return => {
                (kind, self.stack.pop().filter(|_| self.random.u8(..20) != 0).unwrap_or(anywhere))
            }
            Branch::Far => (kind, self.next),
            _ => (kind, anywhere),
        };
        self.next = next;
        instruction.branch(kind, self.operations[next].1)
    }
}
