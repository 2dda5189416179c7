//! Whatever is written to the recorders' registers and tables, the simulator carries on.

use crate::program::Program;
use crate::{fill, simulator};
use pmu_core::Ring;
use pmu_sim::{Hostility, Moment, Surprise};

const REGISTERS: [u32; 24] = [
    0x10, 0xC1, 0xC2, 0x186, 0x187, 0x1C8, 0x1C9, 0x1D9, 0x309, 0x38D, 0x38F, 0x390, 0x3F1, 0x3F2,
    0x560, 0x561, 0x570, 0x570, 0x571, 0x580, 0x581, 0x600, 0x14CE, 0x14CF,
];

#[test]
fn random_registers_and_tables_neither_panic_nor_hang() {
    let (mut records, mut traced) = (0, 0);
    for (seed, preset) in (0..300).zip(pmu_tests::WORKING_PRESETS.iter().cycle()) {
        let (cpu, mut random) = (simulator(preset), fastrand::Rng::with_seed(seed));
        let (memory, mut program) = (cpu.pin(1 << 16), Program::user(seed));
        let (linear, physical) = (memory.linear(), memory.physical().0);
        cpu.set_hostility(Hostility::seeded(seed).deferred_tips().padding().long_tnts());
        fill(&memory, 4, &[linear + 512, linear + 512, linear + 60_000, linear + 9000, !2, !0]);
        for (address, value) in [(0x600, linear), (0x186, 0x43_00C4), (0xC1, !9), (0x3F1, 1)] {
            _ = cpu.write_msr(address, value);
        }
        for _ in 0..400 {
            let value = match random.u8(..9) {
                0 => 1 << random.u8(..64),
                1 => random.u64(..64).wrapping_neg(),
                2 => random.u64(..16),
                3 => linear,
                4 => physical + (random.u64(..16) << 12) + [0, 1, 4, 16, 64][random.usize(..5)],
                5 => random.u64(..) & 0x0F00_3F0E | 0x2009,
                6 => cpu.read_msr(0x570).unwrap_or(0) & !1,
                7 => 0x43_00C4 | random.u64(..2) << 34,
                _ => random.u64(..),
            };
            match random.u8(..32) {
                0 => fill(&memory, random.usize(..16), &[value]),
                1 => cpu.surprise(Surprise::TraceOverflow(9), Moment::AfterInstructions(3)),
                2 => cpu.run(random.u64(..1 << 16), Ring::User),
                3 => cpu.idle(value),
                4..8 => program.run(&cpu, 100),
                _ => _ = cpu.write_msr(REGISTERS[random.usize(..REGISTERS.len())], value),
            }
            traced += cpu.read_msr(0x571).map_or(0, |status| status >> 32);
        }
        records += cpu.truth().records;
    }
    assert!(records > 0 && traced > 0, "{records}, {traced}");
}
