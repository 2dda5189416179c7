//! Cutting text up. The standard library's searches can panic, as far as the linker can tell.

use super::error::{Cause, Mistake};

/// The text before and after the ASCII character at `position`.
fn around(text: &str, position: usize) -> Option<(&str, &str)> {
    Some((text.get(..position)?, text.get(position.wrapping_add(1)..)?))
}

pub(super) fn split_once(text: &str, separator: u8) -> Option<(&str, &str)> {
    around(text, text.bytes().position(|byte| byte == separator)?)
}

/// The text up to the first `separator`, and what follows that if there is one.
pub(super) fn split_first(text: &str, separator: u8) -> (&str, Option<&str>) {
    split_once(text, separator).map_or((text, None), |(first, rest)| (first, Some(rest)))
}

/// As [`split_first`], but passes over what is between quotes or between slashes.
pub(super) fn split_outside(
    text: &str,
    separator: u8,
) -> Result<(&str, Option<&str>), Mistake<'_>> {
    let (mut quote, mut in_terms) = (None, false);
    for (position, byte) in (0..text.len()).zip(text.bytes()) {
        match (byte, quote) {
            (_, Some(opening)) if byte == opening => quote = None,
            (_, Some(_)) => {}
            (b'\'' | b'"', _) => quote = Some(byte),
            _ if byte == separator && !in_terms => {
                return Ok(around(text, position).map_or((text, None), |(a, b)| (a, Some(b))));
            }
            (b'/', _) => in_terms = !in_terms,
            _ => {}
        }
    }
    match (quote, in_terms) {
        (Some(quote), _) => Err(Cause::Unclosed(quote.into()).at(text.trim())),
        (None, true) => Err(Cause::Unclosed('/').at(text.trim())),
        (None, false) => Ok((text, None)),
    }
}

/// What follows `prefix`, in any letter case.
pub(super) fn after<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(prefix.len())?;
    head.eq_ignore_ascii_case(prefix).then_some(rest)
}

fn digits(text: &str, radix: u8) -> Option<u64> {
    if text.is_empty() {
        return None;
    }
    text.bytes().try_fold(0u64, |value, byte| {
        let digit = char::from(byte).to_digit(16).filter(|&digit| digit < radix.into())?;
        value.checked_mul(radix.into())?.checked_add(digit.into())
    })
}

/// The `config` of a text such as `r01c2`.
pub(super) fn raw_config(text: &str) -> Option<u64> {
    digits(after(text, "r0x").or(after(text, "r"))?, 16)
}

/// A decimal number, or a hexadecimal one after `0x`, from `least` to `most`.
pub(super) fn number(text: &str, least: u64, most: u64) -> Result<u64, Mistake<'_>> {
    match after(text, "0x").map_or_else(|| digits(text, 10), |hex| digits(hex, 16)) {
        Some(value) if (least..=most).contains(&value) => Ok(value),
        Some(_) => Err(Cause::OutOfRange { least, most }.at(text)),
        None => Err(Cause::NotANumber.at(text)),
    }
}
