//! The `Precise`, `PEBScounters`, `PDISTCounter` and `TakenAlone` columns, against what the driver
//! does on the simulator.

use crate::intel::{Record, SUBJECTS, Subject, assert_none};
use pmu_core::Microarch::*;
use pmu_core::{Event, Options, Pmi, Pmu, Precision};
use pmu_sim::Simulator;
use std::collections::BTreeSet;

type Driver = Pmu<Simulator, 16, 16>;

/// Calls `judge` for each event of each file, with a driver that has PEBS.
fn each_event(judge: impl Fn(&Subject, &Record, &Driver) -> Option<String>) {
    let (mut complaints, mut files) = (BTreeSet::new(), BTreeSet::new());
    for subject in SUBJECTS.iter() {
        let (cpu, pmu) =
            (Simulator::new(subject.machine.clone().with_microcode(u32::MAX)), Driver::new());
        pmu.init(cpu.clone(), Options::new().pmi(Pmi::Nmi).sibling_is_idle(true)).unwrap();
        if pmu.enable_pebs(cpu.pin(64 << 10)).is_ok() && files.insert(&subject.file) {
            for record in &subject.records {
                let complaint = judge(subject, record, &pmu);
                complaints.extend(complaint.map(|it| {
                    format!("{} {} r{:x}: {it}", subject.file, record.name, record.config)
                }));
            }
        }
    }
    assert_none(complaints);
    assert_eq!(files.len(), 47);
}

fn named(subject: &Subject, record: &Record) -> Event {
    Event::named(subject.catalogue.find(&record.name).unwrap()).period(1 << 20)
}

/// The counters on which the driver will put `event`, as bits of the global registers.
fn counters_of(event: Event, pmu: &Driver) -> u64 {
    let ids: Vec<_> = std::iter::from_fn(|| pmu.open(event).ok()).collect();
    let counters = ids.iter().filter_map(|id| pmu.counter(*id).unwrap());
    let bits = counters.map(|it| 1 << (it.number() + if it.is_fixed() { 32 } else { 0 })).sum();
    ids.into_iter().for_each(|id| _ = pmu.close(id).unwrap());
    bits
}

/// A fixed counter's events have lines of their own in the files.
fn of_its_kind(record: &Record, counters: u64) -> u64 {
    counters & if record.counters == 0 { !0 << 32 } else { u32::MAX.into() }
}

#[test]
#[ignore = "needs Intel's files and the CPUID dumps in ../shared"]
fn precise_events_open_and_only_on_their_pebs_counters() {
    each_event(|subject, record, pmu| {
        let found = of_its_kind(
            record,
            counters_of(named(subject, record).precise(Precision::Record), pmu),
        );
        match record.pebs_counters {
            _ if record.is_precise && found == 0 => Some("is refused".into()),
            Some(listed) if found & !listed != 0 => {
                Some(format!("is on {found:x}, not {listed:x}"))
            }
            _ => None,
        }
    });
}

#[test]
#[ignore = "needs Intel's files and the CPUID dumps in ../shared"]
fn an_event_that_is_not_precise_is_refused_where_it_would_make_no_record() {
    each_event(|subject, record, pmu| {
        let is_precise = subject
            .family()
            .flat_map(|it| &it.records)
            .any(|it| it.is_precise && it.config as u16 == record.config as u16);
        let takes_any = record.pebs_counters.is_some() || subject.on.microarch == Goldmont;
        let has_precise_form =
            matches!(record.config, 0x3C | 0xC0 | 0xC4 | 0xC5) || record.counters == 0;
        // These files leave out some unit masks of events that Linux takes whole.
        let is_in_linux = matches!(
            (subject.on.microarch, record.config as u8),
            (SandyBridge | IvyBridge, 0xD1 | 0xD3) | (Bonnell, 0xCB)
        );
        let is_open = || counters_of(named(subject, record).precise(Precision::Record), pmu) != 0;
        (!is_precise && !takes_any && !has_precise_form && !is_in_linux && is_open())
            .then(|| "is taken".into())
    });
}

#[test]
#[ignore = "needs Intel's files and the CPUID dumps in ../shared"]
fn the_least_skid_is_had_on_the_pdist_counters_of_precise_events() {
    each_event(|subject, record, pmu| {
        let listed = match (record.pdist_counters?, subject.on.microarch) {
            // The files list counter 0 for the off-core events, which are not precise.
            _ if !record.is_precise => 0,
            (0, _) if record.counters == 0 => 0,
            // Tremont's files number its fixed counter from 0.
            (listed, _) if record.counters == 0 => listed << (32 - listed.trailing_zeros().min(32)),
            // These cores' files have the column filled in for no general-purpose counter. Linux
            // has the counters.
            (0, Gracemont) => u64::from(record.counters) & 1,
            (0, Crestmont | Skymont) => u64::from(record.counters) & 3,
            (listed, _) => u64::from(record.counters) & listed,
        };
        let event = named(subject, record).precise(Precision::LeastSkid);
        let found = of_its_kind(record, counters_of(event, pmu));
        (found != listed).then(|| format!("is on {found:x}, not {listed:x}"))
    });
}

#[test]
#[ignore = "needs Intel's files and the CPUID dumps in ../shared"]
fn an_event_that_is_taken_alone_shares_neither_its_register_nor_the_counters_that_it_needs() {
    each_event(|subject, record, pmu| {
        if !record.is_taken_alone {
            return None;
        }
        let event = named(subject, record);
        // For most, the column only says that their extra register holds one value at a time.
        let is_rival =
            |other: &&Record| other.msrs == record.msrs && other.msr_value != record.msr_value;
        let rival = match record.msrs[..] {
            // Linux samples the small cores' store latency beside their load latency.
            [] if record.config == 0x06D0 => return None,
            [] => Event::BRANCHES,
            _ => named(subject, subject.records.iter().find(is_rival)?),
        };
        let id = pmu.open(event).unwrap();
        let beside = counters_of(rival, pmu);
        pmu.close(id).unwrap();
        (beside != 0).then(|| format!("runs beside {rival}"))
    });
}
