//! Intel's decoder, as the judge of a trace.

use crate::program::Program;
use pmu_core::Hardware;
use pmu_sim::Simulator;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

static JUDGE: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(env!("CARGO_CRATE_NAME"));
    let source = pmu_tests::workspace().join("tests/recorders/flow.c");
    let built = Command::new("cc").arg(source).arg("-o").arg(&program).arg("-lipt").status();
    assert!(built.is_ok_and(|status| status.success()), "this test needs cc and libipt-dev");
    program
});

/// What libipt found. It met no error.
#[derive(Default)]
pub(crate) struct Decoded {
    pub(crate) ips: Vec<u64>,
    /// The time after each instruction.
    pub(crate) times: Vec<u64>,
    pub(crate) ptwrites: Vec<u64>,
    /// How many instructions came before each.
    pub(crate) overflows: Vec<usize>,
    pub(crate) stops: usize,
}

/// How much libipt is told of the processor.
#[derive(Clone, Copy, Default)]
pub(crate) struct Judge {
    pub(crate) mtc_frequency: u64,
    pub(crate) knows_errata: bool,
}

impl Judge {
    #[track_caller]
    pub(crate) fn decode(self, cpu: &Simulator, trace: &[u8], programs: &[&Program]) -> Decoded {
        let folder = tempfile::tempdir().unwrap();
        let save = |name: String, bytes: &[u8]| {
            std::fs::write(folder.path().join(&name), bytes).unwrap();
            name
        };
        let (signature, clock) = (cpu.cpuid(1, 0).eax, cpu.cpuid(0x15, 0));
        let signature = if self.knows_errata { signature.into() } else { 0 };
        let ratio = cpu.read_msr(0xCE).unwrap() >> 8;
        let facts = [signature, self.mtc_frequency, clock.eax.into(), clock.ebx.into(), ratio];
        let mut command = Command::new(&*JUDGE);
        command.current_dir(&folder).arg(save("trace".into(), trace));
        command.args(facts.map(|fact| fact.to_string()));
        for program in programs {
            let base = program.base.to_string();
            command.arg(save(base.clone(), &program.code)).arg(base);
        }
        let output = command.output().unwrap();
        assert!(output.status.success(), "libipt did not start");

        let mut decoded = Decoded::default();
        for line in String::from_utf8(output.stdout).unwrap().lines() {
            let (first, second) = line[2..].split_once(' ').unwrap();
            let [first, second] = [first, second].map(|it| u64::from_str_radix(it, 16).unwrap());
            match &line[..1] {
                "i" => _ = (decoded.ips.push(first), decoded.times.push(second)),
                "w" => decoded.ptwrites.push(first),
                "o" => decoded.overflows.push(decoded.ips.len()),
                "s" => decoded.stops += 1,
                _ => {
                    let before = &trace[(first as usize).saturating_sub(64)..first as usize];
                    panic!(
                        "libipt's error {second}, after {:x?} and {before:02x?}",
                        decoded.ips.last()
                    )
                }
            }
        }
        decoded
    }
}

/// Like `assert_eq`, but shows only where two long paths part.
#[track_caller]
pub(crate) fn assert_same_path(decoded: &[u64], ran: &[u64], case: impl std::fmt::Debug) {
    let same = decoded.iter().zip(ran).take_while(|(decoded, ran)| decoded == ran).count();
    let around = |path: &[u64]| path[same.saturating_sub(2)..path.len().min(same + 3)].to_vec();
    assert!(
        decoded == ran,
        "{case:?}: {} were decoded and {} ran; they part at {same}: {:x?} against {:x?}",
        decoded.len(),
        ran.len(),
        around(decoded),
        around(ran)
    );
}
