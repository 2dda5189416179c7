//! Starting the profiler on one CPU: the best that it can have, and why not better.

use super::config::{MOST_EVENTS, ProfilerConfig};
use super::{Cpu, Running};
use crate::cpu::enumeration::Enumeration;
use crate::error::NoTrace;
use crate::error::{Error, Returned};
use crate::event::refusal::Refusal;
use crate::event::{Event, Precision, Sampling};
use crate::hw::hardware::Hardware;
use crate::hw::memory::PinnedMemory;
use crate::sample::Details;
use crate::sample::branch::{BranchEntry, BranchFilter, BranchKind};
use crate::unit::pebs::PebsMemory;
use crate::unit::pt::{TraceConfig, TraceMode};
use core::fmt;
use heapless::Vec;

const DEBUG_STORE: usize = 64 << 10;
const CALL_STACK: BranchFilter = BranchFilter::CALL_STACK.union(BranchFilter::RINGS);

/// What a CPU has got from [`Profiler::start`](super::Profiler::start). It shows as a line for the
/// kernel's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Started {
    /// Why the PMU is of no use, so that samples come from the kernel's timer. They then miss all
    /// code that runs with interrupts off.
    pub why_timer: Option<Error>,
    /// Whether call stacks come from the LBR.
    pub has_lbr_stacks: bool,
    /// Whether the flight recorder has the last branches.
    pub has_branches: bool,
    /// Whether it has a trace.
    pub has_trace: bool,
}

