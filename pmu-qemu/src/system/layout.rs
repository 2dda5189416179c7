//! Where the monitor and the plugin find things.

/// Offsets in the option ROM.
pub(crate) mod rom {
    /// Where the firmware calls it.
    pub(crate) const ENTRY: usize = 3;
    /// Holds [`SIGNATURE_VALUE`].
    pub(crate) const SIGNATURE: usize = 0x20;
    pub(crate) const SIGNATURE_VALUE: u64 = u64::from_le_bytes(*b"pmu qemu");
    /// Holds the physical address of the monitor's [`home`](super::home).
    pub(crate) const HOME: usize = 0x28;
    /// The guest's first instruction, which returns to the firmware.
    pub(crate) const GUEST_START: usize = 0x30;
    /// The monitor runs this when it is ready for the first entry.
    pub(crate) const READY: usize = 0x40;
    /// The monitor runs this after each exit.
    pub(crate) const REPORT: usize = 0x48;
    /// Two bits for each of the first 8,192 MSRs: whether a read exits, and whether a write does.
    pub(crate) const MSR_MAP: usize = 0x800;
    pub(crate) const SIZE: usize = 0x1000;
}

/// Offsets in the monitor's memory, which the firmware reserves for it below 1 MiB.
pub(crate) mod home {
    pub(crate) const VMCB: usize = 0;
    pub(crate) const HOST_STATE: usize = 0x1000;
    /// SVM reads only its first 6 KiB.
    pub(crate) const MSR_MAP: usize = 0x2000;
    pub(crate) const IDT: usize = 0x3800;
    /// The stack is below it.
    pub(crate) const MAILBOX: usize = 0x3F00;
    pub(crate) const SIZE: usize = 0x4000;
}

/// Offsets of 32-bit fields in the mailbox, which holds what the VMCB does not.
pub(crate) mod mailbox {
    /// What QEMU's own CPUID gave. So too are the next three, after CPUID.
    pub(crate) const EAX: usize = 0;
    pub(crate) const EBX: usize = 4;
    pub(crate) const ECX: usize = 8;
    pub(crate) const EDX: usize = 12;
    /// The guest's ECX at the exit.
    pub(crate) const INDEX: usize = 16;
    /// The APIC's LVT entry for the PMU, after an NMI.
    pub(crate) const LVT: usize = 20;
    /// The [`order`](super::order)s to carry out before the next entry.
    pub(crate) const ORDERS: usize = 24;
    /// The firmware's SP, and above it SS.
    pub(crate) const FIRMWARE_STACK: usize = 28;
}

/// What the plugin can tell the monitor to do.
pub(crate) mod order {
    pub(crate) const LOAD_EDX: u32 = 1;
    pub(crate) const LOAD_EBX_ECX: u32 = 2;
    pub(crate) const MASK_LVT: u32 = 4;
    /// After an NMI that the guest does not get, and so will not return from.
    pub(crate) const UNBLOCK_NMIS: u32 = 8;
    pub(crate) const TRIPLE_FAULT: u32 = 16;
}

/// Offsets in SVM's control block.
pub(crate) mod vmcb {
    pub(crate) const INTERCEPTS: usize = 0x0C;
    pub(crate) const SVM_INTERCEPTS: usize = 0x10;
    pub(crate) const MSR_MAP: usize = 0x48;
    pub(crate) const ASID: usize = 0x58;
    pub(crate) const INTERRUPT_SHADOW: usize = 0x68;
    pub(crate) const EXIT_CODE: usize = 0x70;
    pub(crate) const EXIT_INFO: usize = 0x78;
    pub(crate) const INJECTION: usize = 0xA8;
    pub(crate) const ES: usize = 0x400;
    pub(crate) const CS: usize = 0x410;
    pub(crate) const SS: usize = 0x420;
    pub(crate) const DS: usize = 0x430;
    pub(crate) const IDTR: usize = 0x480;
    pub(crate) const CPL: usize = 0x4CB;
    pub(crate) const EFER: usize = 0x4D0;
    pub(crate) const CR0: usize = 0x558;
    pub(crate) const DR7: usize = 0x560;
    pub(crate) const DR6: usize = 0x568;
    pub(crate) const RFLAGS: usize = 0x570;
    pub(crate) const RIP: usize = 0x578;
    pub(crate) const RSP: usize = 0x5D8;
    pub(crate) const RAX: usize = 0x5F8;
}

/// SVM's exit codes.
pub(crate) mod exit {
    pub(crate) const NMI: u32 = 0x61;
    pub(crate) const RDPMC: u32 = 0x6F;
    pub(crate) const CPUID: u32 = 0x72;
    pub(crate) const MSR: u32 = 0x7C;
    pub(crate) const SHUTDOWN: u32 = 0x7F;
    pub(crate) const VMRUN: u32 = 0x80;
}

/// The bit of EFER that enables SVM.
pub(crate) const SVME: u32 = 1 << 12;
