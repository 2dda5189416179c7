//! `pmu record` with PEBS, on programs whose loads are known.

use crate::fixture::Fixture;
use pmu_trace::Sample;
use std::collections::BTreeSet;

/// Each of the program's 4,000 loads that is sampled has its own instruction, address and level.
fn check_loads(engine: &str, cpu: &str) {
    let fixture = Fixture::new();
    let at = fixture.build("loads.s", &[]).labels("loads");
    let flags = "-d -W --data-page-size --code-page-size -c 131";
    let said =
        fixture.succeed(&format!("pmu record --engine {engine} --cpu {cpu} {flags} ./loads")).err;
    assert!(said.contains("modelled: data sources, latencies"), "{said}");
    let samples = fixture.samples();
    assert_eq!(samples.len(), 4000 / 131, "{cpu}");
    for (sample, load) in samples.iter().zip((130..).step_by(131)) {
        let (turn, place) = (load / 4, ["again", "misses", "returns", "leaves"][load as usize % 4]);
        assert_eq!((sample.ip, sample.is_exact), (Some(at[place]), true), "{cpu}: load {load}");
        assert_eq!([sample.data_page_size, sample.code_page_size], [4096; 2]);
        match place {
            "again" => assert_eq!((sample.address, sample.weight), (at["warm"], 5)),
            "misses" => assert!(sample.address == at["cold"] + 320 * turn && sample.weight >= 170),
            _ => assert!(sample.address > 1 << 32, "{sample:x?} is not on the stack"),
        }
    }
}

#[test]
fn stepped_loads_have_their_addresses_latencies_and_pages() {
    check_loads("step", "icelake");
}

#[test]
fn translated_loads_have_their_addresses_latencies_and_pages() {
    ["haswell", "skylake", "icelake", "alderlake-p", "sapphirerapids"]
        .into_iter()
        .for_each(|cpu| check_loads("translate", cpu));
}

#[test]
fn a_threshold_or_a_kind_of_access_picks_its_instruction() {
    let fixture = Fixture::new();
    let at = fixture.build("loads.s", &[]).labels("loads");
    for (event, places) in [
        ("cpu/event=0xcd,umask=1,ldlat=30/upp", &["misses"][..]),
        ("MEM_LOAD_RETIRED.L1_MISS:upp", &["misses"]),
        ("mem-stores:upp", &["stores", "calls", "outer"]),
    ] {
        fixture.succeed(&format!("pmu record -d -c 10 -e {event} ./loads"));
        let found: BTreeSet<_> =
            fixture.samples().iter().map(|sample| sample.ip.unwrap()).collect();
        assert_eq!(found, places.iter().map(|place| at[*place]).collect(), "{event}");
    }
    let said = fixture.succeed("pmu record -d -c 100 -e branches:u ./loads").err;
    assert!(said.contains("records no address for branches:u"), "{said}");
}

#[test]
#[ignore = "needs perf"]
fn perf_finds_the_load_that_misses_and_its_variable() {
    let fixture = Fixture::new();
    let at = fixture.build("loads.s", &[]).labels("loads");
    fixture.succeed("pmu record -d -W --data-page-size --code-page-size -c 7 ./loads");
    let script =
        fixture.succeed("perf script -i perf.data -F ip,addr,data_page_size,code_page_size").out;
    let third: Vec<_> = script.lines().nth(1).unwrap().split_whitespace().collect();
    let [address, ip] = [at["cold"] + 3 * 320, at["misses"]].map(|it| format!("{it:x}"));
    assert_eq!((script.lines().count(), third), (571, vec![&*address, &ip, "4K", "4K"]));

    let report = fixture
        .succeed("perf report -i perf.data --stdio --mem-mode --sort mem,sym,symbol_daddr")
        .out;
    let rows = || report.lines().filter(|row| !row.starts_with('#'));
    assert!(
        rows().any(|row| row.contains("L1 hit") && row.contains("again") && row.contains("warm")),
        "{report}"
    );
    assert_eq!(rows().filter(|row| row.contains("RAM hit")).count(), 143, "{report}");
    assert!(rows().all(|row| row.contains("RAM hit") == row.contains("misses")), "{report}");
}

#[test]
#[ignore = "needs a static C library"]
fn pages_that_are_gone_by_the_end_have_the_size_that_they_had() {
    let fixture = Fixture::new();
    fixture.build("remap.c", &["-O1", "-static"]);
    for engine in ["step", "translate"] {
        let ran = fixture
            .succeed(&format!("pmu record --engine {engine} --data-page-size -c 11 ./remap"));
        let sizes: BTreeSet<_> = (1..).zip(ran.out.lines().map(|it| it.parse().unwrap())).collect();
        let samples = fixture.samples();
        let ours = samples.iter().filter(|sample| sample.address >> 21 == 0x7000_0000 >> 21);
        let found: BTreeSet<_> = ours.map(|it| (it.address >> 16 & 3, it.data_page_size)).collect();
        assert_eq!(found, sizes, "{engine}");
        assert_eq!(found.len(), 3);
        assert!(samples.iter().all(|sample| sample.data_page_size != 0), "{ran:?}");
    }
}

#[test]
fn every_load_of_a_program_with_threads_has_an_address_and_pages() {
    let fixture = Fixture::new();
    fixture.build("written.c", &["-O1", "-pthread"]);
    let said = fixture.succeed("pmu record --data-page-size --code-page-size -c 3 ./written").err;
    let samples = fixture.samples();
    let is_whole =
        |it: &&Sample| it.address != 0 && it.data_page_size != 0 && it.code_page_size != 0;
    assert!(samples.len() > 5000, "{said}");
    assert_eq!(samples.iter().find(|sample| !is_whole(sample)), None);
}

#[test]
fn stepped_samples_have_the_registers_after_their_instruction() {
    const BX: usize = 1;
    let fixture = Fixture::new();
    fixture.build("loads.s", &[]).succeed("pmu record --engine step -I -d -c 7 ./loads");
    let (samples, misses) = (fixture.samples(), fixture.labels("loads")["misses"]);
    let through_bx: Vec<_> = samples.iter().filter(|sample| sample.ip == Some(misses)).collect();
    assert!(through_bx.len() == 143 && through_bx.iter().all(|it| it.registers[BX] == it.address));
}

#[test]
fn the_note_on_lost_samples_has_their_own_cause() {
    let fixture = Fixture::new();
    fixture.build_loop(1000).build("turns.s", &[]);
    for (flags, cause) in [
        ("-e mem-loads:upp -c 10 ./turns", "a thread that is switched out"),
        ("--cpu haswell -e branches:upp,branches:upp -c 50 ./loop", "make only one precise"),
    ] {
        let said = fixture.succeed(&format!("pmu record --engine step {flags}")).err;
        assert!(said.contains(cause) && !said.contains("raise -c"), "{said}");
    }
}
