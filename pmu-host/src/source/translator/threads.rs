//! Moving the threads of one address space into translated code and out of it.

use super::arena::{Arena, Stream, local};
use super::assembler::{Cause, Next, Point, members};
use super::cache::Cache;
use super::log::{Ending, Entries, Known, Reader};
use super::undo::Rewinder;
use super::{Program, Watched};
use crate::job::Error;
use crate::os::linux::{System, ThreadState};
use crate::sys::registers::{NO_SYSCALL, Registers};
use foldhash::HashMap;
use pmu_trace::Thread;
use std::ops::Range;

/// With more threads than this their logs get shorter, down to a sixteenth, so that they take little memory.
const FEW_THREADS: usize = 4;
const SHORTEST_LOG: usize = 16;

/// What became of a thread that translated code has stopped.
pub(crate) enum Trap {
    /// It can go on in translated code.
    Handled,
    /// The same, and [`Translator::retire_full_log`] must follow. It need not wait for that.
    HasFullLog,
    /// It has left, for an instruction that has to be stepped.
    Left,
}

/// The entries of a log that have not been retired.
#[derive(Clone, Copy)]
struct Unread {
    log: usize,
    /// The index in each stream of the first.
    starts: [i64; 3],
}

struct PerThread {
    thread: Thread,
    unread: Unread,
    /// The other log, if it is full, and where its last block led.
    full: Option<(Unread, u64)>,
    /// While it is in translated code, the program's own GS base.
    gs_base: Option<u64>,
    known: Known,
}

pub(crate) struct Translator {
    cache: Cache,
    threads: HashMap<u32, PerThread>,
    /// The first log of each pair that has been used, and is free again.
    spare_logs: Vec<usize>,
}

impl Translator {
    pub(crate) fn new(arena: Arena, watched: Watched) -> Self {
        Self {
            cache: Cache::new(arena, watched),
            threads: HashMap::default(),
            spare_logs: Vec::new(),
        }
    }

    pub(crate) fn arena(&mut self) -> &mut Arena {
        &mut self.cache.arena
    }

    /// Gives a thread its logs, unless it has them. Returns `false` if the arena has to grow first.
    pub(crate) fn admit(&mut self, thread: Thread) -> bool {
        if self.threads.contains_key(&thread.tid) {
            return true;
        } else if self.threads.len() == self.cache.arena.threads() {
            return false;
        }
        let log = self.spare_logs.pop().unwrap_or(2 * self.threads.len());
        let unread = empty(&self.cache.arena, log, self.threads.len());
        let new = PerThread { thread, unread, full: None, gs_base: None, known: Known::default() };
        self.threads.insert(thread.tid, new);
        true
    }

    /// A thread has ended, or has gone to another address space. If it was killed in translated code with no
    /// last stop, all but its last block is retired.
    pub(crate) fn remove(&mut self, tid: u32, system: &mut System<'_>) -> Result<(), Error> {
        let retired = self.catch_up(tid, system);
        self.spare_logs.extend(self.threads.remove(&tid).map(|it| it.unread.log & !1));
        retired
    }

    /// The threads that are in translated code.
    pub(crate) fn inside(&self) -> impl Iterator<Item = u32> {
        self.threads.iter().filter(|(_, it)| it.gs_base.is_some()).map(|(tid, _)| *tid)
    }

    /// If so, no thread can enter until it has been [`cleared`](Self::cleared).
    pub(crate) fn is_full(&self) -> bool {
        self.cache.is_full()
    }

    /// Forgets every translation. No thread may be [`inside`](Self::inside).
    pub(crate) fn cleared(mut self) -> Self {
        self.threads.values_mut().for_each(|it| it.known = Known::default());
        Self { cache: self.cache.cleared(), ..self }
    }

    /// Takes the translations of some addresses out of use. Returns whether there were any.
    pub(crate) fn invalidate(&mut self, addresses: Range<u64>) -> bool {
        self.cache.invalidate(addresses)
    }

    /// Changes an admitted thread's native registers to those of the same state in translated code. Returns
    /// `false`, and changes nothing, if its next instruction has to be stepped.
    pub(crate) fn enter(
        &mut self,
        tid: u32,
        registers: &mut Registers,
        program: &mut dyn Program,
    ) -> bool {
        self.enter_after(Cause::Branch, tid, registers, program)
    }

    /// Gives a stopped thread its native registers, and retires all that it has run.
    pub(crate) fn leave(
        &mut self,
        tid: u32,
        registers: &mut Registers,
        program: &dyn Program,
        system: &mut System<'_>,
    ) -> Result<(), Error> {
        let point = self.recover(tid, registers)?;
        self.retire_all(tid, point, registers, program, system)
    }

