//! Counting the instructions that the hypervisor completes for a guest.

use super::Vpmu;
use crate::cpu::model::Microarch::{self, *};
use crate::driver::{Driver, Storage};
use crate::error::Error;
use crate::hw::counter::CounterSet;
use crate::hw::hardware::{Hardware, Interrupted, Ring};
use crate::hw::msr::evtsel;
use crate::util::bits::when;
use crate::vpmu::policy::VpmuError;

/// An instruction that exited and was completed by the hypervisor, so that it never retired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Emulated {
    /// Any that is none of the others.
    Instruction,
    /// One that reads memory.
    Load,
    /// One that writes memory.
    Store,
    /// One that does both.
    LoadAndStore,
    /// A near branch that is taken, of a kind that is not known. Only the events that count every
    /// such branch count it.
    Branch,
    /// A conditional jump that is not taken.
    NotTaken,
    /// A conditional jump that is taken, to a higher address.
    TakenForward,
    /// A conditional jump that is taken, to its own address or a lower one.
    TakenBackward,
    /// A direct jump.
    Jump,
    /// An indirect jump.
    IndirectJump,
    /// A direct call.
    Call,
    /// An indirect call.
    IndirectCall,
    /// A near return.
    Return,
    /// A far jump, call or return, a system call or an IRET.
    FarBranch,
}

use Emulated::*;

const NEAR_TAKEN: [Emulated; 7] =
    [TakenForward, TakenBackward, Jump, IndirectJump, Call, IndirectCall, Return];

impl Emulated {
    /// How much it adds to an event of this `design`. Only plain sums count it: it has no cycle in
    /// which a threshold or an edge could see it.
    fn count_on(self, design: Microarch, config: u64) -> u64 {
        if config & (evtsel::CMASK | evtsel::EDGE | evtsel::IN_TX) != 0 {
            return 0;
        }
        let [number, umask, .., umask2, _, _] = config.to_le_bytes();
        let umask = u16::from_le_bytes([umask, umask2]);
        let (loads, stores) = match (number, umask) {
            // Instructions, also as the event lists spell fixed counter 0.
            (0xC0, 0) | (0x00, 1) => return 1,
            (0xC0, 1) if design.is_in(Nehalem, Skylake) => return 1,
            (0xC4, _) => return self.is_among_branches(design, umask).into(),
            (0xC0, _) if design == Core2 => (umask == 1, umask == 2),
            (0x0B, 1..=3) if design.is_in(Nehalem, Westmere) => (umask & 1 != 0, umask & 2 != 0),
            (0x04, 0x40 | 0x80 | 0xC0) if design.is_in(Silvermont, KnightsLanding) => {
                (umask & 0x40 != 0, umask & 0x80 != 0)
            }
            (0xD0, 0x81..=0x83 | 0x87)
                if design.is_from(SandyBridge) || design.is_from(Goldmont) =>
            {
                (umask & 1 != 0, umask & 2 != 0)
            }
            _ => return 0,
        };
        let loads = loads && matches!(self, Load | LoadAndStore | Return);
        let stores = stores && matches!(self, Store | LoadAndStore | Call | IndirectCall);
        // From Skylake on, the big cores count instructions, and not their accesses.
        match design.is_from(Skylake) {
            true => (loads || stores).into(),
            false => u64::from(loads).wrapping_add(stores.into()),
        }
    }

    /// Whether BR_INST_RETIRED counts it with this unit mask, whose high byte is the second one.
    fn is_among_branches(self, design: Microarch, umask: u16) -> bool {
        let is_inverted = design.is_in(Silvermont, Skymont);
        match self {
            Instruction | Load | Store | LoadAndStore => false,
            _ if umask == 0 => true,
            Branch => NEAR_TAKEN.iter().all(|kind| kind.is_among_branches(design, umask)),
            // Here bit 7 stands for the taken branches, and each lower bit leaves one kind out.
            NotTaken if is_inverted => umask & 0x80 == 0,
            _ if is_inverted => umask & self.branch_bits(design) == 0,
            _ => umask & self.branch_bits(design) != 0,
        }
    }

    /// The bits of BR_INST_RETIRED's unit masks that concern this kind of branch.
    fn branch_bits(self, design: Microarch) -> u16 {
        let bits: [u16; 9] = match design {
            // Not taken; taken forward, backward; jump, indirect; call, indirect; return; far.
            Unknown => [0; 9],
            Core2 | Bonnell => [0x01, 0x04, 0x04, 0x04, 0x04, 0x04, 0x04, 0x04, 0x04],
            Nehalem | Westmere => [0x05, 0x05, 0x05, 0x04, 0x04, 0x06, 0x06, 0x04, 0x04],
            SandyBridge | IvyBridge | Haswell | Broadwell | Skylake => {
                [0x15, 0x25, 0x25, 0x24, 0x24, 0x26, 0x26, 0x2C, 0x44]
            }
            IceLake | GoldenCove | RedwoodCove => {
                [0x10, 0x21, 0x21, 0x20, 0xA0, 0x22, 0xA2, 0x28, 0x40]
            }
            LionCove => [0x10, 0x120, 0x21, 0x20, 0xA0, 0x22, 0xA2, 0x28, 0x40],
            CougarCove | PantherCove | CoyoteCove | Darkmont | ArcticWolf => {
                [0x04, 0x02, 0x01, 0x80, 0x40, 0x20, 0x10, 0x08, 0x100]
            }
            Silvermont | KnightsLanding | Goldmont | GoldmontPlus | Tremont | Gracemont
            | Crestmont | Skymont => [0x80, 0x01, 0x01, 0x20, 0x10, 0x02, 0x04, 0x08, 0x40],
        };
        let kind = (self as usize).wrapping_sub(NotTaken as usize);
        bits.get(kind).copied().unwrap_or(0)
    }
}

