use super::*;
use crate::event::{Encoding, Flags, Sampling, Variant};
use crate::{Capabilities, CounterSet, Cpuid, Enumeration, Refusal, builtin};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use std::prelude::rust_2024::*;
use std::{format, panic, vec};

const COLONS: &str = "OFFCORE_RESPONSE:request=DEMAND_RFO:response=NONE.ANY";

fn lookup(name: &str) -> Option<&'static NamedEvent> {
    const fn anywhere(encoding: Encoding) -> Variant {
        Variant::on(u32::MAX, encoding)
    }
    static TABLE: [NamedEvent; 3] = [
        NamedEvent::new(COLONS, &[anywhere(Encoding::new(0x1B7).config1(0x10002))]),
        NamedEvent::new("OFFCORE_RESPONSE", &[anywhere(Encoding::new(0x1B7))]),
        NamedEvent::new("STALLS", &[anywhere(Encoding::new(0x380_010E).counters(CounterSet(2)))]),
    ];
    TABLE.iter().find(|event| event.name().eq_ignore_ascii_case(name)).or(builtin::find(name))
}

fn processor(signature: u32) -> Capabilities {
    let word = |text: &[u8; 4]| u32::from_le_bytes(*text);
    let cpuid = Enumeration::read(&|leaf, _| match leaf {
        0 => Cpuid { eax: 0xA, ebx: word(b"Genu"), edx: word(b"ineI"), ecx: word(b"ntel") },
        1 => Cpuid { eax: signature, ..Cpuid::default() },
        0xA => Cpuid { eax: 0x0730_0404, edx: 0x603, ..Cpuid::default() },
        _ => Cpuid::default(),
    });
    Capabilities::expected(cpuid).unwrap()
}

const SKYLAKE: u32 = 0x506E3;
const GOLDMONT: u32 = 0x506C9;

fn event(text: &str) -> Event {
    parse_one(text, &lookup).unwrap_or_else(|error| panic!("{text}: {error}")).event
}

fn configs(event: Event) -> Option<(u64, u64)> {
    event.stated_encoding(&processor(SKYLAKE)).map(|encoding| (encoding.config, encoding.config1))
}

#[test]
fn each_form_gives_its_encoding() {
    for (text, config, config1) in [
        ("cycles", 0x3C, 0),
        ("\t CPU-Cycles \r\n", 0x3C, 0),
        ("r01c2", 0x1C2, 0),
        ("R0X01C2:U", 0x1C2, 0),
        ("cpu/event=0xc2,umask=1,cmask=2,inv,edge/", 0x284_01C2, 0),
        ("CPU/ Event = 0XC2 , UMASK=010 /", 0xAC2, 0),
        ("cpu/event=1,any,in_tx,in_tx_cp,eq,umask2=0x80/", 0x8013_0020_0001, 0),
        ("cpu/event=0xc4,umask=0x111/", 0x100_0000_11C4, 0),
        ("cpu/config=0x1b7,config1=7/", 0x1B7, 7),
        ("cpu/event=0xb7,umask=1,offcore_rsp=0x3fbfc00001/", 0x1B7, 0x3F_BFC0_0001),
        ("cpu/event=0xcd,umask=1,ldlat=30/pp", 0x1CD, 30),
        ("cpu/event=0xc6,umask=1,frontend=0x11/", 0x1C6, 0x11),
        ("cpu/r1c2,cmask=1/", 0x100_01C2, 0),
        ("cpu/cmask=1,r20001c2/", 0x100_01C2, 0),
        ("cpu/stalls/", 0x380_010E, 0),
        ("cpu/stalls,cmask=4/", 0x480_010E, 0),
        ("cpu/inv=0,stalls/", 0x300_010E, 0),
        ("stalls/config=0xc0/", 0xC0, 0),
        ("stalls//", 0x380_010E, 0),
        ("stalls:c0:i0", 0x10E, 0),
        ("stalls:c12:E1:u0x20:eq1:SUP", 0x10_0C84_200E, 0),
        ("r400:perf_metrics", 0x400, 0),
        ("offcore_response:ocr_msr_val=0x10001", 0x1B7, 0x10001),
        (COLONS, 0x1B7, 0x10002),
        (&format!("{}:u", COLONS.to_lowercase()), 0x1B7, 0x10002),
        (&format!("cpu/{COLONS},cmask=1/k"), 0x100_01B7, 0x10002),
        (&format!("{COLONS}/offcore_rsp=0/"), 0x1B7, 0),
    ] {
        assert_eq!(configs(event(text)), Some((config, config1)), "{text}");
    }
}

