//! Samples by function.

use crate::record::{Record, What};
use crate::symbols::{FunctionId, NameProblem, Symbolizer};
use crate::text::printable;
use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// Adds up the samples of one event by the function that they landed in. It shows as a table.
/// [`Recording`](crate::Recording) has an example.
#[derive(Debug, Default)]
pub struct Profile {
    symbolizer: Symbolizer,
    /// The name, the samples and the events of each.
    functions: HashMap<Option<FunctionId>, (Arc<str>, u64, u64)>,
}

/// One function of a [`Profile`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ProfileRow {
    /// Its name, or failing that an address.
    pub function: String,
    /// The samples that landed in it.
    pub samples: u64,
    /// Its part of all events, from 0 to 1.
    pub share: f64,
}

impl Profile {
    /// Takes the next record.
    pub fn add(&mut self, record: &Record) {
        self.symbolizer.add(record);
        if let What::Sample(sample) = &record.what {
            let pid = Symbolizer::process_of(record.thread, sample);
            let location = sample.ip.map(|ip| self.symbolizer.locate(pid, ip));
            let (_, samples, events) =
                self.functions.entry(location.map(|it| it.id())).or_insert_with(|| {
                    (location.map_or("[unknown]".into(), |it| it.function.clone()), 0, 0)
                });
            *samples += 1;
            *events = events.saturating_add(sample.period);
        }
    }

    /// Each reason for a name that is absent or may be wrong, with its file.
    pub fn problems(&self) -> impl Iterator<Item = (NameProblem, &Path)> {
        self.symbolizer.problems()
    }

    /// The functions, the busiest first. Two of one name have a row each.
    pub fn rows(&self) -> Vec<ProfileRow> {
        let all: f64 = self.functions.values().map(|&(_, _, events)| events as f64).sum();
        let row = |&(ref function, samples, events): &(Arc<str>, u64, u64)| ProfileRow {
            function: function.to_string(),
            samples,
            share: events as f64 / all.max(1.0),
        };
        let mut rows: Vec<ProfileRow> = self.functions.values().map(row).collect();
        rows.sort_by(|a, b| b.share.total_cmp(&a.share).then_with(|| a.function.cmp(&b.function)));
        rows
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
                printable(&row.function)
            )?;
        }
        Ok(())
    }
}
