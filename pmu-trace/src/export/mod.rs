//! Recordings in the formats of other tools.

mod folded;
mod pprof;
mod stacks;
mod timeline;

pub use stacks::{Detail, Stacks};
pub use timeline::Timeline;

use crate::description::{EventInfo, TIMER_REMARK};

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
