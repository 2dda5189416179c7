//! Why an access to a register faults.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    UnknownMsr(u32),
    UnknownRdpmc(u32),
    NoPmu,
    /// What the processor would need, to have the register.
    Needs(&'static str),
    NoSuchCounter {
        present: u64,
    },
    Hypervisor,
    ReadOnly,
    Reserved(u64),
    /// Bits at or above a counter's width.
    TooWide {
        width: u32,
    },
    /// What is wrong with the value, or with the moment.
    Rule(&'static str),
    RdpmcOutsideRing0,
    RdpmcUndefined,
}
