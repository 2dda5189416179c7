//! The calls whose returns can be compressed.

const DEPTH: usize = 64;

pub(super) struct Returns {
    addresses: [u64; DEPTH],
    top: usize,
    count: usize,
}

impl Returns {
    pub(super) const fn new() -> Self {
        Self { addresses: [0; _], top: 0, count: 0 }
    }

    #[inline]
    pub(super) fn push(&mut self, address: u64) {
        (self.top, self.count) = (self.top.wrapping_add(1), DEPTH.min(self.count + 1));
        self.addresses[self.top % DEPTH] = address;
    }

    /// Whether a return to `address` matches the last call. If not, all calls are forgotten,
    /// since decoders differ on whether such a return pops their stack.
    #[inline]
    pub(super) fn pop(&mut self, address: u64) -> bool {
        let matches = self.count != 0 && self.addresses[self.top % DEPTH] == address;
        (self.top, self.count) =
            (self.top.wrapping_sub(1), if matches { self.count - 1 } else { 0 });
        matches
    }

    pub(super) fn clear(&mut self) {
        self.count = 0;
    }
}
