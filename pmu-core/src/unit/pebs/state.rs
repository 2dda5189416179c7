//! The PEBS unit of one CPU: its debug store, and the registers that point the processor at it.
//! "Setting up the PEBS Buffer", in volume 3B of Intel's SDM, gives the order of the steps.

use super::Pebs;
use super::store::{DebugStore, PebsMemory};
use crate::cpu::discovery::Capabilities;
use crate::error::{Error, NoPebs};
use crate::hw::hardware::Hardware;
use crate::hw::msr::{self, misc_enable};
use crate::hw::probe::{SavedMsrs, peek};
use crate::unit::Owner;
use crate::util::maybe::Maybe;

/// What PEBS can do on this core, and where it writes.
#[derive(Clone, Copy)]
pub(crate) struct PebsBuffer {
    pub(crate) pebs: Pebs,
    pub(crate) store: DebugStore,
}

pub(crate) struct PebsUnit {
    /// While a guest runs, the processor would write the host's records through the guest's page
    /// tables. So the unit is the guest's for each run, although no guest can use it.
    pub(crate) owner: Owner,
    /// The buffer while PEBS is on, and its memory in the form in which the kernel gave it.
    buffer: Maybe<(PebsBuffer, PebsMemory)>,
    /// Copies of IA32_PEBS_ENABLE and MSR_PEBS_DATA_CFG.
    enable: u64,
    data_cfg: u64,
    /// Whether IA32_DS_AREA points at the buffer, and the copy of MSR_PEBS_DATA_CFG is valid.
    is_loaded: bool,
    /// The counters that the records in the buffer can be for, by their status bits.
    pub(crate) counters: u64,
    /// Whether many records wait for one interrupt, which Linux calls large PEBS.
    pub(crate) is_large: bool,
    /// Whether some record was never written or cannot be read. Its counter was then not reloaded.
    pub(crate) has_lost_records: bool,
    saved: SavedMsrs<2>,
}

impl PebsUnit {
    pub(crate) const fn new() -> Self {
        Self {
            owner: Owner::Host,
            buffer: Maybe::none(),
            enable: 0,
            data_cfg: 0,
            is_loaded: false,
            counters: 0,
            is_large: false,
            has_lost_records: false,
            saved: SavedMsrs::new(),
        }
    }

    /// Turns off PEBS that an earlier kernel has left on, which would write to where its buffer was.
    pub(crate) fn stop_inherited<H: Hardware>(hardware: &H, on: &Capabilities) {
        let has_pebs = on.cpuid.debug_store
            && peek(hardware, msr::IA32_MISC_ENABLE)
                .is_some_and(|bits| bits & misc_enable::PEBS_UNAVAILABLE == 0);
        if has_pebs && let Some(enabled @ 1..) = peek(hardware, msr::IA32_PEBS_ENABLE) {
            let firmwares = enabled & on.held_by_firmware.global_bits();
            // SAFETY: the register exists, and only loses bits.
            unsafe { hardware.wrmsr(msr::IA32_PEBS_ENABLE, firmwares) };
        }
    }

    /// Takes `memory` as the debug store. If this succeeds, the caller must drop its own.
    pub(crate) fn turn_on<H: Hardware>(
        &mut self,
        hardware: &H,
        on: &Capabilities,
        memory: &PebsMemory,
    ) -> Result<Pebs, Error> {
        if self.buffer().is_some() {
            return Err(Error::AlreadyInitialised);
        }
        let pebs = Pebs::discover(hardware, on).map_err(Error::NoPebs)?;
        let store = memory.to_store();
        if store.bytes() < DebugStore::SMALLEST {
            return Err(Error::NoPebs(NoPebs::StoreTooSmall(DebugStore::SMALLEST)));
        }
        store.claim().map_err(Error::NoPebs)?;
        self.saved.save(hardware, msr::IA32_DS_AREA, u64::MAX);
        if pebs.is_adaptive {
            self.saved.save(hardware, msr::MSR_PEBS_DATA_CFG, u64::MAX);
        }
        self.buffer.replace(Some((PebsBuffer { pebs, store }, memory.duplicate())));
        Ok(pebs)
    }

