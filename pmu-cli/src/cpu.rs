//! Choosing a processor.

use crate::files;
use crate::messages::name_of;
use crate::values::Suggesting;
use anyhow::{Context, Result, anyhow, bail};
use clap::builder::PathBufValueParser;
use pmu_core::Enumeration;
use pmu_sim::Machine;
use std::path::{Path, PathBuf};

/// What is simulated unless the user says otherwise. It is fixed, so that counts do not depend on
/// the machine.
const USUAL: &str = "icelake";
pub(crate) const THIS_MACHINE: &str = "host";

#[derive(Clone, clap::Args)]
pub(crate) struct Choice {
    #[arg(long, default_value = USUAL, hide_possible_values = true, help = format!(
        "The processor: the file of a CPUID dump (`cpuid -1 -r`, or an AIDA64 report), \
         `{THIS_MACHINE}`, or one of {}",
        Machine::PRESETS.join(", ")
    ))]
    #[arg(value_parser = Suggesting(PathBufValueParser::new(), names()))]
    cpu: PathBuf,
    /// The logical processor of a dump that has several, from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    cpu_index: usize,
}

fn names() -> Vec<&'static str> {
    [&[THIS_MACHINE], Machine::PRESETS].concat()
}

pub(crate) struct Cpu {
    pub(crate) name: String,
    pub(crate) machine: Machine,
    /// The number of logical processors in its dump.
    pub(crate) one_of: usize,
}

impl Choice {
    /// The choice that `--cpu` and `--cpu-index` would make.
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    pub(crate) fn new(cpu: PathBuf, cpu_index: usize) -> Self {
        Self { cpu, cpu_index }
    }

    pub(crate) fn index(&self) -> usize {
        self.cpu_index
    }

    /// The dump, if that is what was chosen.
    pub(crate) fn file(&self) -> Option<&Path> {
        let is_named = names().iter().any(|name| self.cpu.as_os_str().eq_ignore_ascii_case(name));
        (!is_named).then_some(&self.cpu)
    }

    pub(crate) fn resolve(&self) -> Result<Cpu> {
        let choice = &*self.cpu;
        let name = name_of(choice);
        let machines = match Machine::preset(&name) {
            Some(preset) => vec![preset],
            None if name.eq_ignore_ascii_case(THIS_MACHINE) => vec![this_machine()?],
            None if choice != "-" && !choice.exists() => {
                bail!(
                    "{name} is neither a file nor a preset; the presets are {}",
                    Machine::PRESETS.join(", ")
                )
            }
            None => read_dump(choice).with_context(|| name.clone())?,
        };
        let one_of = machines.len();
        let machine = machines.into_iter().nth(self.cpu_index);
        let machine = machine.ok_or_else(|| {
            anyhow!("{name} has no processor {}; its last is {}", self.cpu_index, one_of - 1)
        })?;
        Ok(Cpu { name, machine, one_of })
    }
}

impl Cpu {
    pub(crate) fn cpuid(&self) -> Enumeration {
        Enumeration::read(&|leaf, subleaf| self.machine.cpuid(leaf, subleaf))
    }

    pub(crate) fn vendor(&self) -> String {
        String::from_utf8_lossy(&self.cpuid().vendor()).into_owned()
    }
}

fn read_dump(path: &Path) -> Result<Vec<Machine>> {
    Ok(Machine::from_dump(&files::read_text(path)?)?)
}

#[cfg(target_arch = "x86_64")]
fn this_machine() -> Result<Machine> {
    use std::arch::x86_64::{__cpuid_count, CpuidResult};
    Ok(Machine::from_cpuid(|leaf, subleaf| {
        let CpuidResult { eax, ebx, ecx, edx } = __cpuid_count(leaf, subleaf);
        pmu_core::Cpuid { eax, ebx, ecx, edx }
    }))
}

#[cfg(not(target_arch = "x86_64"))]
fn this_machine() -> Result<Machine> {
    bail!(
        "only an x86-64 machine can describe itself, and this is {}; give --cpu a CPUID dump, or \
         one of {}",
        std::env::consts::ARCH,
        Machine::PRESETS.join(", ")
    )
}
