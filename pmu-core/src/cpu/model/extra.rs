//! Extra registers: filters that some events need, one set for all counters of a thread.

/// One extra register of a model. Every kernel carries all models' tables, so it is kept small.
#[derive(Debug)]
pub(crate) struct ExtraRegister {
    /// The bits that can be written; others may fault.
    pub(crate) valid: u64,
    msr: u16,
    /// The event code that consults it.
    pub(crate) code: u16,
    /// Off-core registers stand in for each other, each under its own event code.
    pub(crate) off_core: bool,
    /// How many of `MORE_FRONT_END_CODES` consult it too.
    more_codes: u8,
}

const MORE_FRONT_END_CODES: [u16; 3] = [0x40AD, 0x04C2, 0x03C6];

impl ExtraRegister {
    pub(crate) const fn msr(&self) -> u32 {
        self.msr as u32
    }

    pub(crate) fn serves(&self, code: u16) -> bool {
        code == self.code
            || MORE_FRONT_END_CODES.iter().take(self.more_codes.into()).any(|more| *more == code)
    }
}

const fn off_core(msr: u16, code: u16, valid: u64) -> ExtraRegister {
    ExtraRegister { valid, msr, code, off_core: true, more_codes: 0 }
}

const fn load_latency(code: u16) -> ExtraRegister {
    ExtraRegister { valid: 0xFFFF, msr: 0x3F6, code, off_core: false, more_codes: 0 }
}

const SKYLAKE_FRONT_END: ExtraRegister =
    ExtraRegister { valid: 0x7F_FF17, msr: 0x3F7, code: 0x01C6, off_core: false, more_codes: 0 };
const GOLDEN_FRONT_END: ExtraRegister =
    ExtraRegister { valid: 0x7F_FF1F, more_codes: 2, ..SKYLAKE_FRONT_END };
const REDWOOD_FRONT_END: ExtraRegister =
    ExtraRegister { code: 0x02C6, more_codes: 3, ..GOLDEN_FRONT_END };

const RSP_0: u16 = 0x1A6;
const RSP_1: u16 = 0x1A7;

type Registers = &'static [ExtraRegister];

/// The off-core pair of the big cores from Westmere to Ice Lake.
macro_rules! big_core {
    ($valid:expr $(, $more:expr)*) => {
        &[off_core(RSP_0, 0x01B7, $valid), off_core(RSP_1, 0x01BB, $valid) $(, $more)*]
    };
}

/// The pair from Golden Cove on, with the other two registers of those cores.
macro_rules! cove {
    ($valid:expr, $front_end:expr) => {
        &[
            off_core(RSP_0, 0x012A, $valid),
            off_core(RSP_1, 0x012B, $valid),
            load_latency(0x01CD),
            $front_end,
        ]
    };
}

/// The pair of the Atom line. Only the first register can measure latency, by the `$first` bit.
macro_rules! atom {
    ($valid:expr, $first:expr $(, $more:expr)*) => {
        &[
            off_core(RSP_0, 0x01B7, $valid | $first),
            off_core(RSP_1, 0x02B7, $valid)
            $(, $more)*
        ]
    };
}

pub(super) const NEHALEM: Registers = &[off_core(RSP_0, 0x01B7, 0xFFFF), load_latency(0x100B)];
pub(super) const WESTMERE: Registers = big_core!(0xFFFF, load_latency(0x100B));
pub(super) const SANDY_BRIDGE_CLIENT: Registers = big_core!(0x3F_807F_8FFF, load_latency(0x01CD));
pub(super) const HASWELL: Registers = big_core!(0x3F_FFFF_8FFF, load_latency(0x01CD));
pub(super) const SKYLAKE: Registers =
    big_core!(0x3F_FFFF_8FFF, load_latency(0x01CD), SKYLAKE_FRONT_END);
pub(super) const ICE_LAKE: Registers =
    big_core!(0x3F_FFFF_BFFF, load_latency(0x01CD), SKYLAKE_FRONT_END);
pub(super) const GOLDEN_COVE: Registers = cove!(0x3F_FFFF_FFFF, GOLDEN_FRONT_END);
pub(super) const REDWOOD_COVE: Registers = cove!(0x3F_FFFF_FFFF, REDWOOD_FRONT_END);
pub(super) const LION_COVE: Registers = cove!(0xFFF_FFFF_FFFF, REDWOOD_FRONT_END);

/// The fields of which Intel's Nova Lake events set some bit.
const OFF_MODULE: u64 = 0xFF_FFFF_0000_FFFF;
pub(super) const COYOTE_COVE: Registers = &[
    off_core(0x3E0, 0x01D6, OFF_MODULE),
    off_core(0x3E1, 0x02D6, OFF_MODULE),
    off_core(0x3E2, 0x04D6, OFF_MODULE),
    off_core(0x3E3, 0x08D6, OFF_MODULE),
    load_latency(0x01CD),
    REDWOOD_FRONT_END,
];

pub(super) const SILVERMONT: Registers = atom!(0x36_8005_FFFF, 1 << 38);
pub(super) const KNIGHTS_LANDING: Registers = atom!(0x39_9FFB_FFFF, 1 << 38);
pub(super) const GOLDMONT: Registers = atom!(0x36_0005_FFBF, 1 << 38);
pub(super) const TREMONT: Registers = atom!(0xF_F0FF_FFFF_9FFF, 1 << 63);
/// Linux stops at bit 37, but Intel's own Gracemont events set bits 46 and 47.
pub(super) const GRACEMONT: Registers = atom!(0xC03F_FFFF_FFFF, 0, load_latency(0x05D0));
pub(super) const CRESTMONT: Registers = atom!(0xF_F3FF_FFFF_FFFF, 1 << 63, load_latency(0x05D0));
