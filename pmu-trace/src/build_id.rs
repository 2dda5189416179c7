//! The build ids that tell ELF files apart.

/// A recording keeps 20 bytes of an id, and an old one pads a shorter id with zeros.
pub(crate) fn are_same(one: &[u8], other: &[u8]) -> bool {
    (0..20).all(|at| one.get(at).unwrap_or(&0) == other.get(at).unwrap_or(&0))
}

pub(crate) fn hex(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}
