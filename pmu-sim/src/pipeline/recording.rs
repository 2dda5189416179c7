//! What LBR, PEBS and Intel PT are told of real code.

use crate::access::Access;
use crate::block::Run;
use crate::cpu::{self, Cpu, Recorders};
use crate::instruction::Instruction;
use crate::model::{Mishap, Model, Place, Translator};
use crate::tally::{Source, number_of};

/// Records the runs of `batch` from number `first` on, which take so many `slots` and are about to
/// retire quietly.
pub(super) fn record_runs(
    cpu: &mut Cpu,
    recorders: Recorders,
    model: &Model,
    batch: &[Run<'_>],
    first: usize,
    slots: u64,
) {
    let (first, mut elapsed) = if recorders.trace || recorders.call_stack {
        (first, model.owed().slots)
    } else if recorders.lbr != 0 {
        // The others would only be overwritten. One more than fits gives the oldest its cycles.
        let is_taken = |run: &Run<'_>| u32::from(recorders.lbr) >> number_of(run.branch) & 1;
        let mut left = recorders.lbr_depth + 1;
        let oldest = batch[first..].iter().rposition(|run| {
            left -= is_taken(run);
            left == 0
        });
        let first = first + oldest.unwrap_or(0);
        (first, slots - model.costs(batch, first).map(|(cost, _)| cost.slots).sum::<u64>())
    } else {
        return;
    };
    let start = cpu.time_stamp;
    let runs = batch[first..].iter().zip(model.costs(batch, first));
    cpu.record_runs(runs.map(|(&Run { block, next_ip, branch, .. }, (cost, mispredicted))| {
        elapsed += cost.slots;
        cpu::Run {
            start: block.ip(),
            last: block.last_ip(),
            end: block.end_ip(),
            next: block.successor(branch, next_ip),
            time: start.wrapping_add(model.cycles_in(elapsed)),
            branch,
            mispredicted,
        }
    }));
}

/// Adds what a precise record tells of an instruction's `accesses`, which start at `place`.
///
/// The record has one address: that of the first load to miss in a cache or TLB, or else of the first load, or else
/// of the first store.
pub(super) fn with_data(
    instruction: Instruction,
    accesses: &[Access],
    place: Place,
    mishaps: &[Mishap],
) -> Instruction {
    let of_data = || mishaps.iter().filter(|mishap| mishap.source != Source::Fetch);
    let number = |mishap: &Mishap| (mishap.place.access - place.access) as usize;
    let first = accesses.iter().position(|access| access.is_store() != instruction.loads);
    // QEMU may report a locked instruction's load and store as one store.
    let first = first.or((!accesses.is_empty()).then_some(0));
    let chosen = of_data().find(|mishap| mishap.is_timed).map(number).or(first);
    let Some(chosen) = chosen.filter(|_| instruction.loads || instruction.stores) else {
        return instruction;
    };
    let instruction = instruction.data_at(accesses[chosen].address());
    let Some(&Mishap { supplier, translator, .. }) = of_data().find(|it| number(it) == chosen)
    else {
        return instruction;
    };
    let served = instruction.served_by(supplier.level(), supplier.latency(translator));
    if translator == Translator::PageTables { served.missing_tlb() } else { served }
}
