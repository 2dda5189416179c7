//! The saved form of a guest's PMU, which `docs/vpmu.md` specifies.
//!
//! It is a list of 64-bit words. One function walks the state in their order, both to save it and to
//! restore it, so the two cannot come to differ.

use super::Vpmu;
use super::address::Register;
use super::registers::Registers;
use crate::cpu::model::Microarch::{self, *};
use crate::driver::{Driver, Storage};
use crate::hw::counter::CounterSet;
use crate::hw::hardware::Hardware;
use crate::vpmu::policy::{ADDRESSABLE, Mode, NEWEST_VERSION, Policy};
use crate::vpmu::policy::{BadState, VpmuError};

const MAGIC: [u8; 8] = *b"PMUGUEST";
const FORMAT: u32 = 1;
const HEADER_BYTES: usize = 16;
const CHECKSUM_BYTES: usize = 4;
const WORDS: usize = 210;
const CHECKSUM: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISO_HDLC);

/// Defines `DESIGNS`, and fails to compile if a design is missing from it.
macro_rules! designs {
    ($($design:ident),* $(,)?) => {
        const DESIGNS: &[Microarch] = &[$($design),*];
        const _: fn(Microarch) = |design| match design { $($design)|* => {} };
    };
}

// The designs by their numbers in the format. New ones go at the end.
designs! {
    Unknown, Core2, Nehalem, Westmere, SandyBridge, IvyBridge, Haswell, Broadwell, Skylake, IceLake,
    GoldenCove, RedwoodCove, LionCove, CougarCove, CoyoteCove, Bonnell, Silvermont, KnightsLanding,
    Goldmont, GoldmontPlus, Tremont, Gracemont, Crestmont, Skymont, Darkmont, ArcticWolf,
    PantherCove,
}

/// A guest's PMU as bytes, from [`Vpmu::save`]. Every later release will restore them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SavedVpmu([u8; HEADER_BYTES + 8 * WORDS + CHECKSUM_BYTES]);

impl core::ops::Deref for SavedVpmu {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Vpmu {
    /// The guest's policy and registers, with any PMI that has yet to be taken. Call it on the CPU
    /// that last ran the guest, or after an [`unload`](Self::unload) on any.
    pub fn save<H: Hardware, S: Storage + ?Sized>(
        &mut self,
        pmu: &Driver<H, S>,
    ) -> Result<SavedVpmu, VpmuError> {
        self.unload(pmu)?;
        Ok(encode(self.policy, self.registers.clone()))
    }

    /// A guest's PMU as it was saved, unless the bytes are damaged, are in a newer format, or promise
    /// more than the CPU of `pmu` has.
    pub fn restore<H: Hardware, S: Storage + ?Sized>(
        pmu: &Driver<H, S>,
        bytes: &[u8],
    ) -> Result<Self, VpmuError> {
        let mut words = open(bytes)?.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        // Every field is overwritten.
        let mut vpmu = Self::new(pmu.offer()?);
        walk(&mut vpmu.policy, &mut vpmu.registers, &mut |word| *word = words.next().unwrap_or(0))?;
        // A number that does not fit its field comes out as another.
        if *encode(vpmu.policy, vpmu.registers.clone()) != *bytes || !vpmu.policy.is_possible() {
            return Err(BadState::Impossible.into());
        }
        vpmu.policy.check(pmu)?;
        vpmu.check_registers()?;
        Ok(vpmu)
    }

    /// The bytes may come from anywhere, so no register may hold what the guest could not write.
    fn check_registers(&self) -> Result<(), BadState> {
        let Self { policy, registers, .. } = self;
        let mut rebuilt = Registers::after_reset(policy);
        for (address, register) in Self::msrs().filter_map(|it| Some((it, policy.register(it)?))) {
            let (register, value) = match register {
                // These show other registers. Entries are put right as they are loaded.
                Register::Narrow(_) | Register::InUse | Register::Capabilities => continue,
                Register::LbrEntry(..) | Register::LbrDepth => continue,
                Register::Status => (Register::StatusSet, registers.status),
                _ => (register, registers.read(register, policy)),
            };
            rebuilt.write(register, value, policy).map_err(|_| BadState::Register(address))?;
        }
        // What the guest cannot read must be as a guest could have left it.
        if policy.version < 2 {
            rebuilt.status = registers.status & policy.counters.global_bits();
        }
        (rebuilt.branches.entries, rebuilt.has_pmi) =
            (registers.branches.entries, registers.has_pmi);
        rebuilt.lvt = registers.lvt & crate::hw::msr::lvt::WRITABLE;
        if rebuilt == *registers { Ok(()) } else { Err(BadState::Impossible) }
    }
}

impl Policy {
    /// Whether narrowing some processor's offer could give it.
    fn is_possible(&self) -> bool {
        let general = self.counters.general();
        (1..=NEWEST_VERSION).contains(&self.version)
            && general != 0
            && general.trailing_ones() == general.count_ones()
            && self.counters.without(ADDRESSABLE).is_empty()
            && self.tidied() == *self
    }
}

fn encode(mut policy: Policy, mut registers: Registers) -> SavedVpmu {
    let mut saved = SavedVpmu([0; _]);
    let length = saved.len() as u64;
    if let Some((contents, checksum)) = saved.0.split_last_chunk_mut::<CHECKSUM_BYTES>() {
        let mut words = contents.as_chunks_mut().0.iter_mut();
        let mut put = |word: &mut u64| {
            if let Some(to) = words.next() {
                *to = word.to_le_bytes();
            }
        };
        put(&mut u64::from_le_bytes(MAGIC));
        put(&mut (length << 32 | u64::from(FORMAT)));
        // Only a restore can come upon a number that it does not know.
        _ = walk(&mut policy, &mut registers, &mut put);
        *checksum = CHECKSUM.checksum(contents).to_le_bytes();
    }
    saved
}

/// Checks the header and the checksum, which every format will have, and returns what they enclose.
fn open(bytes: &[u8]) -> Result<&[u8], BadState> {
    let found = bytes.len();
    if !bytes.iter().zip(MAGIC).all(|(byte, magic)| *byte == magic) {
        return Err(BadState::NotAState);
    }
    let too_short = BadState::Length { found, stated: size_of::<SavedVpmu>() };
    let (contents, checksum) = bytes.split_last_chunk().ok_or(too_short)?;
    let (header, words) = contents.split_first_chunk::<HEADER_BYTES>().ok_or(too_short)?;
    let header = u128::from_le_bytes(*header);
    let (format, stated) = ((header >> 64) as u32, (header >> 96) as usize);
    match format {
        _ if stated != found => Err(BadState::Length { found, stated }),
        _ if CHECKSUM.checksum(contents) != u32::from_le_bytes(*checksum) => {
            Err(BadState::Checksum)
        }
        FORMAT if found == size_of::<SavedVpmu>() => Ok(words),
        0 | FORMAT => Err(BadState::Impossible),
        newer => Err(BadState::Newer(newer)),
    }
}

/// Shows each word to a function that may replace it.
struct Walker<'a>(&'a mut dyn FnMut(&mut u64));

