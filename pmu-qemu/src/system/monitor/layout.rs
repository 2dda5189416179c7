//! Where things are in the monitor's memory.

/// Its physical address. Nothing else in a PC is there, and bit 20 is clear, so the A20 gate does not
/// move it.
pub const HOME: u64 = 0xFF00_0000;
/// Its size.
pub const SIZE: u64 = 0x8_0000;
/// It has room for so many CPUs.
pub const MOST_CPUS: u32 = 32;

/// Offsets in the page of code, which is the first.
pub(crate) mod code {
    /// Holds [`SIGNATURE_VALUE`], as each page with the monitor's code does.
    pub(crate) const SIGNATURE: u64 = 0x10;
    pub(crate) const SIGNATURE_VALUE: u64 = u64::from_le_bytes(*b"pmu qemu");
    /// Where a CPU comes to the monitor for the first time.
    pub(crate) const START: u64 = 0x20;
    /// The block at which the plugin asks the host.
    pub(crate) const REPORT: u64 = 0x400;
    pub(crate) const GDT: u64 = 0x7C0;
    /// Eight bytes of code for each vector.
    pub(crate) const HANDLERS: u64 = 0x800;
    pub(crate) const SIZE: u64 = 0x1000;
}

pub(crate) const IDT: u64 = 0x1000;
pub(crate) const PML4: u64 = 0x2000;
pub(crate) const PDPT: u64 = 0x3000;
/// Two bits for each MSR of SVM's three ranges: whether a read exits, and whether a write does.
pub(crate) const MSR_MAP: u64 = 0x4000;

/// System-management mode.
pub mod smm {
    /// SMBASE after a reset. It is in the guest's memory.
    pub const FIRST_BASE: u64 = 0x3_0000;
    /// From its first SMI on, the SMBASE of CPU `n` is `n` times this above the monitor's home.
    pub(crate) const STRIDE: u64 = 0x200;
    /// The offset of the handler from SMBASE.
    pub const ENTRY: u64 = 0x8000;
    /// The offset of the saved state from SMBASE.
    pub const STATE: u64 = 0xFE00;
    /// NOP and RSM. QEMU leaves out the callbacks of a first instruction that follows an interrupted
    /// access to a device, so the RSM must not be the first.
    pub const HANDLER: [u8; 3] = [0x90, 0x0F, 0xAA];
}

/// Offsets in the memory of one CPU.
pub(crate) mod per_cpu {
    /// Where that of the first CPU is.
    pub(crate) const FIRST: u64 = 0x2_0000;
    pub(crate) const VMCB: u64 = 0;
    pub(crate) const HOST_STATE: u64 = 0x1000;
    /// The monitor's RSP points here, and its stack is below.
    pub(crate) const MAILBOX: u64 = 0x2800;
    pub(crate) const SIZE: u64 = 0x3000;
}

const _: () = assert!(per_cpu::FIRST + MOST_CPUS as u64 * per_cpu::SIZE <= SIZE);

/// Offsets in the mailbox, which holds what the VMCB does not.
pub(crate) mod mailbox {
    /// The general registers in the processor's order. The VMCB has RAX and RSP.
    pub(crate) const GENERAL: u64 = 0;
    pub(crate) const TIME_STAMP: u64 = 0x80;
    /// What QEMU's own CPUID gave, in EAX, EBX, ECX and EDX.
    pub(crate) const CPUID: u64 = 0x88;
    /// IA32_APIC_BASE, the spurious-interrupt vector register, and the LVT entry of the PMU.
    pub(crate) const APIC: u64 = 0x98;
    /// One more than the vector of an interrupt that the monitor has taken for the guest, or 0.
    pub(crate) const VECTOR: u64 = 0xA4;
    /// Whether it has taken an NMI for the guest.
    pub(crate) const NMI: u64 = 0xA8;
    /// Before the next entry, the monitor writes this to the LVT entry unless it is 0.
    pub(crate) const NEW_LVT: u64 = 0xAC;
    /// Then it sends this CPU the MSIs with the next two words as their data, unless those are 0.
    pub(crate) const MESSAGES: u64 = 0xB0;
    pub(crate) const MESSAGE_ADDRESS: u64 = 0xB8;
    /// Whether it causes a triple fault in place of the next entry.
    pub(crate) const SHUTS_DOWN: u64 = 0xBC;
    pub(crate) const SIZE: usize = 0xC0;
}

/// Offsets in SVM's control block.
pub(crate) mod vmcb {
    pub(crate) const CR_WRITE_INTERCEPTS: u64 = 0x02;
    pub(crate) const EXCEPTION_INTERCEPTS: u64 = 0x08;
    pub(crate) const INTERCEPTS: u64 = 0x0C;
    pub(crate) const MSR_MAP: u64 = 0x48;
    pub(crate) const ASID: u64 = 0x58;
    pub(crate) const INTERRUPT_SHADOW: u64 = 0x68;
    pub(crate) const EXIT_CODE: u64 = 0x70;
    pub(crate) const EXIT_INFO_1: u64 = 0x78;
    pub(crate) const EXIT_INFO_2: u64 = 0x80;
    /// The event that was being delivered at the exit.
    pub(crate) const EXIT_EVENT: u64 = 0x88;
    pub(crate) const INJECTION: u64 = 0xA8;
    /// ES, CS, SS and DS follow each other.
    pub(crate) const ES: u64 = 0x400;
    pub(crate) const CS: u64 = 0x410;
    pub(crate) const GDTR: u64 = 0x460;
    pub(crate) const IDTR: u64 = 0x480;
    pub(crate) const CPL: u64 = 0x4CB;
    pub(crate) const EFER: u64 = 0x4D0;
    pub(crate) const CR4: u64 = 0x548;
    pub(crate) const CR3: u64 = 0x550;
    pub(crate) const CR0: u64 = 0x558;
    pub(crate) const DR7: u64 = 0x560;
    pub(crate) const DR6: u64 = 0x568;
    pub(crate) const RFLAGS: u64 = 0x570;
    pub(crate) const RIP: u64 = 0x578;
    pub(crate) const RSP: u64 = 0x5D8;
    pub(crate) const RAX: u64 = 0x5F8;
    pub(crate) const CR2: u64 = 0x640;
    pub(crate) const SIZE: usize = 0x1000;
}

/// SVM's exit codes.
pub(crate) mod exit {
    pub(crate) const WRITE_CR3: u32 = 0x13;
    /// Each exception has this code plus its vector.
    pub(crate) const EXCEPTION: u32 = 0x40;
    pub(crate) const INTERRUPT: u32 = 0x60;
    pub(crate) const NMI: u32 = 0x61;
    pub(crate) const SMI: u32 = 0x62;
    pub(crate) const RDPMC: u32 = 0x6F;
    pub(crate) const CPUID: u32 = 0x72;
    pub(crate) const INVLPGA: u32 = 0x7A;
    pub(crate) const MSR: u32 = 0x7C;
    pub(crate) const SHUTDOWN: u32 = 0x7F;
    /// SVM's other instructions have the codes between these two.
    pub(crate) const VMRUN: u32 = 0x80;
    pub(crate) const SKINIT: u32 = 0x86;
    pub(crate) const INVALID: u32 = u32::MAX;
}

/// The address of EFER.
pub const EFER: u32 = 0xC000_0080;
/// The bit of EFER that enables SVM.
pub(crate) const SVME: u64 = 1 << 12;
/// The address of the MSR that says where SVM saves the monitor's state.
pub const VM_HSAVE_PA: u32 = 0xC001_0117;
