//! An entry asks the hypervisor for all that the guest's registers call for, and for no more.

use crate::ept::*;
use crate::vm::*;
use pmu_core::Event;
use pmu_core::vpmu::{Entry, Mode, VmxControls};
use pmu_tests::Rig;

/// The entry that follows these writes, after which the guest does not run.
pub(crate) fn entry_after(vm: &mut Vm<'_>, writes: &[(u32, u64)]) -> Entry {
    let (vcpu, pmu) = (&mut vm.vcpu, &vm.rig.pmu);
    writes.iter().for_each(|&(msr, value)| vcpu.vpmu.write_msr(pmu, msr, value).unwrap());
    let entry = vcpu.vpmu.enter_with(pmu, vcpu.controls).unwrap();
    vcpu.vpmu.exit(pmu).unwrap();
    entry
}

#[test]
fn each_feature_asks_for_its_own_controls_and_fields() {
    let rig = Rig::new("pantherlake-p");
    let (counts, precise) = ((SELECT0, BRANCHES), (CFG_C0, 1 << 63));
    // Those for IA32_DEBUGCTL are always there.
    for (writes, [entry, exit, secondary, tertiary], fields) in [
        (&[precise][..], [0; 4], &[][..]),
        (&[counts], [1 << 13, 1 << 12, 0, 0], &[0x2808, 0x2C04]),
        (&[counts, precise], [1 << 13, 1 << 12, 0, 1 << 12], &[0x2808, 0x2C04]),
        (&[(LBR_CTL, 1)], [1 << 21, 1 << 26, 0, 0], &[0x2816]),
        (&[(TRACE_CTL, 0x101)], [3 << 17, 3 << 24, 1 << 19 | 1 << 24, 0], &[0x2814]),
        (&[(TRACE_STATUS, 0x10), (TRACE_CTL, 0x101)], [0; 4], &[]),
    ] {
        let it = entry_after(&mut EptVm::new(&rig, Mode::Emulated).vm, writes);
        let asked = [it.entry_controls(), it.exit_controls(), it.secondary_controls()];
        assert_eq!(asked, [entry | 4, exit | 4, secondary], "{writes:x?}");
        assert_eq!(it.tertiary_controls(), u64::from(tertiary), "{writes:x?}");
        assert!(it.vmcs_fields().map(|it| it.0).eq([&[0x2802], fields].concat()), "{writes:x?}");
        assert_eq!(it.entry_msr_loads().chain(it.exit_msr_loads()).count(), 0);
    }
}

#[test]
fn only_what_a_debug_exception_could_clear_is_read_back_and_only_in_one_way() {
    let rig = Rig::new("sapphirerapids");
    let busy = &[(DEBUGCTL, 2), (LBR_CTL, 7)][..];
    let frozen = &[(DEBUGCTL, FREEZE), (LBR_CTL, 7), (0x391, 1 << 58)][..];
    for (writes, controls, stores, reads) in [
        (busy, VmxControls::ALL, &[][..], &[0x2802, 0x2816][..]),
        (busy, VmxControls::new(1 << 21, 0), &[DEBUGCTL], &[0x2816]),
        (busy, VmxControls::new(0, 1 << 26), &[DEBUGCTL], &[0x2816]),
        (busy, VmxControls::new(1 << 13 | 4, 1 << 12 | 4), &[LBR_CTL], &[0x2802]),
        (frozen, VmxControls::ALL, &[], &[]),
        (frozen, VmxControls::NONE, &[], &[]),
    ] {
        let (mut vm, mut read) = (Vm::new(&rig, Mode::Emulated), Vec::new());
        vm.vcpu.controls = controls;
        let stored = Vec::from_iter(entry_after(&mut vm, writes).exit_msr_stores().map(|it| it.0));
        vm.vcpu.vpmu.read_back_msr(CONTROL, 0);
        vm.vcpu.vpmu.read_back(|field| (read.push(field), !0).1);
        assert_eq!((&stored[..], &read[..]), (stores, reads), "{controls:x?}");
        assert_eq!(vm.vcpu.vpmu.read_msr(&rig.pmu, LBR_CTL), Ok(7));
    }
}

#[test]
fn a_guest_reaches_only_what_is_in_use_with_no_exit() {
    let rig = Rig::new("graniterapids");
    for mode in MODES {
        let mut vm = EptVm::new(&rig, mode).vm;
        let mut last = None;
        for (write, counters, lbr) in [
            ((SELECT0, 0x40_00C4), false, false),
            ((SELECT0, 0x41_0100), false, false),
            ((SELECT0, BRANCHES), true, false),
            ((LBR_CTL, 6), true, false),
            ((DATA_CFG, 8), true, false),
            ((PEBS_ENABLE, 1), true, true),
            ((DATA_CFG, 2), true, false),
            ((LBR_CTL, 7), true, true),
        ] {
            let entry = entry_after(&mut vm, &[write]);
            let open = [counters, lbr].map(|it| it && mode == Mode::PassThrough);
            let passes = [PMC0, METRICS, 0x1500, SELECT0]
                .map(|msr| vm.vcpu.vpmu.intercepts(msr))
                .map(|it| [!it.read, !it.write]);
            assert_eq!(passes, [[open[0]; 2], [open[0]; 2], [open[1], false], [false; 2]]);
            assert_eq!((entry.rdpmc_exits, entry.lbr_control.is_some()), (!open[0], lbr));
            assert_eq!(entry.intercepts_changed, last.replace(open) != Some(open));
            assert_eq!(entry.tertiary_controls(), 0);
        }
    }
}

#[test]
fn the_processor_does_a_guests_freeze_only_where_that_is_safe() {
    for (preset, hosts, is_safe) in [
        ("icelake", Event::CYCLES, true),
        ("icelake", Event::CYCLES.with_guests(), false),
        ("firmware-owned", Event::CYCLES, false),
        ("nehalem", Event::CYCLES, false),
        ("goldmont", Event::CYCLES, false),
    ] {
        let rig = Rig::new(preset);
        rig.open(hosts);
        let entry = entry_after(&mut Vm::new(&rig, Mode::Emulated), &[(DEBUGCTL, FREEZE)]);
        assert_eq!(entry.debugctl & FREEZE != 0, is_safe, "{preset}");
    }
}
