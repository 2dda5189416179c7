//! The simulator also runs in signal handlers, where it must not allocate.

use crate::allocator::allocations;
use crate::pebs::Store;
use crate::program::Program;
use crate::trace_registers::*;
use crate::{DEBUGCTL, Registers};

#[test]
fn no_recorder_allocates() {
    let store = Store::on(pmu_tests::machine("icelake"));
    let (ring, mut program) = (store.cpu.pin(4096), Program::user(1));
    let instructions = Vec::from_iter((0..20_000).map(|_| program.step()));
    let made = allocations(|| {
        store.cpu.set(&[(DEBUGCTL, 1), (0x3F2, 31 << 24 | 0xF), (BASE, ring.physical().0)]);
        store
            .sample(1, 1 << 34 | 0xC0, 999)
            .cpu
            .set(&[(CTL, USER | BRANCHES | TSC | MTC | CYC | ON)]);
        instructions.iter().for_each(|&instruction| store.cpu.execute(instruction));
        stop(&store.cpu);
    });
    assert_eq!((made, store.cpu.truth().records), (0, 20));
}
