//! The kernels that count and sample on one CPU, with a PMU and without.

use super::{Booted, assert_in_order, has_x2apic};

#[test]
#[ignore = "needs qemu-system-x86_64"]
fn the_kernel_counts_and_samples_itself_with_real_nmis() {
    for (words, freeze) in [
        ("", "Streamlined"),
        ("cpu=haswell x2apic", "Legacy"),
        ("cpu=kvm-v2", "does not allow bit 12"),
    ] {
        // `pmu` tells of each #GP, which a probe of a hypervisor's PMU is bound to draw.
        let booted =
            Booted::by("profile", &format!("\"$EXAMPLES/boot\" {words} >serial.log 2>err"));
        let console = booted.run("cat serial.log");
        let counts = "20000 more instructions, 10000 more branches";
        assert_in_order(&console, &["is simulated", counts, "% warm", freeze, "PASS"]);
        assert_eq!(console.contains("no x2APIC"), words.contains("x2apic") && !has_x2apic());
        assert!(!booted.run("cat err").contains("warning"));
    }
}

#[test]
#[ignore = "needs qemu-system-x86_64"]
fn on_a_machine_with_no_pmu_the_kernels_say_why() {
    for (kernel, line) in [
        ("profile", "! \"$EXAMPLES/boot\" cpu=real"),
        ("profile", "! QEMU_FLAGS='-accel tcg' \"$EXAMPLES/boot\""),
        ("count", "\"$EXAMPLES/boot\" cpu=no-pmu"),
        ("sample", "\"$EXAMPLES/boot\""),
    ] {
        let console = Booted::by(kernel, &format!("{line} >serial.log")).run("cat serial.log");
        assert!(console.contains("`-enable-kvm -cpu host`"), "{console}");
        assert!(!console.contains("is simulated"), "{console}");
    }
}
