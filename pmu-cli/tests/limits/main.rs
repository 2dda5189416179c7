//! Input past each limit of `docs/limits.md` is refused, under caps on memory, time and disk.

mod inputs;

use inputs::{each, log, perf, words};
use std::io::Write;
use std::process::{Command, Stdio};

/// 512 MiB of address space, 20 seconds of processor time, and files of 100 MiB.
const CAPS: &str = "ulimit -v 524288 -t 20 -f 102400";

/// Runs a line of bash, in a directory with these files.
#[track_caller]
fn says(files: &[(&str, &[u8])], line: &str, is_success: bool, message: &str) {
    let directory = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(directory.path().join(name), bytes).unwrap();
    }
    let script = format!("pmu() ({CAPS}; exec \"$0\" \"$@\"); {line}");
    let mut bash = Command::new("bash");
    bash.args(["-c", &script, env!("CARGO_BIN_EXE_pmu")]).current_dir(&directory);
    let ran = bash.env_remove("PMU_EVENTS").stdin(Stdio::null()).output().unwrap();
    let said = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
    // A panic exits with 101, and bash gives 128 and more for a signal.
    let is_orderly = ran.status.code().is_some_and(|code| code != 101 && code < 128);
    assert!(
        is_orderly && ran.status.success() == is_success && said.contains(message),
        "{line}: {}: {said:.1000}",
        ran.status
    );
}

#[track_caller]
fn refuses(input: &[u8], line: &str, message: &str) {
    says(&[("in", input)], line, false, message);
}

/// A start, and then 1 MiB or so of something, so many times.
fn zstd(start: &[u8], repeated: &[u8], mebibytes: u64) -> Vec<u8> {
    let packed = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let frame = packed(&repeated.repeat((1 << 20) / repeated.len()));
    [packed(start), each(mebibytes, |_| &frame)].concat()
}

#[test]
fn endless_text_is_refused() {
    for line in [
        "pmu info --cpu /dev/zero",
        "yes | pmu info --cpu -",
        "yes rdmsr 1 | pmu msr",
        "tr '\\0' 1 </dev/zero | pmu msr",
        "pmu stat --baseline /dev/zero --max-regression 1 true",
    ] {
        refuses(b"", line, "larger than the limit of 16 MiB");
    }
}

#[test]
fn intels_files_are_regular_and_of_limited_size() {
    let mapfile = |rows| {
        let row = "GenuineIntel-6-6A,in,core\nGenuineIntel-6-7E,in,core\n";
        format!("Family-model,Filename,EventType\n{}", row.repeat(rows))
    };
    for (rows, events, preparation, message) in [
        (1, "", "truncate -s 1T in", "larger than the limit of 16 MiB"),
        (1, "", "truncate -s 1T mapfile.csv", "larger than the limit of 16 MiB"),
        (1, "", "rm in; mkfifo in", "it is not a regular file"),
        (1, "", "ln -sf /dev/zero mapfile.csv", "it is not a regular file"),
        (1, &"[".repeat(100_000), ":", "recursion limit"),
        (33, "", ":", "GenuineIntel-6-6A is past the limit of 32 rows"),
    ] {
        let mapfile = mapfile(rows);
        let files = [("mapfile.csv", mapfile.as_bytes()), ("in", events.as_bytes())];
        says(&files, &format!("{preparation}; pmu list --events ."), false, message);
    }
}

#[test]
fn a_run_has_limited_events_and_a_group_limited_modifiers() {
    refuses(&each(10_000, |_| "cycles,"), "pmu stat -e \"$(<in)cycles\" true", "at most 64 events");
    let encode = "pmu encode \"{cycles}:$(<in)\"";
    says(&[("in", &[b'u'; 256])], encode, true, "config=0x3c");
    refuses(&[b'u'; 257], encode, "uuu");
}

#[test]
fn an_endless_stream_of_something_else_is_no_recording_and_no_trace() {
    let packed = zstd(b"", b"y\n", 1000);
    for (line, message) in [
        ("pmu report -i /dev/zero", "has no record of a kernel's log"),
        ("tr '\\0' A </dev/zero | pmu convert - -f folded", "has no record of a kernel's log"),
        ("while cat in; do :; done | pmu report -i -", "has no record of a kernel's log"),
        ("truncate -s 1T zeros; pmu report -i zeros", "has no record of a kernel's log"),
        ("pmu pt dump /dev/zero", "no PSB packet or record in its first 64 MiB"),
        ("yes | pmu pt flow -", "no PSB packet or record in its first 64 MiB"),
    ] {
        refuses(&packed, line, message);
    }
}

