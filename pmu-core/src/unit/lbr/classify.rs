//! The kind of a branch, from the 64-bit code at its source.

use crate::options::ReadCode;
use crate::sample::branch::{BranchEntry, BranchFilter, BranchKind};

const LONGEST_INSTRUCTION: usize = 15;

fn without_prefixes(mut code: &[u8]) -> &[u8] {
    while let [0x26 | 0x2E | 0x36 | 0x3E | 0x40..=0x4F | 0x64..=0x67 | 0xF2 | 0xF3, rest @ ..] =
        code
    {
        code = rest;
    }
    code
}

/// Whether a far branch is an entry or a return. A far jump is neither.
pub(super) fn far_direction(entry: &BranchEntry, read: &ReadCode) -> Option<BranchFilter> {
    let mut bytes = [0; LONGEST_INSTRUCTION];
    let length = read(entry.from, &mut bytes);
    match *without_prefixes(bytes.get(..length)?) {
        [] => None,
        [0xFF, modrm, ..] if modrm >> 3 & 7 == 5 => None,
        // The far returns, IRET, SYSRET, SYSEXIT, and FRED's ERETS and ERETU.
        [0xCA | 0xCB | 0xCF, ..] | [0x0F, 0x07 | 0x35, ..] | [0x0F, 0x01, 0xCA, ..] => {
            Some(BranchFilter::FAR_RETURN)
        }
        _ => Some(BranchFilter::FAR_ENTRY),
    }
}

/// `None` if the code cannot be read.
///
/// An interrupt has as its source an instruction that did not run. If that is no branch, or a
/// direct one to somewhere else, the entry is far. An indirect one cannot be told from it.
pub(super) fn classify(entry: &BranchEntry, read: &ReadCode) -> Option<BranchKind> {
    let mut bytes = [0; LONGEST_INSTRUCTION];
    let length = read(entry.from, &mut bytes);
    let code = without_prefixes(bytes.get(..length)?);
    let direct = |kind, displacement: i32, after: &[u8]| {
        let end = entry.from.wrapping_add(length.wrapping_sub(after.len()) as u64);
        if end.wrapping_add_signed(displacement.into()) == entry.to {
            kind
        } else {
            BranchKind::Far
        }
    };
    Some(match *code {
        [] => return None,
        [0x70..=0x7F | 0xE0..=0xE3, short, ref after @ ..] => {
            direct(BranchKind::Conditional, (short as i8).into(), after)
        }
        [0x0F, 0x80..=0x8F, a, b, c, d, ref after @ ..] => {
            direct(BranchKind::Conditional, i32::from_le_bytes([a, b, c, d]), after)
        }
        [0xEB, short, ref after @ ..] => direct(BranchKind::Jump, (short as i8).into(), after),
        [opcode @ (0xE8 | 0xE9), a, b, c, d, ref after @ ..] => {
            let kind = if opcode == 0xE8 { BranchKind::Call } else { BranchKind::Jump };
            direct(kind, i32::from_le_bytes([a, b, c, d]), after)
        }
        [0xC2 | 0xC3, ..] => BranchKind::Return,
        [0xFF, modrm, ..] if modrm >> 3 & 7 == 2 => BranchKind::IndirectCall,
        [0xFF, modrm, ..] if modrm >> 3 & 7 == 4 => BranchKind::IndirectJump,
        _ => BranchKind::Far,
    })
}

#[cfg(test)]
mod tests {
    use super::{BranchKind::*, *};

    #[test]
    fn branches_are_told_apart_behind_prefixes_and_interrupts_from_them() {
        for (code, to, kind) in [
            (&[0x75, 0xFE][..], 0x1000, Some(Conditional)),
            (&[0x3E, 0x0F, 0x84, 1, 0, 0, 0], 0x1008, Some(Conditional)),
            (&[0xE2, 0x10], 0x1012, Some(Conditional)),
            (&[0xEB, 2], 0x1004, Some(Jump)),
            (&[0xF2, 0xE9, 0, 1, 0, 0], 0x1106, Some(Jump)),
            (&[0xE8, 0xFB, 0xFF, 0xFF, 0xFF], 0x1000, Some(Call)),
            (&[0x41, 0xFF, 0xD3], 7, Some(IndirectCall)),
            (&[0x3E, 0xFF, 0x20], 7, Some(IndirectJump)),
            (&[0xF3, 0xC3], 7, Some(Return)),
            (&[0x0F, 0x05], 7, Some(Far)),
            (&[0x48, 0xCF], 7, Some(Far)),
            (&[0x90], 7, Some(Far)),
            (&[0x75, 0xFE], 7, Some(Far)),
            (&[], 7, None),
        ] {
            let read = move |_, into: &mut [u8]| {
                into[..code.len()].copy_from_slice(code);
                code.len()
            };
            assert_eq!(classify(&BranchEntry::new(0x1000, to), &read), kind, "{code:x?}");
        }
    }

    #[test]
    fn a_far_branch_is_an_entry_unless_its_code_is_a_return_or_a_jump() {
        let (entry, back) = (Some(BranchFilter::FAR_ENTRY), Some(BranchFilter::FAR_RETURN));
        for (code, direction) in [
            (&[0x48, 0xFF, 0x18][..], entry), // CALL FAR [RAX]
            (&[0xFF, 0x30], entry),           // An interrupt before PUSH [RAX]
            (&[0xFF, 0x68, 8], None),         // JMP FAR [RAX + 8]
            (&[0xF2, 0x0F, 0x01, 0xCA], back),
            (&[0x0F, 0x35], back),
            (&[0x48], None),
        ] {
            let read = move |_, into: &mut [u8]| {
                into[..code.len()].copy_from_slice(code);
                code.len()
            };
            let branch = BranchEntry::new(0x1000, 7);
            assert_eq!(far_direction(&branch, &read), direction, "{code:x?}");
            assert_eq!(classify(&branch, &read), (code.len() > 1).then_some(Far), "{code:x?}");
        }
    }
}
