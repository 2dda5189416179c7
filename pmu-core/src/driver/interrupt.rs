//! The PMI handler.
//!
//! An overflow sets a status bit at once, and the interrupt comes some instructions later. Its
//! delivery masks the LVT entry, and a request that meets the mask is dropped. So the handler stops
//! the counters, serves every overflow, and unmasks on each way out.

use super::slot::those;
use super::{Driver, Installed, Pmu};
use crate::bits::{bit, ones};
use crate::event::Flags;
use crate::event::needs::Source;
use crate::hardware::{Hardware, Interrupted};
use crate::model::Unmask;
use crate::msr::{global, lvt, select};
use crate::options::Pmi;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Whether an interrupt was the PMU's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Handled {
    /// It came from somewhere else.
    NotOurs,
    /// It was a PMI, for this many counters and buffers: 0 if it outlived its event, or was served
    /// in the NMI just before.
    Served(u8),
    /// It was a PMI that landed inside the driver, which will serve it on its way out.
    Deferred,
    /// The driver is that of another CPU. Only debug builds find that out.
    WrongCpu,
}

impl Handled {
    /// Whether the PMU accounts for the interrupt.
    pub const fn is_ours(self) -> bool {
        !matches!(self, Self::NotOurs | Self::WrongCpu)
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// Serves the PMI. Call it from the handler of the NMI, or of the vector that
    /// [`Options::pmi`](crate::Options::pmi) named. It may interrupt any code, the driver's too.
    ///
    /// NMIs that come close together are merged, so ask the NMI's other users whatever this says.
    pub fn handle_pmi(&self, interrupted: Interrupted) -> Handled {
        let Some(installed) = self.installed.get().filter(|_| self.gate.is_listening()) else {
            return Handled::NotOurs;
        };
        if cfg!(debug_assertions) && !installed.is_on_its_cpu() {
            return Handled::WrongCpu;
        }
        let stopped = self.snapshots.stop_for_handler(&installed.hardware);
        let mut handled = self.serve_or_defer(installed, interrupted);
        if installed.setup.options.pmi == Pmi::Nmi {
            handled = self.last_nmi.account(handled, interrupted, installed.hardware.timestamp());
        }
        if let Some(stopped) = stopped {
            self.snapshots.resume(installed, stopped);
        }
        handled
    }

    fn serve_or_defer(&self, installed: &Installed<H>, interrupted: Interrupted) -> Handled {
        let mut handled = Handled::NotOurs;
        let entered = self.enter(installed, &mut |driver| {
            // The holder may have left the gate, and not yet come back for its mark.
            let deferred = driver.gate.take_deferred();
            driver.can_unwind = deferred.is_none();
            handled = driver.serve(deferred.unwrap_or(interrupted));
            driver.can_unwind = false;
        });
        if entered {
            handled
        } else if is_masked(&installed.hardware) || installed.has_overflow() {
            self.gate.defer(interrupted);
            Handled::Deferred
        } else {
            Handled::NotOurs
        }
    }
}

/// The last NMI in which a PMI was served.
///
/// A PMI that comes during an NMI is latched, and the handler may serve its overflow there and then.
/// The latched NMI follows before any instruction has run, and finds nothing to do.
pub(super) struct LastNmi {
    /// The time stamp at its end, or 0.
    ended: AtomicU64,
    ip: AtomicU64,
    sp: AtomicU64,
}

impl LastNmi {
    /// The time-stamp ticks that the NMI's other users may take. An idle loop is at the same
    /// instruction for far longer.
    const WINDOW: u64 = 1 << 22;

    pub(super) const fn new() -> Self {
        Self { ended: AtomicU64::new(0), ip: AtomicU64::new(0), sp: AtomicU64::new(0) }
    }

    /// Any other call of the driver shows that the interrupted code has gone on.
    pub(super) fn forget(&self) {
        self.ended.store(0, Relaxed);
    }

    /// Claims one empty NMI that comes right behind a PMI.
    fn account(&self, handled: Handled, at: Interrupted, now: u64) -> Handled {
        let ended = self.ended.load(Relaxed);
        let place = (at.ip, at.sp.unwrap_or(0));
        let is_behind = ended != 0
            && now.wrapping_sub(ended) < Self::WINDOW
            && (self.ip.load(Relaxed), self.sp.load(Relaxed)) == place;
        let has_served = matches!(handled, Handled::Served(1..) | Handled::Deferred);
        self.ended.store(if has_served { now.max(1) } else { 0 }, Relaxed);
        self.ip.store(place.0, Relaxed);
        self.sp.store(place.1, Relaxed);
        if handled == Handled::NotOurs && is_behind { Handled::Served(0) } else { handled }
    }
}

/// An NMI does not name its sender, but only a PMI masks the entry.
fn is_masked<H: Hardware>(hardware: &H) -> bool {
    hardware.read_lvt() & lvt::MASKED != 0
}

impl<H: Hardware> Driver<'_, H> {
    pub(super) fn serve(&mut self, interrupted: Interrupted) -> Handled {
        let Some(entry) = self.setup.options.pmi.lvt_entry().filter(|_| !self.state.suspended)
        else {
            return Handled::NotOurs;
        };
        let entered = self.bank.hardware.timestamp();
        let pass = self.serve_once(interrupted, Some(entry));
        let mut causes = pass.causes;
        // An overflow between the start and a later unmask has lost its interrupt. One more pass is
        // enough, since from the unmask on every overflow gets an interrupt of its own.
        // A trace is not stopped with the counters, and can lose its interrupt at any moment.
        let may_have_lost = pass.ran_masked && self.can_overflow_in_handler()
            || pass.ours && self.tracer.is_streaming();
        if may_have_lost && self.status() != 0 {
            causes = causes.wrapping_add(self.serve_once(interrupted, None).causes);
        }
        let spent = self.bank.hardware.timestamp().saturating_sub(entered);
        self.slots.iter_mut().for_each(|slot| slot.sampler.note_time_in_handler(spent));
        if pass.ours { Handled::Served(causes) } else { Handled::NotOurs }
    }

