//! What cannot work is refused, with the reason.

use crate::fixture::{Fixture, Ran};
use std::fs;

/// Runs `pmu qemu` beside a file `kernel`, which starts as one does, and a file `text`.
#[track_caller]
fn refuses(qemu: Option<&str>, line: &str, reason: &str) -> Ran {
    let fixture = Fixture::new();
    fixture.write("kernel", b"\x7FELF").write("text", "words\n".repeat(2000));
    let mut command = fixture.command(&format!("pmu qemu {line}"));
    let ran = Ran::of(command.envs(qemu.map(|qemu| ("PMU_QEMU_SYSTEM", qemu))));
    assert!(ran.status == 1 && ran.err.contains(reason), "{ran:?}");
    assert_eq!(fs::read(fixture.path("kernel")).unwrap(), b"\x7FELF");
    assert_eq!(fs::read_dir(fixture.path("")).unwrap().count(), 2);
    ran
}

#[test]
fn files_that_cannot_serve_are_refused() {
    refuses(None, "--kernel text --trace-msr trace", "\"text\" is no kernel");
    refuses(None, "--cpu skylake", "there is nothing to boot");
    refuses(None, "--disk text", "\"text\" does not boot as a disk");
    refuses(None, "--disk absent", "cannot read \"absent\"");
    refuses(None, "--uefi text --kernel kernel", "both name a program");
    refuses(None, "--kernel absent", "cannot read \"absent\": No such file");
    refuses(None, "--kernel .", "it is not a regular file");
    refuses(None, "--kernel kernel --initrd absent", "cannot read \"absent\"");
    refuses(None, "--kernel kernel --trace-msr ./kernel", "./kernel is also an input");
    refuses(None, "--kernel kernel --trace-msr absent/trace", "cannot write absent/trace");
}

#[test]
fn a_processor_with_no_pmu_and_options_that_defeat_the_monitor_are_refused() {
    refuses(None, "--kernel kernel --cpu no-pmu", "cannot give a guest the PMU of no-pmu");
    refuses(None, "--kernel kernel -- --enable-kvm", "-enable-kvm cannot be used");
    refuses(None, "--kernel kernel -- -cpu host", "chosen with --cpu");
    refuses(None, "--kernel kernel --add-cpus 1:no-pmu", "cannot give a guest the PMU of no-pmu");
    refuses(None, "--kernel kernel -- -M microvm,acpi=off", "-machine microvm cannot be used");
    refuses(None, "--kernel kernel -- -machine q35,smm=on", "needs SMM for itself");
    refuses(None, "--kernel kernel -- -machine accel=kvm:tcg", "has to be emulated");
    refuses(None, "--kernel kernel --smp 33", "at most 32 CPUs, and this one could have 33");
    refuses(None, "--kernel kernel --smp 2 -- -smp 2", "has given the number of CPUs");
}

#[test]
fn a_qemu_that_is_missing_or_loads_no_plugin_is_refused() {
    refuses(Some("absent-qemu"), "--kernel kernel", "\"absent-qemu\" was not found; install");
    refuses(Some("false"), "--kernel kernel", "cannot load our plugin; install");
}

#[test]
#[ignore = "needs qemu-system-x86"]
fn too_many_cpus_are_refused_and_qemu_explains_its_own_refusals() {
    refuses(None, "--kernel kernel -- -smp 1,maxcpus=40", "could have 40");
    let ran = refuses(
        None,
        "--kernel kernel --trace-msr trace -- -nonsense",
        "-nonsense: invalid option",
    );
    assert!(!ran.err.contains("plugin"), "{ran:?}");
}
