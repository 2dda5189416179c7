//! A guest that writes random values to every register of the PMU.

use crate::vm::*;
use fastrand::Rng;
use pmu_core::{Ring, Vpmu};
use pmu_sim::vmx::Step;
use pmu_sim::{Branch, Instruction, Simulator, Warning};
use pmu_tests::Rig;

/// Where each has its code, so that an address in the LBR tells whose it is.
pub(crate) const GUEST_PAGES: [u64; 2] = [0xA_5000, 0xB_5000];
pub(crate) const HOST_PAGE: u64 = 0xC_5000;

const EDGE: u64 = 1 << 18;
const INVERT: u64 = 1 << 23;

fn random_msr(random: &mut Rng) -> u32 {
    let number = random.u32(..4);
    match random.u32(..12) {
        0..3 => Vpmu::msrs().nth(random.usize(..Vpmu::msrs().count())).unwrap(),
        3 | 4 => SELECT0 + random.u32(..8),
        5 | 6 => [PMC0, FULL_PMC0, FIXED0][random.usize(..3)] + number,
        7 | 8 => FIXED_CTRL + random.u32(..6),
        9 => [DEBUGCTL, DEBUGCTL, LBR_CTL, 0x1C8][number as usize],
        10 => [0x680, 0x6C0, 0x1500, 0xDC0][number as usize] + random.u32(..4),
        _ => [0x1A6, 0x3F1, 0x600, 0x570, METRICS, 0x1C9, 0x14CF][random.usize(..7)],
    }
}

/// Wholly random values nearly always fault, so most are kept to the bits that a register may take.
fn random_value(msr: u32, random: &mut Rng) -> u64 {
    let bits = random.u64(..);
    match (random.u32(..8), msr) {
        (0, _) => bits,
        (1, _) => bits >> random.u32(..64),
        (2, _) => 1 << random.u32(..64),
        (_, 0x186..=0x18F) => {
            0x40_0000 | bits & 0x13_0000 | [0xC0, 0xC4, 0x3C, 0x81D0][random.usize(..4)]
        }
        (_, 0xC1..=0xCA | 0x309..=0x30F | 0x4C1..=0x4CA) => (1 << 48) - random.u64(1..300),
        (_, FIXED_CTRL) => bits & [0xBBB, 0xBBBB][random.usize(..2)],
        (_, CONTROL) => {
            (bits | random.u64(..)) & [0x7_0000_000F, 0x1_000F_0000_00FF][random.usize(..2)]
        }
        (_, STATUS_RESET) => bits & 0xF | 0x7_0000_0000 | random.u64(..4) << 58,
        (_, DEBUGCTL) => bits & 0x1801,
        (_, LBR_CTL) => bits & 0x7F_000F | 1,
        _ => bits & 0x1F,
    }
}

pub(crate) fn random_run(ip: u64, random: &mut Rng) -> (Instruction, u64) {
    let plain =
        Instruction::at(ip + 4 * random.u64(..64), [Ring::User, Ring::Kernel][random.usize(..2)]);
    let kinds =
        [plain, plain.load(), plain.branch(Branch::Taken, ip), plain.branch(Branch::Call, ip)];
    (kinds[random.usize(..4)], random.u64(1..100))
}

pub(crate) struct Tenant<'a> {
    pub(crate) vm: Vm<'a>,
    pub(crate) ip: u64,
    /// `None` on an unkind host, where the guest's counts depend on skid.
    pub(crate) twin: Option<Simulator>,
    pub(crate) compared: u64,
}

impl Tenant<'_> {
    pub(crate) fn act(&mut self, random: &mut Rng) {
        let msr = random_msr(random);
        self.vm.vcpu.vpmu.set_lvt(0x400);
        match random.u32(..8) {
            0 | 1 => {
                let (first, times) = random_run(self.ip, random);
                self.vm.step(Step::Run(first, times));
                self.twin.iter().for_each(|twin| twin.repeat(first, times));
            }
            2..5 => {
                let value = random_value(msr, random);
                self.access(msr, Some(self.comparable(msr, value)));
            }
            _ => self.access(msr, None),
        }
    }

    /// No register holds the state of an edge detector, so a switch loses it. No policy allows event
    /// number 0. The inverse of an event is undefined on a counter that lacks it, and none lacks branches.
    fn comparable(&self, msr: u32, value: u64) -> u64 {
        match msr {
            _ if self.twin.is_none() => value,
            0x186..=0x18F if value & INVERT != 0 => value & !EDGE & !0xFFFF | 0xC4,
            0x186..=0x18F => value & !EDGE | u64::from(value as u8 == 0),
            _ => value,
        }
    }

    fn access(&mut self, msr: u32, value: Option<u64>) {
        // An entry brings the intercepts up to date.
        self.vm.user(0);
        let (vpmu, pmu) = (&mut self.vm.vcpu.vpmu, &self.vm.rig.pmu);
        let intercepts = vpmu.intercepts(msr);
        let exits = if value.is_some() { intercepts.write } else { intercepts.read };
        // One that exits has no cycle, so both the guest and its twin leave it uncounted.
        let answer = match value {
            None if exits => vpmu.read_msr(pmu, msr).ok(),
            Some(value) if exits => vpmu.write_msr(pmu, msr, value).ok().map(|()| 0),
            _ => self
                .vm
                .step(value.map_or(Step::Rdmsr(msr), |it| Step::Wrmsr(msr, it)))
                .unwrap()
                .ok(),
        };
        let Some(answer) = answer else { return };
        if matches!(msr, 0x680..=0x6DF | 0x1500..=0x163F) {
            let owner = answer & 0xFFFF_FFFF_F000;
            assert!(
                owner == self.ip || ![GUEST_PAGES[0], GUEST_PAGES[1], HOST_PAGE].contains(&owner),
                "{answer:#x}"
            );
        }
        let Some(twin) = &self.twin else { return };
        let bare =
            value.map_or_else(|| twin.read_msr(msr), |it| twin.write_msr(msr, it).map(|()| 0));
        let differs_by_right = match msr {
            // The policy, rounded fractions, and the cycles between two branches.
            0x345 | METRICS => u64::MAX,
            0xDC0..=0xDDF | 0x1200..=0x123F => 1 << 60 | 0xFFFF,
            0x6C0..=0x6DF => 0xFFFF << 48,
            _ => 0,
        };
        assert_eq!(
            bare.map(|bare| (bare ^ answer) & !differs_by_right),
            Ok(0),
            "{msr:#x} is {answer:#x}"
        );
        self.compared += 1;
        twin.repeat(Step::Rdmsr(msr).instruction(), (!exits).into());
    }
}

/// Takes the simulator's warnings, of which a guest may cause some.
pub(crate) fn assert_only_guests_are_harmed(rig: &Rig) {
    for warning in rig.cpu.take_warnings() {
        use Warning::*;
        let harms_only_the_guest = matches!(
            warning,
            SignExtended { .. }
                | BadPeriod { .. }
                | MetricsOutOfStep
                | CallStackFilter
                | CallStackFreezes
        );
        assert!(harms_only_the_guest, "{warning}");
    }
}
