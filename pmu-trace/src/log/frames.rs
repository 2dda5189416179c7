//! Finds a log's frames among whatever else came through the same port.

use crate::error::ReadError;
use crate::input::Input;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

const VERSION: u8 = 1;
const SYNC: [u8; 2] = [0xB7, 0x50];
const TEXT_START: &[u8] = b"@pmu";
const LONGEST_PAYLOAD: usize = 720;
const LONGEST_LINE: usize = 1000;
/// Room for a line with colour codes and line breaks in it.
const LONGEST_FRAME: usize = 8 * LONGEST_LINE;
const STEP: u64 = 256 << 10;

pub(super) struct Frames {
    pub(super) input: Input,
    /// Bytes of the input, of which so many have been passed.
    window: Vec<u8>,
    passed: usize,
    has_more: bool,
    /// A frame's text, without what a terminal or a shell has added.
    text: Vec<u8>,
    /// The last frame's payload.
    pub(super) payload: Vec<u8>,
    /// The highest version on any line that looked like a frame and failed its checksum.
    claimed_version: u8,
    /// How many such lines there were since the last frame.
    pub(super) spoilt: u64,
}

impl Frames {
    pub(super) fn new(input: Input) -> Self {
        let (window, text, payload) = Default::default();
        Self {
            input: input.decoded(),
            window,
            passed: 0,
            has_more: true,
            text,
            payload,
            claimed_version: 0,
            spoilt: 0,
        }
    }

    /// Moves to the first frame, which must be near the start.
    pub(super) fn first(&mut self) -> Result<(), ReadError> {
        match (self.next(true)?, self.claimed_version) {
            (true, _) => Ok(()),
            (_, version) if version > VERSION => Err(ReadError::NewerLog { version }),
            _ => Err(ReadError::Unrecognised),
        }
    }

    /// Moves to the next frame, and says whether there is one.
    pub(super) fn advance(&mut self) -> Result<bool, ReadError> {
        self.next(false)
    }

    fn next(&mut self, is_first: bool) -> Result<bool, ReadError> {
        loop {
            let rest = &self.window[self.passed..];
            let start = memchr::memchr2(SYNC[0], TEXT_START[0], rest);
            self.passed += start.unwrap_or(rest.len());
            if self.has_more && self.window.len() - self.passed < LONGEST_FRAME {
                if is_first && self.is_no_log() {
                    return Ok(false);
                }
                self.window.drain(..std::mem::take(&mut self.passed));
                self.has_more = self.input.pass(STEP, |it| self.window.extend_from_slice(it))?;
                continue;
            }
            let Some(&first) = self.window.get(self.passed) else { return Ok(false) };
            match if first == SYNC[0] { self.binary() } else { self.text() } {
                Some((version, _)) if version > VERSION => {
                    return Err(ReadError::NewerLog { version });
                }
                Some((_, length)) => {
                    (self.passed, self.spoilt) = (self.passed + length, 0);
                    return Ok(true);
                }
                None => self.passed += 1,
            }
        }
    }

    /// A PSB outside any frame shows a raw trace, which need not be searched further.
    fn is_no_log(&self) -> bool {
        let psb = [[0x02, 0x82]; 8].as_flattened();
        self.input.offset > super::LONGEST_PREAMBLE
            || memchr::memmem::find(&self.window[..self.passed], psb).is_some()
    }

    /// The version and the length of the frame that begins here.
    fn binary(&mut self) -> Option<(u8, usize)> {
        let (&[version, low, high], rest) =
            self.window[self.passed..].strip_prefix(&SYNC)?.split_first_chunk()?;
        let length = usize::from(u16::from_le_bytes([low, high]));
        if length > LONGEST_PAYLOAD {
            return None;
        }
        rest.get(..length + 4)?.clone_into(&mut self.payload);
        self.check(version).map(|()| (version, 5 + length + 4))
    }

    fn text(&mut self) -> Option<(u8, usize)> {
        let window = &self.window[self.passed..];
        let length = clean(&window[..window.len().min(LONGEST_FRAME)], &mut self.text);
        let rest = self.text.strip_prefix(TEXT_START)?;
        let (version, digits) = rest.split_at(rest.iter().position(|&byte| byte == b':')?);
        let version = str::from_utf8(version).ok()?.parse().ok()?;
        self.payload.clear();
        let is_decoded =
            length.is_some() && STANDARD_NO_PAD.decode_vec(&digits[1..], &mut self.payload).is_ok();
        if is_decoded && self.check(version).is_some() {
            return Some((version, length?));
        }
        self.spoilt += 1;
        self.claimed_version = self.claimed_version.max(if is_decoded { version } else { 0 });
        None
    }

    /// Takes the checksum off the payload, if it is right.
    fn check(&mut self, version: u8) -> Option<()> {
        let (payload, expected) = self.payload.split_last_chunk()?;
        let mut checksum = flate2::Crc::new();
        checksum.update(&[version]);
        checksum.update(payload);
        let length = payload.len();
        (checksum.sum() == u32::from_le_bytes(*expected)).then(|| self.payload.truncate(length))
    }
}

/// Copies a frame up to its `;`, and gives the number of bytes that it took if there is one.
///
/// Line breaks are left out, for a console that wraps, and so are a terminal's control sequences.
fn clean(bytes: &[u8], text: &mut Vec<u8>) -> Option<usize> {
    const ESCAPE: u8 = 0x1B;
    let is_plain = |byte: &u8| matches!(byte, b'+' | b'/'..=b':' | b'A'..=b'Z' | b'a'..=b'z');
    text.clear();
    text.push(*bytes.first()?);
    let mut at = 1;
    while text.len() < LONGEST_LINE {
        let plain = bytes[at..].iter().take_while(|byte| is_plain(byte)).count();
        text.extend_from_slice(&bytes[at..at + plain]);
        at += plain + 1;
        match *bytes.get(at - 1)? {
            b';' => return Some(at),
            b'\r' | b'\n' => {}
            ESCAPE => {
                // To go past the start of another frame would be to read those bytes many times.
                let mut sequence = bytes[at..].iter().take_while(|&&byte| byte != TEXT_START[0]);
                at += 1 + sequence.position(u8::is_ascii_alphabetic)?;
            }
            _ => return None,
        }
    }
    None
}
