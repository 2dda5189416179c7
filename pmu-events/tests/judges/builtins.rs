//! The built-in events, against Intel's files.

use crate::intel::{SUBJECTS, Subject, assert_none};
use pmu_core::builtin::{self, Kind};
use pmu_core::{Encoding, Event, syntax};
use std::collections::{BTreeMap, BTreeSet};

/// Names that some files of a design leave out, though its others agree on them.
const SOMETIMES_UNLISTED: [&str; 7] = [
    "LONGEST_LAT_CACHE.REFERENCE",
    "L2_RQSTS.MISS",
    "L2_RQSTS.REFERENCES",
    "TOPDOWN_RETIRING.ALL",
    "TOPDOWN_BAD_SPECULATION.ALL",
    "TOPDOWN_FE_BOUND.ALL",
    "TOPDOWN_BE_BOUND.ALL",
];

#[test]
#[ignore = "needs Intel's files and the CPUID dumps in ../shared"]
fn intels_names_are_as_in_the_files_of_every_model() {
    let (mut complaints, mut counts) = (BTreeSet::new(), BTreeMap::new());
    for subject in SUBJECTS.iter() {
        let mut here: Vec<_> = builtin::all().collect();
        here.retain(|builtin| builtin.event.encoding(&subject.on).is_some());
        let count = |kind| here.iter().filter(|builtin| builtin.kind == kind).count();
        let design = format!("{:?}", subject.on.microarch);
        counts.entry(design).or_insert_with(BTreeSet::new).insert(count(Kind::Intel));
        for builtin in here.iter().filter(|builtin| builtin.kind == Kind::Intel) {
            let name = builtin.event.name();
            let judge = match SOMETIMES_UNLISTED.contains(&name) && subject.record(name).is_none() {
                true => subject.family().find(|other| other.record(name).is_some()),
                false => subject.record(name).map(|_| subject),
            };
            let theirs = judge.map(|judge| judge.encode(name).unwrap());
            let ours = Event::named(builtin.event).encoding(&subject.on);
            if !ours.is_ok_and(|ours| theirs.is_some_and(|theirs| agree(ours, theirs))) {
                complaints.insert(format!("{} {name}: {ours:x?}, not {theirs:x?}", subject.file));
            }
        }
    }
    assert_none(complaints);
    println!("Intel's names built in: {counts:?}");
    // Nova Lake's small core has a short file so far.
    counts.retain(|_, counts| counts.first() < Some(&30));
    assert_eq!(Vec::from_iter(counts.keys()), ["ArcticWolf"]);
}

fn agree(ours: Encoding, theirs: Encoding) -> bool {
    (ours.config, ours.config1) == (theirs.config, theirs.config1)
        && ours.counters & theirs.counters == ours.counters
}

const LOADS: &str = "MEM_INST_RETIRED.LOADS MEM_INST_RETIRED.ALL_LOADS MEM_UOPS_RETIRED.ALL_LOADS \
                     L1D_CACHE.LD";
const STORES: &str = "MEM_INST_RETIRED.STORES MEM_INST_RETIRED.ALL_STORES \
                      MEM_UOPS_RETIRED.ALL_STORES L1D_CACHE.ST";
/// The architectural event has no unit mask, where Nehalem's and Westmere's files give one.
const BRANCHES: &str = "BR_INST_RETIRED.ALL_BRANCHES:u0 BR_INST_RETIRED.ANY";
const BRANCH_MISSES: &str =
    "BR_MISP_RETIRED.ALL_BRANCHES:u0 BR_INST_RETIRED.MISPRED BR_MISP_EXEC.ANY";
const ANY_RESPONSE: &str = "ANY_RESPONSE ANY_CACHE_DRAM";
const MISS: &str = "L3_MISS L3_MISS.ANY_SNOOP L3_MISS.ANY_RESPONSE LLC_MISS.ANY_RESPONSE \
                    ANY_LLC_MISS LLC_MISS.DRAM L2_MISS.ANY L3_MISS_LOCAL_DRAM.ANY_SNOOP";
const LOCAL: &str = "LOCAL_DRAM LLC_MISS.LOCAL_DRAM L3_MISS_LOCAL_DRAM.ANY_SNOOP";
const REMOTE: &str = "REMOTE_DRAM LLC_MISS.REMOTE_DRAM L3_MISS_REMOTE_HOP1_DRAM.ANY_SNOOP";

