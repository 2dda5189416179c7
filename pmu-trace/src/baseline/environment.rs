//! The shape of a run's environment.
//!
//! A program's start-up looks at every variable, at some hundreds of instructions each. So a run that is compared
//! with a baseline gets an environment of the same shape. A baseline is often committed, so it keeps no name and
//! no value: only a checksum of each name, and the lengths.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::str::FromStr;

/// Linux allows no variable to be longer.
const LONGEST_VARIABLE: usize = 128 << 10;

type Variable = (OsString, OsString);

/// The variables that a run had, in their order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Environment(Vec<Shape>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Shape {
    checksum: u32,
    name: usize,
    value: usize,
}

fn checksum(name: &OsStr) -> u32 {
    let mut checksum = flate2::Crc::new();
    checksum.update(name.as_encoded_bytes());
    checksum.sum()
}

impl Environment {
    /// The shape of these variables.
    pub fn of(variables: &[Variable]) -> Self {
        let shape = |(name, value): &Variable| Shape {
            checksum: checksum(name),
            name: name.len(),
            value: value.len(),
        };
        Self(variables.iter().map(shape).collect())
    }

    /// How many of its variables are not `present`.
    pub fn missing_from(&self, present: &[Variable]) -> usize {
        let checksums = Vec::from_iter(present.iter().map(|(name, _)| checksum(name)));
        self.0.iter().filter(|shape| !checksums.contains(&shape.checksum)).count()
    }

    /// Puts the `present` variables in this shape. One that is missing gets a stand-in of its size. Those that are
    /// new are returned apart.
    pub fn fit(&self, mut present: Vec<Variable>) -> (Vec<Variable>, Vec<Variable>) {
        let mut checksums = Vec::from_iter(present.iter().map(|(name, _)| checksum(name)));
        let variable = |(number, shape): (usize, &Shape)| match checksums
            .iter()
            .position(|it| *it == shape.checksum)
        {
            Some(index) => (checksums.remove(index), present.remove(index)).1,
            None => (
                format!("{:_<1$}", format!("_{number}"), shape.name).into(),
                "_".repeat(shape.value).into(),
            ),
        };
        (self.0.iter().enumerate().map(variable).collect(), present)
    }
}

impl fmt::Display for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self
            .0
            .iter()
            .map(|Shape { checksum, name, value }| format!("{checksum:x}:{name}:{value}"));
        f.write_str(&Vec::from_iter(words).join(" "))
    }
}

impl FromStr for Environment {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        // Linux allows about so much for all of them together.
        const MOST_BYTES: usize = 6 << 20;
        let shape = |word: &str| {
            let [checksum, name, value] = Vec::from_iter(word.split(':'))[..] else { return None };
            let [name, value] = [name, value]
                .map(|it| it.parse().ok().filter(|&length| length <= LONGEST_VARIABLE));
            Some(Shape {
                checksum: u32::from_str_radix(checksum, 16).ok()?,
                name: name?,
                value: value?,
            })
        };
        let shapes: Vec<_> = text.split_whitespace().map(shape).collect::<Option<_>>().ok_or(())?;
        let bytes: usize = shapes.iter().map(|it| it.name + it.value + 10).sum();
        if bytes <= MOST_BYTES { Ok(Self(shapes)) } else { Err(()) }
    }
}
