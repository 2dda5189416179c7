//! All that takes the records of a recording.

use crate::bytes::stored;
use pmu_trace::export::{Detail, Stacks, Timeline};
use pmu_trace::internal::{CallTree, Calls, Names, Table, Totals, Transfers, View};
use pmu_trace::perf_data::Writer;
use pmu_trace::pt::{Program, TraceFile, decode_pieces};
use pmu_trace::{Description, ReadError, ReadOptions, Record, Recording, Symbolizer, What};
use std::io::{self, Cursor};
use std::num::NonZero;

/// A compressed file can hold any number, and the fuzzer learns nothing from more.
const MOST_RECORDS: usize = 2000;
/// It has no programs, so that what is on this machine makes no difference.
const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// What a file gives, in its own order.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Contents {
    pub(crate) description: Description,
    pub(crate) records: Vec<Record>,
    pub(crate) error: Option<String>,
}

impl Contents {
    pub(crate) fn of(file: &[u8]) -> Self {
        let mut contents = Self::default();
        let read = Recording::read(stored(file), ReadOptions::new()).and_then(|recording| {
            let mut recording = recording.in_file_order();
            let mut records = recording.by_ref().take(MOST_RECORDS);
            let read = records.try_for_each(|record| record.map(|it| contents.records.push(it)));
            assert!(read.is_ok() || recording.next().is_none(), "an error is the last item");
            contents.description = recording.description().clone();
            read
        });
        contents.error = read.err().map(|error| error.to_string());
        contents
    }

    pub(crate) fn is_all(&self) -> bool {
        self.records.len() < MOST_RECORDS
    }

    /// As a perf.data, unless a count is too large for one. What needs a trace is left out if there is none.
    pub(crate) fn written(&self) -> Option<Vec<u8>> {
        let writer = Writer::new(Cursor::new(Vec::new()), self.description.clone()).unwrap();
        let mut writer = writer.without_reading_files();
        for record in &self.records {
            if self.description.trace.is_some() || !matches!(record.what, What::Code(_)) {
                match writer.write(record) {
                    Err(error) if error.to_string().contains("more than the 64 bits") => {
                        return None;
                    }
                    written => written.unwrap(),
                }
            }
        }
        Some(writer.finish().unwrap().into_inner())
    }

    /// Makes every report and conversion of it.
    pub(crate) fn consume(&self) {
        if !self.description.events.is_empty() {
            self.report().unwrap();
            let Some(copy) = self.written().map(|file| Self::of(&file)) else { return };
            assert_eq!(copy.error, None, "the copy is damaged");
            assert!(!copy.is_all() || copy.samples().eq(self.samples()), "the copy differs");
        }
    }

    fn samples(&self) -> impl Iterator<Item = impl PartialEq + use<>> {
        self.records.iter().filter_map(|Record { time, thread, what, .. }| {
            let What::Sample(it) = what else { return None };
            Some((*time, *thread, it.event, it.period, it.ip.unwrap_or(0), it.is_exact))
        })
    }

    fn report(&self) -> io::Result<()> {
        let Self { description, records, .. } = self;
        let columns = |keys: &str| keys.split(',').map(|key| key.parse().unwrap()).collect();
        let mut tables = [
            Table::new(View::SamplesAndCallers, columns("comm,pid,cpu,dso,symoff,srcline")),
            Table::new(View::Branches, columns("addr_from,symbol_to,mispredict")),
            Table::new(View::Accesses, columns("mem,tlb,snoop,op,symbol_daddr,data_page_size")),
        ];
        let (mut symbolizer, mut totals) = (Symbolizer::default(), Totals::default());
        symbolizer.set_root(ROOT)?;
        let (mut stacks, mut timeline) =
            (Stacks::new(Detail::Lines), Timeline::new(io::sink(), Detail::Lines)?);
        for record in records {
            symbolizer.add(record);
            totals.add(record);
            tables.iter_mut().for_each(|table| table.add(&mut symbolizer, description, record));
            stacks.add(&mut symbolizer, description, record);
            timeline.add(&mut symbolizer, description, record)?;
        }
        let rows: u64 = tables[0].rows(0).iter().map(|row| row.count).sum();
        assert_eq!(rows, totals.samples_of(0), "each sample is in one row");
        tables[1..].iter().for_each(|table| drop(table.rows(0)));
        if totals.count_of(0) > 0 {
            stacks.write_pprof(&symbolizer, description, &[0], io::sink())?;
            stacks.write_flame_graph(&symbolizer, description, 0, io::sink())?;
        }
        timeline.finish().map(drop)
    }
}

/// Follows each stream through its code, to a tree of calls.
pub(crate) fn decode(file: &TraceFile) -> Result<(), ReadError> {
    let (mut program, mut names, options) = (Program::default(), Names::default(), file.options());
    program.set_root(ROOT)?;
    for stream in file.streams() {
        let (layout, mut tree) = (program.layout(file, stream, &options)?, CallTree::new(16));
        let mut calls = Calls::new(&layout, &mut names, &mut tree);
        let (pieces, empty) = (file.pieces(stream, 100), Transfers::default());
        decode_pieces(layout.image(), &options, NonZero::<usize>::MIN, pieces, &empty, |part| {
            Ok(calls.add(&part)?)
        })?;
        drop(calls.path().to_string());
        calls.finish()?;
        drop(tree.to_string());
    }
    Ok(())
}
