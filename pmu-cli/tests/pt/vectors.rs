//! Intel's test vectors and real recordings, through the command.

use crate::fixture::Fixture;
use pmu_tests::shared;
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;

/// A line of output: its kind, and its `name=value` fields. A bare word has the value 1.
#[derive(Debug)]
struct Line {
    kind: String,
    fields: BTreeMap<String, String>,
}

fn parse(line: &str, is_dump: bool) -> Line {
    let text = line.split(" (").next().unwrap().trim_matches(['[', ']']);
    let mut words = text.split(' ');
    let mut fields = BTreeMap::new();
    let mut kind = words.next().unwrap();
    if !line.starts_with('[') {
        fields.insert(if is_dump { "offset" } else { "ip" }.into(), format!("0x{kind}"));
        kind = if is_dump { words.next().unwrap() } else { "insn" };
    } else if kind == "error" {
        fields.insert("error".into(), words.next().unwrap().into());
    }
    let pairs = words.map(|word| word.split_once('=').unwrap_or((word, "1")));
    fields.extend(pairs.map(|(name, value)| (name.into(), value.into())));
    Line { kind: kind.into(), fields }
}

fn number(text: &str) -> Option<u64> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
}

fn agrees(line: &Line, expected: &Value, is_dump: bool) -> bool {
    let is_error = line.kind == "error";
    let fits = |name: &str, value: &Value| {
        let ours = line.fields.get(name).map(String::as_str);
        match (name, value) {
            ("kind", kind) => *kind == line.kind,
            // The next packet's offset shows the size.
            ("size" | "during_resync", _) => true,
            // libipt gives the offset that it had read ahead to, and 0 for no address.
            ("offset", _) if is_error && !is_dump => ours.is_some(),
            ("ip", ip) if is_error && ip == "0x0" => true,
            ("uncalibrated", _) => !line.fields.contains_key("tsc_per_cycle"),
            ("tsc_per_cycle", Value::Number(rate)) => {
                ours.and_then(|it| it.parse().ok()) == rate.as_f64()
            }
            (_, Value::Null) => ours.is_none(),
            (_, Value::Bool(flag)) => (ours == Some("1")) == *flag,
            (_, Value::Number(value)) => ours.and_then(number) == value.as_u64(),
            (_, Value::String(text)) if text.starts_with("0x") => {
                ours.and_then(number) == number(text)
            }
            (_, text) => ours == text.as_str(),
        }
    };
    let is_speculative = line.fields.contains_key("speculative");
    expected.as_object().unwrap().iter().all(|(name, value)| fits(name, value))
        && is_speculative == expected.get("speculative").is_some()
}

fn compare(output: &str, expected: &[Value], is_dump: bool) -> Result<(), String> {
    let lines: Vec<_> = output.lines().map(|line| parse(line, is_dump)).collect();
    match lines.iter().zip(expected).find(|(line, expected)| !agrees(line, expected, is_dump)) {
        Some((line, expected)) => Err(format!("{line:?} is not {expected}")),
        None if lines.len() == expected.len() => Ok(()),
        None => Err(format!("{} lines, not {}:\n{output}", lines.len(), expected.len())),
    }
}

fn bytes(hex: &Value) -> Vec<u8> {
    let pairs = hex.as_str().unwrap().as_bytes().chunks(2);
    pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], |list| list)
}

/// The flags that both subcommands take, and those for `flow` alone.
fn flags(fixture: &Fixture, vector: &Value) -> (String, String) {
    let (mut both, mut flow) = (String::new(), String::new());
    for (name, value) in vector["options"].as_object().unwrap() {
        let flag = format!(" --{}", name.replace('_', "-"));
        match name.as_str() {
            "addr_filters" => both.extend(list(value).iter().map(|range| {
                format!(
                    " --filter {}-{}",
                    range["a"].as_str().unwrap(),
                    range["b"].as_str().unwrap()
                )
            })),
            "tick_events" | "iflag_events" | "resync_on_error" => flow += &flag,
            // With no length of a cycle, a CYC packet gives no time.
            "no_calibration" if !vector["options"]["ignore_cyc"].is_boolean() => {
                both += " --ignore-cyc"
            }
            "no_calibration" => {}
            _ if value.is_boolean() => both += &flag,
            _ => both += &format!("{flag} {value}"),
        }
    }
    for (index, section) in list(&vector["image"]).iter().enumerate() {
        fixture.write(&format!("code{index}"), bytes(&section["bytes"]));
        flow += &format!(" --raw code{index}@{}", section["address"].as_str().unwrap());
    }
    (both, flow)
}

