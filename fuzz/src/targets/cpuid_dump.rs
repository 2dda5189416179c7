//! The input is a dump, or else a preset and changes to its CPUID, which are written as one.

use crate::bytes::Bytes;
use pmu_core::{Cpuid, Event, Options, Pmi, Pmu, Ring};
use pmu_sim::{Machine, Simulator};
use std::sync::Arc;

/// The leaves and subleaves that describe the PMU and the caches.
#[rustfmt::skip]
const LEAVES: [(u32, u32); 18] = [
    (0, 0), (1, 0), (4, 0), (4, 1), (4, 2), (4, 3), (7, 0), (7, 1), (0xA, 0), (0x14, 0), (0x14, 1),
    (0x15, 0), (0x16, 0), (0x1A, 0), (0x1C, 0), (0x23, 0), (0x23, 1), (0x23, 3),
];

pub(super) fn check(mut input: Bytes<'_>) {
    let [is_text] = input.flags();
    let text = if is_text { input.text() } else { edited(input) };
    let answers = |text: &str| {
        let machines = Machine::from_dump(text)?;
        Ok::<Vec<_>, pmu_sim::DumpError>(machines.iter().map(registers).collect())
    };
    assert_eq!(answers(&text.to_ascii_uppercase().replace('\n', "\r\n")), answers(&text));
    let Some(machine) = Machine::from_dump(&text).into_iter().flatten().last() else { return };
    for spelling in [raw, report] {
        assert_eq!(answers(&dump(registers(&machine), spelling)), Ok(vec![registers(&machine)]));
    }
    drive(machine);
}

/// The driver either declines the processor, or counts on it without a fault.
fn drive(machine: Machine) {
    let (cpu, pmu) = (Simulator::new(machine), Arc::new(Pmu::<_, 4, 16>::new()));
    cpu.connect(&pmu, |pmu, interrupt| _ = pmu.handle_pmi(interrupt.state));
    if pmu.init(cpu.clone(), Options::new().pmi(Pmi::Nmi)).is_ok()
        && let Ok(id) = pmu.open(Event::INSTRUCTIONS.user_only().period(1000))
    {
        cpu.run(2500, Ring::User);
        // It may know of an erratum that it cannot work around.
        assert_eq!(pmu.close(id).unwrap().count.exact().unwrap_or(2500), 2500);
    }
}

fn registers(machine: &Machine) -> [Cpuid; LEAVES.len()] {
    let highest = machine.cpuid(0, 0).eax;
    LEAVES
        .map(|(leaf, sub)| if leaf > highest { Cpuid::default() } else { machine.cpuid(leaf, sub) })
}

fn edited(mut input: Bytes<'_>) -> String {
    let mut all = registers(&Machine::preset(input.choice(Machine::PRESETS)).unwrap());
    while !input.0.is_empty() {
        let Cpuid { eax, ebx, ecx, edx } = &mut all[usize::from(input.byte()) % LEAVES.len()];
        let flipped = input.number(4) as u32;
        *[eax, ebx, ecx, edx][usize::from(input.byte() % 4)] ^= flipped;
    }
    dump(all, raw)
}

fn dump(all: [Cpuid; LEAVES.len()], spelling: fn((u32, u32), Cpuid) -> String) -> String {
    LEAVES.into_iter().zip(all).map(|(leaf, registers)| spelling(leaf, registers)).collect()
}

fn raw((leaf, subleaf): (u32, u32), Cpuid { eax, ebx, ecx, edx }: Cpuid) -> String {
    let registers = format!("eax={eax:#010x} ebx={ebx:#010x} ecx={ecx:#010x} edx={edx:#010x}");
    format!("   {leaf:#010x} {subleaf:#04x}: {registers}\n")
}

fn report((leaf, subleaf): (u32, u32), Cpuid { eax, ebx, ecx, edx }: Cpuid) -> String {
    format!("CPUID {leaf:08X}: {eax:08X}-{ebx:08X}-{ecx:08X}-{edx:08X} [SL {subleaf:02X}]\n")
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let all = registers(&Machine::preset("sapphirerapids").unwrap());
    let msrs = "MSR 000001A0: 0000-0000-0085-0089\nMSR 00000345: 0000-0000-0001-F4BF\n";
    let texts =
        [dump(all, raw), dump(all, report) + msrs].map(|it| format!("\x01CPU:\n{it}").into());
    (0..Machine::PRESETS.len() as u8).map(|it| vec![0, it, 8, 0, 0, 0, 0, 0]).chain(texts).collect()
}
