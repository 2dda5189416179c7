//! From the rings to the log. It takes no lock, so a panic can come in the middle of anything.

use super::config::MOST_EVENTS;
use super::{Cpu, Profiler, Running};
use crate::error::Error;
use crate::hw::hardware::Hardware;
use crate::profiler::log::{Note, Writer};
use crate::sample::Details;
use crate::sample::count::Count;
use crate::sample::event_id::EventId;
use crate::unit::lbr::BranchSnapshot;
use crate::unit::pt::Trace;
use core::fmt::Display;
use core::sync::atomic::Ordering::Relaxed;

/// A log that has lost its start, or is picked up half-way, is whole again after so many records.
const DESCRIBE_EVERY: u64 = 1024;
/// The number of the timer among the events.
const TIMER: u64 = MOST_EVENTS as u64;

impl<H: Hardware, const CPUS: usize, const SAMPLES: usize, const EVENTS: usize>
    Profiler<H, CPUS, SAMPLES, EVENTS>
{
    /// Empties every CPU's ring into the log. Call it now and then, from any CPU and outside the
    /// handlers, which never wait for it.
    ///
    /// `sink` gets one record at a time, of under 1,000 bytes. If other output can come in the
    /// middle of one, that one is lost.
    pub fn write(&self, mut sink: impl FnMut(&[u8])) {
        if let Some(mut writer) = self.writer(&mut sink) {
            self.write_samples(&mut writer);
        }
    }

    /// Like [`write`](Self::write), and marks the log as complete. Each CPU should have
    /// [stopped](Self::stop).
    pub fn finish(&self, mut sink: impl FnMut(&[u8])) {
        if let Some(mut writer) = self.writer(&mut sink) {
            self.write_samples(&mut writer);
            writer.end();
        }
    }

    /// Writes the flight recorder of this CPU: `message`, the last branches, the trace and the
    /// counts, and then the samples that are waiting. Call it first thing in the panic handler.
    ///
    /// It neither allocates nor waits, wherever the panic came from. So `sink` must not wait for a
    /// lock that the code which panicked may hold.
    #[inline(always)]
    pub fn dump(&self, cpu: usize, message: &dyn Display, mut sink: impl FnMut(&[u8])) {
        let Some(own) = self.cpus.get(cpu) else {
            core::hint::cold_path();
            return;
        };
        // The trace must end where the panic has led, and not in the reading of the LBR. A proper
        // pause must wait for that, since its calls would overwrite entries.
        own.pmu.halt_trace();
        let branches = own.pmu.snapshot_branches();
        self.dump_rest(cpu as u64, own, message, branches.as_ref(), &mut sink);
    }

    #[inline(never)]
    fn dump_rest(
        &self,
        number: u64,
        cpu: &Cpu<H, EVENTS, SAMPLES>,
        message: &dyn Display,
        branches: Option<&BranchSnapshot>,
        sink: &mut dyn FnMut(&[u8]),
    ) {
        let mut write = |trace: Option<&Trace>| {
            let (time, events) = (cpu.now(), cpu.running.get().map_or(&[][..], |it| &it.events));
            let counts: [_; MOST_EVENTS] =
                core::array::from_fn(|index| cpu.pmu.read(events.get(index)?.0).ok());
            let Some(mut writer) = self.writer(sink) else { return };
            self.describe(&mut writer);
            writer.note(number, time, Note::Panic, message);
            let missing = cpu.running.get().into_iter().flat_map(|it| it.missing).flatten();
            for why in missing {
                writer.note(number, time, Note::Missing, &why);
            }
            let failure = trace.and_then(Trace::failure).map(Error::NoTrace);
            if let Some(why) = &failure {
                writer.note(number, time, Note::Missing, why);
            }
            if let Some(branches) = branches {
                writer.snapshot(number, time, branches.entries());
            }
            for ((event, count), (id, _)) in (0..TIMER).zip(counts).zip(events) {
                let lost = cpu.pmu.totals(*id).ok().map(|totals| totals.samples.lost);
                if let Some(count) = &count {
                    writer.total([number, event, time], count, lost);
                }
            }
            if let Some(trace) = trace {
                writer.trace(number, time, trace);
            }
            _ = cpu.pmu.flush();
            self.write_samples(&mut writer);
            writer.end();
        };
        let mut is_written = false;
        _ = cpu.pmu.with_trace(|trace| {
            is_written = true;
            write(Some(trace));
        });
        if !is_written {
            write(None);
        }
    }

    fn started(&self) -> impl Iterator<Item = (u64, &Cpu<H, EVENTS, SAMPLES>, &Running<H>)> {
        let numbered = (0..CPUS as u64).zip(&self.cpus);
        numbered.filter_map(|(number, cpu)| Some((number, cpu, cpu.running.get()?)))
    }

    /// There is nothing to write until a CPU has started.
    fn writer<'a>(&'a self, sink: &'a mut dyn FnMut(&[u8])) -> Option<Writer<'a>> {
        let (_, _, first) = self.started().next()?;
        let mine = (first.started_at ^ first.started_at >> 16) & 0xFFFF | 1 << 16;
        let tag = self.tag.compare_exchange(0, mine, Relaxed, Relaxed).err().unwrap_or(mine) as u16;
        Some(Writer { format: first.config.format, tag, sequence: &self.sequence, sink })
    }

    fn describe(&self, writer: &mut Writer<'_>) {
        self.describe_at.store(self.sequence.load(Relaxed).wrapping_add(DESCRIBE_EVERY), Relaxed);
        let Some((_, _, Running { config, cpuid, .. })) = self.started().next() else { return };
        let hz = config.options.tsc_hz.or(cpuid.tsc_hz).unwrap_or(0);
        writer.machine(cpuid, hz, &config.image, config.is_simulated);
        if let Some((_, cpu, running)) = self.started().find(|(.., it)| it.why_timer.is_none()) {
            for (number, (_, event)) in (0..TIMER).zip(&running.events) {
                let encoding = cpu.pmu.capabilities().ok().and_then(|on| event.encoding(on).ok());
                writer.event(number, event, encoding);
            }
        }
        if self.started().any(|(.., running)| running.why_timer.is_some()) {
            writer.timer_event(TIMER, config.options.unwinder.is_some());
        }
    }

    fn write_samples(&self, writer: &mut Writer<'_>) {
        let mut details = Details::new();
        for (number, cpu, running) in self.started() {
            // A CPU that starts late may bring the first event of its kind.
            if !cpu.has_told_why.swap(true, Relaxed) {
                self.describe(writer);
                if let Some(why) = &running.why_timer {
                    writer.note(number, running.started_at, Note::WhyTimer, why);
                }
            }
            let stopped = cpu.stopped.get();
            // A sink that is slower than the samples must not keep its caller for good.
            for _ in 0..SAMPLES {
                let Some(sample) = cpu.pmu.next_sample(&mut details) else { break };
                if self.sequence.load(Relaxed) >= self.describe_at.load(Relaxed) {
                    self.describe(writer);
                }
                let ids = (0..TIMER).zip(running.events.iter().map(|(id, _)| *id));
                let mut ids = ids.chain([(TIMER, EventId::TIMER)]);
                if let Some((event, _)) = ids.find(|(_, id)| *id == sample.event) {
                    writer.sample([number, event], &sample, &details, running.handler_calls);
                }
            }
            if let Some((time, totals)) = stopped
                && !cpu.has_told_totals.swap(true, Relaxed)
            {
                for (event, it) in (0..TIMER).zip(totals) {
                    writer.total([number, event, *time], &it.count, Some(it.samples.lost));
                }
                cpu.write_ticks(number, *time, running, writer);
            } else if stopped.is_none() && cpu.lost_ticks.load(Relaxed) != 0 {
                cpu.write_ticks(number, 0, running, writer);
            }
        }
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Cpu<H, EVENTS, SAMPLES> {
    fn write_ticks(&self, number: u64, time: u64, running: &Running<H>, writer: &mut Writer<'_>) {
        if running.why_timer.is_some() {
            let count =
                Count { value: self.ticks.load(Relaxed), has_run: true, ..Count::default() };
            writer.total([number, TIMER, time], &count, Some(self.lost_ticks.load(Relaxed)));
        }
    }
}
