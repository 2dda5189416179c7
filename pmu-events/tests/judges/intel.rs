//! Intel's files, read with no help from the product, and a processor for each row of the mapfile.

use pmu_core::{Capabilities, Encoding, Enumeration, Event, Microarch};
use pmu_events::Catalogue;
use pmu_sim::Machine;
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub(crate) fn shared(folder: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared").join(folder);
    assert!(path.is_dir(), "this test needs {}", path.display());
    path
}

/// One kind of core of one model.
pub(crate) struct Subject {
    pub(crate) key: String,
    /// The file's name, without `_core.json`.
    pub(crate) file: String,
    pub(crate) machine: Machine,
    pub(crate) on: Capabilities,
    pub(crate) catalogue: Catalogue,
    pub(crate) records: Vec<Record>,
}

impl Subject {
    /// What the product makes of a name, with Intel's files.
    pub(crate) fn encode(&self, name: &str) -> Result<Encoding, String> {
        let named = self.catalogue.find(name).ok_or("unknown")?;
        Event::named(named).encoding(&self.on).map_err(|refusal| refusal.to_string())
    }

    pub(crate) fn record(&self, name: &str) -> Option<&Record> {
        self.records.iter().find(|record| record.name == name)
    }

    /// The subjects with the same design, this one included.
    pub(crate) fn family(&self) -> impl Iterator<Item = &'static Self> {
        SUBJECTS.iter().filter(|other| other.on.microarch == self.on.microarch)
    }
}

impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.key, self.file)
    }
}

pub(crate) struct Record {
    pub(crate) name: String,
    /// With the first code, where there are several.
    pub(crate) config: u64,
    pub(crate) msrs: Vec<u64>,
    pub(crate) msr_value: u64,
    /// The general-purpose counters. A fixed event has none.
    pub(crate) counters: u32,
    /// `Precise`, or in the older files `PEBS`.
    pub(crate) is_precise: bool,
    /// `PEBScounters` and `PDISTCounter`, as bits of the global registers, if the file has them.
    pub(crate) pebs_counters: Option<u64>,
    pub(crate) pdist_counters: Option<u64>,
    pub(crate) is_taken_alone: bool,
}

fn number(text: &str) -> u64 {
    let text = text.trim().to_lowercase();
    text.strip_prefix("0x")
        .map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16))
        .unwrap()
}

fn record(event: &Value) -> Record {
    let list = |field: &str| event[field].as_str().unwrap_or("0").split(',').map(number);
    let first = |field| list(field).next().unwrap();
    let counters = if event["CounterHTOff"].is_null() { "Counter" } else { "CounterHTOff" };
    let set = |field: &str| {
        let numbers =
            event[field].as_str()?.split(',').filter(|it| it.trim().parse::<u8>().is_ok());
        Some(numbers.map(|it| 1 << number(it)).sum())
    };
    Record {
        is_precise: first("Precise") | first("PEBS") != 0,
        pebs_counters: set("PEBScounters"),
        pdist_counters: set("PDISTCounter"),
        is_taken_alone: first("TakenAlone") != 0,
        name: event["EventName"].as_str().unwrap().into(),
        config: first("EventCode")
            | first("UMask") << 8
            | first("EdgeDetect") << 18
            | first("AnyThread") << 21
            | first("Invert") << 23
            | first("CounterMask") << 24
            | first("Equal") << 36
            | first("UMaskExt") << 40,
        msrs: list("MSRIndex").filter(|&msr| msr != 0).collect(),
        msr_value: first("MSRValue"),
        counters: match event[counters].as_str().unwrap().starts_with("Fixed") {
            true => 0,
            false => list(counters).map(|counter| 1 << counter).sum(),
        },
    }
}

pub(crate) fn enumerate(machine: &Machine) -> Enumeration {
    Enumeration::read(&|leaf, subleaf| machine.cpuid(leaf, subleaf))
}

