//! A kernel whose every instruction is known.

use super::{PASSED, Tiny, replay};
use crate::fixture::Ran;
use std::collections::HashMap;

/// As in `programs/tiny.S`.
pub(super) const LAPS: u64 = 200_000;
pub(super) const PERIOD: u64 = 10_007;
pub(super) const USER_INSTRUCTIONS: u64 = 5 * LAPS + 7;

fn boot(tiny: &Tiny) -> (HashMap<String, u64>, Ran) {
    boot_with(tiny, "")
}

/// Gives what the kernel has shown, by name.
pub(super) fn boot_with(tiny: &Tiny, arguments: &str) -> (HashMap<String, u64>, Ran) {
    let ran = Ran::of(&mut tiny.command_with(arguments));
    assert_eq!(ran.status, PASSED, "{ran:?}");
    let result = |line: &str| {
        let (name, number) = line.split_once(' ').expect(line);
        (name.into(), u64::from_str_radix(number, 16).expect(line))
    };
    (ran.out.lines().map(result).collect(), ran)
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn counts_are_exact_in_each_ring_among_interrupts_by_multiboot_and_by_pvh() {
    let machines =
        ["", "--vpmu emulated", "--vpmu pass-through", "--smp 8"].map(|it| (&[][..], it));
    for (flags, arguments) in machines.into_iter().chain([(&["-DPVH"][..], "")]) {
        let (shown, _) = boot_with(&Tiny::build(flags), arguments);
        assert_eq!(shown["leaf-a"] & 0xFF_FFFF, 0x30_04_04);
        assert_eq!(shown["user"], USER_INSTRUCTIONS);
        assert_eq!((shown["branches"], shown["stores"]), (LAPS + 1, LAPS + 1));
        // The timer's handler has three instructions, and the way to the user and back has 16.
        assert!(shown["ticks"] > 900, "{shown:?}");
        assert!(
            (16 + 3 * (shown["ticks"] - 2)..=16 + 3 * shown["ticks"]).contains(&shown["kernel"])
        );
        assert_eq!(shown["both"], shown["user"] + shown["kernel"]);
        assert_eq!(shown["wide"], 0x1234);
    }
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn pmis_come_through_the_lvt_entry_with_the_branches_before_them() {
    let tiny = Tiny::build(&[]);
    for arguments in ["", "--vpmu emulated", "--vpmu pass-through"] {
        let (shown, ran) = boot_with(&tiny, arguments);
        let due = USER_INSTRUCTIONS / PERIOD;
        assert_eq!([shown["nmis"], shown["vectors"], shown["masked"]], [due, due, 0]);
        assert_eq!((shown["unmasked"], shown["foreign"]), (0, 1));
        // After a tick, the newest branch is the return from it.
        assert!(shown["lbr-hits"] >= due - 5, "{shown:?}");
        assert!(ran.err.contains("a PMI was dropped, since the LVT entry is masked"), "{ran:?}");
    }
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn a_fault_is_explained_and_the_trace_replays_the_same_on_every_run() {
    let tiny = Tiny::build(&[]);
    let (shown, ran) = boot(&tiny);
    assert_eq!(shown["faults"], 1);
    assert!(ran.err.contains("#GP for `wrmsr 0x38f 0x100`: IA32_PERF_GLOBAL_CTRL: "), "{ran:?}");

    let replayed = replay("skylake", &tiny.path("trace"));
    let answer =
        |start: &str| &replayed.iter().find(|(line, _)| line.starts_with(start)).unwrap().1;
    assert!(answer("wrmsr 0x38f 0x100 ").starts_with("#GP"));
    assert!(answer("rdmsr 0xc1").starts_with(&format!("{USER_INSTRUCTIONS:#x} ")));
    assert!(answer("rdpmc").starts_with(&format!("{:#x} ", shown["both"])));

    assert_eq!(boot(&tiny).0, shown);
    assert_eq!(replay("skylake", &tiny.path("trace")), replayed);
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn sampling_resumes_after_the_plugin_has_left_the_guest_alone() {
    let ending = "mov $40000000, %ecx; 8: loop 8b; movl $0x400, lvt; call sample; show again, pmis";
    let (shown, _) = boot(&Tiny::build(&[&format!("-DENDING={ending}")]));
    assert_eq!(shown["again"], USER_INSTRUCTIONS / PERIOD);
}

/// A miss needs the addresses of accesses. When it is no longer counted, the plugin has QEMU translate the
/// loop again. A helper makes BOUND's accesses, and another ends the block.
#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn qemu_calls_no_freed_callback_after_the_plugin_has_stopped_following_accesses() {
    let ending = "put_msr 0x186, 0x4308D1; put_msr 0x38F, 1; call run_user; put_msr 0x38F, 0; \
        mov $8f, %ebx; mov $7f, %edx; mov $40000000, %ecx; xor %eax, %eax; \
        8: bound %eax, user_stack; dec %ecx; cmovz %edx, %ebx; jmp *%ebx; 7:";
    let tiny = Tiny::build(&[&format!("-DENDING={ending}")]);
    // With these, GLib and the C library overwrite what is freed.
    let overwriting = [("G_SLICE", "always-malloc"), ("MALLOC_PERTURB_", "165")];
    let ran = Ran::of(tiny.command().envs(overwriting));
    assert_eq!(ran.status, PASSED, "{ran:?}");
}

/// POPF ends a block. QEMU 7.2 by itself would take the operand of the ADD for the flags.
#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn cmpxchg8b_sets_only_status_flags_and_keeps_those_that_it_should() {
    let flags_after = |name: &str, before: &str| {
        format!(
            "mov $0x7654F000, %edi; mov $1, %eax; push $0x883; popf; {before}; cmpxchg8b user_stack; \
             pushf; pop %eax; show {name}; "
        )
    };
    let ending = flags_after("added", "add %edi, %eax") + &flags_after("kept", "nop");
    let (shown, _) = boot(&Tiny::build(&[&format!("-DENDING={ending}")]));
    assert_eq!((shown["added"], shown["kept"]), (2, 0x883));
}
