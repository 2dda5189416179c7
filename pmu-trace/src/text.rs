//! Text for a user to read.

/// The text with escapes for whatever would end a line, act on a terminal, or be illegal in XML.
pub fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{FFFE}' | '\u{FFFF}') {
            printable.extend(c.escape_default());
        } else {
            printable.push(c);
        }
    }
    printable
}

/// A number with a comma between its thousands, as perf prints counts.
pub fn with_commas(value: u64) -> String {
    match value / 1000 {
        0 => value.to_string(),
        thousands => format!("{},{:03}", with_commas(thousands), value % 1000),
    }
}
