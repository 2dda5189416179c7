//! The attributes of events, and the samples whose layout they give.

use super::bytes::Bytes;
use crate::description::{Description, EventInfo, Fields};
use crate::perf_data::format::{HARDWARE_EVENTS, NONE, context, field, flag, kind, misc, pmu};
use crate::record::Record;
use crate::sample::Sample;
use crate::trace::perf_config;

pub(super) const ATTR_SIZE: u64 = 128;
/// Linux numbers such a PMU as it boots, so any number that is not taken will do.
pub(super) const TRACE_PMU: u32 = 8;
// A record's size has 16 bits, and must hold the most of both.
const DEEPEST_STACK: usize = 7000;
const MOST_BRANCHES: usize = 256;
const LONGEST_STACK_COPY: usize = 56 << 10;

/// perf takes the identifier 0 to mean none.
pub(super) fn id(event: usize) -> u64 {
    event as u64 + 1
}

/// perf looks for a stack of branches only where a call chain reaches user code.
fn has_call_chain(event: &EventInfo) -> bool {
    event.has_stack || event.has_branch_call_stack() || event.stack_copy != 0
}

fn sample_type(event: &EventInfo) -> u64 {
    let always = field::IP | field::TID | field::TIME | field::PERIOD | field::IDENTIFIER;
    let optional = [
        (field::CALLCHAIN, has_call_chain(event)),
        (field::BRANCH_STACK, event.branches.is_some()),
        (field::REGS_USER, event.user_registers != 0),
        (field::STACK_USER, event.stack_copy != 0),
        (field::REGS_INTR, event.registers != 0),
    ];
    let optional: u64 = optional.iter().map(|&(bit, set)| if set { bit } else { 0 }).sum();
    always | optional | event.fields.bits()
}

impl Bytes {
    /// A `perf_event_attr`. The first event is the one that tracks mappings and threads.
    pub(super) fn attr(&mut self, description: &Description, index: usize) -> &mut Self {
        const READ_ID: u64 = 4;
        let (event, tracks) = (&description.events[index], index == 0);
        let end = self.0.len() + ATTR_SIZE as usize;
        let bare_name = event.name.split(':').next().unwrap_or_default();
        let generic = HARDWARE_EVENTS.iter().position(|name| name.eq_ignore_ascii_case(bare_name));
        let (pmu, config) = match (&description.trace, generic) {
            (Some(trace), _) if trace.event == index => (TRACE_PMU, perf_config(event.config)),
            (_, Some(number)) => (pmu::HARDWARE, number as u64),
            _ => (pmu::RAW, event.config),
        };
        let flags = [
            (flag::EXCLUDE_USER, event.excludes_user),
            (flag::EXCLUDE_KERNEL, event.excludes_kernel),
            (flag::MMAP, tracks),
            (flag::COMM, tracks),
            (flag::FREQ, event.by_frequency),
            (flag::TASK, tracks),
            (
                flag::MMAP_DATA,
                tracks && (event.fields.contains(Fields::ADDRESS) || event.stack_copy != 0),
            ),
            (flag::SAMPLE_ID_ALL, true),
            (flag::EXCLUDE_CALLCHAIN_USER, event.stack_copy != 0),
            (flag::MMAP2, tracks),
            (flag::COMM_EXEC, tracks),
        ];
        let flags: u64 = flags.iter().map(|&(bit, set)| u64::from(set) << bit).sum();
        let flags = flags | u64::from(event.precision.min(3)) << flag::PRECISE_IP;
        let branches = event.branches.unwrap_or_default().bits();
        self.u32(pmu).u32(ATTR_SIZE as u32).u64(config).u64(event.rate).u64(sample_type(event));
        self.words([READ_ID, flags, 0, event.config1, 0, branches]);
        self.words([event.user_registers, event.stack_copy.into(), event.registers]);
        self.0.resize(end, 0);
        self
    }

    pub(super) fn sample(&mut self, record: &Record, sample: &Sample, event: &EventInfo) {
        let mode = match (sample.in_guest, sample.in_kernel) {
            (false, true) => misc::KERNEL,
            (false, false) => misc::USER,
            (true, true) => misc::GUEST_KERNEL,
            (true, false) => misc::GUEST_USER,
        };
        let misc = if sample.is_exact { mode | misc::EXACT_IP } else { mode };
        let optional = |field, value| event.fields.contains(field).then_some(value);
        self.record(kind::SAMPLE, misc, |body| {
            body.u64(id(sample.event)).u64(sample.ip.unwrap_or(0));
            body.thread(record.thread).u64(record.time);
            body.words(optional(Fields::ADDRESS, sample.address));
            body.words(optional(Fields::CPU, sample.cpu.unwrap_or(NONE).into())).u64(sample.period);
            if event.stack_copy != 0 && !sample.user_stack.is_empty() {
                // perf adds the frames that it unwinds to these.
                body.u64(0);
            } else if has_call_chain(event) {
                body.call_chain(sample, event.has_branch_call_stack());
            }
            if event.branches.is_some() {
                let branches = &sample.branches[..sample.branches.len().min(MOST_BRANCHES)];
                body.u64(branches.len() as u64);
                body.words(branches.iter().flat_map(|it| [it.from, it.to, it.flags]));
            }
            body.registers(event.user_registers, &sample.user_registers);
            if event.stack_copy != 0 {
                body.stack_copy(&sample.user_stack);
            }
            let weight = sample.weight.min(u32::MAX.into());
            let weight = weight | u64::from(sample.instruction_latency) << 32;
            body.words(optional(Fields::WEIGHT, weight));
            body.words(optional(Fields::DATA_SOURCE, sample.data_source.0));
            body.words(optional(Fields::TRANSACTION, sample.transaction));
            body.registers(event.registers, &sample.registers);
            body.words(optional(Fields::DATA_PAGE_SIZE, sample.data_page_size));
            body.words(optional(Fields::CODE_PAGE_SIZE, sample.code_page_size));
        });
    }

    fn registers(&mut self, mask: u64, values: &[u64]) {
        const ABI_64: u64 = 2;
        match mask.count_ones() as usize {
            0 => {}
            count if count == values.len() => _ = self.u64(ABI_64).words(values.iter().copied()),
            _ => _ = self.u64(0),
        }
    }

    /// As much as leaves the record room for the rest of its sample.
    fn stack_copy(&mut self, stack: &[u8]) {
        let length = stack.len().min(LONGEST_STACK_COPY) / 8 * 8;
        self.u64(length as u64).0.extend(&stack[..length]);
        self.words((length != 0).then_some(length as u64));
    }

    /// The sample's own address and then its stack, with a marker wherever the mode changes.
    fn call_chain(&mut self, sample: &Sample, branches_go_on: bool) {
        let Some(ip) = sample.ip else {
            self.u64(0);
            return;
        };
        let stack = &sample.stack[..sample.stack.len().min(DEEPEST_STACK)];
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
    use crate::record::{Thread, What};

    /// The words that follow the period in a sample's record.
    fn chain(has_stack: bool, sample: Sample) -> Vec<i64> {
        let event = EventInfo { has_stack, ..EventInfo::default() };
        let record = Record { time: 0, thread: Thread::default(), what: What::Exit };
        let bytes = Bytes::of(|bytes| bytes.sample(&record, &sample, &event));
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
