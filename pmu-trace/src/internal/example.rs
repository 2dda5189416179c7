//! The recording that the examples in these docs read.

use crate::description::{Description, EventInfo};
use crate::perf_data::Writer;
use crate::record::{Mapping, Record, Thread, What};
use crate::sample::Sample;
use crate::trace::{TraceChunk, TraceInfo, TracePlace};
use std::fs::{self, File};
use std::io;
use tempfile::TempDir;

/// A directory with a `perf.data`, which has four samples and a trace of a tiny program.
pub fn example() -> io::Result<TempDir> {
    // nop; call 0x1008; syscall; ret
    const CODE: [u8; 9] = [0x90, 0xE8, 2, 0, 0, 0, 0x0F, 0x05, 0xC3];
    // After a PSB: PSBEND, TIP.PGE at 0x1000, a compressed return, TIP.PGD.
    const PACKETS: [u8; 7] = [0x02, 0x23, 0x31, 0x00, 0x10, 0b110, 0x01];
    let directory = tempfile::tempdir()?;
    let program = directory.path().join("program");
    fs::write(&program, CODE)?;

    let event = |name: &str| EventInfo { name: name.into(), ..EventInfo::default() };
    let description = Description {
        events: vec![event("instructions:u"), event("intel_pt//u")],
        trace: Some(TraceInfo { event: 1, ..TraceInfo::default() }),
        ..Description::default()
    };
    let trace = [[0x02, 0x82].repeat(8), PACKETS.into()].concat();
    let opening = [
        What::Exec("program".into()),
        What::Map(Mapping::new(0x1000..0x2000, program, 0)),
        What::Trace(TraceChunk::new(TracePlace::default(), trace)),
    ];
    let samples =
        [0x1000, 0x1000, 0x1000, 0x1006].map(|ip| What::Sample(Sample::new(0, 100, Some(ip))));

    let mut writer = Writer::new(File::create(directory.path().join("perf.data"))?, description)?;
    for (what, time) in opening.into_iter().chain(samples).zip(1..) {
        writer.write(&Record::new(time, Thread { pid: 7, tid: 7 }, what))?;
    }
    writer.finish().map(|_| directory)
}