impl fmt::Display for Started {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(why) = self.why_timer {
            return write!(f, "sampling by timer, which misses code with interrupts off: {why}");
        }
        f.write_str("sampling by PMI")?;
        let parts = [
            (self.has_lbr_stacks, ", with stacks from the LBR"),
            (self.has_branches, ", keeping the last branches"),
            (self.has_trace, ", keeping a trace"),
        ];
        parts.iter().filter(|(has, _)| *has).try_for_each(|(_, text)| f.write_str(text))
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Cpu<H, EVENTS, SAMPLES> {
    pub(super) fn start(
        &self,
        hardware: H,
        config: &ProfilerConfig,
        memory: Option<PinnedMemory>,
    ) -> Result<Started, Error> {
        if self.running.get().is_some() {
            return Err(Error::AlreadyInitialised);
        }
        let mut spare = self.spare.try_lock().ok_or(Error::Busy)?;
        let mut memory = memory.or(spare.take());
        let started = self.start_with(hardware, config, &mut memory);
        spare.replace(memory);
        started
    }

    /// Leaves in `memory` what it does not use.
    fn start_with(
        &self,
        hardware: H,
        config: &ProfilerConfig,
        memory: &mut Option<PinnedMemory>,
    ) -> Result<Started, Error> {
        if config.given_events().len() > MOST_EVENTS {
            return Err(Error::TooManyEvents { capacity: MOST_EVENTS });
        }
        let mut running = Running {
            cpuid: Enumeration::read(&|leaf, subleaf| hardware.cpuid(leaf, subleaf)),
            started_at: hardware.timestamp(),
            config: config.clone().simulated(config.is_simulated || hardware.is_simulated()),
            clock: None,
            why_timer: None,
            events: Vec::new(),
            handler_calls: None,
            missing: [None; 2],
        };
        running.why_timer = match self.pmu.init_or_give_back(hardware, config.options.clone()) {
            // The second is a try after refused events.
            Ok(()) | Err((Error::AlreadyInitialised, _)) => self.pmu.self_test().err(),
            Err((why, hardware)) => {
                running.clock = hardware;
                Some(why)
            }
        };
        match running.why_timer {
            // This is the kernel's mistake, and not the machine's limit.
            Some(why @ (Error::ReservedVector(_) | Error::WrongCpu { .. })) => return Err(why),
            Some(_) => {}
            None => self.open_all(&mut running, memory).inspect_err(|_| {
                *memory = rejoin(memory.take(), self.pmu.disable_pebs().ok());
            })?,
        }
        let has = |missing: Option<Error>| {
            config.has_flight_recorder && running.why_timer.is_none() && missing.is_none()
        };
        let [has_branches, has_trace] = running.missing.map(has);
        let (why_timer, has_lbr_stacks) = (running.why_timer, running.handler_calls.is_some());
        let group = running.events.clone();
        self.running.set(running);
        // A sample that came before this would belong to no event that the log knows.
        group.iter().try_for_each(|(id, _)| self.pmu.enable(*id))?;
        Ok(Started { why_timer, has_lbr_stacks, has_branches, has_trace })
    }

    fn open_all(
        &self,
        running: &mut Running<H>,
        memory: &mut Option<PinnedMemory>,
    ) -> Result<(), Error> {
        let config = &running.config;
        let events = config.given_events();
        if events.iter().any(|event| event.precision() != Precision::None)
            && let Some(store) = memory.as_mut().map(|memory| memory.split_off(DEBUG_STORE))
        {
            // An event that demands PEBS is refused below, and one that only prefers it does without.
            let demands = events.iter().any(|event| event.precision() > Precision::IfPossible);
            if let Err(Returned { error, value }) = self.pmu.enable_pebs(store) {
                *memory = rejoin(memory.take(), Some(value));
                if demands && error != Error::AlreadyInitialised {
                    return Err(error);
                }
            }
        }
        if events.iter().any(|event| event.branch_filter().is_some()) {
            self.pmu.enable_lbr()?;
        } else if config.stacks_by_lbr {
            running.handler_calls = self.count_handler_calls();
        }
        for &event in events {
            let event = match (event.sampling(), running.handler_calls) {
                (Sampling::Off, _) => event,
                (_, Some(_)) => event.with_branches(CALL_STACK),
                (_, None) if config.options.unwinder.is_some() => event.with_stack(),
                (_, None) => event,
            };
            match self.pmu.open(event.disabled()) {
                Ok(id) => _ = running.events.push((id, event)),
                Err(why) => {
                    for (id, _) in running.events.iter() {
                        _ = self.pmu.close(*id);
                    }
                    return Err(why);
                }
            }
        }
        if config.has_flight_recorder {
            running.missing = self.start_flight_recorder(&running.events, memory);
        }
        Ok(())
    }

    /// In ring 0, an LBR call stack ends with the calls from the kernel's interrupt entry to the
    /// driver. They are the same each time, so one sample in a known function tells their number.
    fn count_handler_calls(&self) -> Option<usize> {
        self.pmu.enable_lbr().ok()?;
        let event = Event::INSTRUCTIONS.period(1500).with_branches(CALL_STACK);
        self.pmu.await_interrupt(event).ok()?;
        let (mut details, mut found) = (Details::new(), None);
        while let Some(sample) = self.pmu.next_sample(&mut details) {
            let ip = sample.interrupted.map_or(0, |state| state.ip);
            let is_call =
                |kind| matches!(kind, None | Some(BranchKind::Call | BranchKind::IndirectCall));
            let leads_there = |to: u64| ip.wrapping_sub(to) < 16;
            let mut calls = (0..BranchEntry::MAX).zip(details.branches());
            let last_call = calls.find(|(_, it)| is_call(it.kind) && leads_there(it.to));
            found = found.or(last_call.map(|(newer, _)| newer));
        }
        found
    }

    /// Returns why it has no branches, and why no trace. Where a core cannot have both, the trace
    /// tells more, unless events need the LBR.
    fn start_flight_recorder(
        &self,
        events: &[(crate::EventId, Event)],
        memory: &mut Option<PinnedMemory>,
    ) -> [Option<Error>; 2] {
        let is_sampled = events.iter().any(|(_, event)| event.branch_filter().is_some());
        let is_shared =
            self.pmu.capabilities().is_ok_and(|it| it.microarch.shares_lbr_with_trace());
        let trace = match is_sampled && is_shared {
            true => Err(Error::NoTrace(NoTrace::LbrIsOn)),
            false => self.start_trace(memory),
        };
        let branches = match self.pmu.record_branches(Some(BranchFilter::ANY)) {
            // A snapshot then shows what the events record.
            Err(Error::BranchesRefused(Refusal::OtherBranchFilter)) => Ok(()),
            recorded => recorded,
        };
        [branches.err(), trace.err()]
    }

    fn start_trace(&self, memory: &mut Option<PinnedMemory>) -> Result<(), Error> {
        let config = TraceConfig::new(TraceMode::Ring);
        let none = Error::NoTrace(NoTrace::MemoryTooSmall(config.memory_for(4096)));
        let (error, unused) = match self.pmu.new_trace(config, memory.take().ok_or(none)?) {
            Ok(trace) => match self.pmu.start_trace(trace) {
                Ok(()) => return Ok(()),
                Err(Returned { error, value }) => (error, value.into_memory(None)),
            },
            Err(Returned { error, value }) => (error, Some(value)),
        };
        *memory = unused;
        Err(error)
    }
}

/// Puts the debug store back at the end of the memory that it was split from.
pub(super) fn rejoin(
    head: Option<PinnedMemory>,
    store: Option<PebsMemory>,
) -> Option<PinnedMemory> {
    match (head, store) {
        (Some(mut head), Some(PebsMemory::Pinned(store))) => {
            // Any other store is one that the kernel has given to the driver by itself.
            _ = head.join(store);
            Some(head)
        }
        (None, Some(PebsMemory::Pinned(store))) => Some(store),
        (head, _) => head,
    }
}
