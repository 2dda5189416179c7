//! The build-script API.

use crate::cores::{Cores, find_builtin};
use crate::rust::{RustSource, Value};
use crate::{Error, Processor};
use pmu_core::builtin::Kind;
use std::path::{Path, PathBuf};
use std::{env, fs, process};

/// The environment variable that names the directory of Intel's files.
pub const DIRECTORY_VARIABLE: &str = "PMU_EVENTS";

/// Turns chosen names into constants for chosen processors, so that a kernel links only those.
///
/// In `build.rs`:
///
/// ```no_run
/// pmu_events::Tables::new()
///     .processors(["skylake-sp", "alderlake"])
///     .events(["MEM_LOAD_RETIRED.L3_MISS", "dTLB-load-misses"])
///     .build("events.rs");
/// ```
///
/// The kernel then has `mod events { include!(concat!(env!("OUT_DIR"), "/events.rs")); }`, with:
///
/// - an [`Event`](pmu_core::Event) for each name, such as `MEM_LOAD_RETIRED_L3_MISS`;
/// - `EVENTS`, a slice of the names and their events;
/// - `find`, a lookup for [`syntax::parse`](pmu_core::syntax::parse).
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "jevents")]
pub struct Tables {
    directory: Option<PathBuf>,
    processors: Vec<Processor>,
    processor_names: Vec<String>,
    events: Vec<String>,
}

impl Default for Tables {
    fn default() -> Self {
        Self::new()
    }
}

impl Tables {
    /// Takes Intel's files from the directory in `PMU_EVENTS`. If that is unset or empty, only
    /// the built-in events are known.
    pub fn new() -> Self {
        let directory = env::var_os(DIRECTORY_VARIABLE).filter(|value| !value.is_empty());
        Self {
            directory: directory.map(PathBuf::from),
            processors: Vec::new(),
            processor_names: Vec::new(),
            events: Vec::new(),
        }
    }

    /// Takes Intel's files from `directory`, whatever `PMU_EVENTS` says.
    pub fn directory(self, directory: impl Into<PathBuf>) -> Self {
        Self { directory: Some(directory.into()), ..self }
    }

    /// Reads no files, whatever `PMU_EVENTS` says.
    pub fn builtins_only(self) -> Self {
        Self { directory: None, ..self }
    }

    /// Adds a processor.
    pub fn processor(mut self, processor: impl Into<Processor>) -> Self {
        self.processors.push(processor.into());
        self
    }

    /// Adds processors by name or key, as [`Processor`] parses them.
    pub fn processors(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.processor_names.extend(names.into_iter().map(|name| name.as_ref().into()));
        self
    }

    /// Adds events by name, in any letter case. Some core of some processor must have each.
    pub fn events(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.events.extend(names.into_iter().map(|name| name.as_ref().trim().into()));
        self
    }

    /// The Rust source, for `include!` or as the file of a module.
    ///
    /// ```
    /// let tables = pmu_events::Tables::new().builtins_only().processors(["skylake-sp"]);
    /// let source = tables.clone().events(["dTLB-load-misses"]).generate()?;
    /// assert!(source.contains("pub const DTLB_LOAD_MISSES: ::pmu_core::Event"));
    ///
    /// let error = tables.events(["cylces"]).generate().unwrap_err();
    /// assert!(error.to_string().contains("did you mean cycles"));
    /// # Ok::<(), pmu_events::Error>(())
    /// ```
    pub fn generate(&self) -> Result<String, Error> {
        self.source(&self.cores()?)
    }

    /// Writes the source to `file_name` in `OUT_DIR`, and tells Cargo when to run the script again.
    ///
    /// An error fails the build: it is printed, and the process exits.
    pub fn build(&self, file_name: impl AsRef<Path>) {
        println!("cargo:rerun-if-env-changed={DIRECTORY_VARIABLE}");
        let Some(out_dir) = env::var_os("OUT_DIR") else {
            fail("OUT_DIR is not set; outside a build script, call `generate`");
        };
        let path = Path::new(&out_dir).join(file_name);
        let written = self.cores().and_then(|cores| {
            for input in &cores.inputs {
                println!("cargo:rerun-if-changed={}", input.display());
            }
            fs::write(&path, self.source(&cores)?).map_err(Error::io(&path))
        });
        written.unwrap_or_else(|error| fail(&error.to_string()));
    }

    fn cores(&self) -> Result<Cores, Error> {
        let named = self.processor_names.iter().map(|name| name.parse());
        let mut wanted = Vec::new();
        for processor in self.processors.iter().cloned().map(Ok).chain(named) {
            wanted.extend(processor?.signatures);
        }
        if wanted.is_empty() {
            return Err(Error::NoProcessor);
        }
        Cores::load(&wanted, self.directory.as_deref())
    }

    fn source(&self, cores: &Cores) -> Result<String, Error> {
        let mut source = RustSource::default();
        for name in &self.events {
            let encodings = cores.encodings(name);
            let own_name = match (cores.definition(name), find_builtin(name)) {
                (Some(definition), _) => definition.name.as_str(),
                // These go by CPUID, and so hold on processors that were not chosen too.
                (None, Some(builtin)) if builtin.kind == Kind::Architectural => {
                    source.add(name, Value::Architectural(builtin.event.name()))?;
                    continue;
                }
                (None, Some(builtin)) if !encodings.is_empty() => builtin.event.name(),
                (None, Some(builtin)) if builtin.kind == Kind::Generic => {
                    return Err(Error::NotOnProcessors { name: name.clone() });
                }
                _ => return Err(cores.unknown(name)),
            };
            source.add(name, Value::Table(own_name, &encodings))?;
        }
        Ok(source.finish())
    }
}

fn fail(message: &str) -> ! {
    eprintln!("error: {message}");
    process::exit(1)
}