#[test]
fn modifiers_set_rings_precision_and_pinning() {
    let both = Flags::USER | Flags::KERNEL;
    for (text, flags) in [
        ("cycles", both),
        ("cycles:u", Flags::USER),
        ("cycles:USER", Flags::USER),
        ("cycles:K", Flags::KERNEL),
        ("cycles:sup", Flags::KERNEL),
        ("cycles:u:k", both),
        ("cycles:upppD", Flags::USER | Flags::PINNED),
        ("cpu/cycles/k", Flags::KERNEL),
        ("cpu/cycles/:k", Flags::KERNEL),
        ("{cycles}:uD", Flags::USER | Flags::PINNED),
        ("{cycles:k}:u", both),
    ] {
        assert_eq!(event(text).flags, flags, "{text}");
    }
    for (text, precision) in [
        ("cycles:u", crate::Precision::None),
        ("cycles:P", crate::Precision::IfPossible),
        ("cycles:p", crate::Precision::Record),
        ("cycles:PP", crate::Precision::ExactIp),
        ("{cycles:p}:pp", crate::Precision::ExactIp),
        ("cycles:upppD", crate::Precision::LeastSkid),
    ] {
        assert_eq!(event(text).precision(), precision, "{text}");
    }
}

#[test]
fn terms_ask_for_samples() {
    assert_eq!(event("cycles/period=1000/").sampling(), Sampling::Period(1000));
    assert_eq!(event("cpu/event=0x3c,freq=99/u").sampling(), Sampling::Frequency(99));
}

#[test]
fn terms_ask_for_what_perfs_of_the_same_name_do() {
    let plain = event("r1");
    let parts = |it: Event| (it.flags, it.reload_mask(), it.trace_bytes(), it.is_into_trace());
    for (text, expected) in [
        ("r1/acr_mask=0x3/", plain.reloaded_by(3)),
        ("r1/aux-output/", plain.into_trace()),
        ("r1/aux-output=0,metrics_clear/", plain),
        ("r1/aux-sample-size=512/", plain.with_trace(512)),
        ("r1/branch_type=Counter/", plain.in_branch_counters()),
        ("r1:S", plain.with_group_counts()),
    ] {
        assert_eq!(parts(event(text)), parts(expected), "{text}");
    }
    assert_eq!(plain.with_trace(512).trace_bytes(), 512);
    for wrong in ["branch_type=any", "aux-output=2", "aux-sample-size=0", "ratio-to-prev=2"] {
        assert!(parse_one(&format!("r1/{wrong}/"), &lookup).is_err(), "{wrong}");
    }
    let ratios = parse_with_ratios("{r1,r2/ratio-to-prev=0.5/}", &lookup);
    assert!(ratios.map(|it| it.unwrap().ratio_to_prev).eq([None, Some("0.5")]));
}

