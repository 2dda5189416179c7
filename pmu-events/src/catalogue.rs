//! Every event of one processor, for programs that take names as they run.

use crate::cores::{Core, Cores, find_builtin};
use crate::{Error, Processor, search};
use pmu_core::builtin::{self, Builtin, Kind};
use pmu_core::{Capabilities, Enumeration, NamedEvent, Variant};
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

/// The built-in events of one processor, and those of Intel's files for it.
#[doc(alias("perfmon", "pmu-events"))]
pub struct Catalogue {
    cpuid: Enumeration,
    cores: Cores,
    /// The events from files that have been looked up, by name in capitals.
    found: Mutex<HashMap<String, &'static NamedEvent>>,
}

/// An event as a list shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its other names.
    pub aliases: Vec<&'a str>,
    /// What it counts, in one line. It is Intel's text if the event comes from a file.
    pub description: &'a str,
    /// Whose name it is.
    pub kind: Kind,
    /// Whether Intel's file advises against the name.
    pub deprecated: bool,
}

impl Catalogue {
    /// The events of the core that gave `cpuid`. `directory` holds Intel's `mapfile.csv`.
    ///
    /// A processor that the mapfile does not list has the built-in events alone, and
    /// [`file`](Self::file) tells.
    pub fn new(cpuid: &Enumeration, directory: Option<&Path>) -> Result<Self, Error> {
        let wanted = Processor::of(cpuid).map_or(Vec::new(), |processor| processor.signatures);
        Ok(Self { cpuid: *cpuid, cores: Cores::load(&wanted, directory)?, found: Mutex::default() })
    }

    /// Intel's file for this core, if there is one.
    pub fn file(&self) -> Option<&Path> {
        self.own_core()?.file.as_ref().map(|file| file.path.as_path())
    }

    /// The files that were read for it.
    #[doc(hidden)]
    pub fn inputs(&self) -> impl Iterator<Item = &Path> {
        self.cores.inputs.iter().map(|path| &**path)
    }

    /// The event with this name, in any letter case.
    ///
    /// On a hybrid processor it has the encodings of all the kinds of core, and this one may lack
    /// it. perf's generic names are known on every processor, whether it has the events or not.
    ///
    /// The driver keeps events for ever, so the first lookup of each event in a file leaks it.
    pub fn find(&self, name: &str) -> Option<&'static NamedEvent> {
        let name = name.trim();
        let Some(definition) = self.cores.definition(name) else {
            let is_known = |builtin: &Builtin| {
                builtin.kind != Kind::Intel || !self.cores.encodings(name).is_empty()
            };
            return find_builtin(name).filter(is_known).map(|builtin| builtin.event);
        };
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        Some(found.entry(name.to_ascii_uppercase()).or_insert_with(|| {
            let encodings = self.cores.encodings(name).into_iter();
            let variants: Vec<_> = encodings.map(|(on, is)| Variant::new(on, is)).collect();
            Box::leak(Box::new(NamedEvent::new(definition.name.clone().leak(), variants.leak())))
        }))
    }

    /// The events of this core whose names fit `pattern`: perf's first, and then Intel's by name.
    ///
    /// A pattern with `*` or `?` is a glob, any other is a substring, and an empty one fits all.
    /// Letter case is ignored.
    pub fn list(&self, pattern: &str) -> Vec<Entry<'_>> {
        let core = self.own_core();
        // With the PMU hidden, the list is that of the model.
        let on = Capabilities::expected(self.cpuid).ok().or(core.map(|core| core.stand_in));
        let (mut entries, mut intels) = (Vec::new(), BTreeMap::new());
        for builtin in builtin::all() {
            let Builtin { event, description, kind, .. } = builtin;
            if on.is_some_and(|on| event.encoding(&on).is_some()) {
                let (name, aliases) = (event.name(), builtin.aliases().collect());
                let entry = Entry { name, aliases, description, kind, deprecated: false };
                match kind {
                    Kind::Intel => _ = intels.insert(name, entry),
                    _ => entries.push(entry),
                }
            }
        }
        for (key, event) in core.iter().flat_map(|core| &core.file).flat_map(|file| &file.events) {
            let entry = Entry {
                name: &event.name,
                aliases: Vec::new(),
                description: &event.description,
                kind: Kind::Intel,
                deprecated: event.deprecated,
            };
            intels.insert(key, entry);
        }
        entries.extend(intels.into_values());
        let fits = search::matcher(pattern);
        entries.retain(|entry| fits(entry.name) || entry.aliases.iter().any(|alias| fits(alias)));
        entries
    }

    /// Up to three names that are near to a wrong one, nearest first.
    pub fn suggest(&self, name: &str) -> Vec<String> {
        self.cores.suggest(name)
    }

    /// The error to show for a name that [`find`](Self::find) does not know, with suggestions.
    pub fn unknown(&self, name: &str) -> Error {
        self.cores.unknown(name)
    }

    fn own_core(&self) -> Option<&Core> {
        self.cores.all.iter().find(|core| core.signature.matches(&self.cpuid))
    }
}

impl fmt::Debug for Catalogue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Catalogue").field("file", &self.file()).finish_non_exhaustive()
    }
}
