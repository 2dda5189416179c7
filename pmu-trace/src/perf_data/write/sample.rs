//! The record of a sample.

use super::bytes::Bytes;
use super::events::{has_call_chain, id};
use crate::branch::BranchFilter;
use crate::description::{Description, Fields};
use crate::perf_data::format::{NONE, context, kind, misc};
use crate::record::Record;
use crate::sample::{ExtendedRegisters, GroupCount, Sample};
use std::io;

/// A record's size has 16 bits. The stack and the trace get what the other parts leave.
const LARGEST_RECORD: usize = 0xFFF8;
/// The most that the fields of fixed size and both sets of general registers can take.
const FIXED_PARTS: usize = 1280;
const DEEPEST_STACK: usize = 7000;
const MOST_BRANCHES: usize = 256;
const MOST_COUNTS: usize = 256;
const LONGEST_STACK_COPY: usize = 56 << 10;

fn at_most<T>(most: usize, all: &[T]) -> &[T] {
    &all[..all.len().min(most)]
}

impl Bytes {
    /// `totals` has each event's count so far, since that is what a file holds.
    pub(super) fn sample(
        &mut self,
        record: &Record,
        sample: &Sample,
        description: &Description,
        totals: &mut [u64],
    ) -> io::Result<()> {
        let (event, end) = (&description.events[sample.event], self.0.len() + LARGEST_RECORD);
        let raw = Self::of(|raw| {
            if event.has_extended_registers {
                raw.extended_registers(sample.extended_registers.as_deref());
            }
        });
        let branches = at_most(MOST_BRANCHES, &sample.branches);
        let mode = match (sample.in_guest, sample.in_kernel) {
            (false, true) => misc::KERNEL,
            (false, false) => misc::USER,
            (true, true) => misc::GUEST_KERNEL,
            (true, false) => misc::GUEST_USER,
        };
        let misc = if sample.is_exact { mode | misc::EXACT_IP } else { mode };
        let optional = |field, value| event.fields.contains(field).then_some(value);
        let mut counted = Ok(());
        self.record(kind::SAMPLE, misc, |body| {
            body.u64(id(sample.event)).u64(sample.ip.unwrap_or(0));
            body.thread(record.thread).u64(record.time);
            body.words(optional(Fields::ADDRESS, sample.address));
            body.words(optional(Fields::CPU, sample.cpu.unwrap_or(NONE).into())).u64(sample.period);
            if event.fields.contains(Fields::GROUP_COUNTS) {
                counted = body.counts(sample, description, totals);
            }
            if event.stack_copy != 0 && !sample.user_stack.is_empty() {
                // perf adds the frames that it unwinds to these.
                body.u64(0);
            } else if has_call_chain(event) {
                let depth =
                    (end - body.0.len() - FIXED_PARTS - raw.0.len()) / 8 - 4 * branches.len();
                body.call_chain(sample, depth, event.has_branch_call_stack());
            }
            body.0.extend(&raw.0);
            if let Some(filter) = event.branches {
                let index = sample.branch_index.unwrap_or(u64::MAX);
                body.u64(branches.len() as u64);
                body.words(filter.contains(BranchFilter::HARDWARE_INDEX).then_some(index));
                body.words(branches.iter().flat_map(|it| [it.from, it.to, it.flags]));
                if description.counted_in_branches(sample.event).next().is_some() {
                    body.words(branches.iter().map(|it| it.counters));
                }
            }
            body.registers(event.user_registers, &sample.user_registers);
            if event.stack_copy != 0 {
                let room = (end - body.0.len()).saturating_sub(FIXED_PARTS);
                body.stack_copy(at_most(room, &sample.user_stack));
            }
            let weight = sample.weight.min(u32::MAX.into());
            let weight = weight | u64::from(sample.instruction_latency) << 32;
            let weight = weight | u64::from(sample.retire_latency) << 48;
            body.words(optional(Fields::WEIGHT, weight));
            body.words(optional(Fields::DATA_SOURCE, sample.data_source.0));
            body.words(optional(Fields::TRANSACTION, sample.transaction));
            body.registers(event.registers, &sample.registers);
            body.words(optional(Fields::PHYSICAL_ADDRESS, sample.physical_address));
            body.words(optional(Fields::DATA_PAGE_SIZE, sample.data_page_size));
            body.words(optional(Fields::CODE_PAGE_SIZE, sample.code_page_size));
            if event.trace_copy != 0 {
                body.trace_copy(&sample.trace, end - body.0.len() - 8);
            }
        });
        counted
    }

    /// perf takes even the sample's own period from these.
    fn counts(
        &mut self,
        sample: &Sample,
        description: &Description,
        totals: &mut [u64],
    ) -> io::Result<()> {
        let counts = at_most(MOST_COUNTS, &sample.counts);
        let lacks_own = counts.iter().all(|it| it.event != sample.event);
        let own = lacks_own.then_some(GroupCount::new(sample.event, sample.period));
        self.u64(counts.len() as u64 + u64::from(lacks_own));
        for &GroupCount { event, count } in own.iter().chain(counts) {
            totals[event] = totals[event].checked_add(count).ok_or_else(|| {
                let name = &description.events[event].name;
                let why = format!("the counts of {name:?} add up to more than the 64 bits that a perf.data has for them");
                io::Error::new(io::ErrorKind::InvalidData, why)
            })?;
            self.u64(totals[event]).u64(id(event));
        }
        Ok(())
    }

