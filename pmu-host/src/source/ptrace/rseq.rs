//! Restartable sequences.
//!
//! Linux aborts such a critical section if its thread is preempted there. It would never see one in translated
//! code, and would abort a stepped one at every step. So the tracer takes the section over. It steps one thread
//! at a time through any section, which keeps them apart at least as well, and aborts one only for a signal.

use iced_x86::{Code, Instruction, OpKind};
use std::ops::Range;

/// The offset in a thread's `struct rseq` of its pointer to a section's descriptor.
pub(super) const DESCRIPTOR_POINTER: u64 = 8;
/// The size of `struct rseq_cs`, and its alignment.
const DESCRIPTOR_BYTES: usize = 32;
/// A section starts soon after the code that names its descriptor, and is short.
const NEAR: u64 = 4096;

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Section {
    pub(super) addresses: Range<u64>,
    pub(super) abort_ip: u64,
    /// The word before its abort handler.
    signature: u32,
}

/// The critical sections that have been found in an address space.
#[derive(Clone, Default)]
pub(super) struct Sections {
    /// The word that must come before each abort handler, once a thread has registered.
    pub(super) signature: Option<u32>,
    known: Vec<Section>,
}

impl Sections {
    pub(super) fn holding(&self, ip: u64) -> Option<&Section> {
        self.known
            .iter()
            .find(|it| it.addresses.contains(&ip) && Some(it.signature) == self.signature)
    }

    /// Whether some section would hold `ip`, if a thread were to register its signature.
    pub(super) fn may_hold(&self, ip: u64) -> bool {
        self.known.iter().any(|section| section.addresses.contains(&ip))
    }

    pub(super) fn forget(&mut self, addresses: &Range<u64>) {
        self.known.retain(|section| !addresses.contains(&section.addresses.start));
    }

    /// Notes the section whose descriptor an instruction takes the address of, if it does.
    pub(super) fn discover(
        &mut self,
        instruction: &Instruction,
        read: impl Fn(u64, &mut [u8]) -> usize,
    ) {
        let found = named_by(instruction, read);
        self.known.extend(found.filter(|section| !self.known.contains(section)));
    }
}

fn named_by(instruction: &Instruction, read: impl Fn(u64, &mut [u8]) -> usize) -> Option<Section> {
    let address = match (instruction.code(), instruction.op1_kind()) {
        (Code::Lea_r64_m, _) if instruction.is_ip_rel_memory_operand() => {
            instruction.ip_rel_memory_address()
        }
        (Code::Mov_r32_imm32 | Code::Mov_r64_imm64, _)
        | (Code::Mov_rm64_imm32, OpKind::Immediate32to64) => instruction.immediate(1),
        _ => return None,
    };
    let (mut descriptor, mut before_abort) = ([0; DESCRIPTOR_BYTES], [0; 4]);
    if address < NEAR
        || !address.is_multiple_of(DESCRIPTOR_BYTES as u64)
        || read(address, &mut descriptor) == 0
    {
        return None;
    }
    let [version, start, length, abort_ip] =
        std::array::from_fn(|it| u64::from_le_bytes(descriptor.as_chunks().0[it]));
    let is_plausible =
        version as u32 == 0 && start.wrapping_sub(instruction.next_ip()) < NEAR && length < NEAR;
    (is_plausible && read(abort_ip.wrapping_sub(4), &mut before_abort) == 4).then(|| Section {
        addresses: start..start + length,
        abort_ip,
        signature: u32::from_le_bytes(before_abort),
    })
}
