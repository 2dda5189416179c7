//! Our encodings against libpfm4's. A small C program asks it, so that nothing else links it.

use crate::intel::{SUBJECTS, Subject, assert_none};
use crate::libpfm4_differences::DIFFERENCES;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

/// Each core PMU of libpfm4 4.13 for which Intel has a file, that file, and the number of names
/// that both know.
const PMUS: &[(&str, &str, usize)] = &[
    ("atom", "bonnell", 166),
    ("slm", "Silvermont", 56),
    ("knl", "knightslanding", 69),
    ("knm", "knightslanding", 69),
    ("glm", "goldmont", 80),
    ("tmt", "snowridgex", 30),
    ("nhm", "NehalemEP", 316),
    ("nhm_ex", "NehalemEX", 312),
    ("wsm", "WestmereEP-SP", 283),
    ("wsm_dp", "WestmereEP-DP", 281),
    ("wsm_dp", "WestmereEX", 326),
    ("snb", "sandybridge", 222),
    ("snb_ep", "Jaketown", 222),
    ("ivb", "ivybridge", 223),
    ("ivb_ep", "ivytown", 227),
    ("hsw", "haswell", 301),
    ("hsw_ep", "haswellx", 304),
    ("bdw", "broadwell", 295),
    ("bdw_ep", "broadwellx", 298),
    ("bdw_ep", "broadwellde", 298),
    ("skl", "skylake", 242),
    ("skx", "skylakex", 262),
    ("clx", "cascadelakex", 264),
    ("icl", "icelake", 323),
    ("icl", "tigerlake", 238),
    ("icl", "rocketlake", 323),
    ("icx", "icelakex", 336),
    ("spr", "sapphirerapids", 354),
];

/// The ring, interrupt and enable bits, which libpfm4 sets and perf's `config` leaves out.
const CONTROL_BITS: u64 = 0x53_0000;

/// libpfm4's `config` and `config1` for each of the subject's names that it knows.
fn ask<'a>(folder: &Path, pmu: &str, subject: &'a Subject) -> BTreeMap<&'a str, (u64, u64)> {
    // Its unit masks have underscores where Intel's names have further dots.
    let spellings = |name: &str| {
        let joined = name.replacen('.', ":", 1).replace('.', "_");
        format!("{pmu}::{name}\n{pmu}::{joined}\n")
    };
    let names = || subject.records.iter().map(|record| record.name.as_str());
    fs::write(folder.join("names"), names().map(spellings).collect::<String>()).unwrap();
    let output = Command::new(folder.join("encode"))
        .env("LIBPFM_FORCE_PMU", pmu)
        .stdin(File::open(folder.join("names")).unwrap())
        .output()
        .unwrap();
    let answers: Vec<_> = str::from_utf8(&output.stdout).unwrap().lines().collect();
    assert_eq!(answers.len(), 2 * subject.records.len(), "libpfm4 failed on {pmu}");
    let hex = |text| u64::from_str_radix(text, 16).unwrap();
    let known = names().zip(answers.chunks(2)).filter_map(|(name, answers)| {
        let (selector, extra) = answers.iter().find_map(|answer| answer.split_once(' '))?;
        Some((name, (hex(selector) & !CONTROL_BITS, hex(extra))))
    });
    known.collect()
}

#[test]
#[ignore = "needs libpfm4-dev 4.13, a C compiler, and Intel's files and the dumps in ../shared"]
fn encodings_agree_but_for_the_listed_differences() {
    let folder = tempfile::tempdir().unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/judges/encode.c");
    let mut cc = Command::new("cc");
    let built = cc.arg(source).arg("-o").arg(folder.path().join("encode")).arg("-lpfm").status();
    assert!(built.is_ok_and(|status| status.success()), "this test needs cc and libpfm4-dev");

    let mut unseen = BTreeSet::new();
    for difference in DIFFERENCES {
        for pmu in difference.pmus.split(' ') {
            unseen.extend(difference.events.iter().map(|&(name, theirs)| (pmu, name, theirs)));
        }
    }
    let (listed, mut complaints) = (unseen.clone(), Vec::new());
    for &(pmu, file, expected) in PMUS {
        let subject = SUBJECTS.iter().find(|subject| subject.file == file).unwrap();
        let (answers, mut differences) = (ask(folder.path(), pmu, subject), 0);
        for (&name, &theirs) in &answers {
            let ours = subject.encode(name).map(|ours| (ours.config, ours.config1)).unwrap();
            if ours != theirs {
                differences += 1;
                unseen.remove(&(pmu, name, theirs));
                if !listed.contains(&(pmu, name, theirs)) {
                    complaints.push(format!("{pmu} {name}: {ours:x?}, and libpfm4 {theirs:x?}"));
                }
            }
        }
        println!("| `{pmu}` | {file} | {} | {differences} |", answers.len());
        if answers.len() != expected {
            complaints.push(format!("{pmu} knows {} names of {file}", answers.len()));
        }
    }
    complaints.extend(unseen.iter().map(|listed| format!("{listed:x?} is no difference")));
    assert_none(complaints);
}
