//! What a trace does not say about itself.

use crate::Errata;
use core::ops::RangeInclusive;

/// How a trace was recorded, and how to decode it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "pt_config")]
pub struct Options {
    /// The faults of the processor that wrote the trace.
    pub errata: Errata,
    /// How timing packets become times.
    pub timing: Timing,
    /// The address ranges to which tracing was limited, if it was. Some errata need them.
    pub filters: [Option<RangeInclusive<u64>>; 4],
    /// The stream has the records of the [Branch Trace Store](crate::bts), and no packets. Its code is
    /// taken to be 64-bit. Of the other options only `filters` matters, for the rings that were traced.
    pub is_bts: bool,
    /// TNT packets were disabled, so the code cannot be followed. The trace then decodes to its events
    /// and the targets of its TIP packets, and needs no image.
    #[doc(alias("notnt", "DisTNT"))]
    pub no_tnt: bool,
    /// The trace starts with a whole packet, so do not wait for the first PSB.
    pub no_sync: bool,
    /// After an error in the flow, go on at the next packet with an address, not the next PSB.
    /// That loses less, but takes a wrong path if the processor had deferred that packet.
    pub resync: bool,
    /// Report a tick at the first traced branch or PSB after each change of the time.
    pub ticks: bool,
    /// Report changes of the interrupt flag, which a trace has under Event Trace.
    pub interrupt_flag: bool,
}

impl Options {
    #[cfg(feature = "flow")]
    pub(crate) fn filters_out(&self, address: u64) -> bool {
        let mut ranges = self.filters.iter().flatten().peekable();
        ranges.peek().is_some() && !ranges.any(|range| range.contains(&address))
    }
}

/// The clocks of the traced processor. A ratio that is not known is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// `IA32_RTIT_CTL.MTCFreq`: an MTC comes every 2^this ticks of the crystal.
    pub mtc_frequency: u8,
    /// TSC ticks and the crystal's ticks in the same time: EBX and EAX of CPUID leaf 0x15.
    pub tsc_to_crystal: (u32, u32),
    /// The highest non-turbo ratio, from bits 15:8 of `MSR_PLATFORM_INFO`.
    pub nominal_ratio: u8,
    /// Count from 0 until a TSC packet comes, so that a trace without any has times.
    pub relative: bool,
    /// Take no time from CYC packets, and do not estimate how long a cycle is.
    pub ignore_cycles: bool,
    /// Trust the length of a cycle after an overflow, which may have swallowed a change of it.
    pub keep_calibration_on_overflow: bool,
}
