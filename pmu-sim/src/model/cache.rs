//! Sets of lines or pages that evict the least recently used. There are two kinds, with the same
//! behaviour: one is quick to hit, and the other is small.

use crate::machine::Geometry;
use alloc::boxed::Box;
use alloc::vec;

const SLOTS: usize = Geometry::MOST_IN_FIRST_LEVEL;
const HINTS: usize = 4096;

/// A first level. A hit searches and moves nothing, whichever way it is in.
pub(super) struct Inner {
    /// Where a key with these low bits was last found.
    hints: [u16; HINTS],
    slots: [Slot; SLOTS],
    ways: usize,
    set_mask: usize,
}

#[derive(Clone, Copy)]
struct Slot {
    key: u64,
    used_at: u64,
}

impl Inner {
    pub(super) fn new(geometry: Geometry) -> Box<Self> {
        Box::new(Self {
            hints: [0; HINTS],
            slots: [Slot { key: u64::MAX, used_at: 0 }; SLOTS],
            ways: geometry.ways as usize,
            set_mask: geometry.sets as usize - 1,
        })
    }

    /// Uses `key` if it is where it was last found. If not, nothing changes, and it may be present.
    #[inline]
    pub(super) fn hits_at_once(&mut self, key: u64, now: u64) -> bool {
        let slot = &mut self.slots[usize::from(self.hints[key as usize % HINTS]) % SLOTS];
        let is_there = slot.key == key;
        if is_there {
            slot.used_at = now;
        }
        is_there
    }

    /// Uses `key`, and returns whether it was present.
    #[inline]
    pub(super) fn hits(&mut self, key: u64, now: u64) -> bool {
        self.hits_at_once(key, now) || self.search(key, now)
    }

    pub(super) fn holds(&self, key: u64) -> bool {
        self.slots[usize::from(self.hints[key as usize % HINTS]) % SLOTS].key == key
            || self.slots[self.first_of_set(key)..][..self.ways].iter().any(|slot| slot.key == key)
    }

    fn search(&mut self, key: u64, now: u64) -> bool {
        let first = self.first_of_set(key);
        // One minimum, free of branches, finds the key or else the oldest way.
        let rank = |(way, slot): (usize, &Slot)| {
            let age = core::hint::select_unpredictable(slot.key == key, 0, slot.used_at + 1);
            age * SLOTS as u64 + way as u64
        };
        let best = self.slots[first..][..self.ways].iter().enumerate().map(rank).min().unwrap_or(0);
        let index = first + best as usize % SLOTS;
        self.hints[key as usize % HINTS] = index as u16;
        core::mem::replace(&mut self.slots[index], Slot { key, used_at: now }).key == key
    }

    fn first_of_set(&self, key: u64) -> usize {
        (key as usize & self.set_mask) * self.ways
    }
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
            let found = [inner.holds(key), inner.hits(key, now), outer.hits(key)];
            assert_eq!(found, [expected; 3], "access {now}");
            history.retain(|&old| old != key);
            history.push(key);
        }
    }
}
