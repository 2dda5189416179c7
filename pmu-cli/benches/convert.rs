//! Times `pmu convert` against `perf script | inferno-collapse-perf` on the same samples.
//!
//! `cargo bench -p pmu-cli --bench convert -- [MIB]`. It records `pmu` itself with call stacks, and
//! repeats the samples until the file has so many MiB. It needs perf, GNU time, qemu-user and
//! inferno's programs.

use anyhow::{Context, Result, ensure};
use pmu_trace::perf_data::{Reader, Writer};
use pmu_trace::{Record, Recording, What};
use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;
use std::process::Command;

const USUAL_MEBIBYTES: u64 = 128;

/// perf is spared the inlined frames, for which it would ask addr2line about every address.
const PEER: &str = "perf script --no-inline -i long.data | inferno-collapse-perf >peer.folded";
const OURS: [(&str, &str); 6] = [
    ("folded", "pmu convert long.data -o ours.folded"),
    ("flamegraph", "pmu convert long.data -o ours.svg"),
    ("pprof", "pmu convert long.data -o ours.pprof"),
    ("perfetto", "pmu convert long.data -o ours.json"),
    ("perf", "pmu convert long.data -o ours.data"),
    ("pmu report", "pmu report -i long.data >ours.txt"),
];

fn main() -> Result<()> {
    let (flags, sizes): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|it| it == "--bench");
    // `cargo test --all-targets` runs this too, without the flag.
    if flags.is_empty() {
        return Ok(());
    }
    let size = sizes.first().map_or(Ok(USUAL_MEBIBYTES), |it| it.parse()).context("MIB")?;
    let directory = tempfile::tempdir()?;
    let at = directory.path();
    time(at, "pmu record --engine qemu -g -c 211 -o short.data -- pmu list >/dev/null")?;
    let samples = lengthen(&at.join("short.data"), &at.join("long.data"), size << 20)?;

    println!("{samples} samples in {size} MiB");
    println!("{:16}{:>9}{:>12}{:>9}", "", "seconds", "times peer", "MiB");
    let (peer, _) = time(at, PEER)?;
    println!("{:16}{peer:9.2}", "perf | inferno");
    for (name, line) in OURS {
        let (seconds, mebibytes) = time(at, line)?;
        println!("{name:16}{seconds:9.2}{:12.1}{mebibytes:9.1}", peer / seconds);
    }
    let [ours, peers] = ["ours.folded", "peer.folded"].map(|name| total(&at.join(name)));
    ensure!(ours? == peers?, "the two have not folded the same samples");
    Ok(())
}

/// Returns the number of samples.
fn lengthen(short: &Path, long: &Path, size: u64) -> Result<u64> {
    let reader = Reader::open(short)?;
    let mut writer =
        Writer::new(BufWriter::new(File::create(long)?), reader.description().clone())?;
    let records: Vec<Record> = reader.collect::<Result<_, _>>()?;
    let (mut samples, others): (Vec<_>, Vec<_>) =
        records.into_iter().partition(|record| matches!(record.what, What::Sample(_)));
    others.iter().filter(|it| it.what != What::Exit).try_for_each(|it| writer.write(it))?;
    let (span, mut count) = (samples.last().context("there are no samples")?.time, 0);
    while fs::metadata(long)?.len() < size {
        for sample in &mut samples {
            sample.time += span;
            writer.write(sample)?;
        }
        count += samples.len() as u64;
    }
    writer.finish()?;
    Ok(count)
}

/// The seconds that a command takes, and the MiB of its largest process.
fn time(directory: &Path, line: &str) -> Result<(f64, f64)> {
    let pmu = Path::new(env!("CARGO_BIN_EXE_pmu")).parent().context("pmu is nowhere")?;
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
