//! Gives the payload a PMU where the machine has none. Any other driver could take its place.
//!
//! The payload runs in ring 1 with the trap flag set. There its MSR instructions and RDTSC fault,
//! and are answered from the simulator. CPUID does not fault, so it is caught at the step before
//! it. The simulator keeps its LVT entry in the real APIC, and its PMIs are sent as real NMIs.

use crate::payload;
use core::arch::{asm, naked_asm};
use core::ptr::NonNull;
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use kernel::traps::{self, Frame, RING_0_CODE, RING_1_CODE, RING_1_STACK, Trap};
use pmu_bare::Apic;
use pmu_core::{Interrupted, Ring};
use pmu_sim::trap::{Registers, Trapped};
use pmu_sim::{Hostility, Machine, Simulator, Stepper};
use spin::Once;
use spin::mutex::SpinMutex;
use x86::controlregs::{Cr4, cr4, cr4_write};

const TRAP_FLAG: u64 = 1 << 8;
/// Lets ring 1 use the serial port, CLI and STI.
const IO_PRIVILEGE_1: u64 = 1 << 12;
const ICR_LOW: usize = 0x300;
const LVT_PERFORMANCE: usize = 0x340;
/// An NMI to APIC 0, which is the destination after a reset, and this CPU.
const SEND_NMI: u32 = 0x4400;

struct Monitor {
    simulator: Simulator,
    stepper: SpinMutex<Stepper>,
    interrupt_command: &'static AtomicU32,
    payload_apic: Apic,
}

static MONITOR: Once<Monitor> = Once::new();

fn monitor() -> &'static Monitor {
    MONITOR.get().expect("the handlers are set after the monitor")
}

/// Runs the payload on a simulator of `machine`, which it reaches through `payload_apic`.
///
/// # Safety
/// This must be ring 0, and `xapic` the mapped page of the enabled APIC.
pub unsafe fn run(machine: Machine, xapic: NonNull<u8>, payload_apic: Apic) -> ! {
    extern "C" fn in_ring_1() -> ! {
        // SAFETY: this module traps and answers its instructions, calls `recover`, and sends it
        // NMIs.
        unsafe { payload::run(monitor().payload_apic) }
    }
    // SAFETY: both offsets are aligned registers in a page that stays mapped.
    let register =
        |offset: usize| unsafe { AtomicU32::from_ptr(xapic.add(offset).cast().as_ptr()) };
    let simulator = Simulator::new(machine);
    simulator.set_hostility(Hostility::seeded(1).skid(0..=20));
    simulator.map_xapic(register(LVT_PERFORMANCE));
    let stepper = SpinMutex::new(Stepper::new());
    MONITOR.call_once(|| Monitor {
        simulator,
        stepper,
        interrupt_command: register(ICR_LOW),
        payload_apic,
    });

    // SAFETY: nothing traps before the IRET, which goes on down this stack, in ring 1, for good.
    unsafe {
        cr4_write(cr4() | Cr4::CR4_TIME_STAMP_DISABLE);
        traps::set_handler(Trap::Debug, RING_0_CODE, on_step);
        traps::set_handler(Trap::Protection, RING_0_CODE, on_fault);
        traps::set_handler(Trap::Undefined, RING_0_CODE, on_fault);
        asm!(
            "lea rax, [rsp - 8]",
            "push {ss}",
            "push rax",
            "push {flags}",
            "push {cs}",
            "push rcx",
            "iretq",
            ss = const RING_1_STACK,
            flags = const TRAP_FLAG | IO_PRIVILEGE_1 | 2,
            cs = const RING_1_CODE,
            in("rcx") in_ring_1,
            options(noreturn),
        )
    }
}

extern "C" fn on_step(frame: &mut Frame) {
    let Monitor { simulator, stepper, .. } = monitor();
    let mut stepper = stepper.lock();
    loop {
        // Ring 1 stands in for ring 0.
        stepper
            .retired(frame.rip)
            .into_iter()
            .for_each(|instruction| simulator.execute(instruction));
        stepper.stop_at(frame.rip, Ring::Kernel, frame.general[1], |address, bytes| {
            bytes.iter_mut().zip(address..).for_each(|(byte, address)| *byte = code_byte(address));
        });
        match decode(frame.rip) {
            Some(cpuid @ (Trapped::Cpuid, _)) => emulate(cpuid, frame),
            _ => break,
        }
    }
    if simulator.take_interrupt(Interrupted::at(frame.rip, Ring::Kernel)).is_some() {
        send_nmi_after_return();
    }
}

extern "C" fn on_fault(frame: &mut Frame) {
    emulate(decode(frame.rip).unwrap_or_else(|| panic!("a fault: {frame:x?}")), frame);
    // An instruction that never ran raises no single-step trap. The NMI's handler is not stepped.
    if frame.rflags & TRAP_FLAG != 0 {
        on_step(frame);
    }
}

extern "C" fn on_nmi(frame: &mut Frame) {
    let mut as_in_ring_0 = *frame;
    as_in_ring_0.cs = RING_0_CODE.into();
    payload::on_nmi(&mut as_in_ring_0);
    monitor().simulator.finish_interrupt();
}

fn emulate(instruction: (Trapped, u64), frame: &mut Frame) {
    let mut registers = Registers { general: frame.general, rip: frame.rip };
    match monitor().simulator.emulate(instruction, &mut registers) {
        Ok(()) => (frame.general, frame.rip) = (registers.general, registers.rip),
        Err(fault) => {
            frame.rip = pmu_bare::recover(frame.rip).unwrap_or_else(|| panic!("#GP {fault}"))
        }
    }
    if let [warning, ..] = monitor().simulator.take_warnings()[..] {
        panic!("{warning}");
    }
}

/// An NMI sent now would land here, and not in the payload. But NMIs are blocked from one's arrival
/// to the next IRET. So this takes a first one and leaves it with no IRET; the second then waits
/// for the IRET to the payload. Its handler is in ring 1, so that the driver traps there too.
fn send_nmi_after_return() {
    /// Resumes at RAX, on the stack that was interrupted.
    #[unsafe(naked)]
    unsafe extern "C" fn swallow() {
        naked_asm!("mov rsp, [rsp + 24]", "jmp rax")
    }
    let command = monitor().interrupt_command;
    // SAFETY: no other NMI is on its way, and the payload's handler has returned, or it would not
    // be stepped. `swallow` restores the stack, and only the flags change.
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
        traps::set_handler(Trap::Nmi, RING_1_CODE, on_nmi);
    }
    command.store(SEND_NMI, SeqCst);
}

fn decode(ip: u64) -> Option<(Trapped, u64)> {
    Trapped::decode(|offset| code_byte(ip + offset))
}

fn code_byte(address: u64) -> u8 {
    // SAFETY: the address is in the kernel's own code, which is mapped.
    unsafe { (address as *const u8).read_volatile() }
}
