//! Errors that say what is missing, and what to do about it.

use crate::discovery::NoPmu;
use crate::event::NamedEvent;
use crate::lbr::NoLbr;
use crate::pebs::NoPebs;
use crate::self_test::Unsound;
use crate::trace::NoTrace;
use core::fmt;

/// Why the driver could not do what was asked. Nothing has changed, unless a variant says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This processor has no usable PMU.
    #[error("no usable PMU: {0}")]
    NoPmu(NoPmu),
    /// [`Pmu::init`](crate::Pmu::init) has not succeeded.
    #[error("the driver is not running on this CPU; call `init` first")]
    NotInitialised,
    /// [`Pmu::init`](crate::Pmu::init), or [`enable_pebs`](crate::Pmu::enable_pebs), has succeeded
    /// before.
    #[error("the driver, or that part of it, is already running on this CPU")]
    AlreadyInitialised,
    /// The vector asked for is one of the processor's exceptions.
    #[error("vector {0} belongs to an exception; use 32 or above, or the NMI")]
    ReservedVector(u8),
    /// The LVT entry cannot be unmasked.
    #[error(
        "the local APIC is disabled, so no PMI can come; set bit 8 of its spurious-vector register first"
    )]
    ApicDisabled,
    /// The call interrupted the driver, which never waits for itself, or came between a
    /// [`Vpmu`](crate::Vpmu)'s entry and exit.
    #[error("the call came from inside the driver, by an NMI or a callback; make it afterwards")]
    Busy,
    /// The event is closed, or belongs to another CPU or to a task that is not here.
    #[error("the event is not open here: it was closed, or belongs to another CPU or task")]
    NotOpen,
    /// A table of events is full.
    #[error("there is room for only {capacity} events; close some, or raise `EVENTS`")]
    TooManyEvents {
        /// The size of that table.
        capacity: usize,
    },
    /// An event cannot be opened on this processor, whatever else is open.
    #[error("cannot open {event}: {reason}")]
    Refused {
        /// The event.
        event: Label,
        /// The reason.
        reason: Refusal,
    },
    /// Events need the same counters or extra registers.
    #[error("{0}")]
    Conflict(Conflict),
    /// Freeze-on-PMI cannot be had. The handler stops the counters itself instead.
    #[error("no freeze-on-PMI, so the handler will stop the counters itself: {0}")]
    NoFreeze(NoFreeze),
    /// PEBS cannot be had.
    #[error("no PEBS: {0}")]
    NoPebs(NoPebs),
    /// Last branch records cannot be had.
    #[error("no last branch records: {0}")]
    NoLbr(NoLbr),
    /// The PMU does not do what CPUID promises.
    #[error("the PMU has failed its self-test: {0}")]
    Unsound(Unsound),
    /// A profiler was given the number of a CPU for which it has no room.
    #[error("the profiler has room for {cpus} CPUs, numbered from 0; raise `CPUS`")]
    NoSuchCpu {
        /// Its `CPUS`.
        cpus: usize,
    },
    /// A trace cannot be made, started or found.
    #[error("no trace: {0}")]
    NoTrace(NoTrace),
    /// Branches cannot be recorded with that filter.
    #[error("cannot record branches: {0}")]
    BranchesRefused(Refusal),
    /// A per-task event was opened with no task running.
    #[error("no task is running on this CPU; `switch` to one first, or use `open_for`")]
    NoTask,
    /// The task is not where the call needs it to be.
    #[error("the task to leave is not running on this CPU, or the other is running elsewhere")]
    WrongTask,
    /// The event of a [`Stop`](crate::Stop) has missed part of what ran.
    #[error(
        "the event has been without a counter, as on a core that lacks it, so no stop is exact"
    )]
    Inexact,
    /// This core lacks the events for top-down analysis.
    #[error("this core has no events for top-down analysis, which began with Sandy Bridge")]
    NoTopDown,
}

impl From<NoPmu> for Error {
    fn from(why: NoPmu) -> Self {
        Self::NoPmu(why)
    }
}

