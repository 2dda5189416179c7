//! Tests that need nothing but Rust. The events in `fixtures` are made up.

mod build_script;
mod catalogue;
mod reading;
mod tables;

use pmu_core::{Capabilities, Encoding, Enumeration, Event};
use pmu_sim::Machine;
use std::path::{Path, PathBuf};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/ordinary/fixtures")
}

/// A preset, or a Skylake server of the stepping after `55-`.
fn cpuid(name: &str) -> Enumeration {
    let machine = match name.strip_prefix("55-") {
        None => Machine::preset(name).unwrap(),
        Some(stepping) => Machine::preset("skylake")
            .unwrap()
            .with_cpuid(1, 0, |leaf| leaf.eax = 0x50650 | stepping.parse::<u32>().unwrap()),
    };
    Enumeration::read(&|leaf, subleaf| machine.cpuid(leaf, subleaf))
}

fn encode(event: Event, on: &str) -> Option<Encoding> {
    event.encoding(&Capabilities::expected(cpuid(on)).unwrap()).ok()
}

fn config(event: Event, on: &str) -> Option<u64> {
    encode(event, on).map(|encoding| encoding.config)
}
