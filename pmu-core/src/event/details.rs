//! What an event's samples hold, beyond an address and a time.

use super::{Event, Flags, Precision};
use crate::sample::branch::BranchFilter;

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
        let mut rings = BranchFilter::empty();
        rings.set(BranchFilter::USER, self.counts_user());
        rings.set(BranchFilter::KERNEL, self.counts_kernel());
        Some(self.branches?.or_rings(rings))
    }

    const fn with_record(self, flags: Flags) -> Self {
        match self.precision {
            Precision::None => self.with(flags).precise(Precision::Record),
            _ => self.with(flags),
        }
    }
}
