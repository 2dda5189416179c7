//! Prints how the code got to a failed assertion, from the last branch records of a simulated Ice
//! Lake. No event is open and no interrupt comes.

use pmu_bare::{Apic, Processor};
use pmu_core::{BranchFilter, BranchSnapshot, Options, Pmu, Ring};
use pmu_sim::{Machine, Simulator};
use pmu_trace::{Record, Symbolizer, Thread, What};
use std::error::Error;
use std::sync::OnceLock;

static PMU: Pmu<Processor> = Pmu::new();
static FAILURE: OnceLock<(&str, Option<BranchSnapshot>)> = OnceLock::new();

/// Like `assert!`, but it notes the way here. While the condition holds, it costs nothing more.
macro_rules! check {
    ($condition:expr) => {
        if !$condition {
            let snapshot = crate::PMU.snapshot_branches();
            _ = crate::FAILURE.set((stringify!($condition), snapshot));
        }
    };
}

/// Some kernel's code, in which one of two callers has a bug.
mod cache {
    use std::hint::black_box;

    pub(crate) struct Entry {
        pub users: u32,
    }

    #[inline(never)]
    pub(crate) fn serve(requests: &[fn(&mut Entry)]) {
        let mut entry = Entry { users: 0 };
        requests.iter().for_each(|request| request(&mut entry));
    }

    #[inline(never)]
    pub(crate) fn open(entry: &mut Entry) {
        entry.users += 1;
    }

    #[inline(never)]
    pub(crate) fn close(entry: &mut Entry) {
        entry.users -= 1;
        if entry.users == 0 {
            unlink(entry);
        }
    }

    #[inline(never)]
    pub(crate) fn evict(entry: &mut Entry) {
        unlink(entry);
        black_box(entry);
    }

    #[inline(never)]
    fn unlink(entry: &Entry) {
        let entry = black_box(entry);
        check!(entry.users == 0);
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let cpu = Simulator::new(Machine::preset("icelake").ok_or("no such preset")?);
    // The driver runs its real instructions, and the simulator answers them.
    pmu_host::trap(&cpu, pmu_bare::recover, || {
        // SAFETY: `trap` stands for ring 0, and calls `recover`.
        PMU.init(unsafe { Processor::new(Apic::X2Apic) }, Options::new())?;
        PMU.record_branches(Some(BranchFilter::ANY))?;
        let requests = [cache::open, cache::close, cache::open, cache::evict];
        pmu_host::step(&cpu, Ring::Kernel, || cache::serve(std::hint::black_box(&requests)));
        Ok::<(), pmu_core::Error>(())
    })??;

    let Some((condition, Some(snapshot))) = FAILURE.get() else { return Ok(()) };
    let mut names = Symbolizer::default();
    for mapping in pmu_host::own_mappings()? {
        names.add(&Record::new(0, Thread::default(), What::Map(mapping)));
    }
    println!("`{condition}` has failed. The way there, on a simulated Ice Lake, newest last:\n");
    for branch in snapshot.entries().iter().rev() {
        let (from, to) = (names.name(0, branch.from), names.name(0, branch.to));
        if from == to {
            println!("  a jump within {from}");
        } else {
            println!("  {from} -> {to}");
        }
    }
    Ok(())
}