impl Walker<'_> {
    fn field<T: Copy + Into<u64> + TryFrom<u64>>(&mut self, field: &mut T) {
        let mut word = (*field).into();
        self.0(&mut word);
        *field = T::try_from(word).unwrap_or(*field);
    }

    fn flag(&mut self, flag: bool) -> bool {
        self.number(flag.into()) == 1
    }

    fn number(&mut self, mut number: u64) -> u64 {
        self.0(&mut number);
        number
    }
}

fn walk(
    policy: &mut Policy,
    registers: &mut Registers,
    visit: &mut dyn FnMut(&mut u64),
) -> Result<(), BadState> {
    let mut walker = Walker(visit);
    walk_policy(policy, &mut walker)?;
    let Registers { values, selects, extras, branches, lvt, has_pmi, .. } = registers;
    for counter in ADDRESSABLE.iter() {
        values.set(counter, walker.number(values.get(counter)));
    }
    for counter in ADDRESSABLE.iter().filter(|counter| !counter.is_fixed()) {
        selects.set(counter, walker.number(selects.get(counter)));
    }
    walker.field(lvt);
    *has_pmi = walker.flag(*has_pmi);
    let rest = [
        &mut registers.fixed_control,
        &mut registers.control,
        &mut registers.status,
        &mut registers.debugctl,
        &mut registers.metrics,
        &mut registers.force_abort,
        &mut branches.control,
        &mut branches.top,
    ];
    let entries = branches.entries.as_flattened_mut();
    for word in rest.into_iter().chain(extras).chain(entries) {
        walker.field(word);
    }
    Ok(())
}

fn walk_policy(policy: &mut Policy, walker: &mut Walker<'_>) -> Result<(), BadState> {
    let passes_through = walker.flag(policy.mode == Mode::PassThrough);
    policy.mode = if passes_through { Mode::PassThrough } else { Mode::Emulated };
    walker.field(&mut policy.version);
    let counters = walker.number(policy.counters.global_bits());
    policy.counters = CounterSet::new(counters as u32, (counters >> 32) as u32);
    for field in [&mut policy.general_width, &mut policy.fixed_width, &mut policy.metrics] {
        walker.field(field);
    }
    walker.field(&mut policy.select_bits);
    walker.field(&mut policy.debug_bits);
    policy.has_force_abort = walker.flag(policy.has_force_abort);

    let events = &mut policy.events;
    let design = DESIGNS.iter().position(|design| *design == events.design).unwrap_or(0);
    let design = walker.number(design as u64);
    let known = usize::try_from(design).ok().and_then(|number| DESIGNS.get(number));
    events.design = *known.ok_or(BadState::UnknownDesign(design))?;
    walker.field(&mut events.architectural);
    let (is_listed, mut codes) =
        (walker.flag(events.codes.is_some()), events.codes.unwrap_or([0; _]));
    for code in codes.iter_mut() {
        walker.field(code);
    }
    events.codes = is_listed.then_some(codes);
    for (address, bits) in &mut events.extra_registers {
        walker.field(address);
        walker.field(bits);
    }

    let mut lbr = policy.lbr.unwrap_or_default();
    for field in [&mut lbr.depth, &mut lbr.format, &mut lbr.address_bits] {
        walker.field(field);
    }
    lbr.marks_transactions = walker.flag(lbr.marks_transactions);
    for base in lbr.bases.iter_mut() {
        walker.field(base);
    }
    walker.field(&mut lbr.control_bits);
    walker.field(&mut lbr.leaf_bits);
    policy.lbr = (lbr.depth != 0).then_some(lbr);
    Ok(())
}
