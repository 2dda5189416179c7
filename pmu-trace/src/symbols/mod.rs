//! From addresses to names.

mod caught;
mod checksums;
#[cfg(feature = "files")]
mod disassembly;
mod elf;
mod functions;
mod image;
mod lists;
mod location;
mod lookup;
mod pdb;
mod problem;
mod search;
mod spaces;
mod table;
mod threads;
#[cfg(feature = "files")]
mod unwind;

pub use caught::is_panic_caught;
#[cfg(feature = "files")]
pub use disassembly::Instruction;
#[cfg(feature = "files")]
pub(crate) use disassembly::formatter;
pub use location::{Frame, Location};
pub use problem::NameProblem;
#[cfg(feature = "files")]
pub(crate) use unwind::{Base, Rule, UnwindTables};
pub(crate) use {elf::Elf, functions::FunctionId, search::root, spaces::Spaces};

use crate::build_id;
use crate::description::EventInfo;
use crate::error::WrongElf;
use crate::identity::Identity;
use crate::record::{Record, Thread};
use crate::sample::Sample;
use foldhash::HashMap;
use functions::{Functions, Key};
use image::{Image, Kind, Loader};
use spaces::GUEST_PID;
use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Names addresses. Give it every record, in order, and ask it about the present.
///
/// It reads a file only when an address is in it, and not if the recording shows that it is
/// another build. Afterwards, [`problems`](Self::problems) says which names are absent or in doubt.
///
/// ```
/// use pmu_trace::{Recording, Symbolizer, What};
///
/// # let directory = pmu_trace::internal::example()?;
/// # let path = directory.path().join("perf.data");
/// let (mut symbolizer, mut places) = (Symbolizer::default().with_sources(), Vec::new());
/// for record in Recording::open(&path)? {
///     let record = record?;
///     symbolizer.add(&record);
///     if let What::Sample(sample) = &record.what {
///         places.extend(sample.ip.map(|ip| symbolizer.locate(record.thread.pid, ip).to_string()));
///     }
/// }
/// // The program's file has no symbols.
/// assert_eq!(places, ["0x1000", "0x1000", "0x1000", "0x1006"]);
/// # Ok::<(), pmu_trace::ReadError>(())
/// ```
#[derive(Default)]
#[doc(alias("addr2line", "kallsyms"))]
pub struct Symbolizer {
    spaces: Spaces,
    loader: Loader,
    /// What has been looked for, whether or not it was found.
    images: HashMap<ImageKey, Result<Image, NameProblem>>,
    problems: BTreeSet<(NameProblem, PathBuf)>,
    functions: Functions,
    locations: Vec<Location>,
    /// By what is mapped there and the location's `address`.
    indices: HashMap<(Option<u32>, u64), u32>,
    recent: Vec<Option<(Question, u32)>>,
}

/// The version of a process's mappings, and an address.
type Question = ((u64, u64), u64);

/// A position among the things that were mapped, or among the files that were given.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum ImageKey {
    Mapped(u32),
    Given(usize),
}

/// A variable, or a mapping that holds data.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Variable {
    pub(crate) name: Arc<str>,
    /// What it is mapped from and its address there, which tell it from another of its name.
    start: Option<(Option<u32>, u64)>,
}

impl std::fmt::Debug for Symbolizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Symbolizer").finish_non_exhaustive()
    }
}

impl Symbolizer {
    /// Also finds inlined functions and source lines, which takes longer.
    #[must_use]
    pub fn with_sources(mut self) -> Self {
        self.loader.wants_sources = true;
        self
    }

    /// Looks for every file below this directory, in place of `/`.
    pub fn set_root(&mut self, directory: impl AsRef<Path>) -> io::Result<()> {
        self.loader.search.root = Some(search::root(directory.as_ref())?);
        Ok(())
    }

    /// Takes this ELF or PE file for the one that was mapped with its build id, or if no id was recorded,
    /// with its name. It also names addresses where nothing is mapped, as it was linked.
    pub fn add_elf(&mut self, path: impl AsRef<Path>) -> io::Result<()> {
        self.loader.given.push(Elf::open(path.as_ref())?);
        Ok(())
    }