    /// Gives the memory back. No counter may be enabled for PEBS.
    pub(crate) fn turn_off<H: Hardware>(&mut self, hardware: &H) -> Option<PebsMemory> {
        let (buffer, memory) = self.buffer.take()?;
        if core::mem::take(&mut self.is_loaded) {
            // SAFETY: the register has been written before, and nothing is on that would use it.
            unsafe { hardware.wrmsr(msr::IA32_DS_AREA, 0) };
        }
        buffer.store.release();
        Some(memory)
    }

    /// Puts the registers back as they were found, after [`turn_off`](Self::turn_off).
    pub(crate) fn restore<H: Hardware>(&self, hardware: &H) {
        self.saved.restore(hardware);
    }

    /// Notes that the registers may have been reset, as in a sleep.
    pub(crate) const fn forget_registers(&mut self) {
        self.is_loaded = false;
    }

    /// `None` while PEBS is off.
    pub(crate) fn buffer(&self) -> Option<PebsBuffer> {
        self.buffer.get().map(|(buffer, _)| *buffer)
    }

    pub(crate) fn has_records(&self) -> bool {
        self.buffer().is_some_and(|buffer| buffer.store.has_records())
    }

    /// The size of the records that hold every group in MSR_PEBS_DATA_CFG.
    pub(crate) fn largest_record_words(&self, pebs: &Pebs) -> usize {
        pebs.record_words(self.data_cfg)
    }

    /// Points the processor at the buffer, with `data_cfg` for the contents of its records, and asks
    /// for an interrupt after up to `records` of them. Some may be basic records, with no group.
    pub(crate) fn configure<H: Hardware>(
        &mut self,
        hardware: &H,
        data_cfg: u64,
        records: usize,
        has_basic_records: bool,
    ) {
        let Some(PebsBuffer { pebs, store }) = self.buffer() else { return };
        if !self.is_loaded {
            // SAFETY: discovery found the debug store. Its table was reset when it was claimed, and
            // from then on its limits stay within memory that the kernel has pinned for this.
            unsafe { hardware.wrmsr(msr::IA32_DS_AREA, store.address()) };
        }
        if pebs.is_adaptive && (!self.is_loaded || self.data_cfg != data_cfg) {
            // SAFETY: adaptive PEBS has the register and its four groups, and LBR entries are asked
            // for only up to the depth of an LBR that exists.
            unsafe { hardware.wrmsr(msr::MSR_PEBS_DATA_CFG, data_cfg) };
        }
        (self.is_loaded, self.data_cfg) = (true, data_cfg);

        let largest = self.largest_record_words(&pebs);
        let smallest = if has_basic_records { pebs.record_words(0) } else { largest };
        let capacity = store.capacity(largest, &pebs);
        // Records go on coming while the interrupt is on its way, so some room stays free for them.
        let spare = (pebs.counters.0.count_ones() as usize).max(capacity / 8);
        let threshold = capacity.saturating_sub(spare).saturating_mul(largest);
        let threshold = threshold.min(records.saturating_mul(smallest)).max(smallest);
        store.set_limits(capacity.saturating_mul(largest), threshold);
        self.is_large = threshold >= largest.saturating_mul(16);
    }

    /// Writes IA32_PEBS_ENABLE. A bit may be set only after [`configure`](Self::configure).
    pub(crate) fn set_enable<H: Hardware>(&mut self, hardware: &H, bits: u64) {
        if core::mem::replace(&mut self.enable, bits) != bits {
            // SAFETY: the bits are those of counters that can write records, and `configure` has said
            // where to.
            unsafe { hardware.wrmsr(msr::IA32_PEBS_ENABLE, bits) };
        }
    }

    pub(crate) fn clear_enable<H: Hardware>(&mut self, hardware: &H, bits: u64) {
        self.set_enable(hardware, self.enable & !bits);
    }
}
