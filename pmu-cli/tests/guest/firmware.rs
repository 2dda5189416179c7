//! Programs that the firmware itself starts: a boot sector under SeaBIOS, and an EFI program under OVMF.

use super::{DEBUG_EXIT, PASSED};
use crate::fixture::Fixture;

/// Assembles one of the programs, and links it with these `flags` into the file `program`.
fn build(source: &str, flags: &str) -> Fixture {
    let fixture = Fixture::with_shell();
    fixture.succeed(&format!("as -o object \"$TESTS/guest/programs/{source}\""));
    fixture.succeed(&format!("ld {flags} -o program object"));
    fixture
}

#[test]
#[ignore = "needs qemu-system-x86 and binutils"]
fn a_boot_sector_counts_in_real_mode() {
    let fixture = build("sector.s", "--oformat binary -Ttext 0x7C00");
    let exit = DEBUG_EXIT.join(" ");
    let ran = fixture.run(&format!("timeout 300 pmu qemu --cpu skylake --disk program {exit}"));
    assert_eq!((ran.status, &*ran.err), (PASSED, ""), "{ran:?}");
    // A loop of 1,000 turns has two instructions, and three more are around it.
    assert!(ran.out.ends_with(&format!("{:04x}\n{:04x}\n", 2003, 1000)), "{ran:?}");
}

#[test]
#[ignore = "needs qemu-system-x86, ovmf and binutils"]
fn an_efi_program_counts_and_takes_a_precise_sample() {
    let fixture = build("efi.s", "-m i386pep --subsystem 10 --entry _start --strip-all");
    let ran = fixture.succeed("timeout 300 pmu qemu --cpu skylake --smp 2 --uefi program");
    assert_eq!(ran.err, "");
    // The 1,001st instruction is the first of the loop's two, in the 500th of its 800 turns.
    let expected = [("instructions", 1603), ("records", 1), ("offset", 0), ("rbx", 300)];
    for (name, value) in expected {
        assert!(ran.out.contains(&format!("{name} {value:08x}\r\n")), "{name}: {ran:?}");
    }
}
