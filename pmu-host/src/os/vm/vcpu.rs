//! One CPU of a guest: the driver on a simulator, and a [`Vpmu`] on the driver.
//!
//! The simulator retires only the guest's instructions, so it stays in the guest unless an access or
//! a PMI has to be handled. SVM switches none of the PMU's registers, so that is done here.

use super::{GuestError, cpuid};
use crate::cpu::{Cpu, Supplies};
use pmu_core::vpmu::{Entry, GuestFault, Mode};
use pmu_core::{Cpuid, Interrupted, Options, Pmi, Pmu, Ring, Vpmu};
use pmu_qemu::system::Cause;
use pmu_sim::internal::Modelling;
use pmu_sim::{Machine, Simulator};

const MISC_ENABLE: u32 = 0x1A0;
const DEBUGCTL: u32 = 0x1D9;
const GLOBAL_CTRL: u32 = 0x38F;
const LBR_CTL: u32 = 0x14CE;
/// HLE and RTM, in EBX of CPUID leaf 7.
const TSX: u32 = 1 << 4 | 1 << 11;
/// MISC_ENABLE as QEMU resets it.
const FAST_STRINGS: u64 = 1;
/// An unmasked LVT entry for the virtual PMU. The guest's real entry is in QEMU's APIC, and the caller
/// applies that one.
const OPEN_LVT: u32 = 0x400;

type HostDriver = Pmu<Simulator, 16, 16>;

pub(crate) struct Vcpu {
    /// Where the guest's instructions retire.
    pub(crate) cpu: Cpu,
    machine: Machine,
    simulator: Simulator,
    driver: Box<HostDriver>,
    vpmu: Vpmu,
    /// The register values for the last VM entry.
    entry: Entry,
    misc_enable: u64,
    /// Whether the virtual PMU has raised a PMI that nobody has taken.
    has_pmi: bool,
}

impl Vcpu {
    pub(crate) fn new(
        number: u32,
        machine: Machine,
        supplies: Supplies,
    ) -> Result<Self, GuestError> {
        // QEMU has no TSX, so the guest's event selects must not have the bits for it.
        let machine = machine.with_cpuid(7, 0, |leaf| leaf.ebx &= !TSX);
        let simulator = Simulator::new(machine.clone());
        let cpu = Cpu::new(number, &simulator, supplies, Modelling::Nothing);
        let (driver, vpmu, entry) = Self::start_driver(&simulator)?;
        let misc_enable = FAST_STRINGS;
        let vcpu =
            Self { cpu, machine, simulator, driver, vpmu, entry, misc_enable, has_pmi: false };
        vcpu.load_guest_controls();
        Ok(vcpu)
    }

    /// Starts the driver, and enters a guest whose PMU is as after a reset.
    fn start_driver(simulator: &Simulator) -> Result<(Box<HostDriver>, Vpmu, Entry), GuestError> {
        let driver = Box::new(Pmu::new());
        let options = Options::new().pmi(Pmi::Nmi).sibling_is_idle(true).throttle(u32::MAX, 1);
        driver.init(simulator.clone(), options).map_err(GuestError::pmu)?;
        // Old processors cannot pass their counters through, nor can those that firmware uses.
        let policy =
            driver.guest_policy(Mode::PassThrough).or_else(|_| driver.guest_policy(Mode::Emulated));
        let mut vpmu = Vpmu::new(policy.map_err(GuestError::pmu)?);
        let entry = vpmu.enter(&driver).map_err(GuestError::pmu)?;
        Ok((driver, vpmu, entry))
    }

    pub(crate) fn reset(&mut self) -> Result<(), GuestError> {
        self.simulator.power_cycle();
        (self.driver, self.vpmu, self.entry) = Self::start_driver(&self.simulator)?;
        (self.misc_enable, self.has_pmi) = (FAST_STRINGS, false);
        self.load_guest_controls();
        Ok(())
    }

    pub(crate) fn simulator(&self) -> &Simulator {
        &self.simulator
    }

