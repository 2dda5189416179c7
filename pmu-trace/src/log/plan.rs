//! From the boots of a log to one description, in which each boot is a process.

use super::payload::Machine;
use super::survey::Boot;
use crate::build_id::hex;
use crate::description::{Description, EventCount, EventInfo, Fields, Panic};
use crate::error::{ReadError, WrongElf};
use crate::record::{Mapping, What};
use crate::symbols::Elf;
use crate::trace::{TimeBase, TraceInfo, perf_config};
use std::collections::BTreeMap;

pub(super) const THREAD_NAME: &str = "kernel";
/// A boot that does not know its rate is taken to tick once a nanosecond.
const USUAL_HZ: u64 = 1_000_000_000;
const MOST_EVENTS: usize = 1024;
/// After so many remarks, further reasons for a timer are not told.
const MOST_REMARKS: usize = 64;

/// How to turn one boot's records into the recording's.
pub(super) struct Plan {
    pub(super) pid: u32,
    pub(super) time_base: TimeBase,
    /// The position in the description of each of its events.
    pub(super) events: BTreeMap<u64, usize>,
    /// The records that come before its first.
    pub(super) opening: Vec<What>,
}

/// A boot of another kernel than the given ones has no plan. It is an error if none has one.
pub(super) fn plan(
    boots: Vec<Boot>,
    kernels: &[Elf],
) -> Result<(Description, Vec<Option<Plan>>), ReadError> {
    let (mut description, mut plans, mut time) = (Description::default(), Vec::new(), 1);
    let (count, last_id) = (boots.len(), boots.last().map(|it| it.machine.build_id.clone()));
    for (boot, pid) in boots.into_iter().zip(1..) {
        let id = &boot.machine.build_id;
        let kernel = kernels.iter().find(|elf| id.is_empty() || elf.build_id.as_ref() == Some(id));
        if kernel.is_none() && !kernels.is_empty() {
            let id = hex(id);
            description
                .remarks
                .push(format!("boot {pid} is left out, since it ran the build {id}"));
            plans.push(None);
            continue;
        }
        if let Some(Elf { path, .. }) = kernel
            && id.is_empty()
        {
            let path = path.display();
            let remark = format!(
                "it has no build id, so its names are right only if {path} is the kernel that ran"
            );
            if !description.remarks.contains(&remark) {
                description.remarks.push(remark);
            }
        }
        description.has_ticks_for_times |= boot.machine.hz == 0;
        let hz = Some(boot.machine.hz).filter(|&hz| hz != 0).unwrap_or(USUAL_HZ);
        let mut plan = Plan {
            pid,
            time_base: TimeBase::new(hz, time),
            events: BTreeMap::new(),
            opening: Vec::new(),
        };
        time = plan.time_base.nanoseconds(boot.last_tick).saturating_add(1);
        plan.opening.push(What::Exec(THREAD_NAME.into()));
        plan.opening.extend(kernel.into_iter().flat_map(|elf| mappings(elf, &boot.machine)));
        plan.describe(boot, &mut description)?;
        plans.push(Some(plan));
    }
    match (plans.iter().flatten().count(), kernels.first()) {
        (0, Some(Elf { path, build_id, .. })) => {
            return Err(WrongElf::new(path, build_id.as_deref(), last_id.as_deref()).into());
        }
        (2.., _) => description.remarks.push(format!("it has {count} boots, which are added up")),
        _ => {}
    }
    if description.events.is_empty() {
        return Err(ReadError::Unsupported("it is a log with no events in it"));
    }
    Ok((description, plans))
}

/// The kernel's file, where the boot had it.
fn mappings(elf: &Elf, machine: &Machine) -> impl Iterator<Item = What> {
    let slide = match elf.note_address {
        Some(linked) if machine.note_address != 0 => machine.note_address.wrapping_sub(linked),
        _ => machine.offset,
    };
    let path = std::path::absolute(&elf.path).unwrap_or(elf.path.clone());
    let id = elf.build_id.clone().map(|id| What::BuildId { path: path.clone(), id });
    let identity = elf.identity();
    id.into_iter().chain(elf.layout().map(move |(linked, offset, is_code)| {
        let addresses = linked.start.wrapping_add(slide)..linked.end.wrapping_add(slide);
        let mapping = Mapping { addresses, path: path.clone(), offset, identity: identity.clone() };
        if is_code { What::Map(mapping) } else { What::MapData(mapping) }
    }))
}

/// The simulator counts instructions, branches, loads and stores exactly.
fn is_exact_on_simulator(event: &EventInfo) -> bool {
    let is_branches = event.config as u8 == 0xC4;
    is_branches
        || event.is_timer()
        || matches!(event.config, 0xC0 | 0x1C0 | 0x100 | 0x81D0 | 0x82D0)
}

impl Plan {
    fn describe(&mut self, boot: Boot, description: &mut Description) -> Result<(), ReadError> {
        let Machine { is_simulated, cpuid, .. } = boot.machine;
        if !description.is_simulated() && !cpuid.is_empty() {
            description.processor =
                format!("{}{cpuid}", if is_simulated { "simulated " } else { "" });
            description.cpuid = cpuid;
        }
        let mut position = |event: EventInfo| {
            let events = &mut description.events;
            let position = events.iter().position(|it| *it == event).unwrap_or(events.len());
            events.extend((position == events.len()).then_some(event));
            let too_many = ReadError::Unsupported("it is past the limit of 1,024 events in a log");
            if position < MOST_EVENTS { Ok(position) } else { Err(too_many) }
        };
        for (number, event) in boot.events {
            let (name, fields) = (format!("event {number}"), Fields::CPU);
            let mut event = event.unwrap_or(EventInfo {
                name,
                fields,
                has_stack: true,
                ..EventInfo::default()
            });
            event.is_modelled = is_simulated && !is_exact_on_simulator(&event);
            self.events.insert(number, position(event)?);
        }
        if let Some((trace, control)) = boot.trace {
            // perf's `config` has neither the rings nor the form of the output.
            const CONFIG: u64 = 0x0F7B_FE33;
            let name = "intel_pt//".into();
            let event = position(EventInfo {
                name,
                config: perf_config(control) & CONFIG,
                rate: 1,
                ..EventInfo::default()
            })?;
            description.trace = Some(TraceInfo { event, time_base: Some(self.time_base), ..trace });
        }
        for ((number, _), (counted, samples)) in boot.totals {
            let event = self.events[&number];
            description.counts.push(EventCount { event, ..counted });
            self.opening.extend((samples > 0).then_some(What::Lost { event, samples }));
        }
        description.panics.extend(boot.panics.into_iter().map(|it| Panic { pid: self.pid, ..it }));
        for reason in boot.reasons_for_timer {
            let remark = format!("it was sampled by timer: {reason}");
            if description.remarks.len() < MOST_REMARKS && !description.remarks.contains(&remark) {
                description.remarks.push(remark);
            }
        }
        Ok(())
    }
}
