//! What differs between the versions of QEMU's plugin interface.

use crate::qemu::{ADD, Instruction};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicI32, Ordering};

unsafe extern "C" {
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

/// A function that only some versions have.
///
/// # Safety
/// `F` must be its type.
unsafe fn optional<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string, and a null library means all of them.
    let address = unsafe { dlsym(std::ptr::null_mut(), name.as_ptr()) };
    // SAFETY: the caller gives the type.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// QEMU 7 and 8 accept only version 1. QEMU 9, which brought scoreboards, refuses that.
#[cfg_attr(plugin, unsafe(export_name = "qemu_plugin_version"))]
static VERSION: AtomicI32 = AtomicI32::new(1);

/// Runs as the library is loaded, and so before QEMU reads the version.
#[cfg_attr(plugin, unsafe(link_section = ".init_array"), used)]
static CHOOSE_VERSION: extern "C" fn() = {
    extern "C" fn choose() {
        // SAFETY: the function is not called.
        if unsafe { optional::<extern "C" fn()>(c"qemu_plugin_scoreboard_new") }.is_some() {
            VERSION.store(2, Ordering::Relaxed);
        }
    }
    choose
};

#[repr(C)]
struct ScoreboardEntry(*mut c_void, usize);

type AddAt = unsafe extern "C" fn(Instruction, c_int, *mut u64, u64);
type AddOnBoard = unsafe extern "C" fn(Instruction, c_int, ScoreboardEntry, u64);
type FindOnBoard = unsafe extern "C" fn(*mut c_void, c_uint) -> *mut u64;

enum Adder {
    Plain(AddAt),
    Scoreboard(AddOnBoard, FindOnBoard, *mut c_void),
}

/// A number that translated code increases by itself, with no call.
pub(super) struct InlineCounter {
    value: *mut u64,
    adder: Adder,
}

impl InlineCounter {
    /// For the first CPU.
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
                        new(size_of::<u64>()),
                    ))
                },
            )?
        };
        Some(Self { value: Box::into_raw(Box::new(0)), adder })
    }

    /// Adds one whenever the instruction starts.
    ///
    /// # Safety
    /// The instruction must be of the block that is being translated.
    pub(super) unsafe fn count(&mut self, instruction: Instruction) {
        // SAFETY: the caller vouches for the instruction, and the counter is never freed.
        unsafe {
            match self.adder {
                Adder::Plain(add) => add(instruction, ADD, self.value, 1),
                Adder::Scoreboard(add, find, board) => {
                    // The entry exists only once the CPU does, and moves only if more are added.
                    self.value = find(board, 0);
                    add(instruction, ADD, ScoreboardEntry(board, 0), 1);
                }
            }
        }
    }

    #[inline]
    pub(super) fn take(&mut self) -> u64 {
        // SAFETY: it is never freed, and translated code does not run during a callback.
        unsafe { self.value.replace(0) }
    }
}
