//! Deciding how far a CPU may run, so that it stops at the very instruction of a PMI or a PEBS record.
//!
//! The plugin can pause a CPU only at the start of a block, and an exit comes only at the end of one. So
//! near such an instruction QEMU is told to make each block a single instruction. The CPU pauses when it
//! begins that instruction, and is sent an SMI so that it exits after it.

use super::blocks::{Ending, GuestBlock, Location};
use crate::os::vm::Vcpu;
use pmu_core::{Hardware, Ring};
use pmu_qemu::system::Allowance;
use pmu_sim::internal::{Distance, Modelling, RunAhead};

/// No block has more instructions than this, or makes more accesses.
const MOST_INSTRUCTIONS: u64 = 512;
const MOST_ACCESSES: u64 = 2048;
/// Blocks are made short within so many of the longest ones, and stay short within many more, since it
/// takes about as long to switch as to run those.
const BLOCKS_TO_SHORTEN: u64 = 3;
const BLOCKS_TO_LENGTHEN: u64 = 8;
/// Below this distance it pays to tell the rings apart, although each change of ring then pauses.
const NEAR: u64 = 4096;
/// A repeated string instruction gets an SMI for each of so many last iterations.
const LAST_ITERATIONS: u64 = 2;
/// A write to the LVT entry does not exit. While one could cause a PMI, a CPU exits after so many
/// instructions to have the entry read. A correct handler has cleared the overflow long before.
const LVT_POLL: u64 = 1 << 16;

/// The pacing of one CPU.
#[derive(Default)]
pub(super) struct Pacer {
    needs_short_blocks: bool,
    /// The time stamp of its last exit.
    exit_time: u64,
    /// Whether it has been sent an SMI since then.
    is_kicked: bool,
    /// How far it had come at the last exit for an SMI: its retired instructions, and RCX.
    progress: (u64, u64),
    /// Whether it was no further then than at the one before.
    is_held_up: bool,
    /// Where that exit was, and how many iterations a REP there has left at the least.
    repeat: Option<(u64, u64)>,
    /// What the last pause has decided about the next one.
    iterations: Option<u64>,
    pauses_at_once: bool,
}

impl Pacer {
    /// The CPU has exited at `location`, with this RCX.
    pub(super) fn exit(&mut self, vcpu: &Vcpu, location: Location, rcx: u64) {
        (self.repeat, self.iterations, self.pauses_at_once) = (None, None, false);
        self.exit_time = vcpu.simulator().timestamp();
        if std::mem::take(&mut self.is_kicked) {
            let truth = vcpu.simulator().truth();
            let progress = (truth.kernel.instructions + truth.user.instructions, rcx);
            self.is_held_up = std::mem::replace(&mut self.progress, progress) == progress;
            let count = if location.code.bits == 16 { rcx & 0xFFFF } else { rcx & 0xFFFF_FFFF };
            self.repeat = Some((location.ip, count));
        }
    }

    /// Works out from the distances whether the CPU needs blocks of one instruction.
    pub(super) fn review(&mut self, ahead: &RunAhead) {
        let Distance { instructions, accesses, .. } = ahead.kernel.min(ahead.user);
        let blocks = if self.needs_short_blocks { BLOCKS_TO_LENGTHEN } else { BLOCKS_TO_SHORTEN };
        self.needs_short_blocks =
            instructions < blocks * MOST_INSTRUCTIONS || accesses < blocks * MOST_ACCESSES;
    }

    /// Whether the CPU needs short blocks before its next exit, or also after that if it `is_alone`. Other
    /// CPUs may have long turns before that exit, and all CPUs have the same length of blocks.
    pub(super) fn wants_short_blocks(&self, is_alone: bool) -> bool {
        self.needs_short_blocks && (is_alone || !self.is_kicked)
    }

    /// The CPU has paused in the block that it has `begun`. Returns whether to send it an SMI.
    pub(super) fn pause(
        &mut self,
        vcpu: &Vcpu,
        ahead: &RunAhead,
        begun: &GuestBlock,
        has_short_blocks: bool,
    ) -> bool {
        let (block, reports_accesses) = (&begun.block, ahead.modelling == Modelling::Everything);
        // QEMU 7.2 takes an interrupt before it retries an access to a device, so an SMI for each attempt
        // would keep that instruction from ever running.
        let mut may_end = !std::mem::take(&mut self.is_held_up)
            && vcpu.simulator().may_end_at(block.instruction(block.len() - 1, block.end_ip()));
        self.iterations = None;
        if may_end && block.ends_in_repeat() {
            self.repeat =
                self.repeat.filter(|&(ip, left)| ip == block.ip() && left > LAST_ITERATIONS);
            if let Some((_, left)) = &mut self.repeat {
                // Iterations are passed over only if their accesses are not reported.
                let passed_over = if reports_accesses { 0 } else { *left - LAST_ITERATIONS - 1 };
                (*left, self.iterations, may_end) =
                    (*left - 1 - passed_over, Some(passed_over), false);
            }
        }
        // Chained blocks lead to each other whatever their length should be, until something interrupts them.
        let (has_pmi, must_leave_chain) =
            (vcpu.has_pmi(), self.needs_short_blocks && !has_short_blocks);
        let polls_lvt =
            ahead.watches_lvt && vcpu.simulator().timestamp() - self.exit_time >= LVT_POLL / 2;
        let wants_exit = has_pmi || may_end || must_leave_chain || polls_lvt;
        let can_exit = begun.ending == Ending::Plain || begun.ending == Ending::Halt && has_pmi;
        self.pauses_at_once = wants_exit && !can_exit;
        wants_exit && can_exit && !std::mem::replace(&mut self.is_kicked, true)
    }

    /// Whether the CPU is due an exit that it could not have after this block.
    pub(super) fn pauses_at_once(&self) -> bool {
        self.pauses_at_once
    }

    /// The allowance of a CPU that goes on in `ring`, if that is known, and that has `begun` a block if it is
    /// at a pause. It pauses again at the latest when it begins what may cause a PMI or a record, or just
    /// after an access that may have.
    pub(super) fn allowance(
        &self,
        ahead: &RunAhead,
        ring: Option<Ring>,
        begun: Option<&GuestBlock>,
    ) -> Allowance {
        let both = ahead.kernel.min(ahead.user);
        let is_near = both.instructions.min(both.branches).min(both.accesses) < NEAR;
        let own = ring.map(|ring| if ring == Ring::User { ahead.user } else { ahead.kernel });
        let own = own.filter(|own| is_near && *own != both);
        let distance = own.unwrap_or(both);
        // The next pause has to leave room for its own block. One for accesses comes a block late as well.
        let margin = u64::from(!self.needs_short_blocks);
        let (instructions, blocks) = begun.map_or((0, 0), |begun| (begun.block.len() as u64, 1));
        // The misses of a REP's iterations may count only when it retires, which takes no further access.
        let may_retire_misses =
            begun.is_some_and(|it| it.block.ends_in_repeat()) && distance.accesses < NEAR;
        Allowance {
            instructions: distance
                .instructions
                .saturating_sub(1 + instructions + margin * MOST_INSTRUCTIONS)
                .min(if ahead.watches_lvt { LVT_POLL } else { u64::MAX }),
            blocks: match may_retire_misses || self.pauses_at_once {
                true => 0,
                false => distance.branches.saturating_sub(1 + blocks),
            },
            accesses: distance.accesses.saturating_sub(1 + margin * 2 * MOST_ACCESSES),
            iterations: self.iterations.unwrap_or(u64::MAX),
            ends_at_far_branch: own.is_some(),
        }
    }
}
