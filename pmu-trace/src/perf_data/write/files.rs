//! What tells each mapped file from a later build of it: its build id, or failing that checksums.

use super::bytes::Bytes;
use crate::identity::Identity;
use crate::perf_data::format::{NONE, misc};
use crate::record::Mapping;
use crate::symbols::Elf;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

#[derive(Default)]
pub(super) struct Files {
    /// Whether the files here may not be those that were recorded.
    pub(super) is_copy: bool,
    files: BTreeMap<PathBuf, File>,
}

#[derive(Default)]
struct File {
    /// Its first build id, which goes into the table.
    listed: Option<Vec<u8>>,
    /// Whether a record gave its id. That holds over the file as it is now.
    is_given: bool,
    /// Whether the path has had several builds. Each mapping must then name its own.
    was_rebuilt: bool,
    latest: Identity,
    /// The time and the size that the file had when it was read.
    read_at: Option<(SystemTime, u64)>,
}

impl Files {
    pub(super) fn add_build_id(&mut self, path: &Path, id: &[u8]) {
        let file = self.files.entry(path.into()).or_default();
        if !file.is_given {
            *file = File { is_given: true, ..File::default() };
        }
        file.update(Identity { build_id: Some(id.into()), ..Identity::default() });
    }

    /// What the record of a mapping of code is to say of its file. The file is read now, since it may
    /// be rebuilt before the recording ends.
    pub(super) fn identify(&mut self, mapping: &Mapping) -> Identity {
        if mapping.identity.checksums.is_some() {
            return mapping.identity.clone();
        }
        let file = self.files.entry(mapping.path.clone()).or_default();
        if !self.is_copy && !file.is_given && mapping.path.has_root() {
            file.read(&mapping.path);
        }
        let build_id = if file.was_rebuilt { file.latest.build_id.clone() } else { None };
        Identity { build_id, checksums: file.latest.checksums, ..mapping.identity.clone() }
    }

    /// The body of the feature `HEADER_BUILD_ID`.
    pub(super) fn table(&self) -> Bytes {
        let mut all = Bytes::default();
        for (path, file) in &self.files {
            let Some(mut id) = file.listed.clone() else { continue };
            let length = id.len().min(20) as u32;
            id.resize(20, 0);
            let path = path.as_os_str().as_encoded_bytes();
            let is_kernel = path.starts_with(b"[kernel.") || path.ends_with(b".ko");
            let mode = if is_kernel { misc::KERNEL } else { misc::USER };
            all.record(0, mode | misc::BUILD_ID_HAS_SIZE, |entry| {
                entry.u32(NONE).0.extend(id);
                entry.u32(length).name(path);
            });
        }
        all
    }
}

impl File {
    fn read(&mut self, path: &Path) {
        let now = path.metadata().and_then(|it| Ok((it.modified()?, it.len()))).ok();
        if std::mem::replace(&mut self.read_at, now) != now
            && let Ok(elf) = Elf::open(path)
        {
            self.update(elf.identity());
        }
    }

    fn update(&mut self, identity: Identity) {
        self.was_rebuilt |= self.latest.is_conclusive() && self.latest != identity;
        self.listed = self.listed.take().or(identity.build_id.clone());
        self.latest = identity;
    }
}
