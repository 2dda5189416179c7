//! `pmu trap`.

use super::ending;
use super::program::Program;
use crate::messages::note;
use crate::{cpu, values};
use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use pmu_core::Ring;
use pmu_host::internal::{Finding, Severity, TrapOptions, trap_program};
use pmu_sim::trap::ApicMode;
use pmu_trace::{Frame, Record, Symbolizer, Thread, What};
use std::ops::RangeInclusive;
use std::process::ExitCode;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Level {
    #[value(name = "0")]
    Kernel,
    #[value(name = "3")]
    User,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Apic {
    Xapic,
    X2apic,
}

#[derive(clap::Args)]
#[command(after_help = "\
The program's RDMSR, WRMSR, RDPMC, CPUID, RDTSC, CLI and STI are answered, and each of its threads is
a CPU with a PMU and a local APIC. It steers the run with two more MSRs:
  0x504d5500    The ring in which its instructions count: 0 or 3
  0x504d5501    The signal that stands for a PMI
A PMI needs an unmasked LVT entry: write 0x400 to MSR 0x834. A #GP comes as SIGSEGV, and fails the
run with status 1 unless a handler recovers from it. So does a warning.

Examples:
  pmu trap --cpu skylake -- ./program
  pmu trap --ring 0 --signal PROF --skid 0-20 --msr 0x199=0x1000 -- ./program")]
pub(crate) struct Arguments {
    #[command(flatten)]
    cpu: cpu::Choice,
    /// The ring in which its instructions count at first
    #[arg(long, default_value = "3")]
    ring: Level,
    /// The signal that stands for a PMI at first, by name or number
    #[arg(long, default_value = "USR1", value_parser = signal)]
    signal: i32,
    /// Start the APIC in this mode, so that the other way to it faults. Without this, both work
    #[arg(long, value_name = "MODE", ignore_case = true)]
    apic: Option<Apic>,
    /// Add an MSR that holds what is written to it, and at first this value
    #[arg(long, value_name = "ADDR=VALUE", value_parser = added_msr)]
    msr: Vec<(u32, u64)>,
    /// The instructions that retire between an overflow and its PMI: a number, or a range such as 0-20
    #[arg(long, value_name = "N", default_value = "0", value_parser = values::skid)]
    skid: RangeInclusive<u32>,
    /// The seed from which each skid is drawn
    #[arg(long, value_name = "N", default_value = "0", value_parser = values::up_to::<u64, { u64::MAX }>)]
    seed: u64,
    /// Show warnings, but do not fail the run for them
    #[arg(long)]
    allow_warnings: bool,
    /// Follow the code even while nothing counts, so that the time stamp counts every instruction
    #[arg(long)]
    follow_all: bool,
    /// Single-step the code that is followed, and interpret none. That is slower, and gives the same counts
    #[arg(long)]
    step: bool,
    /// Show each #GP that the program recovers from, even if the run succeeds
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    program: Program,
}

fn signal(text: &str) -> Result<i32, &'static str> {
    let name = text.to_ascii_uppercase();
    let named = format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse::<Signal>();
    let number = named.map(|it| it as i32).or_else(|_| text.parse());
    let number = number.map_err(|_| "expected a signal, such as USR1, SIGPROF or 34")?;
    Some(number)
        .filter(|&it| TrapOptions::can_carry_pmis(it))
        .ok_or("expected a signal from 1 to 64 that can be caught, and that no instruction raises")
}

fn added_msr(text: &str) -> Result<(u32, u64), &'static str> {
    let numbers = text.split_once('=').and_then(|(address, value)| {
        Some((values::number(address)?.try_into().ok()?, values::number(value)?))
    });
    let numbers =
        numbers.ok_or("expected an address of 32 bits and a value, such as 0x199=0x1000")?;
    Some(numbers).filter(|it| TrapOptions::can_add_msr(it.0)).ok_or("that MSR is simulated already")
}

