//! The seccomp filters that a program has installed. One could kill it for a system call of the tracer's, so
//! each such call is tried on them first.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD,
    BPF_RET, SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW, SECCOMP_RET_LOG,
};
use std::rc::Rc;

const AUDIT_ARCH_X86_64: u64 = 0xC000_003E;

/// Each is a program of classic BPF. One that is empty allows nothing.
#[derive(Clone, Default)]
pub(super) struct Filters(Vec<Rc<[u8]>>);

impl Filters {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, program: &[u8]) {
        self.0.push(program.into());
    }

    /// `ip` is the address after the SYSCALL.
    pub(super) fn allow(&self, number: i64, arguments: [u64; 6], ip: u64) -> bool {
        let words = [AUDIT_ARCH_X86_64 << 32 | number as u64, ip].into_iter().chain(arguments);
        let data = Vec::from_iter(words.flat_map(|word| [word as u32, (word >> 32) as u32]));
        let action = |program| verdict(program, &data).map(|it| it & SECCOMP_RET_ACTION_FULL);
        self.0
            .iter()
            .all(|program| matches!(action(program), Some(SECCOMP_RET_ALLOW | SECCOMP_RET_LOG)))
    }
}

/// There is none if the program has other instructions than those that libseccomp writes.
fn verdict(program: &[u8], data: &[u32]) -> Option<u32> {
    let (mut rest, mut accumulator) = (program.as_chunks::<8>().0, 0);
    loop {
        let &[low, high, if_true, if_false, constant @ ..] = rest.split_off_first()?;
        let (code, constant) =
            (u32::from(u16::from_le_bytes([low, high])), u32::from_le_bytes(constant));
        let choose = |holds| u32::from(if holds { if_true } else { if_false });
        let mut skipped = 0;
        match (code & 7, code & !7) {
            (BPF_RET, 0) => return Some(constant),
            (BPF_LD, BPF_ABS) => accumulator = *data.get(constant as usize / 4)?,
            (BPF_ALU, BPF_AND) => accumulator &= constant,
            (BPF_JMP, BPF_JA) => skipped = constant,
            (BPF_JMP, BPF_JEQ) => skipped = choose(accumulator == constant),
            (BPF_JMP, BPF_JGT) => skipped = choose(accumulator > constant),
            (BPF_JMP, BPF_JGE) => skipped = choose(accumulator >= constant),
            (BPF_JMP, BPF_JSET) => skipped = choose(accumulator & constant != 0),
            _ => return None,
        }
        rest = rest.get(skipped as usize..)?;
    }
}
