//! Compiles this crate twice more, as the libraries that QEMU's two emulators load.
//!
//! `cargo install` installs only executables, so the plugins have to travel inside one. Cargo has no
//! stable way to depend on a library's file, and drops nested crates from a package.

use std::env;
use std::path::PathBuf;
use std::process::{Child, Command};

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!(r#"cargo::rustc-check-cfg=cfg(plugin, values(none(), "user", "system"))"#);
    if variable("CARGO_CFG_TARGET_OS") != "linux" || variable("CARGO_CFG_TARGET_ARCH") != "x86_64" {
        return;
    }
    let statuses = ["user", "system"].map(compile).map(|mut rustc| rustc.wait());
    for status in statuses {
        assert!(status.expect("cannot wait for rustc").success(), "a plugin did not compile");
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo did not set {name}"))
}

fn compile(plugin: &str) -> Child {
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["src/lib.rs", "--edition=2024", "--crate-type=cdylib", "--cap-lints=allow"]);
    rustc.args(["--crate-name", plugin, "--cfg=plugin", &format!(r#"--cfg=plugin="{plugin}""#)]);
    rustc.args(["-Copt-level=3", "-Cpanic=abort", "-Clto", "-Cstrip=debuginfo"]);
    rustc.args(["--target", &variable("TARGET")]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.arg("-o").arg(PathBuf::from(variable("OUT_DIR")).join(format!("{plugin}.so")));
    rustc.spawn().expect("cannot run rustc")
}
