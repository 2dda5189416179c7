//! The writing end of a thread's ring. These few instructions are all that a block costs.

use super::plugin;
use crate::mapping::mmap;
use crate::qemu::fail;
use crate::user::channel::{RING_ACCESSES, RING_WORDS, RINGS, Ring, Shared};
use crate::user::message::{Mark, Message, Word};
use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::mem::MaybeUninit;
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

/// A thread's ring.
#[derive(Clone, Copy)]
pub(super) struct Writer {
    ring: &'static Ring,
    number: usize,
}

/// The rings of QEMU's virtual CPUs, of which each thread has one.
static OF_VCPU: [AtomicPtr<Ring>; RINGS] = [const { AtomicPtr::new(NO_RING) }; RINGS];

/// It is always full, so a thread with no ring is found by the check for room.
static mut EMPTY: MaybeUninit<Ring> = MaybeUninit::zeroed();
const NO_RING: *mut Ring = (&raw mut EMPTY).cast();

/// Translated code has the address of the progress built in, and a child of fork inherits that
/// code. So a process's first thread reaches its ring here, where the child maps its own.
static mut FIRST: MaybeUninit<Ring> = MaybeUninit::zeroed();
const FIRST_RING: *mut Ring = (&raw mut FIRST).cast();

const WORDS_AHEAD: usize = 256;

thread_local! {
    /// Translation is not told its virtual CPU.
    static THIS_THREAD: Cell<Option<Writer>> = const { Cell::new(None) };
}

pub(super) fn progress_address() -> *mut u64 {
    // SAFETY: this only computes an address within the static.
    unsafe { (&raw mut (*FIRST_RING).header.progress).cast() }
}

impl Writer {
    /// The calling thread's writer, which is given a ring if it has none.
    pub(super) fn of_this_thread() -> Self {
        THIS_THREAD.get().unwrap_or_else(|| Self::free().start(true))
    }

    /// Makes the calling thread's ring that of its virtual CPU.
    pub(super) fn adopt(vcpu: c_uint) -> Self {
        let Some(place) = OF_VCPU.get(vcpu as usize) else {
            fail(&format!("more than {RINGS} threads are alive at once"))
        };
        let writer = Self::of_this_thread();
        place.store(ptr::from_ref(writer.ring).cast_mut(), Relaxed);
        writer
    }

    /// Gives the one thread of a new process a ring. After an exec it goes on in the `inherited`
    /// one.
    pub(super) fn start_process(inherited: Option<usize>, is_child: bool) {
        OF_VCPU.iter().for_each(|place| place.store(NO_RING, Relaxed));
        inherited
            .and_then(Self::numbered)
            .unwrap_or_else(Self::free)
            .counting_hazards()
            .start(is_child);
    }

    /// The same ring, mapped to where translated code counts hazards.
    fn counting_hazards(self) -> Self {
        const MAY_MOVE_TO_FIXED: c_int = 3;
        let ring = ptr::from_ref(&plugin().shared.rings[self.number]).cast_mut().cast();
        // SAFETY: both are whole pages, and no other thread is there to use the static. An old
        // length of 0 maps the shared pages a second time.
        check(unsafe { mremap(ring, 0, size_of::<Ring>(), MAY_MOVE_TO_FIXED, FIRST_RING) });
        // SAFETY: the static now is a ring, which holds only atomics.
        Self { ring: unsafe { &*FIRST_RING }, ..self }
    }

    /// Says whether a process's only thread goes on counting hazards. A new thread may run the code
    /// that does so for a moment, and must not disturb this one's progress.
    pub(super) fn count_hazards(self, vcpu: c_uint, counts: bool) {
        const READ_WRITE: c_int = 3;
        const PRIVATE_FIXED_ANONYMOUS: c_int = 0x32;
        let plain = Self { ring: &plugin().shared.rings[self.number], ..self };
        THIS_THREAD.set(Some(if counts { self.counting_hazards() } else { plain }));
        Self::adopt(vcpu);
        if !counts {
            let (first, size) = (FIRST_RING.cast(), size_of::<Ring>());
            // SAFETY: the static is whole pages, to which no writer leads any more.
            check(unsafe { mmap(first, size, READ_WRITE, PRIVATE_FIXED_ANONYMOUS, -1, 0) });
        }
    }

    fn start(self, is_child: bool) -> Self {
        THIS_THREAD.set(Some(self));
        self.send(&Message::Start { pid: std::process::id(), tid: gettid() as u32, is_child });
        self
    }

    /// The thread ends, and its virtual CPU's number may go to another.
    pub(super) fn finish(self, vcpu: c_uint) {
        self.send(&Message::Exit);
        OF_VCPU[vcpu as usize % RINGS].store(NO_RING, Relaxed);
        THIS_THREAD.set(None);
    }

    pub(super) fn ring_number(self) -> usize {
        self.number
    }

    /// Says that the calling thread is about to run a block.
    #[inline(always)]
    pub(super) fn enter(vcpu: c_uint, block: Word) {
        #[cold]
        #[inline(never)]
        extern "C" fn when_full(vcpu: c_uint, block: Word) {
            Writer::adopt(vcpu).wait_for_room(1);
            Writer::enter(vcpu, block);
        }
        let Ring { header, words, .. } = ring_of(vcpu);
        let head = header.head.load(Relaxed);
        if head >= header.limit.load(Relaxed) {
            return when_full(vcpu, block);
        }
        put(&words[head as usize % RING_WORDS], block.at(header.progress.load(Relaxed)));
        header.head.store(head + 1, Release);
    }

