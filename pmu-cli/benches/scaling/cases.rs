//! Inputs of ordinary and of awkward shape, each as a function of its size.

use crate::inputs::{BASE, each, log, perf, trace};

type Files = Vec<(&'static str, Vec<u8>)>;

pub(crate) struct Case {
    pub(crate) name: &'static str,
    /// For bash. What comes before an `&&` is not timed.
    pub(crate) line: &'static str,
    /// The largest size that is within the reader's limits.
    pub(crate) most: u64,
    pub(crate) files: fn(u64) -> Files,
}

const fn case(name: &'static str, line: &'static str, most: u64, files: fn(u64) -> Files) -> Case {
    Case { name, line, most, files }
}

const INFO: &str = "pmu info --cpu in";
/// The program does not exist, which is found after the baseline has been read.
const BASELINE: &str = "pmu stat -e cycles --baseline in --max-regression 1 ./none; (($? != 101))";
const LIST: &str = "pmu list --events . --cpu icelake";
const REPORT: &str = "pmu report -i in --symfs . --children --top 0 --sort comm,pid,dso,symbol";
const CALLS: &str = "pmu pt calls in --symfs .";
const MANY: u64 = 3_000_000;
const KERNEL: u64 = 0xFFFF_FFFF_8100_0000;

#[rustfmt::skip]
pub(crate) const CASES: &[Case] = &[
    case("CPUID dump: processors", INFO, 90_000, |n| file(each(n, |_| leaf(0) + &leaf(1)))),
    case("CPUID dump: leaves", INFO, 200_000, |n| file(each(n + 1, leaf))),
    case("CPUID dump: one long line", INFO, MANY, |n| file([each(2, leaf), each(n, |_| "msr ")].concat())),
    case("script: lines", "pmu msr in", 500_000, |n| file(each(n, |_| "wrmsr 0x186 0x4100c0\nrun 9\n"))),
    case("script: one long line", "pmu msr in", 16_000_000, |n| file([b"rdmsr".into(), each(n, |_| ","), b"1".into()].concat())),
    case("baseline: events", BASELINE, 200_000, |n| file(each(n, baseline))),
    case("baseline: braces", BASELINE, MANY, |n| file([each(n, |_| "{\"a\":"), baseline(0).into()].concat())),
    case("event list", "pmu encode \"$(<in)\"", 10_000, |n| file([each(n, |_| "cycles:u,"), b"r1".into()].concat())),
    case("event file: events", LIST, 250_000, |n| events(n, 0, 0)),
    case("event file: a wrong name", "! pmu encode --events . E.X", 250_000, |n| events(n, 0, 0)),
    case("event file: members", LIST, 1_000_000, |n| events(1, n, 0)),
    case("mapfile: rows", LIST, 400_000, |n| events(1, 0, n)),
    case("log: samples", REPORT, MANY, |n| file(each(n, |at| log::sample(0, at, 0)))),
    case("log: tasks", REPORT, MANY, |n| file(each(n, |at| log::sample(0, at, at)))),
    case("log: reordered frames", REPORT, MANY, |n| file(each(n, |at| log::sample(0, (at ^ 511) + 1, 0)))),
    case("log: gaps", REPORT, MANY, |n| file(each(n, |at| log::sample(0, 2 * at, 0)))),
    case("log: boots", REPORT, 4096, |n| file(each(n, |boot| each(16, |at| log::sample(boot, at, at))))),
    case("log: false starts", REPORT, MANY, |n| file([log::sample(0, 0, 0), each(n, |_| "@\x1B@pmu1:")].concat())),
    case("log: one long line", REPORT, 100_000_000, |n| file([log::sample(0, 0, 0), vec![b'A'; n as usize]].concat())),
    case("perf.data: samples", REPORT, MANY, |n| sampled(n, |at| perf::sample(1, 1, at, &[BASE]))),
    case("perf.data: compressed", REPORT, MANY, |n| file(zstd::encode_all(&*stacks(n)[0].1, 1).unwrap())),
    case("perf.data: times in reverse", REPORT, MANY, |n| sampled(n, |at| perf::sample(1, 1, MANY - at, &[BASE]))),
    case("perf.data: rounds", REPORT, MANY, |n| sampled(n, |at| [perf::sample(1, 1, MANY - at, &[BASE]), perf::record(68, 0, &[])].concat())),
    case("perf.data: events", REPORT, 16_000, |n| file([perf::start(), each(n, |at| perf::event(at + 2)), each(n, |at| perf::sample(at + 2, 1, at, &[BASE]))].concat())),
    case("perf.data: mappings", REPORT, MANY, |n| sampled(n, |at| [mapping(at), perf::sample(1, 1, at, &[BASE + 64 * at])].concat())),
    case("perf.data: mappings and forks", REPORT, MANY, |n| sampled(n, |at| [mapping(at), perf::fork(at + 2), perf::sample(1, at + 2, at, &[BASE])].concat())),
    case("perf.data: threads, to Perfetto", "pmu convert in -f perfetto", MANY, |n| sampled(n, |at| [perf::exec(at, &format!("t{at}")), perf::sample(1, at, at, &[BASE])].concat())),
    case("perf.data: distinct stacks", REPORT, MANY, stacks),
    case("perf.data: distinct stacks, folded", "pmu convert in -f folded", MANY, stacks),
    case("perf.data: distinct stacks, as a flame graph", "pmu convert in -f flamegraph", MANY, stacks),
    case("perf.data: distinct stacks, to pprof", "pmu convert in -f pprof", MANY, stacks),
    case("perf.data: distinct stacks, to perf", "pmu convert in -f perf", MANY, stacks),
    case("symbols: a JIT's list", REPORT, MANY, |n| named(n, BASE, perf::map(1, BASE, 1 << 30, "//anon"), "tmp/perf-1.map", |at| format!("{:x} 1 f{at}\n", BASE + at))),
    case("symbols: kallsyms", REPORT, MANY, |n| named(n, KERNEL, perf::map_kernel(KERNEL, n), "proc/kallsyms", |at| format!("{:x} T {}\n", KERNEL + at, if at == 0 { "_text".into() } else { format!("f{at}") }))),
    case("symbols: ELF", "cc -nostdlib -shared f.s -o f && pmu report -i in --symfs . --top 0", 300_000, |n| named(n, BASE + 0x1000, perf::map(1, BASE, 1 << 30, "/f"), "f.s", |at| format!("f{at}: ret\n"))),
    case("PT: raw", "pmu pt calls in --raw code@0x400000", MANY, |n| with_code(each(n, |_| trace(BASE)))),
    case("PT: no PSB", "! pmu pt dump in", 60_000_000, |n| file(vec![2; n as usize])),
    case("PT: mappings", CALLS, MANY, |n| traced(n, |at| [perf::map(1, BASE + 64 * at, 64, "/code"), perf::chunk(1, at, 64 * at)].concat())),
    case("PT: mappings over one another", CALLS, MANY, |n| traced(n, |at| [perf::map(1, BASE - 2 * (at % 2), 64, "/code"), perf::chunk(1, at, 0)].concat())),
    case("PT: mappings and forks", CALLS, MANY, |n| traced(n, |at| [mapping(at + 1), perf::fork(at + 2), perf::chunk(1, at, 0)].concat())),
    case("PT: programs", CALLS, MANY, |n| traced(n, program)),
    case("PT: programs, to perf", "pmu convert in -f perf", MANY, |n| traced(n, program)),
];

fn file(bytes: Vec<u8>) -> Files {
    vec![("in", bytes)]
}

fn leaf(number: u64) -> String {
    format!("{number:#010x} 0x00: eax=0x00000001 ebx=0x756e6547 ecx=0x6c65746e edx=0x49656e69\n")
}

fn baseline(number: u64) -> String {
    format!("{{\"event\":\"r{number}\",\"count\":1,\"cpu\":\"icelake\",\"engine\":\"qemu\"}}\n")
}

/// Intel's files, with so many members in each event and rows in the mapfile that are of no use.
fn events(count: u64, members: u64, rows: u64) -> Files {
    let members = String::from_utf8(each(members, |at| format!(",\"m{at}\":0"))).unwrap();
    let event = |at| format!("{{\"EventName\":\"E.N{at}\",\"EventCode\":1,\"UMask\":1{members}}}");
    let events: Vec<_> = (0..count).map(event).collect();
    let header =
        "Family-model,Filename,EventType\nGenuineIntel-6-7E,e,core\nGenuineIntel-6-6A,e,core\n";
    let mapfile = [
        header.into(),
        each(rows, |at| format!("GenuineIntel-{}-{:X},e,core\n", 7 + at / 4096, at % 256)),
    ]
    .concat();
    vec![("mapfile.csv", mapfile), ("e", format!("[{}]", events.join(",")).into())]
}

fn mapping(number: u64) -> Vec<u8> {
    perf::map(1, BASE + 64 * number, 64, &format!("/file{number}"))
}

fn sampled(count: u64, records: impl Fn(u64) -> Vec<u8>) -> Files {
    file([perf::start(), each(count, records)].concat())
}

fn stacks(count: u64) -> Files {
    sampled(count, |at| perf::sample(1, 1, at, &[at, at / 4, at / 64, 0].map(|it| BASE + it)))
}

/// A sample in each of so many functions, and a file with a line for each.
fn named(
    count: u64,
    first: u64,
    map: Vec<u8>,
    path: &'static str,
    line: fn(u64) -> String,
) -> Files {
    let samples = each(count, |at| perf::sample(1, 1, at, &[first + at]));
    vec![("in", [perf::start(), map, samples].concat()), (path, each(count + 1, line))]
}

/// Each instruction of the code is a conditional jump to itself.
fn with_code(bytes: Vec<u8>) -> Files {
    vec![("in", bytes), ("code", [0x75, 0xFE].repeat(64))]
}

fn traced(count: u64, records: impl Fn(u64) -> Vec<u8>) -> Files {
    with_code([perf::traced(), perf::map(1, BASE, 64, "/code"), each(count, records)].concat())
}

fn program(number: u64) -> Vec<u8> {
    let (pid, own) = (number + 2, format!("/file{number}"));
    let maps = [perf::map(pid, BASE, 64, "/code"), perf::map(pid, 2 * BASE, 64, &own)].concat();
    [perf::exec(pid, "program"), maps, perf::chunk(pid, 0, 0)].concat()
}
