//! The environment of a run that is compared with a baseline.

use crate::messages::printable;
use crate::running::program::Program;
use memchr::memmem;
use pmu_trace::internal::Environment;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;

/// So much of each file is searched for the names of variables.
const SEARCHED: u64 = 256 << 20;
/// A shorter name would be found in most programs by chance.
const SHORTEST_NAME: usize = 4;
const MOST_NAMED: usize = 5;

/// The variables that make an environment like the baseline's, and a message if some are left out.
///
/// A new variable that the program may be looking for is passed on all the same, since the gate could otherwise
/// pass on other work than was asked for.
pub(super) fn like(
    baseline: &Environment,
    program: &Program,
) -> (Vec<(OsString, OsString)>, Option<String>) {
    let (mut variables, mut new) = baseline.fit(std::env::vars_os().collect());
    let is_in =
        |text: &[u8], name: &OsString| memmem::find(text, name.as_encoded_bytes()).is_some();
    let in_arguments = |name: &OsString| {
        program.words[1..].iter().any(|word| is_in(word.as_encoded_bytes(), name))
    };
    variables.extend(new.extract_if(.., |(name, _)| {
        name.as_encoded_bytes().starts_with(b"LD_") || in_arguments(name)
    }));
    for path in program.inputs().into_iter().filter(|path| path.is_file()) {
        let mut text = Vec::new();
        if !new.is_empty()
            && File::open(path).and_then(|file| file.take(SEARCHED).read_to_end(&mut text)).is_ok()
        {
            let is_script = text.starts_with(b"#!");
            variables.extend(new.extract_if(.., |(name, _)| {
                (is_script || name.len() >= SHORTEST_NAME) && is_in(&text, name)
            }));
        }
    }
    let names = Vec::from_iter(
        new.iter().take(MOST_NAMED).map(|(name, _)| printable(&name.to_string_lossy())),
    );
    let rest = if new.len() > MOST_NAMED {
        format!(" and {} more", new.len() - MOST_NAMED)
    } else {
        String::new()
    };
    let message = format!(
        "the program did not get the environment's {}{rest}, which the baseline's run did not have",
        names.join(", ")
    );
    (variables, (!new.is_empty()).then_some(message))
}
