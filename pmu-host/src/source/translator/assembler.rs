//! Writing instructions, borrowing the program's registers for them, and noting how to undo that.

use super::arena::Stream;
use super::plan::{Mask, bit};
use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand, Register};

pub(super) const INT3: u8 = 0xCC;
pub(super) const JMP: u8 = 0xE9;
/// The length of a JMP with a displacement of 32 bits.
pub(super) const JMP_BYTES: u64 = 5;
const JRCXZ: u8 = 0xE3;

/// Where the program goes on.
#[derive(Clone, Copy)]
pub(super) enum Next {
    At(u64),
    /// At the address in RAX.
    InRax,
    /// At the address in the thread's `TARGET`.
    InTarget,
}

/// Why translated code has stopped itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    /// A direct branch leads to code that has no valid translation.
    Branch,
    /// An indirect one does.
    Lookup,
    /// The log is full, or has to be empty.
    Log,
    /// The program has changed the block.
    Changed,
    /// The tracer wants to see the system call.
    Syscall,
}

/// The program's state while a thread is at some address of translated code.
#[derive(Clone, Copy)]
pub(super) struct Point {
    /// The registers whose values are in the thread's log, and may not be in the registers.
    pub(super) borrowed: Mask,
    /// If the block is in the log, how many of its instructions have retired.
    pub(super) retired: Option<u8>,
    /// Whether the block has logged the registers from before its one instruction.
    pub(super) has_begun: bool,
    /// Whether RCX has the address after a translated SYSCALL, and should have that after the original.
    pub(super) follows_syscall: bool,
    pub(super) next: Next,
    /// What an INT3 here would mean.
    pub(super) cause: Cause,
}

impl Point {
    /// The state between two blocks.
    pub(super) fn before(next: Next) -> Self {
        Self {
            borrowed: 0,
            retired: None,
            has_begun: false,
            follows_syscall: false,
            next,
            cause: Cause::Branch,
        }
    }
}

/// A direct branch out of a block.
#[derive(Clone, Copy)]
pub(super) struct Exit {
    /// The address of its displacement of 32 bits, which is not filled in.
    pub(super) site: u64,
    pub(super) target: u64,
}

pub(super) struct Assembler {
    encoder: Encoder,
    /// The address of the next byte.
    pub(super) ip: u64,
    /// The state there. The caller changes it as the code does.
    pub(super) point: Point,
    /// An address whose state is wanted, and that state.
    sought: u64,
    pub(super) found: Option<Point>,
    pub(super) exits: Vec<Exit>,
    /// The registers that the rest of the block uses.
    pub(super) needed_later: Mask,
    /// For each stream, the borrowed register that has its cursor.
    cursors: [Register; 3],
    has_failed: bool,
}

impl Assembler {
    /// Starts code at the address `ip`, which stands for the program's at `original`.
    pub(super) fn new(ip: u64, original: u64) -> Self {
        let (mut encoder, cursors) = (Encoder::new(64), [Register::None; 3]);
        encoder.set_buffer(Vec::with_capacity(512));
        let (point, exits) = (Point::before(Next::At(original)), Vec::new());
        Self {
            encoder,
            ip,
            point,
            sought: 0,
            found: None,
            exits,
            needed_later: 0,
            cursors,
            has_failed: false,
        }
    }

    pub(super) fn seeking(self, address: u64) -> Self {
        Self { sought: address, ..self }
    }

    fn begin_instruction(&mut self) {
        if self.ip <= self.sought {
            self.found = Some(self.point);
        }
    }

    /// The code, unless some instruction had no encoding.
    pub(super) fn finish(&mut self) -> Option<Vec<u8>> {
        (!self.has_failed).then(|| self.encoder.take_buffer())
    }

    pub(super) fn bytes(&mut self, bytes: &[u8]) {
        self.begin_instruction();
        bytes.iter().for_each(|&byte| self.encoder.write_u8(byte));
        self.ip += bytes.len() as u64;
    }

    pub(super) fn emit(&mut self, instruction: Result<Instruction, IcedError>) {
        self.begin_instruction();
        match instruction.and_then(|it| self.encoder.encode(&it, self.ip)) {
            Ok(length) => self.ip += length as u64,
            Err(_) => self.has_failed = true,
        }
    }

    pub(super) fn load(&mut self, to: Register, from: MemoryOperand) {
        self.emit(Instruction::with2(Code::Mov_r64_rm64, to, from));
    }

    /// Loads 1, 2, 4 or 8 bytes, and extends them with zeros.
    pub(super) fn load_bytes(&mut self, to: Register, from: MemoryOperand, bytes: usize) {
        self.emit(match bytes {
            1 => Instruction::with2(Code::Movzx_r64_rm8, to, from),
            2 => Instruction::with2(Code::Movzx_r64_rm16, to, from),
            4 => Instruction::with2(Code::Mov_r32_rm32, to.full_register32(), from),
            _ => Instruction::with2(Code::Mov_r64_rm64, to, from),
        });
    }

