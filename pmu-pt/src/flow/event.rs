//! What happens in a trace besides instructions.

use crate::Error;
use crate::packet::Packet;
use std::fmt::{self, Display, Formatter};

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
    /// The processor dropped packets. If tracing is still on, it goes on at `ip`.
    Overflow,
    /// Execution entered a stop range.
    Stop,
    /// The trace ends with tracing still on.
    EndOfTrace,
    /// The time has changed by the branch at `ip`.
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

impl EventKind {
    /// One word for it, such as `async_branch`.
    pub const fn name(&self) -> &'static str {
        match self {
            Self::Enabled { .. } => "enabled",
            Self::Disabled { .. } => "disabled",
            Self::AsyncBranch { .. } => "async_branch",
            Self::Overflow => "overflow",
            Self::Stop => "stop",
            Self::EndOfTrace => "end_of_trace",
            Self::Tick => "tick",
            Self::ExecMode { .. } => "exec_mode",
            Self::InterruptFlag(_) => "iflag",
            Self::TsxBegin => "tsx_begin",
            Self::TsxCommit => "tsx_commit",
            Self::TsxAbort => "tsx_abort",
            Self::Paging { .. } => "paging",
            Self::Vmcs(_) => "vmcs",
            Self::Cbr(_) => "cbr",
            Self::Mnt(_) => "mnt",
            Self::PtWrite { .. } => "ptwrite",
            Self::Mwait { .. } => "mwait",
            Self::ExStop => "exstop",
            Self::Pwre { .. } => "pwre",
            Self::Pwrx { .. } => "pwrx",
            Self::Trigger { .. } => "trig",
            Self::Interrupt { .. } => "interrupt",
            Self::SoftwareInterrupt { .. } => "swintr",
            Self::UserInterrupt { .. } => "uintr",
            Self::Sipi { .. } => "sipi",
            Self::VmExit { .. } => "vmexit",
            Self::VmEntry => "vmentry",
            Self::Iret => "iret",
            Self::Uiret => "uiret",
            Self::Smi => "smi",
            Self::Rsm => "rsm",
            Self::Init => "init",
            Self::Shutdown => "shutdown",
            Self::Syscall => "syscall",
            Self::Gap(_) => "gap",
            Self::Error(_) => "error",
        }
    }

    fn write_fields(self, f: &mut Formatter<'_>) -> fmt::Result {
        let as_packet = match self {
            Self::Paging { cr3, non_root } => Packet::Pip { cr3, non_root },
            Self::Vmcs(base) => Packet::Vmcs(base),
            Self::Cbr(ratio) => Packet::Cbr(ratio),
            Self::Mnt(payload) => Packet::Mnt(payload),
            Self::PtWrite { payload, bytes } => Packet::Ptw { payload, bytes, fup: false },
            Self::Mwait { hints, extensions } => Packet::Mwait { hints, extensions },
            Self::Pwre { state, sub_state, by_hardware } => {
                Packet::Pwre { state, sub_state, by_hardware }
            }
            Self::Pwrx { last, deepest, reasons } => Packet::Pwrx { last, deepest, reasons },
            Self::Trigger { triggers, multiple } => {
                Packet::Trig { triggers, multiple, instructions: None, fup: false }
            }
            Self::Enabled { resumed: true } => return f.write_str(" resumed"),
            Self::Disabled { at } => return write_hex(f, "at", at),
            Self::AsyncBranch { from } => return write_hex(f, "from", Some(from)),
            Self::ExecMode { bits } => return write!(f, " bits={bits}"),
            Self::InterruptFlag(set) => return write!(f, " iflag={}", u8::from(set)),
            Self::Interrupt { vector, cr2 } => {
                write!(f, " vector={vector}")?;
                return write_hex(f, "cr2", cr2);
            }
            Self::SoftwareInterrupt { vector }
            | Self::UserInterrupt { vector }
            | Self::Sipi { vector } => {
                return write!(f, " vector={vector}");
            }
            Self::VmExit { vector, reason, qualification } => {
                vector.map_or(Ok(()), |vector| write!(f, " vector={vector}"))?;
                write_hex(f, "vmxr", reason)?;
                return write_hex(f, "vmxq", qualification);
            }
            Self::Gap(Gap::Trace) => return f.write_str(" lost_trace"),
            Self::Gap(Gap::Code) => return f.write_str(" lost_code"),
            Self::Error(error) => return write!(f, " {}", error.name()),
            _ => return Ok(()),
        };
        as_packet.write_fields(f)
    }
}

fn write_hex(f: &mut Formatter<'_>, name: &str, value: Option<u64>) -> fmt::Result {
    value.map_or(Ok(()), |value| write!(f, " {name}={value:#x}"))
}

impl Event {
    /// Whether it is an error or a gap.
    pub fn is_failure(&self) -> bool {
        matches!(self.kind, EventKind::Error(_) | EventKind::Gap(_))
    }
}

/// Its kind, then `name=value` for each field.
impl Display for Event {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.name())?;
        self.kind.write_fields(f)?;
        write_hex(f, "offset", self.is_failure().then_some(self.position))?;
        let is_branch = matches!(self.kind, EventKind::AsyncBranch { .. });
        write_hex(f, if is_branch { "to" } else { "ip" }, self.ip)?;
        write_hex(f, "time", self.time)?;
        match self.kind {
            EventKind::Error(error) => write!(f, " ({error})"),
            _ => Ok(()),
        }
    }
}