impl Vpmu {
    /// Counts an instruction that the hypervisor has completed, `at` this address and in this ring,
    /// on the guest's counters and on the host's events that count in guests. It can ask for a PMI.
    ///
    /// Call it once the instruction has had its effect, and not for one that faulted.
    pub fn count_emulated<H: Hardware, S: Storage + ?Sized>(
        &mut self,
        pmu: &Driver<H, S>,
        at: Interrupted,
        what: Emulated,
    ) -> Result<(), VpmuError> {
        if self.is_entered {
            return Err(VpmuError::Entered);
        }
        let design = pmu.capabilities().map_or(Unknown, |on| on.microarch);
        match pmu.count_for_guest(at, &|config| what.count_on(design, config)) {
            Err(Error::NotInitialised) if !self.policy.has_pmu() => return Ok(()),
            counted => counted?,
        }
        // An event that the processor would not count for the guest is not counted here either.
        let (on, options) = (pmu.capabilities()?, pmu.options()?);
        let running = self.registers.running(&self.policy);
        let backed =
            running.iter().filter(|counter| self.constraint(*counter, on, options).is_some());
        let backed: CounterSet = backed.collect();
        let Self { policy, registers, .. } = self;
        let ring = if at.ring == Ring::Kernel { evtsel::OS } else { evtsel::USR };
        let mut wants_pmi = false;
        for counter in backed.iter() {
            let selector = registers.selector(counter);
            for _ in 0..when(selector & ring != 0, what.count_on(design, selector)) {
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

#[cfg(test)]
mod tests {
    use super::*;
    use std::vec::Vec;

    const OTHERS: [Emulated; 7] =
        [Instruction, Load, Store, LoadAndStore, Branch, NotTaken, FarBranch];

    /// These designs have no preset in the simulator, or it lacks the event. The names are those of Intel's files.
    #[test]
    fn each_design_counts_what_its_events_are_named_for() {
        let loads = &[Return, Load, LoadAndStore][..];
        let stores = &[Call, IndirectCall, Store, LoadAndStore][..];
        let taken = &[&NEAR_TAKEN[..], &[Branch, FarBranch]].concat()[..];
        for (design, config, name, kinds) in [
            (Core2, 0x01C0, "INST_RETIRED.LOADS", loads),
            (Core2, 0x02C0, "INST_RETIRED.STORES", stores),
            (Bonnell, 0x0CC4, "BR_INST_RETIRED.TAKEN", taken),
            (Bonnell, 0x01C4, "BR_INST_RETIRED.PRED_NOT_TAKEN", &[NotTaken]),
            (Nehalem, 0x010B, "MEM_INST_RETIRED.LOADS", loads),
            (Westmere, 0x020B, "MEM_INST_RETIRED.STORES", stores),
            (Silvermont, 0x4004, "MEM_UOPS_RETIRED.ALL_LOADS", loads),
            (KnightsLanding, 0x8004, "MEM_UOPS_RETIRED.ALL_STORES", stores),
            (Silvermont, 0x80C4, "BR_INST_RETIRED.ALL_TAKEN_BRANCHES", taken),
            (Goldmont, 0x81D0, "MEM_UOPS_RETIRED.ALL_LOADS", loads),
            (LionCove, 0x01C4, "BR_INST_RETIRED.COND_TAKEN_BWD", &[TakenBackward]),
            (LionCove, 1 << 40 | 0xC4, "BR_INST_RETIRED.COND_TAKEN_FWD", &[TakenForward]),
            (Haswell, 0x82D0, "MEM_UOPS_RETIRED.ALL_STORES", stores),
            (GoldenCove, 0x01C0, "Skylake's precise instructions", &[]),
            (Unknown, 0x20C4, "a kind of branch", &[]),
            (Skylake, 0x010B, "Nehalem's loads", &[]),
            (Skylake, 0x4004, "Silvermont's loads", &[]),
            (Westmere, 0x81D0, "Sandy Bridge's loads", &[]),
            (IceLake, 0x02C0, "Core 2's stores", &[]),
            (Skylake, 1 << 24 | 0xC0, "instructions with a counter mask", &[]),
            (Skylake, 1 << 18 | 0xC0, "their edges", &[]),
            (Skylake, 1 << 32 | 0xC0, "those in a transaction", &[]),
        ] {
            let all = NEAR_TAKEN.into_iter().chain(OTHERS);
            let counted = Vec::from_iter(all.filter(|kind| kind.count_on(design, config) != 0));
            assert_eq!(counted, kinds, "{name} on {design:?}");
        }
        let both = [Haswell, Goldmont, Skylake].map(|design| LoadAndStore.count_on(design, 0x83D0));
        assert_eq!(both, [2, 2, 1]);
    }
}
