//! What the user is told: the script of accesses, and the reason for each fault and warning.

use super::{GuestError, PmuAccess};
use pmu_sim::Simulator;
use std::collections::HashSet;
use std::fmt;
use std::io::Write;

/// A guest can make any number of different mistakes, so the notes need a limit.
const MOST_NOTES: usize = 1000;
/// The bits of IA32_PERFEVTSEL that choose an event: its number, and both unit masks.
const EVENT_BITS: u64 = 0xFF00_0000_FFFF;

/// Where a run's findings go.
pub struct Observer<'a> {
    /// Gets the accesses to the PMU, in the form that [`pmu_sim::internal::script`] reads. Those of any
    /// CPU but the first are comments. It stays empty only if QEMU ends before the boot.
    pub script: Option<&'a mut dyn Write>,
    /// Is told of each fault and each warning, once.
    pub note: &'a mut dyn FnMut(&str),
    /// Gives the name of the event that a CPU selects with a value of IA32_PERFEVTSEL, if it has one.
    pub name_of_event: &'a dyn Fn(u32, u64) -> Option<String>,
}

pub(crate) struct AccessLog<'a> {
    observer: Observer<'a>,
    noted: HashSet<String>,
    unmodelled: HashSet<u64>,
    /// The kernel's and the user's instructions on the first CPU that the script has so far.
    scripted: [u64; 2],
    pub(crate) has_several_cpus: bool,
    pub(crate) has_accesses: bool,
}

impl<'a> AccessLog<'a> {
    pub(crate) fn new(observer: Observer<'a>) -> Self {
        let (noted, unmodelled) = Default::default();
        Self {
            observer,
            noted,
            unmodelled,
            scripted: [0; 2],
            has_several_cpus: false,
            has_accesses: false,
        }
    }

    /// The machine has been reset, and so has new simulators.
    pub(crate) fn boot(&mut self) -> Result<(), GuestError> {
        self.scripted = [0; 2];
        self.write(format_args!("# the machine boots"))
    }

    /// Logs the instruction at `ip`, after the instructions that were counted before it.
    pub(crate) fn access(
        &mut self,
        cpu: u32,
        simulator: &Simulator,
        ip: u64,
        access: PmuAccess,
        result: &Result<Option<u64>, String>,
    ) -> Result<(), GuestError> {
        self.has_accesses = true;
        let command = fmt::from_fn(|f| match access {
            PmuAccess::Rdmsr(msr) => write!(f, "rdmsr {msr:#x}"),
            PmuAccess::Wrmsr(msr, value) => write!(f, "wrmsr {msr:#x} {value:#x}"),
            PmuAccess::Rdpmc(index) => write!(f, "rdpmc {index:#x}"),
        });
        match result {
            Ok(None) => {
                self.note_unmodelled_events(cpu, simulator, ip);
                self.line(cpu, simulator, format_args!("{command}"))
            }
            Ok(Some(value)) => self.line(cpu, simulator, format_args!("{command}  # {value:#x}")),
            Err(fault) => {
                self.note_once(cpu, Some(ip), format!("#GP for `{command}`: {fault}"));
                self.line(cpu, simulator, format_args!("{command}  # #GP {fault}"))
            }
        }
    }

    fn note_unmodelled_events(&mut self, cpu: u32, simulator: &Simulator, ip: u64) {
        for selector in simulator.unmodelled_events() {
            let code = selector & EVENT_BITS;
            if self.unmodelled.len() < MOST_NOTES && self.unmodelled.insert(code) {
                let name = (self.observer.name_of_event)(cpu, selector);
                let name =
                    name.map_or(format!("r{code:04x}"), |name| format!("{name} (r{code:04x})"));
                self.warn(
                    cpu,
                    Some(ip),
                    format_args!("{name} is not modelled, and counts nothing"),
                );
            }
        }
    }

    pub(crate) fn comment(
        &mut self,
        cpu: u32,
        simulator: &Simulator,
        text: fmt::Arguments<'_>,
    ) -> Result<(), GuestError> {
        self.line(cpu, simulator, format_args!("# {text}"))
    }

    /// Passes on what the simulator has warned of, by the time that the CPU has reached `ip`.
    pub(crate) fn warnings(&mut self, cpu: u32, simulator: &Simulator, ip: u64) {
        for warning in simulator.take_warnings() {
            self.warn(cpu, Some(ip), warning);
        }
    }

    pub(crate) fn warn(&mut self, cpu: u32, ip: Option<u64>, warning: impl fmt::Display) {
        self.note_once(cpu, ip, format!("warning: {warning}"));
    }

    pub(crate) fn note(&mut self, text: &str) {
        (self.observer.note)(text);
    }

    fn note_once(&mut self, cpu: u32, ip: Option<u64>, text: String) {
        if self.noted.len() < MOST_NOTES && !self.noted.contains(&text) {
            let which = if self.has_several_cpus { format!(" CPU {cpu}") } else { String::new() };
            let place = ip.map_or(String::new(), |ip| format!(" at {ip:#x}"));
            self.note(&format!("guest{which}{place}: {text}"));
            self.noted.insert(text);
            if self.noted.len() == MOST_NOTES {
                self.note("further faults and warnings are not shown");
            }
        }
    }

    fn line(
        &mut self,
        cpu: u32,
        simulator: &Simulator,
        line: fmt::Arguments<'_>,
    ) -> Result<(), GuestError> {
        if self.observer.script.is_none() {
            return Ok(());
        } else if cpu != 0 {
            return self.write(format_args!("# CPU {cpu}: {line}"));
        }
        let truth = simulator.truth();
        let retired = [truth.kernel.instructions, truth.user.instructions];
        let scripted = std::mem::replace(&mut self.scripted, retired);
        for (index, ring) in ["kernel", "user"].into_iter().enumerate() {
            if let count @ 1.. = retired[index] - scripted[index] {
                self.write(format_args!("run {count} {ring}"))?;
            }
        }
        self.write(line)
    }

    fn write(&mut self, line: fmt::Arguments<'_>) -> Result<(), GuestError> {
        let Some(script) = &mut self.observer.script else { return Ok(()) };
        writeln!(script, "{line}").map_err(GuestError::Script)
    }
}
