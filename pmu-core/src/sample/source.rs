//! Where a memory access found its data, and how each core spells that.

use crate::cpu::model::Microarch;

/// Where an access found its data. What the core or the event does not tell is `Unknown` or `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "perf_mem_data_src")]
pub struct DataSource {
    /// The place that had the data.
    pub level: MemoryLevel,
    /// Whether that place belongs to another socket.
    pub is_remote: bool,
    /// What the other cores' caches answered.
    pub snoop: Snoop,
    /// Whether the address missed every level of the TLB.
    pub missed_tlb: Option<bool>,
    /// Whether the access was locked.
    pub is_locked: Option<bool>,
    /// Whether a load waited because an earlier store could not hand its data on.
    pub blocked_by_data: Option<bool>,
    /// Whether a load waited for the address of an earlier store.
    pub blocked_by_address: Option<bool>,
}

/// A place in the memory hierarchy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum MemoryLevel {
    /// The record does not say, or has a reserved code.
    #[default]
    Unknown,
    /// The level-1 cache.
    L1,
    /// A line that was already on its way to the level-1 cache.
    FillBuffer,
    /// Somewhere beyond the level-1 cache.
    BeyondL1,
    /// The level-2 cache.
    L2,
    /// A line that was already on its way to the level-2 cache.
    L2MissBuffer,
    /// The level-3 cache.
    L3,
    /// Somewhere beyond the level-3 cache.
    BeyondL3,
    /// A level-4 cache, or one on the memory's side.
    L4,
    /// DRAM.
    Dram,
    /// Persistent memory.
    PersistentMemory,
    /// A device.
    Io,
    /// Memory that may not be cached.
    Uncacheable,
}

/// What other caches answered to a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Snoop {
    /// The record does not say.
    #[default]
    Unknown,
    /// None was asked.
    NotNeeded,
    /// None had the line.
    Miss,
    /// One had it, unchanged.
    Hit,
    /// One had it, and handed it over.
    Forwarded,
    /// One had changed it.
    Modified,
}

/// How a core and an event spell the data source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// The word means nothing.
    None,
    /// Bit 0 is a hit in the level-1 cache.
    StoreHit,
    /// The same, with the TLB and lock bits.
    PreciseStore,
    Nehalem,
    SandyBridge,
    Skylake,
    SkylakeServer,
    GoldenCove,
    GoldenCoveServer,
    Gracemont,
    Crestmont,
    LionCove,
    PantherCove,
    ArcticWolf,
}

impl Dialect {
    pub(super) const ALL: [Self; 14] = [
        Self::None,
        Self::StoreHit,
        Self::PreciseStore,
        Self::Nehalem,
        Self::SandyBridge,
        Self::Skylake,
        Self::SkylakeServer,
        Self::GoldenCove,
        Self::GoldenCoveServer,
        Self::Gracemont,
        Self::Crestmont,
        Self::LionCove,
        Self::PantherCove,
        Self::ArcticWolf,
    ];

    /// That of a core's latency events. A design that is not listed has none, so its levels are unknown.
    pub(crate) fn of(design: Microarch, model: u8) -> Self {
        use Microarch::*;
        let is_server = matches!(model, 0x55 | 0x6A | 0x6C | 0x8F | 0xCF | 0xAD | 0xAE);
        match design {
            Nehalem | Westmere => Self::Nehalem,
            Skylake | IceLake if is_server => Self::SkylakeServer,
            Skylake | IceLake => Self::Skylake,
            GoldenCove | RedwoodCove if is_server => Self::GoldenCoveServer,
            GoldenCove | RedwoodCove => Self::GoldenCove,
            LionCove | CougarCove => Self::LionCove,
            PantherCove | CoyoteCove => Self::PantherCove,
            Gracemont => Self::Gracemont,
            Crestmont | Skymont | Darkmont => Self::Crestmont,
            ArcticWolf => Self::ArcticWolf,
            _ if design.is_in(SandyBridge, Broadwell) => Self::SandyBridge,
            _ => Self::None,
        }
    }

