//! A function's name as a user types it.

use wildmatch::WildMatch;

/// What compilers put after the name of a function's copy, part or stub. A dot alone may be part of a name, as in Go.
const SUFFIXES: [&str; 11] = [
    " [clone ",
    "@plt",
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

/// Takes out all that is in brackets: generic arguments, parameters and ABI tags.
fn without_brackets(name: &str) -> String {
    // Rust writes a method as `<Type>::name`, and a function's types as `name::<T>`.
    let (mut bare, mut depth) =
        (name.strip_prefix('<').unwrap_or(name).replace("::<", "<").replace("->", ""), 0u32);
    bare.retain(|it| {
        match it {
            '<' | '(' | '[' => depth += 1,
            '>' | ')' | ']' => depth = depth.saturating_sub(1),
            _ => return depth == 0,
        }
        false
    });
    bare
}

/// A name in which `*` stands for any text and `?` for one character. It may leave out the modules or
/// namespaces at its start, all that is in brackets, and a compiler's suffix.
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
        [name, whole, &whole.replace("::<", "<"), &without_brackets(whole)]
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
            "a::sort[abi:cxx11]",
            "a::sort<fn() -> u8>",
            "sort@plt",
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
        let method = FunctionPattern::new("Grid::total");
        assert!(
            method.matches("geo::Grid<int>::total") && method.matches("<geo::Grid<u8>>::total")
        );
        assert!(FunctionPattern::new("s?rt.isra.*").matches("sort.isra.0"));
    }
}
