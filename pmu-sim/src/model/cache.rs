//! Sets of lines or pages that evict the least recently used. There are two kinds, with the same
//! behaviour: one is quick to hit, and the other is small.

use crate::machine::Geometry;
use alloc::boxed::Box;
use alloc::vec;

const SLOTS: usize = Geometry::MOST_IN_FIRST_LEVEL;
const HINTS: usize = 1 << 16;

/// A first level. A hit searches and moves nothing, whichever way it is in.
#[repr(C)]
pub(super) struct Inner {
    keys: [u64; SLOTS],
    /// A host takes a load for one of what it has just stored, if the two are whole pages apart.
    stagger: [u8; 2048 + 512],
    used_at: [u64; SLOTS],
    /// The slot in which a key with these low bits was last found.
    hints: [u16; HINTS],
    ways: usize,
    set_mask: usize,
}

impl Inner {
    pub(super) fn new(geometry: Geometry) -> Box<Self> {
        Box::new(Self {
            keys: [u64::MAX; SLOTS],
            stagger: [0; _],
            used_at: [0; SLOTS],
            hints: [0; HINTS],
            ways: geometry.ways as usize,
            set_mask: geometry.sets as usize - 1,
        })
    }

    /// Uses `key` if it is where it was last found. If not, nothing changes, and it may be present.
    #[inline]
    pub(super) fn hits_at_once(&mut self, key: u64, now: u64) -> bool {
        let slot = usize::from(self.hints[key as usize % HINTS]);
        // SAFETY: only `search` writes a hint, after it has used that as an index.
        unsafe { core::hint::assert_unchecked(slot < SLOTS) };
        let is_there = self.keys[slot] == key;
        if is_there {
            self.used_at[slot] = now;
        }
        is_there
    }

    /// Uses `key`, and returns whether it was present.
    #[inline]
    pub(super) fn hits(&mut self, key: u64, now: u64) -> bool {
        self.hits_at_once(key, now) || self.search(key, now)
    }

    #[inline(never)]
    fn search(&mut self, key: u64, now: u64) -> bool {
        let (first, hint) = ((key as usize & self.set_mask) * self.ways, key as usize % HINTS);
        // A key is hidden only by a later one with its hint, and so of its set, which outlives it.
        let may_be_hidden = self.keys[usize::from(self.hints[hint])] as usize % HINTS == hint;
        let keys = &self.keys[first..][..self.ways];
        let found = may_be_hidden.then(|| keys.iter().position(|&held| held == key)).flatten();
        let used_at = &self.used_at[first..][..self.ways];
        // The usual numbers of ways get code of their own.
        let way = found.unwrap_or_else(|| match self.ways {
            4 => oldest(&used_at[..4]),
            8 => oldest(&used_at[..8]),
            12 => oldest(&used_at[..12]),
            _ => oldest(used_at),
        });
        (self.keys[first + way], self.used_at[first + way]) = (key, now);
        self.hints[hint] = (first + way) as u16;
        found.is_some()
    }
}

/// One minimum, free of branches, finds the way. Positive floats are in the order of their bits, and
/// unlike integers have a quick minimum on every x86-64.
#[inline(always)]
fn oldest(used_at: &[u64]) -> usize {
    let rank = |way: usize| f64::from_bits(used_at[way] * SLOTS as u64 + (1 << 52 | way as u64));
    let lesser = |a: f64, b: f64| if a < b { a } else { b };
    let mut least = [rank(used_at.len() - 1); 2];
    for pair in 0..used_at.len() / 2 {
        least = [lesser(least[0], rank(2 * pair)), lesser(least[1], rank(2 * pair + 1))];
    }
    lesser(least[0], least[1]).to_bits() as usize % SLOTS
}

/// A later level. Each set is in order of use.
pub(super) struct Outer {
    /// Keys plus one, so that memory which is never used is never written.
    tags: Box<[u64]>,
    ways: usize,
    sets: u64,
}

impl Outer {
    pub(super) fn new(geometry: Geometry) -> Self {
        let tags = vec![0; geometry.entries() as usize].into();
        Self { tags, ways: geometry.ways as usize, sets: geometry.sets.into() }
    }

    /// Uses `key`, and returns whether it was present.
    pub(super) fn hits(&mut self, key: u64) -> bool {
        let set = if self.sets.is_power_of_two() { key & (self.sets - 1) } else { key % self.sets };
        let mut moving = key + 1;
        self.tags[set as usize * self.ways..][..self.ways].iter_mut().any(|tag| {
            moving = core::mem::replace(tag, moving);
            moving == key + 1
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use alloc::vec::Vec;

    #[test]
    fn both_kinds_evict_the_least_recently_used() {
        let geometry = Geometry { ways: 3, sets: 4 };
        let (mut inner, mut outer) = (Inner::new(geometry), Outer::new(geometry));
        let (mut random, mut history) = (fastrand::Rng::with_seed(1), Vec::new());
        for now in 1..5000 {
            // Some keys share a hint.
            let key = random.u64(..8) + random.u64(..3) * HINTS as u64;
            let rivals = history.iter().rev().filter(|&old| old % 4 == key % 4);
            let expected = rivals.take(3).any(|&old| old == key);
            let found = [inner.hits(key, now), outer.hits(key)];
            assert_eq!(found, [expected; 2], "access {now}");
            history.retain(|&old| old != key);
            history.push(key);
        }
    }
}
