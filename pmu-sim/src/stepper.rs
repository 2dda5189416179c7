//! From single steps through machine code to retired instructions.

use crate::access::Access;
use crate::decode::{self, classify};
use crate::instruction::{Branch, Instruction};
use core::fmt;
use iced_x86::{Decoder, DecoderError, DecoderOptions, InstructionInfoFactory, Mnemonic, Register};
use pmu_core::Ring;

const LONGEST_INSTRUCTION: usize = 15;
const PAGE: u64 = 4096;
/// Only ENTER makes more.
const MOST_ACCESSES: usize = 8;

/// Follows one thread of 64-bit code that stops before each instruction.
///
/// Only at the next stop is it known whether an instruction has retired and where it led. So each
/// stop first asks what has [`retired`](Self::retired), and then says what comes next with
/// [`stop_at`](Self::stop_at). After [`new`](Self::new), nothing allocates.
pub struct Stepper {
    pending: Option<Pending>,
    factory: InstructionInfoFactory,
    accesses: [Access; MOST_ACCESSES],
}

impl fmt::Debug for Stepper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stepper").field("pending", &self.pending()).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy)]
struct Pending {
    /// As it would retire if it fell through.
    instruction: Instruction,
    /// A repeated string instruction stops at each iteration, and retires once.
    repeats: bool,
    decoded: iced_x86::Instruction,
    bytes: [u8; LONGEST_INSTRUCTION],
}

impl Stepper {
    /// A stepper with no instruction pending.
    pub fn new() -> Self {
        let mut stepper = Self {
            pending: None,
            factory: InstructionInfoFactory::new(),
            accesses: Default::default(),
        };
        // The decoder builds its tables at first use, which must not be in a signal handler.
        stepper.stop_at(0, Ring::User, 0, |_, bytes| bytes.fill(0x90));
        stepper.abandon();
        stepper
    }

    /// The instruction that retired on the way to `ip`, if one did.
    pub fn retired(&mut self, ip: u64) -> Option<Instruction> {
        let Pending { mut instruction, .. } =
            self.pending.take_if(|pending| !pending.repeats || pending.instruction.ip != ip)?;
        if instruction.branch == Some(Branch::NotTaken) && instruction.next_ip != ip {
            instruction.branch = Some(Branch::Taken);
        }
        instruction.next_ip = ip;
        Some(instruction)
    }

    /// Decodes the instruction that is about to run. `fetch` fills a buffer from an address, and is
    /// asked for a second page only if the instruction reaches into it. `rcx` tells whether a
    /// repeated instruction touches memory at all.
    pub fn stop_at(
        &mut self,
        ip: u64,
        ring: Ring,
        rcx: u64,
        mut fetch: impl FnMut(u64, &mut [u8]),
    ) {
        if self.pending.is_some_and(|pending| pending.repeats && pending.instruction.ip == ip) {
            return;
        }
        let mut bytes = [0; LONGEST_INSTRUCTION];
        let in_page = LONGEST_INSTRUCTION.min((PAGE - ip % PAGE) as usize);
        fetch(ip, &mut bytes[..in_page]);
        let mut decoder = Decoder::with_ip(64, &bytes[..in_page], ip, DecoderOptions::NONE);
        let mut decoded = decoder.decode();
        if decoder.last_error() == DecoderError::NoMoreBytes {
            fetch(ip.wrapping_add(in_page as u64), &mut bytes[in_page..]);
            decoded = Decoder::with_ip(64, &bytes, ip, DecoderOptions::NONE).decode();
        }
        let repeats = decode::repeats(&decoded);
        let mut instruction = classify(&mut self.factory, &decoded, ring);
        if repeats && rcx == 0 {
            (instruction.loads, instruction.stores) = (false, false);
        }
        self.pending = Some(Pending { instruction, repeats, decoded, bytes });
    }

    /// The accesses that the pending instruction, or this iteration of it, is about to make. `general`
    /// is in the processor's order: RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, and R8 to R15. Gathers
    /// and scatters are left out.
    #[doc(hidden)]
    pub fn accesses(&mut self, general: &[u64; 16], fs_base: u64, gs_base: u64) -> &[Access] {
        let Some(Pending { repeats, decoded, .. }) = &self.pending else { return &[] };
        if *repeats && general[1] == 0 {
            return &[];
        }
        let value = |register: Register, _, _| match register {
            Register::FS => Some(fs_base),
            Register::GS => Some(gs_base),
            _ if register.is_segment_register() => Some(0),
            _ if register.is_gpr() => {
                let full = general.get(register.full_register().number())?;
                Some(full & u64::MAX >> (64 - 8 * register.size()))
            }
            _ => None,
        };
        let (used, mut made) = (decode::used_memory(&mut self.factory, decoded), 0);
        for (memory, access) in decode::accesses_of(decoded, used) {
            if let Some(address) = memory.virtual_address(0, value)
                && let Some(room) = self.accesses.get_mut(made)
            {
                (*room, made) = (access.at(address), made + 1);
            }
        }
        &self.accesses[..made]
    }

