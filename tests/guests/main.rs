//! Guests with a virtual PMU, on the simulator's VMX and wired as in `examples/hypervisor`.

mod branches;
mod controls;
mod emulation;
mod entries;
mod ept;
mod filters;
mod handover;
mod host_access;
mod hostile_recorders;
mod interrupts;
mod memory;
mod migration;
mod narrowing;
mod no_pmu;
mod offers;
mod pebs;
mod policy;
mod precise_overflows;
mod profiling;
mod random_guests;
mod saving;
mod simulator;
mod switching;
mod tenant;
mod tracing;
mod version_6;
mod vm;

#[path = "../recorders/libipt.rs"]
mod libipt;
#[path = "../recorders/program.rs"]
#[expect(dead_code, reason = "the simulator's tests use the rest")]
mod program;
