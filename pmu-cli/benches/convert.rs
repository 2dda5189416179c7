//! Times `pmu convert` against `perf script | inferno-collapse-perf` on the same samples.
//!
//! `cargo bench -p pmu-cli --bench convert -- [MIB]`. It records `pmu` itself with call stacks, and
//! gives those to a kernel's profiler again and again, until its text log has so many MiB. It needs
//! perf, binutils, GNU time and inferno's programs.

use anyhow::{Context, Result, ensure};
use pmu_core::{Image, Interrupted, Profiler, ProfilerConfig, Ring};
use pmu_sim::{Machine, Simulator};
use pmu_trace::Recording;
use pmu_trace::What;
use std::cell::RefCell;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

const USUAL_MEBIBYTES: u64 = 128;
const PMU: &str = env!("CARGO_BIN_EXE_pmu");

/// perf is spared the inlined frames, for which it would ask addr2line about every address.
const PEER: &str = "perf script --no-inline -i long.data | inferno-collapse-perf >peer.folded";
const OURS: [(&str, &str); 7] = [
    ("log to folded", "pmu convert long.log --elf kernel -o ours.folded"),
    ("log to flamegraph", "pmu convert long.log --elf kernel -o ours.svg"),
    ("log to pprof", "pmu convert long.log --elf kernel -o ours.pprof"),
    ("log to perf", "pmu convert long.log --elf kernel -f perf >/dev/null"),
    ("log to perfetto", "pmu convert long.log --elf kernel --no-inline -f perfetto >/dev/null"),
    ("log to report", "pmu report long.log --elf kernel >/dev/null"),
    ("perf.data to folded", "pmu convert long.data -o again.folded"),
];

thread_local! {
    static STACK: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

fn main() -> Result<()> {
    let (flags, sizes): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|it| it == "--bench");
    // `cargo test --all-targets` runs this too, without the flag.
    if flags.is_empty() {
        return Ok(());
    }
    let size = sizes.first().map_or(Ok(USUAL_MEBIBYTES), |it| it.parse()).context("MIB")?;
    let directory = tempfile::tempdir()?;
    let at = directory.path();
    fs::copy(PMU, at.join("kernel"))?;
    time(at, "pmu record -g -c 211 -o short.data -- ./kernel list >/dev/null")?;
    let samples = write_log(at, size << 20)?;
    time(at, "pmu convert long.log --elf kernel -o long.data")?;

    println!("{samples} samples in a log of {size} MiB");
    println!("{:20}{:>9}{:>12}{:>9}", "", "seconds", "times peer", "MiB");
    let (peer, _) = time(at, PEER)?;
    println!("{:20}{peer:9.2}", "perf | inferno");
    for (name, line) in OURS {
        let (seconds, mebibytes) = time(at, line)?;
        println!("{name:20}{seconds:9.2}{:12.1}{mebibytes:9.1}", peer / seconds);
    }
    for name in ["ours.folded", "again.folded", "peer.folded"] {
        ensure!(total(&at.join(name))? == samples, "{name} does not have every sample");
    }
    Ok(())
}

/// Returns the number of samples.
fn write_log(directory: &Path, size: u64) -> Result<u64> {
    let (mut samples, mut code) = (Vec::new(), None);
    for record in Recording::open(directory.join("short.data"))? {
        match record?.what {
            What::Sample(sample) => samples.extend(sample.ip.map(|ip| (ip, sample.stack))),
            What::Map(mapping) if mapping.path.ends_with("kernel") => code = Some(mapping),
            _ => {}
        }
    }
    time(directory, "readelf -lW kernel | awk '/LOAD.*R E/ { print substr($3, 3) }' >linked")?;
    let linked = u64::from_str_radix(fs::read_to_string(directory.join("linked"))?.trim(), 16)?;
    let offset = code.context("the program was not mapped")?.addresses.start - (linked & !0xFFF);
    let config = ProfilerConfig::new().image(Image::at_offset(offset));
    let config = config.stacks(&|_, add| _ = STACK.with_borrow(|it| it.iter().all(|&it| add(it))));
    let cpu = Simulator::new(Machine::preset("no-pmu").context("no such preset")?);
    let profiler = Profiler::<_, 1, 64>::new();
    profiler.start(0, cpu.clone(), &config, None)?;

    let (mut log, mut text, mut count) = (File::create(directory.join("long.log"))?, vec![], 0);
    while log.metadata()?.len() < size {
        for (ip, stack) in &samples {
            STACK.with_borrow_mut(|it| it.clone_from(stack));
            cpu.idle(100_000);
            profiler.tick(0, Interrupted::at(*ip, Ring::Kernel));
            profiler.write(|bytes| text.extend_from_slice(bytes));
        }
        count += samples.len() as u64;
        log.write_all(&std::mem::take(&mut text))?;
    }
    profiler.finish(|bytes| text.extend_from_slice(bytes));
    log.write_all(&text)?;
    Ok(count)
}

/// The seconds that a command takes, and the MiB of its largest process.
fn time(directory: &Path, line: &str) -> Result<(f64, f64)> {
    let pmu = Path::new(PMU).parent().context("pmu is nowhere")?;
    let output = Command::new("time")
        .args(["-f", "%e %M", "-o", "cost", "bash", "-o", "pipefail", "-c", line])
        .env("PATH", format!("{}:{}", pmu.display(), std::env::var("PATH")?))
        .current_dir(directory)
        .output()
        .context("cannot run GNU time")?;
    ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    let cost = fs::read_to_string(directory.join("cost"))?;
    let (seconds, kibibytes) = cost.trim().split_once(' ').context("time said nothing")?;
    Ok((seconds.parse()?, kibibytes.parse::<f64>()? / 1024.0))
}

fn total(folded: &Path) -> Result<u64> {
    let text = fs::read_to_string(folded)?;
    text.lines().map(|line| Ok(line.rsplit(' ').next().unwrap_or(line).parse::<u64>()?)).sum()
}
