//! The writing end of a thread's ring. These few instructions are all that a block costs.

use super::{fail, plugin};
use crate::channel::{Header, RING_WORDS, RINGS, Ring};
use crate::message::{Message, Word};
use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::time::Duration;

unsafe extern "C" {
    fn mremap(
        old: *mut c_void,
        old_length: usize,
        new_length: usize,
        flags: c_int,
        ...
    ) -> *mut c_void;
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    safe fn gettid() -> c_int;
}

/// The ring of one of QEMU's virtual CPUs, of which each thread has one.
pub(super) struct Writer {
    header: AtomicPtr<Header>,
    words: AtomicPtr<AtomicU64>,
}

static WRITERS: [Writer; RINGS] = [const {
    Writer { header: AtomicPtr::new(ptr::null_mut()), words: AtomicPtr::new(ptr::null_mut()) }
}; RINGS];

const WORDS_AHEAD: u64 = 256;
const NO_RING: (*mut Header, *mut AtomicU64) = (ptr::null_mut(), ptr::null_mut());

thread_local! {
    static THIS_THREAD: Cell<(*mut Header, *mut AtomicU64)> = const { Cell::new(NO_RING) };
}

/// Translated code has the address of the progress built in, and a child of fork inherits that
/// code. So a process's first thread reaches its header here, where the child maps its own.
static mut FIRST_HEADER: std::mem::MaybeUninit<Header> = std::mem::MaybeUninit::zeroed();

pub(super) fn progress_address() -> *mut u64 {
    // SAFETY: this only computes an address within the static.
    unsafe { (&raw mut (*(&raw mut FIRST_HEADER).cast::<Header>()).progress).cast() }
}

