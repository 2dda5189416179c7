//! What a stepper makes of machine code.

use crate::blocks::*;
use pmu_core::Ring;
use pmu_sim::internal::{Access, Block};
use pmu_sim::{Branch, Stepper};

fn stopped_at(ip: u64, code: &[u8]) -> Stepper {
    let mut stepper = Stepper::new();
    stepper.stop_at(ip, Ring::User, 1, |_, bytes| bytes[..code.len()].copy_from_slice(code));
    stepper
}

#[test]
fn a_block_has_the_instructions_that_single_steps_give() {
    let code = [LOAD, ADD_TO_MEMORY, DIVIDE, LONG_MOVE, JNE];
    let block = Block::decode(0x1000, &code.concat());
    for (index, bytes) in code.iter().enumerate() {
        let next_ip = if index == 4 { 0x1025 } else { block.ip_of(index + 1) };
        let stepped = stopped_at(block.ip_of(index), bytes).retired(next_ip);
        assert_eq!(Some(block.instruction(index, 0x1025)), stepped);
    }
    assert_eq!((block.len(), block.end_ip(), block.branch()), (5, 0x1015, Some(Branch::NotTaken)));
    let broken = Block::decode(0, &[0x90, 0x06, 0xC3, 0xC3]);
    assert_eq!((broken.len(), broken.branch(), broken.end_ip()), (2, None, 4));
}

#[test]
fn a_stepper_tells_the_accesses_to_come() {
    let general = core::array::from_fn(|number| (number as u64) << 12);
    for (code, expected) in [
        (ADD_TO_MEMORY, &[(0x3000, 8, false), (0x3000, 8, true)][..]),
        (CALL, &[(0x3FF8, 8, true)]),
        (REP_MOVSQ, &[(0x6000, 8, false), (0x7000, 8, true)]),
        (&[0x8B, 0x05, 0x10, 0, 0, 0], &[(0x116, 4, false)]), // mov eax, [rip + 0x10]
        (&[0x64, 0x42, 0x8A, 0x04, 0x49], &[(0x71_3000, 1, false)]), // mov al, fs:[rcx + 2 * r9]
        (&[0xC4, 0xE2, 0x6D, 0x90, 0x04, 0x08], &[]),         // vpgatherdd
    ] {
        let expected: Vec<_> =
            expected.iter().map(|&(at, size, is_store)| Access::new(at, size, is_store)).collect();
        assert_eq!(stopped_at(0x100, code).accesses(&general, 0x70_0000, 0), expected, "{code:x?}");
    }
    assert_eq!(stopped_at(0x100, REP_MOVSQ).accesses(&[0; 16], 0, 0), []);
}
