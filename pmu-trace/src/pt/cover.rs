//! Which of many overlapping ranges is on top at each address.

use rpds::RedBlackTreeMapSync;
use std::ops::Range;

/// By the start of each part that shows: its end, and the number of its range. A clone costs nothing.
#[derive(Clone, Default)]
pub(super) struct Cover(RedBlackTreeMapSync<u64, (u64, usize)>);

impl Cover {
    /// Lays a range over the others, and tells `hides` the number of each that showed there.
    pub(super) fn lay(&mut self, new: Range<u64>, number: usize, mut hides: impl FnMut(usize)) {
        if new.is_empty() {
            return;
        }
        while let Some((old, below)) = self.floor(new.end - 1).filter(|it| it.0.end > new.start) {
            hides(below);
            self.0.remove_mut(&old.start);
            for rest in [old.start..new.start, new.end..old.end] {
                if !rest.is_empty() {
                    self.0.insert_mut(rest.start, (rest.end, below));
                }
            }
        }
        self.0.insert_mut(new.start, (new.end, number));
    }

    pub(super) fn at(&self, address: u64) -> Option<usize> {
        self.floor(address).filter(|(part, _)| part.contains(&address)).map(|(_, number)| number)
    }

    /// The last part that begins at the address or before it.
    fn floor(&self, address: u64) -> Option<(Range<u64>, usize)> {
        let (&start, &(end, number)) = self.0.range(..=address).next_back()?;
        Some((start..end, number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_range_shows_and_the_others_around_it() {
        let (mut cover, mut hidden) = (Cover::default(), Vec::new());
        for (number, range) in [1..9, 3..5, 4..7, 2..2, 9..10].into_iter().enumerate() {
            cover.lay(range, number, |below| hidden.push((number, below)));
        }
        let shown: Vec<_> = (0..11).map(|at| cover.at(at).map_or(-1, |it| it as i8)).collect();
        assert_eq!(shown, [-1, 0, 0, 1, 2, 2, 2, 0, 0, 4, -1]);
        assert_eq!(hidden, [(1, 0), (2, 0), (2, 1)]);
    }
}