    /// As raw data: its size, the general registers with their number, and the vector registers as
    /// Linux lays them out.
    fn extended_registers(&mut self, registers: Option<&ExtendedRegisters>) {
        let Some(registers) = registers else {
            self.u32(4).u32(0);
            return;
        };
        let (general, masks) = (at_most(16, &registers.general), at_most(8, &registers.masks));
        let size = usize::from(registers.vector_words);
        let count = at_most(32 * 8, &registers.vectors).len().checked_div(size).unwrap_or(0);
        let vectors = &registers.vectors[..count * size];
        let words = general.len() + 4 + vectors.len() + masks.len();
        self.u32(4 + 8 * words as u32).u32(general.len() as u32).words(general.iter().copied());
        self.words([count as u64, size as u64, masks.len() as u64, 1]);
        self.words(vectors.iter().chain(masks).copied());
    }

    /// The newest bytes that there is room for, padded to whole words.
    fn trace_copy(&mut self, trace: &[u8], room: usize) {
        let trace = &trace[trace.len().saturating_sub(room)..];
        let size = trace.len().next_multiple_of(8);
        self.u64(size as u64).0.extend(trace.iter().chain(&[0; 8][..size - trace.len()]));
    }

    fn registers(&mut self, mask: u64, values: &[u64]) {
        const ABI_64: u64 = 2;
        match mask.count_ones() as usize {
            0 => {}
            count if count == values.len() => _ = self.u64(ABI_64).words(values.iter().copied()),
            _ => _ = self.u64(0),
        }
    }

    fn stack_copy(&mut self, stack: &[u8]) {
        let length = stack.len().min(LONGEST_STACK_COPY) / 8 * 8;
        self.u64(length as u64).0.extend(&stack[..length]);
        self.words((length != 0).then_some(length as u64));
    }

    /// The sample's own address and then its stack, with a marker wherever the mode changes.
    fn call_chain(&mut self, sample: &Sample, depth: usize, branches_go_on: bool) {
        let Some(ip) = sample.ip else {
            self.u64(0);
            return;
        };
        let stack = at_most(depth.min(DEEPEST_STACK), &sample.stack);
        // A stack that starts in an upper-half kernel may go on in the user code that entered it.
        let to_user = if sample.in_kernel {
            let first_user_frame = stack.iter().position(|frame| ip >> 63 > frame >> 63);
            first_user_frame.or(branches_go_on.then_some(stack.len()))
        } else {
            None
        };
        let (inner, outer) = stack.split_at(to_user.unwrap_or(stack.len()));
        self.u64(2 + stack.len() as u64 + u64::from(to_user.is_some()));
        let (kernel, user) = match sample.in_guest {
            true => (context::GUEST_KERNEL, context::GUEST_USER),
            false => (context::KERNEL, context::USER),
        };
        self.u64(if sample.in_kernel { kernel } else { user }).u64(ip);
        self.words(inner.iter().copied()).words(to_user.map(|_| user));
        self.words(outer.iter().copied());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::description::EventInfo;
    use crate::record::{Thread, What};

    /// The words that follow the period in a sample's record.
    fn chain(has_stack: bool, sample: Sample) -> Vec<i64> {
        let event = EventInfo { has_stack, ..EventInfo::default() };
        let description = Description { events: vec![event], ..Description::default() };
        let record = Record { time: 0, thread: Thread::default(), what: What::Exit };
        let bytes =
            Bytes::of(|bytes| bytes.sample(&record, &sample, &description, &mut [0]).unwrap());
        let words: Vec<_> =
            bytes.0.as_chunks().0.iter().map(|it| i64::from_le_bytes(*it)).collect();
        assert_eq!(words[0] as u64 >> 48, 8 * words.len() as u64);
        words[6..].to_vec()
    }

    #[test]
    fn a_call_chain_marks_each_mode_and_fits_its_record() {
        let user = Sample { stack: vec![2, 3], ..Sample::new(0, 1, Some(1)) };
        assert_eq!(chain(true, user.clone()), [4, -512, 1, 2, 3]);
        assert_eq!(chain(false, user.clone()), [0i64; 0]);
        assert_eq!(chain(true, Sample::new(0, 1, None)), [0]);
        assert_eq!(chain(true, Sample { stack: vec![2; 70_000], ..user })[0], 7002);
        let kernel = Sample::new(0, 1, Some(-9000i64 as u64));
        let kernel = Sample { in_kernel: true, stack: vec![-8000i64 as u64, 3], ..kernel };
        assert_eq!(chain(true, kernel.clone()), [5, -128, -9000, -8000, -512, 3]);
        let guest = Sample { in_guest: true, ..kernel };
        assert_eq!(chain(true, guest), [5, -2176, -9000, -8000, -2560, 3]);
    }
}