    /// Takes the next record.
    pub fn add(&mut self, record: &Record) {
        self.spaces.add(record);
    }

    /// What is at an address of a process. For a return address, ask about the byte before it.
    pub fn locate(&mut self, pid: u32, address: u64) -> &Location {
        let index = self.index_of(pid, address);
        self.location(index)
    }

    /// The process in which to [`locate`](Self::locate) a sample's addresses. It is that of its
    /// thread, unless the sample is a guest's, whose addresses the host's files must not name.
    pub const fn process_of(thread: Thread, sample: &Sample) -> u32 {
        if sample.in_guest { GUEST_PID } else { thread.pid }
    }

    /// The function at an address of a process, or failing that the address, in hexadecimal.
    pub fn name(&mut self, pid: u32, address: u64) -> Arc<str> {
        self.locate(pid, address).function.clone()
    }

    /// What a thread is called.
    pub fn thread_name(&self, thread: Thread) -> Arc<str> {
        self.spaces.threads.name(thread)
    }

    /// The file that was given to [`add_elf`](Self::add_elf) for the one last mapped from a path,
    /// and the build id that was recorded for it.
    #[doc(hidden)]
    pub fn elf_for(&self, path: &Path) -> Option<(&Path, Option<&[u8]>)> {
        let mapped = self.spaces.file(path)?;
        let elf = self.loader.given.iter().find(|elf| mapped.is(elf))?;
        Some((&elf.path, mapped.identity.build_id.as_deref()))
    }

    /// Every file that the recording has mapped, or that names have come from.
    #[doc(hidden)]
    pub fn files(&self) -> Vec<PathBuf> {
        let mapped = self.spaces.mapped.iter().filter(|mapped| mapped.path.has_root());
        let mapped =
            mapped.flat_map(|it| [it.path.to_path_buf(), self.loader.search.rooted(&it.path)]);
        mapped.chain(self.loader.read.iter().cloned()).collect()
    }

    /// For the addresses so far, each reason for a name that is absent or may be wrong, with its file.
    pub fn problems(&self) -> impl Iterator<Item = (NameProblem, &Path)> {
        self.problems.iter().map(|(problem, path)| (*problem, &**path))
    }

    /// After the last record, checks that each file that was given is one that it mapped.
    pub fn check_elf_files(&self) -> Result<(), WrongElf> {
        let files = || {
            self.spaces
                .mapped
                .iter()
                .filter(|it| !matches!(it.kind, Kind::Anonymous { .. } | Kind::Guest))
        };
        let is_wrong = |elf: &&Elf| files().next().is_some() && !files().any(|it| it.is(elf));
        let Some(elf) = self.loader.given.iter().find(is_wrong) else { return Ok(()) };
        let namesake = files().find(|it| it.path.file_name() == elf.path.file_name());
        Err(WrongElf::instead_of(
            &elf.path,
            elf.build_id.as_deref(),
            namesake.map(|it| &it.identity),
        ))
    }

    pub(crate) fn replace_root(&mut self, root: Option<PathBuf>) {
        self.loader.search.root = root;
    }

    /// Takes the path of each mapping as it is: the caller has found and checked the file.
    pub(crate) fn with_final_paths(mut self) -> Self {
        self.loader.has_final_paths = true;
        self
    }

    pub(crate) fn location(&self, index: u32) -> &Location {
        &self.locations[index as usize]
    }

    /// The name and the build id of what a location is in.
    pub(crate) fn file_of(&self, location: &Location) -> Option<(&Arc<str>, Option<String>)> {
        let mapped = &self.spaces.mapped[location.mapped? as usize];
        Some((&mapped.name, mapped.identity.build_id.as_deref().map(build_id::hex)))
    }