/// What one of perf's names stands for: the first of these events that a file has.
fn meanings(name: &str) -> Vec<String> {
    let off_core = |request: &str, responses: &str, on_bonnell: &str| {
        let names = responses.split(' ').flat_map(|response| {
            ["OCR", "OFFCORE_RESPONSE", "OFFCORE_RESPONSE_0"]
                .map(|event| format!("{event}.DEMAND_{request}.{response}"))
        });
        names.chain([on_bonnell.into()]).collect()
    };
    let names = match name {
        "cycles" => "CPU_CLK_UNHALTED.THREAD CPU_CLK_UNHALTED.CORE",
        "instructions" => "INST_RETIRED.ANY",
        "ref-cycles" => "CPU_CLK_UNHALTED.REF_TSC CPU_CLK_UNHALTED.REF",
        "bus-cycles" => {
            "CPU_CLK_UNHALTED.REF_XCLK CPU_CLK_UNHALTED.REF_TSC_P CPU_CLK_UNHALTED.REF_P \
             CPU_CLK_UNHALTED.BUS CPU_CLK_UNHALTED.REF"
        }
        "cache-references" => {
            "LONGEST_LAT_CACHE.REFERENCE L2_REQUESTS.REFERENCE L2_RQSTS.SELF.DEMAND.MESI"
        }
        "cache-misses" => "LONGEST_LAT_CACHE.MISS L2_REQUESTS.MISS L2_RQSTS.SELF.DEMAND.I_STATE",
        "branches" | "branch-loads" => BRANCHES,
        "branch-misses" | "branch-load-misses" => BRANCH_MISSES,
        "slots" => "TOPDOWN.SLOTS",
        "topdown-retiring" => "TOPDOWN_RETIRING.ALL_P TOPDOWN_RETIRING.ALL",
        "topdown-bad-spec" => "TOPDOWN_BAD_SPECULATION.ALL_P TOPDOWN_BAD_SPECULATION.ALL",
        "topdown-fe-bound" => "TOPDOWN_FE_BOUND.ALL_P TOPDOWN_FE_BOUND.ALL",
        "topdown-be-bound" => "TOPDOWN_BE_BOUND.ALL_P TOPDOWN_BE_BOUND.ALL",
        "lbr-inserts" => "MISC_RETIRED.LBR_INSERTS LBR_INSERTS.ANY",
        "stalled-cycles-frontend" => "UOPS_ISSUED.STALL_CYCLES",
        "stalled-cycles-backend" => {
            "UOPS_EXECUTED.CORE_STALL_CYCLES/any=0/ UOPS_DISPATCHED.THREAD:c1:i1"
        }
        // perf asks for a latency of 3, and Intel's names start at 4.
        "mem-loads" => {
            "MEM_TRANS_RETIRED.LOAD_LATENCY_GT_4/ldlat=3/ \
             MEM_UOPS_RETIRED.LOAD_LATENCY_GT_4/ldlat=3/ \
             MEM_INST_RETIRED.LATENCY_ABOVE_THRESHOLD_4/ldlat=3/"
        }
        "mem-stores" => {
            "MEM_TRANS_RETIRED.PRECISE_STORE MEM_TRANS_RETIRED.STORE_SAMPLE \
             MEM_UOPS_RETIRED.STORE_LATENCY MEM_INST_RETIRED.ALL_STORES MEM_UOPS_RETIRED.ALL_STORES"
        }
        "L1-dcache-loads" | "dTLB-loads" => LOADS,
        "L1-dcache-stores" | "dTLB-stores" => STORES,
        // From Golden Cove on, perf counts the demand reads that reach the level-2 cache.
        "L1-dcache-load-misses" => {
            "COVE:L2_RQSTS.ALL_DEMAND_DATA_RD L1D.REPL L1D.REPLACEMENT L1D_CACHE.REPL \
             MEM_UOPS_RETIRED.L1_MISS_LOADS MEM_LOAD_UOPS_RETIRED.L1_MISS"
        }
        "L1-dcache-store-misses" => "L1D.M_REPL L1D.ALLOCATED_IN_M L1D_CACHE.REPLM",
        "L1-dcache-prefetches" => "L1D_PREFETCH.REQUESTS",
        "L1-dcache-prefetch-misses" => "L1D_PREFETCH.MISS HW_PRE_REQ.DL1_MISS",
        "L1-icache-loads" => "L1I.READS ICACHE.ACCESSES",
        "L1-icache-load-misses" => {
            "L1I.MISSES ICACHE.MISSES ICACHE_64B.IFTAG_MISS L2_RQSTS.ALL_CODE_RD"
        }
        "dTLB-load-misses" => {
            "DTLB_LOAD_MISSES.ANY OLD:DTLB_LOAD_MISSES.MISS_CAUSES_A_WALK \
             DTLB_LOAD_MISSES.WALK_COMPLETED DATA_TLB_MISSES.DTLB_MISS_LD \
             MEM_UOPS_RETIRED.DTLB_MISS_LOADS"
        }
        "dTLB-store-misses" => {
            "MEM_STORE_RETIRED.DTLB_MISS OLD:DTLB_STORE_MISSES.MISS_CAUSES_A_WALK \
             DTLB_STORE_MISSES.WALK_COMPLETED DATA_TLB_MISSES.DTLB_MISS_ST \
             MEM_UOPS_RETIRED.DTLB_MISS_STORES"
        }
        "iTLB-loads" => "ITLB_MISSES.STLB_HIT INST_RETIRED.ANY_P",
        "iTLB-load-misses" => {
            "NEHALEM:ITLB_MISS_RETIRED ITLB_MISSES.ANY OLD:ITLB_MISSES.MISS_CAUSES_A_WALK \
             ITLB_MISSES.WALK_COMPLETED ITLB.MISSES ITLB.MISS PAGE_WALKS.I_SIDE_WALKS"
        }
        "LLC-loads" => return off_core("DATA_RD", ANY_RESPONSE, "L2_LD.SELF.DEMAND.MESI"),
        "LLC-load-misses" => return off_core("DATA_RD", MISS, "L2_LD.SELF.DEMAND.I_STATE"),
        "LLC-stores" => return off_core("RFO", ANY_RESPONSE, "L2_ST.SELF.MESI"),
        "LLC-store-misses" => return off_core("RFO", MISS, "L2_ST.SELF.I_STATE"),
        "node-loads" => return off_core("DATA_RD", LOCAL, ""),
        "node-load-misses" => return off_core("DATA_RD", REMOTE, ""),
        "node-stores" => return off_core("RFO", LOCAL, ""),
        "node-store-misses" => return off_core("RFO", REMOTE, ""),
        _ => panic!("what does {name} stand for?"),
    };
    names.split(' ').map(String::from).collect()
}

