//! Guests with a virtual PMU, on the simulator's VMX and wired as in `examples/hypervisor`.

mod branches;
mod emulation;
mod interrupts;
mod memory;
mod policy;
mod profiling;
mod random_guests;
mod saving;
mod simulator;
mod switching;
mod tenant;
mod vm;
