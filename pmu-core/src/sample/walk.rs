//! The profiler's walk of the stack.
//!
//! It follows the frame pointers, which alone can be wrong: GCC gives a leaf no frame, and with UEFI's
//! prologues RBP forms no chain. Unwind tables put that right, but a kernel need not have them in memory.
//! So the walk also saves those words of the stack that point to code or into the stack, and the reader of the
//! log unwinds them. No other word leaves the kernel.

use super::ring::SampleWriter;
use super::stack::{CodeRanges, SavedWord, Search, StackMemory};
use crate::hw::hardware::Interrupted;

/// How far above the stack pointer a frame may be.
const DEEPEST_STACK: u64 = 1 << 20;
/// So many return addresses in a row show that RBP is a chain.
const CONVINCING_FRAMES: u32 = 3;
/// How far the search goes beyond a shorter chain. Code with no frame pointers often has a null in RBP, and so ends one.
const BEYOND_SHORT_CHAIN: u32 = 512;
/// How often a chain may go on in another stack.
const MOST_SWITCHES: u32 = 2;

/// Adds the frames and the saved words of the `interrupted` code. Returns whether that is all of its frames.
pub(crate) fn walk(
    interrupted: &Interrupted,
    memory: &StackMemory,
    code: &CodeRanges,
    is_hidden: &dyn Fn(u64) -> bool,
    writer: &mut SampleWriter<'_>,
) -> bool {
    let Some(sp) = interrupted.sp else { return false };
    let mut innermost = Stack { memory, sp, end: sp };
    let first = interrupted.frame_pointer.and_then(|fp| innermost.offset_of(fp));
    let (mut stack, mut next, mut switches) = (innermost, first, 0..MOST_SWITCHES);
    let (mut frames, mut is_whole, mut reach) = (0u32, true, u32::MAX);
    while let Some(frame) = next
        && let Some((outer, address)) = stack.word(frame).zip(stack.word(frame.wrapping_add(8)))
    {
        let above = stack.offset_of(outer).filter(|&it| it >= frame.wrapping_add(16));
        if address != 0 && !code.contains(address) {
            // RBP may be no frame pointer, and the word any data. If known code called from there, frames are missing.
            let caller = above.and_then(|it| stack.word(it.wrapping_add(8)));
            is_whole = !caller.is_some_and(|it| code.contains(it));
            break;
        }
        if address != 0 {
            // After one frame is refused, so is the rest: a stack with a hole would show a call that never was.
            is_whole = !is_hidden(address) && writer.add_frame(address);
            frames = frames.wrapping_add(1);
        }
        let has_ended = address == 0 || outer == 0;
        // Below a chain's first frame are the functions that it misses. Without one, all depends on the words.
        if frames == CONVINCING_FRAMES {
            reach = first.unwrap_or(0);
        } else if has_ended && reach == u32::MAX && stack.sp == sp {
            reach = frame.wrapping_add(BEYOND_SHORT_CHAIN);
        }
        if has_ended || !is_whole {
            break;
        }
        next = above.filter(|&it| stack.word(it).is_some());
        // The chain of a handler that has a stack of its own goes on in that of the interrupted code.
        let is_elsewhere =
            !(stack.sp..=stack.sp.saturating_add(frame.wrapping_add(8).into())).contains(&outer);
        if next.is_none() && is_elsewhere && !is_hidden(outer) && switches.next().is_some() {
            stack = Stack { memory, sp: outer, end: outer };
            next = stack.word(8).filter(|&address| code.contains(address)).map(|_| 0);
        }
    }
    let slots = (reach / 8).min(SavedWord::SLOTS.into()) as u16;
    let search = Search { ip: interrupted.ip, sp, frame: first, slots, has_reached_top: false };
    save_words(
        search,
        &mut innermost,
        &|address| code.contains(address) && !is_hidden(address),
        writer,
    );
    is_whole
}

fn save_words(
    mut search: Search,
    stack: &mut Stack<'_>,
    is_code: &dyn Fn(u64) -> bool,
    writer: &mut SampleWriter<'_>,
) {
    for slot in 0..search.slots {
        let Some(value) = stack.word(u32::from(slot) * 8) else {
            // A stack that cannot be read at all has not been seen to end.
            (search.slots, search.has_reached_top) = (slot, slot > 0);
            break;
        };
        let is_wanted = stack.offset_of(value).is_some() || is_code(value);
        if is_wanted
            && (SavedWord { slot, value }).pack().is_some_and(|it| !writer.add_saved_word(it))
        {
            search.slots = slot;
            break;
        }
    }
    writer.add_search(search);
}

/// The memory from the stack pointer up to the first gap.
#[derive(Clone, Copy)]
struct Stack<'a> {
    memory: &'a StackMemory,
    sp: u64,
    /// How far it is known to be readable.
    end: u64,
}

