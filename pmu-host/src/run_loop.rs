//! The one run loop: an engine's instructions go to the simulator, and all numbers come from the
//! driver.

use crate::kernel::Kernel;
use crate::needs::Needs;
use crate::outcome::{Error, Outcome};
use pmu_sim::Instruction;
use pmu_sim::internal::{Access, Block, Pipeline, Run, Watcher};
use std::ffi::{OsStr, OsString};

/// What an engine does.
pub(crate) trait Source: Send + Sync {
    /// What it cannot supply of a job's needs, in words.
    fn lacks(&self, _: Needs) -> Option<&'static str> {
        None
    }

    /// Runs a program until its first process ends, and tells `into` all that it does.
    fn run(
        &self,
        program: &OsStr,
        arguments: &[OsString],
        into: &mut RunLoop<'_>,
    ) -> Result<Outcome, Error>;
}

/// Takes the instructions of whichever thread the kernel has put on the processor.
pub(crate) struct RunLoop<'a> {
    pub(crate) kernel: Kernel<'a>,
    pipeline: Pipeline,
}

impl<'a> RunLoop<'a> {
    pub(crate) fn new(kernel: Kernel<'a>) -> Self {
        Self {
            pipeline: Pipeline::new(&kernel.processor.simulator, kernel.needs.modelling),
            kernel,
        }
    }

    /// Retires whole blocks.
    pub(crate) fn run(&mut self, runs: &[Run<'_>], accesses: &[Access]) -> Result<(), Error> {
        self.pipeline.run(runs, accesses, &mut self.kernel)
    }

    /// Retires the first instructions of a block, one by one.
    pub(crate) fn part_of_block(
        &mut self,
        block: &Block,
        retired: usize,
        next_ip: u64,
        mut accesses: &[Access],
    ) -> Result<(), Error> {
        for index in 0..retired {
            let own = Access::take_up_to(&mut accesses, index);
            self.instruction(block.instruction(index, next_ip), block.end_ip(), own)?;
        }
        self.touch(accesses);
        Ok(())
    }

    /// Retires one instruction. If it is a call, it returns to `following_ip`.
    pub(crate) fn instruction(
        &mut self,
        instruction: Instruction,
        following_ip: u64,
        accesses: &[Access],
    ) -> Result<(), Error> {
        let retire = || self.pipeline.retire(instruction, accesses);
        self.kernel.single(&instruction, following_ip, accesses, retire)
    }

    /// The accesses of an instruction that has not retired yet.
    pub(crate) fn touch(&mut self, accesses: &[Access]) {
        self.pipeline.touch(accesses);
    }
}
