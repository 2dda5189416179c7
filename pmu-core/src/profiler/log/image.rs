//! What ties a log to the kernel's ELF file.

/// Which build of the kernel is running, and where.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Image {
    pub(super) build_id: &'static [u8],
    pub(super) note_address: u64,
    pub(super) offset: u64,
}

impl Image {
    /// A kernel with no build id, which runs at `offset` above the addresses that it was linked for.
    /// Any ELF file is then taken to be the right one.
    pub const fn at_offset(offset: u64) -> Self {
        Self { build_id: &[], note_address: 0, offset }
    }

    /// The kernel whose `.note.gnu.build-id` section starts `note`, if that is one. Its address
    /// also shows where a kernel that can move was loaded.
    pub fn from_note(note: &'static [u8]) -> Option<Self> {
        const LONGEST_ID: u8 = 64;
        let &[4, 0, 0, 0, length @ ..=LONGEST_ID, 0, 0, 0, 3, 0, 0, 0, ref rest @ ..] = note else {
            return None;
        };
        let build_id = rest.strip_prefix(b"GNU\0")?.get(..length.into())?;
        Some(Self { build_id, note_address: note.as_ptr().addr() as u64, offset: 0 })
    }
}
