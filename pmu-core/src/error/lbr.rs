//! Why last branch records cannot be had.

/// Why last branch records cannot be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoLbr {
    /// There is no architectural LBR, and the driver's table has no legacy LBR for the model.
    #[error("CPUID does not describe any, and the driver does not know this model's")]
    UnknownModel,
    /// The entries have this format, which the driver cannot read.
    #[error("their format is {0}, and the driver knows 0 to 7")]
    UnknownFormat(u8),
    /// The registers fault, or do not keep what is written.
    #[error("the hypervisor does not pass them through")]
    HiddenByHypervisor,
}
