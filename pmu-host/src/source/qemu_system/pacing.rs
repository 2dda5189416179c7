//! Deciding how far a CPU may run, so that it stops at the very instruction of a PMI or a PEBS record.
//!
//! The plugin can pause a CPU only at the start of a block, and an exit comes only at the end of one. So
//! near such an instruction QEMU is told to make each block a single instruction.

use super::blocks::GuestBlock;
use pmu_core::Ring;
use pmu_qemu::system::Allowance;
use pmu_sim::internal::{Distance, RunAhead};

/// No block has more instructions than this, or makes more accesses.
const MOST_INSTRUCTIONS: u64 = 512;
const MOST_ACCESSES: u64 = 2048;
/// Blocks are made short within so many of the longest ones, and stay short within many more, since it
/// takes about as long to switch as to run those.
const BLOCKS_TO_SHORTEN: u64 = 3;
const BLOCKS_TO_LENGTHEN: u64 = 8;
/// Below this distance it pays to tell the rings apart, although each change of ring then pauses.
const NEAR: u64 = 4096;
/// A write to the LVT entry does not exit. While one could cause a PMI, a CPU exits after so many
/// instructions to have the entry read. A correct handler has cleared the overflow long before.
const LVT_POLL: u64 = 1 << 16;

/// Whether a CPU needs blocks of one instruction, given whether it `needed` them before.
pub(super) fn needs_short_blocks(ahead: &RunAhead, needed: bool) -> bool {
    let Distance { instructions, accesses, .. } = ahead.kernel.min(ahead.user);
    let blocks = if needed { BLOCKS_TO_LENGTHEN } else { BLOCKS_TO_SHORTEN };
    instructions < blocks * MOST_INSTRUCTIONS || accesses < blocks * MOST_ACCESSES
}

/// The allowance of a CPU that goes on in `ring`, if that is known, and that has `begun` a block if it is
/// at a pause. It pauses again at the latest when it begins what may cause a PMI or a record, or just after
/// an access that may have.
pub(super) fn allowance(
    ahead: &RunAhead,
    ring: Option<Ring>,
    begun: Option<&GuestBlock>,
    has_short_blocks: bool,
) -> Allowance {
    let both = ahead.kernel.min(ahead.user);
    let is_near = both.instructions.min(both.branches).min(both.accesses) < NEAR;
    let own = ring.map(|ring| if ring == Ring::User { ahead.user } else { ahead.kernel });
    let own = own.filter(|own| is_near && *own != both);
    let distance = own.unwrap_or(both);
    // The next pause has to leave room for its own block. One for accesses comes a block late as well.
    let margin = u64::from(!has_short_blocks);
    let (instructions, blocks) = begun.map_or((0, 0), |begun| (begun.block.len() as u64, 1));
    // The misses of a REP's iterations may count only when it retires, which takes no further access.
    let may_retire_misses =
        begun.is_some_and(|it| it.block.ends_in_repeat()) && distance.accesses < NEAR;
    Allowance {
        instructions: distance
            .instructions
            .saturating_sub(1 + instructions + margin * MOST_INSTRUCTIONS)
            .min(if ahead.watches_lvt { LVT_POLL } else { u64::MAX }),
        blocks: if may_retire_misses { 0 } else { distance.branches.saturating_sub(1 + blocks) },
        accesses: distance.accesses.saturating_sub(1 + margin * 2 * MOST_ACCESSES),
        ends_at_far_branch: own.is_some(),
    }
}
