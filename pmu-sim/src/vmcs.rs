//! The control structure of a virtual CPU.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

/// The encodings of the VMCS fields that the simulator heeds.
#[allow(missing_docs, reason = "they are Intel's names")]
pub mod field {
    pub const GUEST_DEBUGCTL: u32 = 0x2802;
    pub const GUEST_GLOBAL_CTRL: u32 = 0x2808;
    pub const GUEST_RTIT_CTL: u32 = 0x2814;
    pub const GUEST_LBR_CTL: u32 = 0x2816;
    pub const HOST_GLOBAL_CTRL: u32 = 0x2C04;
    pub const PRIMARY_CONTROLS: u32 = 0x4002;
    pub const EXIT_CONTROLS: u32 = 0x400C;
    pub const ENTRY_CONTROLS: u32 = 0x4012;
}

/// The control structure of one virtual CPU. At first its fields are zero, and every access to an
/// MSR exits.
#[derive(Clone, Debug, Default)]
pub struct Vmcs {
    fields: BTreeMap<u32, u64>,
    /// The accesses that do not exit: each MSR, and whether it is a write.
    pub(crate) open: BTreeSet<(u32, bool)>,
    /// The MSRs that an entry loads, with their values.
    pub entry_loads: Vec<(u32, u64)>,
    /// The MSRs that an exit stores, with the values that it last did.
    pub exit_stores: Vec<(u32, u64)>,
    /// The MSRs that an exit loads, with their values.
    pub exit_loads: Vec<(u32, u64)>,
}

impl Vmcs {
    /// VMREAD.
    pub fn read(&self, encoding: u32) -> u64 {
        self.fields.get(&encoding).copied().unwrap_or(0)
    }

    /// VMWRITE.
    pub fn write(&mut self, encoding: u32, value: u64) {
        self.fields.insert(encoding, value);
    }

    /// Sets an MSR's two bits in the bitmaps: whether a read exits, and whether a write does.
    pub fn intercept(&mut self, msr: u32, read: bool, write: bool) {
        for (access, exits) in [((msr, false), read), ((msr, true), write)] {
            _ = if exits { self.open.remove(&access) } else { self.open.insert(access) };
        }
    }

    pub(crate) fn has(&self, controls: u32, bit: u32) -> bool {
        self.read(controls) >> bit & 1 == 1
    }
}
