//! The shared memory through which the plugin's words go to the host, and its replies come back.
//!
//! The plugin fills a few chunks in turn. A question ends its chunk, so the reply is there once the host
//! has finished that chunk. Either side spins for a moment before it sleeps, since near a sample the two
//! take turns every few instructions. The socket only wakes a sleeper, and shows that a side has gone.

use super::wire::{Reply, Word};
use crate::mapping::{Apart, Mapping};
use std::cell::{Cell, UnsafeCell};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

const CHUNKS: u64 = 4;
/// A full chunk is about half a millisecond of the guest's work, so that waking the host costs little.
const CHUNK_WORDS: usize = 1 << 16;
const FEW_WORDS: usize = 1 << 12;
/// How long the host looks out for the next question after it has answered one. A handler's exits come closer.
const HOST_SPIN: Duration = Duration::from_micros(60);
/// How long the plugin looks out for a reply. That has to cover waking the host, or each would keep finding the
/// other asleep.
const PLUGIN_SPIN: Duration = Duration::from_micros(200);

/// On a busy machine the other side is seldom running. So each further spin in vain doubles the number of
/// waits that do without one, up to so many times.
const MOST_BACKOFF: u32 = 5;

/// What one side tells the other.
#[repr(C)]
struct Progress {
    /// The chunks that it has finished with.
    chunks: AtomicU64,
    is_asleep: AtomicBool,
}

#[repr(C)]
struct Shared {
    writer: Apart<(Progress, [AtomicUsize; CHUNKS as usize])>,
    reader: Apart<(Progress, [AtomicU64; Reply::WORDS])>,
    chunks: UnsafeCell<[[Word; CHUNK_WORDS]; CHUNKS as usize]>,
}

struct End {
    mapping: Mapping<Shared>,
    socket: UnixStream,
    /// How long its next wait may spin.
    spin: Duration,
    /// The spins in a row that were in vain, and the waits since the last of them.
    backoff: Cell<(u32, u32)>,
    /// The number of the chunk that this side is at.
    chunk: u64,
}

impl End {
    fn new(mapping: Mapping<Shared>, socket: UnixStream) -> Self {
        Self { mapping, socket, spin: Duration::ZERO, backoff: Cell::default(), chunk: 0 }
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the mapping lasts as long as `self`, and holds only atomics and a cell of integers.
        unsafe { &*self.mapping.as_ptr() }
    }

    fn slot(&self) -> usize {
        (self.chunk % CHUNKS) as usize
    }

    fn words(&self) -> *mut Word {
        self.shared().chunks.get().cast::<Word>().wrapping_add(self.slot() * CHUNK_WORDS)
    }

    /// Says that the present chunk is finished. If the other side has gone, the next wait shows that.
    fn announce(&self, own: &Progress, other: &Progress) {
        own.chunks.store(self.chunk + 1, SeqCst);
        if other.is_asleep.load(SeqCst) && other.is_asleep.swap(false, SeqCst) {
            _ = (&self.socket).write_all(&[0]);
        }
    }

    fn spin_until(&self, is_there: impl Fn() -> bool) {
        let (failures, waits) = self.backoff.get();
        if waits < (1 << failures) / 4 {
            return self.backoff.set((failures, waits + 1));
        }
        let start = Instant::now();
        while !is_there() && start.elapsed() < self.spin {
            std::hint::spin_loop();
        }
        self.backoff.set((if is_there() { 0 } else { MOST_BACKOFF.min(failures + 1) }, 0));
    }

    /// Waits until the other side has finished so many chunks. Returns `false` if it has gone instead.
    fn await_chunks(&self, chunks: u64, own: &Progress, other: &Progress) -> io::Result<bool> {
        let is_there = || other.chunks.load(SeqCst) >= chunks;
        if !is_there() && !self.spin.is_zero() {
            self.spin_until(is_there);
        }
        while !is_there() {
            own.is_asleep.store(true, SeqCst);
            if is_there() {
                break;
            }
            // A byte may be left from an earlier wait, which only makes this look once more.
            match (&self.socket).read(&mut [0; 64]) {
                Ok(1..) => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() != ErrorKind::ConnectionReset => return Err(error),
                _ => return Ok(is_there()),
            }
        }
        own.is_asleep.store(false, Relaxed);
        Ok(true)
    }
}

/// The host's end.
pub struct Reader(End);

impl Reader {
    /// Lays the link out in an empty file. The plugin gets that file, and the other end of the socket.
    pub fn create(file: &File, socket: UnixStream) -> io::Result<Self> {
        Ok(Self(End::new(Mapping::create(file)?, socket)))
    }

    /// Waits for the next chunk, which holds whole messages. There is none once QEMU has gone.
    pub fn chunk(&self) -> io::Result<Option<&[Word]>> {
        let Shared { writer: Apart((writer, lengths)), reader: Apart((own, _)), .. } =
            self.0.shared();
        Ok(self.0.await_chunks(self.0.chunk + 1, own, writer)?.then(|| {
            let length = lengths[self.0.slot()].load(Relaxed).min(CHUNK_WORDS);
            // SAFETY: that is within the chunk, which the writer leaves alone until `finish_chunk`.
            unsafe { std::slice::from_raw_parts(self.0.words(), length) }
        }))
    }

