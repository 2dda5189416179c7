//! The few functions of QEMU's plugin interface that are used, as version 1 has them.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub(super) type Id = u64;
pub(super) type Block = *mut c_void;
pub(super) type Instruction = *mut c_void;

pub(super) const NO_REGISTERS: c_int = 0;
/// Reads and writes.
pub(super) const BOTH: c_int = 3;
pub(super) const ADD: c_int = 0;

type OnSyscall = extern "C" fn(Id, c_uint, i64, u64, u64, u64, u64, u64, u64, u64, u64);

unsafe extern "C" {
    pub(super) safe fn qemu_plugin_register_vcpu_tb_trans_cb(
        id: Id,
        callback: extern "C" fn(Id, Block),
    );
    pub(super) safe fn qemu_plugin_register_vcpu_syscall_cb(id: Id, callback: OnSyscall);
    pub(super) safe fn qemu_plugin_register_vcpu_syscall_ret_cb(
        id: Id,
        callback: extern "C" fn(Id, c_uint, i64, i64),
    );
    pub(super) safe fn qemu_plugin_reset(id: Id, when_done: extern "C" fn(Id));
    pub(super) safe fn qemu_plugin_mem_size_shift(info: u32) -> c_uint;
    pub(super) safe fn qemu_plugin_mem_is_store(info: u32) -> bool;
    pub(super) fn qemu_plugin_path_to_binary() -> *const c_char;

    pub(super) fn qemu_plugin_tb_n_insns(block: Block) -> usize;
    pub(super) fn qemu_plugin_tb_get_insn(block: Block, index: usize) -> Instruction;
    pub(super) fn qemu_plugin_insn_vaddr(instruction: Instruction) -> u64;
    pub(super) fn qemu_plugin_insn_haddr(instruction: Instruction) -> *mut c_void;
    pub(super) fn qemu_plugin_insn_data(instruction: Instruction) -> *const u8;
    pub(super) fn qemu_plugin_insn_size(instruction: Instruction) -> usize;

    pub(super) fn qemu_plugin_register_vcpu_tb_exec_cb(
        block: Block,
        callback: extern "C" fn(c_uint, u64),
        flags: c_int,
        data: u64,
    );
    pub(super) fn qemu_plugin_register_vcpu_insn_exec_inline(
        instruction: Instruction,
        operation: c_int,
        to: *mut u64,
        amount: u64,
    );
    pub(super) fn qemu_plugin_register_vcpu_mem_inline(
        instruction: Instruction,
        kinds: c_int,
        operation: c_int,
        to: *mut u64,
        amount: u64,
    );
    pub(super) fn qemu_plugin_register_vcpu_mem_cb(
        instruction: Instruction,
        callback: extern "C" fn(c_uint, u32, u64, u64),
        flags: c_int,
        kinds: c_int,
        data: u64,
    );
}
