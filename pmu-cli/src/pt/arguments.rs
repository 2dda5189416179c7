//! The flags that the subcommands share.

use super::input::Input;
use anyhow::{Context, Result, anyhow, ensure};
use pmu_trace::pt::{Errata, Options, Processor, Program};
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

/// More threads than this must be asked for, since each has its own cache of the code.
const USUAL_THREADS: NonZero<usize> = NonZero::new(4).unwrap();

/// The trace, and how it was recorded. A perf.data says most of that itself.
#[derive(clap::Args)]
pub(super) struct Trace {
    /// A raw stream of packets, a perf.data or a kernel's log, or - for standard input
    pub(super) file: PathBuf,
    /// Work around the errata of this processor, such as 6/85/4
    #[arg(long, value_name = "FAMILY/MODEL/STEPPING")]
    model: Option<Processor>,
    /// Start at the first byte, and not at the first PSB
    #[arg(long)]
    no_sync: bool,
    /// Take only this CPU's trace from a perf.data
    #[arg(long, short = 'C', value_name = "N", conflicts_with = "tid")]
    pub(super) cpu: Option<u32>,
    /// Take only this thread's trace from a perf.data
    #[arg(long, value_name = "N")]
    pub(super) tid: Option<u32>,
    /// Tracing was limited to these addresses, both included (up to 4 times)
    #[arg(long, value_name = "FIRST-LAST", value_parser = range)]
    filter: Vec<RangeInclusive<u64>>,

    /// An MTC comes every 2^N ticks of the crystal (IA32_RTIT_CTL.MTCFreq)
    #[arg(long, value_name = "N", help_heading = "Time", value_parser = number::<u8, 15>)]
    mtc_freq: Option<u8>,
    /// The highest non-turbo ratio
    #[arg(long, value_name = "N", help_heading = "Time", value_parser = number::<u8, 255>)]
    nom_freq: Option<u8>,
    /// A crystal tick lasts EBX / EAX ticks of the TSC
    #[arg(long = "cpuid-0x15-eax", alias = "cpuid-0x15.eax", value_name = "EAX")]
    #[arg(help_heading = "Time", value_parser = number::<u32, 0xFFFF_FFFF>)]
    eax: Option<u32>,
    /// The other half of that ratio
    #[arg(long = "cpuid-0x15-ebx", alias = "cpuid-0x15.ebx", value_name = "EBX")]
    #[arg(help_heading = "Time", value_parser = number::<u32, 0xFFFF_FFFF>)]
    ebx: Option<u32>,
    /// Count time from 0 until a TSC packet comes
    #[arg(long, help_heading = "Time")]
    relative_time: bool,
    /// Take no time from CYC packets, and do not estimate how long a cycle is
    #[arg(
        long,
        visible_alias = "no-calibration",
        help_heading = "Time",
        overrides_with = "ignore_cyc"
    )]
    ignore_cyc: bool,
    /// Trust the estimated length of a cycle after an overflow
    #[arg(long, help_heading = "Time")]
    keep_calibration_on_overflow: bool,
}

impl Trace {
    /// What the file says, overridden by the flags.
    pub(super) fn options(&self, mut options: Options) -> Result<Options> {
        let most = options.filters.len();
        ensure!(self.filter.len() <= most, "a processor has at most {most} ranges for --filter");
        for (slot, range) in options.filters.iter_mut().zip(&self.filter) {
            *slot = Some(range.clone());
        }
        options.errata = self.model.map_or(options.errata, Errata::of);
        options.no_sync = self.no_sync;
        let timing = &mut options.timing;
        timing.mtc_frequency = self.mtc_freq.unwrap_or(timing.mtc_frequency);
        timing.nominal_ratio = self.nom_freq.unwrap_or(timing.nominal_ratio);
        let (tsc, crystal) = timing.tsc_to_crystal;
        timing.tsc_to_crystal = (self.ebx.unwrap_or(tsc), self.eax.unwrap_or(crystal));
        timing.relative = self.relative_time;
        timing.ignore_cycles = self.ignore_cyc;
        timing.keep_calibration_on_overflow = self.keep_calibration_on_overflow;
        Ok(options)
    }
}