    /// What to put after a function's name, in a format that would take two of that name for one:
    /// its file and address, or for one that was only inlined, its mangled name or its source file.
    pub(crate) fn qualifier(&self, id: FunctionId) -> String {
        let file = |mapped: &Option<u32>| {
            let Some(mapped) = mapped.map(|index| &self.spaces.mapped[index as usize]) else {
                return String::new();
            };
            let is_unique =
                self.spaces.mapped.iter().filter(|it| it.name == mapped.name).count() == 1;
            match mapped.kind {
                Kind::Anonymous { pid } => format!("perf-{pid}.map"),
                _ if is_unique => mapped.name.to_string(),
                _ => mapped.path.to_string_lossy().into_owned(),
            }
        };
        match self.functions.key(id) {
            Key::Address { mapped, address } => format!(" [{}+{address:#x}]", file(mapped)),
            Key::Source { mapped, origin, .. } => {
                let origin = Vec::from_iter(
                    [&origin.mangled, &origin.file].into_iter().flatten().map(|it| &**it),
                );
                format!(" [{} {}]", file(mapped), origin.join(" "))
            }
        }
    }

    /// Fills `stack` with the locations of a sample and its callers, innermost first.
    pub(crate) fn stack(
        &mut self,
        thread: Thread,
        sample: &Sample,
        event: &EventInfo,
        stack: &mut Vec<u32>,
    ) {
        stack.clear();
        let pid = Self::process_of(thread, sample);
        stack.extend(sample.frames(event).map(|(address, back)| self.frame(pid, address, back)));
    }

    /// The location of one of a sample's [`frames`](Sample::frames).
    pub(crate) fn frame(&mut self, pid: u32, address: u64, back: u64) -> u32 {
        match address {
            Sample::TRUNCATED => self.truncated(),
            _ => self.index_of(pid, address - back),
        }
    }

    /// The location that stands for the frames that a stack has lost.
    fn truncated(&mut self) -> u32 {
        let (mapped, address) = (None, Sample::TRUNCATED);
        *self.indices.entry((Some(u32::MAX), address)).or_insert_with(|| {
            let (function, id) = (
                Arc::<str>::from("[truncated]"),
                self.functions.id(Key::Address { mapped, address }),
            );
            let frames = vec![Frame { function: function.clone(), source: None }];
            self.locations.push(Location {
                function,
                offset: None,
                file: None,
                frames,
                ids: vec![id],
                mapped,
                address,
            });
            self.locations.len() as u32 - 1
        })
    }

    /// The variable at an address of a process, or failing that what is mapped there.
    pub(crate) fn variable(&mut self, pid: u32, address: u64) -> Option<Variable> {
        let region = self.spaces.region(pid, address);
        // The variables that start as zeros lie past their file's mappings, at the same distance from
        // them as when it was linked.
        let below = self.spaces.file_below(pid, address).map(|file| (Some(file), file.start));
        let variable = [(region, address)].into_iter().chain(below).find_map(|(region, known)| {
            let (image, linked) = self.linked(region, known).ok()?;
            let symbol = image.symbols.at(linked?.wrapping_add(address - known))?;
            let start = (region.map(|region| region.mapped), symbol.addresses.start);
            Some(Variable { name: symbol.name().clone(), start: Some(start) })
        });
        variable.or_else(|| {
            Some(Variable {
                name: self.spaces.mapped[region?.mapped as usize].name.clone(),
                start: None,
            })
        })
    }
}

/// Where the bytes of a mapped file are: at its path below `root`, unless that is another build, or
/// else among perf's copies.
pub(crate) fn locate(root: Option<PathBuf>, path: &Path, recorded: &Identity) -> Option<PathBuf> {
    let search = search::Search { root };
    match search.at_path(path, recorded) {
        Ok(elf) => Some(elf.path),
        // A program may map bare code from a file.
        Err(NameProblem::Missing) if path.has_root() && !recorded.is_conclusive() => {
            let is_replaced = search.root.is_none() && recorded.was_replaced(path);
            Some(search.rooted(path)).filter(|path| path.is_file() && !is_replaced)
        }
        Err(_) => Some(search.copy_of(recorded.build_id.as_ref()?)?.path),
    }
}
