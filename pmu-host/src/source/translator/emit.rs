//! The translation of one block.
//!
//! Each instruction changes the program's state with the last thing that its code does. So after a fault
//! anywhere in that code, the original instruction can be run again.

use super::arena::{Arena, LANDINGS, LOOKUP, Stream, local as offset};
use super::assembler::{Assembler, Cause, JMP, Next, at, indexed, local, members, near};
use super::plan::{Kind, Mask, Plan, Step, bit};
use super::syscalls::Watched;
use iced_x86::Register::{self, RAX, RCX, RSP};
use iced_x86::{Code, CodeSize, FlowControl, Instruction, MemoryOperand, OpKind, UsedMemory};

const ALL: Mask = Mask::MAX;
/// The registers that stay borrowed from an indirect branch to its landing.
pub(super) const IN_LOOKUP: Mask = 0b11;

/// Translates a block with this `number`. The same arguments give the same code.
pub(super) fn block(
    plan: &Plan,
    number: u32,
    asm: Assembler,
    arena: &Arena,
    watched: &Watched,
) -> Assembler {
    let words = [1, plan.data_words(), plan.undo_words()].map(|count| count as i64);
    let mut emitter = Emitter { asm, plan, arena, next_words: words.map(|count| -count) };
    emitter.asm.needed_later = uses_of(&plan.steps);
    // This instruction is longer than the jump that may replace it.
    emitter.asm.borrow(RCX);
    if plan.is_checked {
        emitter.compare_code();
    }
    if plan.kind == Kind::Syscall {
        emitter.asm.restore(!bit(RCX));
        watched.emit_filter(&mut emitter.asm, arena.base);
    }
    emitter.begin(number, words);
    (0..plan.steps.len()).for_each(|index| emitter.step(index));
    emitter.asm
}

/// Code for `address` that goes to `entry` if an indirect branch's target is `ip`, and otherwise to the `next`
/// landing of its chain.
pub(super) fn landing(address: u64, ip: u64, entry: u64, next: u64) -> Option<Vec<u8>> {
    let mut asm = Assembler::new(address, ip);
    asm.point.borrowed = IN_LOOKUP;
    asm.load(RAX, local(offset::TARGET));
    asm.constant(RCX, ip.wrapping_neg());
    asm.lea(RCX, MemoryOperand::with_base_index(RCX, RAX));
    asm.skip_if_zero(5);
    asm.emit(Instruction::with_branch(Code::Jmp_rel32_64, next));
    asm.restore(IN_LOOKUP);
    asm.emit(Instruction::with_branch(Code::Jmp_rel32_64, entry));
    asm.finish()
}

fn uses_of(steps: &[Step]) -> Mask {
    steps.iter().fold(0, |all, step| all | step.uses)
}

struct Emitter<'a> {
    asm: Assembler,
    plan: &'a Plan,
    arena: &'a Arena,
    /// For each stream, the index of the next entry from its cursor, which is already past the whole block.
    next_words: [i64; 3],
}

