//! Whether a PMU does what CPUID promises. Some hypervisors and emulators only advertise one.

use crate::driver::{Driver, Storage};
use crate::error::{Error, SelfTestError};
use crate::event::Event;
use crate::hw::counter::{Counter, CounterSet};
use crate::hw::hardware::Hardware;

/// The difference between a long loop and a short one leaves out the cost of measuring.
const SHORT: u64 = 100;
const LONG: u64 = 1100;
/// Firmware and a host add a few events at any moment, but not to every try.
const TRIES: u32 = 3;
/// The turns after an overflow within which its interrupt must come. A guest's can be slow.
const PATIENCE: [u64; 3] = [LONG, 10_000, 100_000];

impl<H: Hardware, S: Storage + ?Sized> Driver<H, S> {
    /// Counts a known loop on each counter, and if the driver has a PMI waits for one from each. It
    /// takes well under a millisecond, and is for start-up. The error says what to change.
    ///
    /// No event is put on a counter that has failed, until it passes another self-test. One that a
    /// pinned event needs is not tried.
    pub fn self_test(&self) -> Result<(), Error> {
        let counters = self.capabilities()?.usable_counters();
        self.set_failed_counters(CounterSet::EMPTY)?;
        let mut counting = try_each(counters, &|counter| self.test_counting(counter))?;
        let interrupts = match self.has_pmi() {
            true => try_each(counting.passed, &|counter| self.test_interrupt(counter))?,
            false => Outcome::default(),
        };
        // If no counter interrupts, the fault is in the kernel's handler, and all can still count.
        if !interrupts.passed.is_empty() {
            counting.failed = counting.failed | interrupts.failed;
        }
        self.set_failed_counters(counting.failed)?;
        counting.verdict().and(interrupts.verdict())
    }

    fn test_counting(&self, counter: Counter) -> Result<(), Error> {
        let mut tries = (0..TRIES).map(|_| self.count_known_loop(counter));
        let first = tries.next().unwrap_or(Ok(()));
        first.or_else(|failure| tries.find(Result::is_ok).unwrap_or(Err(failure)))
    }

    fn test_interrupt(&self, counter: Counter) -> Result<(), Error> {
        event_for(counter).map_or(Ok(()), |(event, _)| self.await_interrupt(event.once_after(LONG)))
    }

    fn count_known_loop(&self, counter: Counter) -> Result<(), Error> {
        let hardware = self.hardware()?;
        let Some((event, each_turn)) = event_for(counter) else { return Ok(()) };
        let measure = |turns| {
            let spin = || hardware.without_interrupts(|| hardware.spin(turns));
            self.measure([event.exact()], spin).map(|((), [count])| count.raw())
        };
        let (short, long) = (measure(SHORT)?, measure(LONG)?);
        let counted = long.saturating_sub(short);
        let failure = match each_turn.map(|each| (LONG - SHORT).wrapping_mul(each)) {
            _ if long == 0 => SelfTestError::NeverCounts(event.label()),
            Some(expected) if counted.abs_diff(expected) > expected / 50 => {
                SelfTestError::CountsWrongly { event: event.label(), counted, expected }
            }
            _ => return Ok(()),
        };
        Err(Error::SelfTest(failure))
    }

    /// Spins until the handler has served the first overflow of `event`.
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

/// The event that tests a counter, and how often it comes in a turn of the loop, if that is known.
/// Fixed counters 4 and 5 count what the loop may not cause at all.
fn event_for(counter: Counter) -> Option<(Event, Option<u64>)> {
    let (event, each_turn) = match (counter.is_fixed(), counter.number()) {
        (false, _) => (Event::BRANCHES, Some(1)),
        (true, 0) => (Event::INSTRUCTIONS, Some(2)),
        (true, 1) => (Event::CYCLES, None),
        (true, number @ (2 | 3 | 6)) => (Event::raw(u64::from(number).wrapping_add(1) << 8), None),
        (true, _) => return None,
    };
    Some((event.only_on(counter), each_turn))
}

/// How the counters have done in one test.
#[derive(Default)]
struct Outcome {
    passed: CounterSet,
    failed: CounterSet,
    first_failure: Option<(Counter, SelfTestError)>,
}

impl Outcome {
    /// A counter is blamed only if some general-purpose one works.
    fn verdict(&self) -> Result<(), Error> {
        let Some((counter, failure)) = self.first_failure else { return Ok(()) };
        let is_alone = self.passed.general() != 0;
        Err(Error::SelfTest(if is_alone { SelfTestError::BadCounter(counter) } else { failure }))
    }
}

/// Runs `test` on each counter, the fixed ones first. It fails if it can try none.
fn try_each(
    counters: CounterSet,
    test: &dyn Fn(Counter) -> Result<(), Error>,
) -> Result<Outcome, Error> {
    let (mut outcome, mut obstacle) = (Outcome::default(), None);
    let fixed = CounterSet::new(0, counters.fixed());
    let testable = |counter: &Counter| event_for(*counter).is_some();
    for counter in fixed.iter().chain(counters.without(fixed).iter()).filter(testable) {
        match test(counter) {
            Ok(()) => outcome.passed = outcome.passed | counter.only(),
            Err(Error::SelfTest(failure)) => {
                outcome.failed = outcome.failed | counter.only();
                outcome.first_failure.get_or_insert((counter, failure));
            }
            Err(why @ (Error::Conflict(_) | Error::Refused { .. })) => obstacle = Some(why),
            Err(why) => return Err(why),
        }
    }
    match obstacle {
        Some(why) if (outcome.passed | outcome.failed).is_empty() => Err(why),
        _ => Ok(outcome),
    }
}
