//! The tables of a report, as text.

use crate::messages::printable;
use pmu_trace::Description;
use pmu_trace::internal::{Row, TIMER_REMARK, Table, Totals, View};
use std::io::{self, Write};

/// A longer cell pushes the rest of its own row along, and does not widen every other.
const WIDEST_COLUMN: usize = 48;

pub(super) struct Layout<'a> {
    pub(super) description: &'a Description,
    /// How many rows to show.
    pub(super) top: usize,
    pub(super) least_share: f64,
}

/// A heading and the cells below it.
struct Printed {
    cells: Vec<String>,
    is_number: bool,
}

pub(super) const fn modelled(is_so: bool) -> &'static str {
    if is_so { " (modelled)" } else { "" }
}

fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

impl Layout<'_> {
    pub(super) fn print(
        &self,
        out: &mut impl Write,
        totals: &Totals,
        events: &[usize],
        tables: &[(View, Table)],
    ) -> io::Result<()> {
        if !self.description.processor.is_empty() && !events.is_empty() {
            writeln!(out, "# Processor: {}", printable(&self.description.processor))?;
        }
        for (position, &index) in events.iter().enumerate() {
            let event = &self.description.events[index];
            let (name, modelled) = (printable(&event.name), modelled(event.is_modelled));
            let (samples, count) = (totals.samples_of(index), totals.count_of(index));
            let gap = if position > 0 { "\n" } else { "" };
            writeln!(
                out,
                "{gap}# Event: {name}{modelled}; samples: {samples}; count: about {count}"
            )?;
            if event.is_timer() {
                writeln!(out, "# These are {TIMER_REMARK}")?;
            }
            for (view, table) in tables.iter().filter(|(view, _)| view.shows(event)) {
                self.table(out, *view, table, index)?;
            }
        }
        Ok(())
    }

    fn table(
        &self,
        out: &mut impl Write,
        view: View,
        table: &Table,
        event: usize,
    ) -> io::Result<()> {
        let rows = table.rows(event);
        let is_heavy = |row: &&Row<'_>| row.share.max(row.share_with_callees) >= self.least_share;
        let (shown, hidden) =
            rows.split_at(rows.iter().take(self.top).take_while(is_heavy).count());
        let mut columns = self.numbers(view, shown);
        for (at, column) in table.columns().iter().enumerate() {
            let modelled = modelled(column.is_modelled() && self.description.is_simulated());
            let heading = format!("{}{modelled}", column.heading());
            let cells = shown.iter().map(|row| printable(row.cells[at]));
            columns.push(Printed {
                cells: [heading].into_iter().chain(cells).collect(),
                is_number: false,
            });
        }
        let width = |column: &Printed| {
            let widths = column.cells.iter().map(|cell| cell.chars().count());
            widths.max().unwrap_or(0).min(WIDEST_COLUMN)
        };
        let widths: Vec<_> = columns.iter().map(width).collect();
        writeln!(out)?;
        for line in 0..=shown.len() {
            let cells =
                columns.iter().zip(&widths).map(|(column, &width)| match column.is_number {
                    true => format!("{:>width$}", column.cells[line]),
                    false => format!("{:width$}", column.cells[line]),
                });
            writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        if !hidden.is_empty() {
            let share = percent(hidden.iter().map(|row| row.share).sum());
            writeln!(out, "# {} more, with {share}; --top 0 shows all", hidden.len())?;
        }
        Ok(())
    }

    /// The columns of numbers, without those that were not recorded.
    fn numbers(&self, view: View, rows: &[Row<'_>]) -> Vec<Printed> {
        let is_simulated = self.description.is_simulated();
        let column = |heading: &str, is_modelled, cell: &dyn Fn(&Row<'_>) -> Option<String>| {
            let heading = format!("{heading}{}", modelled(is_modelled && is_simulated));
            let cells = rows.iter().map(|row| cell(row).unwrap_or("-".into()));
            let cells = [heading].into_iter().chain(cells).collect();
            rows.iter().any(|row| cell(row).is_some()).then_some(Printed { cells, is_number: true })
        };
        let (count, cycles) =
            if view == View::Branches { ("Branches", "Cycles") } else { ("Samples", "Latency") };
        let has_callees = view == View::SamplesAndCallers;
        let by_latency = view == View::Accesses && rows.iter().any(|row| row.cycles.is_some());
        let columns = [
            column("Children", false, &|row| has_callees.then(|| percent(row.share_with_callees))),
            column(if has_callees { "Self" } else { "Overhead" }, by_latency, &|row| {
                Some(percent(row.share))
            }),
            column(count, false, &|row| Some(row.count.to_string())),
            column("Mispredicted", true, &|row| row.mispredicted.map(percent)),
            column(cycles, true, &|row| row.cycles.map(|cycles| format!("{cycles:.1}"))),
        ];
        columns.into_iter().flatten().collect()
    }
}
