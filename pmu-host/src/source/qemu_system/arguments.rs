//! What to boot, and the arguments that tell QEMU so.

use super::image::{self, Format, Medium};
use crate::os::vm::{self, GuestError, Processors};
use crate::sys::launching::SharedFile;
use pmu_qemu::system::monitor::layout::MOST_CPUS;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// Names OVMF's image, if that is in none of the usual places.
const OVMF_VARIABLE: &str = "PMU_OVMF";
/// Where Debian, Fedora and Arch Linux keep the image that has both the code and the variables.
const USUAL_OVMF: [&str; 4] = [
    "/usr/share/ovmf/OVMF.fd",
    "/usr/share/OVMF/OVMF.fd",
    "/usr/share/edk2/ovmf/OVMF.stateless.fd",
    "/usr/share/edk2/x64/OVMF.4m.fd",
];

const NEEDS_TCG: &str = "the guest has to be emulated, so that its instructions can be seen";
const REFUSED: [(&str, &str); 8] = [
    ("accel", NEEDS_TCG),
    ("enable-kvm", NEEDS_TCG),
    ("cpu", "the processor is chosen with --cpu"),
    ("kernel", "use --kernel"),
    ("daemonize", "QEMU has to stay beside the simulator"),
    ("qtest", "CPUs are interrupted that way"),
    ("loadvm", "a snapshot does not hold the PMU"),
    ("incoming", "a snapshot does not hold the PMU"),
];
const NEEDS_PCI: &str = "the monitor is on a PCI device, so the machine must be `pc` or `q35`";

/// Each is left out if the user gives that option.
const DEFAULTS: [(&str, &str); 4] = [
    ("m", "512M"),
    ("display", "none"),
    ("serial", "stdio"),
    // An instruction takes a nanosecond, however long the simulator does. All CPUs then share one thread.
    ("icount", "shift=0,sleep=off"),
];

/// What to boot in QEMU.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Guest {
    /// A bzImage, a Multiboot kernel, an ELF file with a PVH note, or under UEFI an EFI program.
    pub kernel: Option<PathBuf>,
    /// Its initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// Its command line. A bzImage gets `console=ttyS0` too, unless this names a console.
    pub command_line: OsString,
    /// Raw images of disks and CDs. What the guest writes to them is thrown away.
    pub disks: Vec<PathBuf>,
    /// Whether the firmware is OVMF, and not SeaBIOS.
    pub is_uefi: bool,
    /// Further arguments for QEMU.
    pub qemu_arguments: Vec<OsString>,
}

/// QEMU's arguments, but for those that connect it to this process.
#[derive(Default)]
pub(super) struct Arguments {
    pub(super) words: Vec<OsString>,
    /// A file that the words name, and which has to outlast QEMU's start.
    program: Option<SharedFile>,
}

impl Arguments {
    fn add(&mut self, option: &str, value: impl AsRef<OsStr>) {
        self.words.extend([format!("-{option}").into(), value.as_ref().into()]);
    }
}

impl Guest {
    /// The firmware that `--uefi` would boot.
    pub fn ovmf() -> Option<PathBuf> {
        let named = std::env::var_os(OVMF_VARIABLE).filter(|name| !name.is_empty());
        named
            .map(PathBuf::from)
            .or_else(|| USUAL_OVMF.map(PathBuf::from).into_iter().find(|it| it.exists()))
    }

    /// The word after each use of an option of QEMU's.
    fn values_of(&self, option: &str) -> impl Iterator<Item = &str> {
        let words = || self.qemu_arguments.iter().map(|word| word.to_str().unwrap_or_default());
        let is_option =
            move |word: &str| word.starts_with('-') && word.trim_start_matches('-') == option;
        words()
            .zip(words().skip(1).chain([""]))
            .filter(move |(word, _)| is_option(word))
            .map(|it| it.1)
    }

    fn gives(&self, option: &str) -> bool {
        self.values_of(option).next().is_some()
    }