    /// Deals with a thread that has run an INT3 of the translator's.
    pub(crate) fn on_trap(
        &mut self,
        tid: u32,
        registers: &mut Registers,
        program: &mut dyn Program,
        system: &mut System<'_>,
    ) -> Result<Trap, Error> {
        registers.rip -= 1;
        let point = self.recover(tid, registers)?;
        let (native, count) = (*registers, self.threads.len());
        if point.cause == Cause::Changed {
            self.cache.invalidate(native.rip..native.rip + 1);
        }
        // The state at a sample is worked out from the thread's, so then it has to stay stopped.
        let switches_logs = point.cause == Cause::Log && !self.cache.arena.detail.old_registers;
        if point.cause == Cause::Log && !switches_logs {
            self.retire_all(tid, point, &native, program, system)?;
        } else if switches_logs && let Some(own) = self.threads.get_mut(&tid) {
            let other = empty(&self.cache.arena, own.unread.log ^ 1, count);
            own.full = Some((std::mem::replace(&mut own.unread, other), native.rip));
        }
        if point.cause != Cause::Syscall && self.enter_after(point.cause, tid, registers, program) {
            return Ok(if switches_logs { Trap::HasFullLog } else { Trap::Handled });
        }
        self.retire_full_log(tid, system)?;
        self.retire_all(tid, point, &native, program, system).map(|()| Trap::Left)
    }

    pub(crate) fn retire_full_log(
        &mut self,
        tid: u32,
        system: &mut System<'_>,
    ) -> Result<(), Error> {
        let Some(own) = self.threads.get_mut(&tid) else { return Ok(()) };
        let Some((mut unread, next_ip)) = own.full.take() else { return Ok(()) };
        let ending = Ending { retired: None, has_begun: true, next_ip };
        retire(&self.cache, own, &mut unread, Some(ending), &mut (), system)
    }

    /// Retires what the threads that are running have finished, as far as that needs no registers.
    pub(crate) fn catch_up_with_all(&mut self, system: &mut System<'_>) -> Result<(), Error> {
        let inside =
            Vec::from_iter(self.inside().filter(|_| !self.cache.arena.detail.old_registers));
        inside.into_iter().try_for_each(|tid| self.catch_up(tid, system))
    }

    fn catch_up(&mut self, tid: u32, system: &mut System<'_>) -> Result<(), Error> {
        let Some(own) = self.threads.get_mut(&tid) else { return Ok(()) };
        let mut unread = own.unread;
        retire(&self.cache, own, &mut unread, None, &mut (), system)?;
        own.unread = unread;
        Ok(())
    }

    fn enter_after(
        &mut self,
        cause: Cause,
        tid: u32,
        registers: &mut Registers,
        program: &mut dyn Program,
    ) -> bool {
        let Some(own) = self.threads.get_mut(&tid).filter(|_| !self.cache.is_full()) else {
            return false;
        };
        let Some(entry) = self.cache.entry(registers.rip, cause == Cause::Lookup, program) else {
            return false;
        };
        let log = self.cache.arena.log(own.unread.log);
        self.cache.arena.store(log + local::FS_BASE, registers.fs_base);
        own.gs_base = Some(registers.gs_base);
        (registers.rip, registers.gs_base, registers.orig_rax) = (entry, log, NO_SYSCALL);
        true
    }

    /// Changes the registers of a thread in translated code to the program's own.
    fn recover(&mut self, tid: u32, registers: &mut Registers) -> Result<Point, Error> {
        let found = self.threads.get_mut(&tid).zip(self.cache.point_at(registers.rip));
        let (own, point) = found.ok_or(Error::Overwritten)?;
        let saved =
            |offset| self.cache.arena.load::<u64>(self.cache.arena.log(own.unread.log) + offset);
        registers.rip = match point.next {
            Next::At(ip) => ip,
            Next::InRax => registers.rax,
            Next::InTarget => saved(local::TARGET),
        };
        for number in members(point.borrowed).map(|register| register.number()) {
            registers.set(number, saved(8 * number as u64));
        }
        if point.follows_syscall {
            registers.rcx = registers.rip;
        }
        registers.gs_base = own.gs_base.take().unwrap_or_default();
        Ok(point)
    }

