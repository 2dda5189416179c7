//! What one CPU can give a guest.

use crate::driver::Pmu;
use crate::hardware::Hardware;
use crate::policy::{Mode, Policy, VpmuError};

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// All the counters and last branch records that this CPU can give a guest in `mode`. It takes
    /// the latter over, as [`enable_lbr`](Self::enable_lbr) does.
    pub fn guest_policy(&self, mode: Mode) -> Result<Policy, VpmuError> {
        let mut policy = Policy { mode, ..*self.offer()? };
        if mode == Mode::PassThrough {
            let usable = self.capabilities()?.usable_counters();
            policy = policy.max_general_counters(usable.general().trailing_ones() as u8);
        }
        policy.check(self).map(|()| policy)
    }
}

impl Policy {
    /// Says why, if a guest with this policy cannot run on the CPU of `pmu`.
    pub fn check<H: Hardware, const EVENTS: usize, const SAMPLES: usize>(
        &self,
        pmu: &Pmu<H, EVENTS, SAMPLES>,
    ) -> Result<(), VpmuError> {
        self.check_against(pmu.offer()?, pmu.capabilities()?).map_err(VpmuError::Lacks)
    }
}
