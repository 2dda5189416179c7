//! A virtual CPU whose guest does what a test says, at once.

use pmu_core::vpmu::GuestPmi;
use pmu_core::vpmu::{Mode, Policy};
use pmu_core::{MsrFault, Ring, Vpmu};
use pmu_sim::vmx::Step;
use pmu_sim::{Branch, Instruction};
use pmu_tests::Rig;
use pmu_tests::vcpu::Vcpu;

pub(crate) use pmu_tests::vcpu::LVT;
pub(crate) const PMC0: u32 = 0xC1;
pub(crate) const SELECT0: u32 = 0x186;
pub(crate) const DEBUGCTL: u32 = 0x1D9;
pub(crate) const FIXED0: u32 = 0x309;
pub(crate) const METRICS: u32 = 0x329;
pub(crate) const FIXED_CTRL: u32 = 0x38D;
pub(crate) const STATUS: u32 = 0x38E;
pub(crate) const CONTROL: u32 = 0x38F;
pub(crate) const STATUS_RESET: u32 = 0x390;
pub(crate) const FULL_PMC0: u32 = 0x4C1;
pub(crate) const LBR_CTL: u32 = 0x14CE;

/// Event selects that are enabled for user code.
pub(crate) const INSTRUCTIONS: u64 = 0x41_00C0;
pub(crate) const BRANCHES: u64 = 0x41_00C4;
pub(crate) const KERNEL: u64 = 1 << 17;
pub(crate) const INTERRUPT: u64 = 1 << 20;
pub(crate) const FREEZE_LBRS: u64 = 1 << 11;
pub(crate) const FREEZE: u64 = 1 << 12;

pub(crate) const MODES: [Mode; 2] = [Mode::Emulated, Mode::PassThrough];
/// Where a guest's user code is.
pub(crate) const GUEST_IP: u64 = 0x7000_0000;

/// Presets with legacy freeze, with legacy LBR, and with architectural LBR, each in both modes.
pub(crate) fn rigs() -> impl Iterator<Item = (Rig, Mode)> {
    let presets = ["haswell", "skylake", "icelake", "sapphirerapids"];
    presets.into_iter().flat_map(|preset| MODES.map(|mode| (Rig::new(preset), mode)))
}

pub(crate) struct Vm<'a> {
    pub(crate) rig: &'a Rig,
    pub(crate) vcpu: Vcpu,
    /// The PMIs that have been injected.
    pub(crate) pmis: Vec<GuestPmi>,
}

impl<'a> Vm<'a> {
    pub(crate) fn new(rig: &'a Rig, mode: Mode) -> Self {
        Self::with(rig, rig.pmu.guest_policy(mode).unwrap())
    }

    pub(crate) fn with(rig: &'a Rig, policy: Policy) -> Self {
        Self { rig, vcpu: Vcpu::new(Vpmu::new(policy)), pmis: Vec::new() }
    }

    /// Runs one step to its end, and returns its answer if it has one.
    pub(crate) fn step(&mut self, step: Step) -> Option<Result<u64, MsrFault>> {
        self.vcpu.guest.push(step);
        while let Some(pmi) = self.vcpu.run(&self.rig.cpu, &self.rig.pmu).unwrap() {
            self.pmis.push(pmi);
        }
        self.vcpu.guest.take_answers().pop()
    }

    pub(crate) fn faults(&mut self, step: Step) -> bool {
        self.step(step).unwrap().is_err()
    }

    #[track_caller]
    pub(crate) fn read(&mut self, msr: u32) -> u64 {
        self.step(Step::Rdmsr(msr)).unwrap().expect("the read faulted")
    }

    #[track_caller]
    pub(crate) fn write(&mut self, msr: u32, value: u64) {
        self.step(Step::Wrmsr(msr, value)).unwrap().expect("the write faulted");
    }

    pub(crate) fn user(&mut self, instructions: u64) {
        self.step(Step::Run(Instruction::at(GUEST_IP, Ring::User), instructions));
    }

    /// Takes the branch at `ip` so many times.
    pub(crate) fn branches(&mut self, ip: u64, times: u64) {
        self.step(Step::Run(Instruction::at(ip, Ring::User).branch(Branch::Taken, ip), times));
    }

    /// Has counter 0 send an NMI after so many of the events of `selector`.
    pub(crate) fn arm(&mut self, selector: u64, period: u64) {
        self.write(PMC0, period.wrapping_neg());
        self.write(LVT, 0x400);
        self.write(SELECT0, selector | INTERRUPT);
    }

    /// Records every branch in user code, until a PMI.
    pub(crate) fn start_lbr(&mut self) {
        if self.has_legacy_lbr() {
            self.write(0x1C8, 1);
        } else {
            self.write(LBR_CTL, 0x7F_0005);
        }
        self.write(DEBUGCTL, FREEZE_LBRS | 1);
    }

    /// The sources of the last branches, newest first.
    pub(crate) fn last_branches(&mut self) -> Vec<u64> {
        let depth = if self.faults(Step::Rdmsr(0x69F)) && self.has_legacy_lbr() { 16 } else { 32 };
        let top = self.has_legacy_lbr().then(|| self.read(0x1C9) as u32);
        let address = |age| top.map_or(0x1500 + age, |top| 0x680 + (top + depth - age) % depth);
        (0..depth).map(|age| self.read(address(age))).filter(|from| *from != 0).collect()
    }

    fn has_legacy_lbr(&self) -> bool {
        !self.rig.pmu.capabilities().unwrap().cpuid.architectural_lbr
    }
}
