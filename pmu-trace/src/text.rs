//! Text that came from a file.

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
