//! The driver's Intel PT on the simulator. What it captures must decode to what ran.

mod bench;
mod code;
mod failures;
mod interrupts;
mod modes;
mod overflows;
mod random_operations;
mod settings;
mod sharing;

#[path = "../recorders/allocator.rs"]
mod allocator;
#[path = "../recorders/libipt.rs"]
mod libipt;
#[path = "../recorders/program.rs"]
#[expect(dead_code, reason = "the simulator's tests use the rest")]
mod program;
