//! Further checks by the kernel whose every instruction is known: the files of `programs/scenes`.

use super::Tiny;
use super::tiny::{LAPS, PERIOD, USER_INSTRUCTIONS, boot_with};

fn scene(name: &str, flags: &[&str]) -> Tiny {
    Tiny::build(&[&[&*format!("-DSCENE=\"scenes/{name}.S\"")], flags].concat())
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn faults_and_interrupts_change_no_count_and_no_branch() {
    const DEPTH: u64 = 20_000;
    let (shown, ran) = boot_with(&scene("flow", &[]), "");
    for run in ["first", "second"] {
        let counted =
            ["instructions", "taken", "faults"].map(|name| shown[&format!("{run}-{name}")]);
        assert_eq!(counted, [5 * DEPTH + 2, 2 * DEPTH + 1, (4 * DEPTH).div_ceil(4096)], "{run}");
    }
    assert!(shown["ticks"] > 150 && ran.err.is_empty(), "{ran:?}");
    assert_eq!(shown["returns-into-handler"], 0);
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn a_pmi_skids_by_what_is_asked_for_and_does_not_pass_a_disabled_apic() {
    let tiny = scene("skid", &[]);
    for (arguments, skids) in [("", 1), ("--skid 3", 1 << 3), ("--skid 2-9", 0x3FC)] {
        let (shown, ran) = boot_with(&tiny, arguments);
        assert_eq!(
            [shown["skids"], shown["pmis"], shown["without-apic"]],
            [skids, USER_INSTRUCTIONS / PERIOD, 0]
        );
        assert!(ran.err.contains("a PMI was dropped, since the APIC is disabled"), "{ran:?}");
    }
    let trace = |seed: u32| {
        boot_with(&tiny, &format!("--skid 0-30 --seed {seed}"));
        std::fs::read(tiny.path("trace")).unwrap()
    };
    let first = trace(1);
    assert!(first == trace(1) && first != trace(2));
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn the_monitor_stays_hidden_and_an_event_that_is_not_modelled_is_named_once() {
    const OSXSAVE: u64 = 1 << 27;
    const VMX_AND_HYPERVISOR: u64 = 1 << 5 | 1 << 31;
    let (shown, ran) = boot_with(&scene("monitor", &[]), "");
    assert_eq!(
        ["vmxe-faults", "efer", "steps", "double-faults"].map(|name| shown[name]),
        [1, 0, 5, 1]
    );
    assert_eq!(shown["features"] & (OSXSAVE | VMX_AND_HYPERVISOR), OSXSAVE);
    assert_eq!(
        (shown["crystal"], &shown["signature"].to_le_bytes()[..4]),
        (1_000_000_000, &b"PMUS"[..])
    );
    assert_eq!((shown["instructions"], shown["bus-cycles"]), (5, 5));
    let [warning] = Vec::from_iter(ran.err.lines())[..] else { panic!("{ran:?}") };
    assert!(
        warning.contains("(r04a3) is not modelled") || warning.contains(" r04a3 is not"),
        "{warning}"
    );
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn pebs_goes_through_the_page_tables_in_each_format_and_an_unmapped_debug_store_is_reported() {
    // The size of a record, the place of RCX in it, and whether the event after the overflow makes it.
    for (cpu, size, rcx, lag) in [
        ("nehalem", 176, 0x20, 1),
        ("haswell", 192, 0x20, 1),
        ("skylake", 200, 0x20, 1),
        ("icelake", 176, 0x38, 1),
        ("alderlake-e", 176, 0x38, 0),
    ] {
        let selector =
            if cpu.ends_with("lake-e") || cpu == "icelake" { "0x4100C4" } else { "0x4104C4" };
        let flags = [
            format!("-DSELECTOR={selector}"),
            format!("-DECX_OFFSET={rcx}"),
            format!("-DADAPTIVE={}", u8::from(rcx != 0x20)),
        ];
        let tiny = scene("debug_store", &flags.each_ref().map(String::as_str));
        let (shown, ran) = boot_with(&tiny, &format!("--cpu {cpu}"));
        assert_eq!(
            [shown["bytes"], shown["ecx"]],
            [LAPS / (PERIOD + lag) * size, LAPS - PERIOD - lag],
            "{cpu}"
        );
        assert!(ran.err.contains("warning: PEBS reached 0x80280020"), "{cpu}: {ran:?}");
    }
}
