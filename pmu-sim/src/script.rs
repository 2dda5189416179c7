//! Register scripts: a few lines of RDMSR and WRMSR, answered with reasons.
//!
//! ```
//! use pmu_sim::internal::script;
//! use pmu_sim::{Machine, Simulator};
//!
//! let simulator = Simulator::new(Machine::preset("skylake").unwrap());
//! let commands = script::parse("wrmsr 0x186 0x4100c0  # user instructions\nrun 5\nrdpmc 0").unwrap();
//! let answers: Vec<String> = commands.iter().map(|command| command.run(&simulator)).collect();
//! assert_eq!(answers[2], "0x5 IA32_PMC0");
//! ```

use crate::fault::Fault;
use crate::machine::Platform;
use crate::registers::{Decoded, Register};
use crate::{Interrupt, Simulator, text};
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use pmu_core::{Interrupted, Ring};

/// One line of a script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Command {
    /// `wrmsr ADDR VALUE`
    Wrmsr(u32, u64),
    /// `rdmsr ADDR`
    Rdmsr(u32),
    /// `rdpmc INDEX`, in ring 0.
    Rdpmc(u32),
    /// `run N [user|kernel]`: plain instructions, in user code unless it says otherwise.
    Run(u64, Ring),
}

/// A line that is no command.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ScriptError {
    line: usize,
    problem: String,
}

/// Reads a script. Letter case does not matter, numbers are decimal or start with `0x`, operands
/// may be separated by commas, and `#` starts a comment.
pub fn parse(script: &str) -> Result<Vec<Command>, ScriptError> {
    let mut commands = Vec::new();
    for (line, content) in (1..).zip(text::lines(script)) {
        let code = content.split('#').next().unwrap_or_default().to_ascii_lowercase();
        let words: Vec<&str> = code
            .split(|c: char| c.is_whitespace() || c == ',')
            .filter(|word| !word.is_empty())
            .collect();
        if let [verb, operands @ ..] = &words[..] {
            commands
                .push(command(verb, operands).map_err(|problem| ScriptError { line, problem })?);
        }
    }
    Ok(commands)
}

fn command(verb: &str, operands: &[&str]) -> Result<Command, String> {
    Ok(match (verb, operands) {
        ("wrmsr", [address, value]) => Command::Wrmsr(number(address)?, number(value)?),
        ("rdmsr", [address]) => Command::Rdmsr(number(address)?),
        ("rdpmc", [index]) => Command::Rdpmc(number(index)?),
        ("run", [count] | [count, "user"]) => Command::Run(number(count)?, Ring::User),
        ("run", [count, "kernel"]) => Command::Run(number(count)?, Ring::Kernel),
        ("wrmsr", _) => return Err("expected `wrmsr ADDR VALUE`".into()),
        ("rdmsr", _) => return Err("expected `rdmsr ADDR`".into()),
        ("rdpmc", _) => return Err("expected `rdpmc INDEX`".into()),
        ("run", _) => return Err("expected `run N`, `run N user` or `run N kernel`".into()),
        _ => {
            return Err(format!(
                "{} is not wrmsr, rdmsr, rdpmc or run; start a comment with `#`",
                quoted(verb)
            ));
        }
    })
}

fn number<T: TryFrom<u64>>(word: &str) -> Result<T, String> {
    let (digits, radix) = word.strip_prefix("0x").map_or((word, 10), |digits| (digits, 16));
    let digits = digits.replace('_', "");
    if digits.is_empty() || !digits.chars().all(|c| c.is_digit(radix)) {
        return Err(format!(
            "{} is not a number; write it in decimal, or in hexadecimal after 0x",
            quoted(word)
        ));
    }
    let value = u64::from_str_radix(&digits, radix).ok().and_then(|value| T::try_from(value).ok());
    value.ok_or_else(|| format!("{} does not fit in {} bits", quoted(word), 8 * size_of::<T>()))
}

/// Keeps a message short and printable, whatever the file held.
fn quoted(word: &str) -> String {
    format!("`{}`", word.chars().take(40).flat_map(char::escape_debug).collect::<String>())
}

impl Command {
    /// Runs the command, and answers in one line. That starts with `ok`, a value in hexadecimal or
    /// `#GP`, and goes on with the register's name and fields, or the reason, and any warnings.
    pub fn run(&self, simulator: &Simulator) -> String {
        let mut answer = self.answer(simulator).unwrap_or_else(|fault| format!("#GP {fault}"));
        for warning in simulator.take_warnings() {
            answer += &format!("; warning: {warning}");
        }
        answer
    }

    fn answer(&self, simulator: &Simulator) -> Result<String, Fault> {
        let describe = |address: u32, value: u64| match Register::at(address) {
            Some(register) => format!("{register}{}", Decoded(register, value)),
            None => format!("MSR {address:#x}"),
        };
        let is_stub = simulator.with(|cpu| cpu.profile.platform == Platform::QemuTcg);
        Ok(match *self {
            Self::Wrmsr(address, value) => {
                simulator.write_msr(address, value)?;
                let remark = if is_stub { "; QEMU without KVM ignores the write" } else { "" };
                format!("ok {}{remark}", describe(address, value))
            }
            Self::Rdmsr(address) => {
                let value = simulator.read_msr(address)?;
                format!("{value:#x} {}", describe(address, value))
            }
            Self::Rdpmc(index) => {
                let value = simulator.read_pmc(index, Ring::Kernel)?;
                let named =
                    Register::for_rdpmc(index).map(|it| format!(" {it}{}", Decoded(it, value)));
                format!("{value:#x}{}", named.unwrap_or_default())
            }
            Self::Run(instructions, ring) => run(simulator, instructions, ring),
        })
    }
}

fn run(simulator: &Simulator, instructions: u64, ring: Ring) -> String {
    let observe = || simulator.with(|cpu| (cpu.status(), cpu.truth.dropped_pmis));
    let (status_before, dropped_before) = observe();
    simulator.run(instructions, ring);
    let (status, dropped) = observe();

    let ring_name = if ring == Ring::User { "user" } else { "kernel" };
    let mut answer = format!("ok {instructions} {ring_name} instructions");
    if status & !status_before != 0 {
        answer += &format!(
            "; new in the status:{}",
            Decoded(Register::GlobalStatus, status & !status_before)
        );
    }
    if let Some(interrupt) = simulator.take_interrupt(Interrupted::at(0, ring)) {
        simulator.finish_interrupt();
        let way = match interrupt.vector {
            Interrupt::NMI => "an NMI".to_string(),
            vector => format!("vector {vector:#x}"),
        };
        answer += &format!("; a PMI came as {way}, and masked the LVT entry");
    } else if dropped != dropped_before {
        answer += "; a PMI was dropped, since the LVT entry is masked";
    }
    answer
}