    /// The width of the code, and the bits for a TLB miss, a lock, and the two kinds of blocking.
    const fn layout(self) -> (u32, [Option<u32>; 4]) {
        match self {
            Self::None => (0, [None; 4]),
            Self::StoreHit => (1, [None; 4]),
            Self::PreciseStore => (1, [Some(4), Some(5), None, None]),
            Self::Nehalem => (4, [None; 4]),
            Self::SandyBridge | Self::Skylake | Self::SkylakeServer => {
                (4, [Some(4), Some(5), None, None])
            }
            Self::GoldenCove | Self::GoldenCoveServer => (4, [Some(4), Some(5), Some(6), Some(7)]),
            Self::Gracemont => (4, [Some(5), Some(4), Some(6), None]),
            Self::Crestmont => (5, [Some(6), Some(5), Some(7), None]),
            Self::LionCove => (8, [Some(10), Some(11), Some(12), Some(13)]),
            Self::PantherCove | Self::ArcticWolf => (9, [Some(11), Some(12), Some(13), Some(14)]),
        }
    }

    /// The level, whether it is remote, and the snoop.
    fn meaning(self, code: u32) -> (MemoryLevel, bool, Snoop) {
        use {Dialect as D, MemoryLevel::*, Snoop::*};
        let local = |level, snoop| (level, false, snoop);
        let remote = |level, snoop| (level, true, snoop);
        let is_server = matches!(self, D::SkylakeServer | D::GoldenCoveServer);
        let like_skylake = is_server || matches!(self, D::Skylake | D::GoldenCove);
        let beyond_l3 = if is_server { PersistentMemory } else { L4 };
        match (self, code) {
            (D::None, _) => local(MemoryLevel::Unknown, Snoop::Unknown),
            (D::StoreHit | D::PreciseStore, 0) => local(BeyondL1, Snoop::Unknown),
            (D::StoreHit | D::PreciseStore, _) => local(L1, Snoop::Unknown),
            (D::PantherCove | D::ArcticWolf, 0x100..) => beyond_l2(code),
            (D::PantherCove | D::ArcticWolf, _) => match (self == D::PantherCove, code & 0xF) {
                (_, 1) | (true, 2) => local(L1, NotNeeded),
                (true, 3) | (false, 2) => local(FillBuffer, NotNeeded),
                (true, 4 | 9 | 0xA) | (false, 3) => local(L2, NotNeeded),
                (true, 7) | (false, 4) => local(L2, Hit),
                (true, 8) | (false, 5) => local(L2, Modified),
                (true, 0xF) | (false, 6) => local(Uncacheable, NotNeeded),
                _ => local(MemoryLevel::Unknown, Snoop::Unknown),
            },
            (_, 0) => local(BeyondL3, Snoop::Unknown),
            (_, 1) | (D::LionCove, 2) => local(L1, NotNeeded),

            (D::LionCove, 3) => local(FillBuffer, NotNeeded),
            (D::LionCove, 5) => local(L2, NotNeeded),
            (D::LionCove, 6) => local(L2MissBuffer, NotNeeded),
            (D::LionCove, 8) => local(L3, NotNeeded),
            (D::LionCove, 0xC) => local(L3, Forwarded),
            (D::LionCove, 0xD) => local(L3, Modified),
            (D::LionCove, 0xF) => local(BeyondL3, Modified),
            (D::LionCove, 0x10) => local(L4, NotNeeded),
            (D::LionCove, 0x11) => local(Dram, NotNeeded),
            (D::LionCove, _) => local(MemoryLevel::Unknown, Snoop::Unknown),

            (D::Nehalem | D::Gracemont, 5) => local(L3, Hit),
            (D::Nehalem | D::Gracemont, 6) | (D::Crestmont, 8) => local(L3, Modified),
            (D::Gracemont, 8) | (D::Crestmont, 7) => local(L3, Forwarded),
            (D::Crestmont, 0xA) => local(Dram, NotNeeded),
            (D::Crestmont, 0xC) => remote(Dram, Forwarded),
            (D::Crestmont, 0xD) => remote(Dram, Modified),
            (_, 8) if like_skylake => local(beyond_l3, Hit),
            (_, 9) if like_skylake => remote(beyond_l3, Hit),
            (_, 0xB) if like_skylake || self == D::Crestmont => remote(Dram, NotNeeded),
            (_, 0xC) if like_skylake => remote(L3, Forwarded),
            (_, 0xD) if like_skylake => remote(L3, Modified),

            (_, 2) => local(FillBuffer, NotNeeded),
            (_, 3) => local(L2, NotNeeded),
            (_, 4) => local(L3, NotNeeded),
            (_, 5) => local(L3, Miss),
            (_, 6) => local(L3, Hit),
            (_, 7) => local(L3, Modified),
            (_, 8) => remote(L3, Hit),
            (_, 9) => remote(L3, Modified),
            (_, 0xA) => local(Dram, Hit),
            (_, 0xB) => remote(Dram, Hit),
            (_, 0xC) => local(Dram, Miss),
            (_, 0xD) => remote(Dram, Miss),
            (_, 0xE) => local(Io, NotNeeded),
            (_, 0xF) => local(Uncacheable, NotNeeded),
            _ => local(MemoryLevel::Unknown, Snoop::Unknown),
        }
    }
}

