//! Whether a PMU does what CPUID promises. Some hypervisors and emulators only advertise one.

use crate::driver::Pmu;
use crate::error::{Error, SelfTestError};
use crate::event::Event;
use crate::hardware::Hardware;

/// The difference between a long loop and a short one leaves out the cost of measuring.
const SHORT: u64 = 100;
const LONG: u64 = 1100;
/// Firmware and a host add a few events at any moment, but not to every try.
const TRIES: u32 = 3;
/// The turns after an overflow within which its interrupt must come. A guest's can be slow.
const PATIENCE: [u64; 3] = [LONG, 10_000, 100_000];

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// Counts a known loop, and if the driver has a PMI waits for one. It takes some microseconds,
    /// needs two counters, and is for start-up. The error says what to change.
    pub fn self_test(&self) -> Result<(), Error> {
        let mut tries = (0..TRIES).map(|_| self.count_known_loop());
        let first = tries.next().unwrap_or(Ok(()));
        first.or_else(|failure| tries.find(Result::is_ok).unwrap_or(Err(failure)))?;
        match self.has_pmi() {
            true => self.await_interrupt(Event::INSTRUCTIONS.once_after(LONG)),
            false => Ok(()),
        }
    }

    /// One event is on a fixed counter, if there is any, and the other on a general one.
    fn count_known_loop(&self) -> Result<(), Error> {
        let hardware = self.hardware()?;
        let events = [Event::INSTRUCTIONS, Event::BRANCHES].map(Event::exact);
        let measure = |turns| {
            let measured =
                self.measure(events, || hardware.without_interrupts(|| hardware.spin(turns)));
            measured.map(|((), counts)| counts.map(|count| count.raw()))
        };
        let counts = measure(SHORT)?.into_iter().zip(measure(LONG)?);
        for ((short, long), (event, each)) in counts.zip(events.iter().zip([2, 1])) {
            let (counted, expected) = (long.saturating_sub(short), (LONG - SHORT) * each);
            if long == 0 {
                return Err(Error::SelfTest(SelfTestError::NeverCounts(event.label())));
            } else if counted.abs_diff(expected) > expected / 50 {
                let event = event.label();
                return Err(Error::SelfTest(SelfTestError::CountsWrongly {
                    event,
                    counted,
                    expected,
                }));
            }
        }
        Ok(())
    }

    /// Spins until the handler has settled the first overflow of `event`.
    pub(crate) fn await_interrupt(&self, event: Event) -> Result<(), Error> {
        let (hardware, id) = (self.hardware()?, self.open(event.pinned())?);
        let has_come = PATIENCE.into_iter().any(|turns| {
            hardware.spin(turns);
            self.has_overflowed(id)
        });
        self.close(id)?;
        if has_come { Ok(()) } else { Err(Error::SelfTest(SelfTestError::NeverInterrupts)) }
    }
}