#[test]
fn a_list_gives_texts_and_groups() {
    let text = " r1:k, { cpu/event=2,inv/ , r3/name='a,b/{c}'/ }:u ,{r4},r5/name=Five/";
    let found: Vec<_> = parse(text, &lookup)
        .map(|parsed| parsed.unwrap())
        .map(|parsed| (parsed.group, parsed.text, parsed.event.counts_kernel()))
        .collect();
    let expected = [
        (0, "r1:k", true),
        (1, "cpu/event=2,inv/", false),
        (1, "a,b/{c}", false),
        (2, "r4", true),
        (3, "Five", true),
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_hybrid_pmu_name_keeps_an_event_off_other_cores() {
    for (text, has, lacks) in
        [("cpu_core/cycles/", SKYLAKE, GOLDMONT), ("cpu_atom/event=0x3c/", GOLDMONT, SKYLAKE)]
    {
        assert_eq!(event(text).encoding(&processor(has)).unwrap().config, 0x3C);
        assert_eq!(event(text).encoding(&processor(lacks)), Err(Refusal::NotOnThisCore));
    }
}

#[test]
fn another_code_drops_the_counters_of_the_name() {
    let counters = |text| event(text).encoding(&processor(SKYLAKE)).unwrap().counters.general();
    assert_eq!((counters("stalls:c1"), counters("stalls/umask=2/")), (0b10, 0b1111));
}

#[test]
fn errors_give_the_cause_and_the_place() {
    let range = |least, most| Cause::OutOfRange { least, most };
    let wrong_colons = "OFFCORE_RESPONSE:request=X:response=Y";
    for (text, cause, part, offset) in [
        ("", Cause::NoEvent, "", 0),
        ("cycles,", Cause::NoEvent, "", 7),
        ("{}", Cause::NoEvent, "", 1),
        ("cpu/cmask=1/", Cause::NoEvent, "cpu/cmask=1/", 0),
        ("cycles, cycels:u", Cause::UnknownEvent, "cycels", 8),
        ("cycels/period=5/", Cause::UnknownEvent, "cycels", 0),
        ("cpu/cycels,inv/", Cause::UnknownEvent, "cycels", 4),
        ("r12345678901234567", Cause::UnknownEvent, "r12345678901234567", 0),
        (&format!("{wrong_colons}:u"), Cause::UnknownEvent, wrong_colons, 0),
        ("uncore_imc/event=4/", Cause::UnknownPmu, "uncore_imc", 0),
        ("uncore/cycles/", Cause::UnknownPmu, "uncore", 0),
        ("/event=4/", Cause::NoEvent, "", 0),
        ("cycles:s", Cause::UnknownModifier, "s", 7),
        ("cpu/event=1,umsk=2/", Cause::UnknownTerm, "umsk", 12),
        ("cpu/event=1,invert/", Cause::UnknownTerm, "invert", 12),
        ("cycles:x", Cause::UnknownModifier, "x", 7),
        ("cycles:", Cause::UnknownModifier, "", 7),
        ("cycles:pppp", Cause::UnknownModifier, "pppp", 7),
        ("{r1,r2}:h", Cause::UnknownModifier, "h", 8),
        ("cpu/cycles,branches/", Cause::MoreThanOne, "branches", 11),
        ("cpu/event=1,cmask/", Cause::NoValue, "cmask", 12),
        ("cpu/event=c2/", Cause::NotANumber, "c2", 10),
        ("cpu/config=18446744073709551616/", Cause::NotANumber, "18446744073709551616", 11),
        ("cpu/event=0x100/", range(0, 255), "0x100", 10),
        ("cycles:e2", range(0, 1), "2", 8),
        ("cycles/period=0/", range(1, u64::MAX), "0", 14),
        ("r1,cpu/event=1", Cause::Unclosed('/'), "cpu/event=1", 3),
        ("r1, {r2,r3", Cause::Unclosed('}'), "{r2,r3", 4),
        ("r1/name='a/", Cause::Unclosed('\''), "r1/name='a/", 0),
        ("{r1,{r2}}", Cause::Unexpected, "}", 8),
        ("r1}", Cause::Unexpected, "}", 2),
        ("{r1}u", Cause::Unexpected, "u", 4),
        ("{r1}:", Cause::Unexpected, ":", 4),
        ("cpu/event=1a/", Cause::NotANumber, "1a", 10),
    ] {
        let error = parse(text, &lookup).last().unwrap().unwrap_err();
        assert_eq!((error.cause, error.text, error.offset), (cause, part, offset), "{text}");
    }
    let error = parse_one("cycles, branches", &lookup).unwrap_err();
    assert_eq!(error.to_string(), "at byte 8: expected one event, but `branches` follows it");
}

#[test]
fn an_error_says_what_is_wrong_with_which_part() {
    for (text, start) in [
        ("", "an event is missing"),
        ("cpu/cmask=1/", "`cpu/cmask=1/` selects no event"),
        ("cycels", "unknown event `cycels`"),
        ("uncore/event=4/", "unknown PMU `uncore`"),
        ("cpu/event=1,umsk=2/", "at byte 12: unknown term `umsk`"),
        ("cycles:x", "at byte 7: unknown modifier `x`"),
        ("cpu/event=256/", "at byte 10: `256` is out of range; the field takes 0 to 255"),
        ("cpu/event=1", "`cpu/event=1` lacks its closing `/`"),
    ] {
        let said = parse_one(text, &lookup).unwrap_err().to_string();
        assert!(said.starts_with(start), "{text}: {said}");
    }
}

#[test]
fn an_event_shows_its_terms() {
    for (text, shown) in [
        ("CYCLES:k", "cycles:k"),
        ("cpu/event=0xc2,umask=1/u", "r1c2:u"),
        ("stalls:c16:i0:e1:u", "cpu/STALLS,cmask=0x10,edge,inv=0/u"),
        ("cpu_atom/r1b7,offcore_rsp=0x10001/", "cpu_atom/r1b7,config1=0x10001/"),
    ] {
        assert_eq!(event(text).to_string(), shown);
    }
}

/// Pieces of the syntax in any order, which get further into the parser than random text does.
fn jumble() -> impl Strategy<Value = String> {
    let pieces = "cpu/ cpu_atom/ / / , , { } : = ' \" \u{a0} é cycles stalls r1c2 event= umask= \
                  inv any name= period= config= 0x 1 ff u k p D c1 SUP request= privileged";
    let piece = proptest::sample::select(pieces.split(' ').collect::<Vec<_>>());
    proptest::collection::vec(piece, 0..10).prop_map(|pieces| pieces.concat())
}

fn well_formed() -> impl Strategy<Value = String> {
    let term = "(cmask|umask|umask2|ldlat)=(0x)?[0-9]{1,2}|(inv|edge|any|eq|in_tx)(=[01])?";
    let terms = proptest::collection::vec(term, 0..4)
        .prop_map(|terms| terms.iter().flat_map(|term| [",", term]).collect::<String>());
    ("cpu|cpu_core|cpu_atom", "cycles|stalls|r[0-9a-f]{1,12}|event=0xc2", terms, "u|k|uk|")
        .prop_map(|(pmu, event, terms, rings)| format!("{pmu}/{event}{terms}/{rings}"))
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_text_gives_unprivileged_events_or_a_place(text in prop_oneof![jumble(), ".{0,20}"]) {
        let results: Vec<_> = parse(&text, &lookup).collect();
        prop_assert!(results.split_last().unwrap().1.iter().all(Result::is_ok));
        for result in results {
            match result {
                Ok(parsed) => prop_assert!(!parsed.event.has(Flags::PRIVILEGED)),
                Err(error) => prop_assert!(text[error.offset..].starts_with(error.text)),
            }
        }
    }

    #[test]
    fn an_event_survives_being_shown_and_a_change_of_case(text in well_formed()) {
        let first = event(&text);
        for again in [first.to_string(), text.to_uppercase()] {
            let again = event(&again);
            prop_assert_eq!((configs(again), again.flags), (configs(first), first.flags));
        }
    }

    #[test]
    fn a_list_splits_into_the_events_that_were_joined(
        groups in proptest::collection::vec(proptest::collection::vec(well_formed(), 1..3), 1..3)
    ) {
        let (mut items, mut expected) = (vec![], vec![]);
        for (number, group) in groups.iter().enumerate() {
            expected.extend(group.iter().map(|text| (number, text.as_str())));
            items.push(match &group[..] {
                [only] => only.clone(),
                _ => format!("{{{}}}", group.join(" ,")),
            });
        }
        let text = items.join(", ");
        let found = parse(&text, &lookup).map(|parsed| parsed.map(|p| (p.group, p.text)));
        prop_assert_eq!(found.collect::<Result<Vec<_>, _>>(), Ok(expected));
    }
}
