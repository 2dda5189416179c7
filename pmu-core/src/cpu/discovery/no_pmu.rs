//! Why a processor has no PMU that the driver can use.

/// Why there is no usable PMU. This is an ordinary answer: most virtual machines have none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoPmu {
    /// Other vendors' counters have other registers or other events.
    #[error(
        "this is not an Intel processor, and the driver knows only Intel's PMU; \
         use the simulator, or an Intel machine"
    )]
    NotIntel,
    /// A virtual machine that shows another vendor's processor, as QEMU does without KVM.
    #[error(
        "this virtual machine shows no Intel processor; on an Intel host start QEMU with \
         `-enable-kvm -cpu host`, and elsewhere use the simulator"
    )]
    NotIntelGuest,
    /// The hypervisor leaves CPUID leaf 0xA empty.
    #[error(
        "the hypervisor hides the PMU; turn its virtual PMU on (QEMU with KVM: `-cpu host`), \
         or use the simulator"
    )]
    HiddenByHypervisor,
    /// The processor predates architectural performance monitoring.
    #[error(
        "this processor has no architectural performance monitoring, which began with the \
         Core Duo; use a newer one, or the simulator"
    )]
    TooOld,
    /// IA32_MISC_ENABLE bit 22 hides CPUID leaf 0xA.
    #[error(
        "firmware limits CPUID, which hides the PMU; turn off \"Limit CPUID Maximum\" in the \
         firmware's setup"
    )]
    CpuidLimitedByFirmware,
    /// IA32_MISC_ENABLE bit 7 is clear.
    #[error("firmware has turned performance monitoring off; turn it on in the firmware's setup")]
    DisabledByFirmware,
    /// Every counter was already running.
    #[error(
        "firmware or an earlier kernel holds every counter; turn off processor power or \
         utilisation monitoring in the firmware's setup, or use `Options::reclaim_counters`"
    )]
    AllCountersHeld,
    /// CPUID gives no counter or an impossible width, or the first counter faults.
    #[error(
        "CPUID describes a PMU that is not there; fix the hypervisor's CPUID leaf 0xA \
         (QEMU with KVM: `-cpu host`)"
    )]
    Inconsistent,
}
