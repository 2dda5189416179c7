//! What the simulator's model counts for each code, against the names that Intel's files give it.

use crate::intel::{SUBJECTS, assert_none};
use crate::signals::{CODE, names};
use pmu_core::{Ring, builtin, syntax};
use pmu_sim::internal::{Access, Pipeline};
use pmu_sim::{Branch, Fidelity, Instruction, Machine, Simulator};
use std::collections::{BTreeMap, BTreeSet};

/// How many requests the workload sends to the level-2 cache, the level-3 cache and memory. Each
/// is for a page of its own, and only those to memory are for new pages.
const LOADS: [u64; 3] = [1, 2, 4];
const STORES: [u64; 3] = [8, 16, 32];
const FETCHES: [u64; 3] = [64, 128, 256];
const LOADS_THAT_HIT: u64 = 11;
/// Mispredicted branches.
const CONDITIONAL: u64 = 13;
const INDIRECT: u64 = 5;
const RETURNS: u64 = 19;

/// The machine with caches of 16, 64 and 1024 lines in one set each, which are quick to fill.
fn with_small_caches(machine: Machine) -> Machine {
    let caches = [(0x21, 16), (0x22, 16), (0x43, 64), (0x63, 1024), (0, 1)];
    caches.into_iter().zip(0..).fold(machine, |machine, ((kind, ways), subleaf)| {
        machine.with_cpuid(4, subleaf, |leaf| {
            (leaf.eax, leaf.ebx, leaf.ecx) = (kind, (ways - 1) << 22 | 63, 0)
        })
    })
}

/// What the workload adds to a counter. It goes round in one line, but for its fetches.
fn observe(machine: &Machine, config: u64, extra: Option<(u32, u64)>) -> u64 {
    let cpu = Simulator::new(machine.clone());
    cpu.write_msr(0x38F, 0b11).unwrap();
    extra.inspect(|&(address, value)| cpu.write_msr(address, value).unwrap());
    for selector in [0x186, 0x187] {
        cpu.write_msr(selector, config | 0x41_0000).unwrap();
    }
    // What prepares the caches runs in the kernel, where it is not counted.
    let mut pipeline = Pipeline::new(&cpu, pmu_sim::internal::Modelling::Everything);
    let mut request = |kind, address, ring| {
        let here = Instruction::at(0, ring);
        if kind < 2 {
            pipeline.retire(Instruction::at(0, Ring::Kernel), &[]);
        }
        match kind {
            0 => pipeline.retire(here.load(), &[Access::new(address, 8, false)]),
            1 => pipeline.retire(here.store(), &[Access::new(address, 8, true)]),
            _ => pipeline.retire(Instruction::at(address, ring), &[]),
        }
    };
    let mut pages = (1..).map(|page| page << 12);
    for (kind, [from_l2, from_l3, from_memory]) in [LOADS, STORES, FETCHES].into_iter().enumerate()
    {
        for (times, evictions) in [(from_l2, 16), (from_l3, 80)] {
            for _ in 0..times {
                let address = pages.next().unwrap();
                request(kind, address, Ring::Kernel);
                (0..evictions).for_each(|line| request(kind, 1 << 40 | line << 6, Ring::Kernel));
                request(kind, address, Ring::User);
            }
        }
        (0..from_memory).for_each(|_| request(kind, pages.next().unwrap(), Ring::User));
    }
    request(0, 0, Ring::Kernel);
    (0..LOADS_THAT_HIT).for_each(|_| request(0, 0, Ring::User));
    for (kind, times) in
        [(Branch::Taken, CONDITIONAL), (Branch::IndirectJump, INDIRECT), (Branch::Return, RETURNS)]
    {
        let branch = |target| Instruction::at(0, Ring::User).branch(kind, target);
        (1..=times).for_each(|target| pipeline.retire(branch(target), &[]));
    }
    [0, 1].map(|counter| cpu.read_pmc(counter, Ring::Kernel).unwrap()).into_iter().max().unwrap()
}

