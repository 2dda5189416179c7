//! Generated tables. `fixtures/generated.rs` is compiled into this test, and must be current.

use crate::{config, cpuid, encode, fixtures};
use pmu_core::{Event, Signature, syntax};
use pmu_events::{Error, Processor, Tables};

mod generated {
    #![allow(unreachable_pub)]
    include!("fixtures/generated.rs");
}

const AWKWARD: &str = "9\"]);*/}\\`";

fn with_files() -> Tables {
    Tables::new().directory(fixtures().join("events"))
}

#[test]
fn the_compiled_fixture_is_what_is_generated() {
    let source = with_files()
        .processors(["GenuineIntel-6-55", "Goldmont"])
        .processor(Processor::of(&cpuid("alderlake-p")).unwrap())
        .events(["widgets.made", "WIDGETS.MADE", "FAR:request=READ:response=ANY", AWKWARD])
        .events(["cpu-cycles", "topdown-bad-spec", "dTLB-load-misses"])
        .generate()
        .unwrap();
    assert!(source == include_str!("fixtures/generated.rs"), "it should now be:\n{source}");
}

#[test]
fn generated_constants_encode_on_the_chosen_processors_only() {
    let on = ["55-4", "55-7", "alderlake-p", "alderlake-e", "goldmont", "icelake"];
    let configs = |event| on.map(|on| config(event, on).unwrap_or(0));
    assert_eq!(configs(generated::WIDGETS_MADE), [0xA84_1A5E, 0x15F, 0x1A5, 0x463, 0, 0]);
    assert_eq!(configs(generated::DTLB_LOAD_MISSES), [0xE08, 0xE08, 0xE12, 0xE08, 0x11D0, 0]);
    assert_eq!(configs(generated::CPU_CYCLES), [0x3C; 6]);
    let far = encode(generated::FAR_REQUEST_READ_RESPONSE_ANY, "55-4").unwrap();
    assert_eq!((far.config, far.config1, far.only_msr), (0x1B7, 0x10001, 0x1A7));
    assert_eq!(encode(generated::WIDGETS_MADE, "55-7").unwrap().counters.general(), 0b1000);
}

#[test]
fn the_generated_lookup_serves_the_parser() {
    let parsed = syntax::parse_one("Widgets.Made:c2:u", &generated::find).unwrap();
    assert_eq!(config(parsed.event, "alderlake-e"), Some(0x200_0463));
    assert_eq!(
        generated::find(AWKWARD).map(|named| Event::named(named).name()),
        Some(Some(AWKWARD))
    );
    assert_eq!(generated::find("instructions"), None);
}

#[test]
fn each_architectural_name_has_the_constant_that_is_generated_for_it() {
    use pmu_core::builtin::{Kind, all};
    let declarations = include_str!("../../../pmu-core/src/event/architectural.rs");
    for name in all().filter(|builtin| builtin.kind == Kind::Architectural).map(|b| b.event.name())
    {
        let source = Tables::new().builtins_only().processors(["skl"]).events([name]).generate();
        let source = source.unwrap();
        let constant = source.split("= ::pmu_core::Event::").nth(1).unwrap().split(';').next();
        assert!(declarations.contains(&format!(" {} = {name:?}", constant.unwrap())), "{name}");
    }
}

#[test]
fn a_wrong_name_is_an_error_that_suggests_near_ones() {
    let message = |tables: Tables| tables.generate().unwrap_err().to_string();
    assert_eq!(
        message(with_files().processors(["skx"]).events(["cycles", "WIDGET.MADE"])),
        "unknown event `WIDGET.MADE`; did you mean WIDGETS.MADE?"
    );
    assert_eq!(
        message(with_files().processors(["skx"]).events(["stalled-cycles-backend"])),
        "none of the chosen processors has `stalled-cycles-backend`"
    );
    assert!(message(with_files().processors(["saphire rapids"])).contains("mean sapphirerapids"));
    assert!(message(with_files().events(["cycles"])).contains("no processor is chosen"));
    assert!(matches!(Processor::of(&cpuid("qemu-tcg")), Err(Error::NotIntel { .. })));
}

#[test]
fn two_names_share_a_constant_only_if_they_are_one_event() {
    let directory = tempfile::tempdir().unwrap();
    let mapfile = "Family-model,Filename,EventType\nGenuineIntel-6-55,e.json,core";
    let events = [("A.B_C", 1), ("A_B.C", 1), ("A.B.C", 2)].map(|(name, code)| {
        format!(r#"{{"EventName": "{name}", "EventCode": {code}, "UMask": 0}}"#)
    });
    std::fs::write(directory.path().join("mapfile.csv"), mapfile).unwrap();
    std::fs::write(directory.path().join("e.json"), format!("[{}]", events.join(","))).unwrap();
    let tables = Tables::new().directory(directory.path()).processors(["skx"]);
    let tables = tables.events(["A.B_C", "A_B.C"]);
    assert_eq!(tables.generate().unwrap().matches("pub const A_B_C").count(), 1);
    assert!(matches!(tables.events(["A.B.C"]).generate(), Err(Error::SameConstant { .. })));
}

#[test]
fn processors_parse_from_keys_and_names() {
    let server = |steppings| Some(Signature::new(6, 0x55).steppings(steppings).into());
    for (text, expected) in [
        ("GenuineIntel-6-55-4", server(0x10)),
        (" genuineintel-6-55-[0-2b] ", server(0x807)),
        ("GenuineIntel-18-1", Some(Signature::new(18, 1).into())),
        ("Skylake SP", server(0x1F)),
        ("cascade_lake", server(0xFFE0)),
        ("GenuineIntel-6-55-[]", None),
        ("GenuineIntel-6-155", None),
        ("AuthenticAMD-25-1", None),
    ] {
        assert_eq!(text.parse::<Processor>().ok(), expected, "{text}");
    }
}
