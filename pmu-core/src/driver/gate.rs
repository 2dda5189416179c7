//! The gate that makes the driver safe against an NMI on any of its instructions.
//!
//! Interrupts are off inside the driver, but an NMI can still come. Its handler only tries the
//! lock. Where that is held, it leaves a mark, and the holder serves the PMI after letting go.

use super::{Driver, Installed, Pmu};
use crate::bank::Bank;
use crate::discovery::Capabilities;
use crate::error::Error;
use crate::hardware::{Hardware, Interrupted};
use crate::msr::{self, global};
use crate::sample::{pack_state, unpack_state};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64};

pub(super) struct Gate {
    /// Whether the PMI is routed to the driver now.
    listening: AtomicBool,
    /// The mark: the state that a deferred PMI interrupted. The first word says if there is one.
    deferred: [AtomicU64; 3],
}

impl Gate {
    pub(super) const fn new() -> Self {
        Self { listening: AtomicBool::new(false), deferred: [const { AtomicU64::new(0) }; 3] }
    }

    pub(super) fn is_listening(&self) -> bool {
        self.listening.load(SeqCst)
    }

    pub(super) fn listen(&self, listening: bool) {
        self.listening.store(listening, SeqCst);
    }

    /// An earlier mark stays: it is closer to the overflow, and the holder may be reading it.
    pub(super) fn defer(&self, interrupted: Interrupted) {
        let [present, ip, sp] = &self.deferred;
        if present.load(SeqCst) == 0 {
            let words = pack_state(Some(interrupted));
            ip.store(words[1], Relaxed);
            sp.store(words[2], Relaxed);
            present.store(words[0], SeqCst);
        }
    }

    pub(super) fn deferred(&self) -> Option<Interrupted> {
        let [present, ip, sp] = &self.deferred;
        unpack_state([present.load(SeqCst), ip.load(Relaxed), sp.load(Relaxed)])
    }

    pub(super) fn take_deferred(&self) -> Option<Interrupted> {
        self.deferred().inspect(|_| self.deferred[0].store(0, SeqCst))
    }
}

/// The APIC id that the CPU which runs this had at reset.
pub(super) fn apic_id<H: Hardware>(hardware: &H, on: &Capabilities) -> u32 {
    let short = hardware.cpuid(1, 0).ebx >> 24;
    let long = if on.cpuid.highest_leaf >= 0xB { hardware.cpuid(0xB, 0).edx } else { 0 };
    // Some hypervisors fill in only one of the two.
    long | short
}

impl<H: Hardware> Installed<H> {
    /// It takes CPUID, which is slow and makes a guest exit.
    pub(super) fn is_on_its_cpu(&self) -> bool {
        apic_id(&self.hardware, &self.setup.capabilities) == self.apic_id
    }

    /// For a hypervisor whose LVT entry does not mask itself.
    pub(super) fn has_overflow(&self) -> bool {
        let capabilities = &self.setup.capabilities;
        // SAFETY: the register exists from version 2 on.
        let status = || unsafe { self.hardware.rdmsr(msr::GLOBAL_STATUS) };
        let buffers =
            (global::PEBS_THRESHOLD | global::TRACE_REGION_FULL) & !self.units.foreign_status();
        let causes = capabilities.usable_counters().global_bits() | buffers;
        capabilities.version() >= 2 && status() & causes != 0
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// What start-up has made, for a call that must come from the driver's own CPU.
    pub(super) fn installed(&self) -> Result<&Installed<H>, Error> {
        let installed = self.installed.get().ok_or(Error::NotInitialised)?;
        if cfg!(debug_assertions) && !installed.is_on_its_cpu() {
            return Err(Error::WrongCpu { owner: installed.apic_id });
        }
        self.last_nmi.forget();
        Ok(installed)
    }

    /// Runs `operation` inside the gate, unless the counters are set up for a guest or the driver
    /// has shut down.
    pub(super) fn locked<R>(
        &self,
        mut operation: impl FnMut(&mut Driver<'_, H>) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let mut result = Err(Error::Busy);
        self.enter(self.installed()?, &mut |driver| {
            result = match (driver.state.is_shut_down, driver.state.lending.is_in_guest) {
                (true, _) => Err(Error::NotInitialised),
                (_, true) => Err(Error::InGuest),
                _ => operation(driver),
            };
        });
        result
    }

    /// Runs `operation` inside the gate, unless that is held, and then any PMI that it deferred.
    /// This takes a `dyn` so that a kernel has one copy of it.
    pub(super) fn enter(
        &self,
        installed: &Installed<H>,
        operation: &mut dyn FnMut(&mut Driver<'_, H>),
    ) -> bool {
        installed.hardware.without_interrupts(|| {
            let entered = self.try_enter(installed, operation);
            // The mark is looked at with the lock free, or one could be left just before release.
            while entered && self.gate.deferred().is_some() {
                let replayed = self.try_enter(installed, &mut |driver| {
                    if let Some(interrupted) = driver.gate.take_deferred() {
                        driver.serve(interrupted);
                    }
                });
                if !replayed {
                    break;
                }
            }
            entered
        })
    }

    #[inline(never)]
    fn try_enter(
        &self,
        installed: &Installed<H>,
        operation: &mut dyn FnMut(&mut Driver<'_, H>),
    ) -> bool {
        let Some(mut guard) = self.guarded.try_lock() else { return false };
        let guarded = &mut *guard;
        let Installed { hardware, setup, units, .. } = installed;
        operation(&mut Driver {
            bank: Bank { hardware, capabilities: &setup.capabilities, shadow: &mut guarded.shadow },
            setup,
            state: &mut guarded.state,
            slots: &mut guarded.slots,
            postings: &self.postings,
            ring: &self.ring,
            gate: &self.gate,
            hears_of_unmaps: &self.hears_of_unmaps,
            units,
            snapshots: &self.snapshots,
            tracer: &self.tracer,
            now: 0,
            can_unwind: false,
        });
        true
    }
}
