//! Finding the cause of a PEBS record that names only the instruction after it, as before Haswell.

use crate::options::Options;
use crate::sample::branch::BranchEntry;

/// A longer run of code with no taken branch is more likely a sign of a missing entry.
const LONGEST_BLOCK: u64 = 4096;

/// The instruction that ran before the one at `next`. `entries` has every branch up to an interrupt at `interrupted_at`,
/// newest first.
///
/// The interrupt comes some instructions after the record, so the record may be from an older block than the newest.
pub(crate) fn instruction_before(
    next: u64,
    interrupted_at: u64,
    mut entries: impl Iterator<Item = BranchEntry>,
    options: &Options,
) -> Option<u64> {
    let (length_at, mut end) = (options.instruction_length?.0, interrupted_at);
    let entry = entries.find(|entry| {
        let last = core::mem::replace(&mut end, entry.from);
        (entry.to..=last).contains(&next) && last.wrapping_sub(entry.to) <= LONGEST_BLOCK
    })?;
    if entry.to == next {
        // The return from an interrupt is not what ran before in this ring.
        return (options.is_kernel(entry.from) == options.is_kernel(next)).then_some(entry.from);
    }
    let mut address = entry.to;
    loop {
        let after =
            address.checked_add(length_at(address).filter(|&length| length != 0)?.into())?;
        if after >= next {
            return (after == next).then_some(address);
        }
        address = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cause_is_given_across_rings_inside_an_instruction_or_in_too_long_a_block() {
        let options =
            Options::new().instruction_length(&|at| Some(if at == 0x1010 { 0 } else { 4 }));
        for (from, next, interrupted_at, cause) in [
            (0x500, 0x1000, 0x1000, Some(0x500)),
            (u64::MAX, 0x1000, 0x1000, None),
            (0x500, 0x1008, 0x2000, Some(0x1004)),
            (0x500, 0x1008, 0x2004, None),
            (0x500, 0x1008, 0x1004, None),
            (0x500, 0x1006, 0x1100, None),
            (0x500, 0x1014, 0x1100, None),
        ] {
            let entries = [BranchEntry::new(from, 0x1000)].into_iter();
            assert_eq!(instruction_before(next, interrupted_at, entries, &options), cause);
        }
    }
}
