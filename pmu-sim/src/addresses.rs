//! Where code seems to be that has no address of its own.

pub(crate) const USER_IP: u64 = 0x40_0000;
pub(crate) const KERNEL_IP: u64 = 0xFFFF_FFFF_8100_0000;
pub(crate) const DRIVER_IP: u64 = 0xFFFF_FFFF_8000_0000;