/// How often Intel's event occurs in the workload.
fn occurrences(name: &str) -> Option<u64> {
    let past =
        |level: usize, kinds: &[[u64; 3]]| kinds.iter().flat_map(|kind| &kind[level..]).sum();
    let all = [LOADS, STORES, FETCHES];
    Some(match name.split_once('.').unwrap_or((name, "")) {
        ("LONGEST_LAT_CACHE" | "L2_REQUESTS", "REFERENCE")
        | ("L2_RQSTS", "MISS" | "SELF.DEMAND.MESI")
        | ("L2_REQUEST", "MISS") => past(1, &all),
        ("LONGEST_LAT_CACHE" | "L2_REQUESTS", "MISS") | ("L2_RQSTS", "SELF.DEMAND.I_STATE") => {
            past(2, &all)
        }
        ("L2_RQSTS", "REFERENCES") | ("L2_REQUEST", "ALL") => past(0, &all),
        // These count only with PEBS.
        (_, kind) if kind.starts_with("LOAD_LATENCY") || kind.starts_with("LATENCY_ABOVE") => 0,
        // The model's front end never drops a micro-operation.
        ("INT_MISC", "UOP_DROPPING") => 0,
        ("L2_LD", "SELF.DEMAND.MESI") => past(1, &[LOADS]),
        ("L2_ST", "SELF.MESI") => past(1, &[STORES]),
        ("L1D" | "L1D_CACHE", "REPL" | "REPLACEMENT") => past(0, &[LOADS, STORES]),
        ("L1D", "M_REPL" | "ALLOCATED_IN_M") | ("L1D_CACHE", "REPLM") => past(0, &[STORES]),
        ("L2_RQSTS", "ALL_DEMAND_DATA_RD") => past(0, &[LOADS]),
        ("L1I" | "ICACHE", "MISSES")
        | ("ICACHE_64B", "IFTAG_MISS")
        | ("L2_RQSTS", "ALL_CODE_RD") => past(0, &[FETCHES]),
        ("MEM_LOAD_RETIRED" | "MEM_LOAD_UOPS_RETIRED" | "MEM_UOPS_RETIRED", kind) => match kind {
            "L1_HIT" | "L1D_HIT" => LOADS_THAT_HIT,
            "L2_HIT" | "L2_HIT_LOADS" => LOADS[0],
            "L3_HIT" | "LLC_HIT" | "LLC_UNSHARED_HIT" => LOADS[1],
            "L1_MISS" | "L1_MISS_LOADS" => past(0, &[LOADS]),
            "L2_MISS" | "L2_MISS_LOADS" => past(1, &[LOADS]),
            "L3_MISS" | "LLC_MISS" | "DTLB_MISS_LOADS" => LOADS[2],
            "DTLB_MISS_STORES" => STORES[2],
            _ => return None,
        },
        ("L2_LD", "SELF.DEMAND.I_STATE") | ("DATA_TLB_MISSES", "DTLB_MISS_LD") => LOADS[2],
        ("L2_ST", "SELF.I_STATE") | ("DATA_TLB_MISSES", "DTLB_MISS_ST") => STORES[2],
        (tlb, "ANY" | "MISS_CAUSES_A_WALK" | "WALK_COMPLETED") if tlb.contains("TLB") => {
            match tlb {
                "DTLB_LOAD_MISSES" => LOADS[2],
                "DTLB_STORE_MISSES" => STORES[2],
                "ITLB_MISSES" => FETCHES[2],
                _ => return None,
            }
        }
        ("ITLB", "MISS" | "MISSES") | ("ITLB_MISS_RETIRED", "") => FETCHES[2],
        ("MEM_STORE_RETIRED", "DTLB_MISS") => STORES[2],
        ("BR_MISP_RETIRED", "ALL_BRANCHES" | "ALL_BRANCHES_PEBS")
        | ("BR_MISP_EXEC", "ANY")
        | ("BR_INST_RETIRED", "MISPRED") => CONDITIONAL + INDIRECT + RETURNS,
        ("BR_MISP_RETIRED", "CONDITIONAL" | "COND" | "JCC") => CONDITIONAL,
        ("BR_MISP_RETIRED", "INDIRECT" | "NEAR_INDIRECT" | "NON_RETURN_IND") => INDIRECT,
        _ => return None,
    })
}

