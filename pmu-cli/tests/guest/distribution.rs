//! Debian's own kernel, and a RAM disk with its busybox and perf. The benchmark uses this too.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/guest");
const PERF: &str = "/usr/bin/perf";
const DIRECTORY: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;

/// `panic=-1` ends QEMU if something goes wrong. Nothing here changes how the PMU is driven.
pub(crate) const COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1";

pub(crate) struct Linux {
    pub(crate) kernel: PathBuf,
    pub(crate) initrd: PathBuf,
}

impl Linux {
    /// The RAM disk goes into `scratch`. The packages are downloaded once.
    pub(crate) fn assemble(scratch: &Path) -> Self {
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("debian-linux");
        output_of(Command::new(format!("{HERE}/debian")).arg("linux").arg(&cache));
        let program = scratch.join("loop");
        let flags = ["-nostdlib", "-static", "-Wl,-Ttext=0x401000", "-o"];
        output_of(
            Command::new("gcc").arg(format!("{HERE}/programs/loop.s")).args(flags).arg(&program),
        );

        let mut archive = Vec::new();
        add_file(&mut archive, "/init", format!("{HERE}/programs/init"));
        add_file(&mut archive, "/busybox", cache.join("busybox"));
        add_file(&mut archive, "/loop", program);
        let libraries = output_of(Command::new("ldd").arg(PERF));
        for path in libraries.split_whitespace().filter(|word| word.starts_with('/')).chain([PERF])
        {
            add_file(&mut archive, path, path);
        }
        add_entry(&mut archive, "TRAILER!!!", 0, &[]);
        let initrd = scratch.join("initrd");
        fs::write(&initrd, archive).unwrap();
        Self { kernel: cache.join("vmlinuz"), initrd }
    }
}

pub(crate) fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn add_file(archive: &mut Vec<u8>, name: &str, source: impl AsRef<Path>) {
    for (end, _) in name.match_indices('/').skip(1) {
        add_entry(archive, &name[1..end], DIRECTORY, &[]);
    }
    add_entry(archive, &name[1..], PROGRAM, &fs::read(source).unwrap());
}

/// In cpio's "new ASCII" format.
fn add_entry(archive: &mut Vec<u8>, name: &str, mode: u32, contents: &[u8]) {
    let fields = [0, mode, 0, 0, 1, 0, contents.len() as u32, 0, 0, 0, 0, name.len() as u32 + 1, 0];
    let header = format!("070701{}{name}\0", fields.map(|field| format!("{field:08X}")).concat());
    for part in [header.as_bytes(), contents] {
        archive.extend(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
