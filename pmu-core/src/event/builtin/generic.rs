//! perf's stall and cache events. Each stands for one of Intel's, which differs between designs.
//!
//! Those of the last-level cache and of memory nodes are off-core events for demand reads, or for
//! reads for ownership. Their response bits differ between the client and server parts of a design.

table! {
    /// Cycles in which no micro-operation was issued.
    "stalled-cycles-frontend" { Nehalem..IvyBridge => 0x180_010E }
    /// Cycles in which no micro-operation was executed.
    "stalled-cycles-backend" { Nehalem..Westmere => 0x180_3FB1, SandyBridge => 0x180_01B1 }

    /// Loads that the processor picks to time. It counts only when it is sampled precisely.
    "mem-loads" {
        Nehalem..Westmere => 0x100B + 3, SandyBridge..CoyoteCove => 0x01CD + 3,
        Gracemont..Darkmont => 0x05D0 + 3,
    }
    /// Stores, in the form whose precise samples tell the most about them.
    "mem-stores" {
        SandyBridge..IvyBridge | GoldenCove..CoyoteCove => 0x02CD, Haswell..IceLake => 0x82D0,
        Gracemont..Darkmont => 0x06D0,
    }

    /// Loads from the level-1 data cache.
    "L1-dcache-loads" {
        Nehalem..Westmere => 0x010B, SandyBridge..CoyoteCove | Goldmont..Darkmont => 0x81D0,
        Bonnell => 0xA140, Silvermont..KnightsLanding => 0x4004,
    }
    /// Misses in the level-1 data cache. Up to Ice Lake, the lines that it takes in for any reason.
    "L1-dcache-load-misses" {
        Nehalem..IceLake => 0x0151, GoldenCove..CoyoteCove => 0xE124, Bonnell => 0x0840,
        Silvermont..KnightsLanding => 0x0104, Goldmont..Gracemont => 0x08D1,
        Crestmont..Darkmont => 0x40D1,
    }
    /// Stores to the level-1 data cache.
    "L1-dcache-stores" {
        Nehalem..Westmere => 0x020B, SandyBridge..CoyoteCove | Goldmont..Darkmont => 0x82D0,
        Bonnell => 0xA240, Silvermont..KnightsLanding => 0x8004,
    }
    /// Lines that the level-1 data cache takes in to be modified.
    "L1-dcache-store-misses" { Nehalem..SandyBridge => 0x0251, Bonnell => 0x4840 }
    /// Requests of the level-1 data cache's prefetcher.
    "L1-dcache-prefetches" { Nehalem..Westmere => 0x014E }
    /// Requests of that prefetcher for lines that the cache lacks.
    "L1-dcache-prefetch-misses" { Nehalem..SandyBridge => 0x024E }
    /// Fetches from the instruction cache.
    "L1-icache-loads" { Nehalem..Westmere | Bonnell..ArcticWolf => 0x0380 }
    /// Fetches that missed the instruction cache.
    "L1-icache-load-misses" {
        Nehalem..Broadwell | Bonnell..ArcticWolf => 0x0280, Skylake..IceLake => 0x0283,
        GoldenCove..CoyoteCove => 0xE424,
    }

    /// Demand reads of data that left the core's own caches.
    "LLC-loads" {
        Nehalem..Westmere => 0x01B7 + 0x7F01,
        SandyBridge..IceLake | Silvermont..Darkmont => 0x01B7 + 0x1_0001,
        GoldenCove..CougarCove => 0x012A + 0x1_0001,
        Bonnell => 0x4F29,
    }
    /// Demand reads of data that missed the last-level cache.
    "LLC-load-misses" {
        [0x2D, 0x3E] => 0x01B7 + 0x3F_FFC2_0001,
        [0x3F, 0x4F, 0x56, 0x6A, 0x6C] => 0x01B7 + 0x3F_BFC0_0001,
        [0x55] => 0x01B7 + 0x3F_BC00_0001,
        [0xDD] => 0x01B7 + 0x33F_BFC0_0001,
        Nehalem..Westmere => 0x01B7 + 0xF801,
        SandyBridge..IvyBridge => 0x01B7 + 0x3_0040_0001,
        Haswell | IceLake => 0x01B7 + 0x3F_FFC0_0001,
        Broadwell => 0x01B7 + 0x3F_8400_0001,
        Skylake => 0x01B7 + 0x3F_FC40_0001,
        GoldenCove..RedwoodCove => 0x012A + 0x3F_BFC0_0001,
        [0xC5 big 3, 0xC6 big 3] => 0x012A + 0xFE7_F800_0001,
        LionCove..CougarCove => 0x012A + 0x9E7_FA00_0001,
        Bonnell => 0x4129,
        Silvermont => 0x01B7 + 0x16_8000_0001,
        Goldmont => 0x01B7 + 0x36_0000_0001,
        Tremont => 0x01B7 + 0x21_8400_0001,
        Gracemont => 0x01B7 + 0x3F_8440_0001,
        Crestmont => 0x01B7 + 0x3F_BFC0_0001,
        Skymont..Darkmont => 0x01B7 + 0x13F_BFC0_0001,
    }
    /// Reads for ownership, which stores cause, that left the core's own caches.
    "LLC-stores" {
        [0x6A, 0x6C] => 0x01B7 + 0x3F_3FFC_0002,
        [0x8F, 0xCF, 0xAD, 0xAE] => 0x012A + 0x3F_3FFC_0002,
        Nehalem..Westmere => 0x01B7 + 0x7F02,
        SandyBridge..IceLake | Silvermont..Darkmont => 0x01B7 + 0x1_0002,
        GoldenCove..CougarCove => 0x012A + 0x1_0002,
        Bonnell => 0x4F2A,
    }
    /// Reads for ownership that missed the last-level cache.
    "LLC-store-misses" {
        [0x2D, 0x3E] => 0x01B7 + 0x3F_FFC2_0002,
        [0x3F, 0x4F, 0x56] => 0x01B7 + 0x3F_BFC0_0002,
        [0x55] => 0x01B7 + 0x3F_BC00_0002,
        [0x6A, 0x6C] => 0x01B7 + 0x3F_3FC0_0002,
        [0x8F, 0xCF, 0xAD, 0xAE] => 0x012A + 0x3F_3FC0_0002,
        [0xDD] => 0x01B7 + 0x33F_BFC0_0002,
        Nehalem..Westmere => 0x01B7 + 0xF802,
        SandyBridge..IvyBridge => 0x01B7 + 0x3_0040_0002,
        Haswell | IceLake => 0x01B7 + 0x3F_FFC0_0002,
        Broadwell => 0x01B7 + 0x3F_8400_0002,
        Skylake => 0x01B7 + 0x3F_FC40_0002,
        GoldenCove..RedwoodCove => 0x012A + 0x3F_BFC0_0002,
        [0xC5 big 3, 0xC6 big 3] => 0x012A + 0xFE7_F800_0002,
        LionCove..CougarCove => 0x012A + 0x9E7_FA00_0002,
        Bonnell => 0x412A,
        Silvermont => 0x01B7 + 0x16_8000_0002,
        Goldmont => 0x01B7 + 0x36_0000_0002,
        Tremont => 0x01B7 + 0x21_8400_0002,
        Gracemont => 0x01B7 + 0x3F_8440_0002,
        Crestmont => 0x01B7 + 0x3F_BFC0_0002,
        Skymont..Darkmont => 0x01B7 + 0x13F_BFC0_0002,
    }

    /// Loads, each of which consults the data TLB.
    "dTLB-loads" {
        Nehalem..Westmere => 0x010B, SandyBridge..CoyoteCove | Goldmont..Darkmont => 0x81D0,
        Bonnell => 0xA140, Silvermont..KnightsLanding => 0x4004,
    }
    /// Loads that missed every level of the TLB.
    "dTLB-load-misses" {
        Nehalem..SandyBridge | Haswell..Broadwell => 0x0108, IvyBridge => 0x8108,
        Skylake..IceLake | Tremont..Darkmont => 0x0E08, GoldenCove..CoyoteCove => 0x0E12,
        Bonnell => 0x0508, Silvermont..KnightsLanding => 0x0804, Goldmont..GoldmontPlus => 0x11D0,
    }
    /// Stores, each of which consults the data TLB.
    "dTLB-stores" {
        Nehalem..Westmere => 0x020B, SandyBridge..CoyoteCove | Goldmont..Darkmont => 0x82D0,
        Bonnell => 0xA240, Silvermont..KnightsLanding => 0x8004,
    }
    /// Stores that missed every level of the TLB.
    "dTLB-store-misses" {
        Nehalem..Westmere => 0x010C, SandyBridge..Broadwell => 0x0149,
        Skylake..IceLake | Tremont..Darkmont => 0x0E49, GoldenCove..CoyoteCove => 0x0E13,
        Bonnell => 0x0608, Goldmont..GoldmontPlus => 0x12D0,
    }
    /// From Sandy Bridge on, fetches that hit only the second TLB. On other cores, instructions.
    "iTLB-loads" {
        Nehalem..Westmere => 0x01C0, SandyBridge..IvyBridge => 0x1085, Haswell..Broadwell => 0x6085,
        Skylake => 0x2085, Bonnell..GoldmontPlus => 0x00C0,
    }
    /// Fetches that missed the instruction TLB.
    "iTLB-load-misses" {
        Nehalem => 0x20C8, Westmere..Broadwell => 0x0185,
        Skylake..IceLake | Tremont..Darkmont => 0x0E85, GoldenCove..CoyoteCove => 0x0E11,
        Bonnell => 0x0282, Silvermont..KnightsLanding => 0x4_0205, Goldmont..GoldmontPlus => 0x0481,
    }

    /// Branches retired, each of which consulted the predictor.
    "branch-loads" { Core2..ArcticWolf => 0x00C4 }
    /// Mispredicted branches retired. On Nehalem, those executed.
    "branch-load-misses" { Nehalem => 0x7F89, Core2..ArcticWolf => 0x00C5 }

    /// Demand reads of data that the memory of this node served.
    "node-loads" {
        [0x1A, 0x2E, 0x2F] => 0x01B7 + 0x4001,
        [0x2D, 0x3E, 0x3F] => 0x01B7 + 0x6_0040_0001,
        [0x55] => 0x01B7 + 0x3F_8400_0001,
        [0x6A, 0x6C] => 0x01B7 + 0x1_0400_0001,
        [0x8F, 0xCF, 0xAD, 0xAE] => 0x012A + 0x1_0400_0001,
        [0xAF] => 0x01B7 + 0x1_8400_0001,
        [0xDD] => 0x01B7 + 0x7_8400_0001,
    }
    /// Demand reads of data that the memory of another node served.
    "node-load-misses" {
        [0x1A, 0x2C, 0x2E, 0x2F] => 0x01B7 + 0x2001,
        [0x2D, 0x3E] => 0x01B7 + 0x6_7F80_0001,
        [0x55] => 0x01B7 + 0x3F_9000_0001,
        [0x6A, 0x6C, 0xAF, 0xDD] => 0x01B7 + 0x7_3000_0001,
        [0x8F, 0xCF, 0xAD, 0xAE] => 0x012A + 0x7_3000_0001,
    }
    /// Reads for ownership that the memory of this node served.
    "node-stores" {
        [0x1A, 0x2E, 0x2F] => 0x01B7 + 0x4002,
        [0x3F] => 0x01B7 + 0x6_0040_0002,
        [0x55] => 0x01B7 + 0x3F_8400_0002,
        [0x6A, 0x6C] => 0x01B7 + 0x1_0400_0002,
        [0x8F, 0xCF, 0xAD, 0xAE] => 0x012A + 0x1_0400_0002,
    }
    /// Reads for ownership that the memory of another node served.
    "node-store-misses" {
        [0x1A, 0x2C, 0x2E, 0x2F] => 0x01B7 + 0x2002,
        [0x55] => 0x01B7 + 0x3F_9000_0002,
    }
}