#[test]
fn a_perf_data_that_goes_on_with_endless_zeros_ends_there() {
    let line = "cat in /dev/zero | pmu report --stats -i -";
    says(&[("in", &perf::start())], line, true, "damaged at byte 96");
}

#[test]
fn a_file_that_expands_hugely_is_refused() {
    let unknown = perf::record(200, 0, &[0; 0xFFF0]);
    let inner = zstd(b"", &unknown, 100_000);
    let records = inner.chunks(60_000).flat_map(|part| perf::record(81, 0, part));
    for file in [
        zstd(&perf::start(), &unknown, 100_000),
        zstd(&log::sample(0, 0, 0), &[0], 100_000),
        perf::start().into_iter().chain(records).collect(),
    ] {
        refuses(&file, "pmu report -i in", "it expands past the limit of 2,048 times its size");
    }
}

#[test]
fn a_compressed_file_cannot_ask_for_a_huge_window() {
    let of_2_gibibytes = b"\x28\xB5\x2F\xFD\0\xA8\x09\0\0P";
    refuses(of_2_gibibytes, "pmu report -i in", "it is not a perf.data");
}

#[test]
fn a_perf_data_has_limited_events_and_sections() {
    let events = [perf::start(), each(16_384, |at| perf::event(at + 2))].concat();
    let header = |attrs| [b"PERFILE2".into(), words(&[104, 80, 104, attrs]), vec![0; 64]].concat();
    let of_ids = [header(80), vec![0; 64], words(&[184, 1 << 40])].concat();
    for file in [events, header(1 << 40), of_ids] {
        refuses(&file, "pmu report -i in", "past the limit of 16,384 events, or of 4,194,304");
    }
}

#[test]
fn a_log_has_limited_boots_and_events() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&each(4097, |boot| log::sample(boot, 0, 0))).unwrap();
    refuses(&gzip.finish().unwrap(), "pmu report -i in", "past the limit of 4,096 boots");
    let events = each(1025, |boot| log::record(boot, 0, 1, &[0, 0, 0, boot, 0, 1, 0, 0]));
    refuses(&events, "pmu report -i in", "past the limit of 1,024 events");
}

#[test]
fn distinct_stacks_stop_at_the_limit_on_memory() {
    let stack = |first: u64| Vec::from_iter(100 * first + 1..100 * first + 100);
    let file = [perf::start(), each(5000, |at| perf::sample(1, 1, at, &stack(at)))].concat();
    refuses(&file, "pmu convert in -f folded --max-memory 20", "needs more than 20 MiB");
}

#[test]
fn code_must_be_in_a_regular_file_whose_tables_fit_in_memory() {
    let trace = inputs::trace(inputs::BASE);
    refuses(&trace, "pmu pt flow in --raw /dev/zero@0", "it is not a regular file");
    refuses(&trace, "mkfifo f; pmu pt flow in --elf f", "it is not a regular file");
    refuses(&perf::start(), "pmu report -i in --elf /dev/zero", "it is not an ELF file");
    refuses(&perf::start(), "truncate -s 1T f; pmu report -i in --elf f", "it is not an ELF file");
    refuses(b"", "pmu qemu --kernel /dev/zero", "it is not a regular file");
    // Its first section says that there are 2³⁰ of them, and the file is long enough for that.
    let header =
        words(&[0x1_0102_464C_457F, 0, 0x1_003E_0002, 0, 0, 64, 64 << 32, 64 << 16 | 1 << 48]);
    let elf = [header, words(&[0, 0, 0, 0, 1 << 30, 0, 0, 0])].concat();
    let files = [("in", &perf::start()[..]), ("f", &elf)];
    says(&files, "truncate -s 1T f; pmu report -i in --elf f", false, "it is not an ELF file");
}

#[test]
fn a_list_of_symbols_that_is_endless_or_too_long_names_nothing() {
    let (map, sample) = (perf::map(1, 0x1000, 16, "//anon"), perf::sample(1, 1, 0, &[0x1004]));
    let files = [("in", &[perf::start(), map, sample].concat()[..]), ("list", b"1000 16 named\n")];
    for (preparation, name) in
        [(":", "named"), ("truncate -s 257M list", "0x1004"), ("ln -sf /dev/zero list", "0x1004")]
    {
        let line =
            format!("{preparation}; mkdir tmp; mv list tmp/perf-1.map; pmu report in --symfs .");
        says(&files, &line, true, name);
    }
}