/// The encoding of the event that one of perf's names stands for, if the subject's file has one.
fn meant(subject: &Subject, name: &str) -> Option<(u64, u64)> {
    use pmu_core::Microarch::*;
    let design = subject.on.microarch;
    meanings(name).iter().find_map(|text| {
        let text = match text.split_once(':') {
            Some(("NEHALEM", text)) => (design == Nehalem).then_some(text)?,
            Some(("OLD", text)) => (design != Skylake).then_some(text)?,
            Some(("COVE", text)) => subject.record("UOPS_RETIRED.HEAVY").map(|_| text)?,
            _ => text,
        };
        let lookup = |name: &str| subject.record(name).and(subject.catalogue.find(name));
        let encoding = syntax::parse_one(text, &lookup).ok()?.event.encoding(&subject.on).unwrap();
        Some((encoding.config, encoding.config1))
    })
}

/// Where a file has no event for one of perf's names, the file of a like part that judges it.
const STAND_INS: &[(&str, &str)] = &[
    ("ivytown", "Jaketown"),
    ("haswell", "broadwell"),
    ("haswellx", "broadwell"),
    ("broadwellx", "broadwell"),
    ("broadwellde", "broadwellx"),
    ("broadwellde", "broadwell"),
    ("skylakex", "cascadelakex"),
    ("icelake", "icelakex"),
    ("rocketlake", "icelakex"),
    ("tigerlake", "icelake"),
    ("tigerlake", "icelakex"),
    ("novalake_coyotecove", "pantherlake_cougarcove"),
    ("goldmont", "goldmontplus"),
    ("arrowlake_crestmont", "meteorlake_crestmont"),
    ("arrowlake_skymont", "lunarlake_skymont"),
];

#[test]
#[ignore = "needs Intel's files and the CPUID dumps in ../shared"]
fn perfs_names_are_the_events_that_they_stand_for() {
    let (mut complaints, mut direct, mut indirect) = (BTreeSet::new(), 0, 0);
    for subject in SUBJECTS.iter() {
        for builtin in builtin::all().filter(|builtin| builtin.kind != Kind::Intel) {
            let (name, file) = (builtin.event.name(), subject.file.as_str());
            let Some(stated) = builtin.event.encoding(&subject.on) else { continue };
            // The fractions of PERF_METRICS are no events of Intel's.
            if stated.config & 0x80FF == 0x8000 {
                continue;
            }
            let ours = Event::named(builtin.event).encoding(&subject.on);
            let ours = ours.map(|ours| (ours.config, ours.config1));
            let own = meant(subject, name);
            *if own.is_some() { &mut direct } else { &mut indirect } += 1;
            let theirs = own.or_else(|| from_a_like_part(file, name));
            if !ours.is_ok_and(|ours| Some(ours) == theirs) {
                complaints.insert(format!("{file} {name}: {ours:x?}, not {theirs:x?}"));
            }
        }
    }
    assert_none(complaints);
    println!("perf's names: {direct} judged by the model's file, {indirect} by a like part's");
}

fn from_a_like_part(file: &str, name: &str) -> Option<(u64, u64)> {
    let likes = STAND_INS.iter().filter(|(own, _)| *own == file).map(|(_, like)| *like);
    let mut subjects = [file]
        .into_iter()
        .chain(likes)
        .map(|file| SUBJECTS.iter().find(|subject| subject.file == file).unwrap());
    subjects.find_map(|subject| {
        // Bit 0 of an off-core register asks for demand reads, and bit 1 for those for ownership.
        let other_request = match name {
            _ if !name.starts_with("LLC") => None,
            _ if name.contains("load") => Some(name.replace("load", "store")),
            _ => Some(name.replace("store", "load")),
        };
        let swapped =
            || meant(subject, &other_request?).map(|(config, bits)| (config, bits ^ 0b11));
        meant(subject, name).or_else(swapped)
    })
}
