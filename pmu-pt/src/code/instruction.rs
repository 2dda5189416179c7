//! What a trace decoder needs to know of an instruction: its length, and how it affects the flow.

use iced_x86::{
    Code, Decoder, DecoderError, DecoderOptions, Instruction, Mnemonic, OpKind, Register,
};

pub(super) const LONGEST: usize = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Mode {
    Bits16 = 16,
    Bits32 = 32,
    Bits64 = 64,
}

impl Mode {
    /// Addresses are linear, so those of 16-bit code have 32 bits too.
    pub(super) fn wrap(self, address: u64) -> u64 {
        if self == Self::Bits64 { address } else { address & 0xFFFF_FFFF }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Plain,
    // No branches, but packets can be about them.
    WriteCr3,
    LoadVmcs,
    PtWrite,
    // Direct, so they leave no packet.
    Jump,
    Call,
    // Each of the rest leaves a TNT bit or a TIP.
    Conditional,
    Return,
    IndirectJump,
    IndirectCall,
    FarCall,
    FarReturn,
    FarJump,
    VmEntry,
}

impl Class {
    pub(crate) fn is_direct(self) -> bool {
        matches!(self, Self::Jump | Self::Call)
    }

    pub(crate) fn is_far(self) -> bool {
        matches!(self, Self::FarCall | Self::FarReturn | Self::FarJump | Self::VmEntry)
    }

    pub(crate) fn needs_packet(self) -> bool {
        use Class::*;
        !matches!(self, Plain | WriteCr3 | LoadVmcs | PtWrite | Jump | Call)
    }
}

pub(super) struct Decoded {
    pub(super) length: usize,
    pub(super) class: Class,
    /// From the next instruction to the target of a direct or conditional branch. Else 0.
    pub(super) displacement: i32,
}

pub(super) enum Undecodable {
    NeedsMoreBytes,
    Invalid,
}

/// Decodes instructions out of some bytes.
pub(super) struct Instructions<'a> {
    bytes: &'a [u8],
    decoder: Decoder<'a>,
    mode: Mode,
}

impl<'a> Instructions<'a> {
    pub(super) fn new(bytes: &'a [u8], mode: Mode) -> Self {
        // The processor ran it, so reserved bits are no reason to refuse it.
        let decoder = Decoder::new(mode as u32, bytes, DecoderOptions::NO_INVALID_CHECK);
        Self { bytes, decoder, mode }
    }

    pub(super) fn at(&mut self, offset: usize) -> Result<Decoded, Undecodable> {
        let known = self.known_at(offset);
        if known.is_err()
            && self.mode == Mode::Bits64
            && let Some(extended) = apx(&self.bytes[offset..])
        {
            return extended;
        }
        known
    }

    fn known_at(&mut self, offset: usize) -> Result<Decoded, Undecodable> {
        self.decoder.set_position(offset).map_err(|_| Undecodable::NeedsMoreBytes)?;
        self.decoder.set_ip(0);
        let instruction = self.decoder.decode();
        match self.decoder.last_error() {
            DecoderError::None => Ok(classify(&instruction)),
            DecoderError::NoMoreBytes => Err(Undecodable::NeedsMoreBytes),
            _ => Err(Undecodable::Invalid),
        }
    }
}

fn classify(instruction: &Instruction) -> Decoded {
    use Mnemonic::*;
    let length = instruction.len();
    let distance = instruction.near_branch_target().wrapping_sub(length as u64);
    let relative = match instruction.op0_kind() {
        OpKind::NearBranch16 => Some(i32::from(distance as i16)),
        OpKind::NearBranch32 | OpKind::NearBranch64 => Some(distance as i32),
        _ => None,
    };
    let code = instruction.code();
    let class = match (instruction.mnemonic(), relative) {
        // An abort reaches its target as an interrupt does.
        (Xbegin, _) => Class::Plain,
        // Return compression leaves out a call of the next instruction.
        (Jmp, Some(_)) | (Call, Some(0)) => Class::Jump,
        (Call, Some(_)) => Class::Call,
        (_, Some(_)) => Class::Conditional,
        (Jmp, _) if matches!(code, Code::Jmp_rm16 | Code::Jmp_rm32 | Code::Jmp_rm64) => {
            Class::IndirectJump
        }
        (Call, _) if matches!(code, Code::Call_rm16 | Code::Call_rm32 | Code::Call_rm64) => {
            Class::IndirectCall
        }
        (Ret, _) => Class::Return,
        (Jmp, _) => Class::FarJump,
        (Call | Int | Int1 | Int3 | Syscall | Sysenter | Vmcall, _) => Class::FarCall,
        (Retf | Iret | Iretd | Iretq | Uiret | Erets | Eretu | Rsm, _) => Class::FarReturn,
        (Sysret | Sysretq | Sysexit | Sysexitq, _) => Class::FarReturn,
        (Vmlaunch | Vmresume, _) => Class::VmEntry,
        (Mov, _) if instruction.op0_register() == Register::CR3 => Class::WriteCr3,
        (Vmptrld, _) => Class::LoadVmcs,
        (Ptwrite, _) => Class::PtWrite,
        _ => Class::Plain,
    };
    let displacement = if class == Class::Plain { 0 } else { relative.unwrap_or(0) };
    Decoded { length, class, displacement }
}

/// Decodes the encodings of APX, which iced-x86 lacks, by way of an older instruction of the same
/// shape. `None` if this is not one of them.
#[cold]
fn apx(bytes: &[u8]) -> Option<Result<Decoded, Undecodable>> {
    let is_prefix =
        |byte: &&u8| matches!(byte, 0x26 | 0x2E | 0x36 | 0x3E | 0x64..=0x67 | 0xF0 | 0xF2 | 0xF3);
    let bytes = &bytes[..bytes.len().min(LONGEST)];
    let (prefixes, rest) = bytes.split_at(bytes.iter().take_while(is_prefix).count());
    let (mut stand_in, operands): (Vec<u8>, _) = match *rest {
        // JMPABS has its target in it, but is traced as an indirect jump.
        [0xD5, rex2, 0xA1, _, _, _, _, _, _, _, _, ..] if rex2 & 0x88 == 0 => {
            let length = prefixes.len() + 11;
            return Some(Ok(Decoded { length, class: Class::IndirectJump, displacement: 0 }));
        }
        [0xD5, rex2, ..] if rex2 & 0x80 == 0 => (vec![0x40 | rex2 & 15], &rest[2..]),
        [0xD5, rex2, ..] => (vec![0x40 | rex2 & 15, 0x0F], &rest[2..]),
        [0x62, first, second, _, opcode, ..] => {
            // Only the size of the immediate matters. 01 has none, 83 one byte and 81 a word.
            let like = match (first & 7, opcode) {
                (4, 0x69 | 0x81) => 0x81,
                (4, 0xF6 | 0xF7) => opcode,
                (4, 0x24 | 0x2C | 0x6B | 0x80 | 0x83 | 0xC0 | 0xC1) => 0x83,
                (3, _) | (1, 0x70..=0x73 | 0xC2 | 0xC4..=0xC6) => 0x83,
                _ => 0x01,
            };
            let is_16_bit = second & 0x83 == 1;
            (vec![if is_16_bit { 0x66 } else { 0x40 }, like], &rest[5..])
        }
        _ => return None,
    };
    stand_in.splice(..0, prefixes.iter().copied());
    stand_in.extend(operands);
    let decoded = Instructions::new(&stand_in, Mode::Bits64).known_at(0);
    Some(decoded.map(|it| Decoded { length: it.length + bytes.len() - stand_in.len(), ..it }))
}
