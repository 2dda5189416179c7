//! Taking a CPU over, through the state that system-management mode (SMM) saves.
//!
//! A CPU is outside SVM after a reset or an INIT. The host sends it an SMI, whose handler only returns. Just
//! before that RSM, the host moves the saved state into the VMCB and puts the monitor's own in its place. So
//! the CPU comes out of SMM in the monitor, which enters the guest where the SMI stopped it.

use super::cpu::MonitorCpu;
use super::image::CODE_SELECTOR;
use super::layout::{self, HOME, SVME, code, per_cpu, smm, vmcb};

/// Offsets in AMD's 64-bit layout, which QEMU uses. ES, CS, SS and DS come first, as in the VMCB.
const SEGMENTS: usize = 0;
const GDTR: usize = 0x60;
const IDTR: usize = 0x80;
const EFER: usize = 0xD0;
/// The high half is the layout's revision.
const REVISION: usize = 0xF8;
const SMBASE: usize = 0x100;
const CR4: usize = 0x148;
const CR3: usize = 0x150;
const CR0: usize = 0x158;
const DR7: usize = 0x160;
const DR6: usize = 0x168;
const RFLAGS: usize = 0x170;
const RIP: usize = 0x178;
/// The other general registers are below it, in the processor's order.
const RAX: usize = 0x1F8;
const RSP: usize = RAX - 4 * 8;

/// The state that an SMI has saved.
#[derive(Clone)]
pub struct SavedState(pub [u8; 0x200]);

impl SavedState {
    fn word(&self, offset: usize) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[offset / 8])
    }

    /// QEMU writes only the low half of some fields.
    fn half(&self, offset: usize) -> u64 {
        self.word(offset) & 0xFFFF_FFFF
    }

    fn set(&mut self, offset: usize, value: u64) {
        self.0.as_chunks_mut().0[offset / 8] = value.to_le_bytes();
    }

    /// A segment as the VMCB has it, which is without the four bits that split its attributes here.
    fn segment(&self, offset: usize) -> [u64; 2] {
        let fields = self.word(offset);
        [fields & !0xFF00_0000 | fields >> 4 & 0x0F00_0000, self.word(offset + 8)]
    }

    /// Memory in which no SMI has saved anything yet.
    pub const BLANK: Self = Self([0; _]);

    /// Whether an SMI has been saved over [`BLANK`](Self::BLANK), or over a state that was taken over.
    pub fn is_new(&self) -> bool {
        self.word(REVISION) != 0 && !self.is_of_monitor()
    }

    /// Whether the SMI stopped the monitor, which was taking it after the exit that it had caused.
    fn is_of_monitor(&self) -> bool {
        self.word(CR3) == HOME + layout::PML4 && self.word(EFER) & SVME != 0
    }
}

impl MonitorCpu<'_> {
    fn smbase(self) -> u64 {
        self.number * smm::STRIDE
    }

    /// The state of any SMI but the CPU's first, which is saved in the guest's memory.
    pub fn saved_state(self) -> SavedState {
        SavedState(self.monitor.get(self.smbase() + smm::STATE))
    }

    /// Replaces the [`saved_state`](Self::saved_state).
    pub fn set_saved_state(self, state: &SavedState) {
        self.monitor.set(self.smbase() + smm::STATE, state.0);
    }

    /// Makes `state` the guest's, and changes it to that with which the monitor starts.
    pub fn take_over(self, state: &mut SavedState, apic_id: u32) {
        self.clear(apic_id);
        for segment in 0..4 {
            self.set_field(vmcb::ES + 16 * segment as u64, state.segment(SEGMENTS + 16 * segment));
        }
        for (field, offset) in [(vmcb::GDTR, GDTR), (vmcb::IDTR, IDTR)] {
            self.set_field(field, [state.word(offset) & !0xFFFF_FFFF, state.word(offset + 8)]);
        }
        for (field, offset) in [(vmcb::EFER, EFER), (vmcb::CR3, CR3), (vmcb::RIP, RIP)] {
            self.set_field(field, state.word(offset));
        }
        let halves = [(vmcb::CR0, CR0), (vmcb::CR4, CR4), (vmcb::DR6, DR6), (vmcb::DR7, DR7)];
        for (field, offset) in halves.into_iter().chain([(vmcb::RFLAGS, RFLAGS)]) {
            self.set_field(field, state.half(offset));
        }
        self.set_general(std::array::from_fn(|number| state.word(RAX - 8 * number)));

        const LONG_MODE: u64 = 0x500;
        const PAE: u64 = 0x20;
        const PAGING_AND_PROTECTION: u64 = 0x8000_0011;
        const LONG_CODE: u64 = 0xA09B;
        const DATA: u64 = 0xC093;
        let flat = |selector: u64, attributes: u64| selector | attributes << 16 | 0xFFFF_FFFF << 32;
        for segment in 0..4 {
            let fields = if segment == 1 { flat(CODE_SELECTOR, LONG_CODE) } else { flat(0, DATA) };
            state.set(SEGMENTS + 16 * segment, fields);
            state.set(SEGMENTS + 16 * segment + 8, 0);
        }
        for (offset, value) in [
            (GDTR, 15 << 32),
            (GDTR + 8, HOME + code::GDT),
            (IDTR, 0xFFF << 32),
            (IDTR + 8, HOME + layout::IDT),
            (EFER, LONG_MODE | SVME),
            (SMBASE, HOME + self.smbase()),
            (CR4, PAE),
            (CR3, HOME + layout::PML4),
            (CR0, PAGING_AND_PROTECTION),
            (DR7, 0x400),
            (RFLAGS, 2),
            (RIP, HOME + code::START),
            (RSP, HOME + self.offset_of(per_cpu::MAILBOX)),
        ] {
            state.set(offset, value);
        }
    }
}
