//! The trace that is on a CPU.
//!
//! It has a lock of its own beside the gate, so that an overflow callback, or a panic inside one,
//! can take a snapshot. The handler leaves alone a trace that is locked, since that is paused.

use super::claim::Claim;
use super::program::Idle;
use super::units::TraceUnit;
use super::{Driver, Pmu};
use crate::error::{Error, Returned};
use crate::hardware::Hardware;
use crate::memory::PinnedMemory;
use crate::msr::{self, global, trace_control};
use crate::options::Pmi;
use crate::set_once::SetOnce;
use crate::trace::{CodeChange, NoTrace, Support, Trace, TraceConfig, TraceMode, TraceStatus};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use spin::mutex::SpinMutex;

pub(super) struct Tracer {
    is_on: AtomicBool,
    is_streaming: AtomicBool,
    is_suspended: AtomicBool,
    /// Whether [`Pmu::halt_trace`] has cleared TraceEn, and the trace does not know yet.
    is_halted: AtomicBool,
    has_pmi: AtomicBool,
    support: SetOnce<Support>,
    /// Unlike an `Option`, it is all zeros while it is empty.
    trace: SpinMutex<heapless::Vec<Trace, 1>>,
}

impl Tracer {
    pub(super) const fn new() -> Self {
        Self {
            is_on: AtomicBool::new(false),
            is_streaming: AtomicBool::new(false),
            is_suspended: AtomicBool::new(false),
            is_halted: AtomicBool::new(false),
            has_pmi: AtomicBool::new(false),
            support: SetOnce::new(),
            trace: SpinMutex::new(heapless::Vec::new()),
        }
    }

    pub(super) fn is_streaming(&self) -> bool {
        self.is_streaming.load(Relaxed)
    }

    fn can_run(&self, trace: &Trace) -> bool {
        self.support.get().is_some_and(|support| trace.check(support).is_ok())
            && (trace.mode() != TraceMode::Stream || self.has_pmi.load(Relaxed))
    }

