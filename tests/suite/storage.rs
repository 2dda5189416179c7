//! The driver on memory that the caller gives, whose size is not in its type.

use pmu_core::{Driver, Error, Event, Options, Pmi, Pmu, Region, Ring, Storage};
use pmu_sim::Simulator;
use pmu_tests::machine;
use std::mem::MaybeUninit;
use std::sync::Arc;

/// Overfills the table of events and the ring, and returns what the driver made of it.
fn overfill<S: Storage + Send + 'static>(pmu: Driver<Simulator, S>) -> (usize, u64, Vec<u64>) {
    let (pmu, cpu) = (Arc::new(pmu), Simulator::new(machine("icelake")));
    cpu.connect(&pmu, |pmu, interrupt| _ = pmu.handle_pmi(interrupt.state));
    let pmu: &Driver<Simulator> = &*pmu;
    pmu.init(cpu.clone(), Options::new().pmi(Pmi::Nmi)).unwrap();
    let sampled = pmu.open(Event::INSTRUCTIONS.user_only().period(1000)).unwrap();
    let mut open = 1;
    let refusal = loop {
        match pmu.open(Event::BRANCHES) {
            Ok(_) => open += 1,
            Err(refusal) => break refusal,
        }
    };
    assert!(matches!(refusal, Error::TooManyEvents { .. }), "{refusal:?}");
    cpu.run(20_500, Ring::User);
    let totals = pmu.close(sampled).unwrap();
    assert_eq!(totals.count.exact(), Some(20_500));
    (open, totals.samples.lost, pmu.drain().map(|sample| sample.time).collect())
}

fn dirty_memory(words: usize) -> &'static mut [MaybeUninit<u64>] {
    vec![MaybeUninit::new(u64::MAX); words].leak()
}

#[test]
fn a_region_holds_what_a_pmu_of_the_same_sizes_does() {
    let region = Region::new(dirty_memory(Region::words_for(3, 8)), 3).unwrap();
    let (open, lost, times) = overfill(Driver::with_storage(region));
    assert_eq!((open, lost, times.len()), (3, 12, 8));
    assert_eq!(overfill(Pmu::<_, 3, 8>::new()), (open, lost, times));
}

#[test]
fn a_region_is_refused_if_its_events_do_not_fit() {
    assert!(Region::new(dirty_memory(Region::words_for(4, 0)), 4).is_some());
    assert!(Region::new(dirty_memory(Region::words_for(4, 0) - 1), 4).is_none());
    assert!(Region::new(dirty_memory(Region::words_for(64, 0)), 64).is_some());
    assert!(Region::new(dirty_memory(Region::words_for(65, 0)), 65).is_none());
    assert_eq!(Region::words_for(1, usize::MAX), usize::MAX);
}
