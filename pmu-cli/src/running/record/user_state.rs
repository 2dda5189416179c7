//! The flags that give each sample the registers and the stack of the moment of its interrupt.

use crate::messages::printable;
use anyhow::{Context, Result, ensure};
use pmu_trace::EventInfo;

/// perf's names, by the numbers of their bits.
const NAMES: [&str; 24] = [
    "ax", "bx", "cx", "dx", "si", "di", "bp", "sp", "ip", "flags", "", "", "", "", "", "", "r8",
    "r9", "r10", "r11", "r12", "r13", "r14", "r15",
];
/// As in perf.
const USUAL_STACK_COPY: u16 = 8192;
/// That leaves a record room for the rest of its sample.
const LONGEST_STACK_COPY: u16 = 56 << 10;

/// The mask for a list of names with commas between, or without one for all the general registers.
pub(super) fn registers(list: Option<&str>) -> Result<u64> {
    let Some(list) = list else { return Ok(EventInfo::GENERAL_REGISTERS) };
    list.split(',').map(str::trim).try_fold(0, |mask, name| {
        let bit =
            NAMES.iter().position(|known| !name.is_empty() && known.eq_ignore_ascii_case(name));
        let known = || Vec::from_iter(NAMES.into_iter().filter(|it| !it.is_empty())).join(", ");
        let bit = bit.with_context(|| {
            format!("there is no register `{}`; use {}", printable(name), known())
        })?;
        Ok(mask | 1 << bit)
    })
}

/// The bytes of stack that `--call-graph MODE` asks for, if that is `dwarf` or `dwarf,SIZE`.
pub(super) fn stack_copy(mode: &str) -> Result<Option<u16>> {
    let size = match mode.split_once(',') {
        Some(("dwarf", size)) => size,
        _ => return Ok((mode == "dwarf").then_some(USUAL_STACK_COPY)),
    };
    let bytes = size.parse().unwrap_or(0);
    ensure!(
        (1..=LONGEST_STACK_COPY).contains(&bytes),
        "--call-graph dwarf,{}: the size must be from 1 to {LONGEST_STACK_COPY} bytes",
        printable(size)
    );
    Ok(Some(u16::next_multiple_of(bytes, 8)))
}