    /// The instruction that is about to run, as it would retire if it fell through.
    #[doc(hidden)]
    pub fn pending(&self) -> Option<Instruction> {
        self.pending.map(|pending| pending.instruction)
    }

    /// The same, as the decoder has it.
    #[doc(hidden)]
    pub fn decoded(&self) -> Option<&iced_x86::Instruction> {
        self.pending.as_ref().map(|pending| &pending.decoded)
    }

    /// Its bytes.
    #[doc(hidden)]
    pub fn pending_code(&self) -> &[u8] {
        self.pending.as_ref().map_or(&[], |pending| &pending.bytes[..pending.decoded.len()])
    }

    /// If the instruction that is about to run is PTWRITE, which few hosts have, takes its operand
    /// and returns the address at which to go on without running it. `read` fills a buffer from
    /// memory, and says whether it could. The other arguments are those of [`accesses`](Self::accesses).
    #[doc(hidden)]
    pub fn emulate_ptwrite(
        &mut self,
        general: &[u64; 16],
        [fs_base, gs_base]: [u64; 2],
        read: impl FnOnce(u64, &mut [u8]) -> bool,
    ) -> Option<u64> {
        let decoded =
            self.pending.map(|it| it.decoded).filter(|it| it.mnemonic() == Mnemonic::Ptwrite)?;
        let (register, mut bytes) = (decoded.op0_register(), [0; 8]);
        let size = register.size().max(decoded.memory_size().size()).min(8);
        match self.accesses(general, fs_base, gs_base).first() {
            Some(access) => read(access.canonical_address(), &mut bytes[..size]).then_some(())?,
            None => bytes = general.get(register.full_register().number())?.to_le_bytes(),
        }
        let (instruction, value) =
            (&mut self.pending.as_mut()?.instruction, u64::from_le_bytes(bytes));
        *instruction = if size == 8 {
            instruction.ptwrite(value)
        } else {
            instruction.ptwrite_32(value as u32)
        };
        Some(instruction.next_ip)
    }

    /// Whether the instruction that is about to run is SYSCALL.
    #[doc(hidden)]
    pub fn is_at_syscall(&self) -> bool {
        self.pending.is_some_and(|pending| pending.decoded.mnemonic() == Mnemonic::Syscall)
    }

    /// Forgets the pending instruction, which faulted or was interrupted and so did not retire.
    pub fn abandon(&mut self) {
        self.pending = None;
    }
}

impl Default for Stepper {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stop(stepper: &mut Stepper, ip: u64, rcx: u64, code: &[u8]) {
        stepper.stop_at(ip, Ring::User, rcx, |address, bytes| {
            let offset = (address - ip) as usize;
            assert!(offset < code.len(), "read a page that the instruction does not reach");
            bytes.iter_mut().zip(&code[offset..]).for_each(|(to, from)| *to = *from);
        });
    }

    #[test]
    fn instructions_are_classified() {
        use Branch::*;
        for (code, next, expected) in [
            (&[0x48, 0x8D, 0x03][..], 3, (None, false, false)), // lea rax, [rbx]
            (&[0x0F, 0x1F, 0x00], 3, (None, false, false)),     // nop [rax]
            (&[0x48, 0x8B, 0x03], 3, (None, true, false)),      // mov rax, [rbx]
            (&[0x48, 0x01, 0x03], 3, (None, true, true)),       // add [rbx], rax
            (&[0x50], 1, (None, false, true)),                  // push rax
            (&[0x75, 0x10], 2, (Some(NotTaken), false, false)),
            (&[0x75, 0x10], 0x12, (Some(Taken), false, false)),
            (&[0xEB, 0xFE], 0, (Some(Jump), false, false)),
            (&[0xFF, 0x13], 9, (Some(IndirectCall), true, true)),
            (&[0xC3], 9, (Some(Return), true, false)),
            (&[0x0F, 0x05], 2, (Some(Far), false, false)),
        ] {
            // Each ends at the end of a page, and all but the shortest also straddle one.
            for ip in [PAGE - code.len() as u64, PAGE - 1] {
                let mut stepper = Stepper::new();
                stop(&mut stepper, ip, 0, code);
                let retired = stepper.retired(ip + next).unwrap();
                assert_eq!((retired.branch, retired.loads, retired.stores), expected, "{code:x?}");
            }
        }
    }

    #[test]
    fn a_repeated_instruction_retires_once_and_with_no_turns_touches_nothing() {
        for turns in [0, 3] {
            let mut stepper = Stepper::new();
            stop(&mut stepper, 0x100, turns, &[0xF3, 0xA4]);
            for left in (0..turns).rev() {
                assert_eq!(stepper.retired(0x100), None);
                stop(&mut stepper, 0x100, left, &[0xF3, 0xA4]);
            }
            let retired = stepper.retired(0x102).unwrap();
            assert_eq!((retired.loads, retired.stores), (turns > 0, turns > 0));
        }
    }
}
