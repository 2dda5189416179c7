//! Which events are precise on each core, and on which counters. These are the `Precise`,
//! `PEBScounters` and `PDISTCounter` columns of Intel's event files, by event code.

use super::Microarch::{self, *};
use crate::hw::counter::CounterSet;
use crate::hw::msr::evtsel;

/// The bits that turn an event into a count of cycles or of edges.
const MODIFIERS: u64 = evtsel::EDGE | evtsel::ANY | evtsel::INV | evtsel::CMASK;
/// perf's code for INST_RETIRED.PREC_DIST on fixed counter 0.
const FIXED_INSTRUCTIONS: u16 = 0x0100;
/// The cycles with fewer than 16 of INST_RETIRED.PREC_DIST, which are all of them.
pub(crate) const PREC_DIST_CYCLES: u64 = 0x1080_01C0;
/// Skylake's INST_RETIRED.TOTAL_CYCLES_PS.
const TOTAL_CYCLES: u64 = 0x0A80_01C0;

impl Microarch {
    /// Whether the event belongs to one retiring instruction, which a PEBS record then names. From
    /// Ice Lake and Goldmont on, other events make records too, of an instruction that is near.
    pub(crate) fn is_precise(self, code: u16) -> bool {
        let [number, umask] = code.to_le_bytes();
        let is_older_core = self.is_in(SandyBridge, Skylake);
        match (number, umask) {
            _ if code == FIXED_INSTRUCTIONS => true,
            // Only what is precise on every known core.
            _ if self == Unknown => matches!(number, 0xC0 | 0xC4 | 0xC5 | 0xD0 | 0xD1),
            (0xC0 | 0xC5 | 0xCB, _) if matches!(self, Core2 | Bonnell) => true,
            _ if self == Core2 => matches!(number, 0xC1 | 0xC7),
            _ if self == Bonnell => matches!(code, 0x8110 | 0x8210 | 0x0282 | 0x80B0),
            _ if self.is_in(Nehalem, Westmere) => matches!(
                number,
                0x0B | 0x0C | 0x0F | 0xC0 | 0xC2 | 0xC4 | 0xC5 | 0xC7 | 0xC8 | 0xCB | 0xF7
            ),
            (0xC0, _) if is_older_core => umask == 1 || umask == 2 && self == Skylake,
            (0xC2, _) if is_older_core => self != Skylake,
            (0xC4, 0x10) if is_older_core => false,
            (0xC4, 0x40) if is_older_core => self == Skylake,
            (0xC6, _) if is_older_core => self == Skylake,
            (0xC8 | 0xC9, 4) if is_older_core => self.is_in(Haswell, Skylake),
            _ if is_older_core => matches!(number, 0xC4 | 0xC5 | 0xCD | 0xD0..=0xD4),
            _ if self.is_from(IceLake) => {
                matches!(number, 0xC0 | 0xC4..=0xC6 | 0xCD | 0xD0..=0xD6 | 0xE4) || code == 0x04C9
            }
            _ if self.is_in(Silvermont, KnightsLanding) => {
                matches!(number, 0x03 | 0x04 | 0xC0 | 0xC4 | 0xC5)
            }
            (0xE0 | 0xE1, _) if self == Gracemont => false,
            (0x72, _) if self == Skymont => false,
            _ => matches!(
                number,
                0x03 | 0x13 | 0x72 | 0xC0 | 0xC2 | 0xC4..=0xC9 | 0xD0..=0xD4 | 0xE0 | 0xE1 | 0xE4
            ),
        }
    }

    /// Whether the event makes records on a core before the PEBS baseline. A threshold, an edge or an
    /// inversion stops most from doing so.
    pub(crate) fn makes_records(self, config: u64) -> bool {
        let takes_modifiers = match config as u16 {
            0x01C0 => self.is_in(Nehalem, Westmere) || self == Skylake && config == TOTAL_CYCLES,
            0x01C2 => self.is_in(Nehalem, Westmere),
            _ => false,
        };
        self.is_precise(config as u16) && (config & MODIFIERS == 0 || takes_modifiers)
    }

    /// The counters on which the event can make records, of those that can count it.
    pub(crate) fn pebs_counters(self, code: u16, is_off_core: bool) -> CounterSet {
        let is_narrow = self.is_in(IceLake, CougarCove) || self.is_from(Tremont);
        let general = match self {
            GoldenCove | RedwoodCove if code as u8 == 0xC0 => !1,
            IceLake if code == 0x40CC => 1,
            _ if is_off_core && is_narrow => 1,
            _ => u32::MAX,
        };
        CounterSet::new(general, u32::MAX)
    }

