//! Files with Intel's oddities, files as people save them, and wrong ones.

use crate::{cpuid, fixtures};
use pmu_core::{Capabilities, CounterSet, Encoding};
use pmu_events::{Catalogue, Error};
use std::fs;
use std::path::Path;
use tempfile::TempDir;

const HEADER: &str = "Family-model,Version,Filename,EventType,Core Type,Native Model ID\n";
const ROW: &str = "GenuineIntel-6-55,V1,/e.json,core,,\n";
const EVENTS: &str = r#"[{"EventName": "E", "EventCode": "0x11", "UMask": "0x22"}]"#;

fn directory(mapfile: impl AsRef<[u8]>, events: impl AsRef<[u8]>) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("mapfile.csv"), mapfile).unwrap();
    fs::write(directory.path().join("e.json"), events).unwrap();
    directory
}

/// The encoding as the files state it, or the error with the directory left out.
fn stated(directory: &Path, name: &str) -> Result<Encoding, String> {
    let shown = |error: Error| error.to_string().replace(directory.to_str().unwrap(), "");
    let catalogue = Catalogue::new(&cpuid("55-4"), Some(directory)).map_err(shown)?;
    let on = Capabilities::expected(cpuid("55-4")).unwrap();
    Ok(catalogue.find(name).unwrap().encoding(&on).unwrap())
}

fn with_events(events: &str) -> Result<Encoding, String> {
    stated(directory([HEADER, ROW].concat(), events).path(), "E")
}

/// An event whose fields are given as `key=text key=text`, with `_` for a space.
fn with_fields(fields: &str) -> Result<Encoding, String> {
    let members = fields.split(' ').map(|field| {
        let (key, text) = field.split_once('=').unwrap();
        format!(r#", "{key}": "{}""#, text.replace('_', " "))
    });
    with_events(&format!(r#"[{{"EventName": "E"{}}}]"#, members.collect::<String>()))
}

#[test]
fn fields_go_to_their_bits() {
    let read = |name| stated(&fixtures().join("events"), name).unwrap();
    assert_eq!(read("WIDGETS.MADE"), Encoding::new(0xA84_1A5E).counters(CounterSet::new(7, 0)));
    let far = Encoding::new(0x1B7).config1(0x10001).counters(CounterSet::new(0xF, 0));
    assert_eq!(read("far:request=read:response=any"), far.only_msr(0x1A7));
    for (fields, expected) in [
        ("EventCode=0xc4 UMask=0x11 UMaskExt=0X80 Equal=1 AnyThread=1", 0x8010_0020_11C4),
        ("EventCode=0xB7 UMask=0x01,0x02 MSRIndex=0x1a6,_0x1a7", 0x1B7),
        ("EventCode=0xCD UMask=1 MSRIndex=0x3F6", 0x1CD),
    ] {
        assert_eq!(with_fields(fields), Ok(Encoding::new(expected)), "{fields}");
    }
    let retyped = r#"{"events": [{"event_name": "E", "eventcode": 17, "UMask": 34, "Invert": true,
        "CounterMask": null, "MSRValue": ""}]}"#;
    assert_eq!(with_events(retyped), Ok(Encoding::new(0x80_2211)));
}

#[test]
fn fixed_counters_are_found_however_the_file_numbers_them() {
    for (fields, config, counter) in [
        ("EventCode=0x00 UMask=0x01 Counter=Fixed_counter_0", 0xC0, 0),
        ("EventCode=0x00 UMask=0x01 Counter=Fixed_counter_1", 0xC0, 0),
        ("EventCode=0x0 UMask=0x0 Counter=Fixed_counter_2", 0x3C, 1),
        ("EventCode=0xA UMask=0x0 Counter=Fixed_counter_3", 0x300, 2),
        ("EventCode=0x00 UMask=0x02 AnyThread=1 Counter=Fixed_counter_2", 0x20_003C, 1),
        ("EventCode=0x00 UMask=0x04 Counter=35", 0x400, 3),
        ("EventCode=0x00 UMask=0x05 Counter=Fixed_counter_4", 0x500, 4),
    ] {
        let expected = Encoding::new(config).counters(CounterSet::new(0, 1 << counter));
        assert_eq!(with_fields(fields), Ok(expected), "{fields}");
    }
}

