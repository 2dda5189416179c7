//! What a source can tell a CPU, beyond which instructions ran.

/// Whether a source has one kind of information.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Supply {
    Available,
    /// The text names what is missing, and completes the sentence "the engine cannot supply".
    Missing(&'static str),
}

/// The optional information that a source has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Supplies {
    /// The address of each load and store, for the model of the caches and for PEBS.
    pub(crate) data_addresses: Supply,
    /// The general registers and RFLAGS after each instruction, for PEBS.
    pub(crate) registers: Supply,
    /// The XMM registers, likewise.
    pub(crate) xmm: Supply,
    /// The operand of PTWRITE. The source has to emulate that instruction, since few hosts have it.
    pub(crate) ptwrite: Supply,
}

impl Supplies {
    pub(crate) const EVERYTHING: Self = Self {
        data_addresses: Supply::Available,
        registers: Supply::Available,
        xmm: Supply::Available,
        ptwrite: Supply::Available,
    };
}
