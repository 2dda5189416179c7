//! Times the PT decoder against libipt and the iptr crates, on traces of gzip and python3.
//!
//! `cargo bench -p pmu-cli --bench decoders -- [PROGRAM] [SCALE]`, or with two recordings of one
//! program in place of those: with return compression, and without.
//!
//! Each decoder has the trace in memory, starts with empty caches, and runs on one thread. The two
//! sides of a row take turns, and the best time of each counts. Their results must agree.

mod memory;
mod subject;

use anyhow::{Context, Result, bail, ensure};
use pmu_trace::pt::packet::{Packet, PacketCounter, Packets};
use pmu_trace::pt::{Decoder, Event, Run, Sink, Tally};
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use subject::{PROGRAMS, Subject};

const ROUNDS: usize = 3;

/// The seconds that some work took, and its result.
type Timed = (f64, u64);
type Work<'a> = &'a dyn Fn() -> Result<Timed>;

fn main() -> Result<()> {
    let (mut chosen, mut scale, mut recordings) = (PROGRAMS.to_vec(), 1.0, Vec::new());
    let mut is_bench = false;
    for argument in std::env::args().skip(1) {
        match (PROGRAMS.iter().find(|(name, _)| *name == argument), argument.parse::<f64>()) {
            _ if argument == "--bench" => is_bench = true,
            (Some(program), _) => chosen = vec![*program],
            (_, Ok(number)) if number.is_finite() && number > 0.0 => scale = number,
            _ if Path::new(&argument).is_file() => recordings.push(PathBuf::from(argument)),
            _ => bail!("{argument} is not a scale, a file, gzip or python3"),
        }
    }
    // `cargo test --all-targets` runs this too, without the flag.
    if !is_bench {
        return Ok(());
    }
    let (peers, directory) = (Peers::build()?, tempfile::tempdir()?);
    match &recordings[..] {
        [] => chosen.into_iter().try_for_each(|(name, prepare)| {
            let program = prepare(directory.path(), scale)?;
            let record = |event| subject::record(directory.path(), event, program);
            let recordings = [&*record("intel_pt//u")?, &record("intel_pt/noretcomp/u")?];
            compare(name, recordings, directory.path(), &peers).context(name)
        }),
        [usual, uncompressed] => compare("trace", [usual, uncompressed], directory.path(), &peers),
        _ => bail!("give two recordings: with return compression, and without"),
    }
}

fn compare(
    name: &str,
    [usual, uncompressed]: [&Path; 2],
    directory: &Path,
    peers: &Peers,
) -> Result<()> {
    let subject = &Subject::new(usual, directory)?;
    let instructions = decode(subject, Tally::default(), |count| count.instructions)?.1;
    println!(
        "{name}: {:.1} MB, {:.0} M instructions",
        subject.bytes.len() as f64 / 1e6,
        instructions as f64 / 1e6
    );
    println!("  {:58}{:>9}{:>9}{:>8}{:>8}", "", "ours, s", "peer, s", "ratio", "target");

    let libipt = |work| move || peer(&peers.libipt, work, subject);
    let iptr = || peer(&peers.iptr, "packets", subject);
    let [counted, parsed, by_libipt, by_iptr] = race(
        [&|| count_packets(subject), &|| parse_packets(subject), &libipt("packets"), &iptr],
        4,
    )?;
    row("packets, against libipt", counted, by_libipt, Some(4.0));
    row("packets, against iptr-decoder", counted, by_iptr, Some(1.3));
    row("  with every payload and address, against libipt", parsed, by_libipt, None);

    let [counted, visited, command, by_libipt] = race(
        [
            &|| decode(subject, Tally::default(), |count| count.instructions),
            &|| decode(subject, Checksum::<false>::default(), |sum| sum.instructions),
            &|| flow_count(usual, 1, 1),
            &libipt("blocks"),
        ],
        4,
    )?;
    row("blocks, against libipt", counted, by_libipt, Some(10.0));
    row("  with every block's address checksummed", visited, by_libipt, None);
    row("  as `pmu pt flow --count`, from start to exit", command, by_libipt, None);

    let addresses = || decode(subject, Checksum::<true>::default(), |sum| sum.sum);
    let [ours, by_libipt] = race([&addresses, &libipt("instructions")], 2)?;
    row("every instruction's address, against libipt", ours, by_libipt, Some(20.0));

    let peak = memory::peak(subject, instructions, directory)?;

    let subject = &Subject::new(uncompressed, directory)?;
    let blocks = || decode(subject, Tally::default(), |count| count.blocks);
    let iptr = || peer(&peers.iptr, "blocks", subject);
    // From each PSB to the next TIP iptr follows nothing, so it finds a few percent fewer.
    let (ours, theirs) = (blocks()?.1, iptr()?.1);
    ensure!((ours * 9 / 10..=ours).contains(&theirs), "{ours} blocks, but iptr has {theirs}");
    let [ours, by_iptr] = race([&blocks, &iptr], 0)?;
    row("blocks without return compression, against iptr's cache", ours, by_iptr, Some(1.0));

    let [threads, processes] = race([&|| flow_count(usual, 1, 2), &|| flow_count(usual, 2, 1)], 2)?;
    // Both gains are over the same single run, and two processes do the work twice.
    row(
        "two threads, against half the time of two processes",
        threads,
        processes / 2.0,
        Some(0.85),
    );
    let verdict = if peak < 200.0 { "" } else { "  too large" };
    println!(
        "  {:58}{peak:9.1}{:25}{verdict}",
        "MiB of memory for 1 GiB of trace, on 4 threads", 200
    );
    Ok(())
}

