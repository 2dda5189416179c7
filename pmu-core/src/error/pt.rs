//! Why a trace cannot be made, or cannot run on a CPU.

/// Why a trace cannot be made, or cannot run on a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoTrace {
    /// CPUID has no Intel PT.
    #[error("this processor, or its hypervisor, does not offer Intel PT")]
    NotOffered,
    /// CPUID lacks this part of it.
    #[error("this core's Intel PT has no {0}")]
    Lacks(&'static str),
    /// A period or a threshold is not among the legal ones.
    #[error("this core does not take that {what}; bit n of {legal:#x} is set if it takes n")]
    IllegalValue {
        /// The setting.
        what: &'static str,
        /// The bitmap of its legal values.
        legal: u16,
    },
    /// There are more address ranges than the core has registers for.
    #[error("this core has only {0} address ranges")]
    TooManyRanges(u8),
    /// An address range holds no canonical address.
    #[error("an address range is empty, or has no canonical address")]
    EmptyRange,
    /// A ring could be left with no place at which to start decoding.
    #[error("the PSB period must be at most half of the ring")]
    PsbPeriodTooLong,
    /// A single range can neither stop nor interrupt.
    #[error("single-range output is only for a ring")]
    SingleRangeIsARing,
    /// The memory has no room for a table, a code log and a buffer.
    #[error("its memory must have at least {0} bytes, aligned to 4 KiB")]
    MemoryTooSmall(usize),
    /// The memory is beyond the processor's physical addresses, or not aligned like its linear ones.
    #[error("its physical address is not one that the processor can write")]
    BadPhysicalAddress,
    /// A stream is handed over by the PMI.
    #[error("streaming needs the PMI; start the driver with `Options::pmi`")]
    NeedsPmi,
    /// On Broadwell and Skylake, LBR and Intel PT share their hardware.
    #[error("on this core Intel PT cannot run while the LBR is recording")]
    LbrIsOn,
    /// The write that starts it has faulted.
    #[error("the processor refused to start it, as some do in VMX operation")]
    Rejected,
    /// The processor has set IA32_RTIT_STATUS.Error.
    #[error(
        "the processor has rejected its output (IA32_RTIT_STATUS is {status:#x}); most likely the \
         physical address given to `PinnedMemory::new` is not that of the memory, or that is not \
         contiguous, or overlaps SMRAM or the APIC's page"
    )]
    OutputError {
        /// IA32_RTIT_STATUS.
        status: u64,
    },
    /// A CPU has one trace at a time.
    #[error("another trace is on this CPU; stop that first")]
    AlreadyOn,
    /// There is none to stop or to look at.
    #[error("no trace is on this CPU")]
    NotOn,
}
