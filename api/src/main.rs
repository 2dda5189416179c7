//! Turns rustdoc's JSON for one crate into a listing of its public API, an item on each line.

use std::error::Error;
use std::io::{self, Write};
use std::path::Path;

/// Auto traits that follow from `Send` and `Sync`, or that no user of these crates asks for.
const UNLISTED_TRAITS: [&str; 6] =
    ["Freeze", "RefUnwindSafe", "StructuralPartialEq", "Unpin", "UnsafeUnpin", "UnwindSafe"];

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: pmu-api CRATE.json")?;
    let own_crate = Path::new(&path).file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let api = public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?;
    let trait_impls: Vec<_> = api
        .items()
        .filter(|item| implemented(&item.to_string()).is_some())
        .map(|item| item.id())
        .collect();

    let mut out = io::stdout().lock();
    for item in api.items() {
        let line = item.to_string();
        // A trait's methods come with the line that implements it. Its types do not.
        let is_implied =
            line.contains("fn ") && item.parent_id().is_some_and(|id| trait_impls.contains(&id));
        // Gaining an auto trait breaks nobody, so its absence is not a promise.
        let is_unlisted = implemented(&line)
            .is_some_and(|name| UNLISTED_TRAITS.contains(&name) || line.contains(" !core::"));
        if !is_implied && !is_unlisted {
            writeln!(out, "{}", without_foreign_modules(&line, &own_crate))?;
        }
    }
    Ok(())
}

/// The last segment of the trait's path, if the line implements one.
fn implemented(line: &str) -> Option<&str> {
    let (head, _) = line.strip_prefix("impl")?.split_once(" for ")?;
    head.rsplit("::").next()
}

/// Rustdoc names another crate's item by the module that defines it, which may be private and move.
fn without_foreign_modules(line: &str, own_crate: &str) -> String {
    let is_in_path = |it: char| it.is_alphanumeric() || matches!(it, '_' | ':');
    let shorten = |piece: &str| match (piece.split_once("::"), piece.rsplit_once("::")) {
        (Some((first, _)), Some((_, last))) if first != own_crate && !first.is_empty() => {
            format!("{first}::{last}")
        }
        _ => piece.to_owned(),
    };
    line.split_inclusive(|it| !is_in_path(it)).map(shorten).collect()
}
