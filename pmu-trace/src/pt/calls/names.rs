//! The functions at the addresses of a stream.

use crate::pt::Layout;
use crate::symbols::FunctionId;
use crate::{Location, Mapping, NameProblem, Record, Symbolizer, Thread, What};
use foldhash::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// With so many addresses known, they are forgotten and looked up again.
const MOST_ADDRESSES: usize = 1 << 18;

#[derive(Clone)]
pub(super) struct Function {
    /// Without a symbol, the address.
    pub(super) name: Arc<str>,
    pub(super) is_named: bool,
    /// Whether the address is the function's first.
    pub(super) is_entry: bool,
}

/// Symbols, read once for all the streams of a file.
pub struct Names {
    symbolizer: Symbolizer,
    /// The symbolizer knows only the present, so each mapping gets a process to itself there.
    pids: HashMap<Mapping, u32>,
    /// One `Arc` for each function, so that two of the same name can be told apart by it.
    names: HashMap<(Option<FunctionId>, Arc<str>), Arc<str>>,
    addresses: HashMap<((u32, usize), u64), Function>,
}

impl Default for Names {
    fn default() -> Self {
        let (pids, names, addresses) = Default::default();
        Self { symbolizer: Symbolizer::default().with_final_paths(), pids, names, addresses }
    }
}

impl Names {
    /// Also finds inlined functions and source lines, for a [`CallPath`](super::CallPath).
    pub fn with_sources() -> Self {
        let names = Self::default();
        Self { symbolizer: names.symbolizer.with_sources(), ..names }
    }

    /// The files that names have come from.
    pub fn files(&self) -> Vec<PathBuf> {
        self.symbolizer.files()
    }

    /// Why names are absent, and in which files.
    pub fn problems(&self) -> impl Iterator<Item = (NameProblem, &Path)> {
        self.symbolizer.problems()
    }

    /// Starts on another stream.
    pub(super) fn begin(&mut self, layout: &Layout) {
        self.addresses.clear();
        self.symbolizer.replace_root(layout.root.clone());
    }

    pub(super) fn function(&mut self, layout: &Layout, position: u64, address: u64) -> Function {
        let key = (layout.version_at(position), address);
        if let Some(function) = self.addresses.get(&key) {
            return function.clone();
        }
        if self.addresses.len() == MOST_ADDRESSES {
            self.addresses.clear();
        }
        let (id, name, offset) = match self.locate(layout, position, address) {
            Some(location) => (Some(location.id()), location.function.clone(), location.offset),
            None => (None, format!("{address:#x}").into(), None),
        };
        let name =
            self.names.entry((id, name)).or_insert_with_key(|(_, name)| Arc::from(&**name)).clone();
        let function = Function { name, is_named: offset.is_some(), is_entry: offset == Some(0) };
        self.addresses.insert(key, function.clone());
        function
    }

    pub(super) fn locate(
        &mut self,
        layout: &Layout,
        position: u64,
        address: u64,
    ) -> Option<&Location> {
        let segment = layout.segment_at(position, address)?;
        let addresses = segment.address..segment.address.saturating_add(segment.length);
        let mapping = Mapping::new(addresses, segment.binary.path()?, segment.offset);
        let pid = self.pids.len() as u32 + 1;
        let pid = *self.pids.entry(mapping).or_insert_with_key(|mapping| {
            let (thread, what) = (Thread { pid, tid: pid }, What::Map(mapping.clone()));
            self.symbolizer.add(&Record { time: 0, thread, what });
            pid
        });
        Some(self.symbolizer.locate(pid, address))
    }
}
