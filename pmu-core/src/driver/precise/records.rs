//! From the records in the debug store to samples.

use super::Target;
use crate::bits::ones;
use crate::driver::Driver;
use crate::driver::slot::{Slot, those};
use crate::driver::units::Recorded;
use crate::hardware::{Hardware, Interrupted, Ring};
use crate::pebs::{Groups, Record};
use crate::sample::{Registers, Sample, SampleFlags};

impl<H: Hardware> Driver<'_, H> {
    /// Empties the buffer, with the counters stopped. Returns the events that had records in it.
    ///
    /// The stack and the LBR of the `interrupted` code fit only the last record.
    pub(super) fn take_records(&mut self, interrupted: Option<Interrupted>) -> u64 {
        let Some(setup @ Target { pebs, store }) = &self.pebs_target() else { return 0 };
        let (mut taken, mut served) = (0, 0);
        loop {
            let (index, filled) = store.filled();
            let mut rest = filled.and_then(|words| words.get(taken..));
            while let Some(words @ [_, ..]) = rest {
                let next = Record::split(words, pebs);
                rest = next.map(|(_, rest)| rest);
                if let Some((record, rest)) = next {
                    let interrupted = interrupted.filter(|_| rest.is_empty());
                    served |= self.take_record(record, setup, interrupted);
                }
            }
            taken = filled.map_or(0, <[_]>::len);
            if rest.is_none() {
                self.lose_unreadable_records();
            } else if taken > 0 {
                // The processor says nothing when it has no room, and then does not reload.
                let largest = pebs.record_words(self.state.pebs.configuration);
                self.state.pebs.has_lost_records |= store.was_full_at(index, largest);
            }
            if store.rewind(index) {
                return served;
            }
        }
    }

    /// Nothing says how many there were, or whose.
    fn lose_unreadable_records(&mut self) {
        self.state.pebs.has_lost_records = true;
        for index in ones(self.events_on(self.state.pebs.counters)) {
            if let Some(slot) = self.slots.get_mut(index as usize) {
                slot.count.is_approximate = true;
                slot.sampler.lose_record();
            }
        }
    }

    /// The precise events on the counters with these status bits.
    fn events_on(&self, counters: u64) -> u64 {
        those(self.slots, |slot| {
            slot.precise_counter().is_some_and(|(it, _)| it.only().global_bits() & counters != 0)
        })
    }

    /// Returns the events that the record is for.
    fn take_record(
        &mut self,
        record: Record<'_>,
        setup: &Target,
        interrupted: Option<Interrupted>,
    ) -> u64 {
        let is_exact = setup.pebs.has_owner_and_time();
        let counters = match record.counters() & self.state.pebs.counters {
            0 if !is_exact => self.state.pebs.counters,
            named => named,
        };
        // In a copy of the status, a counter that is only armed looks like one that has fired.
        let is_collision = !is_exact && !counters.is_power_of_two();
        let events = self.events_on(counters);
        for index in ones(events).map(|index| index as usize) {
            let Some(slot) = self.slots.get_mut(index) else { continue };
            let Some((counter, precise)) = slot.precise_counter() else { continue };
            let run = slot.raw.wrapping_neg() & self.setup.capabilities.value_mask(counter);
            slot.count.value =
                slot.count.value.wrapping_add(run).wrapping_add(precise.lag(counter));
            slot.count.is_approximate |= precise.lag(counter) != 0;
            slot.raw = slot.reload;
            let period = slot.sampler.take_record(slot.event.sampling, &slot.count, self.setup);
            if is_collision {
                let totals = &mut slot.sampler.totals;
                totals.collisions = totals.collisions.wrapping_add(1);
                totals.lost = totals.lost.wrapping_add(1);
                slot.count.is_approximate = true;
            } else {
                let mut sample = slot.sample(record.time().unwrap_or(self.now), period);
                sample.flags = SampleFlags::PRECISE;
                sample.flags.set(SampleFlags::EXACT_IP, precise.has_exact_ip);
                self.report_record(index, sample, record, interrupted);
            }
        }
        events
    }

    fn report_record(
        &mut self,
        index: usize,
        mut sample: Sample,
        record: Record<'_>,
        interrupted: Option<Interrupted>,
    ) {
        let Some(slot @ Slot { precise: Some(precise), .. }) = self.slots.get(index) else {
            return;
        };
        // A record has the groups that any event wants, so each takes only its own.
        let groups = precise.groups;
        let registers = record.registers().filter(|_| groups.contains(Groups::REGISTERS));
        sample.access = precise.memory.and_then(|it| record.access(it, &self.setup.capabilities));
        let registers = self.scrub_record(&mut sample, slot, record.ip(), registers);
        self.report(index, sample, interrupted, &|driver, slot, draft| {
            if let Some(registers) = &registers {
                draft.add_registers(registers);
                if let Some(xmm) = record.xmm().filter(|_| groups.contains(Groups::XMM)) {
                    draft.add_xmm(xmm);
                }
            }
            let mut recorded = record.branches();
            let has_branches = recorded.is_some() || interrupted.is_some();
            let recorded = recorded.as_mut().map(|entries| entries as Recorded<'_>);
            let lbr = driver.units.lbr.get().filter(|_| has_branches);
            lbr.is_none_or(|lbr| (lbr.attach)(driver, slot, recorded, draft))
        });
    }

    /// Applies the skid policy to each part of a record, and returns the registers if they may stay.
    ///
    /// A record has no privilege level. That of a system call has a user's instruction and the
    /// kernel's registers, and one of a fault's delivery has an address on the kernel's stack.
    fn scrub_record(
        &self,
        sample: &mut Sample,
        slot: &Slot,
        ip: u64,
        registers: Option<Registers>,
    ) -> Option<Registers> {
        let (event, options) = (&slot.event, &self.setup.options);
        let must_go = |sample: &mut Sample, address: u64| {
            let must_go = options.is_kernel(address) && sample.meets_kernel(event);
            if must_go {
                sample.flags |= SampleFlags::SCRUBBED;
            }
            must_go
        };
        let address = sample.access.and_then(|access| access.address);
        let is_hidden = must_go(sample, ip);
        let address = address.filter(|&address| !is_hidden && !must_go(sample, address));
        let registers = registers
            .filter(|it| !is_hidden && !must_go(sample, it.ip) && !must_go(sample, it.sp()));
        sample.access.iter_mut().for_each(|access| access.address = address);
        let in_kernel = options.is_kernel(ip) || !event.counts_user();
        let ring = if in_kernel { Ring::Kernel } else { Ring::User };
        let state = Interrupted { sp: registers.map(|it| it.sp()), ..Interrupted::at(ip, ring) };
        sample.interrupted = (!is_hidden).then_some(state);
        registers
    }
}
