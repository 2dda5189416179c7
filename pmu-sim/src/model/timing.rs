//! From what code did to how long it took. Time is kept in slots, `width` of which make a cycle.

use crate::instruction::Branch;
use crate::tally::Tally;

/// Cycles lost to a line that comes from each place, after what an out-of-order core would hide.
pub(super) const FROM_L2: u64 = 8;
pub(super) const FROM_L3: u64 = 32;
pub(super) const FROM_MEMORY: u64 = 160;
/// Stores, and loads that a prefetcher would see coming, lose this many times less.
pub(super) const HIDDEN: u64 = 8;
/// Cycles lost to a page that comes from each place.
pub(super) const FROM_SECOND_TLB: u64 = 4;
pub(super) const FROM_PAGE_TABLES: u64 = 24;
const MISPREDICTION: u64 = 15;
/// The slots that a heavy instruction retires, and the cycles for which it holds up the core.
const HEAVY_SLOTS: u64 = 4;
const HEAVY_CYCLES: u64 = 12;

pub(crate) const MOST_CYCLES_OF_AN_ACCESS: u64 = FROM_MEMORY + FROM_PAGE_TABLES;
/// This includes its fetch, and not its accesses to data.
pub(crate) const MOST_CYCLES_OF_AN_INSTRUCTION: u64 =
    FROM_MEMORY + FROM_PAGE_TABLES + MISPREDICTION + HEAVY_CYCLES + HEAVY_SLOTS;

/// Cycles lost to misses.
#[derive(Clone, Copy, Default)]
pub(super) struct Stalls {
    pub(super) fetch: u64,
    pub(super) data: u64,
}

pub(super) struct Timing {
    pub(super) width: u64,
    /// 2⁶⁴ / `width`, rounded up. Intel PT asks for the time after every block, and to divide is slow.
    reciprocal: u64,
    /// The cost in slots of any instruction. The next three fields are added to that where they apply.
    pub(super) instruction: u64,
    pub(super) heavy: u64,
    pub(super) taken_branch: u64,
    pub(super) misprediction: u64,
    /// The remainder of slots that do not make a whole cycle yet: of all slots, and of the front end's.
    spare: u64,
    spare_frontend: u64,
}

impl Timing {
    pub(super) fn new(width: u64) -> Self {
        Self {
            width,
            reciprocal: u64::MAX / width + 1,
            // The part beyond its own slot stands for waiting on other instructions.
            instruction: 1 + width / 4,
            heavy: HEAVY_SLOTS - 1 + HEAVY_CYCLES * width,
            taken_branch: width / 2,
            misprediction: MISPREDICTION * width,
            spare: 0,
            spare_frontend: 0,
        }
    }

    /// The cycles that so many more slots complete.
    #[inline]
    pub(super) fn cycles_in(&self, slots: u64) -> u64 {
        ((u128::from(self.spare + slots) * u128::from(self.reciprocal)) >> 64) as u64
    }

    /// Fills in the slots.
    pub(super) fn fill_slots(&self, tally: &mut Tally, stalls: Stalls) {
        let taken = tally.branches.iter().sum::<u64>() - tally.branches[Branch::NotTaken as usize];
        tally.recovery_cycles = tally.mispredicted.iter().sum::<u64>() * MISPREDICTION;
        let heavy = tally.heavy * HEAVY_SLOTS;
        let retiring = tally.instructions - tally.heavy + heavy;
        let wasted = tally.recovery_cycles * self.width;
        let (fetch, memory) = (stalls.fetch * self.width, stalls.data * self.width);
        let frontend = fetch + taken * self.taken_branch;
        let core = tally.instructions * self.instruction + tally.heavy * self.heavy - retiring;
        tally.slots = [retiring, wasted, frontend, core + memory, heavy, wasted, fetch, memory];
    }

    /// Lets a tally's slots pass, and fills in the cycles that they complete.
    pub(super) fn fill_cycles(&mut self, tally: &mut Tally) {
        let whole_cycles = |spare: &mut u64, slots: u64| {
            let slots = *spare + slots;
            *spare = slots % self.width;
            slots / self.width
        };
        tally.cycles = whole_cycles(&mut self.spare, tally.slots[..4].iter().sum());
        tally.empty_cycles = whole_cycles(&mut self.spare_frontend, tally.slots[2]);
    }
}
