//! `docs/unikernel.md`, carried out on a kernel that has none of our code.

use super::{assert_in_order, run_in, share};
use crate::manual::Page;
use pmu_tests::workspace;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

const BOOT: &str = "timeout 100 qemu-system-x86_64 -nodefaults -display none -no-reboot \
    -device isa-debug-exit,iobase=0xf4 -serial file:serial.log -kernel \"$KERNEL\"";
const KERNEL: &str = "target/x86_64-unknown-none/release/my-kernel";

/// Goes before the kernel's work. QEMU faults on the upper half of IA32_PKRS.
const PROBE: &str = "
    let processor = unsafe { Processor::new(Apic::X2Apic) };
    assert!(unsafe { pmu_core::Hardware::try_wrmsr(&processor, 0x6E1, 1 << 32) }.is_err());
";

/// The guide's blocks of code, by the comment in their first line that says where they go.
fn blocks() -> BTreeMap<String, String> {
    let blocks = Page::read("docs/unikernel.md").blocks.into_iter().filter_map(|block| {
        let (place, code) = block.text.split_once('\n')?;
        Some((place.split_once(" In ")?.1.to_owned(), code.to_owned()))
    });
    blocks.collect()
}

/// Copies the kernel, with each block after the comment that names its place. It stays in one
/// directory, so that its dependencies are built once.
fn follow_the_guide(blocks: &mut BTreeMap<String, String>) -> PathBuf {
    let beside = Path::new(env!("CARGO_TARGET_TMPDIR")).join("guide");
    let kernel = beside.join("my-kernel");
    fs::create_dir_all(kernel.join("src")).unwrap();
    fs::create_dir_all(kernel.join(".cargo")).unwrap();
    _ = std::os::unix::fs::symlink(workspace(), beside.join("pmu"));
    let config = ".cargo/config.toml";
    fs::write(kernel.join(config), blocks.remove(config).unwrap()).unwrap();
    for file in ["Cargo.toml", "Cargo.lock", "build.rs", "link.ld", "src/main.rs", "src/start.s"] {
        let text = fs::read_to_string(workspace().join("examples/x86_64-kernel").join(file));
        let with_block = |line: &str| match line.split_once(" In ") {
            Some((_, place)) => format!("{line}\n{}", blocks.remove(place).expect(place)),
            None => format!("{line}\n"),
        };
        fs::write(kernel.join(file), String::from_iter(text.unwrap().lines().map(with_block)))
            .unwrap();
    }
    kernel
}

#[test]
#[ignore = "needs qemu-system-x86_64, and Rust's library for x86_64-unknown-none"]
fn the_guide_leads_from_a_kernel_on_the_x86_64_crate_to_its_flame_graph_and_its_panic() {
    let mut blocks = blocks();
    let commands = blocks.remove("a shell").unwrap();
    let by_pages = blocks.remove("place of KERNEL_MEMORY").unwrap();
    blocks.get_mut("the start of each CPU").unwrap().push_str(PROBE);
    let kernel = follow_the_guide(&mut blocks);
    assert!(blocks.is_empty(), "the kernel has no place for {blocks:?}");

    let run = |line: &str| run_in(&kernel, KERNEL, line);
    let boot = |flags: &str, status: u8| {
        let clean = "env -u RUSTFLAGS -u CARGO_ENCODED_RUSTFLAGS -u CARGO_TARGET_DIR";
        let build = "../pmu/.ci/cargo-for x86_64-unknown-none build --quiet --release";
        run(&format!("{clean} RUSTC_BOOTSTRAP=1 {build} {flags} && ln -sf \"$KERNEL\" kernel"));
        run(&format!("{BOOT}; (($? == {status})) || ! cat serial.log"));
        let folded = run("pmu convert serial.log --elf \"$KERNEL\" --no-inline --format folded");
        let whole = "main;my_kernel::count_primes;my_kernel::is_prime";
        assert!(share(&folded, whole) > 80.0, "{folded}");
        run(&format!("rm -f flames.svg; set -e; {commands}"))
    };
    assert_in_order(&boot("", 33), &["timer", "my_kernel::is_prime"]);
    assert!(run("cat flames.svg").contains("my_kernel::count_primes"));
    assert!(run("! pmu report serial.log --elf /bin/sh").contains("build id"));

    let main = kernel.join("src/main.rs");
    let text = fs::read_to_string(&main).unwrap().replace("|_| KERNEL_MEMORY", "mapped_page");
    fs::write(&main, text + &by_pages).unwrap();
    assert!(boot("--features bug", 35).contains("the kernel has a bug"));
}
