//! Two facts that QEMU's plugin interface gets wrong, taken from the state of the running CPU.
//!
//! QEMU uses one translation for the same physical code at every linear address, as for a library in two
//! processes, but tells a plugin only the first of those addresses. And where the CPUs share one thread, QEMU
//! 10 and later tell a callback the number of the CPU that translated the block, and not of the one that
//! runs it.
//!
//! Translated code keeps the address of the running CPU's state in RBP. So that address tells the CPUs
//! apart, and RIP is read from the state, where it is up to date at the start of each block. No layout is
//! assumed: RIP is found by its value, at a block of the monitor's.

use crate::qemu::fail;
use crate::system::wire::Question;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// RIP follows the general registers, which are at the start of the state.
const WORDS_SEARCHED: usize = 64;
const UNKNOWN_LAYOUT: &str =
    "this QEMU does not keep RIP where the plugin can find it; 7.2, 10.0 and 11.1 do";

/// The address of a CPU's state in QEMU.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct State(*mut u64);

impl State {
    /// That of no CPU.
    pub(super) const NONE: Self = Self(std::ptr::null_mut());
}

/// Makes a callback for a block from a function that also takes the [`State`] of the running CPU.
macro_rules! with_state {
    ($function:path) => {{
        #[unsafe(naked)]
        extern "C" fn callback(_: std::ffi::c_uint, _: u64) {
            std::arch::naked_asm!("mov rdx, rbp", "jmp {}", sym $function)
        }
        const _: extern "C" fn(std::ffi::c_uint, u64, State) = $function;
        callback as extern "C" fn(std::ffi::c_uint, u64)
    }};
}
pub(super) use with_state;

#[repr(C)]
pub(super) struct States {
    /// RIP's place in a state, in words. It is 0 until the first CPU has reached the monitor.
    rip: usize,
    /// Those that have been seen, with the numbers of their CPUs.
    known: Vec<(State, u32)>,
}

impl States {
    pub(super) fn new() -> Self {
        Self { rip: 0, known: Vec::new() }
    }

    /// Finds RIP in the state of a CPU that has begun the block at `rip`, unless that has been done. No
    /// other register may hold that value.
    pub(super) fn find_rip(&mut self, state: State, rip: u64) {
        if self.rip != 0 {
            return;
        }
        // Unlike a load, a read of this file fails cleanly if the address is not what it should be.
        let mut words = [[0; 8]; WORDS_SEARCHED];
        let memory = File::open("/proc/self/mem");
        let read = memory.and_then(|it| it.read_exact_at(words.as_flattened_mut(), state.0 as u64));
        let mut places = (1..WORDS_SEARCHED).filter(|&index| words[index] == rip.to_le_bytes());
        self.rip = match (read, places.next(), places.next()) {
            (Ok(()), Some(index), None) => index,
            _ => fail(UNKNOWN_LAYOUT),
        };
    }

    /// # Safety
    /// The state must be that of the running CPU, and RIP must have been [found](Self::find_rip).
    #[inline(always)]
    pub(super) unsafe fn rip(&self, state: State) -> u64 {
        // SAFETY: the caller says so, and all CPUs have the same layout.
        unsafe { *state.0.add(self.rip) }
    }

    /// The address of what follows RIP in a state, once RIP has been found.
    pub(super) fn after_rip(&self, state: State) -> Option<*mut u64> {
        (self.rip != 0).then(|| state.0.wrapping_add(self.rip + 1))
    }

    /// The number of the running CPU, which has this state. The first to run is CPU 0. For any other, RIP
    /// holds a mark for a moment, while `identify` has the host look for the CPU that shows it.
    pub(super) fn number_of(
        &mut self,
        state: State,
        identify: impl FnOnce() -> Option<u32>,
    ) -> u32 {
        if let Some(&(_, number)) = self.known.iter().find(|(known, _)| *known == state) {
            return number;
        }
        let number = match self.rip {
            _ if self.known.is_empty() => Some(0),
            0 => None,
            // SAFETY: RIP is there, and the CPU waits for this callback, which restores it.
            place => unsafe {
                let rip = state.0.add(place).replace(Question::MARK_IN_RIP);
                let number = identify();
                state.0.add(place).write(rip);
                number
            },
        };
        self.known.push_mut((state, number.unwrap_or_else(|| fail(UNKNOWN_LAYOUT)))).1
    }
}
