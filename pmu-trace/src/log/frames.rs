//! Finds a log's frames among whatever else came through the same port.

use super::console::{self, LONGEST_PREFIX, Prefix, TEXT_START};
use crate::error::ReadError;
use crate::input::Input;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use std::ops::Range;

const VERSION: u8 = 1;
const SYNC: [u8; 2] = [0xB7, 0x50];
const LONGEST_PAYLOAD: usize = 720;
/// Room for a text frame that is wrapped into many lines, each with colour codes and a prefix.
const LONGEST_FRAME: usize = 64 << 10;
const STEP: u64 = 256 << 10;

pub(super) struct Frames {
    pub(super) input: Input,
    /// Bytes of the input, of which so many have been passed.
    window: Vec<u8>,
    passed: usize,
    has_more: bool,
    /// A frame's text, without what a console has added.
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
                // What comes just before a frame shows how wide its prefix is.
                self.passed -=
                    self.window.drain(..self.passed.saturating_sub(LONGEST_PREFIX)).len();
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

    /// The same for a text frame. The length of one that a console has changed is given as 1, since
    /// the search for the next frame passes over the rest of it anyway.
    fn text(&mut self) -> Option<(u8, usize)> {
        let frame = self.passed..self.window.len().min(self.passed + LONGEST_FRAME);
        // Nearly every frame is still as the kernel wrote it.
        let bytes = &self.window[frame.clone()];
        let is_marked = bytes.starts_with(TEXT_START);
        let end = memchr::memchr3(b';', b'\n', b'@', &bytes[1..]).map_or(0, |at| at + 1);
        if is_marked && bytes[end] == b';' {
            bytes[..end].clone_into(&mut self.text);
            if let Some(version) = self.decode() {
                return Some((version, end + 1));
            }
        }
        let version = self.unwrapped(frame.clone());
        self.spoilt += u64::from(version.is_none() && console::has_header(&self.window[frame]));
        Some((version?, 1))
    }

    /// Decodes a frame in this part of the window with each kind of prefix, and gives its version.
    fn unwrapped(&mut self, frame: Range<usize>) -> Option<u8> {
        if !console::may_be_frame(&self.window[frame.clone()]) {
            return None;
        }
        [Prefix::Absent, Prefix::AsOnFirstLine, Prefix::UpToLastWord].into_iter().find_map(
            |prefix| {
                let (before, bytes) = (&self.window[..frame.start], &self.window[frame.clone()]);
                let mut pieces = console::pieces(before, bytes, prefix)?;
                self.text = pieces.concat();
                self.decode().or_else(|| {
                    // A console that is attached twice shows each line twice.
                    pieces.dedup();
                    self.text = pieces.concat();
                    self.decode()
                })
            },
        )
    }

    /// Turns `text` into `payload`, and gives its version if its checksum is right.
    fn decode(&mut self) -> Option<u8> {
        let (version, digits) = console::split_header(&self.text)?;
        self.payload.clear();
        STANDARD_NO_PAD.decode_vec(digits, &mut self.payload).ok()?;
        if self.check(version).is_none() {
            self.claimed_version = self.claimed_version.max(version);
            return None;
        }
        Some(version)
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