/// Whether a code is one that the model feeds, and that no script does.
fn is_a_miss(cpu: &Simulator, code: u64) -> bool {
    let timing = [0x0D, 0x0E, 0x3C, 0x71, 0x72, 0x73, 0x74, 0x9C, 0xA4, 0xC2, 0xCA, 0x00];
    cpu.needs_model_for(code, 0) && !timing.contains(&(code & 0xFF))
}

#[test]
#[ignore = "needs Intel's files and the CPUID dumps in ../shared"]
fn each_modelled_code_means_what_intel_says() {
    let (mut complaints, mut is_named) = (BTreeSet::new(), BTreeMap::new());
    for subject in SUBJECTS.iter() {
        let (machine, file) = (with_small_caches(subject.machine.clone()), &subject.file);
        let cpu = Simulator::new(machine.clone());
        let listed: BTreeSet<_> = subject.records.iter().map(|event| event.config & CODE).collect();
        let codes = (0..=0xFFFF).chain(listed.range(0x1_0000..).copied());
        for code in codes.filter(|&code| is_a_miss(&cpu, code)) {
            let (seen, names) =
                (observe(&machine, code, None), Vec::from_iter(names(subject, code)));
            // Files differ in how much they list, so one that names the code will do.
            *is_named.entry(code).or_insert(false) |= !names.is_empty();
            if !names.is_empty() && !names.iter().any(|name| occurrences(name) == Some(seen)) {
                complaints.insert(format!("{file}: r{code:x} is {names:?}, and counts {seen}"));
            }
        }
    }
    is_named.retain(|_, is_named| !*is_named);
    complaints.extend(is_named.keys().map(|code| format!("no file has r{code:x}")));
    assert_none(complaints);
}

#[test]
#[ignore = "needs Intel's files and the CPUID dumps in ../shared"]
fn the_model_feeds_each_of_perfs_cache_events_where_there_is_one() {
    let mut complaints = BTreeSet::new();
    for subject in SUBJECTS.iter() {
        let (machine, file) = (with_small_caches(subject.machine.clone()), &subject.file);
        let cpu = Simulator::new(machine.clone());
        let sum = |counts: &[u64]| counts.iter().sum::<u64>();
        let mispredicted = CONDITIONAL + INDIRECT + RETURNS;
        for (name, expected) in [
            ("L1-dcache-load-misses", &[sum(&LOADS), sum(&LOADS) + sum(&STORES)][..]),
            ("L1-icache-load-misses", &[sum(&FETCHES)]),
            ("LLC-loads", &[sum(&LOADS[1..])]),
            ("LLC-load-misses", &[LOADS[2]]),
            ("LLC-stores", &[sum(&STORES[1..])]),
            ("LLC-store-misses", &[STORES[2]]),
            ("dTLB-load-misses", &[LOADS[2]]),
            ("dTLB-store-misses", &[STORES[2]]),
            ("iTLB-load-misses", &[FETCHES[2]]),
            ("branch-load-misses", &[mispredicted]),
        ] {
            let event = syntax::parse_one(name, &builtin::find).unwrap().event;
            let Ok(encoding) = event.encoding(&subject.on) else { continue };
            let (config, config1) = (encoding.config, encoding.config1);
            let seen = observe(&machine, config, (config1 != 0).then_some((0x1A6, config1)));
            if cpu.fidelity_of(config, config1) != Fidelity::Modelled || !expected.contains(&seen) {
                complaints.insert(format!("{file}: {name}, r{config:x} {config1:x}, is {seen}"));
            }
        }
    }
    assert_none(complaints);
}
