//! The example kernels: how they link, and what they say when they boot.

use object::{Object, ObjectSection, SectionFlags};
use pmu_tests::workspace;
use std::process::Command;

/// Returns the linker's complaint, if any.
pub(crate) fn build(arguments: &[&str]) -> Result<(), String> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(workspace().join("examples/kernel")).args([
        "build",
        "--quiet",
        "--target-dir",
        "target",
    ]);
    let output = cargo.args(arguments).output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

/// Whether the kernel passed, and what it printed.
fn boot(kernel: &str, command_line: &str) -> (bool, String) {
    let output = Command::new(workspace().join("examples/kernel/boot"))
        .env("KERNEL", kernel)
        .arg(command_line)
        .output()
        .unwrap();
    (
        output.status.success(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
    )
}

#[test]
fn the_driver_has_no_path_that_panics() {
    let link = ["--profile", "checked", "--bin", "no-panic", "--features", "planted-panic"];
    assert!(build(&link).unwrap_err().contains("the_driver_has_a_path_that_panics"));
    assert_eq!(build(&link[..4]), Ok(()));
}

#[test]
fn a_kernel_that_only_counts_grows_by_under_20_kib() {
    assert_eq!(
        build(&["--release", "--bin", "hello", "--bin", "count", "--bin", "sample"]),
        Ok(())
    );
    let [hello, count, sample] = ["hello", "count", "sample"].map(|name| {
        let image = std::fs::read(workspace().join("examples/kernel/target/release").join(name)).unwrap();
        let elf = object::File::parse(&*image).unwrap();
        let is_loaded = |flags| matches!(flags, SectionFlags::Elf { sh_flags, .. } if sh_flags.contains(object::elf::SHF_ALLOC));
        elf.sections().filter(|section| is_loaded(section.flags())).map(|section| section.size()).sum::<u64>()
    });
    println!("counting adds {} bytes, and sampling {}", count - hello, sample - hello);
    assert!(count - hello < 20 * 1024, "it grows by {} bytes", count - hello);
}

#[test]
#[ignore = "needs qemu-system-x86_64"]
fn the_kernel_counts_and_samples_itself_with_real_nmis() {
    for (command_line, freeze) in [
        ("", "Streamlined"),
        ("cpu=haswell x2apic", "Legacy"),
        ("cpu=kvm-v2", "does not allow bit 12"),
    ] {
        let (passed, console) = boot("profile", command_line);
        assert!(passed, "{console}");
        for line in ["20000 more instructions, 10000 more branches", "% warm", freeze] {
            assert!(console.contains(line), "{console}");
        }
    }
}

#[test]
#[ignore = "needs qemu-system-x86_64"]
fn in_ring_0_of_a_machine_with_no_pmu_the_kernels_say_why() {
    for (kernel, passes) in [("profile", false), ("count", true), ("sample", true)] {
        let (passed, console) = boot(kernel, "cpu=real");
        assert!(passed == passes && console.contains("`-enable-kvm -cpu host`"), "{console}");
    }
}