    pub(super) fn arguments(&self, processors: &Processors) -> Result<Arguments, GuestError> {
        self.check_options(processors.machines.len())?;
        let words = vec!["-nodefaults".into(), "-no-reboot".into()];
        let mut arguments = Arguments { words, ..Arguments::default() };
        // The monitor uses system-management mode, so the firmware must leave it alone.
        arguments.add("machine", "smm=off");
        arguments.add("cpu", vm::qemu_cpu(&processors.machines[0]));
        for (option, value) in DEFAULTS.into_iter().filter(|(option, _)| !self.gives(option)) {
            arguments.add(option, value);
        }
        if processors.machines.len() > 1 {
            arguments.add("smp", processors.machines.len().to_string());
        }
        if self.is_uefi {
            let ovmf = Self::ovmf().ok_or(GuestError::NoOvmf)?;
            image::head_of(&ovmf)?;
            arguments.add("bios", ovmf);
        }
        match &self.kernel {
            Some(kernel) => self.add_kernel(kernel, &mut arguments)?,
            None => self.add_firmware_defaults(&mut arguments)?,
        }
        for (number, disk) in self.disks.iter().enumerate() {
            // Only the first disk has to boot, and only if no kernel does.
            let medium =
                image::medium_of(disk, self.is_uefi, number == 0 && self.kernel.is_none())?;
            let options = match medium {
                Medium::Cd => "media=cdrom",
                Medium::Disk => "snapshot=on",
            };
            // In an option's value QEMU reads two commas as one.
            let path = std::path::absolute(disk)?.into_os_string();
            let parts = Vec::from_iter(path.as_bytes().split(|&byte| byte == b','));
            let value = [format!("format=raw,{options},file=").as_bytes(), &parts.join(&b",,"[..])]
                .concat();
            arguments.add("drive", OsString::from_vec(value));
        }
        arguments.words.extend(self.qemu_arguments.iter().cloned());
        Ok(arguments)
    }

    /// Refuses a machine in which the guest could not have a PMU.
    fn check_options(&self, cpus: usize) -> Result<(), GuestError> {
        let refuse = |option: &str, why| Err(GuestError::Option(option.into(), why));
        if let Some((option, why)) = REFUSED.into_iter().find(|(option, _)| self.gives(option)) {
            return refuse(option, why);
        } else if cpus > MOST_CPUS as usize {
            return Err(GuestError::TooManyCpus(cpus, MOST_CPUS));
        } else if cpus > 1 && self.gives("smp") {
            return refuse("smp", "--smp or --add-cpus has given the number of CPUs");
        } else if self.is_uefi && self.gives("bios") {
            return refuse("bios", "--uefi has chosen the firmware");
        }
        let machines = self.values_of("machine").chain(self.values_of("M"));
        for setting in machines.flat_map(|value| value.split(',')) {
            let why = match setting.split_once('=').unwrap_or(("type", setting)) {
                ("type", "microvm" | "isapc" | "none" | "nitro-enclave" | "x-remote") => NEEDS_PCI,
                ("type", name) if name.starts_with("xen") => NEEDS_TCG,
                ("accel", accelerators) if accelerators != "tcg" => NEEDS_TCG,
                ("smm", "on" | "auto" | "true" | "yes") => "the monitor needs SMM for itself",
                _ => continue,
            };
            return refuse(&format!("machine {setting}"), why);
        }
        Ok(())
    }

    fn add_kernel(&self, kernel: &Path, arguments: &mut Arguments) -> Result<(), GuestError> {
        let has_own_firmware = ["bios", "pflash"].iter().any(|option| self.gives(option))
            || self.values_of("drive").any(|value| value.contains("if=pflash"));
        let format = image::format_of(kernel, (!has_own_firmware).then_some(self.is_uefi))?;
        if format == Format::Efi {
            let padded = SharedFile::new(c"pmu-efi-program", &image::padded_efi_program(kernel)?)?;
            arguments.add("kernel", &padded.path);
            arguments.program = Some(padded);
        } else {
            arguments.add("kernel", kernel);
        }
        if let Some(initrd) = &self.initrd {
            // For Multiboot it is a list of modules, with their arguments.
            if format != Format::Multiboot {
                image::head_of(initrd)?;
            }
            arguments.add("initrd", initrd);
        }
        let text = self.command_line.to_string_lossy();
        let has_console = text.split_whitespace().any(|word| word.starts_with("console="));
        let mut command_line = OsString::new();
        if format == Format::BzImage && !has_console {
            command_line.push("console=ttyS0 ");
        }
        command_line.push(&self.command_line);
        arguments.add("append", &command_line);
        Ok(())
    }

    /// Adds what a machine needs in which the firmware looks for something to boot.
    fn add_firmware_defaults(&self, arguments: &mut Arguments) -> Result<(), GuestError> {
        if self.disks.is_empty() && self.qemu_arguments.is_empty() && !self.is_uefi {
            return Err(GuestError::NothingToBoot);
        }
        // Many boot loaders hang without a word unless there is a screen.
        let names_vga = |word: &OsString| word.to_string_lossy().to_lowercase().contains("vga");
        if !self.gives("vga") && !self.values_of("device").any(|it| names_vga(&it.into())) {
            arguments.add("vga", "std");
        }
        // If SeaBIOS finds nothing to boot it resets the machine, which ends the run.
        if !self.gives("boot") {
            arguments.add("boot", "reboot-timeout=0");
        }
        Ok(())
    }
}
