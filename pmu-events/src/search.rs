//! Finding names that are only partly known.

use crate::text::folded;
use std::collections::BTreeSet;
use wildmatch::WildMatch;

const MOST_SUGGESTIONS: usize = 3;
/// Intel's longest names have about 100 characters, and comparing is quadratic.
const LONGEST_COMPARED: usize = 256;

/// A test for names: a glob if the pattern has `*` or `?`, and else a substring. Case is ignored.
pub(crate) fn matcher(pattern: &str) -> impl Fn(&str) -> bool {
    let pattern = pattern.trim();
    let glob = match pattern.contains(['*', '?']) {
        true => WildMatch::new_case_insensitive(pattern),
        false => WildMatch::new_case_insensitive(&format!("*{pattern}*")),
    };
    move |name| glob.matches(name)
}

/// The names that `wrong` is a few slips away from, or is a part of, nearest first.
pub(crate) fn nearest<'a>(wrong: &str, names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let wrong = folded(wrong);
    if !(1..=LONGEST_COMPARED).contains(&wrong.len()) {
        return Vec::new();
    }
    let near: BTreeSet<_> = names
        .filter(|name| name.len() <= LONGEST_COMPARED)
        .filter_map(|name| {
            let right = folded(name);
            let distance = strsim::osa_distance(&wrong, &right);
            let is_part = wrong.len() >= 4 && right.contains(&wrong);
            (distance <= wrong.len().div_ceil(4) || is_part).then_some((distance, name))
        })
        .collect();
    near.into_iter().take(MOST_SUGGESTIONS).map(|(_, name)| name.into()).collect()
}
