//! The environment of a run that is compared with a baseline.
//!
//! It has the shape of the baseline's, so that its size decides nothing. But the gate must not pass on other work
//! than was asked for, so a new variable that the program may be looking for is not simply left out.

use crate::messages::printable;
use crate::running::program::Program;
use memchr::memmem;
use pmu_trace::internal::{Environment, Verdict};
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

/// So much of each file is searched for the names of variables.
const SEARCHED: u64 = 256 << 20;
/// A shorter name would be found in most programs by chance.
const SHORTEST_NAME: usize = 4;
const MOST_NAMED: usize = 5;
/// The programs and libraries here name such variables as TERM and LANG, which the baseline's run did without too.
const SYSTEM: [&str; 5] = ["/bin", "/lib", "/lib64", "/sbin", "/usr"];

type Variable = (OsString, OsString);

#[derive(Default)]
pub(super) struct Fitted {
    /// Those for the program.
    pub(super) variables: Vec<Variable>,
    left_out: Vec<Variable>,
    /// How many of the baseline's have stand-ins.
    missing: usize,
}

impl Fitted {
    pub(super) fn new(baseline: Option<&Environment>, program: &Program) -> Self {
        let present = Vec::from_iter(std::env::vars_os());
        let Some(baseline) = baseline else {
            return Self { variables: present, ..Self::default() };
        };
        let (missing, (mut variables, mut new)) =
            (baseline.missing_from(&present), baseline.fit(present));
        let in_arguments =
            |name: &OsStr| program.words[1..].iter().any(|word| has(word.as_encoded_bytes(), name));
        variables.extend(new.extract_if(.., |(name, _)| {
            name.as_encoded_bytes().starts_with(b"LD_") || in_arguments(name)
        }));
        for path in program.inputs() {
            variables.extend(take_named(&mut new, &path));
        }
        Self { variables, left_out: new, missing }
    }

    /// Adds what the user has to know, now that the run has `mapped` these files.
    pub(super) fn judge(mut self, mapped: &BTreeSet<PathBuf>, verdict: &mut Verdict) {
        for path in
            mapped.iter().filter(|path| !SYSTEM.iter().any(|system| path.starts_with(system)))
        {
            if let named @ [_, ..] = &take_named(&mut self.left_out, path)[..] {
                verdict.failures.push(format!(
                    "{} may look for {}, which the baseline's run did not have, and so this one was not given; \
                     set the same variables for both runs",
                    printable(&path.to_string_lossy()),
                    names(named)
                ));
            }
        }
        if !self.left_out.is_empty() {
            let names = names(&self.left_out);
            verdict.warnings.push(format!("the program did not get the environment's {names}, which the baseline's run did not have"));
        }
        if self.missing > 0 {
            verdict.warnings.push(format!(
                "the environment lacks {} of the variables that the baseline's run had",
                self.missing
            ));
        }
    }
}

fn has(text: &[u8], name: &OsStr) -> bool {
    memmem::find(text, name.as_encoded_bytes()).is_some()
}

/// Takes out the variables whose names are in a file.
fn take_named(variables: &mut Vec<Variable>, path: &Path) -> Vec<Variable> {
    let mut text = Vec::new();
    if !variables.is_empty() && path.is_file() {
        _ = File::open(path).and_then(|file| file.take(SEARCHED).read_to_end(&mut text));
    }
    let shortest = if text.starts_with(b"#!") { 1 } else { SHORTEST_NAME };
    variables.extract_if(.., |(name, _)| name.len() >= shortest && has(&text, name)).collect()
}

fn names(variables: &[Variable]) -> String {
    let names = Vec::from_iter(
        variables.iter().take(MOST_NAMED).map(|(name, _)| printable(&name.to_string_lossy())),
    );
    match variables.len() - names.len() {
        0 => names.join(", "),
        rest => format!("{} and {rest} more", names.join(", ")),
    }
}
