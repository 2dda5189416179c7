//! The packets that tell time. The core runs at the rate of the time stamp.

use super::packets::Encoder;
use crate::machine::trace::TraceProfile;
use crate::registers::trace_control::{Flag, RtitCtl};

/// Of the MTCs that fell due with no branch between them, the earlier ones are dropped.
const MOST_MTCS_AT_ONCE: u64 = 4;
/// After so many periods, an MTC's 8 bits could be misread, and a TSC packet comes first.
const LONG_SILENCE: u64 = 128;

pub(super) struct Clock {
    control: RtitCtl,
    crystal: (u64, u64),
    ratio: u8,
    now: u64,
    /// The time stamp at which an MTC is next due.
    next_mtc: u64,
    /// The time stamp of the last CYC, and the cycles that must pass before the next.
    last_cyc: u64,
    least_cycles: u64,
}

impl Clock {
    pub(super) fn new(control: RtitCtl, profile: &TraceProfile, now: u64) -> Self {
        let least_cycles = match control.periods() {
            _ if !control.has(Flag::CycEn) => u64::MAX,
            [_, threshold, _] => 1 << threshold.saturating_sub(1),
        };
        let (crystal, ratio) = (profile.crystal, profile.ratio);
        let mut clock =
            Self { control, crystal, ratio, now, next_mtc: u64::MAX, last_cyc: now, least_cycles };
        clock.resume(now);
        clock
    }

    /// Goes on at `now`, with no word of the time since.
    pub(super) fn resume(&mut self, now: u64) {
        (self.now, self.last_cyc) = (now, now);
        if self.control.has(Flag::MtcEn) {
            self.next_mtc = self.start_of(self.period_at(now).saturating_add(1));
        }
    }

    #[inline]
    pub(super) fn advance(&mut self, now: u64, encoder: &mut Encoder) {
        if now >= self.next_mtc {
            self.send_mtcs(now, encoder);
        }
        self.now = now;
    }

    #[cold]
    fn send_mtcs(&mut self, now: u64, encoder: &mut Encoder) {
        let (first, last) = (self.period_at(self.next_mtc), self.period_at(now));
        if last.saturating_sub(first) >= LONG_SILENCE && self.control.has(Flag::TscEn) {
            self.now = now;
            self.send_time(encoder);
        } else {
            for period in first.max(last.saturating_sub(MOST_MTCS_AT_ONCE - 1))..=last {
                self.now = self.start_of(period);
                self.send_cycles(encoder);
                encoder.packet(&[0x59], period, 1);
            }
        }
        self.next_mtc = self.start_of(last.saturating_add(1));
    }

    /// Times the packet that comes next, if enough cycles have passed.
    #[inline]
    pub(super) fn send_cycles(&mut self, encoder: &mut Encoder) {
        let cycles = self.now.saturating_sub(self.last_cyc);
        if cycles >= self.least_cycles {
            encoder.cycles(cycles);
            self.last_cyc = self.now;
        }
    }

    /// TSC and TMA as they are enabled, and CBR.
    pub(super) fn send_time(&mut self, encoder: &mut Encoder) {
        if self.control.has(Flag::TscEn) {
            self.send_cycles(encoder);
            self.last_cyc = self.now;
            encoder.packet(&[0x19], self.now, 7);
            if self.control.has(Flag::MtcEn) {
                let ticks = self.ticks_at(self.now);
                let fast_counter = self.now - self.time_of(ticks.into());
                encoder.packet(&[0x02, 0x73], ticks & 0xFFFF | (fast_counter & 0x1FF) << 24, 5);
            }
        }
        encoder.packet(&[0x02, 0x03], self.ratio.into(), 2);
    }

    fn ticks_at(&self, time: u64) -> u64 {
        (u128::from(time) * u128::from(self.crystal.0) / u128::from(self.crystal.1)) as u64
    }

    fn time_of(&self, ticks: u128) -> u64 {
        let time = (ticks * u128::from(self.crystal.1)).div_ceil(self.crystal.0.into());
        time.try_into().unwrap_or(u64::MAX)
    }

    fn period_at(&self, time: u64) -> u64 {
        self.ticks_at(time) >> self.control.periods()[0]
    }

    fn start_of(&self, period: u64) -> u64 {
        self.time_of(u128::from(period) << self.control.periods()[0])
    }
}
