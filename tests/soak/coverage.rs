//! What a soak has really exercised, so that it cannot pass by doing little.

use std::collections::BTreeMap;
use std::fmt;

/// Something that is at work while the host's user code runs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Feature {
    /// An event is waiting for its turn.
    Turns,
    /// An event that samples by interrupt has a counter.
    Sampling,
    Pebs,
    Lbr,
    Trace,
    Freeze,
    /// An event of the running task has a counter.
    Task,
    TopDown,
    /// A guest, whose counters are on, has had the processor.
    Guest,
    /// The processor has lost its registers in a sleep.
    Sleep,
}

const FEATURES: [Feature; 10] = {
    use Feature::*;
    [Turns, Sampling, Pebs, Lbr, Trace, Freeze, Task, TopDown, Guest, Sleep]
};
const ALL: usize = (1 << FEATURES.len()) - 1;

/// Each of these checks, or of the mishaps that they must account for, has to come up.
const EXPECTED: [&str; 20] = [
    "refusals of a machine",
    "exact counts",
    "counts of events that took turns",
    "counts under a freeze",
    "exact counts of guests",
    "counts of a guest's own",
    "PMIs of a guest's own",
    "top-down breakdowns",
    "stops",
    "samples kept",
    "samples dropped",
    "samples lost",
    "throttles",
    "precise addresses",
    "branches",
    "call stacks",
    "instructions decoded",
    "trace losses",
    "trace overflows",
    "code changes",
];

/// That of one seed.
#[derive(Default)]
pub(crate) struct Coverage {
    /// Each set of features that were at work together, as bits.
    together: Vec<usize>,
    checked: BTreeMap<&'static str, u64>,
}

impl Coverage {
    pub(crate) fn note_together(&mut self, is_at_work: impl Fn(Feature) -> bool) {
        let at_work = FEATURES.into_iter().filter(|feature| is_at_work(*feature));
        self.together.push(at_work.map(|feature| 1 << feature as usize).sum());
    }

    pub(crate) fn note(&mut self, what: &'static str, times: impl Into<u64>) {
        assert!(EXPECTED.contains(&what));
        *self.checked.entry(what).or_default() += times.into();
    }

    fn has(&self, set: usize) -> bool {
        self.together.iter().any(|together| together & set == set)
    }
}

/// That of many.
#[derive(Default)]
pub(crate) struct Report {
    /// The seeds in which two features were at work together.
    pairs: [[u64; FEATURES.len()]; FEATURES.len()],
    presets: BTreeMap<&'static str, Preset>,
    checked: BTreeMap<&'static str, u64>,
}

#[derive(Default)]
struct Preset {
    seeds: u64,
    /// The most features that were at work together, and the seeds that had so many.
    most: u32,
    seeds_with_most: u64,
}

impl Report {
    pub(crate) fn add(&mut self, preset: &'static str, seed: &Coverage) {
        for (one, row) in self.pairs.iter_mut().enumerate() {
            for (other, seeds) in row.iter_mut().enumerate() {
                *seeds += u64::from(seed.has(1 << one | 1 << other));
            }
        }
        let preset = self.presets.entry(preset).or_default();
        let most = seed.together.iter().map(|set| set.count_ones()).max().unwrap_or(0);
        if most > preset.most {
            (preset.most, preset.seeds_with_most) = (most, 0);
        }
        preset.seeds += 1;
        preset.seeds_with_most += u64::from(most == preset.most);
        for (what, times) in &seed.checked {
            *self.checked.entry(what).or_default() += times;
        }
    }

    fn seeds_with_all(&self) -> u64 {
        let with_all = self.presets.values().filter(|preset| preset.most == ALL.count_ones());
        with_all.map(|preset| preset.seeds_with_most).sum()
    }

    pub(crate) fn assert_is_complete(&self) {
        assert!(self.seeds_with_all() > 0, "the features were never all at work together");
        for what in EXPECTED {
            assert!(self.checked.get(what) > Some(&0), "there were no {what}");
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = FEATURES.map(|feature| format!("{feature:?}"));
        write!(f, "Seeds in which two features were at work together:\n{:9}", "")?;
        names.iter().try_for_each(|name| write!(f, "{name:>9}"))?;
        for (name, row) in names.iter().zip(&self.pairs) {
            write!(f, "\n{name:9}")?;
            row.iter().try_for_each(|seeds| write!(f, "{seeds:9}"))?;
        }
        writeln!(f, "\nAll {} at once: {} seeds\n", FEATURES.len(), self.seeds_with_all())?;
        for (name, Preset { seeds, most, seeds_with_most }) in &self.presets {
            writeln!(f, "{name:17}{seeds:7} seeds; {most:2} at once in {seeds_with_most}")?;
        }
        writeln!(f, "\nChecked:")?;
        EXPECTED
            .iter()
            .try_for_each(|what| writeln!(f, "{:12} {what}", self.checked.get(what).unwrap_or(&0)))
    }
}
