//! Comparing a run with its baseline. What cannot be compared never passes in silence.

use super::baseline::Baseline;
use super::report::with_commas;
use super::rows::Row;
use anyhow::{Result, ensure};

pub(super) struct Gate {
    pub(super) baseline: Baseline,
    /// The growth that is allowed, in per cent.
    pub(super) limit: f64,
}

#[derive(Default)]
pub(super) struct Verdict {
    pub(super) failures: Vec<String>,
    pub(super) warnings: Vec<String>,
}

impl Gate {
    /// Refuses, before the program runs, a comparison that would mean nothing.
    pub(super) fn check<'a>(
        &self,
        cpu: &str,
        engine: &str,
        events: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        let baseline = &self.baseline;
        for entry in &baseline.entries {
            for (flag, then, now) in [("cpu", &entry.cpu, cpu), ("engine", &entry.engine, engine)] {
                ensure!(
                    then.eq_ignore_ascii_case(now),
                    "{}: it was counted with --{flag} {then}, and this run has {now}; use the \
                     same, or make a new baseline",
                    baseline.place(entry)
                );
            }
        }
        let common: Vec<_> = events.filter_map(|event| baseline.find(event)).collect();
        ensure!(
            !common.is_empty(),
            "baseline {} has no event in common with this run; leave out -e to count its events, \
             such as {}",
            baseline.name,
            baseline.entries[0].event
        );
        for entry in common {
            ensure!(
                entry.count.is_some(),
                "{}: {} has no count to compare with; name the other events with -e",
                baseline.place(entry),
                entry.event
            );
        }
        Ok(())
    }

    pub(super) fn judge(&self, rows: &[Row], was_interrupted: bool) -> Verdict {
        let (mut verdict, limit) = (Verdict::default(), self.limit);
        // A program may answer Ctrl-C with a status of 0, and its counts would then look good.
        if was_interrupted {
            verdict.failures.push("the run was interrupted, so it cannot be compared".into());
            return verdict;
        }
        for Row { name, value, is_modelled, .. } in rows {
            let Some(before) = self.baseline.find(name).and_then(|entry| entry.count) else {
                verdict
                    .warnings
                    .push(format!("{name} is not in the baseline, so it is not compared"));
                continue;
            };
            match *value {
                Err(why) => {
                    verdict.failures.push(format!("{name} cannot be compared: it is {why}"))
                }
                Ok(now) if now > before => {
                    let growth = 100.0 * (now - before) as f64 / before as f64;
                    if growth > limit {
                        let modelled = if *is_modelled { " (modelled)" } else { "" };
                        let by =
                            if before == 0 { String::new() } else { format!(" by {growth:.2}%") };
                        let (before, now) = (with_commas(before), with_commas(now));
                        verdict.failures.push(format!(
                            "{name}{modelled} grew{by}, from {before} to {now}; \
                             the limit is {limit}%"
                        ));
                    }
                }
                Ok(_) => {}
            }
        }
        for event in self.baseline.entries.iter().map(|entry| &entry.event) {
            if !rows.iter().any(|row| row.name.eq_ignore_ascii_case(event)) {
                verdict.warnings.push(format!("{event} is not in this run, so it is not compared"));
            }
        }
        verdict
    }
}
