//! The record of a sample.

use super::attr::{Attr, Stamp};
use super::cursor::Cursor;
use super::events::{Events, MOST_IDS};
use crate::branch::BranchEntry;
use crate::data_source::DataSource;
use crate::perf_data::format::{context, field, flag, misc};
use crate::record::{Record, What};
use crate::sample::Sample;
use std::collections::HashMap;

/// The last value of each counter that samples have read, by its identifier and thread.
pub(super) type Counts = HashMap<(u64, u32), u64, foldhash::fast::RandomState>;

/// Gives `emit` the sample, and one more for each other event of its group that it read.
pub(super) fn parse(
    events: &Events,
    counts: &mut Counts,
    misc: u16,
    body: &[u8],
    mut emit: impl FnMut(Record),
) -> Option<()> {
    let event = events.owner(body, true)?;
    let (attr, at) = (events.attrs.get(event)?, &mut Cursor(body));
    let (mut sample, Stamp { thread, time, .. }) = head(attr, misc, at)?;
    sample.event = event;
    let values = if attr.has(field::READ) { counters(attr, at)? } else { Vec::new() };
    tail(attr, at, &mut sample)?;

    if counts.len() as u64 > MOST_IDS {
        counts.clear();
    }
    // As in perf, a counter that was read stands for the events since it was read last.
    for (id, value) in values {
        let Some(event) = events.with_id(id) else { continue };
        let counter = (id, if attr.flag(flag::INHERIT) { thread.tid } else { 0 });
        let period = value.saturating_sub(counts.insert(counter, value).unwrap_or(0));
        if event == sample.event {
            sample.period = period;
        } else if period > 0 {
            let Sample { ip, in_kernel, in_guest, cpu, .. } = sample;
            let read = Sample { event, period, ip, in_kernel, in_guest, cpu, ..Sample::default() };
            let read = Sample { is_group_read: true, stack: sample.stack.clone(), ..read };
            emit(Record { time, thread, what: What::Sample(read) });
        }
    }
    emit(Record { time, thread, what: What::Sample(sample) });
    Some(())
}

/// The fields of fixed size, up to the period.
fn head(attr: &Attr, misc: u16, at: &mut Cursor<'_>) -> Option<(Sample, Stamp)> {
    let (mut sample, mut stamp) = (Sample::default(), Stamp::default());
    sample.in_kernel =
        matches!(misc & misc::MODE, misc::KERNEL | misc::HYPERVISOR | misc::GUEST_KERNEL);
    sample.in_guest = matches!(misc & misc::MODE, misc::GUEST_KERNEL | misc::GUEST_USER);
    sample.is_exact = misc & misc::EXACT_IP != 0;
    at.u64_if(attr.has(field::IDENTIFIER))?;
    sample.ip = Some(at.u64_if(attr.has(field::IP))?).filter(|&ip| ip != 0);
    if attr.has(field::TID) {
        stamp.thread = at.thread()?;
    }
    stamp.time = at.u64_if(attr.has(field::TIME))?;
    sample.address = at.u64_if(attr.has(field::ADDRESS))?;
    at.u64_if(attr.has(field::ID))?;
    at.u64_if(attr.has(field::STREAM_ID))?;
    sample.cpu = attr.cpu(at)?;
    sample.period = match (attr.has(field::PERIOD), attr.flag(flag::FREQ)) {
        (true, _) => at.u64()?,
        (_, true) => 1,
        _ => attr.rate.max(1),
    };
    Some((sample, stamp))
}

/// The identifier and the value of each counter that was read, if they have identifiers.
fn counters(attr: &Attr, at: &mut Cursor<'_>) -> Option<Vec<(u64, u64)>> {
    const TIMES: u64 = 3;
    const ID: u64 = 1 << 2;
    const GROUP: u64 = 1 << 3;
    const LOST: u64 = 1 << 4;
    let has = |part| attr.read_format & part != 0;
    let first = at.u64()?;
    at.bytes(8 * u64::from((attr.read_format & TIMES).count_ones()))?;
    let mut values = Vec::new();
    for _ in 0..if has(GROUP) { first } else { 1 } {
        let value = if has(GROUP) { at.u64()? } else { first };
        if has(ID) {
            values.push((at.u64()?, value));
        }
        at.u64_if(has(LOST))?;
    }
    Some(values)
}