    pub(super) fn store(&mut self, to: MemoryOperand, from: Register) {
        self.emit(Instruction::with2(Code::Mov_rm64_r64, to, from));
    }

    pub(super) fn lea(&mut self, to: Register, address: MemoryOperand) {
        self.emit(Instruction::with2(Code::Lea_r64_m, to, address));
    }

    pub(super) fn constant(&mut self, to: Register, value: u64) {
        self.emit(match u32::try_from(value) {
            Ok(short) => Instruction::with2(Code::Mov_r32_imm32, to.full_register32(), short),
            Err(_) => Instruction::with2(Code::Mov_r64_imm64, to, value),
        });
    }

    /// Skips so many bytes if RCX is zero. This is the one conditional jump that needs no flag.
    pub(super) fn skip_if_zero(&mut self, bytes: u8) {
        self.bytes(&[JRCXZ, bytes]);
    }

    pub(super) fn trap_unless_zero(&mut self, cause: Cause) {
        self.skip_if_zero(1);
        self.trap(&[INT3], cause);
    }

    /// The INT3 is the displacement of a NOP, so that the usual path takes no branch.
    pub(super) fn trap_if_zero(&mut self, cause: Cause) {
        self.skip_if_zero(3);
        self.trap(&[0x0F, 0x1F, 0x40, INT3], cause);
    }

    fn trap(&mut self, bytes: &[u8], cause: Cause) {
        self.point.cause = cause;
        self.bytes(bytes);
        self.point.cause = Cause::Branch;
    }

    /// A branch with this opcode to the translation of `target`. Its displacement is kept within 16 aligned
    /// bytes, so that it can be changed while a thread runs it.
    pub(super) fn exit(&mut self, opcode: &[u8], target: u64) {
        self.align_exit(opcode.len() as u64);
        self.exits.push(Exit { site: self.ip + opcode.len() as u64, target });
        self.bytes(opcode);
        self.bytes(&[0; 4]);
    }

    /// Pads, so that an exit needs no padding if its displacement starts so many bytes on.
    pub(super) fn align_exit(&mut self, distance: u64) {
        match (self.ip + distance) % 16 {
            13 => self.bytes(&[0x0F, 0x1F, 0x00]),
            14 => self.bytes(&[0x66, 0x90]),
            15 => self.bytes(&[0x90]),
            _ => {}
        }
    }

    /// Saves a register, unless that has been done, so that the added code may change it.
    pub(super) fn borrow(&mut self, register: Register) {
        if self.point.borrowed & bit(register) == 0 {
            self.store(saved(register), register);
            self.point.borrowed |= bit(register);
        }
        self.forget_cursors(bit(register));
    }

    /// Gives the program back whichever of these registers are borrowed.
    pub(super) fn restore(&mut self, registers: Mask) {
        self.forget_cursors(registers);
        for register in members(registers & self.point.borrowed) {
            self.load(register, saved(register));
            self.point.borrowed &= !bit(register);
        }
    }

    /// Borrows a register that is not to be `avoided`, and if possible one that can stay borrowed.
    pub(super) fn scratch(&mut self, avoided: Mask) -> Register {
        let cursors = self.cursors.iter().fold(0, |all, &it| all | bit(it));
        let mut choices = !(avoided | bit(Register::RSP));
        for preferred in [!cursors, !self.needed_later, self.point.borrowed] {
            choices = if choices & preferred == 0 { choices } else { choices & preferred };
        }
        // No instruction uses more than seven registers.
        let register = members(choices).next().unwrap_or(Register::None);
        self.borrow(register);
        register
    }

    /// A register that is not to be `avoided`, and has a stream's cursor.
    pub(super) fn cursor(&mut self, stream: Stream, avoided: Mask) -> Register {
        let held = self.cursors[stream as usize];
        if bit(held) & !avoided != 0 {
            return held;
        }
        let register = self.scratch(avoided);
        self.load(register, local(stream.cursor()));
        self.cursors[stream as usize] = register;
        register
    }

    fn forget_cursors(&mut self, registers: Mask) {
        self.cursors =
            self.cursors.map(|it| if bit(it) & registers == 0 { it } else { Register::None });
    }
}

/// The registers of a set, by their numbers.
pub(super) fn members(mut set: Mask) -> impl Iterator<Item = Register> {
    std::iter::from_fn(move || {
        let number = std::num::NonZero::new(set)?.trailing_zeros();
        set &= set - 1;
        Some(Register::RAX + number)
    })
}

pub(super) fn at(base: Register, displacement: i64) -> MemoryOperand {
    MemoryOperand::with_base_displ_size(base, displacement, 1)
}

/// An address in the arena.
pub(super) fn near(address: u64) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RIP, address as i64)
}

/// A place in the thread's log.
pub(super) fn local(offset: u64) -> MemoryOperand {
    indexed(offset as i64, Register::None, 1)
}

pub(super) fn indexed(offset: i64, index: Register, scale: u32) -> MemoryOperand {
    MemoryOperand::new(Register::None, index, scale, offset, 8, false, Register::GS)
}

fn saved(register: Register) -> MemoryOperand {
    local(8 * register.number() as u64)
}
