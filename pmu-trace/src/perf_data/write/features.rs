//! The optional sections at the end of a file.

use super::bytes::Bytes;
use super::events::{ATTR_SIZE, id};
use super::trace::CHUNK_HEADER_SIZE;
use crate::description::{Description, EventInfo, Fields};
use crate::perf_data::format::{NONE, feature, misc, modelled_remark};
use crate::record::{Mapping, What};
use crate::symbols;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

/// What the features must know of the records.
#[derive(Default)]
pub(super) struct Features {
    /// The files whose code was mapped. Their build ids let a reader notice that one has changed.
    files: BTreeSet<PathBuf>,
    /// The ids that records gave, which hold over those of the files as they are now.
    build_ids: BTreeMap<PathBuf, Vec<u8>>,
    /// Whether the files here may not be those that were recorded.
    pub(super) is_copy: bool,
    highest_cpu: u32,
}

impl Features {
    pub(super) fn note(&mut self, what: &What) {
        let mut cpu = None;
        match what {
            What::Map(Mapping { path, .. }) if !self.is_copy => _ = self.files.insert(path.clone()),
            What::BuildId { path, id } => _ = self.build_ids.insert(path.clone(), id.clone()),
            What::Sample(sample) => cpu = sample.cpu,
            What::Trace(chunk) => cpu = chunk.start.cpu,
            What::RunsOn(number) => cpu = Some(*number),
            _ => {}
        }
        self.highest_cpu = self.highest_cpu.max(cpu.unwrap_or(0));
    }

    /// Each feature's bit and body, lowest bit first. `chunks` are the places of the trace's.
    pub(super) fn bodies(self, description: &Description, chunks: &[u64]) -> Vec<(u32, Bytes)> {
        let Description { events, cpuid, command_line, trace, .. } = description;
        let text = |text: &str| Some(Bytes::of(|bytes| _ = bytes.string(text)));
        let cpus = self.highest_cpu.saturating_add(1);
        let command_line = Bytes::of(|list| {
            list.u32(command_line.len() as u32);
            command_line.iter().for_each(|argument| _ = list.string(argument));
        });
        let names = Bytes::of(|list| {
            list.u32(events.len() as u32).u32(ATTR_SIZE as u32);
            for (index, event) in events.iter().enumerate() {
                list.attr(description, index).u32(1).string(&event.name).u64(id(index));
            }
        });
        let index = Bytes::of(|list| {
            list.u64(chunks.len() as u64);
            list.words(chunks.iter().flat_map(|&at| [at, CHUNK_HEADER_SIZE]));
        });
        let all = [
            (feature::BUILD_ID, Some(self.build_ids()).filter(|ids| !ids.0.is_empty())),
            (feature::ARCH, text("x86_64")),
            (feature::CPU_COUNT, Some(Bytes::of(|counts| _ = counts.u32(cpus).u32(cpus)))),
            (feature::PROCESSOR, text(&processor(description))),
            (feature::CPUID, text(cpuid)),
            (feature::COMMAND_LINE, Some(command_line)),
            (feature::EVENTS, Some(names)),
            (feature::BRANCH_STACK, opens_with_branches(events).then(Bytes::default)),
            (feature::TRACE_INDEX, trace.as_ref().map(|_| index)),
        ];
        all.into_iter().filter_map(|(bit, body)| Some((bit, body?))).collect()
    }

    fn build_ids(mut self) -> Bytes {
        for path in &self.files {
            if !self.build_ids.contains_key(path) {
                self.build_ids.extend(symbols::build_id_of(path).map(|id| (path.clone(), id)));
            }
        }
        let mut all = Bytes::default();
        for (path, mut id) in self.build_ids {
            let length = id.len().min(20) as u32;
            id.resize(20, 0);
            let path = path.as_os_str().as_encoded_bytes();
            let is_kernel = path.starts_with(b"[kernel.") || path.ends_with(b".ko");
            let mode = if is_kernel { misc::KERNEL } else { misc::USER };
            all.record(0, mode | misc::BUILD_ID_HAS_SIZE, |entry| {
                entry.u32(NONE).0.extend(id);
                entry.u32(length).name(path);
            });
        }
        all
    }
}

fn processor(description: &Description) -> String {
    let modelled = description.events.iter().filter(|event| event.is_modelled);
    modelled.fold(description.processor.clone(), |text, it| text + &modelled_remark(&it.name))
}

/// Whether `perf report` should show branches unless it is told otherwise. It then refuses
/// `--mem-mode`, so not where there are memory accesses to show.
fn opens_with_branches(events: &[EventInfo]) -> bool {
    events.iter().any(|event| event.branches.is_some() && !event.has_branch_call_stack())
        && !events.iter().any(|event| event.fields.contains(Fields::DATA_SOURCE))
}
