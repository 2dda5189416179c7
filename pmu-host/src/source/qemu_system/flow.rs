//! Working out which instructions a guest's CPU has retired, from those that it started.
//!
//! The plugin reports each block that runs, and how many of its instructions started. All but the
//! last of those have retired. Whether the last one retired, and where it branched, shows only in the
//! address at which the guest went on. So a block is dealt with when the next one is reported.

use super::blocks::{Blocks, ring_of};
use crate::cpu::Cpu;
use pmu_core::{Interrupted, Ring};
use pmu_qemu::system::CodeAddress;
use pmu_sim::internal::{Block, Run};
use pmu_sim::{Branch, Instruction};
use std::collections::VecDeque;

/// So many interrupted instructions are remembered, which allows for as many preempted tasks.
const MOST_INTERRUPTED: usize = 256;

/// An instruction's address, and the ring in which it runs.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Location {
    ip: u64,
    ring: Ring,
}

/// The last that is known of the CPU.
#[derive(Clone, Copy, Default)]
enum Last {
    #[default]
    Unobserved,
    /// It was about to run the code there.
    At(Location),
    /// It ran the block with this index, and started so many of its instructions.
    Ran { index: u32, started: u32 },
}

#[derive(Default)]
pub(super) struct Flow {
    last: Last,
    /// Whole blocks that have not been given to the CPU yet, each with the address that it led to.
    /// They are all of one ring, since whatever changes the ring retires them first.
    queued: Vec<(u32, u64)>,
    /// Instructions that ended a block, and after which a handler ran. Each either faulted, or retired
    /// and was followed by an interrupt. The address to which the handler returns shows which.
    interrupted: VecDeque<Instruction>,
}

impl Flow {
    /// The CPU has run the block that QEMU knows by `number`.
    #[inline]
    pub(super) fn ran(&mut self, number: u32, started: u32, blocks: &Blocks, cpu: &mut Cpu) {
        let index = blocks.index_of(number);
        let block = blocks.get(index);
        self.arrive(Location { ip: block.ip(), ring: block.ring() }, blocks, cpu);
        self.last = Last::Ran { index, started };
    }

    /// Retires all that the CPU has run on its way to `address`, where it has stopped.
    pub(super) fn stop(&mut self, address: CodeAddress, blocks: &Blocks, cpu: &mut Cpu) {
        self.arrive(Location { ip: address.ip, ring: ring_of(address) }, blocks, cpu);
        self.retire_queued(blocks, cpu);
    }

    /// The CPU goes on at `address`. The plugin reports its blocks only if it `is_observed`.
    pub(super) fn resume(&mut self, address: CodeAddress, is_observed: bool) {
        let location = Location { ip: address.ip, ring: ring_of(address) };
        self.last = if is_observed { Last::At(location) } else { Last::Unobserved };
    }

    /// The index of the block that has run and is not queued yet.
    pub(super) fn block_in_use(&mut self) -> Option<&mut u32> {
        match &mut self.last {
            Last::Ran { index, .. } => Some(index),
            _ => None,
        }
    }

    pub(super) fn retire_queued(&mut self, blocks: &Blocks, cpu: &mut Cpu) {
        if !self.queued.is_empty() {
            let run = |&(index, next_ip): &(u32, u64)| Run::new(blocks.get(index), next_ip, 0);
            let runs: Vec<Run<'_>> = self.queued.iter().map(run).collect();
            self.queued.clear();
            let Ok(()) = cpu.retire_blocks(&runs, &[], &mut ());
        }
    }

    /// Deals with the last block, now that the CPU is known to have reached `next` after it.
    #[inline]
    fn arrive(&mut self, next: Location, blocks: &Blocks, cpu: &mut Cpu) {
        match self.last {
            Last::Ran { index, started } => {
                let block = blocks.get(index);
                if started as usize >= block.len() && leads_to(block, next) {
                    self.queued.push((index, next.ip));
                    if self.queued.len() == Cpu::MOST_RUNS {
                        self.retire_queued(blocks, cpu);
                    }
                } else {
                    self.retire_singly(block, started as usize, next, blocks, cpu);
                }
            }
            Last::At(location) if location != next => interrupt(cpu, location, next),
            _ => {}
        }
    }

    /// Retires a block that was cut short, that ends in a far branch, or that an interrupt followed.
    #[inline(never)]
    fn retire_singly(
        &mut self,
        block: &Block,
        started: usize,
        next: Location,
        blocks: &Blocks,
        cpu: &mut Cpu,
    ) {
        let (index, is_whole) = (started.min(block.len()) - 1, started >= block.len());
        let in_block = |ip| Location { ip, ring: block.ring() };
        let (own, branch) =
            (in_block(block.ip_of(index)), if is_whole { block.branch() } else { None });
        // The instruction is a REP with another iteration to make, is restarted, or has exited.
        let runs_again = branch.is_none() && next == own;
        if runs_again && index == 0 {
            return;
        }
        self.retire_queued(blocks, cpu);
        let Ok(()) = cpu.retire_part_of_block(block, index, next.ip, &[], &mut ());
        let last = block.instruction(index, block.end_ip());
        let (following, target) = (in_block(last.next_ip), in_block(block.target()));
        let (kind, successor) = match branch {
            None if next == following => return retire(cpu, last),
            None if runs_again => return,
            None => {
                // QEMU takes no interrupt within a block, so an earlier instruction has faulted.
                if is_whole {
                    self.interrupted.truncate(MOST_INTERRUPTED);
                    self.interrupted.push_front(last);
                }
                return interrupt(cpu, own, next);
            }
            Some(Branch::NotTaken) if next == target => (Branch::Taken, target),
            // If an interrupt hides which way the jump went, "not taken" gives the LBR nothing false.
            Some(Branch::NotTaken) => (Branch::NotTaken, following),
            Some(kind @ (Branch::Jump | Branch::Call)) => (kind, target),
            Some(kind) => (kind, next),
        };
        retire(cpu, last.branch(kind, successor.ip).entering(successor.ring));
        if successor != next {
            interrupt(cpu, successor, next);
        } else if kind == Branch::Far {
            self.returned_to(next, cpu);
        }
    }

    /// A handler that returns past an interrupted instruction shows that the instruction had retired.
    fn returned_to(&mut self, Location { ip, ring }: Location, cpu: &mut Cpu) {
        let is_resumed = |it: &Instruction| it.ring == ring && (it.next_ip == ip || it.ip == ip);
        if let Some(position) = self.interrupted.iter().position(is_resumed)
            && let Some(instruction) = self.interrupted.remove(position)
            && instruction.next_ip == ip
        {
            retire(cpu, instruction);
        }
    }
}

/// Whether a whole run of `block` can end at `next` with no interrupt and no change of ring.
#[inline]
fn leads_to(block: &Block, next: Location) -> bool {
    let (falls_through, is_at_target) = (next.ip == block.end_ip(), next.ip == block.target());
    next.ring == block.ring()
        && match block.branch() {
            None => falls_through,
            // A jump to the very next instruction counts as taken, which a `Run` cannot express.
            Some(Branch::NotTaken) => falls_through != is_at_target,
            Some(Branch::Jump | Branch::Call) => is_at_target,
            Some(Branch::Far) => false,
            Some(_) => true,
        }
}

pub(super) fn retire(cpu: &mut Cpu, instruction: Instruction) {
    let Ok(()) = cpu.retire(instruction, instruction.next_ip, &[], &mut ());
}

fn interrupt(cpu: &mut Cpu, from: Location, to: Location) {
    cpu.interrupt(Interrupted::at(from.ip, from.ring), Interrupted::at(to.ip, to.ring));
}
