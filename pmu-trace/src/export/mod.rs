//! Recordings in the formats of other tools.

mod folded;
mod pprof;
mod stacks;
mod timeline;

pub use stacks::{Detail, Stacks};
pub use timeline::Timeline;

use crate::description::{EventInfo, TIMER_REMARK};
use crate::symbols::FunctionId;
use std::cmp::Reverse;

/// An event's name, and whether it is modelled.
fn label(event: &EventInfo) -> String {
    if event.is_timer() {
        return TIMER_REMARK.into();
    }
    format!("{}{}", event.name, if event.is_modelled { " (modelled)" } else { "" })
}

/// Whether its periods are times.
fn counts_nanoseconds(event: &EventInfo) -> bool {
    ["cpu-clock", "task-clock"].iter().any(|clock| event.name.starts_with(clock))
}

/// Of functions with their names and weights, all but the heaviest of each name. That one keeps its
/// plain name, by which it can be found in the profile of another build.
fn lighter_namesakes<N: Ord>(
    weights: impl IntoIterator<Item = ((N, FunctionId), u64)>,
) -> Vec<(N, FunctionId)> {
    let mut all =
        Vec::from_iter(weights.into_iter().map(|((name, id), weight)| (name, Reverse(weight), id)));
    all.sort_unstable();
    let mut all = all.into_iter().peekable();
    let mut lighter = Vec::new();
    while let Some((heaviest, ..)) = all.next() {
        while let Some((name, _, id)) = all.next_if(|(name, ..)| *name == heaviest) {
            lighter.push((name, id));
        }
    }
    lighter
}
