//! What a hypervisor would do for a guest: our driver on the simulator, and a [`Vpmu`] on the driver.
//!
//! The simulator retires only the guest's instructions, so it stays in the guest unless an access or
//! a PMI has to be handled. SVM switches none of the PMU's registers, so that is done here.

use super::PmuAccess;
use super::error::Source;
use pmu_core::vpmu::{Entry, GuestFault, Mode};
use pmu_core::{Cpuid, Interrupted, Options, Pmi, Pmu, Vpmu};
use pmu_sim::{Machine, Simulator};

const DEBUGCTL: u32 = 0x1D9;
const GLOBAL_CTRL: u32 = 0x38F;
const LBR_CTL: u32 = 0x14CE;
/// MISC_ENABLE as QEMU resets it.
const FAST_STRINGS: u64 = 1;
/// An unmasked LVT entry for the virtual PMU. The guest's real entry is in QEMU's APIC, and the caller
/// applies that one.
const OPEN_LVT: u32 = 0x400;

pub(super) struct VirtualPmu {
    machine: Machine,
    simulator: Simulator,
    driver: Box<Pmu<Simulator, 16, 16>>,
    vpmu: Vpmu,
    /// The register values for the last VM entry.
    entry: Entry,
    misc_enable: u64,
    /// Whether the virtual PMU has raised a PMI that nobody has taken.
    has_pmi: bool,
}

impl VirtualPmu {
    pub(super) const MISC_ENABLE: u32 = 0x1A0;

    /// Starts the driver on a simulator of `machine`, and enters a guest whose PMU is as after a reset.
    pub(super) fn new(
        simulator: &Simulator,
        machine: &Machine,
        mode: Mode,
    ) -> Result<Self, Source> {
        let driver = Box::new(Pmu::new());
        let options = Options::new().pmi(Pmi::Nmi).sibling_is_idle(true).throttle(u32::MAX, 1);
        driver.init(simulator.clone(), options)?;
        let mut vpmu = Vpmu::new(driver.guest_policy(mode)?);
        let entry = vpmu.enter(&driver)?;
        let (machine, simulator) = (machine.clone(), simulator.clone());
        let new = Self {
            machine,
            simulator,
            driver,
            vpmu,
            entry,
            misc_enable: FAST_STRINGS,
            has_pmi: false,
        };
        new.load_guest_controls();
        Ok(new)
    }

    pub(super) fn cpuid(&self, leaf: u32, subleaf: u32, bare: Cpuid) -> Cpuid {
        self.vpmu.cpuid(leaf, subleaf, bare)
    }

    /// Gives the value of a read, or the reason for #GP.
    pub(super) fn access(
        &mut self,
        state: Interrupted,
        access: PmuAccess,
    ) -> Result<Result<Option<u64>, String>, Source> {
        let result =
            self.outside_guest(state, |Self { vpmu, driver, misc_enable, .. }| match access {
                PmuAccess::Rdmsr(Self::MISC_ENABLE) => Ok(Some(vpmu.misc_enable(*misc_enable))),
                PmuAccess::Wrmsr(Self::MISC_ENABLE, value) => {
                    *misc_enable = value;
                    Ok(None)
                }
                PmuAccess::Rdmsr(msr) => vpmu.read_msr(driver, msr).map(Some),
                PmuAccess::Wrmsr(msr, value) => vpmu.write_msr(driver, msr, value).map(|()| None),
                PmuAccess::Rdpmc(index) => vpmu.read_pmc(index).map(Some),
            })?;
        Ok(result.map_err(|fault| self.explain(access, fault)))
    }

    /// If the bare processor would fault too, the simulator says why in more detail.
    fn explain(&self, access: PmuAccess, fault: GuestFault) -> String {
        match access.make(&Simulator::new(self.machine.clone())) {
            Ok(_) => format!("{fault}; only a guest is refused this"),
            Err(its_own) => its_own.to_string(),
        }
    }

    /// Whether the guest may be due a PMI.
    pub(super) fn has_pmi(&self) -> bool {
        self.has_pmi || self.simulator.has_interrupt()
    }

    /// Whether the guest, which is in `state`, is due a PMI.
    pub(super) fn take_pmi(&mut self, state: Interrupted) -> Result<bool, Source> {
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
    ) -> Result<T, Source> {
        self.load_controls(self.entry.host_global_control, 0, self.entry.lbr_control.map(|_| 0));
        if self.simulator.take_interrupt(state).is_some() {
            self.driver.handle_pmi(state.in_guest());
            self.simulator.finish_interrupt();
        }
        self.vpmu.exit(&self.driver)?;
        let result = work(self);
        self.vpmu.set_lvt(OPEN_LVT);
        self.has_pmi |= self.vpmu.take_pmi().is_some();
        self.entry = self.vpmu.enter(&self.driver)?;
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
