//! The input is a preset and a script, or else accesses and runs, which are written as one.

use crate::bytes::Bytes;
use pmu_sim::internal::script;
use pmu_sim::{Machine, Simulator};

pub(super) fn check(mut input: Bytes<'_>) {
    let (machine, [is_text]) = (Machine::preset(input.choice(Machine::PRESETS)), input.flags());
    let text = if is_text { input.text() } else { written(input) };
    let parsed = script::parse(&text);
    assert_eq!(script::parse(&text.to_ascii_uppercase().replace('\n', "\r\n")), parsed);
    let simulator = Simulator::new(machine.unwrap());
    match parsed {
        Ok(commands) => commands.iter().map(|it| it.run(&simulator)).for_each(|answer| {
            assert!(["ok ", "0x", "#GP "].iter().any(|it| answer.starts_with(it)), "{answer}");
            assert!(!answer.contains(char::is_control), "{answer:?}");
        }),
        Err(error) => {
            let message = error.to_string();
            assert!(is_text, "{message}");
            assert!(message.len() < 600 && !message.contains(char::is_control), "{message:?}");
        }
    }
}

fn written(mut input: Bytes<'_>) -> String {
    let line = |input: &mut Bytes<'_>| match input.byte() % 8 {
        0 => format!("rdmsr {}\n", input.number(2)),
        1 => format!("rdpmc {:#x}\n", input.number(4)),
        2 => {
            format!("run {} {}\n", input.number(8), input.choice(&["user", "kernel"]))
        }
        _ => format!("wrmsr {:#x}, {:#x}\n", input.number(2), input.number(8)),
    };
    std::iter::from_fn(|| (!input.0.is_empty()).then(|| line(&mut input))).collect()
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let text =
        "# Count\nwrmsr 0x186, 0x53_00c0\nrun 5 kernel\nrun 9\nrdmsr 193\nrdpmc 0x40000000\n";
    let writes: [(u16, u64); 10] = [
        (0x834, 0x400),
        (0xC1, 0xFFFF_FF00),
        (0x186, 0x53_00C0),
        (0x38D, 0xB),
        (0x38F, 0x1_0000_0001),
        (0x1D9, 0x1001),
        (0x600, 0x1000),
        (0x3F1, 1),
        (0x560, 0x1000),
        (0x570, 0x200D),
    ];
    let write =
        |(msr, value): (u16, u64)| [&[3], &msr.to_le_bytes()[..], &value.to_le_bytes()].concat();
    let actions =
        [writes.map(write).concat(), vec![2, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0x8E, 3]].concat();
    let presets = (0..Machine::PRESETS.len() as u8).map(|it| [&[it, 0], &actions[..]].concat());
    presets.chain([[&[2, 1], text.as_bytes()].concat()]).collect()
}
