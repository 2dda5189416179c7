//! What follows the overflow of a guest's counter that has PEBS.

use crate::ept::*;
use crate::pebs::{branch, rigs, run};
use crate::vm::*;
use pmu_core::{Event, vpmu::Mode};
use pmu_tests::Rig;

/// Flips these bits of each register in turn, while a counter waits to write its record.
fn flip_while_armed(kernel: &mut impl Kernel, flips: &[(u32, u64)]) {
    kernel.start_pebs(0x2000, false);
    kernel.repeat(branch(0), 130);
    for &(msr, bits) in flips {
        let value = kernel.read(msr);
        kernel.write(msr, value ^ bits);
    }
}

#[test]
fn a_write_disarms_a_counter_only_if_it_would_on_a_bare_processor() {
    fn outcome(kernel: &mut impl Kernel, delay: u64) -> (usize, [u64; 2]) {
        run(kernel, 130..131 + delay);
        (kernel.records().len(), [STATUS, 0x392].map(|msr| kernel.read(msr)))
    }
    for (preset, own, other) in [
        ("graniterapids", (PEBS_ENABLE, 4), (PEBS_ENABLE, 8)),
        ("pantherlake-p", (CFG_C0 + 8, 1 << 63), (CFG_C0 + 12, 1 << 63)),
    ] {
        for (flips, is_disturbed) in [
            (&[(FULL_PMC0 + PRECISE, 200)][..], true),
            (&[(FULL_PMC0 + 3, 200), other, (SELECT0 + 3, BRANCHES), other], true),
            (&[(FULL_PMC0 + 3, 200), other, (SELECT0 + 3, BRANCHES), other], false),
            (&[(STATUS_RESET, 4)], true),
            (&[(CONTROL, 4); 2], true),
            (&[(0x391, 1)], false),
            (&[(SELECT0 + PRECISE, KERNEL)], false),
            (&[own; 2], true),
            (&[own; 2], false),
        ] {
            let (rig, mut bare) = (Rig::new(preset), Bare::new(preset));
            let mut guest = EptVm::new(&rig, Mode::PassThrough);
            flip_while_armed(&mut guest, flips);
            flip_while_armed(&mut bare, flips);
            if is_disturbed {
                rig.pmu.close(rig.open(Event::BRANCHES)).unwrap();
            }
            let seen = outcome(&mut guest, is_disturbed.into());
            assert_eq!(seen, outcome(&mut bare, 0), "{preset}, {flips:x?}");
        }
    }
}

#[test]
fn a_precise_counter_with_int_interrupts_only_if_an_exit_finds_it_waiting() {
    for (preset, rig, mode) in rigs().take(2) {
        let mut guest = EptVm::new(&rig, mode);
        guest.start_pebs(0x2000, false);
        guest.write(SELECT0 + PRECISE, BRANCHES | INTERRUPT);
        let pmis = [140, 121, 0, 1].map(|branches| {
            guest.write(LVT, 0x400);
            guest.repeat(branch(0), branches);
            guest.vm.pmis.len()
        });
        assert_eq!((pmis, rig.cpu.truth().pmis), ([0, 1, 1, 1], 0), "{preset}, {mode:?}");
    }
}

#[test]
fn a_fixed_counter_writes_records_and_interrupts_as_on_a_bare_processor() {
    fn scene(kernel: &mut impl Kernel) -> (Vec<Vec<u64>>, u64) {
        kernel.start_pebs(0x2000, false);
        let is_architectural = kernel.is_architectural();
        let (msr, enable) =
            if is_architectural { (0x1983, 5 << 61) } else { (PEBS_ENABLE, 1 << 32) };
        kernel.write(msr, enable);
        [FIXED0, FIXED0 + 1].into_iter().for_each(|msr| kernel.write(msr, (1 << 48) - 130));
        kernel.write(FIXED_CTRL, u64::from(!is_architectural) << 32 | 0xA2);
        kernel.write(CONTROL, 3 << 32);
        kernel.repeat(branch(0), 140);
        (kernel.records(), kernel.read(STATUS))
    }
    for preset in ["graniterapids", "pantherlake-p"] {
        let rig = Rig::new(preset);
        let mut guest = EptVm::new(&rig, Mode::Emulated);
        guest.write(LVT, 0x400);
        assert_eq!(scene(&mut guest), scene(&mut Bare::new(preset)));
        assert_eq!((guest.records().len(), guest.vm.pmis.len()), (1, 1));
    }
}
