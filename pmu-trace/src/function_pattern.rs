//! A function's name as a user types it.

use wildmatch::WildMatch;

/// What compilers put after the name of a function's copy or part. A dot alone may be part of a name, as in Go.
const SUFFIXES: [&str; 10] = [
    " [clone ",
    ".__uniq",
    "._omp_fn",
    ".cold",
    ".constprop",
    ".isra",
    ".llvm",
    ".localalias",
    ".lto_priv",
    ".part",
];

/// The name of the function that this is a compiler's copy or part of.
pub fn without_suffix(name: &str) -> &str {
    let begins_at = |suffix: &str| {
        let is_whole =
            |at: &usize| name[at + suffix.len()..].chars().next().is_none_or(|next| next == '.');
        name.match_indices(suffix).map(|(at, _)| at).find(is_whole)
    };
    SUFFIXES.into_iter().filter_map(begins_at).min().map_or(name, |at| &name[..at])
}

/// Takes off a pair of brackets at the end, with all that is inside.
fn without_brackets(name: &str, open: char, close: char) -> &str {
    let mut depth = 0;
    let opening = name.rfind(|it| {
        depth += i32::from(it == close) - i32::from(it == open);
        depth == 0
    });
    // Rust writes a function's types as `name::<T>`.
    opening.filter(|_| name.ends_with(close)).map_or(name, |at| name[..at].trim_end_matches("::"))
}

/// A name in which `*` stands for any text and `?` for one character. It may leave out the modules or
/// namespaces at its start, and the generic arguments, the parameters and a compiler's suffix at its end.
#[derive(Clone, Debug)]
pub struct FunctionPattern([WildMatch; 2]);

impl FunctionPattern {
    /// The pattern that this text stands for.
    pub fn new(text: &str) -> Self {
        Self([WildMatch::new(text), WildMatch::new(&format!("*::{text}"))])
    }

    /// Whether it stands for the function with this demangled name.
    pub fn matches(&self, name: &str) -> bool {
        let whole = without_suffix(name);
        let generic = without_brackets(whole, '(', ')');
        let as_in_cpp = generic.replace("::<", "<");
        [name, whole, generic, &as_in_cpp, without_brackets(generic, '<', '>')]
            .iter()
            .any(|form| self.0.iter().any(|pattern| pattern.matches(form)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_stands_for_every_form_of_its_function_and_for_no_other() {
        let sort = FunctionPattern::new("sort");
        for name in [
            "sort",
            "a::b::sort",
            "sort<int>",
            "a::sort::<u8>",
            "a::sort<int>(int*)",
            "sort(int)",
            "sort.isra.0",
            "a::sort<b<int>> [clone .cold]",
            "sort.constprop.0.cold",
        ] {
            assert!(sort.matches(name), "{name}");
        }
        for name in [
            "resort",
            "sorted",
            "sort::inner",
            "sort.partition",
            "a::b_sort<int>",
            "merge<a::sort<int>>",
        ] {
            assert!(!sort.matches(name), "{name}");
        }
        assert!(FunctionPattern::new("sort<u8>").matches("a::sort::<u8>"));
        assert!(FunctionPattern::new("s?rt.isra.*").matches("sort.isra.0"));
    }
}
