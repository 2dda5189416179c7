//! What each process has mapped, as the records go by.

use super::image::{KERNEL, Kind, Mapped};
use super::threads::Threads;
use crate::identity::Identity;
use crate::record::{Mapping, Record, What};
use foldhash::HashMap;
use rpds::RedBlackTreeMapSync;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

/// The process that a guest's addresses are looked up in. Linux's own numbers have at most 22 bits,
/// and all ones stands for no process.
pub(super) const GUEST_PID: u32 = u32::MAX - 1;

/// A run of addresses.
#[derive(Clone, Copy)]
pub(super) struct Region {
    pub(super) start: u64,
    end: u64,
    offset: u64,
    /// A position in [`Spaces::mapped`].
    pub(super) mapped: u32,
}

impl Region {
    pub(super) const fn offset_of(&self, address: u64) -> u64 {
        self.offset.wrapping_add(address.wrapping_sub(self.start))
    }
}

/// A persistent map, so that a fork costs nothing however much is mapped.
#[derive(Clone, Default)]
struct Space {
    regions: RedBlackTreeMapSync<u64, Region>,
    /// No two spaces with different regions have the same.
    version: u64,
}

impl Space {
    /// The last region that begins at the address or before it.
    fn floor(&self, address: u64) -> Option<Region> {
        self.regions.range(..=address).next_back().map(|(_, region)| *region)
    }

    fn insert(&mut self, new: Region) {
        while let Some(old) = self.floor(new.end - 1).filter(|old| old.end > new.start) {
            self.regions.remove_mut(&old.start);
            let before = Region { end: new.start, ..old };
            let after = Region { start: new.end, offset: old.offset_of(new.end), ..old };
            for rest in [before, after].into_iter().filter(|rest| rest.start < rest.end) {
                self.regions.insert_mut(rest.start, rest);
            }
        }
        self.regions.insert_mut(new.start, new);
    }
}

#[derive(Default)]
pub(crate) struct Spaces {
    processes: HashMap<u32, Space>,
    kernel: Space,
    changes: u64,
    pub(super) threads: Threads,
    pub(super) mapped: Vec<Mapped>,
    /// The newest of `mapped` for each path.
    by_path: HashMap<(Arc<Path>, Kind), u32>,
    /// All of `mapped`, since a path may go back and forth between builds, as in two containers.
    by_identity: HashMap<(Arc<Path>, Kind, Identity), u32>,
    build_ids: HashMap<Arc<Path>, Vec<u8>>,
}

impl Spaces {
    pub(crate) fn add(&mut self, record @ Record { thread, what, .. }: &Record) {
        if let Some(gone) = self.threads.add(record) {
            self.processes.remove(&gone);
        }
        match what {
            What::Exec(_) => _ = self.processes.remove(&thread.pid),
            What::Fork(parent) => {
                let space = self.processes.get(&parent.pid).cloned().unwrap_or_default();
                self.processes.insert(thread.pid, space);
            }
            What::Map(mapping) => self.map(Some(thread.pid), mapping, true),
            What::MapData(mapping) => self.map(Some(thread.pid), mapping, false),
            What::MapKernel(mapping) => self.map(None, mapping, true),
            What::Sample(sample) if sample.in_guest && !self.processes.contains_key(&GUEST_PID) => {
                self.map(Some(GUEST_PID), &Mapping::new(0..u64::MAX, "[guest]", 0), true);
            }
            What::BuildId { path, id } if id.iter().any(|&byte| byte != 0) => {
                self.identify(path, id)
            }
            _ => {}
        }
    }

    /// In a pipe an id may follow the mapping. Another id for the same path is another file.
    fn identify(&mut self, path: &Path, id: &[u8]) {
        let path = Arc::<Path>::from(path);
        for key in [Kind::File, Kind::Kernel, Kind::Module].map(|kind| (path.clone(), kind)) {
            if let Some(&index) = self.by_path.get(&key)
                && let identity = &mut self.mapped[index as usize].identity
                && (identity.checksums.is_some()
                    || identity.build_id.get_or_insert_with(|| id.into()) != id)
            {
                self.by_path.remove(&key);
            }
        }
        self.build_ids.insert(path, id.into());
    }

