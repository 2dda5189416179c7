//! The other names that perf takes for its generic events.

/// Each alias, and the name that it stands for.
pub(super) const ALIASES: &[(&str, &str)] = &[
    ("cpu-cycles", "cycles"),
    ("branch-instructions", "branches"),
    ("idle-cycles-frontend", "stalled-cycles-frontend"),
    ("idle-cycles-backend", "stalled-cycles-backend"),
];

pub(super) fn unaliased(name: &str) -> &str {
    ALIASES.iter().find(|(alias, _)| alias.eq_ignore_ascii_case(name)).map_or(name, |pair| pair.1)
}

/// Meanings, each with its spellings.
type Words = &'static [&'static [&'static str]];

const CACHES: Words = &[
    &["L1-dcache", "l1-d", "l1d", "L1-data"],
    &["L1-icache", "l1-i", "l1i", "L1-instruction"],
    &["LLC"],
    &["dTLB", "d-tlb", "Data-TLB"],
    &["iTLB", "i-tlb", "Instruction-TLB"],
    &["branch", "branches", "bpu", "btb", "bpc"],
    &["node"],
];
const OPERATIONS: Words = &[
    &["load", "loads", "read"],
    &["store", "stores", "write"],
    &["prefetch", "prefetches", "speculative-read", "speculative-load"],
];
const RESULTS: Words = &[&["refs", "reference", "ops", "access"], &["misses", "miss"]];

/// The cache, operation and result that a name means. Loads and accesses go without saying.
pub(super) fn cache_event(name: &str) -> Option<[u8; 3]> {
    let mut rest = name.as_bytes();
    let cache = take(&mut rest, CACHES)?;
    let (operation, result) = (take(&mut rest, OPERATIONS), take(&mut rest, RESULTS));
    let operation = operation.or_else(|| take(&mut rest, OPERATIONS));
    rest.is_empty().then_some([cache, operation.unwrap_or(0), result.unwrap_or(0)])
}

/// Takes one of `words`, and its hyphen, off the front of `text`. Returns its meaning.
fn take(text: &mut &[u8], words: Words) -> Option<u8> {
    let after = |word: &&str| match text.split_at_checked(word.len())? {
        (head, _) if !head.eq_ignore_ascii_case(word.as_bytes()) => None,
        (_, rest @ [] | [b'-', rest @ ..]) if text.last() != Some(&b'-') => Some(rest),
        _ => None,
    };
    let (meaning, rest) = (0..u8::MAX)
        .zip(words)
        .find_map(|(meaning, spellings)| Some((meaning, spellings.iter().find_map(after)?)))?;
    *text = rest;
    Some(meaning)
}
