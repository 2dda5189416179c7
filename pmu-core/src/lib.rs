//! A driver for Intel's performance-monitoring unit (PMU), for code with no Linux under it.
//!
//! It needs no `std`, never allocates, has no path that panics, and never waits. It reaches the
//! processor through the [`Hardware`] trait, which `pmu-bare` implements on silicon and `pmu-sim`
//! in software. Start at [`Pmu`]: one for each CPU, in a `static`. Where size matters and
//! counting is enough, use [`CountingPmu`]. For a flame graph of a whole kernel, use [`Profiler`].
//!
//! ```
//! use pmu_core::{Event, Options, Pmu, Ring};
//! use pmu_sim::{Machine, Simulator};
//!
//! static PMU: Pmu<Simulator> = Pmu::new(); // In a kernel, `Pmu<pmu_bare::Processor>`.
//!
//! let cpu = Simulator::new(Machine::preset("icelake").unwrap());
//! PMU.init(cpu.clone(), Options::new())?;
//! let ((), [count]) = PMU.measure([Event::INSTRUCTIONS], || cpu.run(1000, Ring::User))?;
//! assert_eq!(count.exact(), Some(1000));
//! # Ok::<(), pmu_core::Error>(())
//! ```
//!
//! To sample, start the driver with [`Options::pmi`], open an [`Event`] with a period, call
//! [`Pmu::handle_pmi`] from the interrupt handler, and [`Pmu::drain`] the samples from anywhere.
//! A hypervisor starts at [`vpmu`]. In the examples, `cpu` is a simulator and `pmu` its driver.

#![no_std]
#![cfg_attr(
    not(test),
    deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

#[cfg(test)]
extern crate std;

mod access;
mod bank;
mod bits;
mod count;
mod counter;
mod counting;
mod discovery;
mod driver;
mod enumeration;
mod error;
mod event;
mod event_id;
mod flag_set;
mod hardware;
mod lbr;
mod log;
mod memory;
mod model;
mod msr;
mod options;
mod pebs;
mod policy;
mod profiler;
mod refusal;
mod ring;
mod sample;
mod schedule;
mod self_test;
mod set_once;
mod stop;
mod sums;
mod top_down;
mod trace;
pub mod vpmu;

pub use access::{DataSource, MemoryAccess, MemoryLevel, Snoop};
pub use count::{Count, SampleTotals, Totals};
pub use counter::{Counter, CounterSet};
pub use counting::{CountingPmu, Running};
pub use discovery::{Capabilities, NoPmu};
pub use driver::{BranchSnapshot, Freeze, Group, Handled, Pmu, Released, Switched, Task};
pub use enumeration::Enumeration;
pub use error::{Conflict, Error, NoFreeze, Returned, SelfTestError};
pub use event::{
    Encoding, Event, Label, NamedEvent, Precision, Sampling, Signature, Skid, Variant,
};
pub use event::{builtin, syntax};
pub use event_id::EventId;
pub use hardware::{Cpuid, Hardware, Interrupted, MsrFault, Ring};
pub use lbr::{BranchEntry, BranchFilter, BranchKind, Lbr, NoLbr};
pub use log::{Image, LogFormat};
pub use memory::{PhysicalAddress, PinnedMemory};
pub use model::Microarch;
pub use options::{Options, Pmi};
pub use pebs::{DebugStore, NoPebs, Pebs, PebsMemory};
pub use profiler::{Profiler, ProfilerConfig, Started};
pub use refusal::Refusal;
pub use sample::{Details, Registers, Sample, SampleFlags};
pub use stop::{Progress, Stop};
pub use top_down::{Breakdown, TopDown, TopDownLevel2};
pub use trace::{CodeChange, CodeVersion, NoTrace, Trace, TraceBytes, TraceChunk, TraceConfig};
pub use trace::{TraceMode, TraceReader, TraceSource, TraceStatus};
#[doc(no_inline)]
pub use vpmu::Vpmu;
