//! The machine code of which tests make blocks.

use pmu_sim::internal::{Access, Modelling, Pipeline};
use pmu_tests::Rig;

pub(crate) const NOP: &[u8] = &[0x90];
pub(crate) const LOAD: &[u8] = &[0x48, 0x8B, 0x03];
pub(crate) const STORE: &[u8] = &[0x48, 0x89, 0x03];
pub(crate) const ADD_TO_MEMORY: &[u8] = &[0x48, 0x01, 0x03];
pub(crate) const DIVIDE: &[u8] = &[0x48, 0xF7, 0xF1];
pub(crate) const LONG_MOVE: &[u8] = &[0x48, 0xB8, 1, 2, 3, 4, 5, 6, 7, 8];
pub(crate) const JNE: &[u8] = &[0x75, 0x10];
pub(crate) const JUMP: &[u8] = &[0xEB, 0x10];
pub(crate) const INDIRECT_JUMP: &[u8] = &[0xFF, 0xE0];
pub(crate) const CALL: &[u8] = &[0xE8, 0, 1, 0, 0];
pub(crate) const RETURN: &[u8] = &[0xC3];
pub(crate) const SYSCALL: &[u8] = &[0x0F, 0x05];
pub(crate) const REP_MOVSQ: &[u8] = &[0xF3, 0x48, 0xA5];

pub(crate) fn access(index: usize, address: u64, is_store: bool) -> Access {
    Access::from_bits(address | (index as u64) << 48 | u64::from(is_store) << 57 | 3 << 58)
}

pub(crate) fn modelled(rig: &Rig) -> Pipeline {
    Pipeline::new(&rig.cpu, Modelling::Everything)
}
