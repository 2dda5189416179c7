//! The conformance checks, as a kernel and as a disk image.

use super::{DEBUG_EXIT, PASSED};
use crate::fixture::{Fixture, single_spaced};

/// The exit status of a kernel that has found a difference.
const DIFFERS: i32 = 35;

/// Commands for QEMU's monitor: once the report has ended, save the screen and quit.
const WATCH: &str = "{ for _ in $(seq 1500); do grep -qs '^The report' report && break; sleep 0.2; done; \
                     sleep 1; echo screendump screen; echo quit; }";
const WATCHED: &str = "-serial file:report -monitor stdio -vga std";

fn fixture() -> Fixture {
    Fixture::with_cargo()
        .with("BUILD", concat!(env!("CARGO_MANIFEST_DIR"), "/../conformance/build"))
}

/// Each difference, on one line.
fn differences(report: &str) -> Vec<String> {
    let lines = Vec::from_iter(report.lines().map(single_spaced));
    let starts =
        |three: &&[String]| ["DIFFERENT", "UNSTEADY"].iter().any(|it| three[0].starts_with(it));
    lines.windows(3).filter(starts).map(|three| three.join("; ")).collect()
}

/// The virtual PMU has no branch trace store and no uncore, and gives no spurious NMI for an early unmask.
const OF_THE_VIRTUAL_PMU: [&str; 2] = [
    "DIFFERENT what IA32_DEBUGCTL (0x1d9) takes; silicon bits 0-1,11-12; simulator bits 0-1,6-8,11-13",
    "DIFFERENT NMIs when a PMI's mask is cleared before its status; silicon 0; simulator 1",
];

/// The flags of each machine in a variable, between commas. `.ci/long` asks for more than the `usual` one.
fn machines(variable: &str, usual: &str) -> Vec<String> {
    std::env::var(variable).unwrap_or(usual.into()).split(',').map(single_spaced).collect()
}

/// The number of CPUs that a machine's flags give it.
fn cpus_of(machine: &str) -> usize {
    let after = |flag| machine.split_once(flag)?.1.split([' ', ':']).next()?.parse().ok();
    after("--smp ").unwrap_or(1) + after("--add-cpus ").unwrap_or(0)
}

/// How many pixels of the saved screen are a bright white, and how many a bright yellow.
fn ink(fixture: &Fixture) -> [usize; 2] {
    let screen = std::fs::read(fixture.path("screen")).unwrap();
    let pixels = screen.splitn(4, |&byte| byte == b'\n').last().unwrap();
    let bright = || pixels.chunks_exact(3).filter(|pixel| pixel[0] > 200);
    [
        bright().filter(|pixel| pixel[2] > 200).count(),
        bright().filter(|pixel| pixel[2] < 100).count(),
    ]
}

#[test]
#[ignore = "needs qemu-system-x86, grub-pc-bin, grub-efi-amd64-bin, mtools and xorriso"]
fn the_image_finds_no_difference_on_any_cpu_of_a_guest() {
    let fixture = fixture();
    fixture.succeed("WORDS=every-cpu \"$BUILD\"");
    for machine in machines("PMU_MACHINES", "--cpu sapphirerapids") {
        let exit = DEBUG_EXIT.join(" ");
        let ran = fixture
            .run(&format!("timeout 600 pmu qemu {machine} --disk pmu-conformance.iso {exit}"));
        let report = &ran.out;
        assert_eq!((differences(report), ran.status), (vec![], PASSED), "{machine}: {report}");
        assert!(report.contains("PMU is simulated"), "{machine}: {report}");
        for group in ["PMI: delivery", "LBR: entries", "PEBS: the record", "PT: packets"] {
            let is_same = |line: &&str| line.starts_with(group) && line.contains(" same");
            let found = report.lines().filter(is_same).count();
            let is_absent = group.starts_with("PT") && machine.contains("haswell");
            let expected = if is_absent { 0 } else { cpus_of(&machine) };
            assert_eq!(found, expected, "{machine}, {group}: {report}");
        }
    }
}

