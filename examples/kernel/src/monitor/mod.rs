//! Gives a kernel a PMU where the machine has none. Any driver could run under it.
//!
//! The kernel runs in ring 1 with the trap flag set. There its MSR instructions and RDTSC fault,
//! and are answered from a simulator, one for each CPU. CPUID does not fault, so it is caught at the
//! step before it. The simulator keeps its LVT entry in the real APIC, and its PMIs are sent as real
//! interrupts, whose handlers are stepped too.

mod interrupts;

use crate::traps::{self, Frame, RING_0_CODE, RING_0_STACK, RING_1_CODE, RING_1_STACK, Trap};
use crate::{StartInfo, apic, cpus, exit, println};
use core::arch::{asm, naked_asm};
use interrupts::Interrupts;
use pmu_core::{PinnedMemory, Ring};
use pmu_sim::trap::{Registers, Trapped};
use pmu_sim::{Hostility, Machine, Simulator, Stepper};
use spin::mutex::SpinMutex;
use x86::apic::xapic::{XAPIC_LVT_PMI, XAPIC_LVT_TIMER};
use x86::controlregs::{Cr4, cr4, cr4_write};
use x86::msr::IA32_APIC_BASE;

const TRAP_FLAG: u64 = 1 << 8;
/// Lets ring 1 use the serial port, CLI and STI.
const IO_PRIVILEGE_1: u64 = 1 << 12;
const MASKED: u32 = 1 << 16;

struct Monitor {
    simulator: Simulator,
    stepper: Stepper,
    interrupts: Interrupts,
}

static MONITORS: [SpinMutex<Option<Monitor>>; cpus::MOST] = [const { SpinMutex::new(None) }; _];

/// The processor that `cpu=PRESET` on the command line asks for, if any. `cpu=real` asks for none.
pub fn machine(start: &StartInfo) -> Option<Machine> {
    let preset = start.value("cpu").filter(|preset| *preset != "real")?;
    Some(Machine::preset(preset).unwrap_or_else(|| {
        println!("There is no preset `{preset}`. There are: {:?}", Machine::PRESETS);
        exit(false)
    }))
}

/// Returns in ring 1, on a simulator of `machine` that can write to `memory`. The handlers of the
/// NMI and of [`Trap::Performance`] stay the kernel's. The timer is masked, since it would tick
/// every few hundred steps.
///
/// # Safety
/// This must be ring 0, with the APIC enabled and interrupts off. From then on, the kernel uses no
/// privileged instruction but those that the simulator answers.
pub unsafe fn enter(machine: &Machine, memory: Option<&PinnedMemory>) {
    let simulator = Simulator::new(machine.clone());
    simulator.set_hostility(Hostility::seeded(1 + cpus::current() as u64).skid(0..=20));
    simulator.map_xapic(apic::register(XAPIC_LVT_PMI));
    // SAFETY: the payload cannot reach the real registers, so only the simulator gets the memory.
    memory.iter().for_each(|memory| unsafe { simulator.adopt(memory) });
    apic::register(XAPIC_LVT_TIMER).store(MASKED, core::sync::atomic::Ordering::SeqCst);
    let monitor = Monitor { simulator, stepper: Stepper::new(), interrupts: Interrupts::new() };
    *MONITORS[cpus::current()].lock() = Some(monitor);

    // SAFETY: nothing traps before the IRET, which goes on after itself, on the same stack.
    unsafe {
        cr4_write(cr4() | Cr4::CR4_TIME_STAMP_DISABLE);
        traps::set_handler(Trap::Debug, RING_0_CODE, on_step);
        traps::set_handler(Trap::Undefined, RING_0_CODE, on_fault);
        traps::set_gate(Trap::Protection, RING_0_CODE, as_undefined);
        asm!(
            "mov rax, rsp",
            "push {ss}",
            "push rax",
            "push {flags}",
            "push {cs}",
            "lea rax, [rip + 2f]",
            "push rax",
            "iretq",
            "2:",
            ss = const RING_1_STACK,
            flags = const TRAP_FLAG | IO_PRIVILEGE_1 | 2,
            cs = const RING_1_CODE,
            out("rax") _,
        )
    }
}

