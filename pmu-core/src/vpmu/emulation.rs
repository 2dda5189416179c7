//! Counting the instructions that the hypervisor completes for a guest.

use super::Vpmu;
use crate::driver::Pmu;
use crate::hardware::{Hardware, Interrupted, Ring};
use crate::msr::select;
use crate::policy::VpmuError;

/// An instruction that exited and was completed by the hypervisor, so that it never retired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Emulated {
    /// Any but a branch.
    Instruction,
    /// A branch, taken or not.
    Branch,
}

impl Emulated {
    /// Only plain sums count it: it has no cycle in which a threshold or an edge could see it.
    fn is_counted_by(self, config: u64) -> bool {
        match config
            & (select::CODE | select::UMASK2 | select::CMASK | select::EDGE | select::IN_TX)
        {
            // Instructions, also as the event lists spell fixed counter 0.
            0x00C0 | 0x0100 => true,
            0x00C4 => self == Self::Branch,
            _ => false,
        }
    }
}

impl Vpmu {
    /// Counts an instruction that the hypervisor has completed, `at` this address and in this ring,
    /// on the guest's counters and on the host's events that count in guests. It can ask for a PMI.
    ///
    /// Call it once the instruction has had its effect, and not for one that faulted.
    pub fn count_emulated<H: Hardware, const EVENTS: usize, const SAMPLES: usize>(
        &mut self,
        pmu: &Pmu<H, EVENTS, SAMPLES>,
        at: Interrupted,
        what: Emulated,
    ) -> Result<(), VpmuError> {
        if self.is_entered {
            return Err(VpmuError::Entered);
        }
        pmu.count_for_guest(at, &|config| what.is_counted_by(config))?;
        let Self { policy, registers, .. } = self;
        let ring = if at.ring == Ring::Kernel { select::KERNEL } else { select::USER };
        let mut wants_pmi = false;
        for counter in registers.running(policy).iter() {
            let selector = registers.selector(counter);
            if selector & ring != 0 && what.is_counted_by(selector) {
                let value =
                    registers.values.get(counter).wrapping_add(1) & policy.value_mask(counter);
                registers.values.set(counter, value);
                wants_pmi |= value == 0 && registers.overflow(counter);
            }
        }
        if wants_pmi {
            registers.request_pmi(policy);
        }
        Ok(())
    }
}
