//! The few functions of QEMU's plugin interface that are used.
//!
//! The plugin must call only those that every QEMU which loads it has, since all that it names are
//! looked up as it is loaded.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

pub(crate) type Id = u64;
pub(crate) type Block = *mut c_void;
pub(crate) type Instruction = *mut c_void;

pub(crate) const NO_REGISTERS: c_int = 0;
/// Reads and writes.
pub(crate) const BOTH: c_int = 3;
pub(crate) const ADD: c_int = 0;

#[repr(C)]
pub(crate) struct Info {
    _target: *const c_char,
    _oldest_version: c_int,
    pub(crate) version: c_int,
    _is_system: bool,
    _cpus: c_int,
    pub(crate) most_cpus: c_int,
}

unsafe extern "C" {
    pub(crate) safe fn _exit(status: c_int) -> !;

    // From version 7 of the interface on, the registrations with `data` pass that to their callback,
    // after its other arguments, and no longer pass the id first. Older versions ignore `data`.
    pub(crate) safe fn qemu_plugin_register_vcpu_tb_trans_cb(
        id: Id,
        callback: extern "C" fn(Id, Block),
        data: usize,
    );
    pub(crate) safe fn qemu_plugin_register_flush_cb(
        id: Id,
        callback: extern "C" fn(Id),
        data: usize,
    );
    pub(crate) safe fn qemu_plugin_reset(id: Id, when_done: extern "C" fn(Id), data: usize);
    pub(crate) safe fn qemu_plugin_mem_size_shift(info: u32) -> c_uint;
    pub(crate) safe fn qemu_plugin_mem_is_store(info: u32) -> bool;

    pub(crate) fn qemu_plugin_tb_n_insns(block: Block) -> usize;
    pub(crate) fn qemu_plugin_tb_get_insn(block: Block, index: usize) -> Instruction;
    pub(crate) fn qemu_plugin_insn_vaddr(instruction: Instruction) -> u64;
    pub(crate) fn qemu_plugin_insn_haddr(instruction: Instruction) -> *mut u8;
    /// Up to QEMU 9.0 it takes only the instruction, and returns the address of its bytes. Later it
    /// copies them, and returns how many.
    fn qemu_plugin_insn_data(instruction: Instruction, to: *mut u8, room: usize) -> usize;
    fn qemu_plugin_insn_size(instruction: Instruction) -> usize;

    pub(crate) fn qemu_plugin_register_vcpu_tb_exec_cb(
        block: Block,
        callback: extern "C" fn(c_uint, u64),
        flags: c_int,
        data: u64,
    );
    pub(crate) fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: Instruction,
        callback: extern "C" fn(c_uint, u64),
        flags: c_int,
        data: u64,
    );
    pub(crate) fn qemu_plugin_register_vcpu_mem_cb(
        instruction: Instruction,
        callback: extern "C" fn(c_uint, u32, u64, u64),
        flags: c_int,
        kinds: c_int,
        data: u64,
    );
}

/// Ends QEMU. A count with a silent hole in it would be worse than none.
pub(crate) fn fail(why: &str) -> ! {
    eprintln!("pmu: {why}");
    _exit(125)
}

/// The arguments of a plugin's entry.
///
/// # Safety
/// `arguments` must lead to `count` C strings, which outlive the result.
pub(crate) unsafe fn arguments<'a>(
    count: c_int,
    arguments: *const *const c_char,
) -> Vec<Cow<'a, str>> {
    // SAFETY: the caller says so.
    let argument = |index| unsafe { CStr::from_ptr(*arguments.add(index)) }.to_string_lossy();
    (0..count as usize).map(argument).collect()
}

/// Appends an instruction's bytes, and returns how many they are.
///
/// # Safety
/// The instruction must be of the block that is being translated.
pub(crate) unsafe fn append_code(instruction: Instruction, code: &mut Vec<u8>) -> usize {
    let mut copy = [0; 16];
    // SAFETY: the old function ignores the further arguments, and its result has so many bytes.
    let bytes = unsafe {
        let size = qemu_plugin_insn_size(instruction).min(copy.len());
        match qemu_plugin_insn_data(instruction, copy.as_mut_ptr(), size) {
            ..=16 => &copy[..size],
            address => std::slice::from_raw_parts(address as *const u8, size),
        }
    };
    code.extend(bytes);
    bytes.len()
}
