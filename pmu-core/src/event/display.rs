//! Showing an event, in the syntax that would give it again.

use super::{Cores, Event};
use core::fmt;

/// Shows what is counted and in which rings, but not how it is scheduled or sampled.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A raw event's number holds all of its fields.
        let has_fields = !self.is_raw() && self.replaced.of_config().next().is_some();
        let has_terms = has_fields || self.replaces_config1() || self.cores != Cores::All;
        if has_terms {
            write!(f, "{}/{}", self.cores.pmu_name(), self.label())?;
            if has_fields {
                for field in self.replaced.of_config() {
                    match (field.get(self.config), field.mask().is_power_of_two()) {
                        (1, true) => write!(f, ",{}", field.name())?,
                        (value @ ..10, _) => write!(f, ",{}={value}", field.name())?,
                        (value, _) => write!(f, ",{}={value:#x}", field.name())?,
                    }
                }
            }
            if self.replaces_config1() {
                write!(f, ",config1={:#x}", self.config1)?;
            }
            f.write_str("/")?;
        } else {
            write!(f, "{}", self.label())?;
        }
        let colon = if has_terms { "" } else { ":" };
        match (self.counts_user(), self.counts_kernel()) {
            (true, false) => write!(f, "{colon}u"),
            (false, true) => write!(f, "{colon}k"),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("name", &self.name())
            .field("config", &format_args!("{:#x}", self.config))
            .field("config1", &format_args!("{:#x}", self.config1))
            .field("replaced", &self.replaced)
            .field("cores", &self.cores)
            .field("flags", &self.flags)
            .field("sampling", &self.sampling)
            .field("skid", &self.skid)
            .field("precision", &self.precision)
            .field("branches", &self.branches)
            .finish_non_exhaustive()
    }
}