impl Arguments {
    fn options(&self) -> Result<TrapOptions> {
        let cpu = self.cpu.resolve()?;
        let has_x2apic = cpu.machine.cpuid(1, 0).ecx >> 21 & 1 == 1;
        let apic = match self.apic {
            Some(Apic::X2apic) if !has_x2apic => anyhow::bail!("{} has no x2APIC mode", cpu.name),
            Some(Apic::X2apic) => Some(ApicMode::X2Apic),
            Some(Apic::Xapic) => Some(ApicMode::XApic),
            None => None,
        };
        Ok(TrapOptions {
            machine: cpu.machine,
            ring: if matches!(self.ring, Level::User) { Ring::User } else { Ring::Kernel },
            signal: self.signal,
            apic,
            msrs: self.msr.iter().copied().collect(),
            skid: self.skid.clone(),
            seed: self.seed,
            follows_all: self.follow_all,
            interprets: !self.step,
        })
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let options = arguments.options()?;
    let (name, words) = arguments.program.words.split_first().context("no program was given")?;
    let (mut has_fault, mut has_warning, mut recovered) = (false, false, Vec::new());
    let mut symbolizer = Symbolizer::default().with_sources();
    let mut show = |finding: &Finding| {
        let kind = match finding.severity {
            Severity::Warning => "warning: ",
            Severity::Recovered => "recovered from ",
            Severity::Fault | Severity::Note => "",
        };
        note(format_args!("{}: {kind}{}", place_of(finding, &mut symbolizer), finding.text));
    };
    pmu_host::internal::outlive_programs();
    let outcome = trap_program(name, words, &options, &mut |finding| {
        has_fault |= finding.severity == Severity::Fault;
        has_warning |= finding.severity == Severity::Warning;
        match finding.severity {
            Severity::Recovered if !arguments.verbose => recovered.push(finding),
            _ => show(&finding),
        }
    })?;
    let has_failed = has_fault || has_warning && !arguments.allow_warnings;
    // A test framework's handler catches every SIGSEGV, and then reports a failure that has no reason.
    if has_failed || !outcome.status.success() {
        recovered.iter().for_each(show);
    }
    if outcome.had_to_follow_all && arguments.verbose {
        note(
            "this machine cannot make CPUID or RDPMC fault, so all code was followed, which is slow",
        );
    }
    if !outcome.killed.is_empty() {
        note(format_args!(
            "these processes outlived the program, and were killed: {:?}",
            outcome.killed
        ));
    }
    if !has_fault {
        ending::note_if_killed(name.display(), outcome.status);
    }
    Ok(if has_failed { ExitCode::FAILURE } else { ending::passed_on(outcome.status).into() })
}

/// The address, and what the file there tells of it. WRMSR is usually in a function of its own, so the caller
/// is named too.
fn place_of(finding: &Finding, symbolizer: &mut Symbolizer) -> String {
    let (ip, thread) = (finding.ip, Thread { pid: 1, tid: 1 });
    let Some(mapping) = &finding.mapping else { return format!("at {ip:#x}") };
    symbolizer.add(&Record::new(0, thread, What::Map(mapping.clone())));
    let location = symbolizer.locate(thread.pid, ip).clone();
    let Some(offset) = location.offset else {
        let in_file = ip - mapping.addresses.start + mapping.offset;
        return match mapping.path.file_name() {
            Some(file) => format!("at {ip:#x} in {}+{in_file:#x}", file.display()),
            None => format!("at {ip:#x}"),
        };
    };
    let mut frames = location.frames;
    if let Some(&(call, _)) = finding.calls.iter().find(|(_, target)| *target == ip - offset) {
        frames.extend_from_slice(&symbolizer.locate(thread.pid, call).frames);
    }
    let describe = |frame: &Frame| match frame.line() {
        Some(line) => format!("{} ({line})", frame.function),
        None => frame.function.to_string(),
    };
    format!("at {ip:#x} in {}", Vec::from_iter(frames.iter().map(describe)).join(", from "))
}