impl Stack<'_> {
    /// How far above the stack pointer an aligned address is, if it may be in the stack.
    fn offset_of(&self, address: u64) -> Option<u32> {
        let offset = address.checked_sub(self.sp)?;
        (offset < DEEPEST_STACK && address.is_multiple_of(8)).then_some(offset as u32)
    }

    fn word(&mut self, offset: u32) -> Option<u64> {
        let address = self.sp.checked_add(offset.into()).filter(|it| it.is_multiple_of(8))?;
        while address | 7 >= self.end {
            self.end = Some(self.memory.end_of(self.end)).filter(|&end| end > self.end)?;
        }
        // SAFETY: the word is aligned, and whoever made the `StackMemory` says that it can be read.
        Some(unsafe { core::ptr::with_exposed_provenance::<u64>(address as usize).read_volatile() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::Details;
    use crate::sample::ring::tests::{ring_of, sample};
    use std::vec::Vec;

    const DATA: u64 = 0x9999;
    const HIDDEN: u64 = 0x1800;

    /// In a stack, the address of that word. Code is from 0x1000 to 0x2000.
    const fn at(slot: u64) -> u64 {
        1 << 63 | slot
    }

    #[derive(Debug, Default, PartialEq)]
    struct Walked {
        frames: Vec<u64>,
        is_cut: bool,
        saved: Vec<u16>,
        searched: u16,
        has_reached_top: bool,
    }

    fn walked(words: &[u64], sp: u64, rbp: u64) -> Walked {
        let mut stack = words.to_vec();
        let start = stack.as_mut_ptr().expose_provenance() as u64;
        let placed = |word: u64| if word >= at(0) { start + 8 * (word - at(0)) } else { word };
        stack.iter_mut().for_each(|word| *word = placed(*word));
        // SAFETY: that is the vector, which outlives the walk.
        let memory = unsafe { StackMemory::within(start..start + 8 * words.len() as u64) };
        let (ring, code, mut details) = (ring_of(32), CodeRanges::new(), Details::new());
        code.add(&(0x1000..0x2000));
        let state = Interrupted::from_frame(0x1FFF, 8, placed(sp)).with_frame_pointer(placed(rbp));
        let mut writer = ring.begin(None).unwrap();
        let is_cut = !walk(&state, &memory, &code, &|address| address == HIDDEN, &mut writer);
        assert!(writer.finish(&sample(1)) && ring.pop(Some(&mut details)).is_some());

        let (search, saved) = details.saved_words().unwrap();
        let frame = (rbp >= sp).then(|| 8 * (rbp - sp) as u32);
        assert_eq!((search.ip, search.sp, search.frame), (0x1FFF, placed(sp), frame));
        let above = &stack[(sp - at(0)) as usize..];
        let saved = saved.inspect(|it| assert_eq!(it.value, above[usize::from(it.slot)]));
        Walked {
            frames: details.stack().into(),
            is_cut,
            saved: saved.map(|it| it.slot).collect(),
            searched: search.slots,
            has_reached_top: search.has_reached_top,
        }
    }

    #[test]
    fn below_a_long_chain_only_the_words_of_its_missing_functions_are_saved() {
        let stack = [DATA, 0x1001, at(4), 0x1002, at(6), 0x1003, 0, 0x1004, 0x1005];
        let (frames, saved) = ([0x1002, 0x1003, 0x1004].into(), [1].into());
        let expected = Walked { frames, saved, searched: 2, ..Walked::default() };
        assert_eq!(walked(&stack, at(0), at(2)), expected);
    }

    #[test]
    fn the_search_goes_on_beyond_a_short_chain_but_not_far() {
        for (frame, frames) in [([0, 0x1001], &[0x1001][..]), ([at(80), 0], &[])] {
            let mut stack = [DATA; 100];
            stack[2..4].copy_from_slice(&frame);
            stack[65..67].fill(0x1002);
            let found = walked(&stack, at(0), at(2));
            assert_eq!((&found.frames[..], found.saved.last()), (frames, Some(&65)));
            assert_eq!((found.searched, found.is_cut, found.has_reached_top), (66, false, false));
        }
    }

    #[test]
    fn with_no_chain_it_saves_what_points_to_code_or_up_the_stack_within_its_limits() {
        let stack = [0, 0x1000, DATA, at(1), at(0), 0x2000, HIDDEN, 0x1FFF];
        let saved = [0, 2, 6].into();
        let expected = Walked { saved, searched: 7, has_reached_top: true, ..Walked::default() };
        assert_eq!(walked(&stack, at(1), DATA), expected);

        let expected = Walked { saved: (0..48).collect(), searched: 48, ..Walked::default() };
        assert_eq!(walked(&[0x1001; 60], at(0), 0), expected);
        assert_eq!(walked(&[DATA; 2000], at(0), 0), Walked { searched: 1024, ..Walked::default() });
        assert_eq!(walked(&[0x1001], at(1), 0), Walked::default());
    }

    #[test]
    fn a_chain_ends_at_code_that_is_unknown_or_hidden_and_says_if_frames_are_missing() {
        for (second, third, is_cut) in
            [(DATA, 0x1003, true), (DATA, DATA, false), (HIDDEN, 0x1003, true)]
        {
            let found = walked(&[at(2), 0x1001, at(4), second, 0, third], at(0), at(0));
            assert_eq!((found.frames, found.is_cut), ([0x1001].into(), is_cut));
            assert!(!found.saved.contains(&3));
        }
    }

    #[test]
    fn a_chain_goes_on_in_another_stack_but_never_round_in_a_circle() {
        let frames = |stack: [u64; 6]| walked(&stack, at(4), at(4)).frames;
        assert_eq!(frames([0, 0x1002, 0, 0, at(0), 0x1001]), [0x1001, 0x1002]);
        assert_eq!(frames([0, DATA, 0, 0, at(0), 0x1001]), [0x1001]);
        assert_eq!(frames([0, 0, 0, 0, at(4), 0x1001]), [0x1001]);
        assert_eq!(frames([at(4), 0x1002, 0, 0, at(0), 0x1001]), [0x1001, 0x1002, 0x1001]);
        // Where the chain ends in the other stack, nothing is known about this one.
        let mut stack = [DATA; 100];
        stack[..4].copy_from_slice(&[0, 0x1002, at(0), 0x1001]);
        assert_eq!(walked(&stack, at(2), at(2)).searched, 98);
    }
}
