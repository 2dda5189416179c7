//! The input is a record format, the events that are open, and the contents of the debug store.

use crate::bytes::Bytes;
use pmu_core::{BranchFilter, Event, EventId, Precision, Ring};
use pmu_sim::{Branch, Instruction, Simulator, Warning};
use pmu_tests::{Rig, contents, machine, with_pebs_format};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The places in the store of the buffer's base, of its index, and of the buffer itself.
const BASE: usize = 4;
const INDEX: usize = 5;
const BUFFER: usize = 64;
const SMALLEST_RECORD: usize = 32;
const PERIOD: u64 = 200;
const MACHINES: u8 = 10;

struct Bench {
    rig: Rig,
    store: &'static [AtomicU64],
    precise: Vec<EventId>,
    plain: EventId,
}

impl Bench {
    fn new(input: &mut Bytes<'_>) -> Self {
        let rig = Rig::on(match input.byte() % MACHINES {
            7 => machine("goldmont"),
            8 => machine("alderlake-e"),
            9 => machine("sapphirerapids"),
            format => with_pebs_format(format),
        });
        let memory = rig.cpu.pin(16 << 10);
        let store = contents(&memory);
        rig.pmu.enable_pebs(memory).unwrap();
        _ = rig.pmu.enable_lbr();
        let events = [
            Event::BRANCHES,
            Event::BRANCHES.with_registers(),
            Event::BRANCHES.with_xmm(),
            Event::BRANCHES.with_branches(BranchFilter::ANY),
            Event::raw(0x1CD).config1(3).with_memory(),
            Event::raw(0x100B).config1(3).with_memory(),
            Event::raw(0x81D0).with_memory(),
            Event::raw(0x82D0).with_memory(),
        ];
        let chosen = events.into_iter().zip(input.flags::<8>()).filter(|(_, is_open)| *is_open);
        let open = |event: Event| {
            rig.pmu.open(event.user_only().period(PERIOD).precise(Precision::Record).untimed()).ok()
        };
        let precise = chosen.take(3).filter_map(|(event, _)| open(event)).collect();
        Self { plain: rig.open(Event::INSTRUCTIONS.user_only().exact()), rig, store, precise }
    }

    /// Runs a period's worth of each event.
    fn work(&self) {
        let plain = Instruction::at(Simulator::USER_IP, Ring::User);
        for it in [plain.load_from(8), plain.store_to(8), plain.branch(Branch::Jump, plain.ip)] {
            self.rig.cpu.repeat(it, PERIOD + 1);
        }
    }
}

impl Drop for Bench {
    /// Some of the raw events are another design's.
    fn drop(&mut self) {
        let mut warnings = self.rig.cpu.take_warnings();
        warnings.retain(|it| !matches!(it, Warning::NotPrecise { .. }));
        assert!(warnings.is_empty() || std::thread::panicking(), "{warnings:?}");
    }
}

pub(super) fn check(mut input: Bytes<'_>) {
    let bench = Bench::new(&mut input);
    let Bench { rig, store, precise, plain } = &bench;
    let index = store[BASE].load(Relaxed) + input.0.len() as u64;
    let most = input.0.len() / SMALLEST_RECORD * precise.len();
    for word in store[BUFFER..].iter().take(input.0.len().div_ceil(8)) {
        word.store(input.number(8), Relaxed);
    }
    if !precise.is_empty() {
        store[INDEX].store(index, Relaxed);
    }
    let samples = rig.detailed();
    assert!(samples.len() <= most, "{} samples came from too few records", samples.len());
    assert_eq!(store[INDEX].load(Relaxed), store[BASE].load(Relaxed), "the store is not empty");
    for (sample, details) in &samples {
        assert!(precise.contains(&sample.event));
        let places = [
            sample.interrupted.map(|it| it.ip),
            sample.access.and_then(|it| it.address),
            details.registers().map(|it| it.ip),
        ];
        let branches = details.branches().flat_map(|it| [it.from, it.to]);
        let mut addresses = places.into_iter().flatten().chain(branches);
        assert!(addresses.all(|it| it >> 63 == 0), "a user's sample shows the kernel: {sample:x?}");
        std::hint::black_box((sample.access.map(|it| it.source()), details.xmm()));
    }
    bench.work();
    assert_eq!(rig.exact(*plain), 3 * (PERIOD + 1), "another event's count");
    precise.iter().for_each(|&id| _ = rig.pmu.close(id).unwrap());
}

/// The records that the simulator writes.
pub(super) fn seeds() -> Vec<Vec<u8>> {
    let seed = |start: [u8; 2]| {
        let bench = Bench::new(&mut Bytes(&start));
        bench.work();
        let words: Vec<_> = bench.store[BUFFER..].iter().map(|word| word.load(Relaxed)).collect();
        let filled = (bench.store[INDEX].load(Relaxed) - bench.store[BASE].load(Relaxed)) as usize;
        // An interrupt may have emptied the store, which leaves the records in it.
        let used = words.iter().rposition(|&word| word != 0).map_or(0, |last| 8 * (last + 1));
        let bytes = words.into_iter().flat_map(u64::to_le_bytes);
        start.into_iter().chain(bytes.take(filled.max(used))).collect()
    };
    let starts = (0..MACHINES).flat_map(|it| [0x01, 0x12, 0x0C, 0xE0].map(|events| [it, events]));
    starts.map(seed).collect()
}
