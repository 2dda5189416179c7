//! Blocks that are recorded after the fact leave what their single instructions would.

use crate::pebs::Store;
use crate::program::Program;
use crate::trace_registers::*;
use crate::{DEBUGCTL, Registers, bytes, fill};
use pmu_sim::internal::{Block, Modelling, Pipeline, Run};
use std::sync::{Arc, Mutex};

/// A walk through a program, as blocks with where each led.
fn blocks(seed: u64) -> Vec<(Block, u64)> {
    let (mut program, mut blocks) = (Program::user(seed), Vec::new());
    let mut start = program.base;
    while blocks.len() < 20_000 {
        let last = program.step();
        if last.branch.is_some() {
            blocks.push((Block::decode(start, program.code_between(start, last.ip)), last.next_ip));
            start = last.next_ip;
        }
    }
    blocks
}

/// The trace, the PEBS records, and where each PMI came with the LBRs as they were there.
fn record(blocks: &[(Block, u64)], select: u64, control: u64, singly: bool) -> [Vec<u64>; 3] {
    let store = Store::on(pmu_tests::machine("icelake"));
    let (cpu, seen) = (&store.cpu, Arc::new(Mutex::new(Vec::new())));
    let (table, buffer) = (cpu.pin(4096), cpu.pin(3 * 4096));
    let at = buffer.physical().0;
    fill(&table, 0, &[at | 4, at + 0x1000, (at + 0x2000) | 4, table.physical().0 | 1]);
    cpu.set(&[(0x1C8, select), (DEBUGCTL, 1), (0x3F2, 31 << 24 | 8), (BASE, table.physical().0)]);
    store.sample(1, 1 << 34 | 0xC5, 997).cpu.set(&[(CTL, USER | BRANCHES | TOPA | control | ON)]);
    let handler = Arc::new((cpu.clone(), seen.clone()));
    cpu.connect(&handler, |(cpu, seen), interrupt| {
        let top = cpu.get(0x1C9) as u32;
        let entries =
            (0..32).flat_map(|age| [0x680, 0xDC0].map(|base| base + (top + 32 - age) % 32));
        seen.lock()
            .unwrap()
            .extend(entries.map(|entry| cpu.get(entry)).chain([interrupt.state.ip]));
        cpu.set(&[(0x390, 1 << 55), (0x834, 0x400)]);
    });

    let mut pipeline = Pipeline::new(cpu, Modelling::Everything);
    for batch in blocks.chunks(Pipeline::MOST_RUNS) {
        if singly {
            for (block, next) in batch {
                (0..block.len()).for_each(|at| pipeline.retire(block.instruction(at, *next), &[]));
            }
        } else {
            let runs = Vec::from_iter(batch.iter().map(|(block, next)| Run::new(block, *next, 0)));
            let Ok(()) = pipeline.run(&runs, &[], &mut ());
        }
    }
    stop(cpu);
    assert_eq!(cpu.take_warnings(), []);
    let seen = seen.lock().unwrap().clone();
    [bytes(&buffer).into_iter().map(u64::from).collect(), store.written(), seen]
}

#[test]
fn batches_give_the_packets_records_and_pmis_of_single_instructions() {
    for (seed, select, control) in [(1, 0, 0), (2, 0x3C5, NO_RETC), (3, 0x104, 0)] {
        let blocks = blocks(seed);
        let [single, batched] =
            [true, false].map(|singly| record(&blocks, select, control, singly));
        for (part, (single, batched)) in single.iter().zip(batched).enumerate() {
            assert!(!single.is_empty() && *single == batched, "seed {seed}, part {part}");
        }
    }
}