/// Real processors by the names of their dumps.
pub(crate) static DUMPS: LazyLock<Vec<(String, Machine)>> = LazyLock::new(|| {
    let mut paths: Vec<_> =
        fs::read_dir(shared("cpus")).unwrap().map(|e| e.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "cpuid"));
    paths.sort();
    let load = |path: &PathBuf| {
        let machine = Machine::from_dump(&fs::read_to_string(path).unwrap()).unwrap().remove(0);
        (path.file_stem().unwrap().to_str().unwrap().into(), machine)
    };
    paths.iter().map(load).collect()
});

/// The dump of the model, or else one of its design, or else of the newest design of its line,
/// with this signature put in.
fn machine(family: u32, model: u32, stepping: u32, core: u32) -> Machine {
    let (base, extension) = (family.min(15), family.saturating_sub(15));
    let signature = extension << 20 | (model >> 4) << 16 | base << 8 | (model & 15) << 4 | stepping;
    let disguise = |machine: &Machine| {
        let machine = machine.clone().with_cpuid(1, 0, |leaf| leaf.eax = signature);
        if core == 0 { machine } else { machine.with_cpuid(0x1A, 0, |leaf| leaf.eax = core) }
    };
    let newest =
        if core >> 24 == 0x40 { "pantherlakel-01-c06c3-p" } else { "pantherlakel-01-c06c3-e" };
    let newest = &DUMPS.iter().find(|(name, _)| name == newest).unwrap().1;
    let design = Microarch::of(&enumerate(&disguise(newest)));
    let dumps = DUMPS.iter().map(|(_, machine)| (enumerate(machine), machine));
    let best = dumps
        .filter(|(cpuid, _)| !cpuid.hypervisor && Microarch::of(cpuid) == design)
        .max_by_key(|(cpuid, _)| u32::from(cpuid.model) == model);
    let machine = disguise(best.map_or(newest, |(_, machine)| machine));
    use Microarch::*;
    match design {
        // With SMT off these have eight counters, and the files say which events may use them.
        SandyBridge | IvyBridge | Haswell | Broadwell | Skylake => {
            machine.with_cpuid(0xA, 0, |leaf| leaf.eax = leaf.eax & !0xFF00 | 8 << 8)
        }
        // No dump of it is at hand, and its file knows two counters fewer than its forerunner's.
        CoyoteCove => machine.with_cpuid(0x23, 1, |leaf| leaf.eax = 0xFF),
        _ => machine,
    }
}

pub(crate) static SUBJECTS: LazyLock<Vec<Subject>> = LazyLock::new(|| {
    let directory = shared("events");
    let mapfile = fs::read_to_string(directory.join("mapfile.csv")).unwrap();
    let rows = mapfile.lines().map(|line| line.split(',').collect::<Vec<_>>());
    let subject = |row: Vec<&str>| {
        let key: Vec<_> = row[0].split('-').collect();
        let hex = |text: &str| u32::from_str_radix(text, 16).unwrap();
        let stepping = key.get(3).map_or(1, |set| hex(&set[1..2]));
        let core = if row[3] == "core" { 0 } else { number(row[4]) << 24 | number(row[5]) };
        let machine = machine(key[1].parse().unwrap(), hex(key[2]), stepping, core as u32);
        let (cpuid, path) = (enumerate(&machine), directory.join(&row[2][1..]));
        let catalogue = Catalogue::new(&cpuid, Some(&directory)).unwrap();
        assert_eq!(catalogue.file(), Some(&*path), "{}", row[0]);
        let json: Value = serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap();
        Subject {
            key: row[0].into(),
            file: row[2].rsplit('/').next().unwrap().replace("_core.json", ""),
            on: Capabilities::expected(cpuid).unwrap(),
            records: json["Events"].as_array().unwrap().iter().map(record).collect(),
            machine,
            catalogue,
        }
    };
    rows.filter(|row| matches!(row[3], "core" | "hybridcore")).map(subject).collect()
});

/// Fails with every complaint at once.
#[track_caller]
pub(crate) fn assert_none(complaints: impl IntoIterator<Item = String>) {
    let complaints: Vec<_> = complaints.into_iter().collect();
    assert!(complaints.is_empty(), "{} complaints:\n{}", complaints.len(), complaints.join("\n"));
}
