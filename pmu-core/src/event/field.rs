//! The fields of an event's `config` and `config1`, under perf's names.

use crate::hw::msr::evtsel;
use crate::util::bits::bit;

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
            Self::Event => evtsel::CODE & 0xFF,
            Self::Umask => evtsel::CODE & !0xFF,
            Self::Umask2 => evtsel::UMASK2,
            Self::Cmask => evtsel::CMASK,
            Self::Edge => evtsel::EDGE,
            Self::Any => evtsel::ANY,
            Self::Invert => evtsel::INV,
            Self::Equal => evtsel::EQ,
            Self::InTx => evtsel::IN_TX,
            Self::InTxCheckpointed => evtsel::IN_TXCP,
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

/// A set of fields, as their bits in `config`, so that laying them over an encoding takes no loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fields(u64);

impl Fields {
    pub(super) const NONE: Self = Self(0);
    /// No field of `config` has this bit.
    const EXTRA: u64 = bit(63);

    pub(super) const fn with(self, field: Field) -> Self {
        Self(self.0 | if matches!(field, Field::Extra) { Self::EXTRA } else { field.mask() })
    }

    pub(super) const fn has_extra(self) -> bool {
        self.0 & Self::EXTRA != 0
    }

    /// Their bits in `config`.
    pub(super) const fn mask(self) -> u64 {
        self.0 & !Self::EXTRA
    }

    /// Those that belong to `config`.
    pub(super) fn of_config(self) -> impl Iterator<Item = Field> {
        Field::OF_CONFIG.into_iter().filter(move |field| self.0 & field.mask() != 0)
    }
}
