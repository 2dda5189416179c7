//! Marking the counts that an SMI or an unseen wrap has spoilt.

use super::Driver;
use super::slot::those;
use crate::bits::ones;
use crate::hardware::Hardware;
use crate::options::Pmi;

impl<H: Hardware> Driver<'_, H> {
    /// Call it before the set of running events changes, and after a read. Returns whether there
    /// was an SMI that the counters saw.
    pub(super) fn check_for_smi(&mut self) -> bool {
        let has_smi = self.bank.has_new_smi();
        if has_smi {
            for slot in self.slots.iter_mut().filter(|slot| slot.place.is_some()) {
                slot.count.is_approximate |= slot.is_timed();
            }
            (0..self.slots.len()).for_each(|index| self.post(index));
        }
        has_smi
    }

    /// The time stamp after which counters that do not interrupt must be zeroed.
    pub(super) fn wrap_deadline(&self) -> u64 {
        match self.setup.options.pmi {
            Pmi::None => self.state.zeroed.saturating_add(self.bank.wrap_interval()),
            _ => u64::MAX,
        }
    }

    /// Zeroes the stopped counters, if it is time to.
    pub(super) fn prevent_wraps(&mut self) {
        if self.now <= self.wrap_deadline() {
            return;
        }
        let ticks = self.now.wrapping_sub(core::mem::replace(&mut self.state.zeroed, self.now));
        let running = those(self.slots, |slot| slot.counter().is_some());
        let wrapped = if running == 0 { 0 } else { self.bank.take_wraps(ticks) };
        for index in ones(running).map(|index| index as usize) {
            let Some(slot) = self.slots.get_mut(index) else { continue };
            let Some(counter) = slot.counter() else { continue };
            if wrapped & counter.global_bit() != 0 {
                let lost = self.bank.lost_at_wrap(self.setup.capabilities.value_mask(counter));
                // What it has counted up to `raw` is in the total already.
                let since_read = lost.saturating_sub(core::mem::take(&mut slot.raw));
                slot.count.value = slot.count.value.wrapping_add(since_read);
                slot.count.is_approximate = true;
            }
            self.collect(index);
            self.arm(index);
        }
        (0..self.slots.len()).for_each(|index| self.post(index));
    }
}
