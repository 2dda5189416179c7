//! Finds the load that misses the cache, with PEBS on a simulated Ice Lake.

use pmu_core::{Event, MemoryLevel, Ring, builtin};
use pmu_host::Session;
use pmu_sim::Machine;
use pmu_trace::{Symbolizer, Thread, What};
use std::collections::BTreeMap;
use std::error::Error;
use std::hint::black_box;

/// Prime, so that it does not keep time with a loop.
const PERIOD: u64 = 31;
const NODES: usize = 4096;

/// A cache line to itself.
#[repr(align(64))]
struct Node {
    next: usize,
}

fn main() -> Result<(), Box<dyn Error>> {
    let nodes: Vec<_> = (0..NODES).map(|index| Node { next: (index * 1237 + 1) % NODES }).collect();
    let numbers = [7; 64];

    let session = Session::new(Machine::preset("icelake").ok_or("no such preset")?)?;
    let pmu = session.driver();
    pmu.enable_pebs(session.simulator().pin(64 << 10))?;
    let loads = Event::named(builtin::find("mem-loads").ok_or("no such event")?);
    let event = pmu.open(loads.period(PERIOD).with_memory())?;
    pmu_host::step_modelled(session.simulator(), Ring::User, || {
        black_box((add_up(black_box(&numbers)), follow_links(black_box(&nodes))));
    });
    pmu.close(event)?;

    // For each instruction, the latencies of its samples by where they found their data.
    let mut loads = BTreeMap::<u64, BTreeMap<MemoryLevel, Vec<u32>>>::new();
    for (state, access) in pmu.drain().filter_map(|it| it.interrupted.zip(it.access)) {
        let levels = loads.entry(state.ip).or_default();
        levels.entry(access.source().level).or_default().extend(access.latency);
    }
    let mut names = Symbolizer::default().with_sources();
    for mapping in pmu_host::own_mappings()? {
        names.add(&session.record(Thread::default(), What::Map(mapping)));
    }

    println!("One load in {PERIOD}, on a simulated Ice Lake. Levels and cycles are modelled.\n");
    println!("Samples  MemoryLevel  Cycles  Load");
    let mut worst = (0, String::new());
    for (ip, levels) in loads {
        let load = names.locate(0, ip);
        let line = load.frames.last().and_then(|frame| frame.line());
        let line = line.map_or(String::new(), |line| format!(" at {line}"));
        let mut misses = 0;
        for (level, cycles) in levels.into_iter().filter(|(_, cycles)| cycles.len() > 2) {
            let mean = cycles.iter().sum::<u32>() / cycles.len() as u32;
            println!("{:7}  {:5}  {mean:6}  {load}", cycles.len(), format!("{level:?}"));
            misses += if level == MemoryLevel::L1 { 0 } else { cycles.len() };
        }
        worst = worst.max((misses, format!("{load}{line}")));
    }
    println!("\nMost often, {} misses the cache.", worst.1);
    Ok(())
}

/// Many loads, of the same few lines.
#[inline(never)]
fn add_up(numbers: &[u64]) -> u64 {
    (0..4 * NODES).map(|index| numbers[index * 5 % numbers.len()]).sum()
}

/// Fewer loads, of more lines than the first cache holds.
#[inline(never)]
fn follow_links(nodes: &[Node]) -> usize {
    let mut at = 0;
    for _ in 0..2 * black_box(NODES) {
        at = nodes[at].next;
    }
    at
}
