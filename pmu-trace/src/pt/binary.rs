//! Files of code, read a page at a time as the trace reaches them.

use super::Code;
use crate::identity::Identity;
use crate::symbols::{self, Elf};
use foldhash::HashMap;
use object::{Object, ObjectSegment, ReadCache};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

const PAGE: u64 = 32 << 10;
/// The decoder keeps what it has decoded, so old pages can go.
const MOST_PAGES: usize = 256;

/// A part of a file, at an address.
#[derive(Clone)]
pub(super) struct Segment {
    pub(super) address: u64,
    pub(super) length: u64,
    pub(super) offset: u64,
    pub(super) binary: Arc<Binary>,
}

impl Segment {
    pub(super) fn code(&self) -> Code {
        let Self { address, length, offset, binary } = self.clone();
        Code::lazy(address, length, move |at, into| binary.read(offset.saturating_add(at), into))
    }

    pub(super) const fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.length)
    }

    /// Whether two segments have the same bytes wherever they overlap.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        let bias = |it: &Self| it.address.wrapping_sub(it.offset);
        Arc::ptr_eq(&self.binary, &other.binary) && bias(self) == bias(other)
    }
}

/// A file that may hold code.
pub(super) struct Binary {
    /// As the user or the recording gave it.
    pub(super) name: PathBuf,
    /// The headers of an ELF file that the user gave.
    pub(super) elf: Option<Elf>,
    /// What the recording knows of a file that it names.
    identity: Identity,
    /// The directory that stands for `/`.
    root: Option<PathBuf>,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    /// Once it has been looked for: where it is, if anywhere.
    found: Option<Option<PathBuf>>,
    pages: HashMap<u64, Vec<u8>>,
}

impl Binary {
    /// A file that a recording names. It is looked for when it is first needed.
    pub(super) fn recorded(name: PathBuf, identity: Identity, root: Option<PathBuf>) -> Arc<Self> {
        Arc::new(Self { name, elf: None, identity, root, contents: Mutex::default() })
    }

    fn given(path: &Path) -> io::Result<(Arc<Self>, File)> {
        // Opening a pipe could block, and it could not be read again.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let absolute = std::path::absolute(path)?;
        let (elf, identity) = (Elf::open(&absolute).ok(), Identity::default());
        let contents = Contents { found: Some(Some(absolute)), ..Contents::default() };
        let binary =
            Self { name: path.into(), elf, identity, root: None, contents: Mutex::new(contents) };
        Ok((Arc::new(binary), File::open(path)?))
    }

    /// A whole file, at an address.
    pub(super) fn raw(path: &Path, address: u64) -> io::Result<Segment> {
        let (binary, file) = Self::given(path)?;
        Ok(Segment { address, length: file.metadata()?.len(), offset: 0, binary })
    }

    /// The loaded parts of an ELF file, moved up by `bias`.
    pub(super) fn elf(path: &Path, bias: u64) -> io::Result<Vec<Segment>> {
        let (binary, file) = Self::given(path)?;
        let cache = ReadCache::new(file);
        let elf = object::File::parse(&cache)
            .map_err(|error| io::Error::other(format!("it is not a valid ELF file ({error})")))?;
        let segments: Vec<_> = (elf.segments())
            .map(|segment| {
                let (offset, length) = segment.file_range();
                Segment {
                    address: segment.address().wrapping_add(bias),
                    length,
                    offset,
                    binary: binary.clone(),
                }
            })
            .collect();
        if segments.is_empty() {
            return Err(io::Error::other("it has no segments to load; it may need linking"));
        }
        Ok(segments)
    }

    /// Whether this file that the user gave is one that a recording names.
    pub(super) fn is(&self, path: &Path, recorded: &Identity) -> bool {
        let is_same = self.elf.as_ref().and_then(|elf| elf.is(recorded));
        is_same.unwrap_or_else(|| self.name.file_name() == path.file_name())
    }

    /// Where the file is on this machine.
    pub(super) fn path(&self) -> Option<PathBuf> {
        let mut contents = self.contents.lock().unwrap_or_else(PoisonError::into_inner);
        let locate = || symbols::locate(self.root.clone(), &self.name, &self.identity);
        contents.found.get_or_insert_with(locate).clone()
    }

    /// The same, if it has been needed.
    pub(super) fn found(&self) -> Option<PathBuf> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner).found.clone()?
    }

    /// Whether it was needed, and not found.
    pub(super) fn was_missed(&self) -> bool {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner).found == Some(None)
    }

    /// Fills as much of a buffer as the file has.
    fn read(&self, offset: u64, into: &mut [u8]) -> usize {
        let mut filled = 0;
        while filled < into.len() {
            let at = offset.saturating_add(filled as u64);
            let copied = self.with_page(at / PAGE, |page| {
                let mut rest = page.get((at % PAGE) as usize..).unwrap_or_default();
                rest.read(&mut into[filled..]).unwrap_or(0)
            });
            if copied == 0 {
                break;
            }
            filled += copied;
        }
        filled
    }

    fn with_page(&self, number: u64, read: impl FnOnce(&[u8]) -> usize) -> usize {
        let lock = || self.contents.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(page) = lock().pages.get(&number) {
            return read(page);
        }
        // The file is not kept open, since a recording can name more than a process may have.
        let mut page = Vec::with_capacity(PAGE as usize);
        if let Some(mut file) = self.path().and_then(|path| File::open(path).ok())
            && file.seek(SeekFrom::Start(number * PAGE)).is_ok()
        {
            _ = file.take(PAGE).read_to_end(&mut page);
        }
        page.shrink_to_fit();
        let mut contents = lock();
        if contents.pages.len() == MOST_PAGES {
            contents.pages.clear();
        }
        read(contents.pages.entry(number).or_insert(page))
    }

    /// Frees the pages that it holds.
    pub(super) fn release(&self) {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner).pages.clear();
    }
}
