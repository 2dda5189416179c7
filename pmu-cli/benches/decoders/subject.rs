//! The traces that are decoded, and the form in which the peers take them.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use pmu_trace::Recording;
use pmu_trace::pt::{Layout, Options, Piece, Program, TraceFile};
use pmu_trace::{CodeBytes, Mapping, What};
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Writes a program's input into a directory, at a scale, and returns its command line.
pub(crate) type Prepare = fn(&Path, f64) -> Result<[&'static str; 3]>;

pub(crate) const PROGRAMS: [(&str, Prepare); 2] = [("gzip", gzip), ("python3", python3)];

fn gzip(directory: &Path, scale: f64) -> Result<[&'static str; 3]> {
    let mut random = Rng::with_seed(1);
    let word = |_| (0..random.u32(2..10)).map(|_| random.lowercase()).collect::<String>() + " ";
    let words: Vec<_> = (0..8192).map(word).collect();
    let pick = |_| {
        let common = 2 << random.u32(..13);
        words[random.usize(..common)].as_str()
    };
    fs::write(directory.join("text"), (0..(3e5 * scale) as u64).map(pick).collect::<String>())?;
    Ok(["gzip", "-c", "text"])
}

fn python3(directory: &Path, scale: f64) -> Result<[&'static str; 3]> {
    let script = format!(
        "import json, re
seen: dict[str, str] = {{}}
for i in range({}):
    text = json.dumps({{'key': i, 'values': [str(i * j) for j in range(5)]}})
    seen[json.loads(text)['values'][3][:3]] = re.sub(r'\\d\\d', 'x', text)
print(sorted(seen.values())[0])
",
        (4000.0 * scale).ceil()
    );
    fs::write(directory.join("script.py"), script)?;
    // Another python3 in the path may be a script that starts more processes.
    Ok(["/usr/bin/python3", "-S", "script.py"])
}

/// Traces a program, and gives the perf.data.
pub(crate) fn record(directory: &Path, event: &str, program: [&str; 3]) -> Result<PathBuf> {
    let path = directory.join(event.replace('/', "-") + ".data");
    let mut pmu = Command::new(env!("CARGO_BIN_EXE_pmu"));
    pmu.args(["record", "-e", event, "-o"]).arg(&path).arg("--").args(program);
    let pmu =
        pmu.current_dir(directory).env("PYTHONHASHSEED", "0").stdout(Stdio::null()).output()?;
    ensure!(pmu.status.success(), "cannot record: {}", String::from_utf8_lossy(&pmu.stderr));
    Ok(path)
}

/// The one stream of a perf.data.
pub(crate) struct Subject {
    pub(crate) bytes: Vec<u8>,
    pub(crate) options: Options,
    file: TraceFile,
    /// Its code: each part's address and length, and its offset in a file.
    pub(crate) sections: Vec<(u64, u64, u64, PathBuf)>,
    /// The stream by itself, and the list of its code.
    pub(crate) for_peers: [PathBuf; 2],
}

impl Subject {
    pub(crate) fn new(recording: &Path, directory: &Path) -> Result<Self> {
        let file = TraceFile::open(recording)?;
        let streams: Vec<_> = file.streams().collect();
        ensure!(streams.len() == 1, "the recording has {} streams, not one", streams.len());
        let mut bytes = Vec::new();
        for piece in file.pieces(streams[0], 1 << 20) {
            let piece: Piece = piece?;
            ensure!(!piece.follows_loss, "the recording lost some of its trace");
            bytes.extend(piece.bytes);
        }

        let (mut sections, mut list) = (Vec::new(), String::new());
        for (index, record) in Recording::open(recording)?.enumerate() {
            let (address, length, offset, path) = match record?.what {
                What::Map(Mapping { addresses, path, offset, .. }) if path.is_file() => {
                    (addresses.start, addresses.end - addresses.start, offset, path)
                }
                What::Code(version) => {
                    let CodeBytes::Kept(code) = version.bytes else { continue };
                    let path = directory.join(format!("code{index}"));
                    fs::write(&path, &code)?;
                    (version.address, code.len() as u64, 0, path)
                }
                _ => continue,
            };
            writeln!(list, "{address} {length} {offset} {}", path.display())?;
            sections.push((address, length, offset, path));
        }
        let for_peers = ["trace", "sections"].map(|name| directory.join(name));
        fs::write(&for_peers[0], &bytes)?;
        fs::write(&for_peers[1], list)?;
        Ok(Self { bytes, options: file.options(), file, sections, for_peers })
    }

    /// Its code, of which nothing has been read yet.
    pub(crate) fn layout(&self) -> Result<Layout> {
        let stream = self.file.streams().next().context("no stream")?;
        Ok(Program::default().layout(&self.file, stream, &self.options)?)
    }
}