/// Why one event cannot be opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// A named event has no encoding for this core.
    #[error("this core does not have the event")]
    NotOnThisCore,
    /// The `config` sets these bits, which are reserved here or are the driver's to set.
    #[error("bits {0:#x} of its config are not available on this core; clear them")]
    ReservedBits(u64),
    /// The counters that could count the event do not exist.
    #[error("this core has no counter that can count it")]
    NoCounter,
    /// The counters that could count the event are not the driver's.
    #[error("the only counters that can count it are held by firmware or the hypervisor")]
    HeldByFirmware,
    /// A `config1` was given, and there is no register for it.
    #[error("it needs an extra register that this core or hypervisor does not give it")]
    NoExtraRegister,
    /// The `config1` sets these bits, which would fault.
    #[error("bits {0:#x} of its config1 are reserved on this core; clear them")]
    ExtraRegisterBits(u64),
    /// The event would corrupt or redirect another logical processor's counts.
    #[error(
        "on this core it would disturb the counts of the sibling thread or core; if that \
         counts nothing, say so with `Options::sibling_is_idle`"
    )]
    DisturbsSibling,
    /// The event samples, and the driver was started without an interrupt.
    #[error("sampling needs the PMI; start the driver with `Options::pmi`")]
    NeedsPmi,
    /// The event asks for call stacks, and the driver was started without an unwinder.
    #[error("call stacks need an unwinder; start the driver with `Options::unwinder`")]
    NeedsUnwinder,
    /// The period is below this core's minimum.
    #[error("its period must be at least {0} on this core")]
    PeriodTooShort(u64),
    /// The frequency is 0, or above what the throttle allows.
    #[error("its frequency must be between 1 and {0} Hz; see `Options::throttle`")]
    FrequencyOutOfRange(u64),
    /// Sampling by frequency needs to know how long a second is.
    #[error("CPUID does not give the time-stamp counter's rate; pass it to `Options::tsc_hz`")]
    UnknownTscRate,
    /// The event would show its owner what other code does.
    #[error(
        "keeping kernel state or branches, and counting the sibling thread, need `Event::privileged`"
    )]
    NeedsPrivilege,
    /// The period is above what the processor can reload by itself.
    #[error("its period must be at most {0} to be precise on this core")]
    PeriodTooLong(u64),
    /// The event is precise, and the driver has no debug store.
    #[error("precise sampling needs PEBS; call `enable_pebs` first, or drop the `p`")]
    NeedsPebs,
    /// The event has no precise form here, or none with the least skid.
    #[error(
        "this core cannot sample it so precisely; drop a `p`, or choose an event at retirement"
    )]
    NotPrecise,
    /// The records of this core show only the instruction after the cause.
    #[error("this core's records show only the instruction after the cause; use one `p`")]
    NoExactIp,
    /// The event asks for something that this core's records lack.
    #[error("this core's records cannot hold the registers or addresses that it asks for")]
    NotInRecords,
    /// Sandy Bridge's load latency, beside another precise event.
    #[error("on this core, load latency cannot be sampled beside another precise event")]
    LatencyMustBeAlone,
    /// The event asks for page sizes, and the driver was started without a way to find them.
    #[error("page sizes need a lookup; start the driver with `Options::page_sizes`")]
    NeedsPageSizes,
    /// The event asks for branches, and the driver has not taken over the LBR.
    #[error("branches need LBR; call `enable_lbr` first")]
    NeedsLbr,
    /// The filter names no kind of branch, or a call stack together with a kind.
    #[error("its branch filter must name either some kinds or a call stack")]
    BadBranchFilter,
    /// The LBR has no call-stack mode.
    #[error("this core's LBR has no call-stack mode, which began with Haswell and Goldmont")]
    NoCallStack,
    /// A task's call stack would be lost at each switch.
    #[error(
        "a task's LBR call stack must be of user code, and needs room: raise its `CALLS` to 32"
    )]
    NeedsCallRoom,
    /// The kinds of branches are known here only from their code.
    #[error("this core's LBR does not tell those kinds of branch; give `Options::code_reader`")]
    NeedsCodeReader,
    /// There is only one LBR filter.
    #[error("the LBR is recording with another filter, and has only one")]
    OtherBranchFilter,
    /// On Broadwell and Skylake, LBR and Intel PT share their hardware.
    #[error("on this core the LBR cannot record while Intel PT is on")]
    TraceIsOn,
    /// A fraction of PERF_METRICS was opened without its base.
    #[error(
        "it comes from PERF_METRICS, so `slots` must lead its group, with the same ring filter, \
         and neither may sample"
    )]
    MetricNeedsSlots,
    /// The event samples, follows a task or a guest, or comes from PERF_METRICS.
    #[error("`Counters` only counts plain events; use `Pmu`")]
    NeedsFullDriver,
    /// The event counts in guests, and asks for PEBS or LBR.
    #[error("samples of a guest can have neither a `p` nor branches")]
    NotInGuests,
    /// A group mixes per-task and CPU-wide events.
    #[error("the events of a group must all be per task, or all per CPU")]
    MixedGroup,
}

