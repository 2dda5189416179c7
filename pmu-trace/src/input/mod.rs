//! The bytes of a file or a pipe, uncompressed.

pub(crate) mod pipe;

use crate::error::ReadError;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

pub(crate) const MAGIC: &[u8] = b"PERFILE2";
/// Before Linux 3.4.
pub(crate) const OLD_MAGIC: &[u8] = b"PERFFILE";
pub(crate) const SWAPPED_MAGIC: &[u8] = b"2ELIFREP";
pub(crate) const PIPE_HEADER_SIZE: u64 = 16;
const GZIP: &[u8] = b"\x1F\x8B\x08";
const ZSTD: &[u8] = b"\x28\xB5\x2F\xFD";
/// A frame that a decoder skips. `pzstd` begins with one.
const ZSTD_SKIPPABLE: &[u8] = b"\x50\x2A\x4D\x18";
const BUFFER_SIZE: usize = 256 << 10;

/// A few kilobytes of zstd could keep a reader busy for hours. gzip cannot reach this ratio.
pub(crate) fn check_expansion(packed: u64, unpacked: u64) -> Result<(), ReadError> {
    const ALWAYS_ALLOWED: u64 = 256 << 20;
    const HIGHEST_RATIO: u64 = 2048;
    if unpacked > ALWAYS_ALLOWED && unpacked / HIGHEST_RATIO > packed {
        let limit = "it expands past the limit of 2,048 times its size; decompress it first";
        return Err(ReadError::Unsupported(limit));
    }
    Ok(())
}

/// Whether a file that begins with these bytes, at least 8 of them, is one for a
/// reader of perf's files: a perf.data, or something compressed.
pub(crate) fn recognises(start: &[u8]) -> bool {
    let magics = [MAGIC, OLD_MAGIC, SWAPPED_MAGIC, GZIP, ZSTD, ZSTD_SKIPPABLE];
    magics.iter().any(|magic| start.starts_with(magic))
}

/// A file that several inputs may read at once.
#[derive(Clone)]
pub(crate) struct Shared(Arc<Mutex<File>>);

/// Counts the bytes that come from the system.
struct Raw<R> {
    source: R,
    position: Arc<AtomicU64>,
}

impl Read for Raw<Shared> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut file = self.source.0.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.position.load(Relaxed)))?;
        file.read(buffer).inspect(|&count| _ = self.position.fetch_add(count as u64, Relaxed))
    }
}

impl Read for Raw<Box<dyn Read + Send>> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer);
        count.inspect(|&count| _ = self.position.fetch_add(count as u64, Relaxed))
    }
}

/// A cut or damaged compressed stream just ends. What was in it is then cut short.
pub(crate) struct Input {
    bytes: BufReader<Box<dyn Read + Send>>,
    /// None for a pipe.
    file: Option<(Shared, u64)>,
    raw_position: Arc<AtomicU64>,
    is_compressed: bool,
    /// Whether the decompressor has found fault with the stream.
    pub(crate) is_corrupt: bool,
    /// The offset of the next byte in the uncompressed data.
    pub(crate) offset: u64,
}

impl Input {
    /// A pipe is copied to a temporary file if it passes the `check`, unless it has perf's format
    /// for pipes. A plain perf.data has the names of its events last, and a log is read twice.
    pub(crate) fn new(mut file: File, check: pipe::Check) -> Result<Self, ReadError> {
        if !file.metadata()?.is_file() {
            let start = first_bytes(&mut file)?;
            if start.starts_with(MAGIC) && start.get(8..) == Some(&PIPE_HEADER_SIZE.to_le_bytes()) {
                return Self::of_stream(start, file);
            }
            file = pipe::copy(file, start, check)?;
        }
        Self::of_regular(file)
    }

    /// A file that can be read again.
    pub(crate) fn of_regular(file: File) -> Result<Self, ReadError> {
        let length = file.metadata()?.len();
        Self::of_file(Shared(Arc::new(Mutex::new(file))), length)
    }

    fn of_stream(start: Vec<u8>, rest: impl Read + Send + 'static) -> Result<Self, ReadError> {
        let source: Box<dyn Read + Send> = Box::new(io::Cursor::new(start.clone()).chain(rest));
        let position = Arc::new(AtomicU64::new(0));
        Self::unpacking(&start, Raw { source, position: position.clone() }, position)
    }

    fn of(bytes: Box<dyn Read + Send>, raw_position: Arc<AtomicU64>) -> Self {
        let bytes = BufReader::with_capacity(BUFFER_SIZE, bytes);
        Self { bytes, file: None, raw_position, is_compressed: false, is_corrupt: false, offset: 0 }
    }

    fn of_file(file: Shared, length: u64) -> Result<Self, ReadError> {
        let position = Arc::new(AtomicU64::new(0));
        let mut raw = Raw { source: file.clone(), position: position.clone() };
        let start = first_bytes(&mut raw)?;
        position.store(0, Relaxed);
        Ok(Self { file: Some((file, length)), ..Self::unpacking(&start, raw, position)? })
    }

