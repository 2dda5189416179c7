//! Tells boots apart, and counts the records that are missing from them.

use super::frames::Frames;
use super::payload::Payload;
use crate::error::ReadError;
use std::collections::BTreeMap;

const MOST_BOOTS: usize = 4096;
/// The oldest gaps are given up, since no record is that late.
const MOST_GAPS: usize = 1024;
/// Record 0 is no later than this, unless it is another boot's.
const LATEST_START: u64 = 64;

/// A log's records, each with its boot.
pub(super) struct Sequence {
    pub(super) frames: Frames,
    /// How many boots have begun.
    boots: usize,
    tag: u16,
    /// One above the highest number so far.
    next: u64,
    /// The ranges of numbers below it that have not come.
    gaps: BTreeMap<u64, u64>,
    pub(super) lost: u64,
    previous: Vec<u8>,
}

impl Sequence {
    pub(super) const fn new(frames: Frames) -> Self {
        Self {
            frames,
            boots: 0,
            tag: 0,
            next: 0,
            gaps: BTreeMap::new(),
            lost: 0,
            previous: Vec::new(),
        }
    }

    /// The next record's boot, its kind and its fields.
    pub(super) fn next(&mut self) -> Result<Option<(usize, u64, Payload<'_>)>, ReadError> {
        loop {
            if self.previous.is_empty() {
                self.frames.first()?;
            } else if !self.frames.advance()? {
                return Ok(None);
            }
            // A console may show a line twice.
            let payload = Some(&self.frames.payload).filter(|&it| *it != self.previous);
            if let Some((tag, [number, _], _)) = payload.and_then(|it| Payload::new(it)) {
                self.count(tag, number)?;
                break;
            }
        }
        std::mem::swap(&mut self.previous, &mut self.frames.payload);
        Ok(Payload::new(&self.previous)
            .map(|(_, [_, kind], fields)| (self.boots - 1, kind, fields)))
    }

    fn count(&mut self, tag: u16, number: u64) -> Result<(), ReadError> {
        let is_same =
            self.boots > 0 && tag == self.tag && (number > 0 || self.next <= LATEST_START);
        if is_same && number < self.next && self.fill(number) {
            return Ok(());
        }
        if !is_same || number < self.next {
            (self.boots, self.tag, self.next, self.gaps) =
                (self.boots + 1, tag, 0, BTreeMap::new());
            if self.boots > MOST_BOOTS {
                return Err(ReadError::Unsupported("it is past the limit of 4,096 boots"));
            }
        }
        if number > self.next {
            self.gaps.insert(self.next, number);
            self.lost = self.lost.saturating_add(number - self.next);
        }
        if self.gaps.len() > MOST_GAPS {
            self.gaps.pop_first();
        }
        self.next = number.saturating_add(1);
        Ok(())
    }

    /// Says whether the number was missing.
    fn fill(&mut self, number: u64) -> bool {
        let gap = self.gaps.range(..=number).next_back().filter(|(_, end)| number < **end);
        let Some((&start, &end)) = gap else { return false };
        self.gaps.remove(&start);
        self.gaps.extend([(start, number), (number + 1, end)].into_iter().filter(|it| it.0 < it.1));
        self.lost = self.lost.saturating_sub(1);
        true
    }
}
