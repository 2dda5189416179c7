//! The input is a preset, and a list of events.

use crate::bytes::Bytes;
use pmu_core::{Event, builtin, syntax};
use pmu_tests::{Rig, WORKING_PRESETS};

pub(super) fn check(mut input: Bytes<'_>) {
    let (preset, text) = (input.choice(&WORKING_PRESETS), input.text());
    let list: Result<Vec<_>, _> = syntax::parse(&text, &builtin::find).collect();
    let is_one = list.as_ref().is_ok_and(|list| list.len() == 1);
    assert_eq!(syntax::parse_one(&text, &builtin::find).is_ok(), is_one);
    match list {
        Ok(list) => {
            assert!(list.is_sorted_by_key(|it| it.group) && list[0].group == 0);
            let rig = Rig::new(preset);
            list.iter().take(8).for_each(|parsed| check_event(parsed.event, &rig));
            rig.user(300);
            // A raw event may be one that this processor cannot sample.
            rig.cpu.take_warnings();
        }
        Err(error) => assert!(text[error.offset..].starts_with(error.text), "{error}"),
    }
}

/// It is shown as a text that gives it again, and the driver opens or refuses it with no fault.
fn check_event(event: Event, rig: &Rig) {
    let shown = event.to_string();
    let again = syntax::parse_one(&shown, &builtin::find).unwrap().event;
    let on = rig.pmu.capabilities().unwrap();
    let meaning = |it: Event| (it.encoding(on).ok(), it.counts_user(), it.counts_kernel());
    assert_eq!(meaning(again), meaning(event), "{shown}");
    _ = rig.pmu.open(event).map_err(|refusal| refusal.to_string());
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let lists = [
        "{cycles,instructions}:u,branches:kD",
        "r01c2:pp, r0x1cd",
        "cpu/event=0xc2,umask=0x101,cmask=2,inv,edge,any,eq/k",
        "cpu_core/config=0x1b7,offcore_rsp=0x10001,name='a,b'/,cpu_atom/cycles,freq=99/",
        "cpu/event=0xcd,umask=1,ldlat=30,period=100/P,cpu/config=0x1c6,frontend=17,config1=1/",
        "MEM_LOAD_RETIRED.L3_MISS:c1:i1:e1:eq1:u0x20:SUP:USER:ocr_msr_val=0x1",
        "{slots:perf_metrics,topdown-retiring},L1-dcache-load-misses,mem-loads",
        "OFFCORE_RESPONSE:request=DEMAND_RFO:response=ANY_RESPONSE",
    ];
    lists.into_iter().zip(0..).map(|(list, preset)| [&[preset], list.as_bytes()].concat()).collect()
}