    fn map(&mut self, pid: Option<u32>, mapping: &Mapping, is_code: bool) {
        let Mapping { addresses, path, offset, .. } = mapping;
        if addresses.is_empty() {
            return;
        }
        let text = path.to_string_lossy();
        let is_anonymous = ["//anon", "/dev/zero", "/anon_hugepage", "[heap", "[stack", "[anon"];
        let (path, kind) = match pid {
            None if text.starts_with(KERNEL) => (Path::new(KERNEL), Kind::Kernel),
            None => (path.as_path(), Kind::Module),
            Some(GUEST_PID) => (path.as_path(), Kind::Guest),
            Some(pid) if text.is_empty() || text == "//anon" => {
                (Path::new("[anon]"), Kind::Anonymous { pid })
            }
            Some(pid) if is_anonymous.iter().any(|name| text.starts_with(name)) => {
                (path.as_path(), Kind::Anonymous { pid })
            }
            Some(_) => (path.as_path(), Kind::File),
        };
        let has_identity = is_code && kind == Kind::File;
        let mapped = self.index_of(path.into(), kind, has_identity.then_some(&mapping.identity));
        if is_code {
            self.mapped[mapped as usize].code.get_or_insert_with(|| mapping.clone());
        }
        let space = pid.map_or(&mut self.kernel, |pid| self.processes.entry(pid).or_default());
        space.insert(Region {
            start: addresses.start,
            end: addresses.end,
            offset: *offset,
            mapped,
        });
        self.changes += 1;
        space.version = self.changes;
    }

    /// The position in `mapped` of what a mapping maps. Only that of a file's code has an `identity`.
    fn index_of(&mut self, path: Arc<Path>, kind: Kind, identity: Option<&Identity>) -> u32 {
        let is_of_code = identity.is_some();
        let mut identity = identity.cloned().unwrap_or_default();
        if !identity.is_conclusive()
            && let Some(id) = self.build_ids.get(&path)
        {
            identity.build_id = Some(id.clone());
        }
        if identity.is_conclusive() {
            (identity.inode, identity.recorded) = (None, None);
        }
        if let Some(&newest) = self.by_path.get(&(path.clone(), kind)) {
            let mapped = &mut self.mapped[newest as usize];
            if is_of_code && mapped.code.is_none() {
                mapped.identity = identity.clone();
                self.by_identity.entry((path, kind, identity)).or_insert(newest);
                return newest;
            }
            // A build id that came after the first mapping, as it does in a pipe, is not part of any key.
            let has_same_id =
                identity.build_id.is_some() && identity.build_id == mapped.identity.build_id;
            if !is_of_code || has_same_id {
                return newest;
            }
        }
        let key = (path.clone(), kind, identity.clone());
        let index = *self.by_identity.entry(key).or_insert_with(|| {
            let name = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into();
            self.mapped.push(Mapped { path: path.clone(), name, kind, identity, code: None });
            self.mapped.len() as u32 - 1
        });
        self.by_path.insert((path, kind), index);
        index
    }

    pub(super) fn region(&self, pid: u32, address: u64) -> Option<Region> {
        let within = |space: &Space| space.floor(address).filter(|region| address < region.end);
        // An old perf maps the kernel from address 0, with the place of its code as the offset.
        let is_kernel =
            |region: &Region| region.start != 0 || address >= region.offset.min(1 << 63);
        self.processes.get(&pid).and_then(within).or_else(|| within(&self.kernel).filter(is_kernel))
    }

    /// The mapping of a file that is just below an address, or below the memory that it is in.
    pub(super) fn file_below(&self, pid: u32, address: u64) -> Option<Region> {
        let below = self.processes.get(&pid)?.regions.range(..=address).rev().take(2);
        below.map(|(_, it)| *it).find(|it| self.mapped[it.mapped as usize].kind == Kind::File)
    }

    /// Whether a process has mapped any of these addresses.
    pub(crate) fn has_any(&self, pid: u32, addresses: &Range<u64>) -> bool {
        let last = self.processes.get(&pid).and_then(|it| it.floor(addresses.end.checked_sub(1)?));
        last.is_some_and(|region| region.end > addresses.start)
    }

    /// Stays the same for as long as a process's addresses mean the same.
    pub(super) fn version(&self, pid: u32) -> (u64, u64) {
        (self.processes.get(&pid).map_or(0, |space| space.version), self.kernel.version)
    }

    pub(super) fn kernel(&self) -> Option<u32> {
        self.by_path.get(&(Path::new(KERNEL).into(), Kind::Kernel)).copied()
    }

    pub(super) fn file(&self, path: &Path) -> Option<&Mapped> {
        Some(&self.mapped[*self.by_path.get(&(path.into(), Kind::File))? as usize])
    }
}
