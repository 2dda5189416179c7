//! The commands that run no program.

use crate::fixture::Fixture;
use pmu_tests::shared;
use serde_json::{Value, json};
use std::fs;

fn objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn info(fixture: &Fixture, arguments: &str) -> Value {
    serde_json::from_str(&fixture.succeed(&format!("pmu info --json {arguments}")).out).unwrap()
}

const DUMP: &str = "CPU:
   0x00000000 0x00: eax=0x0000000a ebx=0x756e6547 ecx=0x6c65746e edx=0x49656e69
   0x00000001 0x00: eax=0x000006f2 ebx=0x00000000 ecx=0x00000000 edx=0x00000000
   0x0000000a 0x00: eax=0x07280202 ebx=0x00000000 ecx=0x00000000 edx=0x00000000
";

#[test]
fn info_shows_what_cpuid_says_beside_what_the_driver_knows() {
    let fixture = Fixture::new();
    let found = info(&fixture, "--cpu AlderLake-P");
    assert_eq!(
        [&found["gp_mask"], &found["driver"]["gp_mask"], &found["no_pmu"]],
        [&json!(0x3F), &json!(0xFF), &Value::Null]
    );
    assert!(
        fixture.succeed("pmu info --cpu alderlake-p").out.contains("8 of 48 bits (CPUID says 6)")
    );
    assert!(fixture.succeed("pmu info --cpu firmware-owned").out.contains("gp0,fixed1"));
    assert!(fixture.succeed("pmu info --cpu no-pmu").out.contains("the hypervisor hides the PMU"));
    assert!(info(&fixture, "--cpu qemu-tcg")["driver"].is_null());
    let this_machine = fixture.succeed("pmu info --json").out;
    let vendor = serde_json::from_str::<Value>(&this_machine).unwrap()["vendor"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(fs::read_to_string("/proc/cpuinfo").unwrap().contains(&vendor));
}

#[test]
fn a_dump_reads_the_same_as_windows_saves_it() {
    let fixture = Fixture::new();
    let utf16: Vec<u8> = format!("\u{feff}{}", DUMP.replace('\n', "\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    fs::write(fixture.path("plain"), DUMP).unwrap();
    fs::write(fixture.path("utf16"), utf16).unwrap();
    let found = info(&fixture, "--cpu plain");
    assert_eq!([&found["fixed_count"], &found["driver"]["fixed_count"]], [&json!(0), &json!(3)]);
    assert_eq!(info(&fixture, "--cpu utf16"), found);
}

#[test]
fn a_bad_processor_is_an_error_that_names_the_place() {
    let fixture = Fixture::new();
    fs::write(fixture.path("cut"), &DUMP[..DUMP.len() - 5]).unwrap();
    fixture.fail("pmu info --cpu cut", 1, "cut: line 4: expected");
    fixture.fail("pmu info --cpu skylak", 1, "the presets are nehalem, haswell");
    fixture.fail("pmu info --cpu /dev/zero", 1, "limit of 16 MiB");
    fixture.fail("pmu info --cpu skylake --cpu-index 1", 1, "has no processor 1");
}

#[test]
#[ignore = "needs ../shared/cpus"]
fn info_agrees_with_every_row_of_the_table() {
    let (fixture, table) =
        (Fixture::new(), fs::read_to_string(shared("cpus/expected.tsv")).unwrap());
    let mut rows = table.lines().map(|line| line.split('\t').collect::<Vec<_>>());
    let columns = rows.next().unwrap();
    let mut checked = 0;
    for row in rows {
        fs::copy(shared(&format!("cpus/{}", row[0])), fixture.path(row[0])).unwrap();
        let found = info(&fixture, &format!("--cpu {}", row[0]));
        for (column, cell) in
            columns.iter().zip(&row).skip(1).take_while(|(column, _)| **column != "source")
        {
            let number = cell
                .strip_prefix("0x")
                .map_or_else(|| cell.parse(), |digits| u64::from_str_radix(digits, 16));
            assert_eq!(
                found[column],
                number.map_or(json!(cell), Value::from),
                "{column} of {}",
                row[0]
            );
        }
        checked += 1;
    }
    assert!(checked >= 147);
}

#[test]
fn msr_answers_each_command_in_one_line() {
    let (fixture, script) = (
        Fixture::new(),
        b"# count\r\nwrmsr 0x186 0x4100c0\r\n\r\nrun 5\r\nrdpmc 0\r\nwrmsr 0x38f 0x10\r\n",
    );
    let ran = fixture.feed("pmu msr --cpu skylake", script);
    let expected = "ok IA32_PERFEVTSEL0 event=0xc0 USR EN\nok 5 user instructions\n0x5 IA32_PMC0\n\
        #GP IA32_PERF_GLOBAL_CTRL: the value sets reserved bit 4; this processor does not allow PMC4 here\n";
    assert_eq!((ran.status, ran.out.as_str()), (0, expected));
    fs::write(fixture.path("script"), "rdmsr 0xc1\nrdmsr c1\n").unwrap();
    fixture.fail("pmu msr script", 1, "script: line 2: `c1` is not a number");
}

#[test]
fn encode_answers_every_name_and_fails_if_one_is_unknown() {
    let ran = Fixture::new().run("pmu encode --cpu skylake --json mem_load_retired.l3_miss NO.SUCH cycles:u cpu/event=0xb7,umask=1,offcore_rsp=5,cmask=2,inv/ slots");
    let found = objects(&ran.out);
    assert_eq!(
        found[0],
        json!({"name": "mem_load_retired.l3_miss", "config": 0x20D1, "config1": 0, "counters": [0, 1, 2, 3]})
    );
    assert_eq!(found[2]["counters"], json!([0, 1, 2, 3, 33]));
    assert_eq!([&found[3]["config"], &found[3]["config1"]], [&json!(0x0280_01B7), &json!(5)]);
    assert!(
        ran.status == 1 && found[1]["error"].is_string() && found[4]["error"].is_string(),
        "{ran:?}"
    );
}

#[test]
fn an_event_of_one_fixed_counter_is_offered_no_other() {
    let found =
        objects(&Fixture::new().succeed("pmu encode --json INST_RETIRED.PREC_DIST ref-cycles").out);
    assert_eq!([&found[0]["counters"], &found[1]["counters"]], [&json!([32]), &json!([34])]);
}

#[test]
fn list_describes_the_events_that_fit_and_writes_them_as_rust() {
    let fixture = Fixture::new();
    let listed = fixture.succeed("pmu list --cpu skylake mem_load*L3_MISS").out;
    assert!(listed.starts_with("  MEM_LOAD_RETIRED.L3_MISS\n       ["), "{listed}");
    fixture.fail("pmu list brnaches", 1, "near it: branches");
    let rust = fixture
        .succeed("pmu list --emit-rust --cpu skylake --also-for alderlake cycles mem_load*L3_MISS")
        .out;
    assert!(
        rust.contains("pub const CYCLES")
            && rust.contains("pub const MEM_LOAD_RETIRED_L3_MISS")
            && !rust.contains("REF_CYCLES"),
        "{rust}"
    );
    fixture.fail("pmu list --emit-rust cylces", 1, "did you mean cycles");
}

#[test]
#[ignore = "needs ../shared/events"]
fn intels_files_are_found_by_flag_or_by_variable() {
    let fixture = Fixture::new();
    std::os::unix::fs::symlink(shared("events"), fixture.path("intel")).unwrap();
    let encode = "pmu encode --cpu sapphirerapids --json FRONTEND_RETIRED.LATENCY_GE_512";
    let by_flag = fixture.succeed(&format!("{encode} --events intel")).out;
    assert_eq!(objects(&by_flag)[0]["config1"], json!(0x62_0006));
    assert_eq!(
        fixture.command(encode).env("PMU_EVENTS", "intel").output().unwrap().stdout,
        by_flag.as_bytes()
    );
    assert_eq!(fixture.run(encode).status, 1);
    assert!(fixture.succeed("pmu list --events intel").out.lines().count() > 600);
}