impl Emitter<'_> {
    /// Traps unless the program still has the code that was translated. It reads no byte outside that.
    fn compare_code(&mut self) {
        let (asm, bytes) = (&mut self.asm, &self.plan.bytes);
        let code = asm.scratch(bit(RCX));
        let negated = asm.scratch(bit(RCX) | bit(code));
        asm.constant(code, self.plan.ip);
        let size = 1 << bytes.len().min(8).ilog2();
        for start in (0..bytes.len()).step_by(size).map(|start| start.min(bytes.len() - size)) {
            let mut expected = [0; 8];
            expected[..size].copy_from_slice(&bytes[start..][..size]);
            asm.load_bytes(RCX, at(code, start as i64), size);
            asm.constant(negated, u64::from_le_bytes(expected).wrapping_neg());
            asm.lea(RCX, MemoryOperand::with_base_index(RCX, negated));
            asm.trap_unless_zero(Cause::Changed);
        }
    }

    /// Traps unless the log has room, logs the block's number, and reserves its other `words`.
    fn begin(&mut self, number: u32, words: [i64; 3]) {
        let (asm, detail, blocks) = (&mut self.asm, self.arena.detail, Stream::Blocks);
        let others =
            || [Stream::Data, Stream::Undo].into_iter().filter(|&it| words[it as usize] != 0);
        for stream in others() {
            // Bits 16 to 31 of a cursor are zero only once it has passed the end.
            asm.load_bytes(RCX, local(stream.cursor() + 2), 2);
            asm.trap_if_zero(Cause::Log);
        }
        if self.plan.needs_empty_log {
            asm.load(RCX, local(blocks.cursor()));
            asm.lea(RCX, at(RCX, blocks.length(detail) as i64));
            asm.trap_unless_zero(Cause::Log);
        }
        asm.load(RCX, local(blocks.cursor()));
        asm.trap_if_zero(Cause::Log);
        asm.emit(Instruction::with2(
            Code::Mov_rm32_imm32,
            indexed(blocks.end(detail) as i64, RCX, 4),
            number,
        ));
        asm.lea(RCX, at(RCX, 1));
        asm.store(local(blocks.cursor()), RCX);
        asm.point.retired = Some(0);
        for stream in others() {
            let cursor = asm.cursor(stream, self.plan.steps[0].uses);
            asm.lea(cursor, at(cursor, words[stream as usize]));
            asm.store(local(stream.cursor()), cursor);
        }
    }

    fn step(&mut self, index: usize) {
        let (plan, step) = (self.plan, &self.plan.steps[index]);
        self.asm.needed_later = uses_of(&plan.steps[index..]);
        self.asm.restore(step.uses);
        self.log_accesses(step, index);
        self.log_overwritten(step);
        self.log_registers(step);
        self.asm.point.has_begun = true;
        let (decoded, following) = (&step.decoded, Next::At(step.decoded.next_ip()));
        match plan.kind {
            Kind::Syscall => {
                self.asm.restore(ALL);
                self.asm.bytes(&plan.bytes);
                self.retire(following);
                self.asm.point.follows_syscall = true;
                self.asm.constant(RCX, decoded.next_ip());
                self.asm.point.follows_syscall = false;
            }
            Kind::Ptwrite => {
                let value = self.asm.scratch(step.uses);
                self.load_operand(value, decoded, decoded.code() == Code::Ptwrite_rm64);
                self.log(Stream::Data, value, step.uses);
                self.retire(following);
            }
            _ if decoded.flow_control() != FlowControl::Next => return self.branch(step),
            _ => {
                self.copy(step);
                self.retire(following);
                self.log_registers(step);
            }
        }
        if index + 1 == plan.steps.len() {
            self.go_to(decoded.next_ip());
        }
    }

    /// From here on one more instruction has retired.
    fn retire(&mut self, next: Next) {
        let point = &mut self.asm.point;
        (point.retired, point.next) = (point.retired.map(|count| count + 1), next);
    }

    fn copy(&mut self, step: &Step) {
        let mut decoded = step.decoded;
        if !decoded.is_ip_rel_memory_operand() {
            let start = (decoded.ip() - self.plan.ip) as usize;
            return self.asm.bytes(&self.plan.bytes[start..][..decoded.len()]);
        } else if decoded.code() == Code::Lea_r64_m {
            return self.asm.constant(decoded.op0_register(), decoded.ip_rel_memory_address());
        }
        // An instruction with AH, CH, DH or BH cannot name R8 to R15.
        let is_high_byte =
            |operand| (Register::AH..=Register::BH).contains(&decoded.op_register(operand));
        let avoided = if (0..decoded.op_count()).any(is_high_byte) { 0xFF00 } else { 0 };
        let base = self.asm.scratch(step.uses | avoided);
        self.asm.constant(base, decoded.ip_rel_memory_address());
        decoded.set_memory_base(base);
        decoded.set_memory_displacement64(0);
        decoded.set_memory_displ_size(1);
        self.asm.emit(Ok(decoded));
    }

    /// Loads an instruction's only operand, which has 64 bits if it `is_wide`, and otherwise 32.
    fn load_operand(&mut self, to: Register, decoded: &Instruction, is_wide: bool) {
        let (code, narrowed) = if is_wide {
            (Code::Mov_r64_rm64, to)
        } else {
            (Code::Mov_r32_rm32, to.full_register32())
        };
        if decoded.op0_kind() == OpKind::Register {
            return self.asm.emit(Instruction::with2(code, narrowed, decoded.op0_register()));
        }
        let mut operand = MemoryOperand::new(
            decoded.memory_base(),
            decoded.memory_index(),
            decoded.memory_index_scale(),
            decoded.memory_displacement64() as i64,
            decoded.memory_displ_size(),
            false,
            Register::None,
        );
        if decoded.is_ip_rel_memory_operand() {
            self.asm.constant(to, decoded.ip_rel_memory_address());
            operand = at(to, 0);
        }
        if decoded.segment_prefix() == Register::FS {
            operand.segment_prefix = Register::FS;
        }
        self.asm.emit(Instruction::with2(code, narrowed, operand));
    }

    fn branch(&mut self, step: &Step) {
        let (decoded, target) = (&step.decoded, step.decoded.near_branch_target());
        match decoded.flow_control() {
            FlowControl::ConditionalBranch if decoded.is_jcc_short_or_near() => {
                self.asm.restore(ALL);
                self.asm.exit(&[0x0F, 0x7F + decoded.condition_code() as u8], target);
                self.retire(Next::At(decoded.next_ip()));
                self.go_to(decoded.next_ip());
            }
            // LOOP and JRCXZ have only short forms, which here skip the jump for the other case.
            FlowControl::ConditionalBranch => {
                self.asm.restore(ALL);
                let bytes = &self.plan.bytes
                    [self.plan.bytes.len() - decoded.len()..self.plan.bytes.len() - 1];
                self.asm.align_exit(decoded.len() as u64 + 1);
                self.asm.bytes(&[bytes, &[5]].concat());
                self.retire(Next::At(decoded.next_ip()));
                self.asm.exit(&[JMP], decoded.next_ip());
                self.asm.point.next = Next::At(target);
                self.go_to(target);
            }
            FlowControl::UnconditionalBranch | FlowControl::Call => {
                if decoded.is_call_near() {
                    self.push(decoded.next_ip(), 0);
                }
                self.retire(Next::At(target));
                self.go_to(target);
            }
            flow => {
                self.asm.restore(!IN_LOOKUP);
                self.asm.borrow(RAX);
                if flow == FlowControl::Return {
                    self.asm.load(RAX, at(RSP, 0));
                    self.asm.lea(RSP, at(RSP, decoded.stack_pointer_increment().into()));
                } else {
                    self.load_operand(RAX, decoded, true);
                }
                if flow == FlowControl::IndirectCall {
                    self.push(decoded.next_ip(), !bit(RCX));
                }
                self.retire(Next::InRax);
                self.look_up();
            }
        }
    }

    fn push(&mut self, value: u64, avoided: Mask) {
        if let Ok(short) = i32::try_from(value) {
            return self.asm.emit(Instruction::with1(Code::Pushq_imm32, short));
        }
        let register = self.asm.scratch(avoided);
        self.asm.constant(register, value);
        self.asm.emit(Instruction::with1(Code::Push_r64, register));
    }

    fn go_to(&mut self, target: u64) {
        self.asm.restore(ALL);
        self.asm.exit(&[JMP], target);
    }

    /// Goes to the first landing for the address in RAX. Each branch has its own copy of this code, so that the
    /// host predicts each on its own.
    fn look_up(&mut self) {
        let asm = &mut self.asm;
        asm.borrow(RCX);
        asm.store(local(offset::TARGET), RAX);
        asm.point.next = Next::InTarget;
        asm.emit(Instruction::with2(Code::Movzx_r32_rm16, Register::EAX, Register::AX));
        asm.lea(RCX, near(self.arena.base + LOOKUP));
        asm.load_bytes(RAX, MemoryOperand::with_base_index_scale(RCX, RAX, 4), 4);
        let distance = (LANDINGS - LOOKUP) as i64;
        asm.lea(RAX, MemoryOperand::with_base_index_scale_displ_size(RCX, RAX, 1, distance, 1));
        asm.emit(Instruction::with1(Code::Jmp_rm64, RAX));
    }

    /// Appends a register to a stream, and returns the place of that entry.
    fn log(&mut self, stream: Stream, value: Register, avoided: Mask) -> MemoryOperand {
        let cursor = self.asm.cursor(stream, avoided | bit(value));
        let next = &mut self.next_words[stream as usize];
        let place = indexed(stream.end(self.arena.detail) as i64 + 8 * *next, cursor, 8);
        *next += 1;
        self.asm.store(place, value);
        place
    }

    fn log_registers(&mut self, step: &Step) {
        for &register in self.plan.kind.logged_registers() {
            self.asm.restore(bit(register));
            self.log(Stream::Data, register, step.uses);
        }
    }

    fn log_accesses(&mut self, step: &Step, index: usize) {
        for (memory, access) in &step.accesses {
            let address = self.address_of(memory, step.uses);
            let mut place = self.log(Stream::Data, address, step.uses);
            place.displacement += 6;
            let upper = (access.by_instruction(index).to_bits() >> 48) as u32;
            self.asm.emit(Instruction::with2(Code::Mov_rm16_imm16, place, upper));
        }
    }

    fn log_overwritten(&mut self, step: &Step) {
        let overwritten = step.logged;
        members(overwritten.registers)
            .for_each(|register| _ = self.log(Stream::Undo, register, step.uses));
        if let Some(memory) = &step.store {
            let address = self.address_of(memory, step.uses);
            let avoided = step.uses | bit(address);
            self.log(Stream::Undo, address, avoided);
            let value = self.asm.scratch(avoided);
            for start in (0..overwritten.bytes).step_by(8) {
                self.asm.load_bytes(value, at(address, start.into()), overwritten.bytes.into());
                self.log(Stream::Undo, value, avoided);
            }
        }
        if overwritten.flags {
            self.asm.borrow(RAX);
            self.asm.emit(Ok(Instruction::with(Code::Lahf)));
            self.asm.emit(Instruction::with1(Code::Seto_rm8, Register::AL));
            self.log(Stream::Undo, RAX, step.uses);
            self.asm.restore(step.uses);
        }
    }

    /// A register that has the linear address of an operand.
    fn address_of(&mut self, memory: &UsedMemory, avoided: Mask) -> Register {
        let (base, index, displacement) = (memory.base(), memory.index(), memory.displacement());
        let is_short = memory.address_size() == CodeSize::Code32;
        let (has_segment, is_absolute) =
            (memory.segment() == Register::FS, bit(base) | bit(index) == 0);
        if base.is_gpr64() && index == Register::None && displacement == 0 && !has_segment {
            return base;
        }
        let address = self.asm.scratch(avoided);
        if is_absolute {
            self.asm.constant(address, displacement);
        } else {
            let size = if is_short {
                4
            } else if base == Register::None {
                8
            } else {
                1
            };
            let displacement =
                if is_short { (displacement as i32).into() } else { displacement as i64 };
            let operand = MemoryOperand::with_base_index_scale_displ_size(
                base,
                index,
                memory.scale(),
                displacement,
                size,
            );
            self.asm.lea(address, operand);
        }
        if has_segment {
            let segment = self.asm.scratch(avoided | bit(address));
            self.asm.load(segment, local(offset::FS_BASE));
            self.asm.lea(address, MemoryOperand::with_base_index(address, segment));
        }
        address
    }
}
