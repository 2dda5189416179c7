//! One overflow, with all that was recorded about it.

use crate::branch::BranchEntry;
use crate::data_source::DataSource;

/// One overflow. A file keeps the parts that the event's [`EventInfo`](crate::EventInfo) lists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "PERF_RECORD_SAMPLE")]
pub struct Sample {
    /// The event's position in the recording's list.
    pub event: usize,
    /// The number of events that it stands for.
    pub period: u64,
    /// Where it landed, if that is known.
    pub ip: Option<u64>,
    /// Whether `ip` is the very instruction that caused the event.
    pub is_exact: bool,
    /// Whether it landed in the kernel.
    pub in_kernel: bool,
    /// Whether it landed in a guest of the machine that was recorded. Its addresses are then the
    /// guest's, and the recording's mappings say nothing of them.
    pub in_guest: bool,
    /// Whether the event did not overflow, but was read when another of its group did.
    pub is_group_read: bool,
    /// The CPU that it was taken on.
    pub cpu: Option<u32>,
    /// The return addresses, innermost first, if the event has call stacks. The last is
    /// [`TRUNCATED`](Self::TRUNCATED) if there were more.
    #[doc(alias = "callchain")]
    pub stack: Vec<u64>,
    /// The last branches, newest first.
    pub branches: Vec<BranchEntry>,
    /// The values of the event's [`registers`](crate::EventInfo::registers), lowest bit first, or
    /// none.
    pub registers: Vec<u64>,
    /// Likewise for its [`user_registers`](crate::EventInfo::user_registers).
    pub user_registers: Vec<u64>,
    /// The user stack from its stack pointer up, if the event has a [copy](crate::EventInfo::stack_copy).
    pub user_stack: Vec<u8>,
    /// The address of the data, or 0.
    pub address: u64,
    /// The cost of the access, usually its latency in cycles, or 0.
    pub weight: u64,
    /// The latency of the whole instruction in cycles, or 0.
    pub instruction_latency: u16,
    /// Where the data came from.
    #[doc(alias = "data_src")]
    pub data_source: DataSource,
    /// Why a transaction aborted, in the bits of Linux's `PERF_TXN_*`.
    pub transaction: u64,
    /// The size in bytes of the page that holds `address`, or 0.
    pub data_page_size: u64,
    /// The size in bytes of the page that holds `ip`, or 0.
    pub code_page_size: u64,
}

impl Sample {
    /// The frame that stands for those that a stack has lost. No code can be at this address.
    pub const TRUNCATED: u64 = 0xFFF;

    /// A sample in user code.
    pub fn new(event: usize, period: u64, ip: Option<u64>) -> Self {
        Self { event, period, ip, ..Self::default() }
    }
}
