//! Which processor this is, as a dump that `pmu` reads back.
//!
//! The simulator is built from that text and nothing else, so a report holds all that is needed to
//! repeat the simulator's half of it.

use crate::{Subject, msr};
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use pmu_core::{Cpuid, Enumeration};
use pmu_sim::Machine;

const EXTENDED: u32 = 0x8000_0000;
const BRAND: [u32; 3] = [EXTENDED + 2, EXTENDED + 3, EXTENDED + 4];

/// The leaves that bear on the PMU, and how many subleaves. None holds a serial number.
const LEAVES: [(u32, u32); 13] = [
    (0, 1),
    (1, 1),
    (4, 4),
    (7, 2),
    (0xA, 1),
    (0x14, 2),
    (0x15, 1),
    (0x16, 1),
    (0x1A, 1),
    (0x1C, 1),
    (0x23, 6),
    (EXTENDED, 1),
    (EXTENDED + 8, 1),
];

pub(crate) struct Identity {
    pub(crate) cpuid: Enumeration,
    brand: String,
    leaves: String,
    msrs: Vec<(u32, u64)>,
}

impl Identity {
    pub(crate) fn of(subject: &dyn Subject) -> Self {
        let exists = |leaf: u32| leaf <= subject.cpuid(leaf & EXTENDED, 0).eax;
        let mut leaves = String::new();
        for (leaf, subleaves) in LEAVES.into_iter().filter(|(leaf, _)| exists(*leaf)) {
            for subleaf in 0..subleaves {
                let answer @ Cpuid { eax, ebx, ecx, edx } = subject.cpuid(leaf, subleaf);
                if leaf <= 1 || answer != Cpuid::default() {
                    let registers = format!("{eax:08X}-{ebx:08X}-{ecx:08X}-{edx:08X}");
                    leaves += &format!("CPUID {leaf:08X}: {registers} [SL {subleaf:02X}]\n");
                }
            }
        }
        let brand = BRAND.into_iter().filter(|leaf| exists(*leaf)).flat_map(|leaf| {
            let Cpuid { eax, ebx, ecx, edx } = subject.cpuid(leaf, 0);
            [eax, ebx, ecx, edx].into_iter().flat_map(u32::to_le_bytes)
        });
        let cpuid = Enumeration::read(&|leaf, subleaf| subject.cpuid(leaf, subleaf));
        let is_intel = cpuid.vendor() == *b"GenuineIntel";
        let msrs = [msr::MICROCODE, msr::MISC_ENABLE, msr::CAPABILITIES]
            .into_iter()
            .filter(|&msr| is_intel && (cpuid.pdcm || msr != msr::CAPABILITIES))
            .filter_map(|msr| Some((msr, subject.rdmsr(msr).ok()?)))
            .collect();
        Self { cpuid, brand: printable(brand), leaves, msrs }
    }

    /// Two lines for a reader.
    pub(crate) fn description(&self) -> String {
        let Enumeration { family, model, stepping, perfmon_version, .. } = self.cpuid;
        let name =
            if self.brand.is_empty() { &printable(self.cpuid.vendor()) } else { &self.brand };
        let microcode = self.msrs.iter().find(|(msr, _)| *msr == msr::MICROCODE);
        let microcode = microcode.map_or("unknown".into(), |(_, it)| format!("{:#x}", it >> 32));
        let core = match self.cpuid.core_type {
            0x20 if self.cpuid.hybrid => ", an E-core",
            0x40 if self.cpuid.hybrid => ", a P-core",
            _ => "",
        };
        let place = if self.cpuid.hypervisor { "under a hypervisor" } else { "on bare metal" };
        format!(
            "Processor: {name}{core}, {place}\nFamily {family}, model {model:#x}, stepping \
             {stepping}, microcode {microcode}, perfmon version {perfmon_version}\n"
        )
    }

    pub(crate) fn dump(&self) -> String {
        self.dump_without(None)
    }

    fn dump_without(&self, left_out: Option<u32>) -> String {
        let line = |&(msr, value): &(u32, u64)| {
            let quarters = [48, 32, 16, 0].map(|shift| format!("{:04X}", (value >> shift) as u16));
            format!("MSR {msr:08X}: {}\n", quarters.join("-"))
        };
        let msrs = self.msrs.iter().filter(|(msr, _)| Some(*msr) != left_out);
        self.leaves.clone() + &msrs.map(line).collect::<String>()
    }

    pub(crate) fn machine(&self) -> Machine {
        machine_of(&self.dump())
    }

    /// The machine as the simulator takes it to be when it has only CPUID.
    pub(crate) fn guessed_machine(&self) -> Machine {
        machine_of(&self.dump_without(Some(msr::CAPABILITIES)))
    }
}

fn machine_of(dump: &str) -> Machine {
    Machine::from_dump(dump).expect("every x86-64 processor has leaves 0 and 1").swap_remove(0)
}

/// A hypervisor can put any bytes in a name.
fn printable(bytes: impl IntoIterator<Item = u8>) -> String {
    let shown = |byte: u8| if byte.is_ascii_graphic() { char::from(byte) } else { ' ' };
    let text: String = bytes.into_iter().map(shown).collect();
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
