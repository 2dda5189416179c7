//! Blocks, each decoded once and dropped when its bytes change.

use super::instruction::{Instructions, LONGEST, Undecodable};
use super::{Class, Mode, Span};
use crate::Image;
use crate::image::Missing;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// So many bytes are read for a block. Longer code without a branch makes several.
const WINDOW: usize = 192;

/// An address, in a space and a mode.
type Key = (u64, u32, Mode);

/// The last instruction of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ending {
    pub(crate) class: Class,
    pub(crate) address: u64,
    pub(crate) next: u64,
    /// Where a direct branch or a taken conditional one leads. For the rest, `next`.
    pub(crate) target: u64,
}

/// Why there is no instruction at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unreadable {
    Missing(Missing),
    Invalid,
}

pub(crate) struct Blocks<'a> {
    image: &'a Image,
    position: u64,
    space: u32,
    /// Each block with the target of its last instruction.
    known: FxHashMap<Key, (Span, u64)>,
    /// The same keys in order, if the image has changes that they must be found for.
    ordered: Option<BTreeSet<Key>>,
    addresses: Vec<u64>,
}

impl<'a> Blocks<'a> {
    pub(super) fn new(image: &'a Image) -> Self {
        Self {
            image,
            position: 0,
            space: image.space_at(0),
            known: FxHashMap::default(),
            ordered: (!image.index().changes().is_empty()).then(BTreeSet::new),
            addresses: Vec::new(),
        }
    }

    pub(super) fn image(&self) -> &'a Image {
        self.image
    }

    pub(super) fn space(&self) -> u32 {
        self.space
    }

    /// What a [`Span`] points into.
    #[inline]
    pub(crate) fn addresses(&self) -> &[u64] {
        &self.addresses
    }

    /// Roughly how much memory it takes.
    pub(super) fn bytes(&self) -> usize {
        self.known.len() * 80 + self.addresses.len() * 8
    }

    pub(super) fn clear(&mut self) {
        *self = Self { position: self.position, space: self.space, ..Self::new(self.image) };
    }

    /// Drops the blocks that may differ at another position, and says whether there were any.
    pub(super) fn move_to(&mut self, position: u64) -> bool {
        let changes = self.image.index().changes();
        let past = |position| changes.partition_point(|(at, _)| *at <= position);
        let between = past(position.min(self.position))..past(position.max(self.position));
        (self.position, self.space) = (position, self.image.space_at(position));

        let Some(ordered) = &mut self.ordered else { return false };
        let before = self.known.len();
        for (_, changed) in &changes[between] {
            let lowest = (changed.start().saturating_sub(WINDOW as u64), 0, Mode::Bits16);
            let nearby = lowest..=(*changed.end(), u32::MAX, Mode::Bits64);
            let is_stale = |key: &Key| {
                let (span, _) = self.known[key];
                let end = self.addresses[span.first as usize + usize::from(span.instructions)];
                // A block without a branch may have ended for what came after it.
                let looked_ahead = if span.class == Class::Plain { LONGEST as u64 } else { 0 };
                end <= key.0 || end.saturating_add(looked_ahead) > *changed.start()
            };
            for key in ordered.extract_if(nearby, is_stale).collect::<Vec<_>>() {
                self.known.remove(&key);
            }
        }
        self.known.len() < before
    }

    #[inline]
    pub(crate) fn at(&mut self, address: u64, mode: Mode) -> Result<(Span, Ending), Unreadable> {
        let key = (address, self.space, mode);
        let (span, target) = match self.known.get(&key) {
            Some(&known) => known,
            None => self.decode(key)?,
        };
        let end = span.first as usize + usize::from(span.instructions);
        let (address, next) = (self.addresses[end - 1], self.addresses[end]);
        Ok((span, Ending { class: span.class, address, next, target }))
    }

    #[cold]
    fn decode(&mut self, key @ (start, space, mode): Key) -> Result<(Span, u64), Unreadable> {
        let mut window = [0; WINDOW];
        let read = self.image.index().read(space, self.position, start, &mut window);
        let (readable, missing) = read.err().unwrap_or((WINDOW, Missing::Unmapped));
        let mut instructions = Instructions::new(&window[..readable], mode);

        let mut span =
            Span { first: self.addresses.len() as u32, instructions: 0, class: Class::Plain };
        let (mut offset, mut displacement) = (0, 0);
        while span.class == Class::Plain && offset + LONGEST <= WINDOW {
            let decoded = match instructions.at(offset) {
                Ok(decoded) => decoded,
                // It is an error only if the trace gets that far.
                Err(_) if offset > 0 => break,
                Err(Undecodable::NeedsMoreBytes) => return Err(Unreadable::Missing(missing)),
                Err(Undecodable::Invalid) => return Err(Unreadable::Invalid),
            };
            self.addresses.push(start + offset as u64);
            offset += decoded.length;
            span.instructions += 1;
            (span.class, displacement) = (decoded.class, decoded.displacement);
        }
        let next = mode.wrap(start.wrapping_add(offset as u64));
        self.addresses.push(next);

        let block = (span, mode.wrap(next.wrapping_add_signed(displacement)));
        self.known.insert(key, block);
        if let Some(ordered) = &mut self.ordered {
            ordered.insert(key);
        }
        Ok(block)
    }
}
