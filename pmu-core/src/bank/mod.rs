//! The registers of one PMU, with the differences between versions hidden.
//!
//! This is the only module that programs the counters. It keeps a copy of those that hardware never
//! changes, and skips writes that would change nothing. Bits that belong to others, such as
//! firmware's counters and the rest of IA32_DEBUGCTL, are carried along unchanged.

mod errata;
mod found;
mod freezes;
mod smm;
mod takeover;
mod wraps;

pub(crate) use found::Found;

use crate::bits::{bit, low_bits, when};
use crate::counter::{Counter, CounterSet};
use crate::discovery::{Capabilities, SLOTS_COUNTER};
use crate::hardware::{Hardware, MsrFault};
use crate::msr::{self, fixed_control, global, lvt, select};
use crate::schedule::Place;
use smm::Smm;

/// The driver's copy of the registers. It is all zeros at first, so a `static` costs no image.
pub(crate) struct Shadow {
    selects: [u64; 16],
    fixed_control: u64,
    /// What `fixed_control` will be at the next commit, so that several changes take one write.
    next_fixed_control: u64,
    extra_values: [u64; 8],
    known_extras: u8,
    /// The driver's bits in GLOBAL_CTRL. The register itself is cleared by a legacy freeze.
    running: u64,
    firmware_running: u64,
    /// Counters that may hold something other than zero.
    dirty: CounterSet,
    smm: Smm,
    smi_count: u32,
    /// Whether an SMI in a guest may have set bits of GLOBAL_CTRL.
    is_control_unknown: bool,
    /// Whether the driver has set TSX_FORCE_ABORT, and whether it was set before.
    aborting_transactions: bool,
    transactions_were_aborting: bool,
}

impl Shadow {
    pub(crate) const fn new() -> Self {
        Self {
            selects: [0; 16],
            fixed_control: 0,
            next_fixed_control: 0,
            extra_values: [0; 8],
            known_extras: 0,
            running: 0,
            firmware_running: 0,
            dirty: CounterSet::EMPTY,
            smm: Smm::Counted,
            smi_count: 0,
            is_control_unknown: false,
            aborting_transactions: false,
            transactions_were_aborting: false,
        }
    }
}

/// Every [`Counter`] given to a bank must be one of `capabilities.usable_counters()`, and every
/// selector must keep to `capabilities.config_mask()`. `Needs` sees to both.
pub(crate) struct Bank<'a, H> {
    pub(crate) hardware: &'a H,
    pub(crate) capabilities: &'a Capabilities,
    pub(crate) shadow: &'a mut Shadow,
}

