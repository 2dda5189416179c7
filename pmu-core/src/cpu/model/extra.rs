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
    /// Whether its unit mask alone tells it from those, and not the whole code.
    by_unit_mask: bool,
    /// The range of `MORE_CODES` that consult it too, but for those bits.
    more_codes: [u8; 2],
}

const MORE_CODES: [u16; 5] = [0x40AD, 0x04C2, 0x03C6, 0x002A, 0x004F];

impl ExtraRegister {
    pub(crate) const fn msr(&self) -> u32 {
        self.msr as u32
    }

    /// The bits of an event code that tell it from the registers that stand in for it.
    pub(crate) const fn own_bits(&self) -> u16 {
        match (self.off_core, self.by_unit_mask) {
            (false, _) => 0,
            (true, true) => 0xFF00,
            (true, false) => 0xFFFF,
        }
    }

    pub(crate) fn serves(&self, code: u16) -> bool {
        let [start, end] = self.more_codes.map(usize::from);
        let more = MORE_CODES.get(start..end).unwrap_or_default();
        code == self.code || more.iter().any(|more| more | self.code & self.own_bits() == code)
    }
}

const fn off_core(msr: u16, code: u16, valid: u64) -> ExtraRegister {
    ExtraRegister { valid, msr, code, off_core: true, by_unit_mask: false, more_codes: [0; 2] }
}

/// Three events share these registers, and the unit mask chooses one.
const fn off_module(number: u16) -> ExtraRegister {
    let register = off_core(0x3E0 + number, 0x100 << number | 0xD6, 0x40FF_FFFF_0000_FFFF);
    ExtraRegister { by_unit_mask: true, more_codes: [3, 5], ..register }
}

const fn single(msr: u16, code: u16, valid: u64) -> ExtraRegister {
    ExtraRegister { valid, msr, code, off_core: false, by_unit_mask: false, more_codes: [0; 2] }
}

const fn load_latency(code: u16) -> ExtraRegister {
    single(0x3F6, code, 0xFFFF)
}

const SKYLAKE_FRONT_END: ExtraRegister = single(0x3F7, 0x01C6, 0x7F_FF17);
const GOLDEN_FRONT_END: ExtraRegister =
    ExtraRegister { valid: 0x7F_FF1F, more_codes: [0, 2], ..SKYLAKE_FRONT_END };
const REDWOOD_FRONT_END: ExtraRegister =
    ExtraRegister { code: 0x02C6, more_codes: [0, 3], ..GOLDEN_FRONT_END };

const SNOOP_0: ExtraRegister = single(0x1328, 0x0127, u64::MAX);
const SNOOP_1: ExtraRegister = single(0x1329, 0x0227, u64::MAX);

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

pub(super) const COYOTE_COVE: Registers = &[
    off_module(0),
    off_module(1),
    off_module(2),
    off_module(3),
    load_latency(0x01CD),
    REDWOOD_FRONT_END,
];

pub(super) const SILVERMONT: Registers = atom!(0x36_8005_FFFF, 1 << 38);
pub(super) const KNIGHTS_LANDING: Registers = atom!(0x39_9FFB_FFFF, 1 << 38);
pub(super) const GOLDMONT: Registers = atom!(0x36_0005_FFBF, 1 << 38);
pub(super) const TREMONT: Registers = atom!(0xF_F0FF_FFFF_9FFF, 1 << 63);
/// Linux 6.12 stops at bit 37, but Intel's own Gracemont events set bits 46 and 47.
pub(super) const GRACEMONT: Registers = atom!(0x3_F03F_FFFF_FFFF, 1 << 63, load_latency(0x05D0));
pub(super) const CRESTMONT: Registers =
    atom!(0xF_F3FF_FFFF_FFFF, 1 << 63, load_latency(0x05D0), SNOOP_0, SNOOP_1);

const ATOM_OFF_MODULE: u64 = 0xC0FF_FFFF_FFFF_FFFF;
/// Each of the first four serves only the counter with its number, so none stands in for another.
pub(super) const ARCTIC_WOLF: Registers = &[
    single(0x3E0, 0x01B7, ATOM_OFF_MODULE),
    single(0x3E1, 0x02B7, ATOM_OFF_MODULE),
    single(0x3E2, 0x04B7, ATOM_OFF_MODULE),
    single(0x3E3, 0x08B7, ATOM_OFF_MODULE),
    load_latency(0x05D0),
    SNOOP_0,
    SNOOP_1,
];
