//! PEBS: the encodings, counters and thresholds that the driver gives the processor.

use crate::recorder_features::model;
use pmu_core::Precision::{LeastSkid, Record};
use pmu_core::{BranchFilter, Event, Refusal, RegisterSet, Ring, Task};
use pmu_sim::{Branch, Instruction, Machine, Moment, Surprise};
use pmu_tests::{Rig, contents, machine, with_pebs_format};
use std::sync::atomic::Ordering::Relaxed;

const BRANCHES: Event = Event::BRANCHES.user_only().period(130).precise(Record);

fn rig(machine: Machine) -> Rig {
    let options = Rig::options().sibling_is_idle(true).tsc_hz(1 << 30);
    let rig = Rig::with(machine, options.page_sizes(&|_| None).physical_addresses(&Some));
    rig.enable_pebs(64 << 10);
    rig
}

#[test]
fn older_cores_get_the_encodings_that_intel_lists_as_precise() {
    // Cycles, instructions, branches and mispredictions. 0 stands for a refusal.
    for (signature, expected) in [
        (0x10676, [0x1080_00C0, 0x00C0, 0, 0x00C5]),
        (0x106A4, [0x1080_01C0, 0x01C0, 0x04C4, 0x00C5]),
        (0x206C2, [0x1080_01C0, 0x01C0, 0x04C4, 0x04C5]),
        (0x206A7, [0x1080_01C2, 0x01C0, 0x04C4, 0x04C5]),
        (0x30673, [0x1080_00C0, 0x00C0, 0x00C4, 0x00C5]),
        (0x506C9, [0x003C, 0x00C0, 0x00C4, 0x00C5]),
    ] {
        let rig = rig(model(signature));
        let selector = |code| {
            let id = rig.pmu.open(Event::raw(code).period(1024).precise(Record)).ok()?;
            let selector = rig.msr(0x186 + u32::from(rig.pmu.counter(id).ok()??.number()));
            rig.pmu.close(id).ok().map(|_| selector & 0xFF80_FFFF)
        };
        assert_eq!([0x3C, 0xC0, 0xC4, 0xC5].map(|it| selector(it).unwrap_or(0)), expected);
    }
}

#[test]
fn only_the_cores_that_fill_an_events_memory_fields_have_them_read() {
    let [nehalem, ivy, skylake, goldmont] = [0x106A4, 0x306A9, 0x506E3, 0x506C9];
    // Whether it is a store, and whether it has a latency and a source.
    for (signature, code, expected) in [
        (goldmont, 0x100B, None),
        (goldmont, 0x01CD, None),
        (goldmont, 0x02CD, None),
        (nehalem, 0x020B, None),
        (ivy, 0x81D0, None),
        (ivy, 0x82D0, None),
        (skylake, 0x05D0, Some([false; 3])),
        (skylake, 0x02D1, Some([false; 3])),
        (skylake, 0x41D0, Some([false; 3])),
        (skylake, 0x42D0, Some([true, false, true])),
        (goldmont, 0x42D0, Some([true, false, false])),
    ] {
        let rig = rig(model(signature));
        rig.open(Event::raw(code).user_only().period(130).with_memory());
        // Each event of stores here has bit 1 in its unit mask.
        let (at, stores) = (Instruction::at(0x1000, Ring::User), code & 0x200 != 0);
        let access = if stores { at.store_to(8) } else { at.load_from(8).locked() };
        rig.cpu.repeat(access.causing(code as u16, 1, 0), 130);
        let found = rig.detailed()[0].0.access;
        let found = found.map(|it| [it.is_store, it.latency.is_some(), it.raw_source != 0]);
        assert_eq!(found, expected, "{code:#x} on {signature:#x}");
    }
}

#[test]
fn the_words_of_latency_and_of_transactions_are_read_as_each_core_writes_them() {
    const WORD: u64 = 0x1111_2222_3333_4444;
    for (preset, offset, expected) in [
        ("icelake", 0x30, (Some(0x3333_4444), None, 0)),
        ("alderlake-p", 0x30, (Some(0x2222), Some(0x4444), 0)),
        ("skylake", 0xB8, (Some(9), None, WORD)),
    ] {
        let rig = rig(machine(preset));
        rig.open(Event::raw(0x01CD).config1(4).user_only().period(130).with_memory());
        rig.cpu.surprise(
            Surprise::DamagedRecord { offset, value: WORD },
            Moment::AfterInstructions(0),
        );
        let load = Instruction::at(0x1000, Ring::User).load_from(8);
        rig.cpu.repeat(load.served_by(pmu_sim::MemoryLevel::L2, 9), 130);
        let it = rig.detailed()[0].0.access.unwrap();
        assert_eq!((it.latency, it.instruction_latency, it.raw_transaction), expected);
    }
}

/// Groups whose records each have another size.
fn groups() -> [Vec<Event>; 7] {
    let counts = BRANCHES.with_group_counts();
    [
        vec![BRANCHES],
        vec![BRANCHES.with_registers()],
        vec![BRANCHES.with_xmm().with_branches(BranchFilter::ANY)],
        vec![BRANCHES.with_register_set(RegisterSet::YmmHigh)],
        vec![counts, Event::CYCLES],
        vec![counts, Event::CYCLES, Event::INSTRUCTIONS, Event::REF_CYCLES, Event::BRANCH_MISSES],
        vec![Event::SLOTS, Event::TOPDOWN_RETIRING, counts],
    ]
}

