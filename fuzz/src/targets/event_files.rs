//! The input is a preset, a mapfile, and after a byte of 1 the one event file that it can name.

use crate::bytes::Bytes;
use pmu_core::{Capabilities, Enumeration};
use pmu_events::Catalogue;
use std::fs;

pub(super) fn check(mut input: Bytes<'_>) {
    let machine = pmu_tests::machine(input.choice(&["icelake", "alderlake-e", "nehalem"]));
    let cpuid = Enumeration::read(&|leaf, subleaf| machine.cpuid(leaf, subleaf));
    let directory = tempfile::tempdir().unwrap();
    for (name, bytes) in ["mapfile.csv", "e.json"].iter().zip(input.0.splitn(2, |&it| it == 1)) {
        fs::write(directory.path().join(name), bytes).unwrap();
    }
    let catalogue = match Catalogue::new(&cpuid, Some(directory.path())) {
        Ok(catalogue) => catalogue,
        Err(error) => {
            let message = error.to_string();
            return assert!(message.starts_with(directory.path().to_str().unwrap()), "{message}");
        }
    };
    let on = Capabilities::expected(cpuid).unwrap();
    for entry in catalogue.file().map_or(Vec::new(), |_| catalogue.list("w")) {
        assert!(!entry.description.contains(char::is_control));
        let event = catalogue.find(&entry.name.to_ascii_lowercase());
        assert!(event.and_then(|it| it.encoding(&on)).is_some(), "{} is only listed", entry.name);
    }
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let mapfile = "Family-model,Version,Filename,EventType,Core Type,Native Model ID\n\
        GenuineIntel-6-6A-[0-9AB],V1,/e.json,core,,\n\
        GenuineIntel-6-7E,V1,/e.json,core,,\n\
        GenuineIntel-6-1A,V1,/e.json,core,,\n\
        GenuineIntel-6-97,V1,/e.json,hybridcore,0x20,0x000001\n";
    let files = [
        r#"{"Events":[{"EventName":"W.A","BriefDescription":"a\nb","EventCode":"0xB7, 0xBB",
        "UMask":"0x01","CounterMask":"10","Invert":true,"EdgeDetect":1,"AnyThread":"0","Equal":"1",
        "UMaskExt":"0x2","CounterHTOff":"0,1,32","MSRIndex":"0x1a7","MSRValue":"0x10001"}]}"#,
        r#"[{"event_name":"W.PREC_DIST","EventCode":"0x0","UMask":"0x1","Counter":"Fixed counter 1",
        "PublicDescription":null,"Deprecated":"1"},{"EventName":"W","EventCode":1,"UMask":0}]"#,
    ];
    let seeds =
        files.iter().flat_map(|it| ['\0', '\x01', '\x02'].map(|n| format!("{n}{mapfile}\x01{it}")));
    seeds.map(Vec::from).collect()
}
