//! From an overflow to a sample: the skid policy, page sizes, the ring and the callback.

use super::slot::Slot;
use super::{Driver, Pmu};
use crate::event::{Event, Flags, Sampling, Skid};
use crate::event_id::EventId;
use crate::hardware::{Hardware, Interrupted, Ring};
use crate::options::Options;
use crate::ring::{Draft, SampleRing};
use crate::sample::{Sample, SampleFlags};

/// Adds a sample's registers and branches. Returns whether none can be missing from a call stack.
pub(super) type AddDetails<'a, H> = &'a dyn Fn(&Driver<'_, H>, &Slot, &mut Draft<'_>) -> bool;

impl<H: Hardware> Driver<'_, H> {
    /// If an event is due, reports it as having `interrupted` that code.
    pub(super) fn settle(&mut self, index: usize, interrupted: Option<Interrupted>) {
        let Some(slot) = self.slots.get_mut(index) else { return };
        let Some(due) = slot.sampler.take_due(slot.event.sampling, &slot.count, self.setup) else {
            return;
        };
        // An interrupt that has skidded across a VM entry or exit shows code that was not counted.
        let interrupted = interrupted.filter(|state| slot.event.counts_on_side(state.is_guest));
        let mut sample = Sample {
            overshoot: due.overshoot.try_into().unwrap_or(u32::MAX),
            interrupted: interrupted.map(|state| Interrupted { frame_pointer: None, ..state }),
            flags: if interrupted.is_none() { SampleFlags::LATE } else { SampleFlags::empty() },
            ..slot.sample(self.now, due.period)
        };
        if interrupted.map_or(slot.event.has(Flags::NOT_IN_HOST), |state| state.is_guest) {
            sample.flags |= SampleFlags::GUEST;
        }
        let options = &self.setup.options;
        if interrupted.is_none_or(|state| options.shows_kernel(&state))
            && sample.meets_kernel(&slot.event)
            && sample.interrupted.take().is_some()
        {
            sample.flags |= SampleFlags::SCRUBBED;
        }
        self.report(index, sample, interrupted, &|driver, slot, draft| {
            // With no interrupt yet, nothing has stopped the LBR.
            let lbr = driver.units.lbr.get().filter(|_| interrupted.is_some());
            lbr.is_none_or(|lbr| (lbr.attach)(driver, slot, None, draft))
        });
    }

    /// Puts a scrubbed sample into the ring, or counts what else became of it, and calls its event's
    /// callback. Its stack is that of the `interrupted` code.
    pub(super) fn report(
        &mut self,
        index: usize,
        mut sample: Sample,
        interrupted: Option<Interrupted>,
        add_details: AddDetails<'_, H>,
    ) {
        let Some(slot) = self.slots.get(index) else { return };
        let (event, options) = (slot.event, &self.setup.options);
        let unknown_sizes = find_page_sizes(&mut sample, &event, options);
        let skidded = sample.flags.contains(SampleFlags::SKIDDED_INTO_KERNEL);
        let is_dropped = skidded && event.skid == Skid::Drop;
        let is_sampled = !matches!(event.sampling, Sampling::Once(_));
        let draft = self.ring.begin(sample.access.as_ref()).filter(|_| is_sampled && !is_dropped);
        let is_kept = draft.is_some_and(|mut draft| {
            let mut is_whole = add_details(self, slot, &mut draft);
            if event.has_stack() && sample.interrupted.is_some() {
                let state = interrupted.filter(|state| !state.is_guest && self.can_unwind);
                is_whole &= state.is_some_and(|state| {
                    unwind(&state, event.may_see_kernel(), options, &mut draft)
                });
            }
            sample.flags.set(SampleFlags::STACK_CUT_SHORT, !is_whole);
            draft.finish(&sample)
        });
        if let Some(slot) = self.slots.get_mut(index).filter(|_| is_sampled) {
            let totals = &mut slot.sampler.totals;
            let fate = match (is_dropped, is_kept) {
                (true, _) => &mut totals.dropped,
                (_, true) => &mut totals.kept,
                (_, false) => &mut totals.lost,
            };
            *fate = fate.wrapping_add(1);
            totals.unknown_page_sizes = totals.unknown_page_sizes.wrapping_add(unknown_sizes);
        }
        if let Some(callback) = event.callback {
            callback(&sample);
        }
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// Puts the sample of a timer's tick into the ring, whether or not there is a PMU. Returns
    /// whether it was kept.
    pub(crate) fn sample_tick(
        &self,
        state: Interrupted,
        time: u64,
        count: u64,
        options: &Options,
    ) -> bool {
        let (ring, mut is_kept): (&SampleRing, _) = (&self.ring, false);
        let mut push = || {
            is_kept = ring.begin(None).is_some_and(|mut draft| {
                // A guest's stack pointer means nothing to the host's unwinder.
                let is_whole = options.unwinder.is_none()
                    || !state.is_guest && unwind(&state, true, options, &mut draft);
                let mut sample = Sample {
                    interrupted: Some(state),
                    ..Sample::of(EventId::TIMER, time, 1, count)
                };
                sample.flags.set(SampleFlags::STACK_CUT_SHORT, !is_whole);
                sample.flags.set(SampleFlags::GUEST, state.is_guest);
                draft.finish(&sample)
            });
        };
        // The ring has one writer: whoever holds the lock. With no PMU, nothing is deferred behind it.
        match self.installed.get() {
            Some(installed) => _ = self.enter(installed, &mut |_| push()),
            None => self.guarded.try_lock().into_iter().for_each(|_lock| push()),
        }
        is_kept
    }
}

