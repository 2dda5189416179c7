//! The memory that the command takes for a very long trace.

use crate::subject::Subject;
use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

/// The most MiB that are resident while the trace, repeated up to 1 GiB, is decoded.
pub(crate) fn peak(subject: &Subject, instructions: u64, directory: &Path) -> Result<f64> {
    let (path, repeats) = (directory.join("long"), (1usize << 30).div_ceil(subject.bytes.len()));
    let mut file = File::create(&path)?;
    (0..repeats).try_for_each(|_| file.write_all(&subject.bytes))?;

    let mut pmu = Command::new(env!("CARGO_BIN_EXE_pmu"));
    pmu.args(["pt", "flow", "--count", "--threads", "4"]).arg(&path).current_dir(directory);
    for (index, (address, length, offset, path)) in subject.sections.iter().enumerate() {
        let code: Vec<_> =
            fs::read(path)?.into_iter().skip(*offset as _).take(*length as _).collect();
        fs::write(directory.join(format!("section{index}")), code)?;
        pmu.arg(format!("--raw=section{index}@{address:#x}"));
    }
    let mut child = pmu.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut kibibytes: Option<f64> = None;
    while child.try_wait()?.is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        kibibytes = peak.and_then(|peak| peak.trim().parse().ok()).or(kibibytes);
        std::thread::sleep(Duration::from_millis(10));
    }
    fs::remove_file(path)?;
    let counted: u64 = String::from_utf8(child.wait_with_output()?.stdout)?.trim().parse()?;
    ensure!(counted == instructions * repeats as u64, "the long trace has {counted} instructions");
    Ok(kibibytes.context("/proc did not show the command")? / 1024.0)
}
