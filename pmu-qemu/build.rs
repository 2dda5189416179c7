//! Compiles this crate once more, as the library that QEMU loads.
//!
//! `cargo install` installs only executables, so the plugin has to travel inside one. Cargo has no
//! stable way to depend on a library's file, and drops nested crates from a package.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(plugin)");
    if variable("CARGO_CFG_TARGET_OS") != "linux" || variable("CARGO_CFG_TARGET_ARCH") != "x86_64" {
        return;
    }
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["src/lib.rs", "--edition=2024", "--crate-type=cdylib", "--cap-lints=allow"]);
    rustc.args(["--crate-name", "system", "--cfg=plugin"]);
    rustc.args(["-Copt-level=3", "-Cpanic=abort", "-Clto", "-Cstrip=debuginfo"]);
    rustc.args(["--target", &variable("TARGET")]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.arg("-o").arg(PathBuf::from(variable("OUT_DIR")).join("system.so"));
    assert!(rustc.status().expect("cannot run rustc").success(), "the plugin did not compile");
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo did not set {name}"))
}
