//! What the hypervisor must switch in the VM entry and exit themselves.

use crate::hw::msr;
use crate::util::bits::{bit, when};

/// The values for one VM entry and its exit, from [`Vpmu::enter`](crate::Vpmu::enter).
///
/// With VMX, put its controls, fields and lists of MSRs in the VMCS. The controls also load and
/// save the guest's DR7, so keep that field right. Without VMX, write the guest's values as the last
/// thing before it runs, GLOBAL_CTRL last of all.
/// As the first thing afterwards, write the host's GLOBAL_CTRL, and
/// zero to IA32_DEBUGCTL and to IA32_LBR_CTL if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Entry {
    /// IA32_PERF_GLOBAL_CTRL while the guest runs.
    pub guest_global_control: u64,
    /// IA32_PERF_GLOBAL_CTRL from the exit on. It is that already, so if the two are equal there is
    /// nothing to switch.
    pub host_global_control: u64,
    /// IA32_DEBUGCTL while the guest runs.
    pub debugctl: u64,
    /// IA32_LBR_CTL while the guest runs, if the processor has it.
    pub lbr_control: Option<u64>,
    /// Whether RDPMC must exit.
    pub rdpmc_exits: bool,
    /// Whether [`Vpmu::intercepts`](crate::Vpmu::intercepts) has changed since the last entry.
    pub intercepts_changed: bool,
    /// Whether GLOBAL_CTRL must be switched by the MSR lists. The VMCS's own controls for it can
    /// clear the fixed counters' bits on Nehalem and Westmere.
    pub(super) needs_msr_lists: bool,
}

impl Entry {
    /// The VM-entry controls that are the PMU's. Set or clear each as
    /// [`entry_controls`](Self::entry_controls) says. A later release may have more.
    pub const ENTRY_CONTROLS: u32 = (LOAD_DEBUGCTL | LOAD_GUEST_CONTROL | LOAD_LBR_CTL) as u32;
    /// The VM-exit controls that are the PMU's.
    pub const EXIT_CONTROLS: u32 = (SAVE_DEBUGCTL | LOAD_HOST_CONTROL | CLEAR_LBR_CTL) as u32;

    /// Which of [`ENTRY_CONTROLS`](Self::ENTRY_CONTROLS) to set.
    pub const fn entry_controls(&self) -> u32 {
        (LOAD_DEBUGCTL
            | when(self.uses_controls(), LOAD_GUEST_CONTROL)
            | when(self.lbr_control.is_some(), LOAD_LBR_CTL)) as u32
    }

    /// Which of [`EXIT_CONTROLS`](Self::EXIT_CONTROLS) to set.
    pub const fn exit_controls(&self) -> u32 {
        (SAVE_DEBUGCTL
            | when(self.uses_controls(), LOAD_HOST_CONTROL)
            | when(self.lbr_control.is_some(), CLEAR_LBR_CTL)) as u32
    }

    /// The encodings and values of the VMCS fields that those controls read, for VMWRITE.
    pub fn vmcs_fields(&self) -> impl Iterator<Item = (u32, u64)> + use<> {
        let control = |value: u64| self.uses_controls().then_some(value);
        let fields = [
            (GUEST_DEBUGCTL, Some(self.debugctl)),
            (0x2808, control(self.guest_global_control)),
            (GUEST_LBR_CTL, self.lbr_control),
            (0x2C04, control(self.host_global_control)),
        ];
        fields.into_iter().filter_map(|(encoding, value)| Some((encoding, value?)))
    }

    /// The MSRs, with their values, that must be in the VM-entry MSR-load list.
    pub fn entry_msr_loads(&self) -> impl Iterator<Item = (u32, u64)> + use<> {
        self.needs_msr_lists
            .then_some((msr::IA32_PERF_GLOBAL_CTRL, self.guest_global_control))
            .into_iter()
    }

    /// The same for the VM-exit MSR-load list.
    pub fn exit_msr_loads(&self) -> impl Iterator<Item = (u32, u64)> + use<> {
        self.needs_msr_lists
            .then_some((msr::IA32_PERF_GLOBAL_CTRL, self.host_global_control))
            .into_iter()
    }

    const fn uses_controls(&self) -> bool {
        self.guest_global_control != self.host_global_control && !self.needs_msr_lists
    }
}

pub(super) const GUEST_DEBUGCTL: u32 = 0x2802;
pub(super) const GUEST_LBR_CTL: u32 = 0x2816;

const LOAD_DEBUGCTL: u64 = bit(2);
const LOAD_GUEST_CONTROL: u64 = bit(13);
const LOAD_LBR_CTL: u64 = bit(21);
const SAVE_DEBUGCTL: u64 = bit(2);
const LOAD_HOST_CONTROL: u64 = bit(12);
const CLEAR_LBR_CTL: u64 = bit(26);

/// Which accesses to an MSR must exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Intercepts {
    /// RDMSR.
    pub read: bool,
    /// WRMSR.
    pub write: bool,
}
