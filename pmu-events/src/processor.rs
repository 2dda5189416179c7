//! Choosing processors: by CPUID, by code name, or by a key of Intel's mapfile.

use crate::code_names::CODE_NAMES;
use crate::{Error, search, text};
use pmu_core::{Enumeration, Signature};
use std::str::FromStr;

/// One or more models of processor. A hybrid one is meant with all its kinds of core.
///
/// It parses from a code name such as `Ice Lake-SP`, from Intel's short name such as `ICX`, or from
/// a key such as `GenuineIntel-6-55-4`, whose family is decimal and whose model is hexadecimal.
///
/// ```
/// use pmu_events::Processor;
///
/// assert_eq!("Sapphire Rapids".parse::<Processor>()?, "GenuineIntel-6-8F".parse()?);
/// # Ok::<(), pmu_events::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Processor {
    pub(crate) signatures: Vec<Signature>,
}

impl Processor {
    /// The processor that gave this CPUID, on any of its cores.
    pub fn of(cpuid: &Enumeration) -> Result<Self, Error> {
        if cpuid.vendor() != *b"GenuineIntel" {
            return Err(Error::NotIntel { vendor: cpuid.vendor().escape_ascii().to_string() });
        }
        let model =
            Signature::new(cpuid.family, cpuid.model).steppings(1 << (cpuid.stepping & 0xF));
        Ok(Self::from(match cpuid.core_type {
            0 => model,
            core_type => model.core(core_type, cpuid.native_model),
        }))
    }
}

impl From<Signature> for Processor {
    fn from(signature: Signature) -> Self {
        Self { signatures: vec![signature] }
    }
}

impl FromStr for Processor {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        if let Some(signature) = parse_key(name.trim()) {
            return Ok(signature.into());
        }
        let wanted = text::folded(name);
        let signatures: Vec<_> = CODE_NAMES
            .iter()
            .filter(|row| row.names.split(' ').any(|name| text::folded(name) == wanted))
            .flat_map(|row| {
                let signature = |&model| Signature::new(row.family, model).steppings(row.steppings);
                row.models.iter().map(signature)
            })
            .collect();
        if signatures.is_empty() {
            let near =
                search::nearest(name, CODE_NAMES.iter().flat_map(|row| row.names.split(' ')));
            return Err(Error::UnknownProcessor { name: name.into(), near });
        }
        Ok(Self { signatures })
    }
}

/// Parses `GenuineIntel-6-55`, and the same with a stepping or a set of them such as `-[0-4B]`.
pub(crate) fn parse_key(key: &str) -> Option<Signature> {
    let mut parts = key.splitn(4, '-');
    parts.next().filter(|vendor| vendor.eq_ignore_ascii_case("GenuineIntel"))?;
    let family = parts.next()?.parse().ok()?;
    let signature = Signature::new(family, u8::from_str_radix(parts.next()?, 16).ok()?);
    let Some(steppings) = parts.next() else { return Some(signature) };
    let mut rest = match steppings.as_bytes() {
        [b'[', set @ .., b']'] | set @ [_] => set,
        _ => return None,
    };
    let mut bitmap = 0;
    while let [first, b'-', last, more @ ..] | [first @ last, more @ ..] = rest {
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        (digit(first)?..=digit(last)?).for_each(|stepping| bitmap |= 1 << stepping);
        rest = more;
    }
    (bitmap != 0).then_some(signature.steppings(bitmap))
}
