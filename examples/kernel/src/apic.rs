//! The local APIC, in the xAPIC mode and at the address that firmware leaves it.

use crate::traps::Trap;
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use x86::apic::xapic::*;

const BASE: usize = 0xFEE0_0000;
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

/// Until it is enabled, an APIC keeps its entries masked. This also shuts the old PIC out.
pub fn enable() {
    register(XAPIC_SVR).store(ENABLED | 0xFF, SeqCst);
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
    register(XAPIC_ICR1).store(id << 24, SeqCst);
    register(XAPIC_ICR0).store(command, SeqCst);
}
