//! `pmu info`.

use crate::cpu::{self, Cpu};
use crate::messages::printable;
use crate::output;
use anyhow::Result;
use pmu_core::builtin::{self, Kind};
use pmu_core::{Capabilities, CounterSet, Event, NoPmu};
use pmu_sim::Simulator;
use serde_json::{Value, json};
use std::io::Write;
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  pmu info
  pmu info --cpu sapphirerapids --json
  cpuid -1 -r > server.txt && pmu info --cpu server.txt")]
#[command(mut_arg("cpu", |it| it.default_value(cpu::THIS_MACHINE)))]
pub(crate) struct Arguments {
    #[command(flatten)]
    cpu: cpu::Choice,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Having no PMU is an answer, and so no failure.
pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let cpu = arguments.cpu.resolve()?;
    // A process cannot read MSRs, so even this machine's are the simulator's.
    let found = Capabilities::discover(&Simulator::new(cpu.machine.clone()));
    let report = if arguments.json {
        format!("{:#}\n", as_json(&cpu, &found))
    } else {
        as_text(&cpu, &found)
    };
    output::stdout().write_all(report.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn as_json(cpu: &Cpu, found: &Result<Capabilities, NoPmu>) -> Value {
    let cpuid = cpu.cpuid();
    let driver = found.as_ref().ok().map(|found| {
        json!({
            "microarch": format!("{:?}", found.microarch),
            "gp_count": found.counters.general().count_ones(),
            "gp_width": found.general_width,
            "gp_mask": found.counters.general(),
            "fixed_count": found.counters.fixed().count_ones(),
            "fixed_width": found.fixed_width,
            "fixed_mask": found.counters.fixed(),
            "firmware_gp_mask": found.held_by_firmware.general(),
            "firmware_fixed_mask": found.held_by_firmware.fixed(),
            "full_width_writes": u8::from(found.full_width_writes),
            "metrics": found.metrics,
            "events": events(found),
        })
    });
    json!({
        "vendor": cpu.vendor(),
        "family": cpuid.family,
        "model": cpuid.model,
        "stepping": cpuid.stepping,
        "perfmon_version": cpuid.perfmon_version,
        "gp_count": cpuid.general_mask.count_ones(),
        "gp_width": cpuid.general_width,
        "fixed_count": cpuid.fixed_mask.count_ones(),
        "fixed_width": cpuid.fixed_width,
        "gp_mask": cpuid.general_mask,
        "fixed_mask": cpuid.fixed_mask,
        "arch_lbr": u8::from(cpuid.architectural_lbr),
        "pt": u8::from(cpuid.processor_trace),
        "pt_addr_ranges": cpuid.trace_address_ranges,
        "core_type": cpuid.core_type,
        "hybrid": u8::from(cpuid.hybrid),
        "hypervisor": u8::from(cpuid.hypervisor),
        "pdcm": u8::from(cpuid.pdcm),
        "ds": u8::from(cpuid.debug_store),
        "driver": driver,
        "no_pmu": found.as_ref().err().map(NoPmu::to_string),
    })
}

fn as_text(cpu: &Cpu, found: &Result<Capabilities, NoPmu>) -> String {
    let cpuid = cpu.cpuid();
    let yes_or_no = |yes: bool| if yes { "yes" } else { "no" }.to_owned();
    let mut lines = vec![(
        "Processor",
        format!(
            "{}, family {}, model {:#x}, stepping {}",
            printable(&cpu.vendor()),
            cpuid.family,
            cpuid.model,
            cpuid.stepping
        ),
    )];
    if cpu.one_of > 1 {
        lines.push(("Dump", format!("has {} processors; choose one with --cpu-index", cpu.one_of)));
    }
    lines.push(("Hypervisor", yes_or_no(cpuid.hypervisor)));
    match found {
        Err(why) => lines.push(("No usable PMU", why.to_string())),
        Ok(found) => {
            let hybrid = if cpuid.hybrid { ", in a hybrid part" } else { "" };
            let general =
                counters(found.counters.general(), found.general_width, cpuid.general_mask);
            let fixed = counters(found.counters.fixed(), found.fixed_width, cpuid.fixed_mask);
            lines.extend([
                ("Core", format!("{:?}{hybrid}", found.microarch)),
                ("Perfmon version", cpuid.perfmon_version.to_string()),
                ("General counters", general),
                ("Fixed counters", fixed),
            ]);
            if found.held_by_firmware != CounterSet::EMPTY {
                lines.push(("Held by firmware", found.held_by_firmware.to_string()));
            }
            let trace = format!("yes, with {} address ranges", cpuid.trace_address_ranges);
            lines.extend([
                ("Events", events(found).join(" ")),
                ("Full-width writes", yes_or_no(found.full_width_writes) + " *"),
                ("Top-down metrics", format!("{} *", found.metrics)),
                ("Debug store", yes_or_no(cpuid.debug_store)),
                ("Architectural LBR", yes_or_no(cpuid.architectural_lbr)),
                ("Processor trace", if cpuid.processor_trace { trace } else { yes_or_no(false) }),
            ]);
        }
    }
    let footnote = "\n* CPUID does not say, so this is the simulator's IA32_PERF_CAPABILITIES for the model.\n";
    let table: String =
        lines.iter().map(|(name, value)| format!("{:19}{value}\n", format!("{name}:"))).collect();
    table + if found.is_ok() { footnote } else { "" }
}

fn counters(present: u32, width: u8, enumerated: u32) -> String {
    let numbers: Vec<String> =
        (0..32).filter(|n| present >> n & 1 == 1).map(|n| n.to_string()).collect();
    let mut text =
        if present == 0 { "none".into() } else { format!("{} of {width} bits", numbers.len()) };
    if present & present.wrapping_add(1) != 0 {
        text += &format!(", numbered {}", numbers.join(" "));
    }
    if present != enumerated {
        text += &format!(" (CPUID says {})", enumerated.count_ones());
    }
    text
}

/// The architectural events that the processor can count.
fn events(on: &Capabilities) -> Vec<&'static str> {
    let architectural = builtin::all().filter(|builtin| builtin.kind == Kind::Architectural);
    architectural
        .filter(|builtin| Event::named(builtin.event).encoding(on).is_ok())
        .map(|builtin| builtin.event.name())
        .collect()
}
