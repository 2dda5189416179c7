//! Finding the version of a byte, among very many.
//!
//! Code with the same extent forms a site, such as an instruction that is patched again and again.
//! Each site knows its winner at every position, so a read compares only one version for each site.

use super::Code;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

/// The priority of some code where several cover a byte. The least value wins. Each variant holds the
/// index of its code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// It was put there at this position.
    From(Reverse<u64>, Reverse<usize>),
    /// It was found there at this position.
    Until(u64, usize),
    Base(Reverse<usize>),
}

impl Rank {
    fn of(index: usize, code: &Code) -> Self {
        match code.positions {
            None => Self::Base(Reverse(index)),
            Some(Range { start: 0, end }) if end < u64::MAX => Self::Until(end, index),
            Some(Range { start, .. }) => Self::From(Reverse(start), Reverse(index)),
        }
    }

    fn index(self) -> usize {
        let (Self::From(_, Reverse(index)) | Self::Until(_, index) | Self::Base(Reverse(index))) =
            self;
        index
    }
}

/// Why a byte cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Missing {
    Unmapped,
    Lost,
}

#[derive(Clone, Debug)]
struct Site {
    first: u64,
    last: u64,
    /// The winner from each position on.
    timeline: Vec<(u64, Option<Rank>)>,
}

/// Sites of about one size, by address. Those that reach an address start at most `reach` before it.
#[derive(Clone, Debug, Default)]
struct Shelf {
    space: Option<u32>,
    reach: u64,
    sites: Vec<Site>,
}

#[derive(Clone, Debug)]
pub(crate) struct Index {
    code: Vec<Code>,
    /// In the order of their spaces.
    shelves: Vec<Shelf>,
    /// By position: the addresses whose bytes may change there.
    changes: Vec<(u64, RangeInclusive<u64>)>,
}

impl Index {
    pub(super) fn new(code: &[Code]) -> Self {
        let mut sites: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (index, code) in code.iter().enumerate() {
            let positions = code.positions.clone().unwrap_or(0..u64::MAX);
            if code.length > 0 && !positions.is_empty() {
                let last = code.address.saturating_add(code.length - 1);
                let claim = (Rank::of(index, code), positions);
                sites.entry((code.space, code.address, last)).or_default().push(claim);
            }
        }

        let (mut shelves, mut changes) = (BTreeMap::<_, Shelf>::new(), Vec::new());
        for ((space, first, last), claims) in sites {
            let timeline = timeline(claims);
            let later = timeline.iter().filter(|(position, _)| *position > 0);
            changes.extend(later.map(|&(position, _)| (position, first..=last)));
            let shelf = shelves.entry((space, (last - first).leading_zeros())).or_default();
            (shelf.space, shelf.reach) = (space, shelf.reach.max(last - first));
            shelf.sites.push(Site { first, last, timeline });
        }
        changes.sort_by_key(|(position, _)| *position);
        Self { code: code.to_vec(), shelves: shelves.into_values().collect(), changes }
    }

    pub(crate) fn changes(&self) -> &[(u64, RangeInclusive<u64>)] {
        &self.changes
    }

    /// Fills `into` from `address` on. If it cannot, it says how far it got and why.
    pub(crate) fn read(
        &self,
        space: u32,
        position: u64,
        address: u64,
        into: &mut [u8],
    ) -> Result<(), (usize, Missing)> {
        let mut filled = 0;
        while filled < into.len() {
            let unmapped = (filled, Missing::Unmapped);
            let at = address.checked_add(filled as u64).ok_or(unmapped)?;
            let wanted = at..=at.saturating_add((into.len() - filled - 1) as u64);
            let (code, last) = self.winner(space, position, wanted).ok_or(unmapped)?;
            let read = code.read.as_ref().ok_or((filled, Missing::Lost))?;
            let length = (last - at) as usize + 1;
            let got = read(at - code.address, &mut into[filled..][..length]).min(length);
            filled += got;
            if got < length {
                return Err((filled, Missing::Unmapped));
            }
        }
        Ok(())
    }

    /// The code that has the first of these addresses, and the last of them that it surely has.
    fn winner(
        &self,
        space: u32,
        position: u64,
        wanted: RangeInclusive<u64>,
    ) -> Option<(&Code, u64)> {
        let (address, mut last) = wanted.into_inner();
        let mut best: Option<(Rank, u64)> = None;
        let shelves_of = |space| {
            let first = self.shelves.partition_point(|shelf| shelf.space < space);
            self.shelves[first..].iter().take_while(move |shelf| shelf.space == space)
        };
        for shelf in shelves_of(None).chain(shelves_of(Some(space))) {
            let lowest = address.saturating_sub(shelf.reach);
            for site in &shelf.sites[shelf.sites.partition_point(|site| site.first < lowest)..] {
                if site.first > last {
                    break;
                }
                let past = site.timeline.partition_point(|(from, _)| *from <= position);
                let Some(&(_, Some(rank))) = site.timeline[..past].last() else { continue };
                if site.first > address {
                    last = site.first - 1;
                } else if site.last >= address && best.is_none_or(|(best, _)| rank < best) {
                    best = Some((rank, site.last));
                }
            }
        }
        best.map(|(rank, end)| (&self.code[rank.index()], last.min(end)))
    }
}

fn timeline(claims: Vec<(Rank, Range<u64>)>) -> Vec<(u64, Option<Rank>)> {
    let mut edges = Vec::new();
    for (rank, Range { start, end }) in claims {
        edges.push((start, rank));
        edges.extend((end < u64::MAX).then_some((end, rank)));
    }
    edges.sort_unstable();

    let mut holding = BTreeSet::new();
    let mut timeline: Vec<(u64, Option<Rank>)> = Vec::new();
    for together in edges.chunk_by(|one, other| one.0 == other.0) {
        for (_, rank) in together {
            // Its first edge is its start.
            if !holding.remove(rank) {
                holding.insert(*rank);
            }
        }
        let winner = holding.first().copied();
        if timeline.last().is_none_or(|&(_, earlier)| earlier != winner) {
            timeline.push((together[0].0, winner));
        }
    }
    timeline
}