    /// Runs `f` with the trace paused. Interrupts must be off.
    fn with<H: Hardware, R>(
        &self,
        hardware: &H,
        f: impl FnOnce(&mut Trace) -> R,
    ) -> Result<R, Error> {
        let mut guard = self.trace.try_lock().ok_or(Error::Busy)?;
        let trace = guard.first_mut().ok_or(Error::NoTrace(NoTrace::NotOn))?;
        trace.pause(hardware, self.is_halted.swap(false, Relaxed));
        let identity = trace.identity();
        let result = f(trace);
        // `f` could put another trace in its place, which must not get this one's registers.
        if trace.identity() != identity {
            trace.unload(hardware);
            self.is_streaming.store(trace.mode() == TraceMode::Stream, Relaxed);
        }
        if self.can_run(trace) && !self.is_suspended.load(Relaxed) {
            trace.go_on(hardware);
        }
        Ok(result)
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// Lays a trace out in `memory`, or says why this processor cannot have it and gives that back.
    /// A kernel that does not call it has none of the code for Intel PT.
    ///
    /// [`TraceConfig::memory_for`] says how much memory to give.
    #[allow(clippy::result_large_err, reason = "there is no heap to put it on")]
    pub fn new_trace(
        &self,
        config: TraceConfig,
        memory: PinnedMemory,
    ) -> Result<Trace, Returned<PinnedMemory>> {
        self.locked(|driver| driver.trace_support())
            .and_then(|it| Trace::new(config, memory.duplicate(), &it).map_err(Error::NoTrace))
            .map_err(|error| Returned { error, value: memory })
    }

    /// Puts a trace on this CPU, where it goes on from its last position. If that fails, tracing is
    /// off and the trace comes back with the error.
    #[allow(clippy::result_large_err, reason = "there is no heap to put it on")]
    pub fn start_trace(&self, trace: Trace) -> Result<(), Returned<Trace>> {
        let mut given = Some(trace);
        let result = self.locked(|driver| match given.as_ref().and_then(Trace::failure) {
            _ if driver.tracer.is_on.load(Relaxed) => Err(Error::NoTrace(NoTrace::AlreadyOn)),
            Some(why) => Err(Error::NoTrace(why)),
            None => driver.swap_trace(&mut given, true),
        });
        result.err().zip(given).map_or(Ok(()), |(error, value)| Err(Returned { error, value }))
    }

    /// Takes the trace off this CPU.
    pub fn stop_trace(&self) -> Result<Trace, Error> {
        let mut trace = None;
        self.swap_trace(&mut trace)?;
        trace.ok_or(Error::NoTrace(NoTrace::NotOn))
    }

    /// Exchanges the trace on this CPU, if there is one, with `other`, if that is one. With neither,
    /// it touches no MSR.
    ///
    /// To trace tasks, call it with the outgoing task's empty place before the
    /// [`switch`](Self::switch), and with the incoming task's after it.
    pub fn swap_trace(&self, other: &mut Option<Trace>) -> Result<(), Error> {
        if other.is_none() && !self.tracer.is_on.load(Relaxed) {
            return Ok(());
        }
        // The output of a trace that has been written is known to work, which saves a switch a read.
        let is_new =
            other.as_ref().is_some_and(|it| it.positions().end == 0 && it.failure().is_none());
        self.locked(|driver| driver.swap_trace(other, is_new))
    }

    /// Pauses the trace on this CPU while `f` looks at it, with interrupts off. Its
    /// [`bytes`](Trace::bytes) are then all that it has written, so this takes a snapshot of a ring
    /// and hands over the rest of a stream.
    ///
    /// It may be called from an NMI or an overflow callback too.
    pub fn with_trace<R>(&self, f: impl FnOnce(&mut Trace) -> R) -> Result<R, Error> {
        let hardware = &self.installed()?.hardware;
        hardware.without_interrupts(|| self.tracer.with(hardware, f))
    }

    /// Ends the trace on this CPU with no branch and no lock, ahead of a
    /// [`with_trace`](Self::with_trace).
    #[inline(always)]
    pub(crate) fn halt_trace(&self) {
        let (true, Some(installed)) = (self.tracer.is_on.load(Relaxed), self.installed.get())
        else {
            return;
        };
        // SAFETY: a trace has started on this CPU, and only the bit that starts it changes. While
        // that is set the register can be written, even in VMX operation.
        unsafe {
            let control = installed.hardware.rdmsr(msr::RTIT_CTL);
            if control & trace_control::ON != 0 {
                installed.hardware.wrmsr(msr::RTIT_CTL, control & !trace_control::ON);
                self.tracer.is_halted.store(true, Relaxed);
            }
        }
    }

    /// Keeps the trace on this CPU decodable. Call it before code is loaded, patched or freed, on
    /// each CPU that may run that code.
    ///
    /// With no trace on, it is one load and one branch. With one, it pauses that, and logs the bytes
    /// with its position.
    #[inline(always)]
    pub fn before_code_change(&self, change: CodeChange<'_>) -> Result<(), Error> {
        if self.tracer.is_on.load(Relaxed) {
            core::hint::cold_path();
            return self.log_code_change(change);
        }
        Ok(())
    }

    #[inline(never)]
    fn log_code_change(&self, change: CodeChange<'_>) -> Result<(), Error> {
        self.with_trace(|trace| trace.before_code_change(change))
    }
}

impl<H: Hardware> Driver<'_, H> {
    fn trace_support(&mut self) -> Result<Support, Error> {
        if let Some(support) = self.tracer.support.get() {
            return Ok(*support);
        }
        let found = Support::discover(self.bank.hardware, &self.setup.capabilities);
        let support = found.map_err(Error::NoTrace)?;
        for (address, kept) in support.registers() {
            self.state.found.note(self.bank.hardware, address, kept);
        }
        self.tracer.has_pmi.store(self.setup.options.pmi != Pmi::None, Relaxed);
        self.tracer.support.set(support);
        self.units.trace.set(TraceUnit {
            commit: |driver| driver.commit_trace(),
            serve: |driver| _ = driver.tracer.with(driver.bank.hardware, |_| ()),
        });
        Ok(support)
    }

