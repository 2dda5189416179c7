//! Runs the Rust of the manual.

#[cfg(test)]
mod calls;

#[cfg(doctest)]
#[doc = include_str!(concat!(env!("OUT_DIR"), "/doctests.md"))]
struct Manual;
