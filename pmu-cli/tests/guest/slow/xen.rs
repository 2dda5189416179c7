//! Debian's Xen, whose virtual PMU drives ours for a paravirtual dom0.

use crate::guest::console::{Console, releases_and_cpus};
use crate::guest::distribution::{Linux, debian};
use crate::guest::pmu;

/// QEMU 7.2 cannot run a paravirtual guest with SMAP, with or without us.
const XEN_COMMAND_LINE: &str = "console=com1 vpmu=on smap=0";
const DOM0_COMMAND_LINE: &str = "console=hvc0 quiet panic=-1 nmi_watchdog=0";

#[test]
#[ignore = "needs qemu-system-x86, gcc, and apt for Debian's kernel and Xen"]
fn dom0_counts_and_samples() {
    for (release, cpu) in releases_and_cpus("6.1", "skylake") {
        let linux = Linux::new(&release, "xen").with_program("loop.s", &[]);
        let modules =
            format!("{} {DOM0_COMMAND_LINE},{}", linux.kernel.display(), linux.initrd().display());
        let mut command = pmu();
        command.args(["qemu", "--cpu", &cpu, "--kernel"]).arg(debian("xen").join("xen"));
        command.args(["--append", XEN_COMMAND_LINE, "--initrd", &modules, "--", "-m", "1G"]);
        let console = Console::of_command(&mut command, &[]);

        // A paravirtual kernel runs in ring 3, so `:u` counts its instructions too.
        let is_near = |count: u64, own: u64| (own..=own + own / 50).contains(&count);
        let counts = console.counts("stat");
        assert!(is_near(counts[0], 20_000_000) && is_near(counts[1], 9_999_999), "{counts:?}");
        let samples_at = |name, addresses: &[&str]| -> u64 {
            let tallies = console.tallies(name).into_iter();
            tallies.filter(|(_, ip)| addresses.contains(ip)).map(|(count, _)| count).sum()
        };
        assert!(is_near(samples_at("instructions", &["401005", "401007"]), 99));
        // With no skid, each sample is at the branch's target.
        assert!(is_near(samples_at("branches", &["401005"]), 99));
    }
}
