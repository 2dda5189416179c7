//! The conformance checks, as a kernel and as a disk image.

use super::{DEBUG_EXIT, pmu};
use crate::fixture::{Fixture, Ran, single_spaced};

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

/// A guest has no branch trace store and no uncore, and gets no spurious NMI for an early unmask.
const OF_A_GUEST: [&str; 2] = [
    "DIFFERENT what IA32_DEBUGCTL (0x1d9) takes; silicon bits 0-1,11-12; simulator bits 0-1,6-13",
    "DIFFERENT NMIs when a PMI's mask is cleared before its status; silicon 0; simulator 1",
];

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
#[ignore = "needs qemu-system-x86"]
fn the_virtual_pmu_differs_from_the_simulator_only_as_a_guests_should() {
    let fixture = fixture();
    fixture.succeed("\"$BUILD\" --kernel conformance");
    let boot = |cpu: &str| {
        let mut command = pmu();
        command.args(["qemu", "--cpu", cpu, "--kernel"]).arg(fixture.path("conformance"));
        let ran = Ran::of(command.args(DEBUG_EXIT));
        assert!(ran.status == DIFFERS && ran.out.contains("The report is complete"), "{}", ran.out);
        ran.out
    };

    let cpus = std::env::var("PMU_GUEST_CPUS").unwrap_or("haswell".into());
    for cpu in cpus.split_whitespace() {
        let report = boot(cpu);
        // The small cores have no bit 13, for the uncore's PMI.
        let last_bit = if cpu == "alderlake-e" { "6-12" } else { "6-13" };
        let expected = OF_A_GUEST.map(|it| it.replace("6-13", last_bit));
        assert_eq!(differences(&report), expected, "{cpu}: {report}");
        let mut skipped = report.lines().filter(|line| line.contains("skipped:"));
        let needs_more = |line: &&str| {
            !["PEBS", "PT", "bare metal", "METRICS"].iter().any(|it| line.contains(it))
        };
        assert_eq!(skipped.find(needs_more), None, "{cpu}");
    }

    let report = boot("miscounts");
    let doubled =
        "DIFFERENT instructions in 100 turns, on fixed counter 0; silicon 600; simulator 300";
    assert!(differences(&report).iter().any(|line| line == doubled), "{report}");
    let info = fixture.write("report.txt", report).out("pmu info --cpu report.txt");
    assert!(info.contains("family 6, model 0x7e"), "{info}");
}

/// `pmu qemu` boots only kernels, so it is given a GRUB that goes on from the disk.
#[test]
#[ignore = "needs qemu-system-x86, grub-pc-bin, grub-efi-amd64-bin, mtools and xorriso"]
fn the_image_shows_its_differences_on_the_screen() {
    let fixture = fixture();
    fixture.succeed(
        "\"$BUILD\" && grub-mkimage -O i386-pc -p '(hd0)/boot/grub' -o grub biosdisk iso9660",
    );
    let disk = "-drive file=pmu-conformance.iso,format=raw";
    fixture.succeed(&format!(
        "{WATCH} | pmu qemu --cpu sapphirerapids --kernel grub -- {WATCHED} {disk}"
    ));
    let report = fixture.out("cat report");
    assert_eq!(differences(&report), OF_A_GUEST, "{report}");
    assert!(report.contains("The report is complete"), "{report}");
    let [plain, marked] = ink(&fixture);
    assert!(plain > 5000 && marked > 300, "{plain} and {marked} pixels");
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
