//! The little that the plugin has to know of an instruction's bytes.

fn split_prefixes(instruction: &[u8]) -> (&[u8], &[u8]) {
    let is_prefix = |byte: &&u8| matches!(byte, 0x26 | 0x2E | 0x36 | 0x3E | 0x40..=0x4F | 0x64..=0x67 | 0xF0 | 0xF2 | 0xF3);
    instruction.split_at(instruction.iter().take_while(is_prefix).count())
}

/// Far calls, jumps and returns, software interrupts, and system calls and their returns.
pub(super) fn is_far(instruction: &[u8]) -> bool {
    match split_prefixes(instruction).1 {
        [0x9A | 0xCA..=0xCF | 0xEA | 0xF1, ..] | [0x0F, 0x05 | 0x07 | 0x34 | 0x35] => true,
        [0xFF, operand, ..] => matches!(operand >> 3 & 7, 3 | 5),
        _ => false,
    }
}

/// A repeated string instruction.
pub(super) fn repeats(instruction: &[u8]) -> bool {
    let (prefixes, opcode) = split_prefixes(instruction);
    matches!(opcode, [0x6C..=0x6F | 0xA4..=0xA7 | 0xAA..=0xAF])
        && prefixes.iter().any(|prefix| matches!(prefix, 0xF2 | 0xF3))
}

/// WRMSR, RDMSR, RDPMC and CPUID, with a prefix that makes them longer than usual.
pub(super) fn can_exit_with_prefix(instruction: &[u8]) -> bool {
    matches!(split_prefixes(instruction), ([_, ..], [0x0F, 0x30 | 0x32 | 0x33 | 0xA2]))
}

pub(super) fn is_cmpxchg8b_or_16b(instruction: &[u8]) -> bool {
    matches!(split_prefixes(instruction).1, [0x0F, 0xC7, operand, ..] if operand >> 3 & 7 == 1)
}

/// Whether it is a direct jump to an earlier address, as every loop has.
pub(super) fn jumps_back(code: &[u8]) -> bool {
    let is_jump =
        matches!(code, [0x70..=0x7F | 0xE0..=0xE3 | 0xE9 | 0xEB, ..] | [0x0F, 0x80..=0x8F, ..]);
    is_jump && code.last().is_some_and(|&high| high >= 0x80)
}
