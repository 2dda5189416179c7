//! What a recording says around its trace: which code was mapped where, and what ran in each stream.

use super::Stream;
use crate::identity::Identity;
use crate::{CodeVersion, Mapping, Record, Thread, What};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

/// When a record came: its time, or else its number in the file.
pub(super) type Moment = u64;

/// The mappings of a process, from one exec to the next, oldest first. A fork shares them.
pub(super) type Space = rpds::VectorSync<(Moment, Mapping)>;

#[derive(Default)]
pub(super) struct StreamFacts {
    pub(super) length: u64,
    /// For a thread's stream, its process.
    pub(super) pid: u32,
    pub(super) losses: BTreeSet<u64>,
    pub(super) versions: Vec<CodeVersion>,
    /// The index of the space that it traces, from each moment on.
    pub(super) spaces: Vec<(Moment, u32)>,
    /// Without times: where the first chunk after each change begins.
    pub(super) chunks: Vec<(Moment, u64)>,
}

#[derive(Default)]
pub(super) struct Sideband {
    pub(super) is_timed: bool,
    pub(super) streams: BTreeMap<Stream, StreamFacts>,
    pub(super) spaces: Vec<Space>,
    build_ids: HashMap<PathBuf, Vec<u8>>,
    /// Each distinct mapping of code, in any process.
    pub(super) files: HashSet<(Mapping, Identity)>,
    pub(super) last_time: u64,
    space_of_process: HashMap<u32, u32>,
    cpu_of_thread: HashMap<u32, u32>,
    records: u64,
    last_change: Moment,
}

impl Sideband {
    pub(super) fn new(is_timed: bool) -> Self {
        Self { is_timed, ..Self::default() }
    }

    pub(super) fn add(&mut self, record: &Record) {
        self.records += 1;
        self.last_time = self.last_time.max(record.time);
        let moment = if self.is_timed { record.time } else { self.records };
        let thread = record.thread;
        match &record.what {
            What::Trace(chunk) => {
                let stream = Stream::of(chunk.start.cpu, record);
                if chunk.start.cpu.is_none() && self.facts(stream).spaces.is_empty() {
                    self.runs(stream, thread, moment);
                }
                let (is_timed, last_change) = (self.is_timed, self.last_change);
                let facts = self.facts(stream);
                facts.length += chunk.bytes.len() as u64;
                if !is_timed
                    && facts.chunks.last().is_none_or(|&(earlier, _)| earlier < last_change)
                {
                    facts.chunks.push((moment, chunk.start.position));
                }
                return;
            }
            What::TraceLoss(place) => {
                _ = self.facts(Stream::of(place.cpu, record)).losses.insert(place.position)
            }
            What::Code(version) => {
                self.facts(Stream::of(version.cpu, record)).versions.push(version.clone())
            }
            What::BuildId { path, id } => _ = self.build_ids.insert(path.clone(), id.clone()),
            What::Map(mapping) => {
                self.files.insert((mapping.clone(), mapping.identity.clone()));
                let space = self.space_of(thread.pid);
                self.spaces[space as usize].push_back_mut((moment, mapping.clone()));
                self.runs(Stream::Thread(thread.tid), thread, moment);
            }
            What::Exec(_) => {
                let space = self.space_of(thread.pid);
                if !self.spaces[space as usize].is_empty() {
                    self.space_of_process.remove(&thread.pid);
                }
                self.runs(Stream::Thread(thread.tid), thread, moment);
                if let Some(&cpu) = self.cpu_of_thread.get(&thread.tid) {
                    self.runs(Stream::Cpu(cpu), thread, moment);
                }
            }
            What::Fork(parent) => {
                if parent.pid != thread.pid {
                    let inherited = self.space_of(parent.pid);
                    self.space_of_process.insert(thread.pid, self.spaces.len() as u32);
                    self.spaces.push(self.spaces[inherited as usize].clone());
                }
                self.runs(Stream::Thread(thread.tid), thread, moment);
            }
            What::RunsOn(cpu) => {
                self.cpu_of_thread.insert(thread.tid, *cpu);
                self.runs(Stream::Cpu(*cpu), thread, moment);
            }
            _ => return,
        }
        self.last_change = moment;
    }

    /// All that the recording knows of a mapping's file.
    pub(super) fn identity_of(&self, mapping: &Mapping) -> Identity {
        match self.build_ids.get(&mapping.path) {
            _ if mapping.identity.is_conclusive() => mapping.identity.clone(),
            Some(id) => Identity { build_id: Some(id.clone()), ..Identity::default() },
            None => mapping.identity.clone(),
        }
    }

    /// The files that have a build id in the recording, whether or not they were mapped.
    pub(super) fn listed(&self) -> impl Iterator<Item = (&PathBuf, Identity)> {
        let identity =
            |id: &Vec<u8>| Identity { build_id: Some(id.clone()), ..Identity::default() };
        self.build_ids.iter().map(move |(path, id)| (path, identity(id)))
    }

    fn facts(&mut self, stream: Stream) -> &mut StreamFacts {
        self.streams.entry(stream).or_default()
    }

    fn space_of(&mut self, pid: u32) -> u32 {
        *self.space_of_process.entry(pid).or_insert_with(|| {
            self.spaces.push(Space::default());
            self.spaces.len() as u32 - 1
        })
    }

    fn runs(&mut self, stream: Stream, thread: Thread, moment: Moment) {
        let space = self.space_of(thread.pid);
        let StreamFacts { pid, spaces, .. } = self.facts(stream);
        *pid = thread.pid;
        if spaces.last().is_none_or(|&(_, last)| last != space) {
            spaces.push((moment, space));
        }
    }
}
