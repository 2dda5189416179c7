//! Known code. Each instruction is written down twice: as bytes for a processor, and as its effect
//! for the simulator.
//!
//! A program turns counters and recorders on and off with its own WRMSRs. So they see exactly these
//! instructions, whatever the compiler has made of the check around them.

use alloc::vec::Vec;
use pmu_sim::Branch;

/// The processor's numbers of the registers that a program may change.
pub(crate) const RAX: u8 = 0;
pub(crate) const RCX: u8 = 1;
pub(crate) const RDX: u8 = 2;
/// It holds the turns that a loop has still to make, after this one.
pub(crate) const RSI: u8 = 6;
pub(crate) const RDI: u8 = 7;

const NOP: u8 = 0x90;
/// Fills the gap that a jump goes over.
const NEVER_RUN: u8 = 0xCC;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Effect {
    /// So many instructions of equal length, which do nothing that the PMU tells apart.
    Plain(usize),
    Set(u8, u32),
    /// Reads the program's first bytes.
    Load,
    Store,
    CountDown,
    /// Goes back to this offset, if the loop has turns left.
    Repeat(usize),
    /// Goes to this offset.
    Branch(Branch, usize),
    Return,
    Wrmsr(u32, u64),
    Ptwrite(u32),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub(crate) offset: usize,
    pub(crate) length: usize,
    pub(crate) effect: Effect,
}

/// A function of the System V convention, with no arguments, that runs at any address.
#[derive(Clone, Debug)]
pub struct Program {
    code: Vec<u8>,
    steps: Vec<Step>,
}

/// A program that is being written.
pub(crate) struct Writer(Program);

impl Program {
    /// No program is longer.
    pub const MOST_BYTES: usize = 16 * 1024;

    pub(crate) fn new(write: impl FnOnce(&mut Writer) -> &mut Writer) -> Self {
        let mut writer = Writer(Self { code: Vec::new(), steps: Vec::new() });
        // `xor eax, eax` clears the overflow flag, and nothing later sets it.
        write(writer.emit(&[0x31, 0xC0], Effect::Set(RAX, 0))).emit(&[0xC3], Effect::Return);
        assert!(writer.here() <= Self::MOST_BYTES);
        writer.0
    }

    /// Its machine code. It may set the trap flag for one instruction, and expects the handler of
    /// #DB to clear that.
    pub fn code(&self) -> &[u8] {
        &self.code
    }

    /// The step that holds the byte at `offset`, and its index.
    pub(crate) fn step_at(&self, offset: usize) -> Option<(usize, Step)> {
        let index = self.steps.partition_point(|step| step.offset + step.length <= offset);
        Some((index, *self.steps.get(index)?)).filter(|(_, step)| step.offset <= offset)
    }

    /// Whether one of its branches leads from one offset to the other, and of what kind that is.
    pub(crate) fn branch(&self, from: usize, to: usize) -> Option<Branch> {
        let is_call = |(_, step): (usize, Step)| {
            matches!(step.effect, Effect::Branch(Branch::Call | Branch::IndirectCall, _))
        };
        match self.step_at(from).filter(|(_, step)| step.offset == from)?.1.effect {
            Effect::Repeat(target) if target == to => Some(Branch::Taken),
            Effect::Branch(kind, target) if target == to => Some(kind),
            Effect::Return if is_call(self.step_at(to.checked_sub(1)?)?) => Some(Branch::Return),
            _ => None,
        }
    }
}

impl Writer {
    /// The offset of the next instruction.
    pub(crate) fn here(&self) -> usize {
        self.0.code.len()
    }

    /// Notes the offset of the next instruction.
    pub(crate) fn mark(&mut self, offset: &mut usize) -> &mut Self {
        *offset = self.here();
        self
    }

    fn emit(&mut self, bytes: &[u8], effect: Effect) -> &mut Self {
        self.0.steps.push(Step { offset: self.here(), length: bytes.len(), effect });
        self.0.code.extend(bytes);
        self
    }