/// The fields from the call chain on. Any that are newer than this code come after them.
fn tail(attr: &Attr, at: &mut Cursor<'_>, sample: &mut Sample) -> Option<()> {
    if attr.has(field::CALLCHAIN) {
        let depth = at.u64()?;
        sample.stack = callers(at.words(depth)?, sample);
    }
    if attr.has(field::RAW) {
        let size = at.u32()?;
        at.bytes(size.into())?;
    }
    if attr.has(field::BRANCH_STACK) {
        sample.branches = branches(attr, at)?;
    }
    if attr.has(field::REGS_USER) {
        sample.user_registers = registers(attr.user_registers, at)?.collect();
    }
    if attr.has(field::STACK_USER) {
        let size = at.u64()?;
        sample.user_stack = at.bytes(size)?.to_vec();
        sample.user_stack.truncate(at.u64_if(size != 0)? as usize);
    }
    sample.weight = at.u64_if(attr.has(field::OLD_WEIGHT | field::WEIGHT))?;
    if attr.has(field::WEIGHT) {
        sample.instruction_latency = (sample.weight >> 32) as u16;
        sample.weight &= u64::from(u32::MAX);
    }
    if attr.has(field::DATA_SOURCE) {
        sample.data_source = DataSource(at.u64()?);
    }
    sample.transaction = at.u64_if(attr.has(field::TRANSACTION))?;
    if attr.has(field::REGS_INTR) {
        sample.registers = registers(attr.registers, at)?.collect();
    }
    at.u64_if(attr.has(field::PHYSICAL_ADDRESS))?;
    at.u64_if(attr.has(field::CGROUP))?;
    sample.data_page_size = at.u64_if(attr.has(field::DATA_PAGE_SIZE))?;
    sample.code_page_size = at.u64_if(attr.has(field::CODE_PAGE_SIZE))?;
    Some(())
}

/// A call chain without its markers, and without its first frame if that is the sample's own.
fn callers(chain: impl Iterator<Item = u64>, sample: &Sample) -> Vec<u64> {
    let mut stack = Vec::with_capacity(chain.size_hint().0);
    let (mut is_first, mut in_user) = (true, !sample.in_kernel);
    // What follows that marker is no address.
    for word in chain.take_while(|&word| word != context::DEFERRED) {
        if word >= context::LOWEST {
            in_user = matches!(word, context::USER | context::GUEST_USER);
        } else if !std::mem::take(&mut is_first) || in_user == sample.in_kernel {
            stack.push(word);
        }
    }
    stack
}

fn branches(attr: &Attr, at: &mut Cursor<'_>) -> Option<Vec<BranchEntry>> {
    const HARDWARE_INDEX: u64 = 1 << 17;
    const COUNTERS: u64 = 1 << 19;
    let count = at.u64()?;
    // Linux leaves the index out of a sample that came with no branches.
    at.u64_if(attr.branch_filter & HARDWARE_INDEX != 0 && !at.0.is_empty())?;
    let entries = at.bytes(count.checked_mul(24)?)?.as_chunks().0.as_chunks().0;
    if attr.branch_filter & COUNTERS != 0 {
        at.bytes(8 * count)?;
    }
    let entries = entries.iter().map(|entry: &[_; 3]| entry.map(u64::from_le_bytes));
    Some(entries.map(|[from, to, flags]| BranchEntry { from, to, flags }).collect())
}

fn registers<'a>(mask: u64, at: &mut Cursor<'a>) -> Option<impl Iterator<Item = u64> + use<'a>> {
    let has_any = at.u64()? != 0;
    at.words(if has_any { mask.count_ones().into() } else { 0 })
}