    /// Retires and empties the log of a thread that has stopped at `point`, and has these native registers.
    fn retire_all(
        &mut self,
        tid: u32,
        point: Point,
        registers: &Registers,
        program: &dyn Program,
        system: &mut System<'_>,
    ) -> Result<(), Error> {
        let (count, Cache { arena, blocks, .. }) = (self.threads.len(), &self.cache);
        let Some(own) = self.threads.get_mut(&tid) else { return Ok(()) };
        let (mut unread, numbers) = (own.unread, entries(arena, own.unread)?.numbers);
        let last = numbers.last().and_then(|&number| blocks.get(number as usize));
        let retired = point
            .retired
            .map(usize::from)
            .zip(last)
            .filter(|(count, it)| *count < it.block().len());
        let (retired, has_begun) =
            (retired.map(|it| it.0), point.retired.is_none() || point.has_begun);
        // The thread may have stopped before it could log the registers from after the block.
        if let Some(last) = last.filter(|_| point.retired.is_some() && point.has_begun) {
            let end = cursor(arena, unread, Stream::Data)?;
            for (register, index) in last.kind.logged_registers().iter().rev().zip(1..) {
                let place = address_in(arena, unread.log, Stream::Data, end - index);
                arena.store(place, registers.general()[register.number()]);
            }
        }
        let words = rest_of(arena, unread, Stream::Undo);
        let mut rewinder = Rewinder {
            program,
            now: registers,
            blocks,
            numbers,
            words,
            retired: 0,
            of_last: retired,
        };
        let state: &mut dyn ThreadState =
            if arena.detail.old_registers { &mut rewinder } else { &mut () };
        let ending = Ending { retired, has_begun, next_ip: registers.rip };
        let result = retire(&self.cache, own, &mut unread, Some(ending), state, system);
        own.unread = empty(arena, unread.log, count);
        result
    }
}

/// Empties a log, for one of so many `threads`.
fn empty(arena: &Arena, log: usize, threads: usize) -> Unread {
    let shrinks = !arena.detail.old_registers;
    let divisor = if shrinks { threads.div_ceil(FEW_THREADS).clamp(1, SHORTEST_LOG) } else { 1 };
    let starts = Stream::ALL.map(|stream| {
        let start = -((stream.length(arena.detail) / divisor as u64) as i64);
        arena.store(arena.log(log) + stream.cursor(), start as u64);
        start
    });
    Unread { log, starts }
}

fn address_in(arena: &Arena, log: usize, stream: Stream, index: i64) -> u64 {
    (arena.log(log) + stream.end(arena.detail))
        .wrapping_add_signed(index * stream.entry_bytes() as i64)
}

fn cursor(arena: &Arena, unread: Unread, stream: Stream) -> Result<i64, Error> {
    let cursor = arena.load::<u64>(arena.log(unread.log) + stream.cursor()) as i64;
    let is_possible = (unread.starts[stream as usize]..=Stream::SLACK as i64).contains(&cursor);
    is_possible.then_some(cursor).ok_or(Error::Overwritten)
}

/// All that a stream has room for, from its first unread entry on.
fn rest_of<T: super::arena::Plain>(arena: &Arena, unread: Unread, stream: Stream) -> &[T] {
    let start = unread.starts[stream as usize];
    arena.entries(
        address_in(arena, unread.log, stream, start),
        (Stream::SLACK as i64 - start) as usize,
    )
}

fn entries(arena: &Arena, unread: Unread) -> Result<Entries<'_>, Error> {
    let count = cursor(arena, unread, Stream::Blocks)? - unread.starts[Stream::Blocks as usize];
    let numbers = &rest_of(arena, unread, Stream::Blocks)[..count as usize];
    Ok(Entries { numbers, data: rest_of(arena, unread, Stream::Data) })
}

/// Retires a log, and moves `unread` past what was retired.
fn retire(
    cache: &Cache,
    own: &mut PerThread,
    unread: &mut Unread,
    ending: Option<Ending>,
    state: &mut dyn ThreadState,
    system: &mut System<'_>,
) -> Result<(), Error> {
    let mut rest = entries(&cache.arena, *unread)?;
    let (numbers, data) = (rest.numbers.len(), rest.data.len());
    if numbers > usize::from(ending.is_none()) {
        system.kernel.switch_to(own.thread)?;
        system.kernel.check_name()?;
        Reader { blocks: &cache.blocks, known: &mut own.known, system, state }
            .retire(&mut rest, ending)?;
    }
    unread.starts[Stream::Blocks as usize] += (numbers - rest.numbers.len()) as i64;
    unread.starts[Stream::Data as usize] += (data - rest.data.len()) as i64;
    Ok(())
}
