//! Every name on which libpfm4 4.13 differs from us, with its `config` and `config1`, and why.
//! We follow Intel's files, and perf for the fixed counters.

pub(crate) struct Difference {
    pub(crate) pmus: &'static str,
    pub(crate) events: &'static [(&'static str, (u64, u64))],
}

const fn on(pmus: &'static str, events: &'static [(&'static str, (u64, u64))]) -> Difference {
    Difference { pmus, events }
}

#[rustfmt::skip]
pub(crate) const DIFFERENCES: &[Difference] = &[
    // ---- Two codes for the same count.

    // The architectural code has no unit mask, and the one for precise sampling has 4. Intel's
    // files give the name to the latter up to Westmere, and libpfm4 on Sandy Bridge.
    on("nhm nhm_ex wsm wsm_dp", &[("BR_INST_RETIRED.ALL_BRANCHES", (0xC4, 0))]),
    on("wsm wsm_dp", &[("BR_MISP_RETIRED.ALL_BRANCHES", (0xC5, 0))]),
    on("snb snb_ep", &[
        ("BR_INST_RETIRED.ALL_BRANCHES", (0x4C4, 0)),
        ("BR_MISP_RETIRED.ALL_BRANCHES", (0x4C5, 0)),
    ]),
    // Likewise for instructions, where unit mask 1 is the one for precise sampling.
    on("nhm nhm_ex", &[("INST_RETIRED.ANY_P", (0xC0, 0))]),
    on("wsm wsm_dp", &[("INST_RETIRED.ANY", (0x1C0, 0))]),
    // libpfm4 passes on the placeholder of a fixed counter, where perf gives the usual code.
    on("icl icx", &[("INST_RETIRED.ANY", (0x100, 0))]),
    on("spr", &[("CPU_CLK_UNHALTED.THREAD", (0x200, 0))]),
    on("glm", &[("CPU_CLK_UNHALTED.CORE", (0x200, 0))]),
    // It joins the placeholder's unit mask to the event number of the general-purpose form.
    on("spr", &[("INST_RETIRED.ANY", (0x1C0, 0))]),
    // "Fewer than N micro-operations" holds in every cycle, for a threshold of 10 as for 16, and
    // for the unit mask of slots, which Intel has from Skylake on, as for that of micro-operations.
    on("hsw hsw_ep bdw bdw_ep skl skx clx", &[("UOPS_RETIRED.TOTAL_CYCLES", (0xA80_01C2, 0))]),
    // No micro-operation retires exactly when no slot does. Intel's file has had unit mask 2, for
    // slots, since Skylake, and libpfm4 keeps Broadwell's 1.
    on("skl skx clx", &[("UOPS_RETIRED.STALL_CYCLES", (0x180_01C2, 0))]),
    // It adds the masks for mispredicted taken and not-taken branches. Intel uses the
    // architectural event.
    on("atom", &[("BR_INST_RETIRED.MISPRED", (0xAC4, 0))]),
    // It adds a threshold of 1 to the edge, where Intel's file has the edge alone.
    on("knl knm", &[
        ("PAGE_WALKS.D_SIDE_WALKS", (0x104_0105, 0)),
        ("PAGE_WALKS.I_SIDE_WALKS", (0x104_0205, 0)),
        ("PAGE_WALKS.WALKS", (0x104_0305, 0)),
    ]),

    // ---- One name for two selections.

    // Its ANY_DATA adds reads for ownership and their prefetches, bits 1 and 5, to Intel's reads.
    on("nhm nhm_ex wsm_dp", &[
        ("OFFCORE_RESPONSE_0.ANY_DATA.ANY_CACHE_DRAM", (0x1B7, 0x7F33)),
        ("OFFCORE_RESPONSE_0.ANY_DATA.ANY_LLC_MISS", (0x1B7, 0xF833)),
        ("OFFCORE_RESPONSE_0.ANY_DATA.REMOTE_CACHE_HITM", (0x1B7, 0x833)),
        ("OFFCORE_RESPONSE_0.ANY_DATA.REMOTE_DRAM", (0x1B7, 0x2033)),
    ]),
    on("nhm nhm_ex", &[
        ("OFFCORE_RESPONSE_0.ANY_DATA.ANY_DRAM", (0x1B7, 0x6033)),
        ("OFFCORE_RESPONSE_0.ANY_DATA.LOCAL_CACHE_DRAM", (0x1B7, 0x4733)),
        ("OFFCORE_RESPONSE_0.ANY_DATA.LOCAL_DRAM", (0x1B7, 0x4033)),
        ("OFFCORE_RESPONSE_0.ANY_DATA.REMOTE_CACHE_DRAM", (0x1B7, 0x3833)),
    ]),
    on("wsm_dp", &[("OFFCORE_RESPONSE_0.ANY_DATA.LOCAL_CACHE", (0x1B7, 0x733))]),
    // Intel's hits set both of bits 6 and 7 of the unit mask. libpfm4's set bit 6 alone, as Intel's
    // own do from Lion Cove on.
    on("hsw hsw_ep bdw bdw_ep", &[
        ("L2_RQSTS.DEMAND_DATA_RD_HIT", (0x4124, 0)),
        ("L2_RQSTS.RFO_HIT", (0x4224, 0)),
        ("L2_RQSTS.CODE_RD_HIT", (0x4424, 0)),
    ]),
    // Its prefetches also have request bit 3, as in Intel's PF_HIT and PF_MISS for Skylake.
    on("hsw hsw_ep bdw bdw_ep", &[
        ("L2_RQSTS.L2_PF_HIT", (0xD824, 0)),
        ("L2_RQSTS.L2_PF_MISS", (0x3824, 0)),
    ]),
    // It gives the server the unit mask of the client's file. The server's file adds bit 1.
    on("ivb_ep", &[("MEM_LOAD_UOPS_LLC_MISS_RETIRED.LOCAL_DRAM", (0x1D3, 0))]),
    // It has one table for Westmere-EP and -EX. Intel's file for the EX has another unit mask for
    // remote memory, and leaves the any-thread bit out of the two counts of stalls.
    on("wsm_dp", &[
        ("MEM_UNCORE_RETIRED.REMOTE_DRAM", (0x100F, 0)),
        ("UOPS_EXECUTED.CORE_STALL_COUNT", (0x1A4_3FB1, 0)),
        ("UOPS_EXECUTED.CORE_STALL_COUNT_NO_PORT5", (0x1A4_1FB1, 0)),
    ]),
    // Its miss is local memory with any snoop result, bits 26 and 32 to 37. Intel's has bit 31 too,
    // and only bits 32 and 37 of those.
    on("tmt", &[
        ("OCR.DEMAND_DATA_RD.L3_MISS", (0x1B7, 0x3F_0400_0001)),
        ("OCR.DEMAND_RFO.L3_MISS", (0x1B7, 0x3F_0400_0002)),
    ]),
    // Intel's Bonnell file sets bit 7 of these unit masks, and libpfm4's table does not. In the
    // bus events that bit makes "this core" into "all cores", and libpfm4's default is the former.
    on("atom", &[
        ("PREFETCH.PREFETCHT0", (0x107, 0)),
        ("PREFETCH.SW_L2", (0x607, 0)),
        ("PREFETCH.PREFETCHNTA", (0x807, 0)),
        ("L1D_CACHE.LD", (0x2140, 0)),
        ("L1D_CACHE.ST", (0x2240, 0)),
        ("BUS_REQUEST_OUTSTANDING.ALL_AGENTS", (0x6060, 0)),
        ("BUS_LOCK_CLOCKS.ALL_AGENTS", (0x6063, 0)),
        ("BUS_TRANS_BRD.ALL_AGENTS", (0x6065, 0)),
        ("BUS_TRANS_IFETCH.ALL_AGENTS", (0x6068, 0)),
        ("BUS_TRANS_P.ALL_AGENTS", (0x606B, 0)),
    ]),
    // It gives these a default mask ANY, 0x30, which Intel's file lacks, beside SELF.
    on("atom", &[
        ("BUS_TRANS_RFO.SELF", (0x7066, 0)),
        ("BUS_TRANS_WB.SELF", (0x7067, 0)),
        ("BUS_TRANS_INVAL.SELF", (0x7069, 0)),
        ("BUS_TRANS_PWR.SELF", (0x706A, 0)),
        ("BUS_TRANS_IO.SELF", (0x706C, 0)),
        ("BUS_TRANS_DEF.SELF", (0x706D, 0)),
        ("BUS_TRANS_BURST.SELF", (0x706E, 0)),
        ("BUS_TRANS_MEM.SELF", (0x706F, 0)),
        ("BUS_TRANS_ANY.SELF", (0x7070, 0)),
        ("SNOOP_STALL_DRV.SELF", (0x707E, 0)),
    ]),
    // Events with a single form, whose unit mask is 0 in one table and 1 in the other.
    on("atom", &[
        ("CYCLES_DIV_BUSY", (0x14, 0)),
        ("BOGUS_BR", (0xE4, 0)),
        ("HW_INT_RCV", (0x1C8, 0)),
    ]),

    // ---- Where Intel's file looks wrong.

    // The file gives both the encoding of UOPS_RETIRED.ANY. libpfm4 has the threshold, inversion
    // and edge that their descriptions need.
    on("atom", &[
        ("UOPS_RETIRED.STALLED_CYCLES", (0x180_10C2, 0)),
        ("UOPS_RETIRED.STALLS", (0x184_10C2, 0)),
    ]),

    // ---- Where libpfm4 looks wrong.

    // It gives this the code of MACRO_INSTS.DECODED.
    on("nhm nhm_ex", &[("MACRO_INSTS.FUSIONS_DECODED", (0x1D0, 0))]),
    // It has the two swapped, against its own table for Haswell.
    on("ivb ivb_ep", &[
        ("MOVE_ELIMINATION.INT_ELIMINATED", (0x458, 0)),
        ("MOVE_ELIMINATION.INT_NOT_ELIMINATED", (0x158, 0)),
    ]),
    // It has C4, the number of branch events, for the D4 of its own table for Skylake.
    on("icl icx", &[("MEM_LOAD_MISC_RETIRED.UC", (0x4C4, 0))]),
    // These share a name with a fixed event, and get its event number 0 in place of their own.
    on("icl icx spr", &[("TOPDOWN.BACKEND_BOUND_SLOTS", (0x200, 0))]),
    on("spr", &[
        ("TOPDOWN.BAD_SPEC_SLOTS", (0x400, 0)),
        ("TOPDOWN.BR_MISPREDICT_SLOTS", (0x800, 0)),
        ("TOPDOWN.MEMORY_BOUND_SLOTS", (0x1000, 0)),
    ]),
    on("glm", &[("CPU_CLK_UNHALTED.CORE_P", (0, 0)), ("CPU_CLK_UNHALTED.REF", (0x100, 0))]),
    // It puts the front-end register's value, 7 or 8, in the unit mask.
    on("spr", &[("INT_MISC.UNKNOWN_BRANCH_CYCLES", (0x7AD, 0)), ("UOPS_RETIRED.MS", (0x8C2, 0))]),
    // It repeats the unit mask as an off-core value: B7 was the off-core event up to Ice Lake.
    on("spr", &[("EXE.AMX_BUSY", (0x2B7, 2))]),
    // It adds unit mask 1, that of load latency.
    on("spr", &[("MEM_TRANS_RETIRED.STORE_SAMPLE", (0x3CD, 0))]),
    // It lacks the threshold of 1 that makes these count cycles.
    on("spr", &[("ARITH.IDIV_ACTIVE", (0x8B0, 0)), ("ARITH.INT_DIVIDER_ACTIVE", (0x8B0, 0))]),
];