    fn unpacking(
        start: &[u8],
        raw: impl Read + Send + 'static,
        position: Arc<AtomicU64>,
    ) -> Result<Self, ReadError> {
        let (bytes, is_compressed): (Box<dyn Read + Send>, _) = if start.starts_with(GZIP) {
            (Box::new(flate2::read::MultiGzDecoder::new(raw)), true)
        } else if start.starts_with(ZSTD) || start.starts_with(ZSTD_SKIPPABLE) {
            (Box::new(zstd::Decoder::new(raw)?), true)
        } else {
            (Box::new(raw), false)
        };
        Ok(Self { is_compressed, ..Self::of(bytes, position) })
    }

    /// A file of records with no header, such as `perf record --threads` writes.
    pub(crate) fn of_records(file: File) -> io::Result<Self> {
        let (length, position) = (file.metadata()?.len(), Arc::new(AtomicU64::new(0)));
        let file = Shared(Arc::new(Mutex::new(file)));
        let raw = Raw { source: file.clone(), position: position.clone() };
        Ok(Self { file: Some((file, length)), ..Self::of(Box::new(raw), position) })
    }

    /// The same input, in UTF-8 if it has the byte-order mark of UTF-16. Other bytes pass unchanged.
    pub(crate) fn decoded(self) -> Self {
        let decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(self.bytes);
        Self { bytes: BufReader::with_capacity(BUFFER_SIZE, Box::new(decoder)), ..self }
    }

    /// The same bytes, from the start.
    pub(crate) fn again(&self) -> Result<Self, ReadError> {
        let once = ReadError::Unsupported("a pipe can be read only once");
        let (file, length) = self.file.clone().ok_or(once)?;
        Self::of_file(file, length)
    }

    /// Before anything has been read, whether it begins as a perf.data does.
    pub(crate) fn is_perf_data(&mut self) -> Result<bool, ReadError> {
        let start = self.peek()?;
        Ok([MAGIC, OLD_MAGIC, SWAPPED_MAGIC].iter().any(|magic| start.starts_with(magic)))
    }

    /// When the file was last written. A pipe has no such time.
    pub(crate) fn modified(&self) -> Option<SystemTime> {
        let file = self.file.as_ref()?.0.0.lock().unwrap_or_else(PoisonError::into_inner);
        file.metadata().ok()?.modified().ok()
    }

    pub(crate) fn progress(&self) -> (u64, Option<u64>) {
        (self.raw_position.load(Relaxed), self.file.as_ref().map(|&(_, length)| length))
    }

    /// The next bytes, which are none at the end.
    fn peek(&mut self) -> Result<&[u8], ReadError> {
        if self.is_compressed {
            check_expansion(self.raw_position.load(Relaxed), self.offset)?;
        }
        while !self.is_corrupt {
            match self.bytes.fill_buf() {
                Ok(_) => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if !self.is_compressed || error.raw_os_error().is_some() => {
                    return Err(error.into());
                }
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                Err(_) => self.is_corrupt = true,
            }
        }
        Ok(self.bytes.buffer())
    }

    /// Gives the next `count` bytes to `take`, in pieces, and says whether there were as many.
    pub(crate) fn pass(
        &mut self,
        mut count: u64,
        mut take: impl FnMut(&[u8]),
    ) -> Result<bool, ReadError> {
        while count > 0 {
            let bytes = self.peek()?;
            let length = count.min(bytes.len() as u64) as usize;
            if length == 0 {
                return Ok(false);
            }
            take(&bytes[..length]);
            self.bytes.consume(length);
            self.offset += length as u64;
            count -= length as u64;
        }
        Ok(true)
    }

    /// Replaces `into` with the next `count` bytes, and says whether there were as many.
    pub(crate) fn read(&mut self, count: u64, into: &mut Vec<u8>) -> Result<bool, ReadError> {
        into.clear();
        self.pass(count, |bytes| into.extend_from_slice(bytes))
    }

    /// Says whether the input is that long. Going back in a compressed file starts it again.
    pub(crate) fn seek(&mut self, offset: u64) -> Result<bool, ReadError> {
        let ahead = offset.checked_sub(self.offset);
        let is_far = ahead.is_none_or(|ahead| ahead > BUFFER_SIZE as u64);
        if let (Some((_, length)), false, true) = (&self.file, self.is_compressed, is_far) {
            self.bytes.consume(self.bytes.buffer().len());
            self.offset = offset.min(*length);
            self.raw_position.store(self.offset, Relaxed);
            return Ok(offset <= *length);
        }
        if ahead.is_none() {
            *self = self.again()?;
        }
        self.pass(offset - self.offset, |_| {})
    }

    /// Reads the rest of a compressed file, since only its last bytes show whether it was intact.
    pub(crate) fn check(&mut self) -> Result<(), ReadError> {
        if self.is_compressed {
            self.pass(u64::MAX, |_| {})?;
        }
        if self.is_corrupt { Err(self.ended()) } else { Ok(()) }
    }

    /// The error for having found no more bytes.
    pub(crate) fn ended(&self) -> ReadError {
        let offset = self.offset;
        if self.is_corrupt {
            ReadError::Damaged { offset, cause: "it does not decompress to what was compressed" }
        } else {
            ReadError::Cut { offset }
        }
    }
}

pub(crate) fn first_bytes(source: &mut impl Read) -> Result<Vec<u8>, ReadError> {
    let mut start = Vec::new();
    source.take(PIPE_HEADER_SIZE).read_to_end(&mut start)?;
    if start.is_empty() { Err(ReadError::Empty) } else { Ok(start) }
}