    /// Takes the trace off this CPU, if it has one.
    pub(super) fn take_trace(&mut self) -> Result<Option<Trace>, Error> {
        let mut trace = None;
        if self.tracer.is_on.load(Relaxed) {
            self.swap_trace(&mut trace, false)?;
        }
        Ok(trace)
    }

    /// With `must_confirm`, it fails if the processor rejects the output of the trace that comes.
    fn swap_trace(&mut self, other: &mut Option<Trace>, must_confirm: bool) -> Result<(), Error> {
        let (tracer, hardware) = (self.tracer, self.bank.hardware);
        let support = self.trace_support()?;
        let excludes_lbr = self.setup.capabilities.microarch.shares_lbr_with_trace();
        if let Some(coming) = other {
            coming.check(&support).map_err(Error::NoTrace)?;
            if coming.mode() == TraceMode::Stream && self.setup.options.pmi == Pmi::None {
                return Err(Error::NoTrace(NoTrace::NeedsPmi));
            } else if excludes_lbr && matches!(self.lbr_claim(), Claim::Filter(_)) {
                return Err(Error::NoTrace(NoTrace::LbrIsOn));
            }
        }
        let mut on_cpu = tracer.trace.try_lock().ok_or(Error::Busy)?;
        tracer.is_suspended.store(self.state.suspended, Relaxed);
        on_cpu.iter_mut().for_each(|leaving| leaving.unload(hardware));
        if let Some(coming) = other.as_mut().filter(|_| !self.state.suspended) {
            // It may have been taken out of `with_trace` while the processor still had it.
            coming.unload(hardware);
            let mut started = coming.start(hardware);
            if must_confirm {
                started = started.and_then(|()| coming.confirm_start(hardware));
            }
            if let Err(why) = started {
                on_cpu.iter_mut().for_each(|staying| staying.go_on(hardware));
                return Err(Error::NoTrace(why));
            }
        }
        if let Some(coming) = core::mem::replace(other, on_cpu.pop()) {
            _ = on_cpu.push(coming);
        }
        let mode = on_cpu.first().map(Trace::mode);
        drop(on_cpu);
        tracer.is_on.store(mode.is_some(), Relaxed);
        tracer.is_streaming.store(mode == Some(TraceMode::Stream), Relaxed);

        if excludes_lbr {
            self.state.lbr.claim = if mode.is_some() { Claim::Trace } else { Claim::Free };
            if mode.is_none() && self.lbr_claim() != Claim::Free {
                self.pause();
                self.carry_on(Idle::Leave);
            }
        }
        Ok(())
    }

    /// Stops the trace for a sleep or a guest, or starts it if it has been waiting for the end of
    /// that, or for room.
    fn commit_trace(&mut self) {
        let is_away = self.state.suspended || self.state.lending.is_in_guest;
        self.tracer.is_suspended.store(is_away, Relaxed);
        let Some(mut on_cpu) = self.tracer.trace.try_lock() else { return };
        match on_cpu.first_mut() {
            Some(trace) if is_away => trace.unload(self.bank.hardware),
            // Another try would fault at each VM exit.
            Some(trace) if trace.status() == TraceStatus::InVmxOperation => {}
            Some(trace) if self.tracer.can_run(trace) => trace.go_on(self.bank.hardware),
            _ => {}
        }
        if self.state.suspended {
            // Nobody serves it now, and it would give a spurious PMI when the entry is unmasked.
            self.bank.acknowledge(global::TRACE_REGION_FULL);
        }
    }
}
