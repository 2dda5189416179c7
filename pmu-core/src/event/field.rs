//! The fields of an event's `config` and `config1`, under perf's names.

use crate::bits::{bit, ones};
use crate::msr::select;

/// A part of an encoding that a term of the event syntax sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    Event,
    Umask,
    Umask2,
    Cmask,
    Edge,
    Any,
    Invert,
    Equal,
    InTx,
    InTxCheckpointed,
    /// The whole of `config1`.
    Extra,
}

impl Field {
    /// The fields of `config`.
    pub(super) const OF_CONFIG: [Self; 10] = [
        Self::Event,
        Self::Umask,
        Self::Umask2,
        Self::Cmask,
        Self::Edge,
        Self::Any,
        Self::Invert,
        Self::Equal,
        Self::InTx,
        Self::InTxCheckpointed,
    ];

    pub(super) const fn name(self) -> &'static str {
        match self {
            Self::Event => "event",
            Self::Umask => "umask",
            Self::Umask2 => "umask2",
            Self::Cmask => "cmask",
            Self::Edge => "edge",
            Self::Any => "any",
            Self::Invert => "inv",
            Self::Equal => "eq",
            Self::InTx => "in_tx",
            Self::InTxCheckpointed => "in_tx_cp",
            Self::Extra => "config1",
        }
    }

    /// Its bits in `config`.
    pub(super) const fn mask(self) -> u64 {
        match self {
            Self::Event => select::CODE & 0xFF,
            Self::Umask => select::CODE & !0xFF,
            Self::Umask2 => select::UMASK2,
            Self::Cmask => select::CMASK,
            Self::Edge => select::EDGE,
            Self::Any => select::ANY_THREAD,
            Self::Invert => select::INVERT,
            Self::Equal => select::EQUAL,
            Self::InTx => select::IN_TX,
            Self::InTxCheckpointed => select::IN_TX_CHECKPOINTED,
            Self::Extra => 0,
        }
    }

    /// Its value in `config`.
    pub(super) const fn get(self, config: u64) -> u64 {
        (config & self.mask()).wrapping_shr(self.mask().trailing_zeros())
    }

    /// `config` with this field set to `value`.
    pub(super) const fn set(self, config: u64, value: u64) -> u64 {
        config & !self.mask() | value.wrapping_shl(self.mask().trailing_zeros()) & self.mask()
    }
}

/// A set of fields. Unlike a mask of their bits, it fits in the padding of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fields(u16);

impl Fields {
    pub(super) const NONE: Self = Self(0);

    pub(super) const fn with(self, field: Field) -> Self {
        Self(self.0 | bit(field as u32) as u16)
    }

    pub(super) const fn has(self, field: Field) -> bool {
        self.0 & bit(field as u32) as u16 != 0
    }

    /// Those that belong to `config`.
    pub(super) fn of_config(self) -> impl Iterator<Item = Field> {
        ones(self.0.into()).filter_map(|position| Field::OF_CONFIG.get(position as usize).copied())
    }
}
