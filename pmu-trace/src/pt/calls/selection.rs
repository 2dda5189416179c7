//! Choosing a part of a stream's calls: by their functions' names, and by when they ran.

use super::{CallObserver, Pause};
use crate::function_pattern::FunctionPattern;
use crate::pt::Event;
use foldhash::HashMap;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

/// The functions that some of a user's names stand for.
#[derive(Clone, Default)]
pub struct FunctionNames {
    patterns: Vec<FunctionPattern>,
    /// By the address of a function's name, which is kept so that no other can have that address.
    known: HashMap<usize, (Arc<str>, bool)>,
}

impl FunctionNames {
    /// Those that fit any of these.
    pub fn new(patterns: &[String]) -> Self {
        let patterns = patterns.iter().map(|it| FunctionPattern::new(it)).collect();
        Self { patterns, known: HashMap::default() }
    }

    fn contains(&mut self, function: &Arc<str>) -> bool {
        let Self { patterns, known } = self;
        let test = || (function.clone(), patterns.iter().any(|pattern| pattern.matches(function)));
        !patterns.is_empty() && known.entry(function.as_ptr().addr()).or_insert_with(test).1
    }
}

/// Which calls to show. Give it every entry and every exit.
#[derive(Clone, Default)]
pub struct CallFilter {
    /// If there are any, only these are shown, with what they call.
    shown: FunctionNames,
    /// These are left out, with what they call.
    hidden: FunctionNames,
    depth: usize,
    /// The depths of the outermost open calls of each.
    shown_from: Option<usize>,
    hidden_from: Option<usize>,
    has_shown: bool,
}

impl CallFilter {
    /// With no names, it shows all.
    pub fn new(shown: &[String], hidden: &[String]) -> Self {
        Self {
            shown: FunctionNames::new(shown),
            hidden: FunctionNames::new(hidden),
            ..Self::default()
        }
    }

    /// Whether it has shown a call, or would show any.
    pub fn has_matched(&self) -> bool {
        self.has_shown || self.shown.patterns.is_empty()
    }

    /// Whether the innermost open call is shown.
    pub fn shows(&self) -> bool {
        self.hidden_from.is_none() && (self.shown_from.is_some() || self.shown.patterns.is_empty())
    }

    fn enter(&mut self, function: &Arc<str>) {
        self.depth += 1;
        if self.shown_from.is_none() && self.shown.contains(function) {
            (self.shown_from, self.has_shown) = (Some(self.depth), true);
        }
        if self.shows() && self.hidden.contains(function) {
            self.hidden_from = Some(self.depth);
        }
    }

    fn leave(&mut self) {
        for from in [&mut self.shown_from, &mut self.hidden_from] {
            from.take_if(|from| *from == self.depth);
        }
        self.depth = self.depth.saturating_sub(1);
    }
}

/// Tells an observer of the calls that a filter shows within a window of instructions. The calls that are open at
/// either end of that begin or end there.
pub struct Selection<'a, O> {
    observer: &'a mut O,
    filter: &'a mut CallFilter,
    window: Range<u64>,
    phase: Phase,
    /// The open calls that the filter shows, until the window begins.
    early: Vec<Arc<str>>,
    /// How many the observer has open.
    open: usize,
    /// The latest time. A timeline needs one more after the window, to place its last calls.
    tsc: Option<u64>,
}

#[derive(PartialEq)]
enum Phase {
    Before,
    Inside,
    After { has_later_time: bool },
}

impl<'a, O: CallObserver> Selection<'a, O> {
    /// For the start of a stream.
    pub fn new(observer: &'a mut O, filter: &'a mut CallFilter, window: Range<u64>) -> Self {
        Self {
            observer,
            filter,
            window,
            phase: Phase::Before,
            early: Vec::new(),
            open: 0,
            tsc: None,
        }
    }

