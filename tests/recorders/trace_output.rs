//! Where Intel PT's bytes go, and when.

use crate::program::Program;
use crate::trace_registers::*;
use crate::{DEBUGCTL, Registers, STATUS, UNMASKED_NMI, bytes, fill, simulator, user};
use pmu_core::PinnedMemory;
use pmu_sim::{Branch, Moment, Simulator, Surprise, Warning};

const END: u64 = 1;
const INT: u64 = 1 << 2;
const STOP: u64 = 1 << 4;
const PSB: [u8; 4] = [0x02, 0x82, 0x02, 0x82];

/// A ToPA table, and four pages for output.
struct Topa {
    cpu: Simulator,
    table: PinnedMemory,
    buffer: PinnedMemory,
}

impl Topa {
    /// `entries` is given the addresses of the table and of the buffer.
    fn new(preset: &str, entries: impl Fn(u64, u64) -> Vec<u64>) -> Self {
        let cpu = simulator(preset);
        let (table, buffer) = (cpu.pin(4096), cpu.pin(4 * 4096));
        fill(&table, 0, &entries(table.physical().0, buffer.physical().0));
        cpu.set(&[UNMASKED_NMI, (BASE, table.physical().0)]);
        let topa = Self { cpu, table, buffer };
        topa.start();
        topa
    }

    fn start(&self) {
        self.cpu.set(&[(CTL, USER | BRANCHES | TOPA | ON)]);
    }

    /// Makes about so many bytes, in TIPs of three.
    fn trace(&self, bytes: u64) {
        self.cpu.repeat(user(0x1000).branch(Branch::IndirectJump, 0x1000), bytes / 3);
    }

    /// The entry and the offset, after clearing TraceEn.
    fn stop(&self) -> (u64, u64) {
        stop(&self.cpu);
        let pointers = self.cpu.get(POINTERS);
        (pointers as u32 as u64 >> 7, pointers >> 32)
    }
}

#[test]
fn bytes_and_pointers_lag_until_trace_enable_is_cleared() {
    let topa = Topa::new("skylake", |table, buffer| vec![buffer, table | END]);
    topa.trace(9);
    assert_eq!(bytes(&topa.buffer)[..4], [0; 4]);
    topa.trace(300);
    assert_eq!((&bytes(&topa.buffer)[..4], topa.cpu.get(POINTERS)), (&PSB[..], 0x7F));
    let (_, offset) = topa.stop();
    // PSB, CBR and PSBEND; MODE.Exec and TIP.PGE; the TIPs; FUP and TIP.PGD.
    assert_eq!(offset, 22 + 5 + 309 + 4);
    assert_eq!(topa.cpu.get(STATE) >> 32, offset);
}

#[test]
fn a_restart_sends_a_psb_only_if_the_byte_count_is_zero_or_does_not_exist() {
    for (preset, zeroes, sends) in
        [("skylake", false, false), ("skylake", true, true), ("broadwell", false, true)]
    {
        let topa = Topa::new(preset, |table, buffer| vec![buffer, table | END]);
        let (_, offset) = topa.stop();
        if zeroes {
            topa.cpu.set(&[(STATE, 0)]);
        }
        topa.start();
        topa.stop();
        assert_eq!(bytes(&topa.buffer)[offset as usize..][..4] == PSB, sends, "{preset}");
    }
}

#[test]
fn regions_hold_the_same_bytes_as_one_range_and_a_range_wraps_silently() {
    let topa =
        Topa::new("skylake", |table, at| vec![at + 0x3000, at | 1 << 6, at + 0x2000, table | END]);
    Program::user(1).run(&topa.cpu, 40_000);
    let (entry, offset) = topa.stop();
    let buffer = bytes(&topa.buffer);
    let whole = [&buffer[0x3000..], &buffer[..offset as usize]].concat();
    assert!(entry == 1 && offset > 0x1000, "{entry}, {offset}");
    let offset = offset % 4096;

    let cpu = simulator("skylake");
    let ring = cpu.pin(4096);
    cpu.set(&[
        UNMASKED_NMI,
        (BASE, ring.physical().0),
        (POINTERS, 0xFFF),
        (CTL, USER | BRANCHES | ON),
    ]);
    Program::user(1).run(&cpu, 40_000);
    stop(&cpu);
    assert_eq!((cpu.get(POINTERS), cpu.truth().pmis), (offset << 32 | 0xFFF, 0));
    let mut ring = bytes(&ring);
    ring.rotate_left(offset as usize);
    assert_eq!(ring, whole[whole.len() - 4096..]);
    let psbs = whole.windows(16).filter(|bytes| *bytes == PSB.repeat(4)).count();
    assert!((whole.len() / 2200..=whole.len() / 2048 + 1).contains(&psbs), "{psbs}");
}

#[test]
fn int_interrupts_and_freezes_while_output_runs_on() {
    let topa = Topa::new("skylake", |table, at| vec![at | INT, at + 0x1000, table | END]);
    topa.cpu.set(&[(DEBUGCTL, 1 << 12)]);
    topa.trace(3900);
    assert_eq!(topa.cpu.truth().pmis, 0);
    topa.trace(1000);
    assert_eq!((topa.cpu.truth().pmis, topa.cpu.get(STATUS)), (1, 1 << 55 | 1 << 59));
    assert_eq!(topa.stop().0, 1);
}