impl Slot {
    /// A sample of its present total.
    pub(super) fn sample(&self, time: u64, period: u64) -> Sample {
        Sample { task: self.task, ..Sample::of(self.id, time, period, self.count.value) }
    }
}

impl Sample {
    /// With nothing yet of where it was taken.
    const fn of(event: EventId, time: u64, period: u64, count: u64) -> Self {
        Self {
            event,
            task: None,
            time,
            period,
            count,
            overshoot: 0,
            interrupted: None,
            flags: SampleFlags::empty(),
            access: None,
            data_page_size: 0,
            code_page_size: 0,
        }
    }

    /// Notes that some part of it is the kernel's, and returns whether that part has to go.
    pub(super) fn meets_kernel(&mut self, event: &Event) -> bool {
        if !event.counts_kernel() {
            self.flags |= SampleFlags::SKIDDED_INTO_KERNEL;
        }
        !event.may_see_kernel()
    }
}

impl Event {
    pub(super) fn may_see_kernel(&self) -> bool {
        self.counts_kernel() || self.skid == Skid::Keep
    }
}

impl Options {
    pub(super) fn is_kernel(&self, address: u64) -> bool {
        self.kernel_addresses.contains(&address)
    }

    /// The ring alone is no proof: on the way in and out of the kernel, ring and addresses change
    /// at different instructions.
    fn shows_kernel(&self, state: &Interrupted) -> bool {
        state.ring == Ring::Kernel
            || self.is_kernel(state.ip)
            || state.sp.is_some_and(|sp| self.is_kernel(sp))
    }
}

/// Looks up the sizes that the event asks for. Returns how many of their addresses have no page.
fn find_page_sizes(sample: &mut Sample, event: &Event, options: &Options) -> u64 {
    let Some(find) = options.page_sizes else { return 0 };
    let data = sample.access.and_then(|access| access.address);
    let code = sample.interrupted.filter(|state| !state.is_guest).map(|state| state.ip);
    let mut unknown = 0u64;
    for (wanted, address, size) in [
        (Flags::DATA_PAGE_SIZE, data, &mut sample.data_page_size),
        (Flags::CODE_PAGE_SIZE, code, &mut sample.code_page_size),
    ] {
        if let Some(address) = address.filter(|_| event.has(wanted)) {
            *size = find.0(address).filter(|size| size.is_power_of_two()).unwrap_or(0);
            unknown = unknown.wrapping_add((*size == 0).into());
        }
    }
    unknown
}

/// Lets the kernel's unwinder add frames to `draft`. Returns whether all were taken.
fn unwind(
    state: &Interrupted,
    may_see_kernel: bool,
    options: &Options,
    draft: &mut Draft<'_>,
) -> bool {
    // A precise sample is the user's even if its interrupt has landed in the kernel.
    let unwinder = options.unwinder.filter(|_| may_see_kernel || !options.shows_kernel(state));
    let Some(unwinder) = unwinder else { return false };
    let mut is_whole = true;
    unwinder.0(state, &mut |address| {
        let is_hidden = !may_see_kernel && options.is_kernel(address);
        // Once refused, always refused: a stack with a hole would show a call that never was.
        is_whole = is_whole && !is_hidden && draft.add_frame(address);
        is_whole
    });
    is_whole
}
