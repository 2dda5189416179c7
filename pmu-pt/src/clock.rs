//! Time, from timing packets.
//!
//! TSC packets give the time outright. TMA ties it to the crystal clock, whose ticks MTC packets
//! then count, so those are exact too. CYC packets count core cycles, whose length varies: it is
//! taken from CBR, and measured between exact times.

use crate::packet::Packet;
use crate::{Options, Timing};

/// Fraction bits in a number of TSC ticks per cycle.
const FRACTION: u32 = 24;

/// Follows the time through a trace. Give it every packet, in order.
///
/// ```
/// use pmu_pt::{Clock, Options, packet::Packet};
///
/// let mut options = Options::default();
/// options.timing.tsc_to_crystal = (100, 1);
/// let mut clock = Clock::new(&options);
/// for packet in [Packet::Tsc(5000), Packet::Tma { ctc: 0, fast_counter: 0 }, Packet::Mtc(3)] {
///     clock.advance(&packet);
/// }
/// assert_eq!(clock.now(), Some(5300));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias("TSC", "MTC", "CYC"))]
pub struct Clock {
    timing: Timing,
    loses_cycles_at_psb: bool,
    now: Option<u64>,
    crystal: Crystal,
    /// TSC ticks per cycle, and where that comes from.
    rate: Option<(u64, RateQuality)>,
    /// A time, and the cycles from there to the last CYC. A CYC counts from the CYC before it,
    /// whatever came between them.
    anchor: Option<(u64, u64)>,
    /// Whether a CYC has come since the last exact time.
    has_fresh_cycles: bool,
    /// Crystal ticks and cycles since the MTC at which the present measurement began.
    since_mtc: Option<(u64, u64)>,
    /// The last TSC packet's time, and the cycles since.
    since_tsc: Option<(u64, u64)>,
    in_psb: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RateQuality {
    Fine,
    /// The rate was measured between two TSC packets, which may have had a sleep between them.
    Coarse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Crystal {
    Unknown,
    /// A TSC packet has come, and MTCs mean nothing until its TMA.
    AwaitingTma,
    /// At `origin` plus `ticks` of the crystal, the low `bits` of its counter were `value`.
    Known {
        origin: Option<u64>,
        ticks: u64,
        value: u32,
        bits: u32,
    },
}

impl Clock {
    /// A clock for the start of a trace.
    pub fn new(options: &Options) -> Self {
        Self {
            timing: options.timing,
            loses_cycles_at_psb: options.errata.skl168,
            now: options.timing.relative.then_some(0),
            crystal: Crystal::Unknown,
            rate: None,
            anchor: None,
            has_fresh_cycles: false,
            since_mtc: None,
            since_tsc: None,
            in_psb: false,
        }
    }

    /// The estimated TSC after the last packet. Its top 8 bits are not in a trace.
    pub fn now(&self) -> Option<u64> {
        self.now
    }

    /// How long a core cycle is thought to be.
    pub fn ticks_per_cycle(&self) -> Option<f64> {
        self.rate.map(|(rate, _)| rate as f64 / f64::from(1u32 << FRACTION))
    }

    /// Takes note of a packet.
    pub fn advance(&mut self, packet: &Packet) {
        match *packet {
            Packet::Tsc(tsc) => self.tsc(tsc),
            Packet::Tma { ctc, fast_counter } if self.crystal == Crystal::AwaitingTma => {
                let origin = self.since_tsc.map(|(tsc, _)| tsc.wrapping_sub(fast_counter.into()));
                self.crystal = Crystal::Known { origin, ticks: 0, value: ctc.into(), bits: 16 };
            }
            Packet::Mtc(payload) => self.mtc(payload),
            Packet::Cyc(cycles) if !self.timing.ignore_cycles => self.cyc(cycles),
            Packet::Cbr(ratio) if self.timing.nominal_ratio != 0 => {
                self.calibrate(self.timing.nominal_ratio.into(), ratio.into(), RateQuality::Fine);
            }
            Packet::Psb => {
                self.in_psb = true;
                if self.loses_cycles_at_psb {
                    self.since_mtc = None;
                }
            }
            Packet::PsbEnd => self.in_psb = false,
            Packet::Overflow => self.interrupt(),
            _ => {}
        }
    }

    /// Takes note that packets are missing here.
    pub fn interrupt(&mut self) {
        (self.anchor, self.since_mtc, self.since_tsc) = (None, None, None);
        (self.has_fresh_cycles, self.in_psb) = (false, false);
        if !self.timing.keep_calibration_on_overflow {
            self.rate = None;
        }
    }

    fn tsc(&mut self, tsc: u64) {
        if let Some((earlier, cycles)) = self.since_tsc
            && self.in_psb
            && tsc > earlier
            && !matches!(self.rate, Some((_, RateQuality::Fine)))
        {
            self.calibrate(tsc - earlier, cycles, RateQuality::Coarse);
        }
        (self.now, self.anchor, self.has_fresh_cycles) = (Some(tsc), None, false);
        (self.since_tsc, self.since_mtc) = (Some((tsc, 0)), None);
        self.crystal = Crystal::AwaitingTma;
    }

    fn mtc(&mut self, payload: u8) {
        let shift = u32::from(self.timing.mtc_frequency & 15);
        let (value, bits) = (u32::from(payload) << shift, shift + 8);
        let (origin, ticks, passed) = match self.crystal {
            Crystal::AwaitingTma => return,
            Crystal::Unknown => (self.now, 0, 0),
            Crystal::Known { origin, ticks, value: earlier, bits: known } => {
                let passed = u64::from(value.wrapping_sub(earlier) & ((1 << bits.min(known)) - 1));
                // Without an origin there is nothing to count from.
                (origin, origin.map_or(0, |_| ticks.wrapping_add(passed)), passed)
            }
        };
        self.crystal = Crystal::Known { origin, ticks, value, bits };
        let Some(elapsed) = self.crystal_to_tsc(ticks) else { return };
        self.now = origin.map(|origin| origin.wrapping_add(elapsed)).or(self.now);

        // Only an MTC that came with a CYC has a known place among the cycles.
        let (span, cycles) = self.since_mtc.map_or((0, 0), |(span, n)| (span + passed, n));
        self.since_mtc = Some((span, cycles));
        if self.has_fresh_cycles {
            self.calibrate(self.crystal_to_tsc(span).unwrap_or(0), cycles, RateQuality::Fine);
            (self.since_mtc, self.has_fresh_cycles) = (Some((0, 0)), false);
            self.anchor = self.now.map(|now| (now, 0));
        }
    }

    fn cyc(&mut self, cycles: u64) {
        for (_, sum) in [&mut self.since_mtc, &mut self.since_tsc].into_iter().flatten() {
            *sum = sum.saturating_add(cycles);
        }
        self.has_fresh_cycles = true;
        let (Some(now), Some((rate, _))) = (self.now, self.rate) else { return };
        let (from, earlier) = self.anchor.unwrap_or((now, 0));
        let cycles = earlier.saturating_add(cycles);
        self.anchor = Some((from, cycles));
        let ticks = (u128::from(cycles) * u128::from(rate)) >> FRACTION;
        self.now = Some(now.max(from.wrapping_add(ticks as u64)));
    }

    fn calibrate(&mut self, ticks: u64, cycles: u64, quality: RateQuality) {
        if ticks != 0 && cycles != 0 && !self.timing.ignore_cycles {
            let rate = (u128::from(ticks) << FRACTION) / u128::from(cycles);
            (self.rate, self.anchor) = (Some((rate as u64, quality)), None);
        }
    }

    fn crystal_to_tsc(&self, ticks: u64) -> Option<u64> {
        let (tsc, crystal) = self.timing.tsc_to_crystal;
        if tsc == 0 {
            return None;
        }
        ticks.wrapping_mul(tsc.into()).checked_div(crystal.into())
    }
}