    /// Reports an access by the calling thread, which with that may have passed a hazard.
    #[inline(always)]
    pub(super) fn access<const IS_HAZARD: bool>(vcpu: c_uint, access: u64) {
        #[cold]
        #[inline(never)]
        extern "C" fn when_full<const IS_HAZARD: bool>(vcpu: c_uint, access: u64) {
            Writer::adopt(vcpu).wait_for_room_for_access();
            Writer::access::<IS_HAZARD>(vcpu, access);
        }
        let Ring { header, accesses, .. } = ring_of(vcpu);
        let progress = header.progress.load(Relaxed);
        if progress as u16 == header.access_limit.load(Relaxed) {
            return when_full::<IS_HAZARD>(vcpu, access);
        }
        put(&accesses[progress as usize % RING_ACCESSES], access);
        let step = 1 + u64::from(IS_HAZARD) * Mark::HAZARD;
        header.progress.store(progress.wrapping_add(step), Release);
    }

    pub(super) fn send(self, message: &Message) {
        let (header, body) = (&self.ring.header, message.encode());
        // The reader takes a message in one piece, so it must not straddle the ring's end.
        self.wait_for_room(2 * body.len() + 3);
        let head = header.head.load(Relaxed);
        let to_end = RING_WORDS - head as usize % RING_WORDS;
        let first = Word(Word::new(body.len() as u32, true).at(header.progress.load(Relaxed)));
        let filler =
            std::iter::repeat_n(Word::new(0, true), if to_end <= body.len() { to_end } else { 0 });
        let words = filler.chain([first]).chain(body.iter().copied());
        let put = |(at, Word(word))| self.ring.words[at as usize % RING_WORDS].store(word, Relaxed);
        let written = (head..).zip(words).map(put).count();
        header.head.store(head + written as u64, Release);
    }

    pub(super) fn wait_until_read(self) {
        self.wait_for_room(RING_WORDS);
    }

    fn wait_for_room(self, words: usize) {
        let header = &self.ring.header;
        let needed = header.head.load(Relaxed) + words as u64;
        let limit = || Some(header.tail.0.load(Acquire) + RING_WORDS as u64);
        header
            .limit
            .store(wait_for(|| limit().filter(|it| needed <= *it)).unwrap_or(u64::MAX), Relaxed);
    }

    fn wait_for_room_for_access(self) {
        let header = &self.ring.header;
        let head = header.progress.load(Relaxed) as u16;
        let limit = || Some(header.access_tail.load(Acquire).wrapping_sub(1));
        let limit = wait_for(|| limit().filter(|it| head != *it));
        header.access_limit.store(limit.unwrap_or(head.wrapping_sub(1)), Relaxed);
    }

    fn numbered(number: usize) -> Option<Self> {
        Some(Self { ring: plugin().shared.rings.get(number)?, number })
    }

    fn free() -> Self {
        let Shared { control, rings } = plugin().shared;
        // The rings of threads that have ended come free once they have been read.
        for _ in 0..2000 {
            let is_free = |writer: &Self| !writer.ring.header.is_taken.swap(true, AcqRel);
            if let Some(writer) = (0..).map_while(Self::numbered).find(is_free) {
                control.rings_used.fetch_max(writer.number as u32 + 1, Release);
                return writer;
            }
            if control.closed.load(Relaxed) {
                // Nobody reads, so any ring will do.
                return Self { ring: &rings[0], number: 0 };
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        fail(&format!("more than {RINGS} threads are alive at once"))
    }
}

fn check(mapped: *mut c_void) {
    if mapped != FIRST_RING.cast() {
        fail("cannot map a ring");
    }
}

#[inline(always)]
fn ring_of(vcpu: c_uint) -> &'static Ring {
    // SAFETY: each pointer leads to a ring that is never unmapped, or to zeros, which are one.
    unsafe { &*OF_VCPU[vcpu as usize % RINGS].load(Relaxed) }
}

#[inline(always)]
fn put(place: &AtomicU64, word: u64) {
    place.store(word, Relaxed);
    // The reader's core still has the lines ahead, and a store to them would wait.
    // SAFETY: a prefetch has no effect but on speed.
    unsafe {
        std::arch::asm!(
            "prefetchw [{} + {}]", in(reg) place, const 8 * WORDS_AHEAD,
            options(nostack, readonly, preserves_flags),
        )
    };
}

/// Naps until the reader has made `room`. There is none to wait for once nobody reads.
fn wait_for<T>(room: impl Fn() -> Option<T>) -> Option<T> {
    let control = &plugin().shared.control;
    for nap in 1u64.. {
        if nap % 1024 == 0 && kill(control.reader_pid.load(Relaxed) as c_int, 0) != 0 {
            control.closed.store(true, Relaxed);
        }
        if control.closed.load(Relaxed) {
            break;
        } else if let found @ Some(_) = room() {
            return found;
        }
        std::thread::sleep(Duration::from_micros(20));
    }
    None
}
