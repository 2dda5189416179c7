//! `pmu report`.

use super::places::Places;
use super::{described, event, in_turn, sample, written};
use crate::fixture::Fixture;
use pmu_trace::{BranchEntry, BranchFilter, DataSource, Fields, What};

#[test]
fn functions_are_ranked_by_their_periods_for_each_event() {
    let places = Places::new("");
    let mut description =
        described([event("instructions:u", |_| {}), event("cycles:u", |it| it.is_modelled = true)]);
    description.processor = "simulated icelake".into();
    let samples = [("leaf", 0, 100), ("leaf", 0, 100), ("cxx", 0, 600), ("hidden", 1, 7)];
    let samples = samples.map(|(at, event, period)| {
        sample(places.at(at), |it| (it.event, it.period) = (event, period))
    });
    let fixture = places.record(&description, samples);
    let expected = "\
# Processor: simulated icelake
# Event: instructions:u; samples: 3; count: about 800

Overhead  Samples  File    Function
  75.00%        1  places  shape::area<int>
  25.00%        2  places  leaf

# Event: cycles:u (modelled); samples: 1; count: about 7

Overhead  Samples  File    Function
 100.00%        1  places  hidden
";
    assert_eq!(fixture.out("pmu report"), expected);
    assert_eq!(
        fixture.rows("pmu report -e cycles --sort comm,sym")[1..],
        ["100.00% 1 places hidden"]
    );
    for limit in ["--top 1", "--percent-limit 30"] {
        assert!(
            fixture.out(&format!("pmu report {limit}")).contains("<int>\n# 1 more, with 25.00%")
        );
    }
    fixture.refuses("pmu report -e branches", "no event branches; it has instructions:u, cycles:u");
    fixture
        .refuses("pmu report --sort colour", "there is no key \"colour\"; the keys are comm, pid");
    fixture.refuses("pmu report --sort symbol_to", "add -b");
    fixture.refuses("pmu report -b", "perf.data has no branch stacks; record with -b");
    fixture.refuses("pmu report --mem-mode", "perf.data has no memory accesses; record with -d");
}

#[test]
fn a_caller_counts_each_sample_once_however_often_it_recurs() {
    let places = Places::new("");
    let [main, outer] = ["in_main", "in_inlined"].map(|name| places.at(name));
    let samples = [
        sample(places.at("leaf"), |it| it.stack = vec![outer, outer, main]),
        sample(outer - 1, |it| (it.period, it.stack) = (200, vec![main])),
        sample(main, |_| {}),
    ];
    let fixture = places.record(&described([event("cycles", |it| it.has_stack = true)]), samples);
    let rows = [
        "100.00% 25.00% 1 places main",
        "75.00% 50.00% 1 places outer",
        "25.00% 25.00% 1 places leaf",
    ];
    assert_eq!(fixture.rows("pmu report --children")[1..], rows);
    assert_eq!(fixture.rows("pmu report --inline")[1], "50.00% 1 places inlined");
    assert_eq!(fixture.rows("pmu report --sort srcline")[1], "50.00% 1 places.c:12");
}

#[test]
fn branches_have_their_counts_mispredictions_and_cycles() {
    let places = Places::new("");
    let branch = |from, to, flags| BranchEntry::new(places.at(from) + 4, places.at(to), flags);
    let branches = vec![
        branch("leaf", "cxx", 1 | 10 << 4),
        branch("leaf", "cxx", 2 | 5 << 4),
        branch("leaf", "cxx", 2),
        branch("hidden", "stub", 0),
        BranchEntry::default(),
    ];
    let mut description =
        described([event("branches", |it| it.branches = Some(BranchFilter::ANY))]);
    description.processor = "simulated icelake".into();
    let fixture = places.record(&description, [sample(1, |it| it.branches = branches)]);
    let rows = [
        "Overhead Branches Mispredicted (modelled) Cycles (modelled) From file From To",
        "75.00% 3 33.33% 7.5 places leaf+0x4 shape::area<int>+0x0",
        "25.00% 1 - - places hidden+0x4 puts@plt+0x0",
    ];
    assert_eq!(fixture.rows("pmu report -b"), rows);
    assert!(fixture.out("pmu report --stats").contains("\nbranch entries: 5\n"));
}

#[test]
fn accesses_are_shown_by_level_page_size_and_variable() {
    let places = Places::new("");
    let access = |data, source, weight, page| {
        sample(places.at("leaf"), |it| {
            (it.address, it.data_source) = (places.at(data), DataSource(source));
            (it.weight, it.data_page_size) = (weight, page);
        })
    };
    let samples = [
        access("table", 0x142, 4, 4096),
        access("table", 0x142, 6, 0),
        access("zeros", 0x1042, 190, 2 << 20),
    ];
    let fields = Fields::ADDRESS | Fields::DATA_SOURCE | Fields::WEIGHT | Fields::DATA_PAGE_SIZE;
    let mut description = described([event("mem-loads", |it| it.fields = fields)]);
    let rows = [
        "Overhead Samples Latency Access Level",
        "95.00% 1 190.0 load RAM hit",
        "5.00% 2 5.0 load L1 hit",
        "Overhead Samples Latency Data page",
        "95.00% 1 190.0 2 MiB",
        "3.00% 1 6.0 [unknown]",
        "2.00% 1 4.0 4 KiB",
        "Overhead Samples Latency Data File Function",
        "95.00% 1 190.0 zeros places leaf",
        "5.00% 2 5.0 table places leaf",
    ];
    assert_eq!(places.record(&description, samples.clone()).rows("pmu report --mem-mode"), rows);
    description.processor = "simulated icelake".into();
    let modelled = places.record(&description, samples).rows("pmu report --mem-mode");
    assert_eq!(
        modelled[0],
        "Overhead (modelled) Samples Latency (modelled) Access Level (modelled)"
    );
}

#[test]
fn a_variable_is_named_though_only_its_files_code_was_recorded() {
    let mut places = Places::new("");
    places.start.retain(|what| !matches!(what, What::MapData(it) if it.path.ends_with("places")));
    let access = sample(places.at("leaf"), |it| it.address = places.at("zeros"));
    let fixture =
        places.record(&described([event("loads", |it| it.fields = Fields::ADDRESS)]), [access]);
    assert_eq!(fixture.rows("pmu report --mem-mode")[1], "100.00% 1 zeros places leaf");
}

#[test]
fn a_files_text_does_nothing_to_the_terminal() {
    let mut description = described([event("e\x1B[2J\n", |_| {})]);
    description.processor = "p\x1B[2J".into();
    let records = in_turn([What::Exec("c\x1B[2J\r".into()), sample(1, |_| {})]);
    let fixture = Fixture::with_shell();
    fixture.write("perf.data", written(&description, &records));
    let ran = fixture.run("pmu report --sort comm; pmu report --stats; pmu report -e other");
    let all = ran.out + &ran.err;
    assert!(all.matches(r"\u{1b}[2J").count() == 5 && !all.contains(['\x1B', '\r']), "{all}");
}