/// The off-module response of Panther Cove and Arctic Wolf: a source in four bits, and then those for another socket, a
/// modified line, a snoop and a promotion.
fn beyond_l2(code: u32) -> (MemoryLevel, bool, Snoop) {
    let (level, snoop) = match (code & 0xF, code & 0x20 != 0, code >> 6 & 3) {
        (2..=6, true, _) => (MemoryLevel::L3, Snoop::Modified),
        (2, _, 0) => (MemoryLevel::L3, Snoop::Unknown),
        (2, _, 1) => (MemoryLevel::L3, Snoop::Miss),
        (2, _, 3) => (MemoryLevel::L3, Snoop::NotNeeded),
        (3..=6, _, 1 | 3) => (MemoryLevel::L3, Snoop::Forwarded),
        (2..=6, ..) => (MemoryLevel::L3, Snoop::Hit),
        (7, ..) => (MemoryLevel::Io, Snoop::NotNeeded),
        (8.., ..) => (MemoryLevel::Dram, Snoop::NotNeeded),
        _ => (MemoryLevel::Unknown, Snoop::Unknown),
    };
    (level, code & 0x10 != 0, snoop)
}

impl DataSource {
    /// Decodes the word of a latency event's record, for a reader that has no [`MemoryAccess`](crate::MemoryAccess).
    #[doc(hidden)]
    pub fn of_record(design: Microarch, model: u8, raw: u32, is_store: bool) -> Self {
        Self::decode(Dialect::of(design, model), raw, is_store)
    }

