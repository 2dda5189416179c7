//! What happens in a trace besides instructions.

use crate::Error;

/// Something that happened between two instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What it was.
    pub kind: EventKind,
    /// The position of the packet that completed it.
    pub position: u64,
    /// The address that it is about, if the trace gives one.
    pub ip: Option<u64>,
    /// The estimated TSC, if the trace has timing packets.
    pub time: Option<u64>,
}

/// What is missing at a gap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gap {
    /// Bytes of the trace. Decoding goes on at the next PSB.
    Trace,
    /// The version of the code that ran. Decoding goes on at the next TIP.PGE, FUP or PSB.
    Code,
    /// The call that a compressed return goes back to. Erratum SKD010 has dropped the FUP after an
    /// overflow, so no packet says where that call was. Decoding goes on at the next address.
    Call,
    /// A branch that a BTS trace has no record of: the code does not lead straight on to the next record. So
    /// it is when a signal arrives in a trace of user code. Decoding goes on at that record's target.
    Branch,
}

/// The kinds of [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// Tracing begins at `ip`.
    Enabled {
        /// Whether that is where it was expected to go on.
        resumed: bool,
    },
    /// Tracing ends on the way to `ip`.
    Disabled {
        /// If no branch ended it, the instruction that was to run next.
        at: Option<u64>,
    },
    /// An interrupt or the like leads to `ip`.
    AsyncBranch {
        /// The instruction that was to run next.
        from: u64,
    },
    /// In a trace [without TNT packets](crate::Options::no_tnt), an indirect branch or a return leads to `ip`.
    Branch,
    /// The processor wrote a [PEBS record](crate::packet::PebsRecord) before the instruction at `ip`.
    #[non_exhaustive]
    Pebs {
        /// Its counters, with the bits of `IA32_PERF_GLOBAL_STATUS`.
        counters: u64,
        /// The instruction that caused the event.
        eventing_ip: Option<u64>,
        /// The address of that instruction's data.
        address: Option<u64>,
    },
    /// The processor dropped packets. If tracing is still on, it goes on at `ip`.
    Overflow,
    /// Execution entered a stop range.
    Stop,
    /// The trace ends with tracing still on.
    EndOfTrace,
    /// The time has changed by the branch at `ip`, or by a PSB before that instruction.
    Tick,
    /// The code from here on has another width.
    ExecMode {
        /// 16, 32 or 64.
        bits: u8,
    },
    /// RFLAGS.IF changes.
    InterruptFlag(bool),
    /// A transaction begins.
    TsxBegin,
    /// A transaction commits.
    TsxCommit,
    /// A transaction aborts.
    TsxAbort,
    /// CR3 changes.
    Paging {
        /// The address of the page tables.
        cr3: u64,
        /// Whether they are a guest's.
        non_root: bool,
    },
    /// Another VMCS is loaded.
    Vmcs(u64),
    /// The core's frequency changes.
    Cbr(u8),
    /// A maintenance packet.
    Mnt(u64),
    /// The last instruction was a PTWRITE.
    PtWrite {
        /// Its operand.
        payload: u64,
        /// The operand's size: 4 or 8.
        bytes: u8,
    },
    /// An MWAIT puts the thread to sleep.
    Mwait {
        /// EAX.
        hints: u32,
        /// ECX.
        extensions: u32,
    },
    /// Execution stops.
    ExStop,
    /// The thread enters a C-state.
    #[non_exhaustive]
    Pwre {
        /// The C-state: 0 is C1, and 15 is C0.
        state: u8,
        /// Its sub-state.
        sub_state: u8,
        /// Whether no instruction asked for it.
        by_hardware: bool,
    },
    /// The core wakes.
    #[non_exhaustive]
    Pwrx {
        /// The core's last C-state.
        last: u8,
        /// The deepest that it reached.
        deepest: u8,
        /// Bit 0 is an interrupt, 1 a timer, 2 a store and 3 the hardware.
        reasons: u8,
    },
    /// Triggers fire.
    #[non_exhaustive]
    Trigger {
        /// A bit for each that fired.
        triggers: u8,
        /// Whether more fired, at a later instruction.
        multiple: bool,
    },
    /// An interrupt or exception. This kind and those down to `Syscall` come from Event Trace.
    #[non_exhaustive]
    Interrupt {
        /// Its vector.
        vector: u8,
        /// The address of a page fault.
        cr2: Option<u64>,
    },
    /// An INT instruction.
    SoftwareInterrupt {
        /// Its vector.
        vector: u8,
    },
    /// A user interrupt.
    UserInterrupt {
        /// Its vector.
        vector: u8,
    },
    /// A start-up IPI.
    Sipi {
        /// Its vector.
        vector: u8,
    },
    /// A VM exit.
    #[non_exhaustive]
    VmExit {
        /// That of the interrupt that caused it, if one did.
        vector: Option<u8>,
        /// The exit reason.
        reason: Option<u64>,
        /// The exit qualification.
        qualification: Option<u64>,
    },
    /// A VM entry.
    VmEntry,
    /// A return from an interrupt.
    Iret,
    /// A return from a user interrupt.
    Uiret,
    /// A system-management interrupt.
    Smi,
    /// A return from one.
    Rsm,
    /// An INIT signal.
    Init,
    /// A shutdown.
    Shutdown,
    /// A system call.
    Syscall,
    /// What ran here cannot be known.
    Gap(Gap),
    /// The trace is damaged, or does not fit the image.
    Error(Error),
}

impl Event {
    /// Whether it is an error or a gap.
    pub fn is_failure(&self) -> bool {
        matches!(self.kind, EventKind::Error(_) | EventKind::Gap(_))
    }
}