#[test]
#[ignore = "needs qemu-system-x86, grub-pc-bin, grub-efi-amd64-bin, mtools and xorriso"]
fn the_virtual_pmu_differs_only_as_it_should_and_the_screen_shows_that() {
    let fixture = fixture();
    fixture.succeed("\"$BUILD\"");
    for machine in machines("PMU_VPMU_MACHINES", "--cpu haswell --vpmu emulated") {
        let boot = format!("pmu qemu {machine} --disk pmu-conformance.iso -- {WATCHED}");
        fixture.succeed(&format!("rm -f report screen; {WATCH} | {boot}"));
        let report = fixture.out("cat report");
        assert!(report.contains("The report is complete"), "{machine}: {report}");
        // The small cores have no bit 13, for the uncore's PMI.
        let last_bit = if machine.contains("alderlake-e") { "8,11-12" } else { "8,11-13" };
        let expected = OF_THE_VIRTUAL_PMU.map(|it| it.replace("8,11-13", last_bit));
        assert_eq!(differences(&report), expected, "{machine}: {report}");
        let mut skipped = report.lines().filter(|line| line.contains("skipped:"));
        let needs_more = |line: &&str| {
            !["PEBS", "PT", "bare metal", "METRICS", "VT-x"].iter().any(|it| line.contains(it))
        };
        assert_eq!(skipped.find(needs_more), None, "{machine}");
        let [plain, marked] = ink(&fixture);
        assert!(plain > 5000 && marked > 300, "{machine}: {plain} and {marked} pixels");
    }
}

#[test]
#[ignore = "needs qemu-system-x86"]
fn the_bare_kernel_finds_a_pmu_that_miscounts() {
    let fixture = fixture();
    fixture.succeed("\"$BUILD\" --kernel checks");
    let exit = DEBUG_EXIT.join(" ");
    let ran = fixture.run(&format!("timeout 600 pmu qemu --cpu miscounts --kernel checks {exit}"));
    let doubled =
        "DIFFERENT instructions in 100 turns, on fixed counter 0; silicon 600; simulator 300";
    let has_found = differences(&ran.out).iter().any(|line| line == doubled);
    assert!(has_found && ran.status == DIFFERS, "{}", ran.out);
    let info = fixture.write("report.txt", ran.out).out("pmu info --cpu report.txt");
    assert!(info.contains("family 6, model 0x7e"), "{info}");
}

/// `PMU_FIRMWARE` names another firmware than SeaBIOS.
#[test]
#[ignore = "needs qemu-system-x86, grub-pc-bin, grub-efi-amd64-bin, mtools and xorriso"]
fn the_image_boots_from_a_usb_stick_and_visits_other_cpus() {
    let fixture = fixture();
    fixture.succeed("WORDS=every-cpu \"$BUILD\" image");
    let machine =
        "-nodefaults -no-reboot -display none -smp 3 ${PMU_FIRMWARE:+-bios \"$PMU_FIRMWARE\"}";
    let stick = "-drive file=image,format=raw,if=none,id=stick,readonly=on \
                 -device qemu-xhci -device usb-storage,drive=stick";
    fixture.succeed(&format!("{WATCH} | qemu-system-x86_64 {machine} {WATCHED} {stick}"));
    let report = fixture.out("cat report");
    assert!((0..3).all(|id| report.contains(&format!("CPU with APIC id {id}, by"))), "{report}");
    assert_eq!(report.matches("shows no Intel processor").count(), 3, "{report}");
    assert!(report.contains("The report is complete: nothing was checked"), "{report}");
    let [plain, marked] = ink(&fixture);
    assert!(plain > 5000 && marked == 0, "{plain} and {marked} pixels");
}

#[test]
fn the_image_is_never_built_onto_a_device() {
    fixture().refuses("mkfifo stick && \"$BUILD\" stick", "stick is not a regular file");
}
