//! What the user is told: the script of accesses, and the reason for each fault and warning.

use super::GuestError;
use pmu_qemu::system::Cause;
use pmu_sim::Simulator;
use std::collections::HashSet;
use std::fmt;
use std::io::Write;

/// A guest can make any number of different mistakes, so the notes need a limit.
const MOST_NOTES: usize = 1000;

pub(crate) struct AccessLog<'a> {
    script: &'a mut dyn Write,
    note: &'a mut dyn FnMut(&str),
    noted: HashSet<String>,
    /// The kernel's and the user's instructions that the script has so far.
    scripted: [u64; 2],
}

impl<'a> AccessLog<'a> {
    pub(crate) fn new(script: &'a mut dyn Write, note: &'a mut dyn FnMut(&str)) -> Self {
        Self { script, note, noted: HashSet::new(), scripted: [0; 2] }
    }

    /// Logs the instruction at `ip`, after the instructions that were counted before it.
    pub(crate) fn access(
        &mut self,
        simulator: &Simulator,
        ip: u64,
        access: Cause,
        result: &Result<Option<u64>, String>,
    ) -> Result<(), GuestError> {
        let command = match access {
            Cause::Rdmsr(msr) => format!("rdmsr {msr:#x}"),
            Cause::Wrmsr(msr, value) => format!("wrmsr {msr:#x} {value:#x}"),
            Cause::Rdpmc(index) => format!("rdpmc {index:#x}"),
            _ => return Ok(()),
        };
        self.catch_up(simulator)?;
        match result {
            Ok(None) => self.write(format_args!("{command}")),
            Ok(Some(value)) => self.write(format_args!("{command}  # {value:#x}")),
            Err(fault) => {
                self.note_once(format!("#GP for `{command}`: {fault}"), ip);
                self.write(format_args!("{command}  # #GP {fault}"))
            }
        }
    }

    pub(crate) fn comment(&mut self, simulator: &Simulator, text: &str) -> Result<(), GuestError> {
        self.catch_up(simulator)?;
        self.write(format_args!("# {text}"))
    }

    pub(crate) fn warnings(&mut self, simulator: &Simulator, ip: u64) {
        for warning in simulator.take_warnings() {
            self.note_once(format!("warning: {warning}"), ip);
        }
    }

    pub(crate) fn note_once(&mut self, text: String, ip: u64) {
        if self.noted.len() < MOST_NOTES && !self.noted.contains(&text) {
            (self.note)(&format!("guest at {ip:#x}: {text}"));
            self.noted.insert(text);
            if self.noted.len() == MOST_NOTES {
                (self.note)("further faults and warnings are not shown");
            }
        }
    }

    fn catch_up(&mut self, simulator: &Simulator) -> Result<(), GuestError> {
        let truth = simulator.truth();
        let retired = [truth.kernel.instructions, truth.user.instructions];
        let scripted = std::mem::replace(&mut self.scripted, retired);
        for (index, ring) in ["kernel", "user"].into_iter().enumerate() {
            if let count @ 1.. = retired[index] - scripted[index] {
                self.write(format_args!("run {count} {ring}"))?;
            }
        }
        Ok(())
    }

    fn write(&mut self, line: fmt::Arguments<'_>) -> Result<(), GuestError> {
        writeln!(self.script, "{line}").map_err(GuestError::Script)
    }
}
