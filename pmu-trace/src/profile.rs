//! Samples by function.

use crate::record::{Mapping, Record, What};
use crate::symbols::Symbols;
use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;

/// Adds up the samples of one event by the function that they landed in. It shows as a table.
#[derive(Default)]
pub struct Profile {
    /// For each process, oldest first.
    mappings: HashMap<u32, Vec<Mapping>>,
    symbols: HashMap<PathBuf, Symbols>,
    /// Samples and events.
    functions: HashMap<String, (u64, u64)>,
}

/// One function of a [`Profile`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Row {
    /// Its name, or `[unknown]`.
    pub function: String,
    /// The samples that landed in it.
    pub samples: u64,
    /// Its part of all events, from 0 to 1.
    pub share: f64,
}

impl Profile {
    /// Takes the next record.
    pub fn add(&mut self, record: &Record) {
        let pid = record.thread.pid;
        match &record.what {
            What::Exec(_) => _ = self.mappings.remove(&pid),
            What::Map(mapping) => self.mappings.entry(pid).or_default().push(mapping.clone()),
            What::Fork(parent) if parent.pid != pid => {
                let inherited = self.mappings.get(&parent.pid).cloned().unwrap_or_default();
                self.mappings.insert(pid, inherited);
            }
            What::Sample(sample) => {
                let function = sample.ip.and_then(|ip| self.function_at(pid, ip));
                let totals = self
                    .functions
                    .entry(function.unwrap_or_else(|| "[unknown]".into()))
                    .or_default();
                *totals = (totals.0 + 1, totals.1.saturating_add(sample.period));
            }
            _ => {}
        }
    }

    /// The functions, the busiest first.
    pub fn rows(&self) -> Vec<Row> {
        let all: f64 = self.functions.values().map(|&(_, events)| events as f64).sum();
        let row = |(function, &(samples, events)): (&String, &(u64, u64))| Row {
            function: function.clone(),
            samples,
            share: events as f64 / all.max(1.0),
        };
        let mut rows: Vec<Row> = self.functions.iter().map(row).collect();
        rows.sort_by(|a, b| b.share.total_cmp(&a.share).then_with(|| a.function.cmp(&b.function)));
        rows
    }

    fn function_at(&mut self, pid: u32, ip: u64) -> Option<String> {
        let mapping =
            self.mappings.get(&pid)?.iter().rfind(|mapping| mapping.addresses.contains(&ip))?;
        let symbols =
            self.symbols.entry(mapping.path.clone()).or_insert_with(|| Symbols::of(&mapping.path));
        symbols.function_at((ip - mapping.addresses.start).wrapping_add(mapping.offset))
    }
}

/// A precision, as in `{:.10}`, limits the number of rows.
impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Overhead  Samples  Function")?;
        for row in self.rows().iter().take(f.precision().unwrap_or(usize::MAX)) {
            writeln!(
                f,
                "{:7.2}%  {:7}  {}",
                row.share * 100.0,
                row.samples,
                row.function.escape_debug()
            )?;
        }
        Ok(())
    }
}
