//! Samples, and their form in the ring.

use crate::event::EventId;
use crate::hardware::{Interrupted, Ring};

bitflags::bitflags! {
    /// What is unusual about a sample.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SampleFlags: u8 {
        /// The event counts user code only, and its interrupt landed in the kernel.
        const SKIDDED_INTO_KERNEL = 1;
        /// The interrupted state was removed, because it was the kernel's.
        const SCRUBBED = 1 << 1;
        /// The event left its counter, by a close or a switch, before its interrupt arrived. There
        /// is no interrupted state.
        const LATE = 1 << 2;
        /// The call stack goes on beyond the frames that came with the sample.
        const STACK_CUT_SHORT = 1 << 3;
    }
}

/// One overflow of a sampled event.
///
/// A sample is imprecise: the interrupt comes an unknown number of instructions after the one
/// that caused it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample {
    /// The event that overflowed.
    pub event: EventId,
    /// The task that a per-task event belongs to.
    pub task: Option<u32>,
    /// The time-stamp counter in the handler.
    pub time: u64,
    /// The number of events that this sample stands for.
    pub period: u64,
    /// The event's total in the handler.
    pub count: u64,
    /// The events counted between the overflow and the handler: the skid, in this event's units.
    pub overshoot: u32,
    /// Where the interrupt landed, unless `flags` says why that is not known.
    pub interrupted: Option<Interrupted>,
    /// What is unusual about the sample.
    pub flags: SampleFlags,
}

pub(crate) const SAMPLE_WORDS: usize = 8;

const HAS_TASK: u64 = 1 << 8;
/// The three bits that go with an instruction and a stack pointer.
const HAS_STATE: u64 = 1 << 9;
const HAS_SP: u64 = 1 << 10;
const IN_KERNEL: u64 = 1 << 11;
/// Where the header has a byte for the number of frames.
const DEPTH_SHIFT: u32 = 16;

/// Packs an interrupted state as flags, instruction pointer and stack pointer. `None` is zeros.
pub(crate) fn pack_state(state: Option<Interrupted>) -> [u64; 3] {
    let Some(Interrupted { ip, sp, ring }) = state else { return [0; 3] };
    let kernel = if ring == Ring::Kernel { IN_KERNEL } else { 0 };
    [HAS_STATE | kernel | sp.map_or(0, |_| HAS_SP), ip, sp.unwrap_or(0)]
}

pub(crate) fn unpack_state([flags, ip, sp]: [u64; 3]) -> Option<Interrupted> {
    let ring = if flags & IN_KERNEL != 0 { Ring::Kernel } else { Ring::User };
    let sp = (flags & HAS_SP != 0).then_some(sp);
    (flags & HAS_STATE != 0).then_some(Interrupted { ip, sp, ring })
}

impl Sample {
    /// The most return addresses that come with a sample.
    pub const MAX_FRAMES: usize = 127;

    pub(crate) fn pack(&self, depth: usize) -> [u64; SAMPLE_WORDS] {
        let [state, ip, sp] = pack_state(self.interrupted);
        let header = u64::from(self.flags.bits()) | state | self.task.map_or(0, |_| HAS_TASK);
        let header = header | (depth as u64) << DEPTH_SHIFT;
        let small = u64::from(self.overshoot) << 32 | u64::from(self.task.unwrap_or(0));
        [header, self.event.0, small, self.time, self.period, self.count, ip, sp]
    }

    /// The sample, and the number of its frames.
    pub(crate) fn unpack(words: [u64; SAMPLE_WORDS]) -> (Self, usize) {
        let [header, event, small, time, period, count, ip, sp] = words;
        let sample = Self {
            event: EventId(event),
            task: (header & HAS_TASK != 0).then_some(small as u32),
            time,
            period,
            count,
            overshoot: (small >> 32) as u32,
            interrupted: unpack_state([header, ip, sp]),
            flags: SampleFlags::from_bits_retain(header as u8),
        };
        (sample, usize::from((header >> DEPTH_SHIFT) as u8))
    }
}
