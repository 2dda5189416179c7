//! Puts a text frame together again after a console has coloured it, wrapped it, or put a prefix
//! such as a time stamp before each of its lines.
//!
//! Nothing marks the end of a prefix. So the caller tries each [`Prefix`], and the frame's checksum
//! shows which is right.

pub(super) const TEXT_START: &[u8] = b"@pmu";
pub(super) const LONGEST_PREFIX: usize = 1024;
/// A frame has fewer characters.
const LONGEST_TEXT: usize = 1000;
const LONGEST_HEADER: usize = "@pmu255:".len();
const ESCAPE: u8 = 0x1B;

/// What comes before a frame's characters on each line after its first.
#[derive(Clone, Copy)]
pub(super) enum Prefix {
    /// Nothing.
    Absent,
    /// As many columns as come before the frame on its first line.
    AsOnFirstLine,
    /// Everything before the line's last word of Base64. Such a prefix may vary in its width.
    UpToLastWord,
}

/// The version of a frame, and the Base64 that follows it.
pub(super) fn split_header(text: &[u8]) -> Option<(u8, &[u8])> {
    let rest = text.strip_prefix(TEXT_START)?;
    let colon = memchr::memchr(b':', rest)?;
    Some((str::from_utf8(&rest[..colon]).ok()?.parse().ok()?, &rest[colon + 1..]))
}

/// Whether `bytes` begin with a whole header, on one line or on several with no prefix.
pub(super) fn has_header(bytes: &[u8]) -> bool {
    let mut start = [0; LONGEST_HEADER];
    for (slot, byte) in start.iter_mut().zip(visible(bytes).filter(|&byte| byte != b'\n')) {
        *slot = byte;
    }
    split_header(&start).is_some()
}

/// A quick test, which rules out nearly every `@` of other output. A frame's first line has nothing after
/// the frame's characters, unless the frame ends there, and its second line starts no other frame.
pub(super) fn may_be_frame(bytes: &[u8]) -> bool {
    let mut bytes = visible(bytes).skip(1).skip_while(|&byte| is_in_frame(byte));
    match bytes.find(|&byte| byte != b' ') {
        Some(b'\n') => {
            bytes.next() != Some(TEXT_START[0])
                || bytes.next().is_some_and(|it| !b"p\n".contains(&it))
        }
        end => end == Some(b';'),
    }
}

/// The width of the last line of `bytes`, which is the prefix of a frame that starts after them.
fn last_line_width(bytes: &[u8]) -> usize {
    let bytes = &bytes[bytes.len().saturating_sub(LONGEST_PREFIX)..];
    let start = memchr::memrchr2(b'\n', b'\r', bytes).map_or(0, |end| end + 1);
    visible(&bytes[start..]).count()
}

/// The part on each line of the frame that starts `bytes` and follows `before`, up to its `;`. It is
/// `None` if the lines cannot be a frame with this prefix.
pub(super) fn pieces(before: &[u8], bytes: &[u8], prefix: Prefix) -> Option<Vec<Vec<u8>>> {
    let mut bytes = visible(bytes).peekable();
    let mut first = vec![bytes.next()?];
    first.extend(std::iter::from_fn(|| bytes.next_if(|&byte| is_in_frame(byte))));
    if !may_start_frame(&first) {
        return None;
    }
    // Some consoles pad their lines with spaces.
    match bytes.find(|&byte| byte != b' ')? {
        b';' => return Some(vec![first]),
        b'\n' => {}
        _ => return None,
    }

    let (mut length, mut has_colon) = (first.len(), first.contains(&b':'));
    let (mut pieces, width) = (vec![first], last_line_width(before));
    // If each line is doubled, so is the length.
    while length < 2 * LONGEST_TEXT {
        bytes.peek()?;
        let line: Vec<u8> = bytes.by_ref().take_while(|&byte| byte != b'\n').collect();
        let line = line.trim_ascii_end();
        let (piece, is_last) = match prefix {
            Prefix::Absent => after_columns(line, 0)?,
            Prefix::AsOnFirstLine => after_columns(line, width)?,
            Prefix::UpToLastWord => last_word(line, has_colon),
        };
        // The search stops at the start of another frame, so that no byte is read many times.
        if !is_last && memchr::memchr_iter(b'@', line).any(|at| may_start_frame(&line[at..])) {
            return None;
        }
        length += piece.len();
        has_colon |= piece.contains(&b':');
        if !piece.is_empty() {
            pieces.push(piece.to_vec());
        }
        if is_last {
            return Some(pieces);
        }
    }
    None
}

/// The frame's characters from a column on, and whether the frame ends there.
fn after_columns(line: &[u8], width: usize) -> Option<(&[u8], bool)> {
    let rest = line.get(width..).unwrap_or_default();
    match rest.iter().position(|&byte| !is_in_frame(byte)) {
        None => Some((rest, false)),
        Some(end) if rest[end] == b';' => Some((&rest[..end], true)),
        Some(_) => None,
    }
}

/// The frame's characters at the end of a line, and whether the frame ends there. A frame has one
/// colon, after its version. Any other colon belongs to the prefix.
fn last_word(line: &[u8], has_colon: bool) -> (&[u8], bool) {
    let (line, is_last) = line.strip_suffix(b";").map_or((line, false), |line| (line, true));
    let word_before =
        |end: usize| line[..end].iter().rposition(|&byte| !is_base64(byte)).map_or(0, |at| at + 1);
    let mut start = word_before(line.len());
    if !has_colon && line[..start].ends_with(b":") {
        start = word_before(start - 1);
    }
    (&line[start..], is_last)
}

/// A line may be wrapped in the middle of [`TEXT_START`].
fn may_start_frame(text: &[u8]) -> bool {
    text.starts_with(TEXT_START) || TEXT_START.starts_with(text)
}

fn is_base64(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'+' || byte == b'/'
}

fn is_in_frame(byte: u8) -> bool {
    is_base64(byte) || byte == b':'
}

/// What a terminal would show, with `\n` for each line break and a space for each tab.
fn visible(bytes: &[u8]) -> impl Iterator<Item = u8> {
    let mut is_in_escape = false;
    bytes.iter().filter_map(move |&byte| match byte {
        b'\n' | b'\r' => Some(b'\n'),
        b'\t' => Some(b' '),
        ESCAPE => {
            is_in_escape = true;
            None
        }
        // A control sequence ends with a letter. One that was cut short must not hide a frame.
        _ if is_in_escape && byte != b'@' => {
            is_in_escape = !byte.is_ascii_alphabetic();
            None
        }
        _ if byte.is_ascii_control() => None,
        _ => {
            is_in_escape = false;
            Some(byte)
        }
    })
}