    /// The counters on which the event that overflows makes the record, so that none goes uncounted
    /// before the reload. By the design, Intel calls that PDIR, reduced skid or PDist.
    pub(crate) fn pdist_counters(self, config: u64) -> CounterSet {
        let code = config as u16;
        let (general, fixed) = match self {
            _ if config == PREC_DIST_CYCLES && self.is_in(IvyBridge, Skylake) => (0b10, 0),
            _ if config & MODIFIERS != 0 || !self.is_precise(code) => (0, 0),
            _ if self.is_in(SandyBridge, Skylake) && code == 0x01C0 => (0b10, 0),
            IceLake => (0, 1),
            Goldmont | GoldmontPlus => (1, 0),
            GoldenCove | RedwoodCove | Tremont | Gracemont => (1, 1),
            // Of the events for micro-operations, these lack it.
            Darkmont if matches!(code, 0x00C2 | 0x01C2 | 0x04C2) => (0, 0),
            ArcticWolf if code == 0x04C2 => (0, 0),
            _ if self.is_from(LionCove) || self.is_from(Crestmont) => (0b11, 1),
            _ => (0, 0),
        };
        CounterSet::new(general, fixed)
    }

    /// Whether the other general-purpose counters must be idle while the event runs.
    pub(crate) const fn takes_alone(self, code: u16) -> bool {
        matches!((self, code), (SandyBridge, 0x01C0) | (SandyBridge | IvyBridge, 0x02CD))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::model::tests::check;

    #[test]
    fn an_event_is_precise_on_the_designs_whose_files_say_so() {
        for (code, row) in [
            (0x003C, "0 000 00000 0000000 000000 00000"),
            (0x0100, ". ... ..... 1111111 ....11 11111"),
            (0x00C0, "1 1.. 00000 1111111 1..111 11111"),
            (0x02C0, ". .11 ..0.1 1111111"),
            (0x01C2, "0 011 111.0 .000000 .0.111 1.111"),
            (0x00C4, "1 0.. ..... 1111111 01.111 11111"),
            (0x10C4, ". ... 000.0 1111111"),
            (0x40C4, ". ... 000.1 1111111"),
            (0x01C6, "0 000 00001 11..... 0..... .11.."),
            (0x1FC7, "0 1.. 00000 0000000 0....."),
            (0x04C9, "0 000 001.1 11..... ...... ...1."),
            (0x01CB, "0 111 ....0 .0....0 .0.000"),
            (0x81D0, "1 000 11111 1111111 000111 11111"),
            (0x02E0, ". ... ..... ....... ...... 01111"),
            (0x0072, ". ... ..... ....... ...... .10.."),
            (0x100B, "0 011 00000 0000000 000000 00000"),
            (0x8110, "0 000 00000 0000000 100000 00000"),
        ] {
            check(row, |it| it.is_precise(code));
        }
    }

    #[test]
    fn a_modifier_stops_the_records_of_all_but_a_few_events() {
        check(". .11 11111", |it| it.makes_records(0x01C0));
        check(". .11 00001", |it| it.makes_records(0x0A80_01C0));
        check(". .11 00000", |it| it.makes_records(0x0180_01C2) || it.makes_records(0x0180_01C0));
        check(". .11 00000", |it| it.makes_records(0x0180_01C2) && !it.makes_records(0x3C));
        for bit in [18, 21, 23, 24] {
            check("0 000 00000", |it| it.makes_records(0x04C5 | 1 << bit));
        }
    }

    #[test]
    fn some_events_make_records_on_fewer_counters_than_count_them() {
        let first_four =
            |code, off_core| move |it: Microarch| it.pebs_counters(code, off_core).general() & 0xF;
        check("F FFF FFFFF FEEFFFF FFFFFF FFFFF", first_four(0x00C0, false));
        check("F FFF FFFFF 1FFFFFF FFFFFF FFFFF", first_four(0x40CC, false));
        check("F FFF FFFFF 11111.. FFFFF1 1111.", first_four(0x01B7, true));
    }

    #[test]
    fn each_design_has_pdist_on_its_own_counters_and_only_for_plain_precise_events() {
        // 1 and 2 are the first general-purpose counters, and 4 is fixed counter 0.
        for (config, row) in [
            (0x01C0, "0 000 22222 ....... 000... ....."),
            (0x00C5, "0 000 00000 4557777 000115 57777"),
            (0x003C, "0 000 00000 0000000 000000 00000"),
            (0x0100_00C5, "0 000 00000 0000000 000000 00000"),
            (0x1080_01C0, "0 000 02222 0000000 000000 00000"),
            (0x00C2, ". ... ..... ....... ...115 ...07"),
            (0x04C2, ". ... ..... ....... ...... ...00"),
        ] {
            check(row, |it| {
                it.pdist_counters(config).general() | it.pdist_counters(config).fixed() << 2
            });
        }
    }
}
