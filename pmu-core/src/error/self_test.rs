//! The ways in which a PMU fails its self-test.

use crate::event::Label;
use crate::hw::counter::Counter;

/// How a PMU has failed [`Pmu::self_test`](crate::Driver::self_test).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SelfTestError {
    /// A counter stays at zero.
    #[error(
        "it is advertised, but does not count {0}; give the guest a real one (for QEMU, \
         `-enable-kvm -cpu host`), or let the host's event filter pass that event"
    )]
    NeverCounts(Label),
    /// A counter is off by more than 2%.
    #[error(
        "it counted {counted} {event} of {expected}; the hypervisor or emulator only estimates \
         them, or shares the counters with the host (for QEMU, use `-enable-kvm -cpu host`)"
    )]
    CountsWrongly {
        /// The event.
        event: Label,
        /// What the counter saw.
        counted: u64,
        /// What ran.
        expected: u64,
    },
    /// A counter overflows, and the handler is not called.
    #[error(
        "it counts, but its interrupt never came; the kernel's handler must pass it to the driver, \
         a vector needs interrupts on, and a guest needs a virtual PMU (for QEMU, `-cpu host`)"
    )]
    NeverInterrupts,
    /// One counter counts wrongly or never interrupts, while others work.
    #[error(
        "{0} does not work, although others do, so the driver will not use it; let the hypervisor \
         advertise only the counters that it backs (on a Linux host, its NMI watchdog takes one)"
    )]
    BadCounter(Counter),
}