    /// Whether an access to `msr` must exit. The guest cannot reach the simulator, so that includes the
    /// registers that a real hypervisor would pass through.
    pub(crate) fn intercepts(msr: u32) -> bool {
        msr == MISC_ENABLE || Vpmu::handles(msr)
    }

    pub(crate) fn cpuid(&self, leaf: u32, subleaf: u32, qemu: Cpuid) -> Cpuid {
        self.vpmu.cpuid(leaf, subleaf, cpuid::cpuid(&self.machine, leaf, subleaf, qemu))
    }

    /// RDMSR, WRMSR or RDPMC, by a guest in `state`. Gives the value of a read, or the reason for #GP.
    pub(crate) fn access(
        &mut self,
        state: Interrupted,
        access: Cause,
    ) -> Result<Result<Option<u64>, String>, GuestError> {
        let result =
            self.outside_guest(state, |Self { vpmu, driver, misc_enable, .. }| match access {
                Cause::Rdmsr(MISC_ENABLE) => Ok(Some(vpmu.misc_enable(*misc_enable))),
                Cause::Wrmsr(MISC_ENABLE, value) => {
                    *misc_enable = value;
                    Ok(None)
                }
                Cause::Rdmsr(msr) => vpmu.read_msr(driver, msr).map(Some),
                Cause::Wrmsr(msr, value) => vpmu.write_msr(driver, msr, value).map(|()| None),
                Cause::Rdpmc(index) => vpmu.read_pmc(index).map(Some),
                _ => Ok(None),
            })?;
        Ok(result.map_err(|fault| self.explain(access, fault)))
    }

    /// If the bare processor would fault too, the simulator says why in more detail.
    fn explain(&self, access: Cause, fault: GuestFault) -> String {
        let bare = Simulator::new(self.machine.clone());
        let its_own = match access {
            Cause::Rdmsr(msr) => bare.read_msr(msr).err(),
            Cause::Wrmsr(msr, value) => bare.write_msr(msr, value).err(),
            Cause::Rdpmc(index) => bare.read_pmc(index, Ring::Kernel).err(),
            _ => None,
        };
        its_own
            .map_or_else(|| format!("{fault}; only a guest is refused this"), |it| it.to_string())
    }

    /// Whether the guest, which is in `state`, is due a PMI.
    pub(crate) fn take_pmi(&mut self, state: Interrupted) -> Result<bool, GuestError> {
        if self.simulator.has_interrupt() {
            self.outside_guest(state, |_| ())?;
        }
        Ok(std::mem::take(&mut self.has_pmi))
    }

    /// Makes a VM exit, does `work` in the host, and enters the guest again.
    fn outside_guest<T>(
        &mut self,
        state: Interrupted,
        work: impl FnOnce(&mut Self) -> T,
    ) -> Result<T, GuestError> {
        self.load_controls(self.entry.host_global_control, 0, self.entry.lbr_control.map(|_| 0));
        if self.simulator.take_interrupt(state).is_some() {
            self.driver.handle_pmi(state.in_guest());
            self.simulator.finish_interrupt();
        }
        self.vpmu.exit(&self.driver).map_err(GuestError::pmu)?;
        let result = work(self);
        self.vpmu.set_lvt(OPEN_LVT);
        self.has_pmi |= self.vpmu.take_pmi().is_some();
        self.entry = self.vpmu.enter(&self.driver).map_err(GuestError::pmu)?;
        self.load_guest_controls();
        Ok(result)
    }

    fn load_guest_controls(&self) {
        let Entry { guest_global_control, debugctl, lbr_control, .. } = self.entry;
        self.load_controls(guest_global_control, debugctl, lbr_control);
    }

    /// Loads the registers that VMX would load from the VMCS at an entry or an exit.
    fn load_controls(&self, global_control: u64, debugctl: u64, lbr_control: Option<u64>) {
        let lbr_control = lbr_control.map(|value| (LBR_CTL, value));
        for (msr, value) in
            [(DEBUGCTL, debugctl), (GLOBAL_CTRL, global_control)].into_iter().chain(lbr_control)
        {
            self.simulator
                .write_msr(msr, value)
                .expect("Vpmu gives only values that an entry accepts");
        }
    }
}
