//! Cuts the data of a file into records, and unpacks those of `perf record -z`.

use super::cursor::Cursor;
use crate::error::ReadError;
use crate::input::{Input, check_expansion};
use crate::perf_data::format::kind;
use zstd::stream::raw::{Decoder, InBuffer, Operation, OutBuffer};

/// perf has fewer than 100 types, so a higher number is not a newer one but noise.
const HIGHEST_KIND: u32 = 255;
/// Unpacking goes by steps of this size, however much a record holds.
const STEP: usize = 128 << 10;

#[derive(Clone, Copy)]
pub(super) struct RecordHeader {
    pub(super) kind: u32,
    pub(super) misc: u16,
    pub(super) body_size: u16,
}

impl RecordHeader {
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let mut at = Cursor(bytes);
        Some(Self { kind: at.u32()?, misc: at.u16()?, body_size: at.u16()?.checked_sub(8)? })
    }

    fn checked(bytes: &[u8], offset: u64) -> Result<Self, ReadError> {
        let header = Self::parse(bytes).filter(|it| (1..=HIGHEST_KIND).contains(&it.kind));
        header.ok_or(ReadError::Damaged { offset, cause: "no record begins there" })
    }
}

pub(super) struct Framer {
    pub(super) input: Input,
    /// Where the records end, unless that is where the input does.
    end: Option<u64>,
    /// The place of the last record, or of the compressed one that held it.
    pub(super) offset: u64,
    /// The body of the last record.
    pub(super) body: Vec<u8>,
    unpacker: Option<Unpacker>,
}

impl Framer {
    pub(super) const fn new(input: Input, end: Option<u64>) -> Self {
        Self { input, end, offset: 0, body: Vec::new(), unpacker: None }
    }

    /// Moves to the next record.
    pub(super) fn advance(&mut self) -> Result<Option<RecordHeader>, ReadError> {
        loop {
            if let Some(unpacker) = &mut self.unpacker
                && let Some(header) = unpacker.next(&mut self.body, self.offset)?
            {
                // The input reads ahead, and may itself be compressed.
                check_expansion(self.input.progress().0.min(self.input.offset), unpacker.given)?;
                return Ok(Some(header));
            }
            let Some(header) = self.next_in_file()? else {
                let is_whole = self.unpacker.as_ref().is_none_or(|it| it.plain().is_empty());
                return if is_whole { Ok(None) } else { Err(self.input.ended()) };
            };
            let mut body = Cursor(&self.body);
            let packed = match header.kind {
                kind::COMPRESSED => Some(body.0),
                kind::COMPRESSED_ALIGNED => body.u64().and_then(|size| body.bytes(size)),
                _ => return Ok(Some(header)),
            };
            let packed = packed.ok_or(undecodable(self.offset))?;
            let unpacker = match &mut self.unpacker {
                Some(unpacker) => unpacker,
                none => none.insert(Unpacker::new()?),
            };
            packed.clone_into(&mut unpacker.packed);
            (unpacker.packed_used, unpacker.is_dry) = (0, packed.is_empty());
        }
    }

    fn next_in_file(&mut self) -> Result<Option<RecordHeader>, ReadError> {
        self.offset = self.input.offset;
        if self.end.is_some_and(|end| self.offset >= end) {
            return Ok(None);
        }
        if !self.input.read(8, &mut self.body)? {
            let is_end = self.end.is_none() && self.body.is_empty();
            return if is_end { Ok(None) } else { Err(self.input.ended()) };
        }
        let header = RecordHeader::checked(&self.body, self.offset)?;
        self.expect(header.body_size.into())?;
        let is_whole = self.input.read(header.body_size.into(), &mut self.body)?;
        if is_whole { Ok(Some(header)) } else { Err(self.input.ended()) }
    }

    /// Checks that so many more bytes are within the records.
    pub(super) fn expect(&self, count: u64) -> Result<(), ReadError> {
        let last = self.input.offset.checked_add(count);
        let fits = last.is_some_and(|last| self.end.is_none_or(|end| last <= end));
        let cause = "a record reaches past the end of the records";
        if fits { Ok(()) } else { Err(ReadError::Damaged { offset: self.offset, cause }) }
    }

    /// Passes over bytes that follow a record and are not counted in its size.
    pub(super) fn skip(&mut self, count: u64) -> Result<(), ReadError> {
        self.expect(count)?;
        if self.input.seek(self.input.offset + count)? { Ok(()) } else { Err(self.input.ended()) }
    }
}

/// All compressed records are one zstd stream, and a record inside may span two of them.
struct Unpacker {
    decoder: Decoder<'static>,
    packed: Vec<u8>,
    packed_used: usize,
    unpacked: Vec<u8>,
    unpacked_used: usize,
    /// The bytes of all the records that it has given.
    given: u64,
    /// Whether the decoder has given all that it can. It takes idle calls for an error.
    is_dry: bool,
}

impl Unpacker {
    fn new() -> Result<Self, ReadError> {
        let (packed, unpacked) = (Vec::new(), Vec::new());
        let decoder = Decoder::new()?;
        Ok(Self {
            decoder,
            packed,
            packed_used: 0,
            unpacked,
            unpacked_used: 0,
            given: 0,
            is_dry: true,
        })
    }

    fn plain(&self) -> &[u8] {
        &self.unpacked[self.unpacked_used..]
    }

    /// The next record, unless it needs more compressed bytes.
    fn next(&mut self, body: &mut Vec<u8>, offset: u64) -> Result<Option<RecordHeader>, ReadError> {
        loop {
            if let Some((header, rest)) = self.plain().split_at_checked(8) {
                let header = RecordHeader::checked(header, offset)?;
                if let Some(bytes) = rest.get(..header.body_size.into()) {
                    bytes.clone_into(body);
                    self.unpacked_used += 8 + body.len();
                    self.given += 8 + body.len() as u64;
                    return Ok(Some(header));
                }
            }
            if self.is_dry {
                return Ok(None);
            }
            self.unpacked.drain(..std::mem::take(&mut self.unpacked_used));
            self.unpacked.reserve(STEP);
            let (had, mut packed) = (self.unpacked.len(), InBuffer::around(&self.packed));
            packed.set_pos(self.packed_used);
            let mut unpacked = OutBuffer::around_pos(&mut self.unpacked, had);
            self.decoder.run(&mut packed, &mut unpacked).map_err(|_| undecodable(offset))?;
            self.is_dry = unpacked.pos() == had && packed.pos() == self.packed_used;
            self.packed_used = packed.pos();
        }
    }
}

const fn undecodable(offset: u64) -> ReadError {
    ReadError::Damaged { offset, cause: "a compressed record does not decompress" }
}