    pub(super) fn decode(dialect: Dialect, raw: u32, is_store: bool) -> Self {
        let (width, flags) = dialect.layout();
        let code = raw & crate::util::bits::low_bits(width) as u32;
        let (level, is_remote, snoop) = dialect.meaning(code);
        let [missed_tlb, is_locked, by_data, by_address] =
            flags.map(|index| Some(crate::util::bits::flag(raw, index?)));
        Self {
            level,
            is_remote,
            snoop,
            missed_tlb,
            is_locked,
            blocked_by_data: if is_store { None } else { by_data },
            blocked_by_address: if is_store { None } else { by_address },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Dialect as D, MemoryLevel::*, Snoop::*, *};
    use crate::sample::access::MemoryAccess;
    use std::vec::Vec;

    fn access(dialect: Dialect, raw_source: u32) -> MemoryAccess {
        MemoryAccess { dialect, raw_source, ..MemoryAccess::unpack([0; 4]) }
    }

    #[test]
    fn one_code_means_something_else_in_each_family() {
        for (dialect, code, level, is_remote, snoop) in [
            (D::Nehalem, 5, L3, false, Hit),
            (D::SandyBridge, 5, L3, false, Miss),
            (D::LionCove, 5, L2, false, NotNeeded),
            (D::SandyBridge, 8, L3, true, Hit),
            (D::Skylake, 8, L4, false, Hit),
            (D::SkylakeServer, 8, PersistentMemory, false, Hit),
            (D::Gracemont, 8, L3, false, Forwarded),
            (D::Crestmont, 8, L3, false, Modified),
            (D::Crestmont, 0xC, Dram, true, Forwarded),
            (D::Crestmont, 0xD, Dram, true, Modified),
            (D::SandyBridge, 0xC, Dram, false, Miss),
            (D::GoldenCove, 0xC, L3, true, Forwarded),
            (D::LionCove, 0x11, Dram, false, NotNeeded),
            (D::LionCove, 0xA, MemoryLevel::Unknown, false, Snoop::Unknown),
            (D::Crestmont, 0x11, MemoryLevel::Unknown, false, Snoop::Unknown),
            (D::PantherCove, 2, L1, false, NotNeeded),
            (D::ArcticWolf, 2, FillBuffer, false, NotNeeded),
            (D::PantherCove, 7, L2, false, Hit),
            (D::ArcticWolf, 4, L2, false, Hit),
            (D::PantherCove, 8, L2, false, Modified),
            (D::ArcticWolf, 5, L2, false, Modified),
            (D::PantherCove, 0xF, Uncacheable, false, NotNeeded),
            (D::ArcticWolf, 6, Uncacheable, false, NotNeeded),
            (D::PantherCove, 0x102, L3, false, Snoop::Unknown),
            (D::PantherCove, 0x142, L3, false, Miss),
            (D::PantherCove, 0x117, Io, true, NotNeeded),
            (D::StoreHit, 0xE, BeyondL1, false, Snoop::Unknown),
            (D::None, 1, MemoryLevel::Unknown, false, Snoop::Unknown),
        ] {
            let found = access(dialect, code).source();
            let found = (found.level, found.is_remote, found.snoop);
            assert_eq!(found, (level, is_remote, snoop), "{dialect:?} {code:#x}");
        }
    }

    #[test]
    fn the_tlb_and_lock_bits_change_places_on_small_cores() {
        let flags = |dialect| {
            let found = access(dialect, 0x11).source();
            (found.missed_tlb, found.is_locked)
        };
        assert_eq!(flags(D::Skylake), (Some(true), Some(false)));
        assert_eq!(flags(D::Gracemont), (Some(false), Some(true)));
        assert_eq!(flags(D::Nehalem), (None, None));
    }

    #[test]
    fn only_a_load_says_what_blocked_it() {
        let blocks = |raw_source, is_store| {
            let found = MemoryAccess { is_store, ..access(D::GoldenCove, raw_source) }.source();
            (found.blocked_by_data, found.blocked_by_address)
        };
        assert_eq!(blocks(0x41, false), (Some(true), Some(false)));
        assert_eq!(blocks(0x81, false), (Some(false), Some(true)));
        assert_eq!(blocks(0xC1, true), (None, None));
    }

    #[test]
    fn an_access_comes_out_of_the_ring_as_it_went_in() {
        for dialect in Dialect::ALL {
            let full = MemoryAccess {
                address: Some(1),
                is_store: true,
                latency: Some(u32::MAX),
                instruction_latency: Some(3),
                raw_transaction: 4,
                ..access(dialect, 5)
            };
            for access in [full, access(dialect, 0)] {
                assert_eq!(MemoryAccess::unpack(access.pack()), access);
            }
        }
    }

    #[test]
    fn each_code_of_the_oldest_table_and_of_the_newest_has_its_level() {
        let levels = |dialect, codes: &[u32]| -> Vec<_> {
            codes.iter().map(|&code| access(dialect, code).source().level).collect()
        };
        assert_eq!(levels(D::SandyBridge, &[0, 1, 2, 3]), [BeyondL3, L1, FillBuffer, L2]);
        assert_eq!(levels(D::SandyBridge, &[4, 5, 6, 7, 8, 9]), [L3; 6]);
        assert_eq!(levels(D::SandyBridge, &[0xA, 0xB, 0xC, 0xD]), [Dram; 4]);
        assert_eq!(levels(D::SandyBridge, &[0xE, 0xF]), [Io, Uncacheable]);
        assert_eq!(levels(D::LionCove, &[1, 2, 3, 5, 6]), [L1, L1, FillBuffer, L2, L2MissBuffer]);
        assert_eq!(levels(D::LionCove, &[8, 0xC, 0xD, 0xF, 0x10]), [L3, L3, L3, BeyondL3, L4]);
    }

    #[test]
    fn each_family_has_its_own_codes_for_other_sockets_and_for_modified_lines() {
        for (dialect, remote, modified) in [
            (D::Nehalem, &[8, 9, 0xB, 0xD][..], &[6, 7, 9][..]),
            (D::SandyBridge, &[8, 9, 0xB, 0xD], &[7, 9]),
            (D::Skylake, &[9, 0xB, 0xC, 0xD], &[7, 0xD]),
            (D::GoldenCoveServer, &[9, 0xB, 0xC, 0xD], &[7, 0xD]),
            (D::Gracemont, &[9, 0xB, 0xD], &[6, 7, 9]),
            (D::Crestmont, &[9, 0xB, 0xC, 0xD], &[8, 9, 0xD]),
            (D::LionCove, &[], &[0xD, 0xF]),
        ] {
            let those = |test: fn(DataSource) -> bool| -> Vec<_> {
                (0..16).filter(|&code| test(access(dialect, code).source())).collect()
            };
            assert_eq!(those(|source| source.is_remote), remote, "{dialect:?}");
            assert_eq!(those(|source| source.snoop == Modified), modified, "{dialect:?}");
        }
    }

    #[test]
    fn each_design_has_its_own_bit_for_a_tlb_miss_and_its_own_meaning_of_a_code() {
        use crate::cpu::model::tests::check;
        let of = |design, raw| DataSource::of_record(design, 0, raw, false);
        let tlb_bit = |it| (0..16u8).find(|bit| of(it, 1 << bit).missed_tlb == Some(true));
        check("0 000 44444 444AA.. 000000 5666.", |it| tlb_bit(it).unwrap_or(0));
        check("0 011 00000 00000.. 000000 1000.", |it| of(it, 5).snoop == Hit);
        check("0 000 00001 11100.. 000000 0000.", |it| of(it, 8).level == L4);
        check("0 000 00000 01111.. 000000 1111.", |it| of(it, 0).blocked_by_data.is_some());
        check("0 000 00000 0000011 000000 00001", |it| of(it, 0x117).level == Io);
        for (design, model) in [(Microarch::Skylake, 0x55), (Microarch::GoldenCove, 0x8F)] {
            assert_eq!(DataSource::of_record(design, model, 9, false).level, PersistentMemory);
        }
    }

    #[test]
    fn each_code_says_what_the_other_caches_answered() {
        for (dialect, codes, snoop) in [
            (D::SandyBridge, &[1, 2, 3, 4, 0xE, 0xF][..], NotNeeded),
            (D::SandyBridge, &[6, 8, 0xA, 0xB], Hit),
            (D::Skylake, &[0xB], NotNeeded),
            (D::Crestmont, &[0xA, 0xB], NotNeeded),
            (D::LionCove, &[1, 2, 3, 5, 6, 8, 0x10, 0x11], NotNeeded),
            (D::LionCove, &[0xC], Forwarded),
        ] {
            assert!(
                codes.iter().all(|&it| access(dialect, it).source().snoop == snoop),
                "{codes:?}"
            );
        }
    }
}
