//! QEMU's translations, and the numbers by which the host knows them.
//!
//! One translation can run at several addresses. To the host, each of those is a block of its own.

use crate::system::link::Writer;
use crate::system::wire::{Definition, Message, Word};
use std::collections::HashMap;

/// These keep the memory of the plugin and of the host from growing with the run.
const MOST_TRANSLATIONS: usize = 1 << 20;
const MOST_BLOCKS: usize = 1 << 18;
/// No code can run here, since the address is not canonical.
const NOWHERE: u64 = 1 << 63;

#[repr(C)] // The fields that each run needs come first.
pub(super) struct Translation {
    /// Where it last ran, and the word that reports a run there.
    pub(super) rip: u64,
    pub(super) word: Word,
    pub(super) instructions: u64,
    /// Whether its last instruction can change the privilege level or the code segment.
    pub(super) ends_far: bool,
    code: Box<[u8]>,
}

impl Translation {
    /// Whether the host has it as a block at some address, and so knows its privilege level.
    pub(super) fn is_known(&self) -> bool {
        self.rip != NOWHERE
    }
}

#[derive(Default)]
pub(super) struct Translations {
    /// Translated code holds these pointers too.
    all: Vec<*mut Translation>,
    /// The number of each translation at each of its addresses.
    numbers: HashMap<(*mut Translation, u64), u32>,
}

impl Translations {
    /// In `code`, each instruction is its length and then its bytes. The result lasts until
    /// [`free`](Self::free).
    pub(super) fn add(
        &mut self,
        code: Vec<u8>,
        instructions: usize,
        ends_far: bool,
    ) -> *mut Translation {
        let (instructions, code) = (instructions as u64, code.into());
        let new = Translation { rip: NOWHERE, word: Word::ran(0), instructions, ends_far, code };
        *self.all.push_mut(Box::into_raw(Box::new(new)))
    }

    pub(super) fn are_too_many(&self) -> bool {
        self.all.len() >= MOST_TRANSLATIONS
    }

    /// Has the host forget all blocks if they are too many.
    pub(super) fn make_room(&mut self, link: &mut Writer) {
        if self.numbers.len() >= MOST_BLOCKS {
            for &translation in &self.all {
                // SAFETY: it has not been freed, and no reference to it outlives a callback's step.
                unsafe { (*translation).rip = NOWHERE };
            }
            self.forget_numbers(link);
        }
    }

    /// Makes the translation's word that of its run at `rip`, and defines that block if it is new.
    pub(super) fn move_to(&mut self, translation: &mut Translation, rip: u64, link: &mut Writer) {
        let next = self.numbers.len() as u32;
        let number = *self.numbers.entry((translation, rip)).or_insert(next);
        if number == next {
            let alias_of = translation.word.as_ran().filter(|_| translation.is_known());
            let code = translation.code.to_vec();
            link.tell(&Message::Block(Definition { rip, alias_of, code }).to_words());
        }
        (translation.rip, translation.word) = (rip, Word::ran(number));
    }

    /// QEMU has thrown all its translations away.
    pub(super) fn free(&mut self, link: &mut Writer) {
        for translation in self.all.drain(..) {
            // SAFETY: it came from a box, and no code names it any more.
            drop(unsafe { Box::from_raw(translation) });
        }
        self.forget_numbers(link);
    }

    fn forget_numbers(&mut self, link: &mut Writer) {
        self.numbers.clear();
        link.tell(&Message::Forget.to_words());
    }
}
