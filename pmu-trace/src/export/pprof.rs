//! pprof's format: a gzipped protocol buffer. Only the fields that are written are declared.

use super::{Stacks, counts_nanoseconds, label, lighter_namesakes};
use crate::description::Description;
use crate::symbols::{FunctionId, Symbolizer};
use flate2::{Compression, write::GzEncoder};
use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;
use prost::Message;
use std::io::{self, Write};

/// Texts are positions in `strings`. Lists refer to each other by identifiers from 1 on.
#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "10")]
    duration: u64,
    #[prost(uint64, repeated, tag = "13")]
    comments: Vec<u64>,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
    /// A key and a text are laid out as a name and a unit are.
    #[prost(message, repeated, tag = "3")]
    labels: Vec<ValueType>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "5")]
    file: u64,
    #[prost(uint64, tag = "6")]
    build_id: u64,
    /// Keeps pprof from looking for the file to name its addresses again.
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(uint64, tag = "3")]
    address: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(uint64, tag = "2")]
    line: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

/// The lists that samples refer to.
#[derive(Default)]
struct Lists {
    strings: IndexSet<String, RandomState>,
    /// The symbolizer's indices.
    locations: IndexSet<u32, RandomState>,
    /// A name and a source file.
    functions: IndexSet<(u64, u64), RandomState>,
    /// A path and a build id.
    mappings: IndexSet<(u64, u64), RandomState>,
    /// The functions whose names need more. pprof adds up by name.
    to_qualify: HashSet<FunctionId>,
}

impl Lists {
    fn text(&mut self, text: &str) -> u64 {
        self.strings.get_index_of(text).unwrap_or_else(|| self.strings.insert_full(text.into()).0)
            as u64
    }

    fn pair(&mut self, name: &str, unit: &str) -> ValueType {
        ValueType { name: self.text(name), unit: self.text(unit) }
    }

    fn location(&mut self, symbolizer: &Symbolizer, index: u32, id: u64) -> Location {
        let location = symbolizer.location(index);
        let mapping = location.file.as_ref().map_or(0, |path| {
            let build_id = symbolizer.file_of(location).and_then(|(_, id)| id).unwrap_or_default();
            let mapping = (self.text(&path.to_string_lossy()), self.text(&build_id));
            self.mappings.insert_full(mapping).0 as u64 + 1
        });
        let lines = location.frames.iter().zip(&location.ids).map(|(frame, &id)| {
            let (file, line) = frame.source.as_ref().map_or(("", 0), |(file, line)| (file, *line));
            let mut name = frame.function.to_string();
            if self.to_qualify.contains(&id) {
                name += &symbolizer.qualifier(id);
            }
            let function = (self.text(&name), self.text(file));
            Line { function: self.functions.insert_full(function).0 as u64 + 1, line: line.into() }
        });
        Location { id, mapping, address: location.address, lines: lines.collect() }
    }
}

impl Stacks {
    /// Writes the stacks of some events for pprof. Each event has two values: the sum of its periods
    /// under its name, and the number of its samples under `NAME_samples`. Of functions that have the
    /// same name, all but the heaviest are followed by their place, as in `step [program+0x1139]`.
    pub fn write_pprof(
        &self,
        symbolizer: &Symbolizer,
        description: &Description,
        events: &[usize],
        out: impl Write,
    ) -> io::Result<()> {
        let (mut lists, mut profile) = (Lists::default(), Profile::default());
        lists.text("");
        for event in events.iter().filter_map(|&event| description.events.get(event)) {
            let unit = if counts_nanoseconds(event) { "nanoseconds" } else { "count" };
            let samples = lists.pair(&format!("{}_samples", event.name), "count");
            profile.sample_types.extend([samples, lists.pair(&label(event), unit)]);
        }
        profile.default_sample_type = profile.sample_types.get(1).map_or(0, |it| it.name);
        if !description.has_ticks_for_times {
            profile.duration = self.span.map_or(0, |(first, last)| signed(last - first));
        }
        let processor = Some(&description.processor).filter(|text| !text.is_empty());
        profile.comments.extend(processor.map(|text| lists.text(text)));

        // Messages that follow each other are merged, so the samples need not be held twice.
        let mut out = GzEncoder::new(out, Compression::default());
        for stack in self.all() {
            let Some(column) = events.iter().position(|&it| it == stack.event) else { continue };
            let mut values = vec![0; 2 * events.len()];
            values[2 * column..][..2]
                .copy_from_slice(&[stack.sums.samples, signed(stack.sums.periods)]);
            let locations =
                stack.locations.iter().map(|&it| lists.locations.insert_full(it).0 as u64 + 1);
            let locations = locations.collect();
            let samples = vec![Sample {
                locations,
                values,
                labels: vec![lists.pair("thread", stack.thread)],
            }];
            out.write_all(&Profile { samples, ..Profile::default() }.encode_to_vec())?;
        }

        lists.to_qualify = self.namesakes(symbolizer);
        let locations = std::mem::take(&mut lists.locations).into_iter().zip(1..);
        profile.locations =
            locations.map(|(index, id)| lists.location(symbolizer, index, id)).collect();
        let functions = lists.functions.into_iter().zip(1..);
        profile.functions =
            functions.map(|((name, file), id)| Function { id, name, file }).collect();
        let mapping = |((file, build_id), id)| Mapping { id, file, build_id, has_functions: true };
        profile.mappings = lists.mappings.into_iter().zip(1..).map(mapping).collect();
        profile.strings = lists.strings.into_iter().collect();
        out.write_all(&profile.encode_to_vec())?;
        out.finish()?.flush()
    }

    /// The functions that have the name of a heavier one.
    fn namesakes(&self, symbolizer: &Symbolizer) -> HashSet<FunctionId> {
        let mut samples = HashMap::<u32, u64>::default();
        for stack in self.all() {
            for &index in stack.locations {
                *samples.entry(index).or_default() += stack.sums.samples;
            }
        }
        let mut weights = HashMap::<(&str, FunctionId), u64>::default();
        for (index, samples) in samples {
            let location = symbolizer.location(index);
            if location.is_named() {
                for (frame, &id) in location.frames.iter().zip(&location.ids) {
                    *weights.entry((&frame.function, id)).or_default() += samples;
                }
            }
        }
        lighter_namesakes(weights).into_iter().map(|(_, id)| id).collect()
    }
}

/// The schema's numbers are signed.
fn signed(number: u64) -> u64 {
    number.min(i64::MAX as u64)
}