/// The code that ran, and how to follow it.
#[derive(clap::Args)]
pub(super) struct Code {
    /// An ELF file of the code, moved up by BIAS if it is position-independent (repeatable)
    #[arg(long, value_name = "ELF[@BIAS]")]
    pub(super) elf: Vec<PathBuf>,
    /// A file of bare code, and its address in hex (repeatable)
    #[arg(long, value_name = "BIN@ADDR")]
    raw: Vec<PathBuf>,
    /// Look for the files that a perf.data names below this directory
    #[arg(long, value_name = "DIRECTORY")]
    symfs: Option<PathBuf>,
    /// After an error, go on at the next packet with an address, and not at the next PSB
    #[arg(long, visible_alias = "resync")]
    pub(super) resync_on_error: bool,
    /// Decode on so many threads [default: one for each core, up to 4]
    #[arg(long, short = 'j', visible_alias = "jobs", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    threads: Option<u16>,
}

impl Code {
    pub(super) fn is_given(&self) -> bool {
        !(self.elf.is_empty() && self.raw.is_empty())
    }

    pub(super) fn program(&self, Input { file, .. }: &Input) -> Result<Program> {
        let mut program = Program::default();
        let failure = |path: &Path| format!("cannot read {}", crate::files::name_of(path));
        if let Some(root) = &self.symfs {
            program.set_root(root).with_context(|| failure(root))?;
        }
        // A log has mapped them already, where they ran.
        for argument in self.elf.iter().filter(|_| !file.is_log()) {
            let placed = placed(argument).filter(|_| !argument.exists());
            let (path, bias) = placed.unwrap_or((argument, 0));
            program.add_elf(path, bias).with_context(|| failure(path))?;
        }
        for argument in &self.raw {
            let (path, address) = placed(argument).with_context(|| {
                let argument = crate::files::name_of(argument);
                format!("--raw takes a file and an address in hex, as in code.bin@0x401000, not {argument}")
            })?;
            program.add_raw(path, address).with_context(|| failure(path))?;
        }
        program
            .check_elf_files(file)
            .map_err(|error| anyhow!(crate::printable(&error.to_string())))?;
        Ok(program)
    }

    pub(super) fn threads(&self) -> NonZero<usize> {
        let cores = || std::thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN);
        let asked = self.threads.and_then(|threads| NonZero::new(threads.into()));
        asked.unwrap_or_else(|| cores().min(USUAL_THREADS))
    }
}

/// Splits `PATH@ADDRESS`.
fn placed(argument: &Path) -> Option<(&Path, u64)> {
    use std::os::unix::ffi::OsStrExt;
    let bytes = argument.as_os_str().as_bytes();
    let at = bytes.iter().rposition(|&byte| byte == b'@')?;
    let address = address(str::from_utf8(&bytes[at + 1..]).ok()?)?;
    Some((Path::new(std::ffi::OsStr::from_bytes(&bytes[..at])), address))
}

fn after_0x(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or(text.strip_prefix("0X"))
}

/// Hex, as the output has it, with or without `0x`.
fn address(text: &str) -> Option<u64> {
    let text = text.trim();
    u64::from_str_radix(&after_0x(text).unwrap_or(text).replace('_', ""), 16).ok()
}

fn range(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let ends =
        text.split_once('-').and_then(|(first, last)| Some(address(first)?..=address(last)?));
    ends.filter(|range| !range.is_empty())
        .ok_or("expected two rising addresses, as in 0x1000-0x1fff")
}

fn number<T: TryFrom<u64>, const MOST: u64>(text: &str) -> Result<T, String> {
    let value = after_0x(text).map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
    let fitting = value.ok().filter(|&value| value <= MOST).and_then(|value| value.try_into().ok());
    fitting.ok_or(format!("expected a number from 0 to {MOST}"))
}
