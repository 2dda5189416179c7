#![no_std]

use pmu_core::{Error, Event, Options, Pmu, Ring};
use pmu_pt::packet::Packets;
use pmu_sim::{Machine, Simulator};

mod events {
    include!(concat!(env!("OUT_DIR"), "/events.rs"));
}

pub static ON_SILICON: Pmu<pmu_bare::Processor> = Pmu::new();

/// The instructions and the loads of 42 plain instructions.
pub fn count(machine: Machine) -> Result<[Option<u64>; 2], Error> {
    let (cpu, pmu) = (Simulator::new(machine), Pmu::<Simulator>::new());
    pmu.init(cpu.clone(), Options::new())?;
    let events = [Event::INSTRUCTIONS, events::MEM_INST_RETIRED_ALL_LOADS];
    let (_, counts) = pmu.measure(events, || cpu.run(42, Ring::User))?;
    Ok(counts.map(|count| count.exact()))
}

pub fn packets(trace: &[u8]) -> usize {
    Packets::new(trace, &pmu_pt::Options::default()).count()
}

#[test]
fn each_library_works() {
    assert_eq!(count(Machine::preset("skylake").unwrap()), Ok([Some(42), Some(0)]));
    assert_eq!(packets(&[0x02, 0x82].repeat(8)), 1);
}