impl<H: Hardware> Bank<'_, H> {
    /// Stops the driver's counters, all at one instant where there are global registers.
    pub(crate) fn stop(&mut self) {
        let is_unknown = core::mem::take(&mut self.shadow.is_control_unknown);
        if self.shadow.running != 0 || self.shadow.smm == Smm::Frozen || is_unknown {
            self.set_running(false);
        }
    }

    /// Starts the counters of the last commit.
    pub(crate) fn start(&mut self) {
        if self.shadow.running != 0 {
            self.restore_smm_freeze();
            self.set_running(true);
        }
    }

    fn set_running(&self, on: bool) {
        let Shadow { running, firmware_running, .. } = *self.shadow;
        if self.has_global_registers() {
            return self.write_msr(msr::GLOBAL_CTRL, firmware_running | when(on, running));
        }
        for counter in CounterSet::new(running as u32, 0).iter() {
            let selector = self.shadow.selects.get(usize::from(counter.number()));
            let selector = selector.filter(|_| on).copied().unwrap_or(0);
            self.write_msr(self.capabilities.select_msr(counter), selector);
        }
    }

    /// The driver's bits of the global status. Version 1 has no such register, so there every
    /// running counter is a suspect.
    pub(crate) fn status(&self) -> u64 {
        if !self.has_global_registers() {
            return self.shadow.running;
        }
        let ours = self.capabilities.usable_counters().global_bits()
            | global::METRICS
            | global::TRACE_REGION_FULL
            | global::LBRS_FROZEN
            | global::COUNTERS_FROZEN
            | global::PEBS_THRESHOLD
            | global::CONDITION_CHANGED;
        self.read_msr(msr::GLOBAL_STATUS) & ours
    }

    /// Clears status bits: those of usable counters, or any that [`status`](Self::status) gave.
    pub(crate) fn acknowledge(&self, bits: u64) {
        if bits != 0 && self.has_global_registers() {
            self.write_msr(msr::GLOBAL_STATUS_RESET, bits);
        }
    }

    pub(crate) fn read(&self, counter: Counter) -> u64 {
        // SAFETY: the counter is a usable one, so discovery found it on this processor.
        unsafe { self.hardware.rdpmc(counter.rdpmc_index()) }
    }

    /// Loads zero, or a value within [`Capabilities::longest_run`] of the overflow. Fixed counters
    /// and full-width writes take any.
    pub(crate) fn load(&mut self, counter: Counter, value: u64) {
        let value = value & self.capabilities.value_mask(counter);
        self.write_msr(self.capabilities.value_msr(counter), value);
        self.shadow.dirty = self.shadow.dirty | counter.only();
    }

    /// Whether [`install`](Self::install) would change a general-purpose counter's selector.
    pub(crate) fn is_new_selector(&self, counter: Counter, selector: u64) -> bool {
        !counter.is_fixed()
            && self.shadow.selects.get(usize::from(counter.number())) != Some(&selector)
    }

    /// Gives a place an event, as the values of its extra register and of IA32_PERFEVTSEL.
    pub(crate) fn install(&mut self, place: Place, config1: u64, selector: u64) {
        if let Some(register) = place.extra_register {
            self.set_extra(register, config1);
        }
        if let Some(counter) = place.counter {
            self.configure(counter, selector);
        }
    }

    fn configure(&mut self, counter: Counter, selector: u64) {
        if counter.is_fixed() {
            let field = [
                (select::KERNEL, fixed_control::KERNEL),
                (select::USER, fixed_control::USER),
                (select::ANY_THREAD, fixed_control::ANY_THREAD),
                (select::INTERRUPT, fixed_control::INTERRUPT),
                (select::ADAPTIVE, fixed_control::ADAPTIVE),
            ]
            .into_iter()
            .fold(
                0,
                |field, (wanted, bit)| if selector & wanted != 0 { field | bit } else { field },
            );
            let shift = counter.number() * 4;
            let others =
                self.shadow.next_fixed_control & !((fixed_control::ADAPTIVE | 0xF) << shift);
            self.shadow.next_fixed_control = others | field << shift;
            // An SMI would start the counter with its last owner's rings.
            if self.shadow.smm == Smm::Frozen {
                self.write_fixed_control();
            }
        } else if self.is_new_selector(counter, selector) {
            if let Some(copy) = self.shadow.selects.get_mut(usize::from(counter.number())) {
                *copy = selector;
            }
            // Before the selector, since an SMI may start the counter at once.
            if self.capabilities.cpuid.tsx_takes_counter_3 && counter.number() == 3 && selector != 0
            {
                self.abort_transactions(true);
            }
            // In version 1 the selector's own enable bit is what starts the counter.
            if self.has_global_registers() || selector == 0 {
                self.write_msr(self.capabilities.select_msr(counter), selector);
            }
        }
    }

    fn write_fixed_control(&mut self) {
        if self.shadow.fixed_control != self.shadow.next_fixed_control {
            self.shadow.fixed_control = self.shadow.next_fixed_control;
            self.write_msr(msr::FIXED_CTR_CTRL, self.shadow.fixed_control);
        }
    }

    /// Sets a working extra register, by its position in the model's list.
    fn set_extra(&mut self, position: u8, value: u64) {
        let register = self.capabilities.model.extra_registers.get(usize::from(position));
        let copy = self.shadow.extra_values.get_mut(usize::from(position));
        let (Some(register), Some(copy)) = (register, copy) else { return };
        let known = bit(position.into()) as u8;
        if core::mem::replace(copy, value) != value || self.shadow.known_extras & known == 0 {
            self.shadow.known_extras |= known;
            self.write_msr(register.msr(), value & register.valid);
        }
    }

    /// Settles which counters run from the next start. The others keep their selectors, which saves
    /// writes on a task switch, unless `tidy` asks to leave no trace or an SMI could start them.
    pub(crate) fn commit(&mut self, in_use: CounterSet, metrics: bool, tidy: bool) {
        let stays_thawed = self.shadow.smm == Smm::ClearedByExit && in_use.is_empty();
        if tidy || self.freezes_in_smm() && !stays_thawed {
            for counter in self.capabilities.usable_counters().without(in_use).iter() {
                self.configure(counter, 0);
            }
        }
        self.write_fixed_control();
        let uses_counter_3 = in_use.contains(Counter::general(3));
        if self.capabilities.cpuid.tsx_takes_counter_3 && (uses_counter_3 || tidy) {
            self.abort_transactions(uses_counter_3);
        }
        self.shadow.running = in_use.global_bits() | if metrics { global::METRICS } else { 0 };
    }

    /// Leaves these bits of the last commit out of the next start. The counters must be stopped.
    pub(crate) fn hold_back(&mut self, bits: u64) {
        self.shadow.running &= !bits;
    }

    /// The value of GLOBAL_CTRL with which `bits` run beside firmware's counters.
    pub(crate) fn global_control(&self, bits: u64) -> u64 {
        self.shadow.firmware_running | bits
    }

    /// Zeroes the counters that are not `in_use`, so that user code finds nothing in them.
    pub(crate) fn wipe(&mut self, in_use: CounterSet) {
        for counter in self.shadow.dirty.without(in_use).iter() {
            self.load(counter, 0);
        }
        self.shadow.dirty = in_use;
    }

    /// Reads the eight fractions. Only for a processor with `capabilities.metrics`.
    pub(crate) fn read_metrics(&self) -> u64 {
        // SAFETY: events that use PERF_METRICS are refused where discovery did not find it.
        unsafe { self.hardware.rdpmc(msr::RDPMC_METRICS) }
    }

    /// The fractions are shares of the slots counter, so both start from zero, and in this order.
    pub(crate) fn zero_metrics(&mut self) {
        self.load(SLOTS_COUNTER, 0);
        self.write_msr(msr::PERF_METRICS, 0);
    }

    /// Puts back fractions that were read with this many `slots`.
    pub(crate) fn load_metrics(&mut self, slots: u64, shares: u64) {
        self.load(SLOTS_COUNTER, slots);
        self.write_msr(
            msr::PERF_METRICS,
            shares & low_bits(u32::from(self.capabilities.metrics) << 3),
        );
    }

    /// Writes an entry from [`Pmi::lvt_entry`](crate::Pmi), masked or not.
    pub(crate) fn set_lvt(&self, entry: u32, masked: bool) {
        // SAFETY: the entry has a vector of 32 or more, or the NMI mode, and at most the mask.
        unsafe { self.hardware.write_lvt(entry | if masked { lvt::MASKED } else { 0 }) }
    }

    fn has_global_registers(&self) -> bool {
        self.capabilities.version() >= 2
    }

    fn read_msr(&self, address: u32) -> u64 {
        // SAFETY: each caller in this module has checked `capabilities` for the register.
        unsafe { self.hardware.rdmsr(address) }
    }

    fn try_read_msr(&self, address: u32) -> Result<u64, MsrFault> {
        // SAFETY: this module reads only control and identification registers, which has no effect.
        unsafe { self.hardware.try_rdmsr(address) }
    }

    fn write_msr(&self, address: u32, value: u64) {
        // SAFETY: each caller in this module has checked `capabilities` for the register, and sets
        // only bits that it read there or that discovery found. None of the registers names memory,
        // and PEBS_ENABLE and RTIT_CTL only ever lose bits.
        unsafe { self.hardware.wrmsr(address, value) }
    }
}