impl Writer {
    /// The calling thread's writer, which must have a ring.
    #[inline(always)]
    pub(super) fn of(vcpu: c_uint) -> &'static Self {
        &WRITERS[vcpu as usize % RINGS]
    }

    #[inline(always)]
    pub(super) fn has_ring(&self) -> bool {
        !self.header.load(Relaxed).is_null()
    }

    /// The calling thread's writer, which is given a ring if it has none. Translation is not told
    /// its virtual CPU, so this keeps its own copy.
    pub(super) fn of_this_thread() -> Self {
        let (header, words) = THIS_THREAD.get();
        let writer = Self { header: header.into(), words: words.into() };
        if !writer.has_ring() {
            writer.attach(free_ring(), false, true);
        }
        writer
    }

    /// Makes the calling thread's ring that of its virtual CPU.
    pub(super) fn adopt(vcpu: c_uint) -> &'static Self {
        let writer = Self::of(vcpu);
        if vcpu as usize >= RINGS {
            fail(&format!("more than {RINGS} threads are alive at once"));
        } else if !writer.has_ring() {
            let Self { header, words } = Self::of_this_thread();
            writer.words.store(words.into_inner(), Relaxed);
            writer.header.store(header.into_inner(), Relaxed);
        }
        writer
    }

    /// Gives the one thread of a new process a ring. After an exec it goes on in the `inherited`
    /// one.
    pub(super) fn start_process(vcpu: c_uint, inherited: Option<usize>, is_child: bool) {
        WRITERS.iter().for_each(|writer| writer.header.store(ptr::null_mut(), Relaxed));
        let ring = inherited.and_then(|number| plugin().shared.rings.get(number));
        Self::of(vcpu).attach(ring.unwrap_or_else(free_ring), true, is_child);
    }

    fn attach(&self, ring: &'static Ring, is_first: bool, is_child: bool) {
        const MAY_MOVE_TO_FIXED: c_int = 3;
        let mut header = ptr::from_ref(&ring.header).cast_mut();
        if is_first {
            // SAFETY: both are whole pages, and the static is used only through `header`. An old
            // length of 0 maps the shared page a second time.
            header = unsafe {
                mremap(
                    header.cast(),
                    0,
                    size_of::<Header>(),
                    MAY_MOVE_TO_FIXED,
                    &raw mut FIRST_HEADER,
                )
            }
            .cast();
            if header as isize == -1 {
                fail("cannot map a ring");
            }
        }
        ring.header.last_line.store(u64::MAX, Relaxed);
        self.words.store(ring.words.as_ptr().cast_mut(), Relaxed);
        self.header.store(header, Relaxed);
        THIS_THREAD.set((header, self.words.load(Relaxed)));
        self.send(&Message::Start { pid: std::process::id(), tid: gettid() as u32, is_child });
    }

    /// The thread ends, and its virtual CPU's number may go to another.
    pub(super) fn finish(&self) {
        self.send(&Message::Exit);
        self.header.store(ptr::null_mut(), Relaxed);
        THIS_THREAD.set(NO_RING);
    }

    pub(super) fn ring_number(&self) -> usize {
        (self.words.load(Relaxed).addr() - plugin().shared.rings.as_ptr().addr())
            / size_of::<Ring>()
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: the callers have given the writer a ring, and the channel is never unmapped.
        unsafe { &*self.header.load(Relaxed) }
    }

    #[inline(always)]
    fn put(&self, position: u64, word: u64) {
        // SAFETY: as for `header`, and the index is within the ring.
        unsafe { &*self.words.load(Relaxed).add(position as usize % RING_WORDS) }
            .store(word, Relaxed);
    }

    /// Asks for a line that the reader's core still has, so that the store to it will not wait.
    #[inline(always)]
    fn claim_line(&self, position: u64) {
        let line = self.words.load(Relaxed).wrapping_add(position as usize % RING_WORDS);
        // SAFETY: a prefetch has no effect but on speed.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
        };
    }

    /// `entry` is a [`Word::Enter`] with no progress in it.
    #[inline(always)]
    pub(super) fn enter(&self, entry: u64) {
        let header = self.header();
        self.claim_line(header.head.load(Relaxed) + WORDS_AHEAD);
        self.push(header, entry | u64::from(header.progress.load(Relaxed) as u32), true);
    }

    /// An access from line `first` to line `last`. Unless it is wanted `always`, it is left out if
    /// it stays within the line of the one before.
    #[inline(always)]
    pub(super) fn access(&self, word: u64, first: u64, last: u64, always: bool) {
        let header = self.header();
        let before = header.last_line.load(Relaxed);
        header.last_line.store(last, Relaxed);
        self.push(header, word, always | (first != before) | (last != before));
    }

    /// There is always room for one word, so that the check comes last and needs no stack frame. No
    /// jump depends on `keeps`, which is hard to predict.
    #[inline(always)]
    fn push(&self, header: &Header, word: u64, keeps: bool) {
        let head = header.head.load(Relaxed);
        self.put(head, word);
        let head = head + u64::from(keeps);
        header.head.store(head, Release);
        if head >= header.limit.load(Relaxed) {
            self.wait_for_room(1);
        }
    }

    pub(super) fn send(&self, message: &Message) {
        let (header, body) = (self.header(), message.encode());
        // The reader takes a message in one piece, so it must not straddle the ring's end.
        self.wait_for_room(2 * body.len() + 3);
        let head = header.head.load(Relaxed);
        let to_end = RING_WORDS - head as usize % RING_WORDS;
        let filler = std::iter::repeat_n(
            Word::Message(0).bits(),
            if to_end <= body.len() { to_end } else { 0 },
        );
        let words = filler.chain([Word::Message(body.len()).bits()]).chain(body.iter().copied());
        let written = (head..).zip(words).map(|(position, word)| self.put(position, word)).count();
        header.head.store(head + written as u64, Release);
    }

    #[cold]
    #[inline(never)]
    extern "C" fn wait_for_room(&self, words: usize) {
        let (header, control) = (self.header(), &plugin().shared.control);
        let head = header.head.load(Relaxed);
        for nap in 1u32.. {
            let mut limit = header.tail.0.load(Acquire) + RING_WORDS as u64;
            if nap % 1024 == 0 && kill(control.reader_pid.load(Relaxed) as c_int, 0) != 0 {
                control.closed.store(true, Relaxed);
            }
            if control.closed.load(Relaxed) {
                limit = u64::MAX;
            }
            if head + words as u64 <= limit {
                return header.limit.store(limit, Relaxed);
            }
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

fn free_ring() -> &'static Ring {
    let shared = plugin().shared;
    // The rings of threads that have ended come free once they have been read.
    for _ in 0..2000 {
        if let Some((number, ring)) =
            (1..).zip(&shared.rings).find(|(_, ring)| !ring.header.is_taken.swap(true, AcqRel))
        {
            shared.control.rings_used.fetch_max(number, Release);
            return ring;
        }
        if shared.control.closed.load(Relaxed) {
            // Nobody reads, so any ring will do.
            return &shared.rings[0];
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    fail(&format!("more than {RINGS} threads are alive at once"))
}
