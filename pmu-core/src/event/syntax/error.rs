//! What is wrong with a text, and where.

use core::fmt;

/// What is wrong with the [`text`](SyntaxError::text) of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// It is a name that the lookup does not know.
    UnknownEvent,
    /// It is not `cpu`, `cpu_core` or `cpu_atom`, nor an event.
    UnknownPmu,
    /// It is not the name of a term.
    UnknownTerm,
    /// It is not a modifier.
    UnknownModifier,
    /// It is empty, or has terms of which none selects an event.
    NoEvent,
    /// It is a second event, where one was expected.
    MoreThanOne,
    /// It is a term that needs a value.
    NoValue,
    /// It is not a number of at most 64 bits.
    NotANumber,
    /// It is a number that its field does not take.
    OutOfRange {
        /// The smallest that it takes.
        least: u64,
        /// The largest.
        most: u64,
    },
    /// It opens something, and this character never closes it.
    Unclosed(char),
    /// It has no place where it stands.
    Unexpected,
}

/// Why a text is not a list of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SyntaxError<'a> {
    /// What is wrong.
    pub cause: Cause,
    /// The part that is wrong. For [`Cause::UnknownEvent`] it is the name, without modifiers.
    pub text: &'a str,
    /// The number of bytes before that part.
    pub offset: usize,
}

/// An error that does not know its offset yet.
pub(super) struct Mistake<'a>(Cause, &'a str);

impl Cause {
    /// `part` must be a slice of the text that is being parsed.
    pub(super) const fn at(self, part: &str) -> Mistake<'_> {
        Mistake(self, part)
    }
}

impl<'a> Mistake<'a> {
    pub(super) fn within(self, whole: &str) -> SyntaxError<'a> {
        let Self(cause, text) = self;
        SyntaxError {
            cause,
            text,
            offset: text.as_ptr().addr().wrapping_sub(whole.as_ptr().addr()),
        }
    }
}

impl core::error::Error for SyntaxError<'_> {}

impl fmt::Display for SyntaxError<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.text;
        if self.offset != 0 {
            write!(f, "at byte {}: ", self.offset)?;
        }
        match self.cause {
            Cause::UnknownEvent => write!(f, "unknown event `{text}`"),
            Cause::UnknownPmu => {
                write!(f, "unknown PMU `{text}`; there are `cpu`, `cpu_core` and `cpu_atom`")
            }
            Cause::UnknownTerm => write!(
                f,
                "unknown term `{text}`; there are event, umask, umask2, cmask, inv, edge, any, eq, \
                 in_tx, in_tx_cp, config, config1, offcore_rsp, ldlat, frontend, period, freq and \
                 name"
            ),
            Cause::UnknownModifier => write!(
                f,
                "unknown modifier `{text}`; there are u, k, p, pp, ppp and D, and Intel's cN, e1, \
                 i1, eq1, u0xN, ocr_msr_val=N, SUP and USER"
            ),
            Cause::NoEvent if text.is_empty() => f.write_str("an event is missing"),
            Cause::NoEvent => write!(f, "`{text}` selects no event; add a name or `event=`"),
            Cause::MoreThanOne => write!(f, "expected one event, but `{text}` follows it"),
            Cause::NoValue => write!(f, "`{text}` needs a value, after `=`"),
            Cause::NotANumber => {
                write!(
                    f,
                    "`{text}` is not a 64-bit number, in decimal or in hexadecimal after `0x`"
                )
            }
            Cause::OutOfRange { least, most } => {
                write!(f, "`{text}` is out of range; the field takes {least} to {most}")
            }
            Cause::Unclosed(closer) => write!(f, "`{text}` lacks its closing `{closer}`"),
            Cause::Unexpected => write!(
                f,
                "unexpected `{text}`; commas separate events, a colon leads modifiers, and groups \
                 do not nest"
            ),
        }
    }
}