    /// Serves what has overflowed, and unmasks the LVT `entry` if one is given.
    fn serve_once(&mut self, interrupted: Interrupted, entry: Option<u32>) -> Pass {
        if let Some(lbr) = self.units.lbr.get() {
            (lbr.hold)(self);
        }
        let may_be_frozen = self.state.freeze.is_on() && self.setup.capabilities.version() >= 4;
        let mut status = if may_be_frozen { self.status() } else { 0 };
        let frozen = status & global::COUNTERS_FROZEN != 0;
        if !frozen {
            self.bank.stop();
            status = self.status();
        }
        self.advance_clocks();
        self.state.lending.keep_overflows(status);

        // A status bit is only a hint: it may be stale, or stuck. The counter's value decides.
        let suspects = those(self.slots, |slot| {
            let metrics =
                if slot.source() == Source::SlotsWithMetrics { global::METRICS } else { 0 };
            slot.counter()
                .is_some_and(|counter| (counter.only().global_bits() | metrics) & status != 0)
        });
        let mut overflowed = self.collect_all(suspects);
        let buffers = self.serve_units(status, interrupted);
        let causes = (overflowed.count_ones() as u8).wrapping_add(buffers);
        let ours = causes != 0 || entry.is_some() && is_masked(self.bank.hardware);
        let moment = if frozen { Unmask::Midway } else { self.setup.capabilities.model.unmask };
        let entry = entry.filter(|_| ours);
        let unmask_if = |driver: &Self, now: Unmask| match entry {
            Some(entry) if now == moment => driver.bank.set_lvt(entry, false),
            _ => {}
        };

        unmask_if(self, Unmask::Early);
        let may_restart = !frozen && self.bank.freezes_in_smm();
        if may_restart {
            // After an SMI a counter may overflow as soon as it is armed, and that bit must stay.
            let counters = status & self.setup.capabilities.usable_counters().global_bits();
            self.bank.acknowledge(counters);
            status &= !counters;
            overflowed |= self.collect_all(suspects & !overflowed);
        }
        for index in ones(overflowed).map(|index| index as usize) {
            if let Some(slot) = self.slots.get_mut(index) {
                slot.sampler.note_interrupt(self.now, self.setup);
            }
            self.settle(index, Some(interrupted));
            self.arm(index);
        }
        // Clearing the status is the thaw, so it comes after all that reads the LBR.
        if let Some(lbr) = self.units.lbr.get() {
            (lbr.release)(self, ours);
        }
        if !frozen {
            self.bank.acknowledge(status);
        }
        unmask_if(self, Unmask::Midway);
        if frozen {
            // Frozen counters start at this write, so it comes last.
            self.bank.acknowledge(status);
        } else {
            // From the driver's copy: a legacy freeze has cleared the register.
            self.bank.start();
        }
        unmask_if(self, Unmask::Late);
        let ran_masked = entry.is_some() && (moment == Unmask::Late || may_restart);
        Pass { ours, causes, ran_masked }
    }

    /// Collects the events at these positions, and returns those that have overflowed.
    fn collect_all(&mut self, positions: u64) -> u64 {
        let overflowed = ones(positions).filter(|&index| self.collect(index as usize));
        overflowed.fold(0, |set, index| set | bit(index))
    }

    /// The bit of a counter that writes PEBS records only says that it is armed. Old records are
    /// told apart by such bits, so they are neither served nor cleared.
    fn status(&self) -> u64 {
        self.bank.status() & !self.state.pebs.counters() & !self.units.foreign_status()
    }

    fn can_overflow_in_handler(&self) -> bool {
        // A buffer that has just been emptied has room for many records, and each asks anew.
        let can_wait = self.state.pebs.is_batching() && !self.state.freeze.is_on();
        let running = self.slots.iter().filter(|slot| slot.place.is_some());
        running.filter(|slot| !(can_wait && slot.precise.is_some())).any(|slot| {
            let counts_sibling =
                slot.needs.is_some_and(|needs| needs.config & select::ANY_THREAD != 0);
            slot.event.has(Flags::KERNEL) || counts_sibling
        })
    }
}

struct Pass {
    ours: bool,
    /// The counters and buffers that it served.
    causes: u8,
    /// Whether the counters may have run before the unmask.
    ran_masked: bool,
}
