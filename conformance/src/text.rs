//! Answers as text. Two are the same if they read the same.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt::Display;
use pmu_sim::Branch;

/// A list is cut short after so many runs of equal items.
const MOST_RUNS: usize = 24;

/// The bits that are set, such as `bits 0-3,32`.
pub(crate) fn bits(set: u64) -> String {
    match set.count_ones() {
        0 => "no bits".into(),
        1 => format!("bit {}", numbers(set)),
        _ => format!("bits {}", numbers(set)),
    }
}

/// Only their numbers.
pub(crate) fn numbers(mut set: u64) -> String {
    let mut ranges = Vec::new();
    while set != 0 {
        let first = set.trailing_zeros();
        let last = first + (set >> first).trailing_ones() - 1;
        ranges.push(if first == last { format!("{first}") } else { format!("{first}-{last}") });
        set &= !(u64::MAX >> (63 - last));
    }
    if ranges.is_empty() { "none".into() } else { ranges.join(",") }
}

/// The numbers below `count` that pass a test, as bits.
pub(crate) fn those(count: u32, mut test: impl FnMut(u32) -> bool) -> u64 {
    (0..count).filter(|&number| test(number)).fold(0, |set, number| set | 1 << number)
}

/// Items in their order, such as `call, jcc x3`.
pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    let describe = |run: &[String]| match run.len() {
        1 => run[0].clone(),
        times => format!("{} x{times}", run[0]),
    };
    let mut runs: Vec<String> = items.chunk_by(PartialEq::eq).map(describe).collect();
    if runs.len() > MOST_RUNS {
        runs.truncate(MOST_RUNS);
        runs.push(format!("and more, {} in all", items.len()));
    }
    if runs.is_empty() { "none".into() } else { runs.join(", ") }
}

pub(crate) fn yes_no(answer: bool) -> &'static str {
    if answer { "yes" } else { "no" }
}

/// What a register gave.
pub(crate) fn hex_or_fault(value: Option<u64>) -> String {
    value.map_or("#GP".into(), |value| format!("{value:#x}"))
}

/// A star marks the indirect kinds.
pub(crate) fn mnemonic(branch: Branch) -> &'static str {
    match branch {
        Branch::Taken => "jcc",
        Branch::NotTaken => "jcc not taken",
        Branch::Jump => "jmp",
        Branch::IndirectJump => "jmp*",
        Branch::Call => "call",
        Branch::IndirectCall => "call*",
        Branch::Return => "ret",
        _ => "far",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_of_bits_read_as_ranges() {
        let sets = [0, 1, 0x1_0000_000F, 1 << 63, u64::MAX].map(numbers);
        assert_eq!(sets, ["none", "0", "0-3,32", "63", "0-63"]);
    }

    #[test]
    fn lists_fold_their_repeats_and_keep_their_length_when_cut() {
        assert_eq!(list([1, 1, 1, 2, 1]), "1 x3, 2, 1");
        assert!(list(0..100).ends_with("23, and more, 100 in all"));
    }
}
