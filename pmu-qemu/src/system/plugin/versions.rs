//! What differs between the versions of QEMU's plugin interface.

use crate::qemu::{ADD, Instruction};
use crate::system::VERSION_VARIABLE;
use crate::system::monitor::layout::MOST_CPUS;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicI32, AtomicU8, Ordering};

unsafe extern "C" {
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

/// A function, or a reference to a variable, that only some versions have.
///
/// # Safety
/// `F` must be its type.
pub(super) unsafe fn optional<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string, and a null library means all of them.
    let address = unsafe { dlsym(std::ptr::null_mut(), name.as_ptr()) };
    // SAFETY: the caller gives the type.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// No one version suits every QEMU, and QEMU reads this before it tells the plugin anything.
#[cfg_attr(plugin, unsafe(export_name = "qemu_plugin_version"))]
static VERSION: AtomicI32 = AtomicI32::new(1);

/// Runs as the library is loaded, and so before QEMU reads the version.
#[cfg_attr(plugin, unsafe(link_section = ".init_array"), used)]
static CHOOSE_VERSION: extern "C" fn() = {
    extern "C" fn choose() {
        if let Some(version) = std::env::var(VERSION_VARIABLE).ok().and_then(|it| it.parse().ok()) {
            VERSION.store(version, Ordering::Relaxed);
        }
    }
    choose
};

/// QEMU's own flag that limits each block to one instruction. A QEMU that is built with modules exports it,
/// and to set it here takes a thousandth of the time that the monitor's command for it does.
#[derive(Clone, Copy)]
pub(super) struct ShortBlocks(&'static AtomicU8);

impl ShortBlocks {
    pub(super) fn find() -> Option<Self> {
        // SAFETY: the flag is a `bool`, and under its name from before QEMU 8.1 an `int` that is 0 or 1.
        unsafe { optional(c"one_insn_per_tb").or_else(|| optional(c"singlestep")).map(Self) }
    }

    pub(super) fn set(self, are_short: bool) {
        self.0.store(are_short.into(), Ordering::Relaxed);
    }
}

#[repr(C)]
struct ScoreboardEntry(*mut c_void, usize);

type AddAt = unsafe extern "C" fn(Instruction, c_int, *mut u64, u64);
type AddOnBoard = unsafe extern "C" fn(Instruction, c_int, ScoreboardEntry, u64);
type FindOnBoard = unsafe extern "C" fn(*mut c_void, c_uint) -> *mut u64;

enum Adder {
    Plain(AddAt),
    Scoreboard(AddOnBoard, FindOnBoard, *mut c_void),
}

/// A flag that translated code sets by itself, with no call, when the last instruction of a block begins.
///
/// From QEMU 9 on, translated code can add only to a scoreboard, at a place that it moves by the number of a
/// CPU times the size of an element. That multiplication corrupts the block in QEMU 10 and 11 if the CPUs
/// share a thread, unless the size is 1. So the flags are words that overlap, one byte apart, and the offset
/// that is given with the scoreboard leads out of it to memory of the plugin's that has room for them.
#[repr(C)]
pub(super) struct Marker {
    /// The flag of the block that began last.
    value: *mut u64,
    first: *mut u64,
    /// The mask for a CPU's number, which is 0 where all CPUs have one flag.
    mask: u32,
    adder: Adder,
}

impl Marker {
    pub(super) fn new() -> Option<Self> {
        // SAFETY: these are the functions' types.
        let adder = unsafe {
            optional(c"qemu_plugin_register_vcpu_insn_exec_inline").map(Adder::Plain).or_else(
                || {
                    let new: extern "C" fn(usize) -> *mut c_void =
                        optional(c"qemu_plugin_scoreboard_new")?;
                    Some(Adder::Scoreboard(
                        optional(c"qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu")?,
                        optional(c"qemu_plugin_scoreboard_find")?,
                        new(1),
                    ))
                },
            )?
        };
        let first = Box::into_raw(Box::new([0_u64; MOST_CPUS as usize])).cast();
        let mask = if let Adder::Plain(_) = adder { 0 } else { MOST_CPUS.next_power_of_two() - 1 };
        Some(Self { value: first, first, mask, adder })
    }

    /// Has the instruction set the flag when it begins.
    ///
    /// # Safety
    /// The instruction must be of the block that is being translated.
    pub(super) unsafe fn mark(&mut self, instruction: Instruction) {
        // SAFETY: the caller vouches for the instruction, and the flags are never freed.
        unsafe {
            match self.adder {
                Adder::Plain(add) => add(instruction, ADD, self.first, 1),
                Adder::Scoreboard(add, find, board) => {
                    // The scoreboard moves when a CPU is added, after which QEMU translates everything again.
                    let offset = self.first.addr().wrapping_sub(find(board, 0).addr());
                    add(instruction, ADD, ScoreboardEntry(board, offset), 1);
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn is_set(&self) -> bool {
        // SAFETY: it is never freed, and translated code does not run during a callback.
        unsafe { self.value.read_unaligned() != 0 }
    }

    /// Clears the flag of a block that has begun, and whose callback QEMU has given this number of a CPU.
    #[inline(always)]
    pub(super) fn clear(&mut self, cpu: u32) {
        self.value = self.first.wrapping_byte_add((cpu & self.mask) as usize);
        // SAFETY: as in `is_set`.
        unsafe { self.value.write_unaligned(0) }
    }
}