fn row(what: &str, ours: f64, theirs: f64, target: Option<f64>) {
    let ratio = theirs / ours;
    let verdict = if target.is_some_and(|target| ratio < target) { "  too slow" } else { "" };
    let target = target.map_or(String::new(), |target| format!("{target:8.2}"));
    println!("  {what:58}{ours:9.4}{theirs:9.4}{ratio:8.2}{target}{verdict}");
}

/// The best time of each. The first `agreeing` of them must have the same result.
fn race<const N: usize>(works: [Work; N], agreeing: usize) -> Result<[f64; N]> {
    let (mut best, mut results) = ([f64::INFINITY; N], [0; N]);
    for (index, work) in works.iter().enumerate().cycle().take(N * ROUNDS) {
        let seconds;
        (seconds, results[index]) = work()?;
        best[index] = best[index].min(seconds);
    }
    ensure!(results[..agreeing].iter().all(|it| *it == results[0]), "results differ: {results:?}");
    Ok(best)
}

fn timed(work: impl FnOnce() -> Result<u64>) -> Result<Timed> {
    let start = Instant::now();
    let result = work()?;
    Ok((start.elapsed().as_secs_f64(), result))
}

fn count_packets(subject: &Subject) -> Result<Timed> {
    timed(|| {
        let mut counter = PacketCounter::new(&subject.options);
        counter.feed(0, &subject.bytes);
        counter.finish();
        Ok(counter.packets())
    })
}

fn parse_packets(subject: &Subject) -> Result<Timed> {
    timed(|| {
        let mut count = 0;
        for (_, packet) in Packets::new(&subject.bytes, &subject.options) {
            black_box::<&Packet>(&packet?);
            count += 1;
        }
        Ok(count)
    })
}

fn decode<S: Sink>(subject: &Subject, mut sink: S, result: fn(S) -> u64) -> Result<Timed> {
    timed(|| {
        Decoder::new(subject.layout()?.image(), &subject.options).decode(&subject.bytes, &mut sink);
        Ok(result(black_box(sink)))
    })
}

/// Takes the address of each instruction, or only of each block.
#[derive(Default)]
struct Checksum<const EACH_INSTRUCTION: bool> {
    sum: u64,
    instructions: u64,
}

impl<const EACH_INSTRUCTION: bool> Sink for Checksum<EACH_INSTRUCTION> {
    const READS_ADDRESSES: bool = EACH_INSTRUCTION;

    #[inline]
    fn run(&mut self, run: Run<'_>) {
        let add = |sum: u64, address: u64| sum.rotate_left(5).wrapping_add(address);
        self.sum = match EACH_INSTRUCTION {
            true => run.addresses().fold(self.sum, add),
            false => run.blocks().map(|block| block.start()).fold(self.sum, add),
        };
        self.instructions += run.instruction_count();
    }

    fn event(&mut self, event: &Event) {
        assert!(!event.is_failure(), "{event}");
    }
}

/// Runs `pmu pt flow --count` in so many processes at once.
fn flow_count(recording: &Path, processes: usize, threads: usize) -> Result<Timed> {
    let mut pmu = Command::new(env!("CARGO_BIN_EXE_pmu"));
    pmu.args(["pt", "flow", "--count", "--threads", &threads.to_string()]).arg(recording);
    pmu.stdout(Stdio::piped()).stderr(Stdio::null());
    timed(|| {
        let children = (0..processes).map(|_| pmu.spawn()).collect::<Result<Vec<_>, _>>()?;
        let mut instructions = 0;
        for child in children {
            instructions = String::from_utf8(child.wait_with_output()?.stdout)?.trim().parse()?;
        }
        Ok(instructions)
    })
}

struct Peers {
    libipt: PathBuf,
    iptr: PathBuf,
}

impl Peers {
    fn build() -> Result<Self> {
        let sources = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/decoders"));
        let built = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let peers = Self { libipt: built.join("libipt"), iptr: built.join("release/iptr-peer") };
        let mut cc = Command::new("cc");
        cc.arg("-O2").arg(sources.join("libipt.c")).args(["-lipt", "-o"]).arg(&peers.libipt);
        ensure!(cc.status()?.success(), "cannot build against libipt; install libipt-dev");
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--quiet", "--release", "--locked", "--target-dir"]).arg(built);
        ensure!(cargo.current_dir(sources.join("iptr")).status()?.success(), "cannot build iptr");
        Ok(peers)
    }
}

fn peer(program: &Path, work: &str, subject: &Subject) -> Result<Timed> {
    let output = Command::new(program).arg(work).args(&subject.for_peers).output()?;
    let text = String::from_utf8(output.stdout)?;
    let (seconds, result) = text.trim().split_once(' ').with_context(|| {
        format!("{} failed: {}", program.display(), String::from_utf8_lossy(&output.stderr))
    })?;
    Ok((seconds.parse()?, result.parse()?))
}
