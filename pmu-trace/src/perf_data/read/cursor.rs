//! Little-endian bytes being taken apart. Each method gives `None` where they run out.

use crate::record::Thread;
use std::ffi::OsString;

#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub(super) &'a [u8]);

impl<'a> Cursor<'a> {
    pub(super) fn bytes(&mut self, count: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(count).ok()?)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    pub(super) fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub(super) fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// A word that is there only if `is_present`, and is otherwise 0.
    pub(super) fn u64_if(&mut self, is_present: bool) -> Option<u64> {
        if is_present { self.u64() } else { Some(0) }
    }

    pub(super) fn words(&mut self, count: u64) -> Option<impl Iterator<Item = u64> + use<'a>> {
        Some(Self(self.bytes(count.checked_mul(8)?)?).rest())
    }

    /// All the words that are left.
    pub(super) fn rest(self) -> impl Iterator<Item = u64> + use<'a> {
        self.0.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))
    }

    pub(super) fn thread(&mut self) -> Option<Thread> {
        Some(Thread { pid: self.u32()?, tid: self.u32()? })
    }

    /// What is left, up to a NUL.
    pub(super) fn name(self) -> OsString {
        let name = self.0.split(|&byte| byte == 0).next().unwrap_or_default();
        cfg_select! {
            unix => std::os::unix::ffi::OsStringExt::from_vec(name.to_vec()),
            _ => String::from_utf8_lossy(name).into_owned().into(),
        }
    }

    pub(super) fn text(self) -> String {
        self.name().to_string_lossy().into_owned()
    }

    /// A name with its length before it.
    pub(super) fn string(&mut self) -> Option<String> {
        let length = self.u32()?;
        Some(Self(self.bytes(length.into())?).text())
    }
}