#[test]
fn text_is_read_in_any_unicode_form() {
    let forms: [fn(&str) -> Vec<u8>; 4] = [
        |text| format!("\u{FEFF}{text}").into(),
        |text| text.replace('\n', "\r\n").into(),
        |text| format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for form in forms {
        let saved = directory(form(&[HEADER, ROW].concat()), form(EVENTS));
        assert_eq!(stated(saved.path(), "E"), Ok(Encoding::new(0x2211)));
    }
}

#[test]
fn a_mapfile_is_read_as_spreadsheets_and_old_releases_have_it() {
    for mapfile in [
        "Family-model,Version,Filename,EventType\nGenuineIntel-6-55,V1,e.json,core",
        "Title\n\nEVENTTYPE;filename;Family Model\n;;\n\"core\"; \\e.json ;genuineintel-6-55-4\n",
        "Family-model\tFilename\tEventType\n#Old\tx\tcore\nGenuineIntel-6-55\t./e.json\tCore\n",
    ] {
        assert_eq!(stated(directory(mapfile, EVENTS).path(), "E"), Ok(Encoding::new(0x2211)));
    }
}

#[track_caller]
fn assert_fails(result: Result<Encoding, String>, expected: &str) {
    let message = result.unwrap_err();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn a_wrong_event_file_is_refused_with_the_place() {
    for (fields, expected) in [
        ("EventCode=0x100 UMask=0", r#"e.json: event E: EventCode is "0x100", and not a number"#),
        ("EventCode=24 UMask=0", r#"EventCode is "24", and not a number from 0x0 to 0xff"#),
        ("EventCode=0x24", "event E: UMask is missing"),
        ("EventCode=1 UMask=1 Invert=2", "event E: Invert is"),
        ("EventCode=1 UMask=1 MSRValue=0x1,0x2", "MSRValue has several values"),
        ("EventCode=1 UMask=1 Counter=0,16", "Counter names a counter past"),
        ("EventCode=0 UMask=0 Counter=Fixed_counter_0", "which fixed counter"),
    ] {
        assert_fails(with_fields(fields), expected);
    }
    let twice = EVENTS.replace(']', r#", {"EventName": "e", "EventCode": 1, "UMask": 1}]"#);
    for (events, expected) in [
        (&EVENTS[..20], "e.json: it is not valid JSON"),
        (r#"{"Metrics": []}"#, "e.json: it has no events"),
        ("[7]", "event 1 is not an object"),
        (r#"[{"EventName": "A\nB"}]"#, r#"event 1: EventName "A\nB" is not one word"#),
        (&twice, "event e: EventName comes twice"),
    ] {
        assert_fails(with_events(events), expected);
    }
}

#[test]
fn a_wrong_mapfile_is_refused_with_the_line() {
    for (row, expected) in [
        ("\r\nIntel-6-55,V1,/e.json,core", "mapfile.csv: line 3: Family-model"),
        ("GenuineIntel-6-55,V1,/e.js", "line 2: EventType is missing"),
        ("GenuineIntel-6-97,V1,/e.json,hybridcore,,0x1", "line 2: Core Type"),
        ("GenuineIntel-6-55,V1,\"e\n.json\",core", "line 2: Filename"),
        ("GenuineIntel-6-55,V1,/absent.json,core", "absent.json: "),
        ("GenuineIntel-6-55,V1,/.,core", "not a regular file"),
        ("GenuineIntel-6-55,V1,/e.json,ｃｏｒｅ", "line 2: EventType"),
        ("GenuineIntel-6-55,V1,/X/events/x_core.json,cor", "line 2: EventType"),
        ("", "no row has the EventType"),
    ] {
        assert_fails(stated(directory([HEADER, row].concat(), EVENTS).path(), "E"), expected);
    }
    assert_fails(stated(directory(ROW, EVENTS).path(), "E"), "no header");
    assert_fails(stated(&fixtures(), "E"), "not a directory with a mapfile.csv");
}

#[test]
fn no_path_leaves_the_directory() {
    let outer = directory("", EVENTS);
    let inner = outer.path().join("inner");
    fs::create_dir(&inner).unwrap();
    let with_path = |path: &str| {
        let row = format!("GenuineIntel-6-55,V1,{path},core");
        fs::write(inner.join("mapfile.csv"), [HEADER, &row].concat()).unwrap();
        stated(&inner, "E")
    };
    assert_fails(with_path("/../e.json"), "leads out of the directory");
    assert_fails(with_path("..\\e.json"), "leads out of the directory");
    assert!(with_path(outer.path().join("e.json").to_str().unwrap()).is_err());
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("../e.json", inner.join("link.json")).unwrap();
        assert_fails(with_path("/link.json"), "leads out of the directory");
    }
}

#[test]
fn a_file_over_the_limit_is_refused() {
    let saved = directory([HEADER, ROW].concat(), EVENTS);
    let file = fs::File::options().write(true).open(saved.path().join("e.json")).unwrap();
    file.set_len((16 << 20) + 1).unwrap();
    assert_fails(stated(saved.path(), "E"), "larger than the limit of 16 MiB");
}
