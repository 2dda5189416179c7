//! A real build, of a `no_std` crate whose build script chooses events.

use crate::fixtures;
use std::fs;
use std::path::Path;
use std::process::Command;

const BUILD_SCRIPT: &str = r#"fn main() {
    let events = ["WIDGETS.MADE", "MEM_LOAD_RETIRED.L3_MISS"];
    pmu_events::Tables::new().processors(["cascadelake"]).events(events).build("events.rs");
}"#;

const LIBRARY: &str = r#"//! A kernel.
#![no_std]
#![deny(warnings, missing_docs)]
include!(concat!(env!("OUT_DIR"), "/events.rs"));
"#;

#[test]
#[ignore = "needs half a minute, to build a crate with Cargo"]
fn a_build_follows_the_files_and_fails_on_a_wrong_name() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let kernel = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernel");
    let write = |name: &str, text: &str| {
        fs::create_dir_all(kernel.join(name).parent().unwrap()).unwrap();
        fs::write(kernel.join(name), text).unwrap();
    };
    let [core, events] = ["pmu-core", "pmu-events"].map(|name| workspace.join(name));
    let manifest = format!(
        "[package]\nname = 'kernel'\nedition = '2021'\n[workspace]\n\
         [dependencies]\npmu-core.path = {core:?}\n\
         [build-dependencies]\npmu-events.path = {events:?}\n"
    );
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    write("Cargo.toml", &manifest);
    write("Cargo.lock", &read(&workspace.join("Cargo.lock")));
    write("build.rs", BUILD_SCRIPT);
    write("src/lib.rs", LIBRARY);
    let late = read(&fixtures().join("events/BIG/late.json"));
    write("events/mapfile.csv", &read(&fixtures().join("events/mapfile.csv")));
    write("events/BIG/late.json", &late);
    let check = |directory: &str| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["check", "--offline", "--target-dir", "target"]).current_dir(&kernel);
        let output = cargo.env("PMU_EVENTS", directory).output().unwrap();
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8(output.stderr).unwrap())
        }
    };

    assert_eq!(check("events"), Ok(()));
    assert!(check("").unwrap_err().contains("only built-in events were searched"));
    assert_eq!(check("events"), Ok(()));
    write("events/BIG/late.json", &late.replace("WIDGETS", "WIDGET"));
    let message = check("events").unwrap_err();
    assert!(
        message.contains("unknown event `WIDGETS.MADE`; did you mean WIDGET.MADE?"),
        "{message}"
    );
}