    /// An instruction that ends with the distance from its own end to `target`.
    fn emit_relative(&mut self, opcode: &[u8], target: usize, effect: Effect) -> &mut Self {
        let distance = target.wrapping_sub(self.here() + opcode.len() + 4) as u32;
        self.emit(&[opcode, &distance.to_le_bytes()].concat(), effect)
    }

    fn gap(&mut self) -> &mut Self {
        self.0.code.push(NEVER_RUN);
        self
    }

    /// So many NOPs of one byte.
    pub(crate) fn nops(&mut self, count: usize) -> &mut Self {
        self.emit(&alloc::vec![NOP; count], Effect::Plain(count))
    }

    /// LFENCE and PAUSE: some tens of cycles in which nothing else retires.
    pub(crate) fn dawdle(&mut self) -> &mut Self {
        self.emit(&[0x0F, 0xAE, 0xE8], Effect::Plain(1)).emit(&[0xF3, 0x90], Effect::Plain(1))
    }

    /// `mov register, value`
    pub(crate) fn set(&mut self, register: u8, value: u32) -> &mut Self {
        let opcode = [0x40 | register >> 3, 0xB8 | register & 7];
        self.emit(&[&opcode[..], &value.to_le_bytes()].concat(), Effect::Set(register, value))
    }

    /// `mov eax, [start]`
    pub(crate) fn load(&mut self) -> &mut Self {
        self.emit_relative(&[0x8B, 0x05], 0, Effect::Load)
    }

    /// `mov [rsp - 8], eax`
    pub(crate) fn store(&mut self) -> &mut Self {
        self.emit(&[0x89, 0x44, 0x24, 0xF8], Effect::Store)
    }

    /// Three moves and WRMSR.
    pub(crate) fn wrmsr(&mut self, msr: u32, value: u64) -> &mut Self {
        self.set(RCX, msr).set(RAX, value as u32).set(RDX, (value >> 32) as u32);
        self.emit(&[0x0F, 0x30], Effect::Wrmsr(msr, value))
    }

    /// A move and `ptwrite eax`.
    pub(crate) fn ptwrite(&mut self, value: u32) -> &mut Self {
        self.set(RAX, value).emit(&[0xF3, 0x0F, 0xAE, 0xE0], Effect::Ptwrite(value))
    }

    /// `pushf; or byte [rsp + 1], 1; popf; nop`, after which a single step traps.
    pub(crate) fn single_step(&mut self) -> &mut Self {
        self.emit(&[0x9C], Effect::Plain(1)).emit(&[0x80, 0x4C, 0x24, 1, 1], Effect::Plain(1));
        self.emit(&[0x9D], Effect::Plain(1)).nops(1)
    }

    /// A loop of `dec esi`, the body, and `jnz`. The body holds no loop, and is not empty, or the
    /// processor would fuse the other two.
    pub(crate) fn repeat(
        &mut self,
        turns: u32,
        body: impl FnOnce(&mut Self) -> &mut Self,
    ) -> &mut Self {
        let start = self.set(RSI, turns).here();
        body(self.emit(&[0xFF, 0xCE], Effect::CountDown));
        self.emit_relative(&[0x0F, 0x85], start, Effect::Repeat(start))
    }

    /// `jo`, which is not taken.
    pub(crate) fn not_taken(&mut self) -> &mut Self {
        let next = self.here() + 6;
        self.emit_relative(&[0x0F, 0x80], 0, Effect::Branch(Branch::NotTaken, next))
    }

    /// A direct jump over one byte.
    pub(crate) fn jump(&mut self) -> &mut Self {
        let target = self.here() + 6;
        self.emit_relative(&[0xE9], target, Effect::Branch(Branch::Jump, target)).gap()
    }

    /// `lea rax`, and a jump through that over one byte.
    pub(crate) fn indirect_jump(&mut self) -> &mut Self {
        let target = self.here() + 10;
        self.emit_relative(&[0x48, 0x8D, 0x05], target, Effect::Plain(1));
        self.emit(&[0xFF, 0xE0], Effect::Branch(Branch::IndirectJump, target)).gap()
    }

