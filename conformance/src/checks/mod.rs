//! The checks, from the harmless to those that have the processor write to memory.

mod counting;
mod driver;
mod interrupts;
mod lbr;
mod pebs;
mod registers;
mod trace;

use crate::bench::{Bench, Outcome};
pub(crate) use registers::running;

pub(crate) struct Check {
    pub(crate) name: &'static str,
    pub(crate) run: fn(&Bench) -> Outcome,
}

const fn check(name: &'static str, run: fn(&Bench) -> Outcome) -> Check {
    Check { name, run }
}

/// The one check whose simulator is not told the answer.
pub(crate) const GUESS: Check = check("Registers: the capabilities of the model", registers::guess);

pub(crate) const CHECKS: &[Check] = &[
    check("Registers: which exist", registers::existence),
    check("Registers: writable bits", registers::writable_bits),
    check("Registers: widths and aliases", registers::widths),
    check("Registers: RDPMC", registers::rdpmc),
    check("Registers: status set, reset and in use", registers::global),
    check("Counting: a loop on each counter", counting::each_counter),
    check("Counting: enables and the ring filter", counting::enables),
    check("Counting: kinds of branch and access", counting::exact_events),
    check("Counting: overflow", counting::overflow),
    check("Counting: top-down metrics", counting::top_down),
    check("PMI: delivery and the LVT mask", interrupts::delivery),
    check("PMI: skid", interrupts::skid),
    check("PMI: freezing the counters", interrupts::freeze),
    check("LBR: entries", lbr::entries),
    check("LBR: filters", lbr::filters),
    check("LBR: call stacks", lbr::call_stacks),
    check("LBR: freezing", lbr::freeze),
    check("LBR: after a debug exception", lbr::debug_exception),
    check("PEBS: the record", pebs::record),
    check("PEBS: the period", pebs::period),
    check("PEBS: the threshold and a full buffer", pebs::limits),
    check("PT: packets", trace::packets),
    check("PT: address ranges", trace::ranges),
    check("PT: output", trace::output),
    check("Driver: self-test and counting", driver::counting),
    check("Driver: sampling", driver::sampling),
    check("Driver: last branches", driver::branches),
    check("Driver: PEBS", driver::precise),
    check("Driver: load latency", driver::load_latency),
    check("Driver: PT", driver::tracing),
];
