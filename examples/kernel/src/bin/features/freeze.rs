//! What freeze-on-PMI changes: how far a counter runs on between its overflow and the handler.

use crate::{Cpu, let_others_run, say};
use core::hint::black_box;
use pmu_core::{Error, Event};

pub fn run(cpu: &Cpu) -> Result<(), Error> {
    for is_requested in [false, true] {
        let freeze = cpu.pmu.request_freeze(is_requested)?;
        let event = cpu.pmu.open(Event::INSTRUCTIONS.period(10_007))?;
        let_others_run();
        (0..20_000).for_each(|turn| _ = black_box(turn));
        let samples = cpu.pmu.close(event)?.samples.kept;
        let overshoots = cpu.pmu.drain().map(|sample| sample.overshoot);
        let (least, most) =
            overshoots.fold((u32::MAX, 0), |(least, most), it| (least.min(it), most.max(it)));
        say!(
            "freeze {freeze:?}: {samples} samples, {least} to {most} instructions past the overflow"
        );
    }
    cpu.pmu.request_freeze(false).map(drop)
}
