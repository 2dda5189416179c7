//! The functions of a running program: where those of the job begin, and how many instructions each has run.

use crate::job::Job;
use crate::sys::symbols::{Functions, demangle};
use foldhash::HashMap;
use pmu_trace::Mapping;
use pmu_trace::function_pattern::FunctionPattern;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

/// The instructions that an address space has run, by the address of their block.
#[derive(Default)]
pub(super) struct BlockCounts {
    /// Nearly every block is found here, by the low bits of its address.
    recent: Vec<(u64, u64)>,
    others: HashMap<u64, u64>,
}

impl BlockCounts {
    const RECENT: usize = 4096;

    #[inline]
    pub(super) fn add(&mut self, blocks: impl Iterator<Item = (u64, u64)>) {
        self.recent.resize(Self::RECENT, (0, 0));
        for (ip, instructions) in blocks {
            let entry = &mut self.recent[ip as usize % Self::RECENT];
            if entry.0 != ip {
                let (other, count) = std::mem::replace(entry, (ip, 0));
                *self.others.entry(other).or_default() += count;
            }
            entry.1 += instructions;
        }
    }

    fn into_iter(self) -> impl Iterator<Item = (u64, u64)> {
        self.recent.into_iter().chain(self.others).filter(|&(_, count)| count != 0)
    }
}

#[derive(Default)]
struct File {
    functions: Functions,
    /// The offsets of those that the job names.
    entries: Vec<u64>,
}

/// One of the job's names.
struct Pattern {
    name: String,
    forms: FunctionPattern,
    is_found: bool,
}

/// What is known of the functions in all files that a run has mapped.
pub(super) struct FunctionTable {
    patterns: Vec<Pattern>,
    /// A file may be replaced during a run, so its time is part of the key.
    files: HashMap<(PathBuf, Option<SystemTime>), File>,
    pub(super) counts: BTreeMap<String, u64>,
}

impl FunctionTable {
    pub(super) fn new(job: &Job) -> Self {
        let pattern = |name: &String| Pattern {
            name: name.clone(),
            forms: FunctionPattern::new(name),
            is_found: false,
        };
        let patterns = job.functions.iter().map(pattern).collect();
        Self { patterns, files: HashMap::default(), counts: BTreeMap::new() }
    }

    /// The addresses in `mapping` at which one of the job's functions begins.
    pub(super) fn entries(&mut self, mapping: &Mapping) -> Vec<u64> {
        if self.patterns.is_empty() {
            return Vec::new();
        }
        let address = |offset: &u64| {
            let address =
                offset.checked_sub(mapping.offset)?.checked_add(mapping.addresses.start)?;
            mapping.addresses.contains(&address).then_some(address)
        };
        self.file(mapping).entries.iter().filter_map(address).collect()
    }

    /// Adds blocks that ran while these were the mappings of `code`. One with no symbol counts for its file.
    pub(super) fn add(&mut self, blocks: BlockCounts, code: &[Mapping]) {
        let mut blocks = Vec::from_iter(blocks.into_iter());
        let mut named = Vec::new();
        for mapping in code {
            let own = Vec::from_iter(blocks.extract_if(.., |it| mapping.addresses.contains(&it.0)));
            if own.is_empty() {
                continue;
            }
            let (functions, mut sums) = (&self.file(mapping).functions, HashMap::default());
            for (ip, count) in own {
                let name = functions.at(ip - mapping.addresses.start + mapping.offset);
                *sums.entry(name).or_insert(0) += count;
            }
            let file = mapping.path.file_name().unwrap_or("unknown".as_ref()).to_string_lossy();
            let file = || format!("[{}]", file.trim_matches(['[', ']']));
            named.extend(
                sums.into_iter().map(|(it, count)| (it.map_or_else(file, demangle), count)),
            );
        }
        for (name, count) in
            named.into_iter().chain(blocks.iter().map(|it| ("[unknown]".into(), it.1)))
        {
            *self.counts.entry(name).or_default() += count;
        }
    }

    /// The job's names that no file has had, or none in which all that they stand for can be counted.
    pub(super) fn unknown(&self) -> Vec<String> {
        self.patterns.iter().filter(|it| !it.is_found).map(|it| it.name.clone()).collect()
    }

    fn file(&mut self, mapping: &Mapping) -> &File {
        let (path, patterns) = (&mapping.path, &mut self.patterns);
        let time = path.metadata().and_then(|it| it.modified()).ok();
        self.files.entry((path.clone(), time)).or_insert_with(|| {
            let (functions, mut entries) = (Functions::read(path), Vec::new());
            let names =
                if patterns.is_empty() { Vec::new() } else { Vec::from_iter(functions.iter()) };
            for Pattern { forms, is_found, .. } in patterns {
                let before = entries.len();
                entries.extend(names.iter().filter(|it| forms.matches(&it.1)).map(|it| it.0));
                // Beside an indirect `memcpy`, the C library has an old one that no program calls.
                *is_found |=
                    entries.len() > before && !functions.uncountable().any(|it| forms.matches(&it));
            }
            File { functions, entries }
        })
    }
}
