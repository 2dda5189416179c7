//! Replaying chains, and making new ones from what the hot loop does between them.

use super::hot_loop::{Halt, LoopState, NONE};
use super::returns::Returns;
use super::{Event, Sink};
use crate::code::{CHAIN_BYTES, Cache, ChainEnd, ChainKey, Route, Run, Setting};

/// A chain has the packets that begin in so many bytes, so that the longest TIP still ends inside it.
const REACH: usize = CHAIN_BYTES - 8;

/// What the fast path works with.
pub(super) struct Follower<'a, 'b> {
    pub(super) state: &'a mut LoopState,
    pub(super) bytes: &'a [u8],
    pub(super) cache: &'a mut Cache<'b>,
    pub(super) setting: &'a Setting,
    pub(super) returns: &'a mut Returns,
}

impl Follower<'_, '_> {
    /// Goes on by chains or by routes until the hot loop halts for what cannot be dealt with here.
    pub(super) fn run<S: Sink>(&mut self, sink: &mut S) -> Halt {
        // The instructions of a chain may be too far apart to be listed, and without a list it is slower.
        if S::READS_ADDRESSES {
            return self.follow_routes(usize::MAX, sink);
        }
        loop {
            let (pause, mut wanted) = (self.cache.routes.chains.pause, None);
            if pause == 0 && self.state.outcomes == NONE {
                let (hits, missed) = self.replay(sink);
                wanted = missed.filter(|key| self.cache.routes.chains.miss(key, hits));
            }
            let start = self.state.at;
            let halt = match wanted {
                Some(key) => self.record(key, sink),
                None => self.follow_routes(start + pause.max(REACH), sink),
            };
            let pause = &mut self.cache.routes.chains.pause;
            *pause = pause.saturating_sub(self.state.at - start);
            if halt != Halt::Limit {
                return halt;
            }
        }
    }

    /// Runs the hot loop on the packets that begin before `limit`, and gives it the rows and routes that it lacks.
    fn follow_routes(&mut self, limit: usize, sink: &mut impl Sink) -> Halt {
        let Self { state, bytes, cache, setting, returns } = self;
        loop {
            match state.run(bytes, limit, cache, setting, returns, sink) {
                Halt::NoRow(address) => state.row = cache.routes.row_at(address, &mut cache.blocks),
                Halt::NoRoute if !cache.is_full() => {
                    let LoopState { row, outcomes, previous, .. } = **state;
                    state.row = cache.routes.provide(row, outcomes, previous, &mut cache.blocks);
                }
                halt => return halt,
            }
        }
    }

    /// Follows chains. It gives their number, and the key that had none, unless the bytes have run out.
    #[inline(never)]
    fn replay(&mut self, sink: &mut impl Sink) -> (u32, Option<ChainKey>) {
        let (state, routes) = (&mut *self.state, &self.cache.routes);
        let (mut start, mut hits) = (routes.start_of(state.row), 0u32);
        // A chain is reported only once the next is found, so that the sink works while that is loaded.
        let mut unreported = None;
        let mut report = |chain: Option<_>| {
            if let Some(chain) = chain {
                sink.run(Run::of_chain(chain, self.cache, self.setting));
            }
        };
        let missed = loop {
            let Some(&bytes) = self.bytes.get(state.at..).and_then(<[u8]>::first_chunk) else {
                break None;
            };
            let key = ChainKey { bytes, last_ip: state.last_ip, start };
            let Some(chain) = routes.chains.find(&key).filter(|it| self.returns.apply(&it.stack))
            else {
                break Some(key);
            };
            let ChainEnd { last_ip, row, block, at, last_at } = chain.end;
            (state.last_at, state.at) =
                (state.at + usize::from(last_at), state.at + usize::from(at));
            (state.last_ip, state.row, start) = (last_ip, row, block);
            hits = hits.wrapping_add(1);
            report(unreported.replace(chain));
        };
        report(unreported);
        (hits, missed)
    }

    /// Follows the routes of a key, and keeps them as a chain if nothing but its bytes has decided them.
    #[inline(never)]
    fn record(&mut self, key: ChainKey, sink: &mut impl Sink) -> Halt {
        let (start, before) = (self.state.at, self.returns.top());
        let mut recorder = Recorder { sink, routes: Vec::with_capacity(CHAIN_BYTES) };
        let halt = self.follow_routes(start + REACH, &mut recorder);
        let LoopState { row, last_ip, at, last_at, .. } = *self.state;
        if halt == Halt::Limit
            && at - start <= CHAIN_BYTES
            && !recorder.routes.is_empty()
            && let Some(stack) = self.returns.change_since(before, &recorder.routes)
        {
            let (routes, [at, last_at]) =
                (&mut self.cache.routes, [at, last_at].map(|it| (it - start) as u8));
            let end = ChainEnd { last_ip, row, block: routes.start_of(row), at, last_at };
            routes.chains.add(key, &recorder.routes, &routes.lists, stack, end);
        }
        halt
    }
}

/// Notes the routes on their way to a sink.
struct Recorder<'a, S> {
    sink: &'a mut S,
    routes: Vec<Route>,
}

impl<S: Sink> Sink for Recorder<'_, S> {
    fn run(&mut self, run: Run<'_>) {
        self.routes.extend(run.route());
        self.sink.run(run);
    }

    fn event(&mut self, event: &Event) {
        self.sink.event(event);
    }
}
