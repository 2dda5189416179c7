//! The events that need no file: perf's generic and cache events, and the most used of Intel's.
//!
//! A program links these tables only if it calls [`find`] or [`all`], and their descriptions only
//! if it calls the latter. The constants of [`Event`](crate::Event) link one event each.
//!
//! ```
//! use pmu_core::{Event, builtin};
//!
//! let misses = builtin::find("mem_load_retired.l3_miss").map(Event::named).unwrap();
//! assert_eq!(misses.name(), Some("MEM_LOAD_RETIRED.L3_MISS"));
//! ```

/// Defines `EVENTS` and `DESCRIPTIONS`, from each event's comment, name and encodings.
///
/// An encoding is `designs => config`, then perhaps `+ config1`. The designs are single ones and
/// ranges such as `Haswell..Skylake`, which include both ends. In their place, `[0x55, 0x6A]` means
/// those models of family 6, and `[0xC5 big 3]` only the big cores of one, with their native model.
/// The first encoding that fits a processor holds.
macro_rules! table {
    ($(#[doc = $description:literal] $name:literal { $($encodings:tt)+ })+) => {
        pub(super) static EVENTS: &[crate::NamedEvent] =
            &[$(crate::NamedEvent::new($name, table!(@variants [] $($encodings)+))),+];
        pub(super) static DESCRIPTIONS: &[&str] = &[$($description.trim_ascii()),+];
    };
    (@variants [$($done:expr,)*]) => { &[$($done),*] };
    (@variants [$($done:expr,)*] $($first:ident $(..$last:ident)?)|+
        => $config:literal $(+ $config1:literal)? $(, $($rest:tt)*)?
    ) => {
        table!(@variants [$($done,)* crate::Variant::on(
            $(table!(@designs $first $($last)?))|+,
            crate::Encoding::new($config)$(.config1($config1))?,
        ),] $($($rest)*)?)
    };
    (@variants [$($done:expr,)*] [$($model:literal $(big $native:literal)?),+]
        => $config:literal + $config1:literal $(, $($rest:tt)*)?
    ) => {
        table!(@variants [$($done,)* $(crate::Variant::new(
            crate::Signature::new(6, $model)$(.core(0x40, $native))?,
            crate::Encoding::new($config).config1($config1),
        ),)+] $($($rest)*)?)
    };
    (@designs $only:ident) => { crate::Microarch::$only.bit() };
    (@designs $first:ident $last:ident) => {
        crate::Microarch::$first.through(crate::Microarch::$last)
    };
}

mod branches;
mod generic;
mod memory;
mod pipeline;
mod spelling;

use super::{NamedEvent, architectural};

/// Where a built-in event's name comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// perf's name for an event that is also a constant of [`Event`](crate::Event). The constant
    /// has the same name, in capitals and with underscores.
    Architectural,
    /// perf's name for a cache or stall event, which stands for another of Intel's on each design.
    Generic,
    /// Intel's name.
    Intel,
}

/// An entry of the catalogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Builtin {
    /// The event. [`NamedEvent::encoding`] tells whether a processor has it.
    pub event: &'static NamedEvent,
    /// What it counts, in one line.
    pub description: &'static str,
    /// Where its name comes from.
    pub kind: Kind,
}

impl Builtin {
    /// Its other names. The many spellings of perf's cache events are not among them.
    pub fn aliases(&self) -> impl Iterator<Item = &'static str> + use<> {
        let own = self.event.name();
        spelling::ALIASES.iter().filter(move |(_, name)| *name == own).map(|(alias, _)| *alias)
    }
}

static EVENTS: [&[NamedEvent]; 5] =
    [architectural::EVENTS, generic::EVENTS, pipeline::EVENTS, branches::EVENTS, memory::EVENTS];
static DESCRIPTIONS: [(Kind, &[&str]); 5] = [
    (Kind::Architectural, architectural::DESCRIPTIONS),
    (Kind::Generic, generic::DESCRIPTIONS),
    (Kind::Intel, pipeline::DESCRIPTIONS),
    (Kind::Intel, branches::DESCRIPTIONS),
    (Kind::Intel, memory::DESCRIPTIONS),
];

/// The built-in event with this name, in any letter case and any of perf's spellings.
pub fn find(name: &str) -> Option<&'static NamedEvent> {
    let name = spelling::unaliased(name);
    let mut events = EVENTS.iter().copied().flatten();
    events.find(|event| event.name().eq_ignore_ascii_case(name)).or_else(|| {
        let meant = spelling::cache_event(name)?;
        generic::EVENTS.iter().find(|event| spelling::cache_event(event.name()) == Some(meant))
    })
}

/// Every built-in event, of every processor.
pub fn all() -> impl Iterator<Item = Builtin> {
    EVENTS.iter().zip(&DESCRIPTIONS).flat_map(|(events, &(kind, descriptions))| {
        let described = events.iter().zip(descriptions);
        described.map(move |(event, description)| Builtin { event, description, kind })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_and_alias_finds_its_own_event() {
        for builtin in all() {
            for name in builtin.aliases().chain([builtin.event.name()]) {
                let found = find(&name.to_ascii_uppercase());
                assert!(found.is_some_and(|found| core::ptr::eq(found, builtin.event)), "{name}");
            }
        }
    }

    #[test]
    fn perfs_other_spellings_are_understood() {
        for (spelling, name) in [
            ("cpu-cycles", Some("cycles")),
            ("branch-instructions", Some("branches")),
            ("idle-cycles-backend", Some("stalled-cycles-backend")),
            ("l1d", Some("L1-dcache-loads")),
            ("L1-dcache-misses", Some("L1-dcache-load-misses")),
            ("l1-data-write-refs", Some("L1-dcache-stores")),
            ("l1-d-speculative-read-miss", Some("L1-dcache-prefetch-misses")),
            ("Data-TLB-miss-stores", Some("dTLB-store-misses")),
            ("bpu-misses", Some("branch-load-misses")),
            ("branch-misses", Some("branch-misses")),
            ("iTLB-stores", None),
            ("LLC-loads-stores", None),
            ("LLC-", None),
            ("LLCloads", None),
        ] {
            assert_eq!(find(spelling).map(NamedEvent::name), name, "{spelling}");
        }
    }
}
