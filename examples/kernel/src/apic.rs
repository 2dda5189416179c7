//! The local APIC, as firmware leaves it. The timer needs the xAPIC mode, which is QEMU's.

use crate::traps::Trap;
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use x86::apic::xapic::*;
use x86::msr::{IA32_APIC_BASE, IA32_X2APIC_ICR, IA32_X2APIC_SIVR, rdmsr, wrmsr};

const BASE: usize = 0xFEE0_0000;
const X2APIC_MODE: u64 = 1 << 10;
const PIC_MASK: u16 = 0x21;
const ENABLED: u32 = 1 << 8;
const PERIODIC: u32 = 1 << 17;
const DIVIDE_BY_1: u32 = 0b1011;
/// The rate of the timer's clock in QEMU.
const CLOCK_HZ: u32 = 1_000_000_000;

/// One of this CPU's registers.
pub(crate) fn register(offset: u32) -> &'static AtomicU32 {
    // SAFETY: every offset that is used is an aligned register, in a page that stays mapped.
    unsafe { AtomicU32::from_ptr((BASE + offset as usize) as *mut u32) }
}

/// Some firmware leaves the APIC in the mode in which its registers are MSRs, for good.
fn is_x2apic() -> bool {
    // SAFETY: every x86-64 processor has the register.
    unsafe { rdmsr(IA32_APIC_BASE) & X2APIC_MODE != 0 }
}

/// Until it is enabled, an APIC keeps its entries masked. This also shuts the old PIC out.
pub fn enable() {
    if is_x2apic() {
        // SAFETY: the register exists in this mode.
        unsafe { wrmsr(IA32_X2APIC_SIVR, (ENABLED | 0xFF).into()) };
    } else {
        register(XAPIC_SVR).store(ENABLED | 0xFF, SeqCst);
    }
    // SAFETY: the port is the PIC's mask. To mask the APIC's input in its place would leave a tick
    // that has already come with no vector.
    unsafe { x86::io::outb(PIC_MASK, 0xFF) };
}

/// Sends [`Trap::Timer`] to this CPU so many times a second.
pub fn start_timer(hz: u32) {
    register(XAPIC_TIMER_DIV_CONF).store(DIVIDE_BY_1, SeqCst);
    register(XAPIC_LVT_TIMER).store(PERIODIC | Trap::Timer as u32, SeqCst);
    register(XAPIC_TIMER_INIT_COUNT).store(CLOCK_HZ / hz, SeqCst);
}

/// Ends an interrupt other than the NMI.
pub fn end_interrupt() {
    register(XAPIC_EOI).store(0, SeqCst);
}

/// Sends an interrupt to the CPU with that APIC id, or to those that `command` names.
pub(crate) fn send(id: u32, command: u32) {
    if is_x2apic() {
        // SAFETY: the register exists in this mode. Unlike the store below, the write would not
        // wait for earlier ones without the fences.
        return unsafe {
            core::arch::asm!("mfence", "lfence");
            wrmsr(IA32_X2APIC_ICR, u64::from(id) << 32 | u64::from(command))
        };
    }
    register(XAPIC_ICR1).store(id << 24, SeqCst);
    register(XAPIC_ICR0).store(command, SeqCst);
}
