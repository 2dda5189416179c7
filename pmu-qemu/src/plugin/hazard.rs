//! Which instructions could fault. Each costs an addition at run time, so the common ones that
//! cannot are known by their first bytes. Any other is taken to be able to.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hazard {
    None,
    /// A call, a return or a jump, which has retired once it has made so many accesses.
    Branch(u8),
    Other,
}

pub(super) fn of(instruction: &[u8]) -> Hazard {
    let is_prefix = |byte: &&u8| matches!(byte, 0x26 | 0x2E | 0x36 | 0x3E | 0x40..=0x4F | 0x64..=0x67 | 0xF2 | 0xF3);
    let prefixes = instruction.iter().take_while(is_prefix).count();
    let unless_in_registers = |modrm: u8| if modrm >= 0xC0 { Hazard::None } else { Hazard::Other };
    match instruction[prefixes..] {
        [0xE8 | 0xC2 | 0xC3, ..] => Hazard::Branch(1),
        [0xFF, modrm, ..] if modrm >> 3 & 7 == 2 => Hazard::Branch(1 + u8::from(modrm < 0xC0)),
        [0xFF, modrm, ..] if modrm >> 3 & 7 == 4 => Hazard::Branch((modrm < 0xC0).into()),
        // Jumps, and INT3 and SYSCALL, which trap after they retire.
        [0x70..=0x7F | 0xE0..=0xE3 | 0xE9 | 0xEB | 0xCC, ..] | [0x0F, 0x80..=0x8F | 0x05, ..] => {
            Hazard::None
        }
        // LEA, NOPs, exchanges and sign extensions of RAX, and operations with an immediate.
        [0x8D | 0x90..=0x99 | 0xA8 | 0xA9 | 0xB0..=0xBF, ..]
        | [0x0F, 0x1E | 0x1F | 0xC8..=0xCF, ..] => Hazard::None,
        [opcode @ ..0x40, ..] if matches!(opcode & 7, 4 | 5) => Hazard::None,
        // Arithmetic, moves and shifts, but not divisions.
        [opcode @ ..0x40, modrm, ..] if opcode & 7 < 4 => unless_in_registers(modrm),
        [0x63 | 0x69 | 0x6B | 0x80 | 0x81 | 0x83..=0x8B | 0xC0 | 0xC1 | 0xD0..=0xD3, modrm, ..] => {
            unless_in_registers(modrm)
        }
        [0xC6 | 0xC7 | 0xFE | 0xFF, modrm, ..] if modrm >> 3 & 7 < 2 => unless_in_registers(modrm),
        [0xF6 | 0xF7, modrm, ..] if modrm >> 3 & 7 < 6 => unless_in_registers(modrm),
        [
            0x0F,
            0x40..=0x4F | 0x90..=0x9F | 0xA3 | 0xAF | 0xB6 | 0xB7 | 0xBA | 0xBC..=0xBF,
            modrm,
            ..,
        ] => unless_in_registers(modrm),
        _ => Hazard::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_touches_memory_divides_or_is_unknown_can_fault() {
        for (code, hazard) in [
            (&[0x48, 0x01, 0xD8][..], Hazard::None),  // add rax, rbx
            (&[0x48, 0x8D, 0x03], Hazard::None),      // lea rax, [rbx]
            (&[0x48, 0x01, 0x03], Hazard::Other),     // add [rbx], rax
            (&[0xF7, 0xF1], Hazard::Other),           // div ecx
            (&[0xFF, 0xF0], Hazard::Other),           // push rax
            (&[0x0F, 0x0B], Hazard::Other),           // ud2
            (&[0xF0, 0x01, 0xD8], Hazard::Other),     // lock add eax, ebx
            (&[0xFF, 0xE0], Hazard::Branch(0)),       // jmp rax
            (&[0xF3, 0xC3], Hazard::Branch(1)),       // rep ret
            (&[0x41, 0xFF, 0x10], Hazard::Branch(2)), // call [r8]
        ] {
            assert_eq!(of(code), hazard, "{code:x?}");
        }
    }
}
