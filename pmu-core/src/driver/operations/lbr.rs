//! Running the last branch records (LBR) for events and for snapshots.

use crate::driver::scheduling::guard::reschedule_now;
use crate::driver::scheduling::reschedule::Idle;
use crate::driver::state::config::Config;
use crate::driver::state::context::{Context, LbrHooks, RecordedBranches};
use crate::driver::state::event::EventState;
use crate::error::Error;
use crate::event::Flags;
use crate::event::refusal::Refusal;
use crate::hw::hardware::Hardware;
use crate::sample::branch::{BranchEntry, BranchFilter};
use crate::sample::ring::SampleWriter;
use crate::unit::lbr::{Call, Lbr, LbrRegisters, LbrRequest, LbrUse, SoftwareFilter};

/// Takes the LBR over, unless the driver has it already.
pub(crate) fn enable<H: Hardware>(cx: &mut Context<'_, H>) -> Result<Lbr, Error> {
    if let Some(lbr) = cx.units.snapshots.lbr() {
        return Ok(*lbr);
    }
    let lbr = Lbr::discover(cx.hardware, &cx.config.capabilities).map_err(Error::NoLbr)?;
    cx.units.lbr.save(cx.hardware, &lbr);
    cx.units.snapshots.set_lbr(lbr);
    cx.hooks.lbr.set(LbrHooks {
        resolve,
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
    Some(LbrRegisters { hardware: cx.hardware, lbr: cx.units.snapshots.lbr()? })
}

/// Works out the hardware filter that an event needs, or says why it cannot have its branches.
fn resolve(event: &mut EventState, lbr: &Lbr, config: &Config) -> Result<(), Refusal> {
    let wanted = event.attr.wanted_branches().ok_or(Refusal::BadBranchFilter)?;
    let may_see_kernel = event.attr.counts_kernel() || event.attr.has(Flags::PRIVILEGED);
    if wanted.contains(BranchFilter::KERNEL) && !may_see_kernel {
        return Err(Refusal::NeedsPrivilege);
    }
    event.lbr = Some(lbr.recorded_for(wanted, &config.options)?);
    Ok(())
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
    let request = LbrRequest { filter, is_sampled, has_pmi: cx.config.has_pmi(), incoming_calls };
    cx.units.lbr.program(&registers, cx.units.snapshots, &request);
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
    let (Some(recorded), Some(registers)) = (event.lbr, registers(cx)) else { return true };
    let wanted = event.attr.wanted_branches().unwrap_or(recorded);
    let may_see_kernel = event.attr.may_see_kernel() || wanted.contains(BranchFilter::KERNEL);
    let filter = SoftwareFilter { wanted, recorded, may_see_kernel, options: &cx.config.options };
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
