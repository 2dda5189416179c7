//! Text as people save it.

/// The lines of `text`, whether they end in LF, CRLF or CR, without a byte-order mark.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.trim_start_matches('\u{feff}')
        .split('\n')
        .flat_map(|line| line.trim_end_matches('\r').split('\r'))
}
