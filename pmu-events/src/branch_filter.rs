//! The value of `perf record -j`, which chooses the branches that the LBR records.

use crate::error::OptionError;
use pmu_core::BranchFilter;

/// perf's name for each filter.
const NAMES: [(&str, BranchFilter); 11] = [
    ("any", BranchFilter::ANY),
    ("any_call", BranchFilter::ANY_CALL),
    ("any_ret", BranchFilter::RETURN),
    ("ind_call", BranchFilter::INDIRECT_CALL),
    ("call", BranchFilter::CALL),
    ("cond", BranchFilter::CONDITIONAL),
    ("ind_jmp", BranchFilter::INDIRECT_JUMP),
    ("stack", BranchFilter::CALL_STACK),
    ("save_type", BranchFilter::WITH_KINDS),
    ("u", BranchFilter::USER),
    ("k", BranchFilter::KERNEL),
];

/// Parses names with commas between them. If they name no kind of branch, every kind is recorded.
#[doc(alias = "branch_sample_type")]
pub fn parse_branch_filter(names: &str) -> Result<BranchFilter, OptionError> {
    let mut filter = BranchFilter::empty();
    for name in names.split(',').map(str::trim) {
        let Some((_, bits)) = NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))
        else {
            let known = NAMES.map(|(known, _)| known).join(", ");
            return Err(OptionError(format!("-j has no filter `{name}`; it has {known}")));
        };
        filter |= *bits;
    }
    if filter.contains(BranchFilter::CALL_STACK) {
        // perf's users have to write `call` beside `stack`, but the driver takes `stack` alone.
        filter.set(BranchFilter::ANY_CALL, false);
    } else if !filter.intersects(BranchFilter::ANY) {
        filter |= BranchFilter::ANY;
    }
    Ok(filter)
}
