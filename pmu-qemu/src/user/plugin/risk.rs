//! Which instructions could fault. Each costs an addition at run time, so the common ones that
//! cannot are known by their first bytes. Any other is taken to be able to.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Risk {
    None,
    /// A call, a return or a jump, which has retired once it has made so many accesses.
    Branch(u8),
    /// Another instruction that has retired once it has made so many accesses.
    Accesses(u8),
    Other,
}

pub(super) fn of(instruction: &[u8]) -> Risk {
    let is_prefix = |byte: &&u8| matches!(byte, 0x26 | 0x2E | 0x36 | 0x3E | 0x40..=0x4F | 0x64..=0x67 | 0xF2 | 0xF3);
    let prefixes = instruction.iter().take_while(is_prefix).count();
    let unless_in_registers = |modrm: u8| if modrm >= 0xC0 { Risk::None } else { Risk::Other };
    let making = |count, modrm: u8| if modrm >= 0xC0 { Risk::None } else { Risk::Accesses(count) };
    match instruction[prefixes..] {
        [0xE8 | 0xC2 | 0xC3, ..] => Risk::Branch(1),
        [0xFF, modrm, ..] if modrm >> 3 & 7 == 2 => Risk::Branch(1 + u8::from(modrm < 0xC0)),
        [0xFF, modrm, ..] if modrm >> 3 & 7 == 4 => Risk::Branch((modrm < 0xC0).into()),
        // Jumps, and INT3 and SYSCALL, which trap after they retire.
        [0x70..=0x7F | 0xE0..=0xE3 | 0xE9 | 0xEB | 0xCC, ..] | [0x0F, 0x80..=0x8F | 0x05, ..] => {
            Risk::None
        }
        // LEA, NOPs, exchanges and sign extensions of RAX, and operations with an immediate.
        [0x8D | 0x90..=0x99 | 0xA8 | 0xA9 | 0xB0..=0xBF, ..]
        | [0x0F, 0x1E | 0x1F | 0xC8..=0xCF, ..] => Risk::None,
        [opcode @ ..0x40, ..] if matches!(opcode & 7, 4 | 5) => Risk::None,
        // Pushes and pops.
        [0x50..=0x5F | 0x68 | 0x6A, ..] => Risk::Accesses(1),
        // Arithmetic, which reads and then writes unless it only compares or has a register to change.
        [0x38..=0x3B, modrm, ..] => making(1, modrm),
        [opcode @ ..0x38, modrm, ..] if opcode & 7 < 4 => making(2 - (opcode >> 1 & 1), modrm),
        [0x80 | 0x81 | 0x83, modrm, ..] => making(1 + u8::from(modrm >> 3 & 7 != 7), modrm),
        [0xFE | 0xFF, modrm, ..] if modrm >> 3 & 7 < 2 => making(2, modrm),
        // Moves, tests and multiplications.
        [0x63 | 0x69 | 0x6B | 0x84 | 0x85 | 0x88..=0x8B, modrm, ..]
        | [0x0F, 0x40..=0x4F | 0x90..=0x9F | 0xAF | 0xB6 | 0xB7 | 0xBE | 0xBF, modrm, ..] => {
            making(1, modrm)
        }
        [0xC6 | 0xC7 | 0xF6 | 0xF7, modrm, ..] if modrm >> 3 & 7 == 0 => making(1, modrm),
        // Exchanges, shifts, bits and more arithmetic, but not divisions.
        [0x86 | 0x87 | 0xC0 | 0xC1 | 0xD0..=0xD3, modrm, ..]
        | [0x0F, 0xA3 | 0xBA | 0xBC | 0xBD, modrm, ..] => unless_in_registers(modrm),
        [0xF6 | 0xF7, modrm, ..] if modrm >> 3 & 7 < 6 => unless_in_registers(modrm),
        _ => Risk::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_touches_memory_divides_or_is_unknown_can_fault() {
        for (code, risk) in [
            (&[0x48, 0x01, 0xD8][..], Risk::None),    // add rax, rbx
            (&[0x48, 0x8D, 0x03], Risk::None),        // lea rax, [rbx]
            (&[0x48, 0x01, 0x03], Risk::Accesses(2)), // add [rbx], rax
            (&[0x48, 0x03, 0x03], Risk::Accesses(1)), // add rax, [rbx]
            (&[0x83, 0x3B, 0x01], Risk::Accesses(1)), // cmp dword [rbx], 1
            (&[0xF7, 0xF1], Risk::Other),             // div ecx
            (&[0xFF, 0xF0], Risk::Other),             // push rax
            (&[0x0F, 0x0B], Risk::Other),             // ud2
            (&[0xF0, 0x01, 0xD8], Risk::Other),       // lock add eax, ebx
            (&[0xFF, 0xE0], Risk::Branch(0)),         // jmp rax
            (&[0xF3, 0xC3], Risk::Branch(1)),         // rep ret
            (&[0x41, 0xFF, 0x10], Risk::Branch(2)),   // call [r8]
        ] {
            assert_eq!(of(code), risk, "{code:x?}");
        }
    }
}