#[test]
fn the_threshold_for_one_record_is_the_size_that_the_processor_writes() {
    for (preset, group) in ["skylake", "lunarlake-p", "pantherlake-p"]
        .into_iter()
        .flat_map(|preset| groups().map(|group| (preset, group)))
    {
        let rig = Rig::new(preset).skid(1000);
        let memory = rig.cpu.pin(16 << 10);
        let table = contents(&memory);
        let pebs = rig.pmu.enable_pebs(memory).unwrap();
        rig.pmu.enable_lbr().unwrap();
        let group = Vec::from_iter(group.iter().map(|it| it.on_overflow(&|_| ())));
        if rig.pmu.open_group(&group).is_err() {
            assert!(preset != "pantherlake-p", "{group:?}");
            continue;
        }
        rig.branches(130);
        // Architectural PEBS gets a threshold that is one unit short.
        let [threshold, fill] = match pebs.is_architectural() {
            true => [16 * (rig.msr(0x3F5) >> 36) + 16, rig.msr(0x3F5) & 0x7FF_FFF0],
            false => [7, 5].map(|word| table[word].load(Relaxed)),
        };
        assert_eq!(threshold, fill, "{preset}: {group:?}");
    }
}

#[test]
fn a_batch_of_any_kind_of_record_fills_up_to_half_of_the_ring() {
    for group in groups() {
        let rig = rig(machine("pantherlake-p"));
        rig.pmu.enable_lbr().unwrap();
        rig.pmu.open_group(&group).unwrap();
        let batch = (1..).find(|_| (rig.branches(130), rig.cpu.truth().pmis).1 != 0).unwrap();
        rig.branches(3 * 130 * batch);
        let room = rig.samples().len() as u64;
        assert!((room / 4..=room.div_ceil(2)).contains(&batch), "{batch} of {room}: {group:?}");
    }
}

#[test]
fn a_short_period_keeps_off_the_counters_with_pdist_and_some_events_need_one_counter() {
    let (off_core, latency) =
        (Event::raw(0x01B7).config1(1), Event::INSTRUCTIONS.with_retire_latency());
    for (preset, event, general) in [
        ("alderlake-e", BRANCHES.period(127), 0x3E),
        ("alderlake-e", BRANCHES.period(128), 0x3F),
        ("alderlake-e", BRANCHES.period(128).exact(), 1),
        ("alderlake-e", off_core.period(200).precise(Record), 1),
        ("goldmont", BRANCHES.period(20).precise(LeastSkid), 1),
        ("graniterapids", latency.period(200), 0xFE),
    ] {
        let rig = rig(machine(preset));
        let ids = Vec::from_iter(std::iter::from_fn(|| rig.pmu.open(event).ok()));
        let counters = ids.iter().map(|id| rig.pmu.counter(*id).unwrap().unwrap());
        assert_eq!(
            pmu_core::CounterSet::from_iter(counters),
            pmu_core::CounterSet::new(general, 0)
        );
    }
    // The limits themselves are allowed.
    let rig = rig(with_pebs_format(3));
    assert_eq!(rig.refusal(BRANCHES.period(2)), Refusal::PeriodTooShort(3));
    rig.open(BRANCHES.period(3));
}

#[test]
fn a_record_goes_into_a_trace_only_if_the_driver_has_nothing_to_add() {
    let (rig, event) = (rig(machine("alderlake-n")), BRANCHES.into_trace());
    for odd in [
        event.on_overflow(&|_| ()),
        event.frequency(100),
        event.with_group_counts(),
        event.with_physical_address().privileged(),
        event.with_data_page_size(),
        event.with_code_page_size().precise(pmu_core::Precision::IfPossible),
        Event::BRANCHES.into_trace(),
    ] {
        assert_eq!(rig.refusal(odd), Refusal::NotIntoTrace, "{odd:?}");
    }
    let mut task = Task::<4>::new(1);
    let fixed = Event::raw(0x0100).user_only().period(1000).into_trace();
    let group = rig.pmu.open_for(&mut task, &[fixed, Event::CYCLES]).unwrap();
    let named = group.ids().map(|id| task.counter_in_trace(id).unwrap().map(|it| it.is_fixed()));
    assert!(named.eq([Some(true), None]));
    rig.pmu.switch(None, Some(&mut task)).unwrap();
    assert_eq!([0x3F1, 0x1309].map(|it| rig.msr(it)), [1 << 61 | 1 << 32, (1 << 48) - 1000]);
    rig.pmu.switch(Some(&mut task), None).unwrap();
    assert_eq!(rig.msr(0x3F1), 0);
    // PEBS has one output, so the task's event waits while the CPU's own has the other.
    rig.open(BRANCHES);
    assert_eq!(rig.pmu.switch(None, Some(&mut task)).unwrap().stranded, group.get(0));
}

#[test]
fn each_part_of_a_record_is_judged_by_its_own_address() {
    let (user, kernel) = (0x1000, pmu_sim::Simulator::KERNEL_IP);
    let loads = Event::raw(0x81D0).period(130).with_memory().with_registers();
    // What stays of the ring, the data address and the registers.
    for (event, ring, [ip, next, sp], expected) in [
        (loads.user_only(), Ring::User, [kernel, user, user], (None, None, false)),
        (loads.user_only(), Ring::User, [user, user, kernel], (Some(Ring::User), Some(8), false)),
        (loads.kernel_only(), Ring::Kernel, [user; 3], (Some(Ring::Kernel), Some(8), true)),
        (loads, Ring::Kernel, [kernel; 3], (Some(Ring::Kernel), Some(8), true)),
    ] {
        let rig = rig(machine("icelake"));
        rig.open(event);
        let load = Instruction::at(ip, ring).load_from(8).setting(4, sp);
        rig.cpu.repeat(load.branch(Branch::Jump, next), 130);
        let (sample, details) = &rig.detailed()[0];
        let (ring, address) =
            (sample.interrupted.map(|it| it.ring), sample.access.unwrap().address);
        assert_eq!((ring, address, details.registers().is_some()), expected);
    }
}