/// Goes back to ring 0 and to full speed, if this CPU has entered.
///
/// # Safety
/// No driver may touch this CPU's PMU afterwards.
pub unsafe fn leave() {
    if x86::segmentation::cs().bits() == RING_1_CODE {
        ask_to_leave();
    }
}

#[unsafe(naked)]
extern "C" fn ask_to_leave() {
    naked_asm!("ud2", "ret")
}

/// Takes a #GP as if it were a #UD. Handlers are common to all CPUs, so that of #GP stays the
/// kernel's, for those that have not entered.
#[unsafe(naked)]
unsafe extern "C" fn as_undefined() {
    naked_asm!("add rsp, 8", "jmp {}", sym traps::enter::<{ Trap::Undefined as usize }>)
}

extern "C" fn on_step(frame: &mut Frame) {
    with_monitor(|monitor| monitor.step(frame));
}

extern "C" fn on_fault(frame: &mut Frame) {
    if frame.rip == ask_to_leave as extern "C" fn() as usize as u64 {
        (frame.cs, frame.ss) = (RING_0_CODE.into(), RING_0_STACK.into());
        (frame.rip, frame.rflags) = (frame.rip + 2, frame.rflags & !TRAP_FLAG);
        return;
    }
    with_monitor(|monitor| {
        monitor.emulate(decode(frame.rip).unwrap_or_else(|| stop(&"a fault", frame)), frame);
        // An instruction that never ran raises no single-step trap.
        monitor.step(frame);
    });
}

fn with_monitor(f: impl FnOnce(&mut Monitor)) {
    MONITORS[cpus::current()].lock().as_mut().map(f);
}

impl Monitor {
    fn step(&mut self, frame: &mut Frame) {
        if self.interrupts.has_arrived(frame) {
            self.stepper.abandon();
        }
        loop {
            if let Some(instruction) = self.stepper.retired(frame.rip) {
                self.simulator.execute(instruction);
            }
            // Ring 1 stands in for ring 0.
            self.stepper.stop_at(frame.rip, Ring::Kernel, frame.general[1], |address, bytes| {
                bytes.iter_mut().zip(address..).for_each(|(byte, at)| *byte = code_byte(at));
            });
            match decode(frame.rip) {
                Some(cpuid @ (Trapped::Cpuid, _)) => self.emulate(cpuid, frame),
                _ => break,
            }
        }
        self.interrupts.follow(&self.simulator, frame);
    }

    /// The APIC is the real one, so the simulator is not asked where it is.
    fn emulate(&self, instruction: (Trapped, u64), frame: &mut Frame) {
        if instruction.0 == Trapped::Rdmsr && frame.general[1] as u32 == IA32_APIC_BASE {
            // SAFETY: this is ring 0, and every x86-64 processor has the register.
            let base = unsafe { x86::msr::rdmsr(IA32_APIC_BASE) };
            (frame.general[0], frame.general[2]) = (base & 0xFFFF_FFFF, base >> 32);
            frame.rip += instruction.1;
            return;
        }
        let mut registers = Registers::new(frame.general, frame.rip);
        match self.simulator.emulate(instruction, &mut registers) {
            Ok(()) => (frame.general, frame.rip) = (registers.general, registers.rip),
            Err(fault) => {
                frame.rip = pmu_bare::recover(frame.rip).unwrap_or_else(|| stop(&fault, frame))
            }
        }
        if let [warning, ..] = self.simulator.take_warnings()[..] {
            stop(&warning, frame);
        }
    }
}

/// This is no panic, since the kernel's handler of those may use the PMU.
fn stop(why: &dyn core::fmt::Display, frame: &Frame) -> ! {
    _ = core::fmt::write(&mut crate::console::Console, format_args!("{why}: {frame:x?}\n"));
    exit(false)
}

fn decode(ip: u64) -> Option<(Trapped, u64)> {
    Trapped::decode(|offset| code_byte(ip + offset))
}

fn code_byte(address: u64) -> u8 {
    // SAFETY: the address is in the kernel's own code, which is mapped.
    unsafe { (address as *const u8).read_volatile() }
}
