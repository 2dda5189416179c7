//! Bipartite matching by augmenting paths: it finds an assignment whenever there is one.
//!
//! A *place* is a counter or an extra register, and its *holder* is an event.

use crate::util::bits::{bit, ones};

const PLACES: usize = 32;

/// Who holds each of 32 places. Holders are numbered, and places are bits of a `u32`.
#[derive(Clone, Default)]
pub(super) struct Matching {
    taken: u32,
    /// The taken places that must stay idle, as for an event that has to run alone.
    reserved: u32,
    holder: [u8; PLACES],
    /// The places that each place's holder could move to.
    allowed: [u32; PLACES],
}

/// Makes a place an index that is always in bounds.
const fn at(place: u32) -> usize {
    place as usize % PLACES
}

#[allow(clippy::indexing_slicing, reason = "`at` keeps every index in bounds")]
impl Matching {
    /// An empty matching, in which the places `taken` are not available.
    pub(super) const fn without(taken: u32) -> Self {
        Self { taken, reserved: 0, holder: [u8::MAX; PLACES], allowed: [0; PLACES] }
    }

    /// Gives `newcomer` one of the places in `allowed`, moving others if it must. Among free
    /// places, `choose` picks. On failure nothing changes, and the error is the set of holders
    /// below 64 of which one would have to go.
    pub(super) fn add(
        &mut self,
        newcomer: u8,
        allowed: u32,
        choose: &dyn Fn(u32) -> u32,
    ) -> Result<(), u64> {
        // A breadth-first search. `wanted_by[p]` is the place whose holder would move to `p`.
        let mut wanted_by = [None; PLACES];
        let (mut seen, mut frontier) = (allowed, allowed);
        while frontier & !self.taken == 0 {
            let before = seen;
            for place in ones(frontier.into()) {
                let new = self.allowed[at(place)] & !seen;
                for next in ones(new.into()) {
                    wanted_by[at(next)] = Some(place as u8);
                }
                seen |= new;
            }
            frontier = seen & !before;
            if frontier == 0 {
                let holders = ones(seen.into()).map(|place| self.holder[at(place)]);
                let holders = holders.filter(|&holder| holder < 64);
                return Err(holders.fold(0, |set, holder| set | bit(holder.into())));
            }
        }
        let mut place = choose(frontier & !self.taken);
        self.taken |= bit(place) as u32;
        while let Some(from) = wanted_by[at(place)].map(u32::from) {
            self.holder[at(place)] = self.holder[at(from)];
            self.allowed[at(place)] = self.allowed[at(from)];
            place = from;
        }
        self.holder[at(place)] = newcomer;
        self.allowed[at(place)] = allowed;
        Ok(())
    }

    /// Like [`add`](Self::add), for one place that `holder` wants to stay empty.
    pub(super) fn reserve(&mut self, holder: u8, place: u32) -> Result<(), u64> {
        self.add(holder, bit(place) as u32, &u32::trailing_zeros)?;
        self.reserved |= bit(place) as u32;
        Ok(())
    }

    pub(super) fn remove(&mut self, holder: u8) {
        self.taken &= !self.place_of(holder).map_or(0, |place| bit(place) as u32);
    }

    pub(super) fn place_of(&self, holder: u8) -> Option<u32> {
        ones((self.taken & !self.reserved).into()).find(|&place| self.holder[at(place)] == holder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use std::vec::Vec;

    fn fits_by_brute_force(wishes: &[u32], taken: u32) -> bool {
        let [first, rest @ ..] = wishes else { return true };
        ones((first & !taken).into()).any(|place| fits_by_brute_force(rest, taken | 1 << place))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn accepts_exactly_the_sets_that_brute_force_can_place(
            // Two masks ANDed give the sparse sets on which first-fit fails.
            wishes in prop::collection::vec((0..256u32, 0..256u32).prop_map(|(a, b)| a & b), 1..12)
        ) {
            let mut matching = Matching::default();
            let mut accepted: Vec<(u8, u32)> = Vec::new();
            for (holder, &wish) in (0..).zip(&wishes) {
                let fits_without = |absent: Option<u8>| {
                    let present = accepted.iter().filter(|(other, _)| Some(*other) != absent);
                    let wishes: Vec<u32> = present.map(|(_, wish)| *wish).chain([wish]).collect();
                    fits_by_brute_force(&wishes, 0)
                };
                match matching.add(holder, wish, &u32::trailing_zeros) {
                    Ok(()) => accepted.push((holder, wish)),
                    Err(rivals) => {
                        prop_assert!(!fits_without(None));
                        for &(other, _) in &accepted {
                            prop_assert_eq!(rivals >> other & 1 == 1, fits_without(Some(other)));
                        }
                    }
                }
                let mut used = 0;
                for &(holder, wish) in &accepted {
                    let place = 1 << matching.place_of(holder).unwrap();
                    prop_assert!(place & wish & !used != 0);
                    used |= place;
                }
            }
        }
    }
}