    /// A call of the body, a return, and a jump over those.
    pub(crate) fn call(&mut self, body: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let target = self.here() + 10;
        self.emit_relative(&[0xE8], target, Effect::Branch(Branch::Call, target)).function(body)
    }

    /// Like [`call`](Self::call), through RAX.
    pub(crate) fn indirect_call(&mut self, body: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let target = self.here() + 14;
        self.emit_relative(&[0x48, 0x8D, 0x05], target, Effect::Plain(1));
        self.emit(&[0xFF, 0xD0], Effect::Branch(Branch::IndirectCall, target)).function(body)
    }

    fn function(&mut self, body: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let (jump, start) = (self.0.steps.len(), self.here() + 5);
        // The jump's target is known only after the body.
        body(self.emit(&[0xE9, 0, 0, 0, 0], Effect::Plain(1))).emit(&[0xC3], Effect::Return);
        let end = self.here();
        self.0.steps[jump].effect = Effect::Branch(Branch::Jump, end);
        self.0.code[start - 4..start].copy_from_slice(&((end - start) as u32).to_le_bytes());
        self
    }

    /// Every kind of near branch, with the two calls nested. Eight are taken.
    pub(crate) fn tour(&mut self) -> &mut Self {
        self.repeat(2, |body| body.nops(1)).indirect_jump();
        self.call(|outer| outer.indirect_call(|inner| inner.not_taken()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, Register};

    #[test]
    fn a_disassembler_finds_each_step_to_be_what_the_simulator_is_told() {
        let program = Program::new(|code| {
            code.tour().jump().nops(3).dawdle().set(11, 7).load().store();
            code.wrmsr(0x38F, 1 << 32).ptwrite(5).single_step()
        });
        let mut loaded_address = 0;
        for &Step { offset, length, effect } in &program.steps {
            let bytes = &program.code[offset..offset + length];
            let decoder = Decoder::with_ip(64, bytes, offset as u64, DecoderOptions::NONE);
            let all: Vec<_> = decoder.into_iter().collect();
            let (it, flow) = (all[0], all[0].flow_control());
            let goes_to = |target: usize| it.near_branch64() == target as u64;
            assert_eq!(all.len(), if let Effect::Plain(count) = effect { count } else { 1 });
            let agrees = match effect {
                Effect::Plain(_) => all.iter().all(|it| it.flow_control() == FlowControl::Next),
                Effect::Set(register, value) => {
                    it.op0_register().number() == register.into() && it.immediate32() == value
                }
                Effect::Load => it.is_ip_rel_memory_operand() && it.ip_rel_memory_address() == 0,
                Effect::Store => it.memory_base() == Register::RSP,
                Effect::CountDown => {
                    (it.mnemonic(), it.op0_register()) == (Mnemonic::Dec, Register::ESI)
                }
                Effect::Repeat(target) => it.mnemonic() == Mnemonic::Jne && goes_to(target),
                Effect::Branch(Branch::Jump, target) => it.is_jmp_near() && goes_to(target),
                Effect::Branch(Branch::Call, target) => it.is_call_near() && goes_to(target),
                Effect::Branch(Branch::IndirectJump, target) => {
                    flow == FlowControl::IndirectBranch && loaded_address == target as u64
                }
                Effect::Branch(Branch::IndirectCall, target) => {
                    flow == FlowControl::IndirectCall && loaded_address == target as u64
                }
                Effect::Branch(_, next) => it.mnemonic() == Mnemonic::Jo && next == offset + length,
                Effect::Return => flow == FlowControl::Return,
                Effect::Wrmsr(..) => it.mnemonic() == Mnemonic::Wrmsr,
                Effect::Ptwrite(_) => it.mnemonic() == Mnemonic::Ptwrite,
            };
            assert!(agrees, "{effect:?} at {offset} is {:?}", it.code());
            loaded_address = it.ip_rel_memory_address();
        }
    }
}
