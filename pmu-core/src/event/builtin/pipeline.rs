//! Intel's names for instructions, cycles, stalls and top-down analysis.

table! {
    /// Instructions retired.
    "INST_RETIRED.ANY" { Nehalem..CoyoteCove | Bonnell..ArcticWolf => 0x00C0 }
    /// Instructions retired, by the code for a general-purpose counter.
    "INST_RETIRED.ANY_P" {
        Nehalem..Westmere => 0x01C0, SandyBridge..CoyoteCove | Bonnell..ArcticWolf => 0x00C0,
    }
    /// Instructions retired, in the form that spreads precise samples evenly.
    "INST_RETIRED.PREC_DIST" {
        SandyBridge..Skylake => 0x01C0, IceLake..CoyoteCove => 0x0100, GoldmontPlus => 0x00C0,
    }
    /// Cycles of this thread while not halted.
    "CPU_CLK_UNHALTED.THREAD" {
        Nehalem..CoyoteCove | KnightsLanding | Gracemont..ArcticWolf => 0x003C,
    }
    /// Cycles of this thread, by the code for a general-purpose counter.
    "CPU_CLK_UNHALTED.THREAD_P" {
        Nehalem..CoyoteCove | KnightsLanding | Gracemont..ArcticWolf => 0x003C,
    }
    /// Cycles of this core while not halted.
    "CPU_CLK_UNHALTED.CORE" {
        LionCove..CoyoteCove | Bonnell..Silvermont | Goldmont..ArcticWolf => 0x003C,
    }
    /// Cycles of this core, by the code for a general-purpose counter.
    "CPU_CLK_UNHALTED.CORE_P" {
        LionCove..CoyoteCove | Bonnell..Silvermont | Goldmont..ArcticWolf => 0x003C,
    }
    /// Cycles of a constant clock while not halted.
    "CPU_CLK_UNHALTED.REF" {
        Nehalem..Westmere | Bonnell => 0x0300, Silvermont..Gracemont => 0x013C,
    }
    /// Cycles while not halted, at the rate of the time-stamp counter.
    "CPU_CLK_UNHALTED.REF_TSC" { SandyBridge..CoyoteCove | Silvermont..ArcticWolf => 0x0300 }
    /// Bus cycles while not halted.
    "CPU_CLK_UNHALTED.BUS" { Bonnell => 0x013C }
    /// Cycles in which either thread of the core is not halted.
    "CPU_CLK_UNHALTED.THREAD_ANY" { SandyBridge..Skylake => 0x20_003C }

    /// Micro-operations issued to the back end, on wrong paths too.
    "UOPS_ISSUED.ANY" {
        Nehalem..IceLake => 0x010E, GoldenCove..CoyoteCove => 0x01AE,
        Goldmont..ArcticWolf => 0x000E,
    }
    /// Cycles in which no micro-operation was issued.
    "UOPS_ISSUED.STALL_CYCLES" { Nehalem..IceLake => 0x180_010E }
    /// Micro-operations executed for this thread.
    "UOPS_EXECUTED.THREAD" { IvyBridge | Broadwell..CoyoteCove => 0x01B1 }
    /// Micro-operations retired.
    "UOPS_RETIRED.ALL" {
        SandyBridge..Broadwell => 0x01C2, Silvermont..KnightsLanding => 0x10C2,
        Tremont..Skymont => 0x00C2,
    }
    /// Micro-operations retired.
    "UOPS_RETIRED.ANY" {
        Nehalem..Westmere => 0x01C2, Bonnell => 0x10C2, Goldmont..GoldmontPlus => 0x00C2,
    }
    /// Slots that retired work.
    "UOPS_RETIRED.RETIRE_SLOTS" { Nehalem..Skylake => 0x02C2 }
    /// Slots that retired work.
    "UOPS_RETIRED.SLOTS" { IceLake..CoyoteCove => 0x02C2 }
    /// Micro-operations that came from the cache of decoded ones.
    "IDQ.DSB_UOPS" { SandyBridge..CoyoteCove => 0x0879 }
    /// Micro-operations that came from the decoders.
    "IDQ.MITE_UOPS" { SandyBridge..CoyoteCove => 0x0479 }
    /// Instructions retired that the cache of decoded ones lacked, at a cost.
    "FRONTEND_RETIRED.DSB_MISS" {
        Skylake..GoldenCove => 0x01C6 + 0x11, RedwoodCove..CoyoteCove => 0x03C6 + 0x11,
    }
    /// Cycles in which issue waited for room in the back end.
    "RESOURCE_STALLS.ANY" { Nehalem..Skylake => 0x01A2 }
    /// Cycles in which nothing was executed.
    "CYCLE_ACTIVITY.STALLS_TOTAL" { IvyBridge | Broadwell..CoyoteCove => 0x400_04A3 }
    /// Flushes of the whole pipeline.
    "MACHINE_CLEARS.COUNT" { SandyBridge..CoyoteCove => 0x104_01C3 }
    /// Flushes of the whole pipeline.
    "MACHINE_CLEARS.ALL" { Silvermont..KnightsLanding => 0x08C3, Goldmont..GoldmontPlus => 0x00C3 }
    /// Flushes of the whole pipeline.
    "MACHINE_CLEARS.ANY" { Tremont | Crestmont..ArcticWolf => 0x00C3 }
    /// Flushes because another processor wrote what a load had read early.
    "MACHINE_CLEARS.MEMORY_ORDERING" { SandyBridge..CoyoteCove | Silvermont..ArcticWolf => 0x02C3 }
    /// Flushes because of a store close to running code.
    "MACHINE_CLEARS.SMC" {
        Nehalem..CoyoteCove => 0x04C3, Bonnell..Crestmont | Darkmont..ArcticWolf => 0x01C3,
    }
    /// Scalar single-precision arithmetic; a fused multiply-add is two.
    "FP_ARITH_INST_RETIRED.SCALAR_SINGLE" { Broadwell..LionCove => 0x02C7, PantherCove..CoyoteCove => 0x02C8 }
    /// Scalar double-precision arithmetic; a fused multiply-add is two.
    "FP_ARITH_INST_RETIRED.SCALAR_DOUBLE" { Broadwell..LionCove => 0x01C7, PantherCove..CoyoteCove => 0x01C8 }

    /// Issue slots: cycles times the width of the core.
    "TOPDOWN.SLOTS" { IceLake..CoyoteCove => 0x0400 }
    /// Issue slots, by the code for a general-purpose counter.
    "TOPDOWN.SLOTS_P" { IceLake..CoyoteCove => 0x01A4 }
    /// Slots that the back end could not take.
    "TOPDOWN.BACKEND_BOUND_SLOTS" { IceLake..CoyoteCove => 0x02A4 }
    /// Slots wasted on wrong speculation.
    "TOPDOWN.BAD_SPEC_SLOTS" { GoldenCove..CoyoteCove => 0x04A4 }
    /// Slots that the front end left empty.
    "IDQ_UOPS_NOT_DELIVERED.CORE" { SandyBridge..RedwoodCove => 0x019C }
    /// Slots that the front end left empty.
    "IDQ_BUBBLES.CORE" { GoldenCove..CoyoteCove => 0x019C }
    /// Cycles in which issue waited for recovery from wrong speculation.
    "INT_MISC.RECOVERY_CYCLES" {
        SandyBridge..Broadwell => 0x100_030D, Skylake..IceLake => 0x010D,
        GoldenCove..CoyoteCove => 0x01AD,
    }
    /// Slots whose micro-operations were dropped through no fault of the front end.
    "INT_MISC.UOP_DROPPING" { IceLake => 0x100D, GoldenCove..CoyoteCove => 0x10AD }
    /// Cycles in which nothing was issued.
    "NO_ALLOC_CYCLES.ALL" { Silvermont => 0x3FCA, KnightsLanding => 0x7FCA }
    /// Cycles in which the front end had nothing to issue.
    "NO_ALLOC_CYCLES.NOT_DELIVERED" { Silvermont => 0x50CA, KnightsLanding => 0x90CA }
    /// Cycles in which issue waited for a mispredicted branch to retire.
    "NO_ALLOC_CYCLES.MISPREDICTS" { Silvermont..KnightsLanding => 0x04CA }
    /// Slots that the front end left empty.
    "UOPS_NOT_DELIVERED.ANY" { Goldmont..GoldmontPlus => 0x009C }
    /// Slots lost while recovering from wrong speculation.
    "ISSUE_SLOTS_NOT_CONSUMED.RECOVERY" { Goldmont..GoldmontPlus => 0x02CA }
    /// Slots that the back end had no room for.
    "ISSUE_SLOTS_NOT_CONSUMED.RESOURCE_FULL" { Goldmont..GoldmontPlus => 0x01CA }
    /// Slots that retired work.
    "TOPDOWN_RETIRING.ALL" {
        Tremont..Gracemont => 0x00C2, Crestmont => 0x0072, Skymont..ArcticWolf => 0x0700,
    }
    /// Slots wasted on wrong speculation.
    "TOPDOWN_BAD_SPECULATION.ALL" {
        Tremont => 0x0673, Gracemont..Crestmont => 0x0073, Skymont..ArcticWolf => 0x0500,
    }
    /// Slots that the front end left empty.
    "TOPDOWN_FE_BOUND.ALL" { Tremont..Crestmont => 0x0071, Skymont..ArcticWolf => 0x0600 }
    /// Slots that the back end could not take.
    "TOPDOWN_BE_BOUND.ALL" { Tremont..Crestmont => 0x0074, Skymont..ArcticWolf => 0x02A4 }
}
