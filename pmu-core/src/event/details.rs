//! What an event's samples hold, beyond an address and a time.

use super::{Event, Flags, Precision};
use crate::sample::branch::BranchFilter;
use crate::sample::extras::RegisterSet;

impl Event {
    /// Adds the call stack to each sample, from the kernel's
    /// [`unwinder`](crate::Options::unwinder). [`next_sample`](crate::Driver::next_sample) gives it.
    #[doc(alias = "callchain", alias = "PERF_SAMPLE_CALLCHAIN")]
    pub const fn with_stack(self) -> Self {
        self.with(Flags::STACK)
    }

    /// Adds the last branches to each sample. It needs [`enable_lbr`](crate::Driver::enable_lbr).
    #[doc(alias = "branch_stack", alias = "branch_sample_type", alias = "LBR")]
    pub const fn with_branches(self, filter: BranchFilter) -> Self {
        Self { branches: Some(filter), ..self }
    }

    /// Has the processor write each sample itself, at the instruction that caused it. It needs
    /// [`enable_pebs`](crate::Driver::enable_pebs).
    ///
    /// Such samples reach the ring many at a time, unless the event has a frequency, a stack or a
    /// callback. [`flush`](crate::Driver::flush) fetches those that are waiting.
    #[doc(alias = "precise_ip", alias = "PEBS")]
    pub const fn precise(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Adds the [`MemoryAccess`](crate::MemoryAccess) to each sample, if the event is one of loads
    /// or stores. It makes the event precise.
    #[doc(alias = "PERF_SAMPLE_ADDR", alias = "PERF_SAMPLE_DATA_SRC", alias = "PERF_SAMPLE_WEIGHT")]
    pub const fn with_memory(self) -> Self {
        self.with_record(Flags::MEMORY)
    }

    /// Adds the general registers to each sample. It makes the event precise.
    #[doc(alias = "sample_regs_intr")]
    pub const fn with_registers(self) -> Self {
        self.with_record(Flags::REGISTERS)
    }

    /// Adds XMM0 to XMM15 to each sample, from Ice Lake and Tremont on. It makes the event precise,
    /// and adds the general registers too.
    pub const fn with_xmm(self) -> Self {
        self.with_record(Flags::XMM.union(Flags::REGISTERS))
    }

    /// Like [`with_memory`](Self::with_memory), and adds the size of the page that was accessed,
    /// from the kernel's [`page_sizes`](crate::Options::page_sizes).
    #[doc(alias = "PERF_SAMPLE_DATA_PAGE_SIZE")]
    pub const fn with_data_page_size(self) -> Self {
        self.with_record(Flags::DATA_PAGE_SIZE.union(Flags::MEMORY))
    }

    /// Adds the size of the page that holds the sampled instruction, from the kernel's
    /// [`page_sizes`](crate::Options::page_sizes).
    #[doc(alias = "PERF_SAMPLE_CODE_PAGE_SIZE")]
    pub const fn with_code_page_size(self) -> Self {
        self.with(Flags::CODE_PAGE_SIZE)
    }

    /// Adds more vector registers, or those of APX, to each sample. It makes the event precise, and adds the general
    /// and the XMM registers too. Read such samples into [`LargeDetails`](crate::LargeDetails).
    pub const fn with_register_set(self, set: RegisterSet) -> Self {
        Self { register_sets: self.register_sets | set.bit(), ..self.with_xmm() }
    }

    /// Adds the instruction's [retire latency](crate::Details::retire_latency) to each sample, on the big cores from
    /// Redwood Cove on. It makes the event precise.
    #[doc(alias = "TPEBS", alias = "timed PEBS", alias = "PERF_SAMPLE_WEIGHT_STRUCT")]
    pub const fn with_retire_latency(self) -> Self {
        self.with_record(Flags::RETIRE_LATENCY)
    }

    /// Like [`with_memory`](Self::with_memory), and adds the [physical address](crate::Details::physical_address), from the
    /// kernel's [`physical_addresses`](crate::Options::physical_addresses). A user-only event must be
    /// [`privileged`](Self::privileged) for that.
    #[doc(alias = "PERF_SAMPLE_PHYS_ADDR")]
    pub const fn with_physical_address(self) -> Self {
        self.with_record(Flags::PHYSICAL_ADDRESS.union(Flags::MEMORY))
    }

    /// Adds the last so many `bytes` of Intel PT to each sample, while a [ring](crate::TraceMode::Ring) is on its CPU. A
    /// user-only event gets none of a trace that has ring 0. Read such samples into [`LargeDetails`](crate::LargeDetails).
    ///
    /// Decoding starts at a PSB, so ask for at least twice the trace's [PSB period](crate::TraceConfig::psb_period).
    #[doc(alias = "PERF_SAMPLE_AUX", alias = "aux_sample_size")]
    pub const fn with_trace(self, bytes: u16) -> Self {
        Self { trace_bytes: bytes, ..self.with(Flags::TRACE) }
    }

    /// Has the processor write the event's PEBS records into the trace that is on its CPU, in their place among the branches.
    /// It needs [`can_write_to_trace`](crate::Pebs::can_write_to_trace) and a fixed period. All precise events of the CPU
    /// must then do this, in one group.
    ///
    /// The driver never sees those records. So it has no samples, and the count has no [estimate](crate::Count::estimate).
    #[doc(alias = "aux_output", alias = "PEBS via PT")]
    pub const fn into_trace(self) -> Self {
        self.with_record(Flags::INTO_TRACE)
    }

    /// Lets precise samples wait in the debug store before Skylake and Goldmont too. Records have
    /// no time stamp there, so each sample gets that of the moment at which it is fetched.
    pub const fn untimed(self) -> Self {
        self.with(Flags::UNTIMED)
    }

    /// Whether its samples have call stacks.
    pub const fn has_stack(&self) -> bool {
        self.has(Flags::STACK)
    }

    /// Whether it asks for memory accesses.
    pub const fn has_memory(&self) -> bool {
        self.has(Flags::MEMORY)
    }

    /// Whether it asks for the general registers.
    pub const fn has_registers(&self) -> bool {
        self.has(Flags::REGISTERS)
    }

    /// Whether it asks for the XMM registers.
    pub const fn has_xmm(&self) -> bool {
        self.has(Flags::XMM)
    }

    /// Whether it asks for the sizes of data pages.
    pub const fn has_data_page_size(&self) -> bool {
        self.has(Flags::DATA_PAGE_SIZE)
    }

    /// Whether it asks for the sizes of code pages.
    pub const fn has_code_page_size(&self) -> bool {
        self.has(Flags::CODE_PAGE_SIZE)
    }

    /// Whether it asks for these registers.
    pub const fn has_register_set(&self, set: RegisterSet) -> bool {
        self.register_sets & set.bit() != 0
    }

    /// Whether it asks for retire latencies.
    pub const fn has_retire_latency(&self) -> bool {
        self.has(Flags::RETIRE_LATENCY)
    }

    /// Whether it asks for physical addresses.
    pub const fn has_physical_address(&self) -> bool {
        self.has(Flags::PHYSICAL_ADDRESS)
    }

    /// How many bytes of a trace it asks for.
    pub const fn trace_bytes(&self) -> u16 {
        self.trace_bytes
    }

    /// Whether its records go into a trace.
    pub const fn is_into_trace(&self) -> bool {
        self.has(Flags::INTO_TRACE)
    }

    /// The branches that its samples have, as they were asked for.
    pub const fn branch_filter(&self) -> Option<BranchFilter> {
        self.branches
    }

    /// How precise it is asked to be.
    pub const fn precision(&self) -> Precision {
        self.precision
    }

    /// Its branch filter, with its rings.
    pub(crate) fn wanted_branches(&self) -> Option<BranchFilter> {
        Some(self.branches?.or_rings(self.rings()))
    }

    pub(crate) fn rings(&self) -> BranchFilter {
        let mut rings = BranchFilter::empty();
        rings.set(BranchFilter::USER, self.counts_user());
        rings.set(BranchFilter::KERNEL, self.counts_kernel());
        rings
    }

    const fn with_record(self, flags: Flags) -> Self {
        match self.precision {
            Precision::None => self.with(flags).precise(Precision::Record),
            _ => self.with(flags),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_request_shows_in_its_own_getter_and_in_those_that_it_implies() {
        let plain = Event::CYCLES;
        for (event, expected) in [
            (plain.untimed(), ""),
            (plain.with_stack(), "stack"),
            (plain.with_memory(), "precise memory"),
            (plain.with_registers(), "precise general"),
            (plain.with_register_set(RegisterSet::Apx), "precise general xmm apx"),
            (plain.with_register_set(RegisterSet::Opmask), "precise general xmm"),
            (plain.with_data_page_size(), "precise memory data"),
            (plain.with_code_page_size(), "code"),
            (plain.with_retire_latency(), "precise latency"),
            (plain.with_physical_address(), "precise memory physical"),
        ] {
            let asked = [
                (event.has_stack(), "stack"),
                (event.precision() == Precision::Record, "precise"),
                (event.has_memory(), "memory"),
                (event.has_registers(), "general"),
                (event.has_xmm(), "xmm"),
                (event.has_register_set(RegisterSet::Apx), "apx"),
                (event.has_data_page_size(), "data"),
                (event.has_code_page_size(), "code"),
                (event.has_retire_latency(), "latency"),
                (event.has_physical_address(), "physical"),
            ];
            let names = asked.iter().filter(|it| it.0).map(|it| it.1);
            assert!(names.eq(expected.split_whitespace()), "{expected}: {asked:?}");
        }
    }
}