fn check(fixture: &Fixture, vector: &Value, cpu: &Value) -> Result<(), String> {
    fixture.write("trace", bytes(&vector["trace"]));
    let (mut both, flow) = flags(fixture, vector);
    if !cpu.is_null() {
        both += &format!(" --model {}/{}/{}", cpu["family"], cpu["model"], cpu["stepping"]);
    }
    let count = |line: String, expected: u64| match fixture.out(&(line + " --count")).trim() {
        printed if printed == expected.to_string() => Ok(()),
        printed => Err(format!("counted {printed}, not {expected}")),
    };

    let (dump, packets) = (format!("pmu pt dump trace{both}"), list(&vector["packets"]));
    compare(&fixture.out(&dump), packets, true)?;
    count(dump, packets.iter().filter(|packet| packet["kind"] != "error").count() as u64)?;
    let flow = format!("pmu pt flow trace{both}{flow}");
    if let Some(expected) = vector["flow"].as_array() {
        compare(&fixture.out(&flow), expected, false)?;
    }
    vector["insn_count"].as_u64().map_or(Ok(()), |expected| count(flow, expected))
}

#[test]
#[ignore = "needs ../shared/pt"]
fn every_vector_gives_its_packets_times_instructions_events_and_errors_on_each_of_its_cpus() {
    let (fixture, text) =
        (Fixture::with_shell(), fs::read_to_string(shared("pt/vectors.jsonl")).unwrap());
    let mut failures = Vec::new();
    for line in text.lines() {
        let vector: Value = serde_json::from_str(line).unwrap();
        let mut cpus = std::iter::once(&vector["cpu"]).chain(list(&vector["other_cpus"]));
        if let Err(failure) = cpus.try_for_each(|cpu| check(&fixture, &vector, cpu)) {
            failures.push(format!("{}: {failure}", vector["name"]));
        }
    }
    assert!(text.lines().count() > 100 && failures.is_empty(), "{}", failures.join("\n"));
}

fn kinds(dump: &str) -> BTreeMap<String, u64> {
    let mut kinds = BTreeMap::new();
    for line in dump.lines().filter(|line| !line.starts_with("[cpu")) {
        *kinds.entry(parse(line, true).kind).or_default() += 1;
    }
    kinds
}

#[test]
#[ignore = "needs ../shared/recordings"]
fn real_traces_have_the_packets_that_libipt_finds() {
    let (fixture, table) =
        (Fixture::with_shell(), fs::read_to_string(shared("recordings/expected.tsv")).unwrap());
    let mut expected: BTreeMap<&str, BTreeMap<String, u64>> = BTreeMap::new();
    for line in table.lines() {
        if let [file, metric, value] = line.split('\t').collect::<Vec<_>>()[..]
            && let Some(kind) = metric.strip_prefix("packet.")
        {
            expected.entry(file).or_default().insert(kind.into(), value.parse().unwrap());
        }
    }
    let check = |file: &str, flags: &str, expected: &BTreeMap<String, u64>| {
        fs::copy(shared("recordings").join(file), fixture.path(file)).unwrap();
        assert_eq!(
            kinds(&fixture.out(&format!("pmu pt dump {file} {flags}"))),
            *expected,
            "{file}"
        );
        let count = fixture.out(&format!("pmu pt dump {file} {flags} --count"));
        assert_eq!(count.trim(), expected.values().sum::<u64>().to_string(), "{file}");
        fs::remove_file(fixture.path(file)).unwrap();
    };
    expected.iter().for_each(|(file, kinds)| check(file, "", kinds));
    // Two of them were cut out of this file.
    check("skl-echo-intel-pt.perf.data", "--cpu 0", &expected["skl-echo-cpu0.pt"]);
    check("skl-echo-intel-pt.perf.data", "--cpu 3", &expected["skl-echo-cpu3.pt"]);
}
