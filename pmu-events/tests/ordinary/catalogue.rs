//! Finding, listing and suggesting names.

use crate::{config, cpuid, fixtures};
use pmu_core::Event;
use pmu_events::Catalogue;

fn with_files(processor: &str) -> Catalogue {
    Catalogue::new(&cpuid(processor), Some(&fixtures().join("events"))).unwrap()
}

fn find(catalogue: &Catalogue, name: &str) -> Event {
    Event::named(catalogue.find(name).unwrap())
}

#[test]
fn the_stepping_chooses_the_file() {
    for (processor, expected) in [("55-4", 0xA84_1A5E), ("55-5", 0x15F), ("55-11", 0x15F)] {
        assert_eq!(config(find(&with_files(processor), "widgets.made"), processor), Some(expected));
    }
}

#[test]
fn an_event_of_a_hybrid_has_the_encodings_of_both_cores() {
    let catalogue = with_files("alderlake-e");
    assert!(catalogue.file().unwrap().ends_with("small.json"));
    let both = |name| ["alderlake-p", "alderlake-e"].map(|on| config(find(&catalogue, name), on));
    assert_eq!(both("WIDGETS.MADE"), [Some(0x1A5), Some(0x463)]);
    assert_eq!(both("MEM_LOAD_RETIRED.L3_MISS"), [Some(0x20D1), None]);
    assert!(catalogue.list("MEM_LOAD_RETIRED").is_empty());
}

#[test]
fn a_file_holds_over_the_built_in_table() {
    let name = "MEM_LOAD_RETIRED.L3_MISS";
    assert_eq!(config(find(&with_files("55-4"), name), "55-4"), Some(0x77D1));
    assert_eq!(config(find(&with_files("55-7"), name), "55-7"), Some(0x20D1));
    assert_eq!(with_files("55-4").list(name)[0].description, "A built-in name with another code");
}

#[test]
fn an_event_is_leaked_once() {
    let catalogue = with_files("55-4");
    let [first, second] = ["Widgets.Made", "WIDGETS.MADE"].map(|n| catalogue.find(n).unwrap());
    assert!(std::ptr::eq(first, second));
    assert_eq!(first.name(), "WIDGETS.MADE");
}

#[test]
fn a_processor_with_no_row_has_the_built_in_events() {
    let catalogue = with_files("haswell");
    assert_eq!(catalogue.file(), None);
    assert_eq!(config(find(&catalogue, "LLC-loads"), "haswell"), Some(0x1B7));
    // perf's names are known everywhere, and Intel's only where they mean something.
    assert_eq!(config(find(&catalogue, "slots"), "haswell"), None);
    assert_eq!(catalogue.find("TOPDOWN.SLOTS"), None);
}

#[test]
fn a_hidden_pmu_lists_the_events_of_its_model() {
    assert_eq!(with_files("no-pmu").list("widgets").len(), 1);
    assert_eq!(with_files("no-pmu").list("cpu-cycles").len(), 1);
    assert_eq!(with_files("qemu-tcg").list(""), []);
}

#[test]
fn a_list_is_filtered_by_substring_or_glob() {
    let catalogue = with_files("55-4");
    let names = |pattern| Vec::from_iter(catalogue.list(pattern).iter().map(|entry| entry.name));
    assert_eq!(names("gets.m"), ["WIDGETS.MADE"]);
    assert_eq!(names("mem_load*l?_hit").len(), 3);
    assert_eq!(names("load*l?_hit"), [""; 0]);
    assert_eq!(names("branch-instr"), ["branches"]);
    assert_eq!(names("")[0], "cycles");
    assert_eq!(catalogue.list("widgets")[0].description, "Widgets made, in any way");
    assert!(catalogue.list("far:")[0].deprecated);
}

#[test]
fn a_wrong_name_draws_near_ones() {
    assert_eq!(
        with_files("55-4").unknown("widgest_made").to_string(),
        "unknown event `widgest_made`; did you mean WIDGETS.MADE?"
    );
    let haswell = Catalogue::new(&cpuid("haswell"), None).unwrap();
    assert_eq!(haswell.suggest("MEM_LOAD_RETIRED.L3_MISS")[0], "MEM_LOAD_UOPS_RETIRED.L3_MISS");
    assert_eq!(haswell.suggest("zebra"), [""; 0]);
    assert!(haswell.unknown("zebra").to_string().contains("PMU_EVENTS"));
}
