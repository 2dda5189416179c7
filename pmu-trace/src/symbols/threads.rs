//! What each thread is called, and when a process can be forgotten.

use crate::record::{Record, Thread, What};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::sync::Arc;

/// A thread is still sampled for a moment after its end has been recorded, so this many are kept.
const ENDED_THREADS: usize = 1024;

#[derive(Default)]
pub(super) struct Threads {
    by_tid: HashMap<u32, Known>,
    /// How many of those each process has.
    counts: HashMap<u32, usize>,
    /// Oldest first.
    ended: VecDeque<u32>,
}

struct Known {
    pid: u32,
    name: Option<Arc<str>>,
    has_ended: bool,
}

impl Threads {
    /// Takes the next record, and gives any process whose last thread has been forgotten.
    pub(super) fn add(&mut self, &Record { thread, ref what, .. }: &Record) -> Option<u32> {
        let name = match what {
            What::Exec(name) | What::Name(name) => Some(name.to_string_lossy().into()),
            What::Fork(parent) => self.name_of(parent.tid),
            What::Exit => return self.end(thread.tid),
            _ => return None,
        };
        *self.counts.entry(thread.pid).or_default() += 1;
        let known = Known { pid: thread.pid, name, has_ended: false };
        let earlier = self.by_tid.insert(thread.tid, known)?;
        self.forget(&earlier)
    }

    pub(super) fn name(&self, thread: Thread) -> Arc<str> {
        let name = self.name_of(thread.tid).or_else(|| self.name_of(thread.pid));
        name.unwrap_or_else(|| match thread.tid as i32 {
            0 => "swapper".into(),
            tid => format!(":{tid}").into(),
        })
    }

    fn name_of(&self, tid: u32) -> Option<Arc<str>> {
        self.by_tid.get(&tid)?.name.clone()
    }

    fn end(&mut self, tid: u32) -> Option<u32> {
        self.by_tid.get_mut(&tid)?.has_ended = true;
        self.ended.push_back(tid);
        let is_full = self.ended.len() > ENDED_THREADS;
        let oldest = self.ended.pop_front_if(|_| is_full)?;
        // Linux may have reused its id for a new thread since.
        self.by_tid.get(&oldest).filter(|known| known.has_ended)?;
        let known = self.by_tid.remove(&oldest)?;
        self.forget(&known)
    }

    fn forget(&mut self, &Known { pid, .. }: &Known) -> Option<u32> {
        let count = self.counts.get_mut(&pid)?;
        *count -= 1;
        (*count == 0).then(|| self.counts.remove(&pid)).map(|_| pid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_goes_only_long_after_its_last_thread() {
        let mut threads = Threads::default();
        let mut add =
            |pid, tid, what| threads.add(&Record { time: 0, thread: Thread { pid, tid }, what });
        let (first, fork) = (Thread { pid: 1, tid: 1 }, What::Fork);
        let early = [(1, 1, What::Exec("x".into())), (1, 2, fork(first)), (1, 1, What::Exit)];
        let others = (10..12 + ENDED_THREADS as u32)
            .flat_map(|id| [(id, id, fork(first)), (id, id, What::Exit)]);
        let gone =
            early.into_iter().chain(others).filter_map(|(pid, tid, what)| add(pid, tid, what));
        assert_eq!(gone.collect::<Vec<_>>(), [10, 11]);
        assert_eq!(&*threads.name(Thread { pid: 1, tid: 2 }), "x");
        assert_eq!(threads.by_tid.len(), 1 + ENDED_THREADS);
    }
}
