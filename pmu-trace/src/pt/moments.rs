//! Finding the positions in a trace that correspond to the time stamps of sideband records.

use super::packet::{Packet, Reader, Visitor};
use super::sideband::Moment;
use super::{Clock, Error, Options, Stream, TraceFile};
use crate::ReadError;
use std::collections::{BTreeMap, BTreeSet};

/// For each moment, the position of the first packet after it. Those after the stream are left out.
pub(super) fn positions(
    file: &TraceFile,
    stream: Stream,
    options: &Options,
    moments: BTreeSet<Moment>,
) -> Result<BTreeMap<Moment, u64>, ReadError> {
    if !file.sideband.is_timed {
        let chunks = file.sideband.streams.get(&stream).map_or(&[][..], |facts| &facts.chunks);
        let position =
            |moment| chunks.get(chunks.partition_point(|&(of, _)| of < moment)).map(|it| it.1);
        return Ok(moments
            .into_iter()
            .filter_map(|moment| Some((moment, position(moment)?)))
            .collect());
    }

    let mut search =
        Search { file, clock: Clock::new(options), sought: moments, found: BTreeMap::new() };
    let mut reader = Reader::new(options);
    let mut pieces = file.pieces(stream, 1 << 18);
    while !search.sought.is_empty()
        && let Some(piece) = pieces.next().transpose()?
    {
        if piece.follows_loss {
            reader.lose(piece.position, &mut search);
        }
        reader.feed(piece.position, &piece.bytes, &mut search);
    }
    Ok(search.found)
}

struct Search<'a> {
    file: &'a TraceFile,
    clock: Clock,
    sought: BTreeSet<Moment>,
    found: BTreeMap<Moment, u64>,
}

impl Visitor for Search<'_> {
    #[inline]
    fn packet(&mut self, position: u64, packet: Result<Packet, Error>) {
        let Ok(packet) = packet else { return self.clock.interrupt() };
        let before = self.clock.now();
        self.clock.advance(&packet);
        if self.clock.now() != before
            && let Some(time) = self.clock.now().and_then(|tsc| self.file.nanoseconds(tsc))
        {
            while let Some(&moment) = self.sought.first().filter(|&&moment| moment <= time) {
                self.sought.pop_first();
                self.found.insert(moment, position);
            }
        }
    }

    fn loss(&mut self, _: u64) {
        self.clock.interrupt();
    }
}
