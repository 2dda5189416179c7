//! Counts and samples a few ordinary functions, with the real driver on a simulated Ice Lake.

use pmu_core::{Event, Ring};
use pmu_host::Session;
use pmu_sim::Machine;
use pmu_trace::{Profile, Thread, What};
use std::error::Error;
use std::hint::black_box;

/// Prime, so that it does not keep time with a loop.
const PERIOD: u64 = 211;

fn main() -> Result<(), Box<dyn Error>> {
    let session = Session::new(Machine::preset("icelake").ok_or("no such preset")?)?;
    let pmu = session.driver();

    let sampled = pmu.open(Event::INSTRUCTIONS.period(PERIOD))?;
    let (_, [instructions, branches]) =
        pmu.measure([Event::INSTRUCTIONS, Event::BRANCHES], || {
            // Each instruction of `work` goes to the simulator, whose interrupts go to the driver.
            pmu_host::step(session.simulator(), Ring::User, work)
        })?;
    let samples = pmu.close(sampled)?.samples;

    let (mut profile, thread) = (Profile::default(), Thread::default());
    for mapping in pmu_host::own_mappings()? {
        profile.add(&session.record(thread, What::Map(mapping)));
    }
    session.drain(thread, &[sampled]).for_each(|record| profile.add(&record));

    println!("On a simulated Ice Lake: {instructions} instructions, {branches} branches.");
    println!("{} samples, one every {PERIOD} instructions; {} lost.\n", samples.kept, samples.lost);
    print!("{profile:.6}");
    Ok(())
}

fn work() -> usize {
    let mut primes = primes_below(black_box(5000));
    primes.iter_mut().for_each(|prime| *prime = collatz_steps(*prime % 64 + 1));
    insertion_sort(&mut primes[..200]);
    black_box(primes).len()
}

#[inline(never)]
fn primes_below(limit: usize) -> Vec<usize> {
    let mut composite = vec![false; limit];
    let mut primes = Vec::new();
    for number in 2..limit {
        if !composite[number] {
            primes.push(number);
            (number * number..limit)
                .step_by(number)
                .for_each(|multiple| composite[multiple] = true);
        }
    }
    primes
}

#[inline(never)]
fn collatz_steps(mut number: usize) -> usize {
    let mut steps = 0;
    while number != 1 {
        number = if number.is_multiple_of(2) { number / 2 } else { 3 * number + 1 };
        steps += 1;
    }
    steps
}

#[inline(never)]
fn insertion_sort(values: &mut [usize]) {
    for next in 1..values.len() {
        let mut at = next;
        while at > 0 && values[at - 1] > values[at] {
            values.swap(at - 1, at);
            at -= 1;
        }
    }
}
