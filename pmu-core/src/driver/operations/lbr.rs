//! Running the last branch records (LBR) for events and for snapshots.

use crate::driver::scheduling::guard::reschedule_now;
use crate::driver::scheduling::reschedule::Idle;
use crate::driver::state::config::Config;
use crate::driver::state::context::{Context, LbrHooks, RecordedBranches};
use crate::driver::state::event::EventState;
use crate::error::Error;
use crate::event::refusal::Refusal;
use crate::event::{Event, Flags};
use crate::hw::counter::{Counter, CounterSet};
use crate::hw::hardware::Hardware;
use crate::hw::msr::evtsel;
use crate::hw::msr::global;
use crate::sample::branch::{BranchEntry, BranchFilter};
use crate::sample::ring::SampleWriter;
use crate::unit::lbr::{
    Call, Lbr, LbrRegisters, LbrRequest, LbrUse, SoftwareFilter, instruction_before,
};

/// Takes the LBR over, unless the driver has it already.
pub(crate) fn enable<H: Hardware>(cx: &mut Context<'_, H>) -> Result<Lbr, Error> {
    if let Some(lbr) = cx.units.snapshots.lbr() {
        return Ok(*lbr);
    }
    let lbr = Lbr::discover(cx.hardware, &cx.config.capabilities).map_err(Error::NoLbr)?;
    cx.units.lbr.save(cx.hardware, &lbr);
    cx.units.snapshots.set_lbr(lbr);
    cx.hooks.take_status(global::LBR_FRZ);
    cx.hooks.lbr.set(LbrHooks {
        resolve,
        join,
        correct_ip,
        commit,
        switch,
        before_handler,
        after_handler,
        add_to_sample,
    });
    commit(cx);
    Ok(lbr)
}

/// Reserves the LBR for snapshots with this `filter`, or with `None` ends that.
pub(crate) fn record<H: Hardware>(
    cx: &mut Context<'_, H>,
    filter: Option<BranchFilter>,
) -> Result<(), Error> {
    let lbr = enable(cx)?;
    let wanted = filter.map(|filter| filter.or_rings(BranchFilter::RINGS));
    let recorded = wanted.map(|wanted| lbr.recorded_for(wanted, &cx.config.options));
    let recorded = recorded.transpose().map_err(Error::BranchesRefused)?;
    let is_unavailable = cx.units.lbr.reserved == LbrUse::Unavailable;
    let by_events = cx.events.iter().map(|event| LbrUse::by(event.lbr));
    let mut other_uses = by_events.chain(is_unavailable.then_some(LbrUse::Unavailable));
    if let Some(refusal) = other_uses.find_map(|other| other.refuses(recorded)) {
        return Err(Error::BranchesRefused(refusal));
    }
    if !is_unavailable {
        cx.units.lbr.reserved = LbrUse::by(recorded);
    }
    cx.units.lbr.snapshot_filter = wanted.unwrap_or(BranchFilter::empty());
    reschedule_now(cx, Idle::Leave);
    Ok(())
}

/// Starts the host's recording again, which a VM exit has stopped.
pub(super) fn after_vm_exit<H: Hardware>(cx: &Context<'_, H>) {
    if let Some(registers) = registers(cx) {
        cx.units.lbr.restart(&registers, cx.units.snapshots);
    }
}

fn registers<'a, H>(cx: &Context<'a, H>) -> Option<LbrRegisters<'a, H>> {
    cx.units.snapshots.registers(cx.hardware)
}

/// Works out the hardware filter that an event needs, or says why it cannot have its branches.
fn resolve(event: &mut EventState, lbr: &Lbr, config: &Config) -> Result<(), Refusal> {
    // An event with no filter needs the LBR only to correct its address.
    let wanted = event.attr.wanted_branches().unwrap_or(BranchFilter::ANY | event.attr.rings());
    let may_see_kernel = event.attr.counts_kernel() || event.attr.has(Flags::PRIVILEGED);
    if wanted.contains(BranchFilter::KERNEL) && !may_see_kernel {
        return Err(Refusal::NeedsPrivilege);
    }
    event.lbr = Some(lbr.recorded_for(wanted, &config.options)?);
    Ok(())
}

/// Keeps the events that entries are to count to the counters that can be.
fn join(members: &mut [EventState], lbr: &Lbr) -> Result<(), (Event, Refusal)> {
    let shows_counts = |it: &EventState| {
        it.attr.branches.and(it.lbr).is_some_and(|filter| !filter.is_call_stack())
    };
    let is_shown = members.iter().any(shows_counts);
    for event in members.iter_mut().filter(|it| it.attr.is_in_branch_counters()) {
        let Some(constraint) = &mut event.constraint else { continue };
        constraint.counters = constraint.counters & CounterSet::new(lbr.logging_counters.into(), 0);
        // The entries count occurrences, and know no threshold or edge.
        if constraint.counters.is_empty()
            || constraint.config & (evtsel::CMASK | evtsel::EDGE | evtsel::INV) != 0
        {
            return Err((event.attr, Refusal::NoBranchCounter));
        } else if !is_shown {
            return Err((event.attr, Refusal::CountersNeedBranches));
        }
        constraint.config |= evtsel::EN_LBR_LOG;
        event.is_in_records = true;
    }
    Ok(())
}

