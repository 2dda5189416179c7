//! Workarounds for three faults of QEMU 7.2. They need symbols that only a QEMU with modules exports.

use super::versions::optional;
use crate::system::monitor::layout::MOST_CPUS;
use std::ffi::{c_int, c_void};

/// `qemu_get_cpu`, which gives null if there is no CPU with that number.
type FindCpu = extern "C" fn(c_int) -> *mut c_void;

/// A way to end a CPU's turn.
///
/// In QEMU 7.2 a CPU runs until the next timer is due, and the CPU after it is then given no instructions at
/// all. So one that spins without PAUSE starves its neighbour for good, as Linux 6.1 does when it starts a CPU.
#[derive(Clone, Copy)]
pub(super) struct Turns {
    find_cpu: FindCpu,
    exit: unsafe extern "C" fn(*mut c_void),
}

impl Turns {
    /// There is none if QEMU, by the `version` of its interface, shares the time out itself.
    pub(super) fn find(version: c_int, cpus: u32) -> Option<Self> {
        // SAFETY: these are the functions' types.
        let found = || unsafe {
            Some(Self { find_cpu: optional(c"qemu_get_cpu")?, exit: optional(c"cpu_exit")? })
        };
        (version == 1 && cpus > 1).then(found).flatten()
    }

    /// Ends the turn of the running CPU, which has this `number`, after its present block.
    pub(super) fn end(self, number: u32) {
        // SAFETY: QEMU has that CPU, since it is running.
        unsafe { (self.exit)((self.find_cpu)(number as c_int)) }
    }
}

/// The two faults that crash QEMU or its guest. QEMU 8.0 has neither, and has no `disable_mem_helpers` to export.
#[derive(Clone, Copy)]
pub(super) struct Crashes {
    find_cpu: FindCpu,
    disable_mem_helpers: unsafe extern "C" fn(*mut c_void),
}

impl Crashes {
    pub(super) fn find() -> Option<Self> {
        // SAFETY: these are the functions' types.
        unsafe {
            let disable_mem_helpers = optional(c"qemu_plugin_disable_mem_helpers")?;
            Some(Self { find_cpu: optional(c"qemu_get_cpu")?, disable_mem_helpers })
        }
    }

    /// Makes each CPU forget the callbacks for its helpers' accesses, which a flush has just freed.
    ///
    /// QEMU leaves a CPU pointing to those of the last instruction that ran, if that ended its block. The next
    /// access by a helper, as in the delivery of an interrupt, would then call through freed memory.
    pub(super) fn forget_freed_callbacks(self) {
        let cpus = (0..MOST_CPUS as c_int).map(|number| (self.find_cpu)(number));
        for cpu in cpus.filter(|cpu| !cpu.is_null()) {
            // SAFETY: QEMU has that CPU, and no CPU runs during a flush.
            unsafe { (self.disable_mem_helpers)(cpu) }
        }
    }

    /// Keeps the CMPXCHG8B or CMPXCHG16B that is about to run from setting more of RFLAGS than status flags.
    ///
    /// QEMU computes the flags lazily, from the last operation and its operands. These instructions take the
    /// operation as it was when their block began. After IRET or POPF that says "the operand is the flags", so
    /// an ADD in between puts any bits there, such as TF and VM. Linux's allocator has that sequence, and dies
    /// of a double fault if interrupts come just before it and just after.
    ///
    /// # Safety
    /// The address must be that of the word after RIP in the state of the running CPU.
    pub(super) unsafe fn mask_flags(self, after_rip: *mut u64) {
        const CC_OP_EFLAGS: u32 = 1;
        const STATUS_FLAGS: u64 = 0x8D5;
        // SAFETY: this QEMU has that layout, and the CPU waits for the callback. Both fields are up to date
        // in memory, since the instruction's helper reads them there.
        let flags = unsafe { &mut *after_rip.cast::<LazyFlags>() };
        if flags.cc_op == CC_OP_EFLAGS {
            flags.cc_src &= STATUS_FLAGS;
        }
    }
}

/// What follows RIP in a CPU's state, up to QEMU 7.2.
#[repr(C)]
struct LazyFlags {
    _eflags: u64,
    _cc_dst: u64,
    cc_src: u64,
    _cc_src2: u64,
    cc_op: u32,
}