#[test]
fn stop_cuts_a_packet_and_a_plain_restart_is_an_error() {
    let topa = Topa::new("skylake", |table, at| vec![at | STOP | INT, at + 0x1000, table | END]);
    topa.trace(5000);
    assert_eq!((topa.cpu.get(CTL) & ON, topa.cpu.get(STATE) & 0x34), (ON, STOPPED));
    assert_eq!((topa.stop(), topa.cpu.truth().pmis), ((0, 4096), 1));
    assert_eq!(bytes(&topa.buffer)[4096..], [0; 3 * 4096]);
    topa.cpu.set(&[(STATE, 0)]);
    topa.start();
    assert_eq!(topa.cpu.get(STATE) & 0x34, ERROR);
    assert!(matches!(topa.cpu.take_warnings()[..], [Warning::TraceError { .. }]));
}

#[test]
fn a_bad_entry_is_an_error_only_when_it_is_reached() {
    type Entry = fn(u64, u64) -> u64;
    let cases: [(&str, Entry, &str); 7] = [
        ("skylake", |_, at| at | 2, "reserved bit"),
        ("skylake", |_, at| at | 1 << 50, "too wide"),
        ("skylake", |_, at| (at + 0x1000) | 1 << 6, "not aligned to its size"),
        ("skylake", |table, _| table | END | INT, "has INT or STOP"),
        ("skylake", |_, _| 0x5000 | END, "outside the memory"),
        ("broadwell", |_, at| at + 0x1000, "entry 1 must be an END"),
        ("broadwell", |_, at| at | END, "names its own table"),
    ];
    for (preset, entry, cause) in cases {
        let topa = Topa::new(preset, |table, at| vec![at, entry(table, at)]);
        topa.trace(3000);
        assert_eq!(topa.cpu.get(STATE) & ERROR, 0, "{cause}");
        topa.trace(3000);
        assert_eq!(topa.cpu.get(STATE) & 0x34, ERROR, "{cause}");
        assert!(topa.cpu.take_warnings()[0].to_string().contains(cause), "{cause}");
    }
}

#[test]
fn a_bad_start_is_an_error() {
    for (offset, pointers, topa, cause) in [
        (0, 0x27F, 0, "has a hole"),
        (0x80, 0xFF, 0, "not aligned to its size"),
        (0, 0x100 << 32 | 0xFF, 0, "past the region's end"),
        (0x80, 0, TOPA, "not aligned to 4 KiB"),
        (0, 0, TOPA, "first in its ToPA table"),
    ] {
        let cpu = simulator("skylake");
        let memory = cpu.pin(4096);
        fill(&memory, 0, &[memory.physical().0 | END]);
        cpu.set(&[(BASE, memory.physical().0 + offset), (POINTERS, pointers), (CTL, topa | ON)]);
        assert_eq!(cpu.get(STATE) & 0x34, ERROR, "{cause}");
        assert!(cpu.take_warnings()[0].to_string().contains(cause), "{cause}");
    }
}

#[test]
fn with_one_entry_the_pmi_comes_before_the_region_is_full() {
    let topa = Topa::new("broadwell", |table, at| vec![at | INT | STOP, table | END]);
    while topa.cpu.truth().pmis == 0 {
        topa.trace(3);
    }
    let (_, offset) = topa.stop();
    assert!((4096 - 512..4096).contains(&offset), "{offset}");
}

#[test]
fn an_edit_of_the_next_entry_goes_unseen_while_tracing() {
    let topa = Topa::new("skylake", |table, at| vec![at, at + 0x1000, at + 0x2000, table | END]);
    fill(&topa.table, 1, &[(topa.buffer.physical().0 + 0x1000) | STOP]);
    topa.trace(9000);
    assert_eq!((topa.stop().0, topa.cpu.get(STATE) & STOPPED), (2, 0));
}

#[test]
fn output_outside_the_given_memory_is_a_warning_and_never_happens() {
    let cpu = simulator("alderlake-p");
    let ring = cpu.pin(8192);
    cpu.unmap(ring.linear());
    cpu.set(&[(BASE, ring.physical().0), (POINTERS, 0x1FFF), (CTL, ON), (CTL, 0)]);
    let stray = Warning::StrayAccess { by: "Intel PT", address: ring.physical().0 };
    assert_eq!((cpu.take_warnings(), bytes(&ring)[0]), (vec![Warning::LongSingleRange, stray], 0));
    // SAFETY: there is no real processor.
    unsafe { cpu.adopt(&ring) };
    cpu.set(&[(POINTERS, 0xFFF), (STATE, 0), (CTL, ON), (CTL, 0)]);
    assert_eq!((cpu.take_warnings(), bytes(&ring)[0]), (vec![], 2));
}

#[test]
fn an_error_can_be_planned_and_a_pending_pmi_comes_again() {
    let topa = Topa::new("sapphirerapids", |table, at| vec![at, table | END]);
    topa.cpu.surprise(Surprise::TraceError, Moment::AfterInstructions(100));
    topa.trace(3000);
    assert!(topa.stop().1 < 330 && topa.cpu.get(STATE) & ERROR != 0);
    topa.cpu.set(&[(STATE, 1 << 7), (CTL, TOPA | 1 << 56 | ON)]);
    assert_eq!((topa.cpu.truth().pmis, topa.cpu.get(STATUS)), (1, 1 << 55));
}

#[test]
fn pinned_memory_is_aligned_zeroed_and_used_again() {
    let pin = || {
        let cpu = simulator("skylake");
        let (_, memory) = (cpu.pin(8), cpu.pin(3 << 20));
        assert_eq!((memory.linear() % 4096, memory.physical().0 % (4 << 20)), (0, 0));
        assert_eq!(bytes(&memory), vec![0; 3 << 20]);
        fill(&memory, 7, &[1]);
        memory.linear()
    };
    assert_eq!(pin(), pin());
}
