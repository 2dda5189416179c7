//! Intel's names for loads, stores, caches and TLBs.

table! {
    /// Instructions retired that load.
    "MEM_INST_RETIRED.LOADS" { Nehalem..Westmere => 0x010B }
    /// Instructions retired that store.
    "MEM_INST_RETIRED.STORES" { Nehalem..Westmere => 0x020B }
    /// Instructions retired that load.
    "MEM_INST_RETIRED.ALL_LOADS" { Skylake..CoyoteCove => 0x81D0 }
    /// Instructions retired that store.
    "MEM_INST_RETIRED.ALL_STORES" { Skylake..CoyoteCove => 0x82D0 }
    /// Instructions retired that access memory.
    "MEM_INST_RETIRED.ANY" { Skylake..RedwoodCove => 0x83D0, LionCove..CoyoteCove => 0x87D0 }
    /// Locked loads retired.
    "MEM_INST_RETIRED.LOCK_LOADS" { Skylake..CoyoteCove => 0x21D0 }
    /// Loads retired that cross a cache line.
    "MEM_INST_RETIRED.SPLIT_LOADS" { Skylake..CoyoteCove => 0x41D0 }
    /// Load micro-operations retired.
    "MEM_UOPS_RETIRED.ALL_LOADS" {
        SandyBridge..Broadwell | Goldmont..Darkmont => 0x81D0, Silvermont..KnightsLanding => 0x4004,
    }
    /// Store micro-operations retired.
    "MEM_UOPS_RETIRED.ALL_STORES" {
        SandyBridge..Broadwell | Goldmont..Darkmont => 0x82D0, Silvermont..KnightsLanding => 0x8004,
    }
    /// Locked load micro-operations retired.
    "MEM_UOPS_RETIRED.LOCK_LOADS" { SandyBridge..Broadwell | Goldmont..Darkmont => 0x21D0 }
    /// Load micro-operations retired that cross a cache line.
    "MEM_UOPS_RETIRED.SPLIT_LOADS" { SandyBridge..Broadwell | Goldmont..Darkmont => 0x41D0 }
    /// Cacheable reads of the level-1 data cache.
    "L1D_CACHE.LD" { Bonnell => 0xA140 }
    /// Cacheable writes to the level-1 data cache.
    "L1D_CACHE.ST" { Bonnell => 0xA240 }
    /// Loads that waited because an earlier store could not hand its data on.
    "LD_BLOCKS.STORE_FORWARD" {
        SandyBridge..IceLake | Goldmont..Tremont | Crestmont..ArcticWolf => 0x0203,
        GoldenCove..CoyoteCove => 0x8203,
    }

    /// Loads retired that hit the level-1 cache.
    "MEM_LOAD_RETIRED.L1D_HIT" { Nehalem..Westmere => 0x01CB }
    /// Loads retired that hit the level-1 cache.
    "MEM_LOAD_RETIRED.L1_HIT" {
        Skylake..RedwoodCove => 0x01D1, LionCove..CougarCove => 0x100_0000_01D1,
        PantherCove..CoyoteCove => 0x06D1,
    }
    /// Loads retired that missed the level-1 cache.
    "MEM_LOAD_RETIRED.L1_MISS" { Skylake..CougarCove => 0x08D1, PantherCove..CoyoteCove => 0x10D1 }
    /// Loads retired whose line was already on its way to the level-1 cache.
    "MEM_LOAD_RETIRED.FB_HIT" { Skylake..CougarCove => 0x40D1, PantherCove..CoyoteCove => 0x08D1 }
    /// Loads retired that hit the level-2 cache.
    "MEM_LOAD_RETIRED.L2_HIT" {
        Nehalem..Westmere => 0x02CB, Skylake..CougarCove => 0x02D1, Bonnell => 0x01CB,
    }
    /// Loads retired that missed the level-2 cache.
    "MEM_LOAD_RETIRED.L2_MISS" {
        Skylake..CougarCove => 0x10D1, PantherCove..CoyoteCove => 0x8000_0000_00D1, Bonnell => 0x02CB,
    }
    /// Loads retired that hit the level-3 cache.
    "MEM_LOAD_RETIRED.L3_HIT" { Skylake..CougarCove => 0x04D1 }
    /// Loads retired that missed the level-3 cache.
    "MEM_LOAD_RETIRED.L3_MISS" { Skylake..CougarCove => 0x20D1 }
    /// Loads retired that hit the last-level cache with no snoop.
    "MEM_LOAD_RETIRED.LLC_UNSHARED_HIT" { Nehalem..Westmere => 0x04CB }
    /// Loads retired that missed the last-level cache.
    "MEM_LOAD_RETIRED.LLC_MISS" { Nehalem..Westmere => 0x10CB }
    /// Load micro-operations retired that hit the level-1 cache.
    "MEM_LOAD_UOPS_RETIRED.L1_HIT" { SandyBridge..Broadwell | Goldmont..Darkmont => 0x01D1 }
    /// Load micro-operations retired that missed the level-1 cache.
    "MEM_LOAD_UOPS_RETIRED.L1_MISS" {
        IvyBridge..Broadwell | Goldmont..Gracemont => 0x08D1, Crestmont..Darkmont => 0x40D1,
    }
    /// Load micro-operations retired that hit the level-2 cache.
    "MEM_LOAD_UOPS_RETIRED.L2_HIT" { SandyBridge..Broadwell | Goldmont..Darkmont => 0x02D1 }
    /// Load micro-operations retired that missed the level-2 cache.
    "MEM_LOAD_UOPS_RETIRED.L2_MISS" {
        IvyBridge..Broadwell | Goldmont..Gracemont => 0x10D1, Crestmont..Darkmont => 0x80D1,
    }
    /// Load micro-operations retired that hit the level-3 cache.
    "MEM_LOAD_UOPS_RETIRED.L3_HIT" {
        Haswell..Broadwell | Tremont..Gracemont => 0x04D1, Crestmont | Darkmont => 0x1CD1,
    }
    /// Load micro-operations retired that missed the level-3 cache.
    "MEM_LOAD_UOPS_RETIRED.L3_MISS" { Haswell..Broadwell => 0x20D1 }
    /// Load micro-operations retired that hit the last-level cache.
    "MEM_LOAD_UOPS_RETIRED.LLC_HIT" { SandyBridge..IvyBridge => 0x04D1 }
    /// Load micro-operations retired that missed the last-level cache.
    "MEM_LOAD_UOPS_RETIRED.LLC_MISS" { IvyBridge => 0x20D1 }
    /// Load micro-operations retired that memory served.
    "MEM_LOAD_UOPS_RETIRED.DRAM_HIT" { Goldmont..Gracemont => 0x80D1 }
    /// Load micro-operations retired that missed the level-1 cache.
    "MEM_UOPS_RETIRED.L1_MISS_LOADS" { Silvermont..KnightsLanding => 0x0104 }
    /// Load micro-operations retired that hit the level-2 cache.
    "MEM_UOPS_RETIRED.L2_HIT_LOADS" { Silvermont..KnightsLanding => 0x0204 }
    /// Load micro-operations retired that missed the level-2 cache.
    "MEM_UOPS_RETIRED.L2_MISS_LOADS" { Silvermont..KnightsLanding => 0x0404 }
    /// Sampled loads that took more than 32 cycles.
    "MEM_TRANS_RETIRED.LOAD_LATENCY_GT_32" { SandyBridge..CoyoteCove => 0x01CD + 0x20 }
    /// Cycles in which nothing was executed while a load missed level 1.
    "CYCLE_ACTIVITY.STALLS_L1D_MISS" { IvyBridge | Broadwell..RedwoodCove => 0xC00_0CA3 }
    /// Cycles in which nothing was executed while a load missed level 2.
    "CYCLE_ACTIVITY.STALLS_L2_MISS" { IvyBridge | Broadwell..RedwoodCove => 0x500_05A3 }
    /// Cycles in which nothing was executed while a load missed level 3.
    "CYCLE_ACTIVITY.STALLS_L3_MISS" { Skylake..RedwoodCove => 0x600_06A3 }

    /// Lines brought into the level-1 data cache.
    "L1D.REPL" { Nehalem..Westmere => 0x0151 }
    /// Lines brought into the level-1 data cache.
    "L1D.REPLACEMENT" { SandyBridge..RedwoodCove => 0x0151, LionCove..CoyoteCove => 0x0551 }
    /// Lines brought into the level-1 data cache.
    "L1D_CACHE.REPL" { Bonnell => 0x0840 }
    /// Fetches that missed the instruction cache.
    "L1I.MISSES" { Nehalem..Westmere => 0x0280 }
    /// Fetches from the instruction cache.
    "ICACHE.ACCESSES" { Bonnell..ArcticWolf => 0x0380 }
    /// Fetches that missed the instruction cache.
    "ICACHE.MISSES" { SandyBridge..Broadwell | Bonnell..ArcticWolf => 0x0280 }
    /// Instructions retired that missed the instruction cache.
    "FRONTEND_RETIRED.L1I_MISS" {
        Skylake..GoldenCove => 0x01C6 + 0x12, RedwoodCove..CoyoteCove => 0x03C6 + 0x12,
    }
    /// Requests to the level-2 cache.
    "L2_RQSTS.REFERENCES" { Nehalem..Westmere | Haswell..CoyoteCove => 0xFF24 }
    /// Requests that missed the level-2 cache.
    "L2_RQSTS.MISS" { Nehalem..Westmere => 0xAA24, Haswell..CoyoteCove => 0x3F24 }
    /// Lines brought into the level-2 cache.
    "L2_LINES_IN.ALL" {
        SandyBridge..Broadwell => 0x07F1, Skylake..IceLake => 0x1FF1,
        GoldenCove..CougarCove => 0x1F25, PantherCove..CoyoteCove => 0x3F25,
    }
    /// Lines brought into the level-2 cache for this core.
    "L2_LINES_IN.SELF.ANY" { Bonnell => 0x7024 }
    /// Requests to the level-2 cache.
    "L2_REQUESTS.REFERENCE" { KnightsLanding => 0x4F2E }
    /// Requests that missed the level-2 cache.
    "L2_REQUESTS.MISS" { KnightsLanding => 0x412E }
    /// Demand requests of this core to the level-2 cache.
    "L2_RQSTS.SELF.DEMAND.MESI" { Bonnell => 0x4F2E }
    /// Demand requests of this core that missed the level-2 cache.
    "L2_RQSTS.SELF.DEMAND.I_STATE" { Bonnell => 0x412E }
    /// References to the last-level cache.
    "LONGEST_LAT_CACHE.REFERENCE" {
        Nehalem..CougarCove | Silvermont | Goldmont..ArcticWolf => 0x4F2E,
    }
    /// Misses in the last-level cache.
    "LONGEST_LAT_CACHE.MISS" { Nehalem..CoyoteCove | Silvermont | Goldmont..ArcticWolf => 0x412E }

    /// Page walks begun for loads.
    "DTLB_LOAD_MISSES.MISS_CAUSES_A_WALK" {
        SandyBridge | Haswell..Skylake => 0x0108, IvyBridge => 0x8108,
    }
    /// Page walks finished for loads.
    "DTLB_LOAD_MISSES.WALK_COMPLETED" {
        Nehalem..SandyBridge => 0x0208, IvyBridge => 0x8208,
        Haswell..IceLake | Tremont..Darkmont => 0x0E08, GoldenCove..CoyoteCove => 0x0E12,
    }
    /// Page walks finished for stores.
    "DTLB_STORE_MISSES.WALK_COMPLETED" {
        SandyBridge..IvyBridge => 0x0249, Haswell..IceLake | Tremont..Darkmont => 0x0E49,
        GoldenCove..CoyoteCove => 0x0E13,
    }
    /// Page walks finished for instruction fetches.
    "ITLB_MISSES.WALK_COMPLETED" {
        Nehalem..IvyBridge => 0x0285, Haswell..IceLake | Tremont..Darkmont => 0x0E85,
        GoldenCove..CoyoteCove => 0x0E11,
    }
    /// Load micro-operations retired that missed the data TLB.
    "MEM_UOPS_RETIRED.DTLB_MISS_LOADS" {
        Silvermont..KnightsLanding => 0x0804, Goldmont..Gracemont => 0x11D0,
    }
    /// Accesses that missed the data TLB.
    "DATA_TLB_MISSES.DTLB_MISS" { Bonnell => 0x0708 }
    /// Loads that missed the data TLB.
    "DATA_TLB_MISSES.DTLB_MISS_LD" { Bonnell => 0x0508 }
    /// Stores that missed the data TLB.
    "DATA_TLB_MISSES.DTLB_MISS_ST" { Bonnell => 0x0608 }
    /// Fetches that missed the instruction TLB.
    "ITLB.MISS" { Goldmont..GoldmontPlus => 0x0481 }
    /// Fetches that missed the instruction TLB.
    "ITLB.MISSES" { Bonnell => 0x0282 }
    /// Page walks, for data and for instructions.
    "PAGE_WALKS.WALKS" { Bonnell => 0x030C, Silvermont..KnightsLanding => 0x4_0305 }
    /// Cycles with a page walk under way.
    "PAGE_WALKS.CYCLES" { Bonnell => 0x030C, Silvermont..Goldmont => 0x0305 }
}
