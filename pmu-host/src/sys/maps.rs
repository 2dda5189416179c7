//! What a process has mapped.

use pmu_trace::Mapping;
use procfs_core::FromBufRead;
use procfs_core::process::{MMPermissions, MemoryMap, MemoryMaps};
use std::collections::HashSet;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::{fs, io};

/// The executable mappings of this process, to name the functions in samples from
/// [`step`](crate::step).
pub fn own_mappings() -> io::Result<Vec<Mapping>> {
    Ok(code(&fs::read("/proc/self/maps")?).into_iter().map(|it| it.mapping).collect())
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct CodeMapping {
    pub(crate) mapping: Mapping,
    /// Whether its bytes can change without a system call that maps or protects it.
    pub(crate) may_change: bool,
}

impl CodeMapping {
    /// Whether it has all of `other`. Linux joins a mapping to its neighbours where it can.
    pub(crate) fn extends(&self, other: &Self) -> bool {
        let (own, theirs) = (&self.mapping, &other.mapping);
        self.may_change == other.may_change
            && own.path == theirs.path
            && own.addresses.end >= theirs.addresses.end
    }
}

/// The executable mappings in the text of `maps`.
pub(crate) fn code(maps: &[u8]) -> Vec<CodeMapping> {
    // Most lines are of no interest, and are not parsed.
    let with = |letter: u8| {
        let has_letter = move |line: &&[u8]| {
            line.split(|&it| it == b' ').nth(1).is_some_and(|it| it.contains(&letter))
        };
        maps.split(|&byte| byte == b'\n').filter(has_letter).filter_map(parse)
    };
    let shared = HashSet::<_>::from_iter(with(b's').map(|(_, map)| (map.dev, map.inode)));
    let classify = |(mapping, map): (Mapping, MemoryMap)| {
        // A private mapping shows what is written to its file. A file with no name is there to be written to.
        let is_unnamed = mapping.path.as_os_str().as_bytes().ends_with(b" (deleted)");
        let may_change = map.perms.contains(MMPermissions::WRITE)
            || is_unnamed
            || shared.contains(&(map.dev, map.inode));
        CodeMapping { mapping, may_change }
    };
    with(b'x').map(classify).collect()
}

/// The parts of files that are mapped and are not executable, in the text of `maps`.
pub(crate) fn data_of_files(maps: &[u8]) -> impl Iterator<Item = Mapping> {
    let of_files =
        maps.split(|&byte| byte == b'\n').filter(|line| line.contains(&b'/')).filter_map(parse);
    of_files
        .filter(|(_, map)| !map.perms.contains(MMPermissions::EXECUTE))
        .map(|(mapping, _)| mapping)
}

/// The mapping of any kind that holds an address.
pub(crate) fn holding(tid: u32, address: u64) -> Option<Mapping> {
    let maps = fs::read(format!("/proc/{tid}/maps")).ok()?;
    let mut all = maps.split(|&byte| byte == b'\n').filter_map(parse).map(|(mapping, _)| mapping);
    all.find(|mapping| mapping.addresses.contains(&address))
}

/// `addresses` must lie within the mapping.
pub(crate) fn part_of(mapping: &Mapping, addresses: Range<u64>) -> Mapping {
    let offset = mapping.offset.wrapping_add(addresses.start - mapping.addresses.start);
    Mapping::new(addresses, mapping.path.clone(), offset)
}

/// Parses one line of `maps`.
pub(crate) fn parse(line: &[u8]) -> Option<(Mapping, MemoryMap)> {
    let (fields, path) = split_at_path(line);
    let map = MemoryMaps::from_buf_read(&fields[..]).ok()?.0.pop()?;
    let mapping = Mapping::new(map.address.0..map.address.1, OsStr::from_bytes(path), map.offset);
    Some((mapping, map))
}

/// A line of `maps` as it would be with no path, and its path. procfs-core is given only the former,
/// since it refuses a path that is not UTF-8, and trims one that ends in a space.
pub(crate) fn split_at_path(line: &[u8]) -> (Vec<u8>, &[u8]) {
    const FIELDS_BEFORE_PATH: usize = 5;
    let mut parts = line.splitn(FIELDS_BEFORE_PATH + 1, |&byte| byte == b' ');
    let path = parts.nth(FIELDS_BEFORE_PATH).unwrap_or_default();
    ([&line[..line.len() - path.len()], b" "].concat(), path.trim_ascii_start())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_code_is_kept_and_a_path_keeps_its_spaces_and_bytes() {
        let executable = |line: &[u8]| code(line).pop().map(|it| it.mapping);
        let mapping =
            executable(b"400000-401000 r-xp 00002000 fe:00 77      /tmp/a b\xff").unwrap();
        assert_eq!((mapping.addresses, mapping.offset), (0x400000..0x401000, 0x2000));
        assert_eq!(mapping.path.as_os_str().as_bytes(), b"/tmp/a b\xff");
        assert_eq!(executable(b"7000-8000 rwxp 00000000 00:00 0").unwrap().path.as_os_str(), "");
        assert_eq!(executable(b"400000-401000 rw-p 00002000 fe:00 77 /bin/x"), None);
    }
}