/// Why freeze-on-PMI cannot be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoFreeze {
    /// Perfmon version 1.
    #[error("it needs perfmon version 2")]
    TooOld,
    /// The driver was started without an interrupt.
    #[error("it needs the PMI; start the driver with `Options::pmi`")]
    NeedsPmi,
    /// Setting the bit faulted, or did not stick.
    #[error("the hypervisor does not allow bit 12 of IA32_DEBUGCTL")]
    Rejected,
    /// A Goldmont part whose microcode freezes wrongly.
    #[error("it is broken with this processor's microcode; update that")]
    OldMicrocode,
    /// The freeze would stop counters that are not the driver's.
    #[error("it would also stop the counters that firmware holds")]
    FirmwareCounters,
}

/// An event as an error names it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Label {
    pub(crate) named: Option<&'static NamedEvent>,
    pub(crate) config: u64,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.named {
            Some(named) => f.write_str(named.name()),
            None => write!(f, "r{:x}", self.config),
        }
    }
}

/// A `main` that returns an error prints this, and not every encoding of the event.
impl fmt::Debug for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// How many rivals a [`Conflict`] names. More would make every `Result` of the driver large.
const NAMED_RIVALS: usize = 8;

/// Events that cannot all run: together they need more counters, or extra registers, than they
/// can use. Without any one of the rivals, the refused event would fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict {
    refused: Label,
    // Two arrays pack more tightly than one of labels.
    names: [Option<&'static NamedEvent>; NAMED_RIVALS],
    configs: [u32; NAMED_RIVALS],
    rivals: u8,
    over_extra_register: bool,
}

impl Conflict {
    pub(crate) const fn new(refused: Label, over_extra_register: bool) -> Self {
        let (names, configs) = ([None; NAMED_RIVALS], [0; NAMED_RIVALS]);
        Self { refused, names, configs, rivals: 0, over_extra_register }
    }

    pub(crate) fn add_rival(&mut self, rival: Label) {
        let next = usize::from(self.rivals);
        if let (Some(name), Some(config)) = (self.names.get_mut(next), self.configs.get_mut(next)) {
            (*name, *config) = (rival.named, rival.config as u32);
        }
        self.rivals = self.rivals.saturating_add(1);
    }

    /// The event that did not fit.
    pub const fn refused(&self) -> Label {
        self.refused
    }

    /// The first eight events that hold what it needs.
    pub fn rivals(&self) -> impl Iterator<Item = Label> {
        let labels = self.names.into_iter().zip(self.configs);
        labels
            .take(self.rivals.into())
            .map(|(named, config)| Label { named, config: config.into() })
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.over_extra_register { "extra register" } else { "counter" };
        write!(f, "cannot open {}: every {what} that it can use is needed by ", self.refused)?;
        let mut separator = "";
        for rival in self.rivals() {
            write!(f, "{}{rival}", core::mem::replace(&mut separator, ", "))?;
        }
        if let unnamed @ 1.. = usize::from(self.rivals).saturating_sub(NAMED_RIVALS) {
            write!(f, " and {unnamed} more")?;
        }
        f.write_str("; leave one out, or let them take turns, unpinned and in separate groups")
    }
}
