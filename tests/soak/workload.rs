//! The host's user code: a program for each task, and one for the times with no task.

use crate::program::Program;
use crate::tenant::HOST_PAGE;
use fastrand::Rng;
use pmu_core::Ring;
use pmu_sim::Instruction;
use std::collections::HashSet;

pub(crate) const PROGRAMS: usize = 3;
const PROGRAM_BYTES: u64 = 0x500;

/// The number of the program that has this address.
pub(crate) fn program_at(ip: u64) -> Option<usize> {
    let number = ip.checked_sub(HOST_PAGE)? / PROGRAM_BYTES;
    Some(number as usize).filter(|number| *number < PROGRAMS)
}

/// What the load at `ip` reads.
pub(crate) fn data_of(ip: u64) -> u64 {
    0x7000_0000 + 8 * (ip & 0xFFFF)
}

pub(crate) fn random_program(number: usize, random: &mut Rng) -> Program {
    let program =
        Program::at(HOST_PAGE + PROGRAM_BYTES * number as u64, Ring::User, random.u64(..));
    assert!(program.code.len() as u64 <= PROGRAM_BYTES);
    program
}

pub(crate) struct Workload {
    pub(crate) programs: [Program; PROGRAMS],
    /// The source and the target of each branch that has run.
    pub(crate) branches: HashSet<(u64, u64)>,
}

impl Workload {
    pub(crate) fn new(random: &mut Rng) -> Self {
        let programs = std::array::from_fn(|number| random_program(number, random));
        Self { programs, branches: HashSet::new() }
    }

    /// The next instruction of a program.
    pub(crate) fn step(&mut self, number: usize) -> Instruction {
        let instruction @ Instruction { ip, .. } = self.programs[number].step();
        if instruction.branch.is_some() {
            self.branches.insert((ip, instruction.next_ip));
        } else if ip % 3 == 0 {
            return instruction.load_from(data_of(ip));
        }
        instruction
    }
}
