//! What the driver posts for each event, so that it can be read without the gate.
//!
//! A posting holds a total and the counter value that went with it. That stays true for as long as
//! the counter is not reloaded, so a reader adds one RDPMC, and starts again if the sequence number
//! has moved meanwhile.

use super::slot::Slot;
use crate::count::Count;
use crate::discovery::Capabilities;
use crate::event_id::EventId;
use crate::hardware::Hardware;
use crate::msr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    struct Flags: u8 {
        const ACTIVE = 1;
        const RUNNING = 1 << 1;
        const HAS_RUN = 1 << 2;
        const HAS_GAPS = 1 << 3;
        const NEEDS_GATE = 1 << 4;
        const IS_APPROXIMATE = 1 << 5;
        const WATCHES_SMIS = 1 << 6;
    }
}

/// Identifiers start at 1.
pub(super) const FREE: EventId = EventId(0);

pub(super) struct Posting {
    /// Odd during an update.
    sequence: AtomicU32,
    rdpmc_index: AtomicU32,
    flags: AtomicU8,
    id: AtomicU64,
    value_mask: AtomicU64,
    raw: AtomicU64,
    value: AtomicU64,
    time_enabled: AtomicU64,
    time_missed: AtomicU64,
    since: AtomicU64,
    valid_until: AtomicU64,
    smi_count: AtomicU32,
}

/// What must hold for a posting and one RDPMC to give an exact count.
#[derive(Clone, Copy)]
pub(super) struct Validity {
    /// The time stamp after which the counter may have wrapped.
    pub(super) until: u64,
    /// The value of MSR_SMI_COUNT, where the counters run in SMM.
    pub(super) smi_count: Option<u32>,
}

pub(super) enum Reading {
    Done(Count),
    /// The counter may have wrapped, or will before long. The count is for want of a better one.
    Aging(Count),
    /// PERF_METRICS has to be reset to be read, and the debug store drained.
    NeedsGate,
    /// The reader has interrupted the update.
    Busy,
    Gone,
}

pub(super) fn find(postings: &[Posting], id: EventId) -> Option<&Posting> {
    postings.iter().find(|posting| posting.id.load(Relaxed) == id.0)
}

impl Posting {
    pub(super) const fn new() -> Self {
        Self {
            sequence: AtomicU32::new(0),
            rdpmc_index: AtomicU32::new(0),
            flags: AtomicU8::new(0),
            id: AtomicU64::new(FREE.0),
            value_mask: AtomicU64::new(0),
            raw: AtomicU64::new(0),
            value: AtomicU64::new(0),
            time_enabled: AtomicU64::new(0),
            time_missed: AtomicU64::new(0),
            since: AtomicU64::new(0),
            valid_until: AtomicU64::new(0),
            smi_count: AtomicU32::new(0),
        }
    }

    /// Turns readers away until the next [`post`](Self::post). It must come before a reload.
    pub(super) fn invalidate(&self) {
        self.sequence.store(self.sequence.load(Relaxed) | 1, Relaxed);
        fence(Release);
    }

    pub(super) fn post(&self, slot: &Slot, capabilities: &Capabilities, validity: Validity) {
        self.invalidate();
        let mut flags = Flags::empty();
        flags.set(Flags::ACTIVE, slot.is_timed());
        flags.set(Flags::RUNNING, slot.place.is_some());
        flags.set(Flags::HAS_RUN, slot.count.has_run);
        flags.set(Flags::HAS_GAPS, slot.count.has_gaps);
        flags.set(Flags::IS_APPROXIMATE, slot.count.is_approximate);
        flags.set(Flags::NEEDS_GATE, slot.needs_gate());
        flags.set(Flags::WATCHES_SMIS, validity.smi_count.is_some() && slot.is_timed());
        self.smi_count.store(validity.smi_count.unwrap_or(0), Relaxed);
        self.valid_until.store(validity.until, Relaxed);
        if let Some(counter) = slot.counter() {
            self.rdpmc_index.store(counter.rdpmc_index(), Relaxed);
            self.value_mask.store(capabilities.value_mask(counter), Relaxed);
        }
        self.flags.store(flags.bits(), Relaxed);
        self.raw.store(slot.raw, Relaxed);
        self.value.store(slot.count.value, Relaxed);
        self.time_enabled.store(slot.count.time_enabled, Relaxed);
        self.time_missed.store(slot.count.time_missed, Relaxed);
        self.since.store(slot.since, Relaxed);
        self.finish(slot.id);
    }

    pub(super) fn withdraw(&self) {
        self.invalidate();
        self.finish(FREE);
    }

    fn finish(&self, id: EventId) {
        self.id.store(id.0, Relaxed);
        self.sequence.store(self.sequence.load(Relaxed).wrapping_add(1), Release);
    }

    pub(super) fn read<H: Hardware>(&self, id: EventId, hardware: &H) -> Reading {
        loop {
            let sequence = self.sequence.load(Acquire);
            if sequence & 1 != 0 {
                return Reading::Busy;
            }
            let reading = self.read_unchecked(id, hardware);
            fence(Acquire);
            if self.sequence.load(Relaxed) == sequence {
                return reading;
            }
        }
    }

    fn read_unchecked<H: Hardware>(&self, id: EventId, hardware: &H) -> Reading {
        let flags = Flags::from_bits_retain(self.flags.load(Relaxed));
        if self.id.load(Relaxed) != id.0 {
            return Reading::Gone;
        } else if flags.contains(Flags::NEEDS_GATE) {
            return Reading::NeedsGate;
        }
        let running = flags.contains(Flags::RUNNING);
        let value_mask = self.value_mask.load(Relaxed);
        let mut since_posted = 0;
        if running {
            // SAFETY: an event has run here, and only the indexes of usable counters are ever
            // stored; even a stale one names a counter of this processor.
            let raw = unsafe { hardware.rdpmc(self.rdpmc_index.load(Relaxed)) };
            since_posted = raw.wrapping_sub(self.raw.load(Relaxed)) & value_mask;
        }
        let mut count = Count {
            value: self.value.load(Relaxed).wrapping_add(since_posted),
            time_enabled: self.time_enabled.load(Relaxed),
            time_missed: self.time_missed.load(Relaxed),
            has_run: flags.contains(Flags::HAS_RUN),
            has_gaps: flags.contains(Flags::HAS_GAPS),
            is_approximate: flags.contains(Flags::IS_APPROXIMATE),
        };
        if running && flags.contains(Flags::WATCHES_SMIS) {
            // SAFETY: the flag is set only where the driver has read the register.
            let smis = unsafe { hardware.rdmsr(msr::SMI_COUNT) };
            count.is_approximate |= smis as u32 != self.smi_count.load(Relaxed);
        }
        let mut is_overdue = false;
        if flags.contains(Flags::ACTIVE) {
            let now = hardware.timestamp();
            count.pass(now.saturating_sub(self.since.load(Relaxed)), running);
            is_overdue = running && now > self.valid_until.load(Relaxed);
        }
        count.is_approximate |= is_overdue;
        match is_overdue || since_posted > value_mask >> 1 {
            true => Reading::Aging(count),
            false => Reading::Done(count),
        }
    }
}