fn correct_ip<H: Hardware>(
    cx: &Context<'_, H>,
    event: &EventState,
    [next, interrupted_at]: [u64; 2],
) -> Option<u64> {
    let registers = registers(cx)
        .filter(|_| event.lbr.is_some_and(|it| cx.units.lbr.is_readable(it, cx.units.snapshots)))?;
    instruction_before(next, interrupted_at, registers.entries(), &cx.config.options)
}

fn commit<H: Hardware>(cx: &mut Context<'_, H>) {
    program(cx, None);
}

fn switch<H: Hardware>(cx: &mut Context<'_, H>, leaving: &mut [Call], coming: &[Call]) {
    if let Some(registers) = registers(cx) {
        cx.units.lbr.save_calls(&registers, leaving);
        program(cx, Some(coming));
    }
}

fn program<H: Hardware>(cx: &mut Context<'_, H>, incoming_calls: Option<&[Call]>) {
    let Some(registers) = registers(cx) else { return };
    let filter = match cx.lbr_use() {
        LbrUse::Filter(filter) if !cx.cpu.is_suspended => Some(filter),
        _ => None,
    };
    let is_sampled = filter.is_some() && cx.events.iter().any(|it| it.enabled && it.lbr == filter);
    let counted = cx.events.iter().filter(|it| it.attr.is_in_branch_counters());
    let logged =
        counted.fold(0, |all, it| it.counter().map_or(all, |on| all ^ logged_as(it.id.0, on)));
    let request =
        LbrRequest { filter, is_sampled, logged, has_pmi: cx.config.has_pmi(), incoming_calls };
    cx.units.lbr.program(&registers, cx.units.snapshots, &request);
}

/// Each of the four counters that entries can count has 16 bits, which are zero only if it has no such event.
fn logged_as(id: u64, counter: Counter) -> u64 {
    u64::from(id as u16 | 0x8000).wrapping_shl(u32::from(counter.number()) << 4)
}

fn before_handler<H: Hardware>(cx: &mut Context<'_, H>) {
    if let Some(registers) = registers(cx) {
        cx.units.lbr.before_handler(&registers, cx.units.snapshots);
    }
}

fn after_handler<H: Hardware>(cx: &mut Context<'_, H>, had_pmi: bool) {
    if let Some(registers) = registers(cx) {
        let is_legacy_freeze = had_pmi && cx.config.capabilities.version() < 4;
        cx.units.lbr.after_handler(&registers, cx.units.snapshots, is_legacy_freeze);
    }
}

fn add_to_sample<H: Hardware>(
    cx: &Context<'_, H>,
    event: &EventState,
    from_record: Option<RecordedBranches<'_>>,
    writer: &mut SampleWriter<'_>,
) -> bool {
    let (Some(recorded), Some(wanted), Some(registers)) =
        (event.lbr, event.attr.wanted_branches(), registers(cx))
    else {
        return true;
    };
    let mut logged = heapless::Vec::<u8, 4>::new();
    for member in cx.group_of(event).filter(|it| it.attr.is_in_branch_counters()) {
        // One that has left its counter gets a number whose bits are always zero.
        _ = logged.push(member.counter().map_or(4, Counter::number));
    }
    let may_see_kernel = event.attr.may_see_kernel() || wanted.contains(BranchFilter::KERNEL);
    let filter = SoftwareFilter {
        wanted,
        recorded,
        may_see_kernel,
        logged: &logged,
        options: &cx.config.options,
    };
    let (mut seen, mut all_fit) = (0u8, true);
    let add = |entry: BranchEntry| {
        seen = seen.wrapping_add(1);
        all_fit = all_fit && filter.apply(entry).is_none_or(|entry| writer.add_branch(&entry));
    };
    match from_record {
        Some(entries) => entries.filter_map(|raw| registers.lbr.decode(raw)).for_each(add),
        None if cx.units.lbr.is_readable(recorded, cx.units.snapshots) => {
            registers.entries().for_each(add)
        }
        None => return !recorded.is_call_stack(),
    }
    // A call stack that fills the LBR has perhaps lost its oldest calls.
    !recorded.is_call_stack() || all_fit && seen < registers.lbr.depth
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CounterSet;

    #[test]
    fn no_id_makes_a_counted_event_look_like_none() {
        for counter in CounterSet::new(0xF, 0).iter() {
            let [none, first, second] = [0, logged_as(1 << 16, counter), logged_as(1, counter)];
            assert!(first != none && first != second, "{counter}");
        }
    }
}
