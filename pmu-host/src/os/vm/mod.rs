//! What a hypervisor would do with the PMU for a guest.
//!
//! Each [`Vcpu`] has a simulated CPU, the driver on that, and a virtual PMU that the guest programs.

mod access_log;
mod cpuid;
mod error;
mod vcpu;

pub(crate) use access_log::AccessLog;
pub(crate) use cpuid::qemu_cpu;
pub use error::GuestError;
pub(crate) use vcpu::Vcpu;