    /// Gives the chunk back, with the reply if it ended in a question.
    pub fn finish_chunk(&mut self, reply: Option<Reply>) {
        let Shared { writer: Apart((writer, _)), reader: Apart((own, words)), .. } =
            self.0.shared();
        for (word, value) in words.iter().zip(reply.into_iter().flat_map(Reply::to_words)) {
            word.store(value, Relaxed);
        }
        self.0.announce(own, writer);
        self.0.chunk += 1;
        self.0.spin = if reply.is_some() { HOST_SPIN } else { Duration::ZERO };
    }
}

/// The plugin's end.
#[repr(C)]
pub(crate) struct Writer {
    /// The free part of the present chunk.
    next: *mut Word,
    limit: *mut Word,
    end: End,
    /// The words of all earlier chunks.
    pub(crate) words_sent: u64,
    on_host_gone: fn() -> !,
}

impl Writer {
    pub(crate) fn open(
        file: &File,
        socket: UnixStream,
        on_host_gone: fn() -> !,
    ) -> io::Result<Self> {
        let end = End::new(Mapping::open(file)?, socket);
        let (next, limit) = (end.words(), end.words().wrapping_add(CHUNK_WORDS));
        Ok(Self { next, limit, end, words_sent: 0, on_host_gone })
    }

    /// Returns `false`, and writes nothing, if the chunk is full.
    #[inline(always)]
    pub(crate) fn try_push(&mut self, word: Word) -> bool {
        let has_room = self.next != self.limit;
        if has_room {
            // SAFETY: it is within the chunk, which the reader leaves alone until it is sent.
            unsafe { self.next.write(word) };
            self.next = self.next.wrapping_add(1);
        }
        has_room
    }

    /// Whether the present chunk ends in this word.
    #[inline(always)]
    pub(crate) fn ends_in(&self, word: Word) -> bool {
        // SAFETY: unless the chunk is empty, the word before the next is in it.
        self.next != self.limit.wrapping_sub(CHUNK_WORDS) && unsafe { *self.next.sub(1) } == word
    }

    /// Writes the words of one message, which is much shorter than a chunk.
    pub(crate) fn tell(&mut self, words: &[Word]) {
        if self.limit.addr() - self.next.addr() < size_of_val(words) {
            self.send(CHUNKS - 1);
        }
        for &word in words {
            self.try_push(word);
        }
    }

    /// Writes a question, and waits for the reply. The guest's time stands still meanwhile.
    pub(crate) fn ask(&mut self, words: &[Word]) -> Reply {
        self.tell(words);
        self.send(0);
        Reply::from_words(self.end.shared().reader.0.1.each_ref().map(|word| word.load(Relaxed)))
    }

    /// Hands the chunk over, and waits until the reader is at most so many chunks `behind`.
    #[cold]
    fn send(&mut self, behind: u64) {
        // The host takes too long over many words for a spin to pay.
        let is_brief = self.next.addr() - self.end.words().addr() <= FEW_WORDS * size_of::<Word>();
        self.end.spin = if behind == 0 && is_brief { PLUGIN_SPIN } else { Duration::ZERO };
        let end = &self.end;
        let Shared { writer: Apart((own, lengths)), reader: Apart((reader, _)), .. } = end.shared();
        let length = (self.next.addr() - end.words().addr()) / size_of::<Word>();
        lengths[end.slot()].store(length, Relaxed);
        end.announce(own, reader);
        if !end.await_chunks((end.chunk + 1).saturating_sub(behind), own, reader).unwrap_or(false) {
            (self.on_host_gone)();
        }
        self.end.chunk += 1;
        self.words_sent += length as u64;
        (self.next, self.limit) = (self.end.words(), self.end.words().wrapping_add(CHUNK_WORDS));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::{Allowance, Message, Question, Watch};

    #[test]
    fn every_word_and_every_reply_arrives_and_the_reader_sees_the_writer_go() {
        let path = std::env::temp_dir().join(format!("pmu-link-{}", std::process::id()));
        let file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        let (near, far) = UnixStream::pair().unwrap();
        let mut reader = Reader::create(&file, near).unwrap();
        let reply = |number: u32| {
            let allowance = Allowance { instructions: number.into(), ..Allowance::UNLIMITED };
            Reply::Run { watch: Watch::Accesses, allowance, has_short_blocks: false }
        };
        const WORDS: u32 = 3_000_000;
        let writer = std::thread::spawn(move || {
            let mut writer = Writer::open(&file, far, || panic!("the reader has gone")).unwrap();
            for number in 0..WORDS {
                writer.tell(&[Word::ran(number)]);
                if !(1000..WORDS - 1000).contains(&number) {
                    let question = Message::Question(Question::Pause(number));
                    assert_eq!(writer.ask(&question.to_words()), reply(number));
                }
            }
        });
        let mut expected = 0;
        while let Some(mut words) = reader.chunk().unwrap() {
            let mut answer = None;
            while let Some(message) = Message::take(&mut words) {
                if let Message::Question(Question::Pause(number)) = message {
                    answer = Some(reply(number));
                } else {
                    assert_eq!(message, Message::Ran(expected));
                    expected += 1;
                }
            }
            reader.finish_chunk(answer);
        }
        writer.join().unwrap();
        assert_eq!(expected, WORDS);
    }
}
