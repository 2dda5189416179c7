//! What the host learns at an exit, and what it decides for the next entry.

/// The code segment, and the privilege level of the code in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CodeSegment {
    /// What is added to RIP to give a linear address.
    pub base: u64,
    /// 16, 32 or 64.
    pub bits: u32,
    /// From 0 to 3.
    pub privilege_level: u8,
}

impl CodeSegment {
    /// The segment whose descriptor has these bits L and D, while long mode is active or not.
    pub fn new(base: u64, [l, d]: [bool; 2], paging: &Paging, privilege_level: u8) -> Self {
        match (l && paging.is_long_mode(), d) {
            (true, _) => Self { base: 0, bits: 64, privilege_level },
            (_, true) => Self { base, bits: 32, privilege_level },
            _ => Self { base, bits: 16, privilege_level },
        }
    }

    /// The linear address of the code at `rip`.
    pub fn linear(&self, rip: u64) -> u64 {
        if self.bits == 64 { rip } else { self.base.wrapping_add(rip) & 0xFFFF_FFFF }
    }
}

/// The registers that decide how a linear address is translated.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the fields have the registers' names")]
pub struct Paging {
    pub cr0: u64,
    pub cr3: u64,
    pub cr4: u64,
    pub efer: u64,
}

impl Paging {
    /// EFER.LMA.
    pub fn is_long_mode(&self) -> bool {
        self.efer >> 10 & 1 == 1
    }

    /// CR0.PE.
    pub fn is_protected_mode(&self) -> bool {
        self.cr0 & 1 == 1
    }
}

/// A CPU's registers between two instructions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Registers {
    /// RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, and R8 to R15.
    pub general: [u64; 16],
    /// RIP.
    pub rip: u64,
    /// RFLAGS.
    pub flags: u64,
    /// CS.
    pub code: CodeSegment,
    /// The control registers. EFER is as the guest should see it, without the bit for SVM.
    pub paging: Paging,
}

/// An exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exception {
    /// Its vector.
    pub vector: u8,
    /// Its error code, if it has one.
    pub error_code: u32,
    /// The linear address for CR2, if a page fault has led to it.
    pub address: Option<u64>,
}

impl Exception {
    /// The vector of #DB.
    pub const DEBUG: u8 = 1;
    /// The vector of #PF.
    pub const PAGE_FAULT: u8 = 14;
    /// #UD.
    pub const INVALID_OPCODE: Self = Self::plain(6);
    /// #DF.
    pub const DOUBLE_FAULT: Self = Self::plain(8);
    /// #GP(0).
    pub const GENERAL_PROTECTION: Self = Self::plain(13);

    pub(super) const fn plain(vector: u8) -> Self {
        Self { vector, error_code: 0, address: None }
    }
}

/// Why a CPU has come to the monitor. Unless an instruction is the cause, the CPU is between two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// An interrupt of any kind, or the CPU has just been taken over.
    Interrupt,
    /// An exception, which has not been delivered.
    Exception {
        /// The new one.
        exception: Exception,
        /// The vector of the exception whose delivery caused it, if any.
        during: Option<u8>,
    },
    /// CPUID, with what QEMU answers in EAX, EBX, ECX and EDX.
    Cpuid([u32; 4]),
    /// RDMSR.
    Rdmsr,
    /// WRMSR.
    Wrmsr,
    /// RDPMC, which the guest's CR4 allows.
    Rdpmc,
    /// A move to CR3.
    WriteCr3,
    /// One of SVM's instructions.
    SvmInstruction,
    /// A triple fault.
    Shutdown,
    /// A move to a control register has a reserved bit, or SVM has refused the guest's state.
    Invalid,
    /// An exit code that was not asked for.
    Unknown(u32),
}

/// What decides the way of a PMI through the local APIC.
#[derive(Clone, Copy, Debug)]
pub struct Apic {
    /// The LVT entry for the PMU.
    pub lvt: u32,
    /// Whether the APIC is enabled, both in IA32_APIC_BASE and by software.
    pub is_enabled: bool,
}

/// The state at an exit.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    /// Why.
    pub cause: Cause,
    /// The guest's registers.
    pub registers: Registers,
    /// The time-stamp counter.
    pub time_stamp: u64,
    /// The state of the APIC, unless the cause is RDMSR.
    pub apic: Option<Apic>,
    /// An interrupt that the monitor has taken, and which the next entry has to deliver.
    pub vector: Option<u8>,
    /// Whether the monitor has taken an NMI that no entry has delivered yet.
    pub has_nmi: bool,
}

/// What an entry can deliver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The interrupt with this vector.
    Vector(u8),
    /// The NMI that the monitor has taken.
    Nmi,
    /// An exception.
    Exception(Exception),
    /// The #DB after an instruction that ran with RFLAGS.TF set.
    SingleStep,
    /// A triple fault, after which the guest does not go on.
    Shutdown,
}

/// How a CPU goes on after an exit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    /// What is delivered before the next instruction.
    pub event: Option<Event>,
    /// Whether the LVT entry sends a PMI, and is masked. The exit must have had the [`Apic`].
    pub sends_pmi: bool,
    /// Whether the CPU exits again before it runs an instruction.
    pub exits_again: bool,
    /// Whether interrupts and exceptions exit.
    pub intercepts_events: bool,
    /// Whether #UD exits even if they do not.
    pub intercepts_invalid_opcodes: bool,
    /// Whether moves to CR3 exit.
    pub intercepts_cr3: bool,
}