    /// Passes any end of the window that has been reached. What ends just at its start is left out.
    fn reach(&mut self, at: u64, is_exit: bool) -> io::Result<()> {
        let Range { start, end } = self.window;
        if self.phase == Phase::Before && (at > start || at == start && !is_exit) {
            (self.phase, self.open) = (Phase::Inside, self.early.len());
            self.early.drain(..).try_for_each(|function| self.observer.enter(start, &function))?;
        }
        if self.phase == Phase::Inside && at >= end {
            self.phase = Phase::After { has_later_time: false };
            (0..std::mem::take(&mut self.open)).try_for_each(|_| self.observer.leave(end))?;
        }
        Ok(())
    }
}

impl<O: CallObserver> CallObserver for Selection<'_, O> {
    fn enter(&mut self, at: u64, function: &Arc<str>) -> io::Result<()> {
        self.reach(at, false)?;
        self.filter.enter(function);
        match self.phase {
            _ if !self.filter.shows() => {}
            Phase::Before => self.early.push(function.clone()),
            Phase::Inside => {
                self.open += 1;
                self.observer.enter(at, function)?;
            }
            Phase::After { .. } => {}
        }
        Ok(())
    }

    fn leave(&mut self, at: u64) -> io::Result<()> {
        self.reach(at, true)?;
        let was_shown = self.filter.shows();
        self.filter.leave();
        match self.phase {
            _ if !was_shown => {}
            Phase::Before => _ = self.early.pop(),
            Phase::Inside => {
                self.open -= 1;
                self.observer.leave(at)?;
            }
            Phase::After { .. } => {}
        }
        Ok(())
    }

    fn event(&mut self, at: u64, event: &Event) -> io::Result<()> {
        self.reach(at, true)?;
        let is_inside = self.window.contains(&at) && (self.filter.shows() || event.is_failure());
        if is_inside { self.observer.event(at, event) } else { Ok(()) }
    }

    fn time(&mut self, at: u64, tsc: u64, pause: Option<Pause>) -> io::Result<()> {
        self.reach(at, true)?;
        let has_moved = self.tsc.replace(tsc) != Some(tsc);
        match &mut self.phase {
            Phase::After { has_later_time: true } => return Ok(()),
            Phase::After { has_later_time } => *has_later_time = has_moved,
            _ => {}
        }
        self.observer.time(at, tsc, pause)
    }

    fn is_done(&self) -> bool {
        matches!(self.phase, Phase::After { has_later_time } if has_later_time || self.tsc.is_none())
    }
}

/// Notes where a filter begins and ceases to show instructions.
pub struct ShownInstructions<'a> {
    filter: &'a mut CallFilter,
    changes: VecDeque<(u64, bool)>,
    shows: bool,
}

impl<'a> ShownInstructions<'a> {
    /// For the start of a stream.
    pub fn new(filter: &'a mut CallFilter) -> Self {
        Self { shows: filter.shows(), filter, changes: VecDeque::new() }
    }

    /// Whether the instruction that so many came before is shown. Ask in rising order.
    pub fn shows(&mut self, at: u64) -> bool {
        while let Some((_, shows)) = self.changes.pop_front_if(|change| change.0 <= at) {
            self.shows = shows;
        }
        self.shows
    }

    fn note(&mut self, at: u64) -> io::Result<()> {
        if self.changes.back().map_or(self.shows, |change| change.1) != self.filter.shows() {
            self.changes.push_back((at, self.filter.shows()));
        }
        Ok(())
    }
}

impl CallObserver for ShownInstructions<'_> {
    fn enter(&mut self, at: u64, function: &Arc<str>) -> io::Result<()> {
        self.filter.enter(function);
        self.note(at)
    }

    fn leave(&mut self, at: u64) -> io::Result<()> {
        self.filter.leave();
        self.note(at)
    }
}

/// Finds the first entry into one of some functions, from an instruction on.
pub struct Trigger<'a> {
    /// The functions.
    pub names: &'a mut FunctionNames,
    /// The entries before so many instructions do not count.
    pub from: u64,
    /// The number of instructions before the entry.
    pub found: Option<u64>,
}

impl CallObserver for Trigger<'_> {
    fn enter(&mut self, at: u64, function: &Arc<str>) -> io::Result<()> {
        if self.found.is_none() && at >= self.from && self.names.contains(function) {
            self.found = Some(at);
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.found.is_some()
    }
}
