//! What can be wrong with a trace.

/// Why decoding could not go on at some place in a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No packet starts with these bytes.
    #[error("no packet starts with these bytes")]
    BadOpcode,
    /// The packet's payload is not allowed.
    #[error("the packet's payload is not valid")]
    BadPacket,
    /// The trace ends inside a packet, as it does when output stops on a full buffer.
    #[error("the trace ends inside a packet")]
    Cut,
    /// The packet cannot follow those before it.
    #[error("the packet is out of place")]
    BadContext,
    /// The packet does not fit the next branch. The image may not be the code that ran.
    #[error("the packet does not fit the instruction")]
    BadQuery,
    /// A PSB+ contradicts the packets before it.
    #[error("the PSB+ contradicts the packets before it")]
    BadStatus,
    /// A return is compressed, but its call was not seen.
    #[error("the call of a compressed return is not in the trace")]
    NoCall,
    /// The image has nothing at the address.
    #[error("there is no code at this address")]
    NoCode,
    /// The bytes at the address are no instruction.
    #[error("the bytes at this address are no instruction")]
    BadInstruction,
    /// The code loops without a branch that could use the next packet.
    #[error("the code loops for ever without reaching the packet")]
    EndlessLoop,
}

impl Error {
    /// One word for it. These are libipt's, where it has the same error.
    pub const fn name(self) -> &'static str {
        match self {
            Self::BadOpcode => "bad_opc",
            Self::BadPacket => "bad_packet",
            Self::Cut => "cut",
            Self::BadContext => "bad_context",
            Self::BadQuery => "bad_query",
            Self::BadStatus => "bad_status_update",
            Self::NoCall => "retstack_empty",
            Self::NoCode => "nomap",
            Self::BadInstruction => "bad_insn",
            Self::EndlessLoop => "endless_loop",
        }
    }
}
