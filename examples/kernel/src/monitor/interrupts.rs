//! From a simulated PMI to a real interrupt, whose handler runs in ring 1 and is stepped.

use super::{TRAP_FLAG, code_byte};
use crate::apic;
use crate::traps::{self, Frame, RING_0_CODE, RING_1_CODE, Trap};
use core::arch::{asm, naked_asm};
use core::sync::atomic::Ordering::SeqCst;
use pmu_core::{Interrupted, Ring};
use pmu_sim::trap::{Registers, Trapped};
use pmu_sim::{Interrupt, Simulator};
use x86::apic::xapic::{XAPIC_ICR0, XAPIC_ICR1, XAPIC_ID};

const INTERRUPT_FLAG: u64 = 1 << 9;
const SEND_NMI: u32 = 0x4400;
const SEND_TO_SELF: u32 = 0x4_4000;
const IRETQ: [u8; 2] = [0x48, 0xCF];

pub(super) struct Interrupts {
    /// The interrupt flag, as the simulator knows it.
    are_on: bool,
    on_its_way: Option<Trap>,
    is_returning: bool,
}

impl Interrupts {
    pub(super) const fn new() -> Self {
        Self { are_on: true, on_its_way: None, is_returning: false }
    }

    /// Whether this step is the first of a handler. That is told that it has stopped ring 0.
    pub(super) fn has_arrived(&mut self, frame: &Frame) -> bool {
        let is_at_entry = |trap: &mut Trap| frame.rip == trap.entry_and_stack().0 as usize as u64;
        self.on_its_way.take_if(is_at_entry).inspect(|_| set_saved_cs(frame, RING_0_CODE)).is_some()
    }

    /// Tells the simulator what the last step did to interrupts, and sends the one that is due.
    pub(super) fn follow(&mut self, simulator: &Simulator, frame: &Frame) {
        if core::mem::take(&mut self.is_returning) {
            simulator.finish_interrupt();
        }
        if self.are_on != (frame.rflags & INTERRUPT_FLAG != 0) {
            self.are_on = !self.are_on;
            let instruction = if self.are_on { Trapped::Sti } else { Trapped::Cli };
            _ = simulator.emulate((instruction, 1), &mut Registers::default());
        }
        if [0, 1].map(|offset| code_byte(frame.rip + offset)) == IRETQ {
            set_saved_cs(frame, RING_1_CODE);
            self.is_returning = true;
        }
        let interrupt = simulator.take_interrupt(Interrupted::at(frame.rip, Ring::Kernel));
        match interrupt.map(|interrupt| interrupt.vector) {
            None => {}
            Some(Interrupt::NMI) => self.on_its_way = Some(send_nmi_after_return()),
            Some(vector) => self.on_its_way = Some(send_after_return(vector)),
        }
    }
}

/// Changes the code segment that the IRET of a handler, at its first or last step, would load.
fn set_saved_cs(frame: &Frame, segment: u16) {
    // SAFETY: at those steps, the top of the stack is what the processor has pushed.
    unsafe { (frame.rsp as *mut u64).add(1).write_volatile(segment.into()) }
}

/// A gate clears the trap flag. With it set again, the first step is at the kernel's own entry.
#[unsafe(naked)]
unsafe extern "C" fn stepped_entry<const VECTOR: usize>() {
    naked_asm!(
        "pushfq",
        "or dword ptr [rsp], {trap_flag}",
        "popfq",
        "jmp {entry}",
        trap_flag = const TRAP_FLAG,
        entry = sym traps::enter::<VECTOR>,
    )
}

fn send_after_return(vector: u8) -> Trap {
    const TRAP: Trap = Trap::Performance;
    assert_eq!(vector, TRAP as u8, "the PMI has a vector with no handler");
    // SAFETY: interrupts are off until the return to ring 1.
    unsafe { traps::set_gate(TRAP, RING_1_CODE, stepped_entry::<{ TRAP as usize }>) };
    apic::send(0, SEND_TO_SELF | u32::from(vector));
    TRAP
}

/// An NMI sent now would land here, and not in the kernel. But NMIs are blocked from one's arrival
/// to the next IRET. So this takes a first one and leaves it with no IRET; the second then waits
/// for the IRET to the kernel.
fn send_nmi_after_return() -> Trap {
    /// Resumes at RAX, on the stack that was interrupted.
    #[unsafe(naked)]
    unsafe extern "C" fn swallow() {
        naked_asm!("mov rsp, [rsp + 24]", "jmp rax")
    }
    apic::register(XAPIC_ICR1).store(apic::register(XAPIC_ID).load(SeqCst), SeqCst);
    let command = apic::register(XAPIC_ICR0);
    // SAFETY: no other NMI is on its way, and the kernel's handler has returned, or the simulator
    // would have held this one back. `swallow` restores the stack, and only the flags change.
    unsafe {
        traps::set_gate(Trap::Nmi, RING_0_CODE, swallow);
        asm!(
            "lea rax, [rip + 3f]",
            "mov dword ptr [{command}], {nmi}",
            "2: jmp 2b",
            "3:",
            command = in(reg) command.as_ptr(),
            nmi = const SEND_NMI,
            out("rax") _,
        );
        traps::set_gate(Trap::Nmi, RING_1_CODE, stepped_entry::<{ Trap::Nmi as usize }>);
    }
    command.store(SEND_NMI, SeqCst);
    Trap::Nmi
}
