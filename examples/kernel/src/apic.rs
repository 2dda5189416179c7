//! The local APIC, in xAPIC or x2APIC mode.

use crate::StartInfo;
use crate::traps::Trap;
use x86::apic::xapic::*;
use x86::msr::{IA32_APIC_BASE, IA32_X2APIC_ICR, rdmsr, wrmsr};

const BASE: usize = 0xFEE0_0000;
const FIRST_MSR: u32 = 0x800;
const X2APIC_MODE: u64 = 1 << 10;
/// A bit of ECX in CPUID's leaf 1.
const HAS_X2APIC: u32 = 1 << 21;
const PIC_MASK: u16 = 0x21;
const ENABLED: u32 = 1 << 8;
const PERIODIC: u32 = 1 << 17;
const DIVIDE_BY_1: u32 = 0b1011;
/// The rate of the timer's clock in QEMU.
const CLOCK_HZ: u32 = 1_000_000_000;

/// Writes one of this CPU's registers, which is named by its offset in xAPIC mode.
fn write(offset: u32, value: u32) {
    if is_x2apic() {
        // SAFETY: each register that is written exists in this mode, and takes its value.
        unsafe { wrmsr(FIRST_MSR + offset / 16, value.into()) }
    } else {
        // SAFETY: each offset that is used is an aligned register, in a page that stays mapped.
        unsafe { ((BASE + offset as usize) as *mut u32).write_volatile(value) }
    }
}

/// Whether this CPU's registers are MSRs. Some firmware leaves them so, for good.
pub fn is_x2apic() -> bool {
    // SAFETY: every x86-64 processor has the register.
    unsafe { rdmsr(IA32_APIC_BASE) & X2APIC_MODE != 0 }
}

/// Puts this CPU's APIC in x2APIC mode, if the command line has the word `x2apic` and the processor
/// has the mode. QEMU 7.2 has it only with KVM.
///
/// # Safety
/// No driver has been told the mode yet.
pub unsafe fn choose_mode(start: &StartInfo) {
    if !start.has("x2apic") {
        return;
    }
    if core::arch::x86_64::__cpuid(1).ecx & HAS_X2APIC == 0 {
        return crate::println!("This processor has no x2APIC, so the APIC stays in xAPIC mode.");
    }
    // SAFETY: the processor has the mode, and the change keeps the APIC's registers.
    unsafe { wrmsr(IA32_APIC_BASE, rdmsr(IA32_APIC_BASE) | X2APIC_MODE) }
}

/// Until it is enabled, an APIC keeps its entries masked. This also shuts the old PIC out.
pub fn enable() {
    write(XAPIC_SVR, ENABLED | 0xFF);
    // SAFETY: the port is the PIC's mask. To mask the APIC's input in its place would leave a tick
    // that has already come with no vector.
    unsafe { x86::io::outb(PIC_MASK, 0xFF) };
}

/// Sends [`Trap::Timer`] to this CPU so many times a second.
pub fn start_timer(hz: u32) {
    write(XAPIC_TIMER_DIV_CONF, DIVIDE_BY_1);
    write(XAPIC_LVT_TIMER, PERIODIC | Trap::Timer as u32);
    write(XAPIC_TIMER_INIT_COUNT, CLOCK_HZ / hz);
}

/// Ends an interrupt other than the NMI.
pub fn end_interrupt() {
    write(XAPIC_EOI, 0);
}

/// Sends an interrupt to the CPU with that APIC id, or to those that `command` names.
pub(crate) fn send(id: u32, command: u32) {
    if is_x2apic() {
        // SAFETY: the register exists in this mode. Unlike the stores below, the write would not
        // wait for earlier ones without the fences.
        return unsafe {
            core::arch::asm!("mfence", "lfence");
            wrmsr(IA32_X2APIC_ICR, u64::from(id) << 32 | u64::from(command))
        };
    }
    // The compiler keeps only other volatile accesses on their side of a volatile store.
    core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);
    write(XAPIC_ICR1, id << 24);
    write(XAPIC_ICR0, command);
}
