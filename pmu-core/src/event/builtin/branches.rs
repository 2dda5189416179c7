//! Intel's names for branches and their prediction.

table! {
    /// Branches retired.
    "BR_INST_RETIRED.ALL_BRANCHES" {
        Nehalem..Westmere => 0x04C4, SandyBridge..CoyoteCove | Silvermont..ArcticWolf => 0x00C4,
    }
    /// Branches retired.
    "BR_INST_RETIRED.ANY" { Bonnell => 0x00C4 }
    /// Conditional branches retired.
    "BR_INST_RETIRED.CONDITIONAL" { Nehalem..Skylake => 0x01C4 }
    /// Conditional branches retired.
    "BR_INST_RETIRED.COND" {
        Skylake => 0x01C4, IceLake..RedwoodCove => 0x11C4, LionCove => 0x100_0000_11C4,
        CougarCove..CoyoteCove | Darkmont => 0x07C4, Gracemont..Skymont => 0x7EC4,
    }
    /// Conditional branches retired.
    "BR_INST_RETIRED.JCC" { Silvermont..Gracemont => 0x7EC4 }
    /// Conditional branches retired that were taken.
    "BR_INST_RETIRED.COND_TAKEN" {
        IceLake..RedwoodCove => 0x01C4, LionCove => 0x100_0000_01C4,
        CougarCove..CoyoteCove | Darkmont..ArcticWolf => 0x03C4, Gracemont..Skymont => 0xFEC4,
    }
    /// Conditional branches retired that were taken.
    "BR_INST_RETIRED.TAKEN_JCC" { Silvermont..Gracemont => 0xFEC4 }
    /// Conditional branches retired that fell through.
    "BR_INST_RETIRED.COND_NTAKEN" {
        Skylake..LionCove => 0x10C4, CougarCove..CoyoteCove | Darkmont..ArcticWolf => 0x04C4,
        Skymont => 0x7FC4,
    }
    /// Conditional branches retired that fell through.
    "BR_INST_RETIRED.NOT_TAKEN" { SandyBridge..Skylake => 0x10C4 }
    /// Branches retired that were taken.
    "BR_INST_RETIRED.TAKEN" { Bonnell => 0x0CC4, Gracemont..Skymont => 0x80C4 }
    /// Branches retired that were predicted to fall through.
    "BR_INST_RETIRED.PRED_NOT_TAKEN" { Bonnell => 0x01C4 }
    /// Branches retired that were predicted to be taken.
    "BR_INST_RETIRED.PRED_TAKEN" { Bonnell => 0x04C4 }
    /// Near branches retired that were taken.
    "BR_INST_RETIRED.NEAR_TAKEN" {
        SandyBridge..LionCove => 0x20C4, CougarCove..CoyoteCove | Darkmont => 0xFBC4,
        Gracemont..Skymont => 0xC0C4,
    }
    /// Near calls retired, direct and indirect.
    "BR_INST_RETIRED.NEAR_CALL" {
        Nehalem..LionCove => 0x02C4, CougarCove..CoyoteCove | Darkmont => 0x30C4,
        Gracemont..Skymont => 0xF9C4,
    }
    /// Near calls retired, direct and indirect.
    "BR_INST_RETIRED.CALL" { Silvermont..Gracemont => 0xF9C4 }
    /// Near returns retired.
    "BR_INST_RETIRED.NEAR_RETURN" {
        SandyBridge..CoyoteCove | Darkmont => 0x08C4, Gracemont..Skymont => 0xF7C4,
    }
    /// Near returns retired.
    "BR_INST_RETIRED.RETURN" { Silvermont..Gracemont => 0xF7C4 }
    /// Indirect near branches retired, other than returns.
    "BR_INST_RETIRED.INDIRECT" {
        IceLake..LionCove => 0x80C4, CougarCove => 0x50C4, Gracemont..Skymont => 0xEBC4,
    }
    /// Indirect near branches retired, other than returns.
    "BR_INST_RETIRED.NEAR_INDIRECT" { CougarCove..CoyoteCove | Darkmont => 0x50C4 }
    /// Indirect near branches retired, other than returns.
    "BR_INST_RETIRED.NON_RETURN_IND" { Silvermont..Gracemont => 0xEBC4 }
    /// Far branches retired, such as system calls and interrupts.
    "BR_INST_RETIRED.FAR_BRANCH" {
        SandyBridge..LionCove => 0x40C4, CougarCove..CoyoteCove => 0x100_0000_00C4,
        Silvermont..Skymont => 0xBFC4,
    }

    /// Mispredicted branches retired.
    "BR_MISP_RETIRED.ALL_BRANCHES" {
        Westmere => 0x04C5, SandyBridge..CoyoteCove | Silvermont..ArcticWolf => 0x00C5,
    }
    /// Mispredicted branches retired.
    "BR_INST_RETIRED.MISPRED" { Bonnell => 0x00C5 }
    /// Mispredicted conditional branches retired.
    "BR_MISP_RETIRED.CONDITIONAL" { Westmere..Skylake => 0x01C5 }
    /// Mispredicted conditional branches retired.
    "BR_MISP_RETIRED.COND" {
        IceLake..RedwoodCove => 0x11C5, LionCove => 0x100_0000_11C5,
        CougarCove..CoyoteCove => 0x07C5, Gracemont..Skymont => 0x7EC5,
    }
    /// Mispredicted conditional branches retired.
    "BR_MISP_RETIRED.JCC" { Silvermont..Gracemont => 0x7EC5 }
    /// Mispredicted indirect near branches retired, other than returns.
    "BR_MISP_RETIRED.INDIRECT" {
        IceLake..LionCove => 0x80C5, CougarCove => 0x50C5, Gracemont..Skymont => 0xEBC5,
    }
    /// Branches executed, on wrong paths too.
    "BR_INST_EXEC.ANY" { Nehalem..Westmere => 0x7F88 }
    /// Mispredicted branches executed, on wrong paths too.
    "BR_MISP_EXEC.ANY" { Nehalem..Westmere => 0x7F89 }
    /// Times that the decoder corrected the branch predictor.
    "BACLEARS.ANY" {
        SandyBridge..Broadwell => 0x1FE6,
        Skylake..IceLake | Bonnell | Tremont..ArcticWolf => 0x01E6,
        GoldenCove..CoyoteCove => 0x0160,
    }
    /// Times that the decoder corrected the branch predictor.
    "BACLEARS.ALL" { Silvermont..GoldmontPlus => 0x01E6 }
}
