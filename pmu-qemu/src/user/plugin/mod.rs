//! What runs inside QEMU.

mod risk;
mod syscalls;
mod translate;
mod writer;

use crate::qemu::{self, _exit, fail};
use crate::user::channel::{Channel, Shared};
use crate::user::{PROBE_ARGUMENT, PROBE_STATUS};
use std::ffi::{c_char, c_int};
use std::fs::File;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use writer::Writer;

/// QEMU 7 and 8 accept this version of the interface.
#[cfg(plugin)]
#[unsafe(export_name = "qemu_plugin_version")]
static VERSION: c_int = 1;

struct Plugin {
    shared: &'static Shared,
    qemu: PathBuf,
    /// The paths of this library, and of the channel.
    library: String,
    channel: String,
}

static PLUGIN: OnceLock<Plugin> = OnceLock::new();

fn plugin() -> &'static Plugin {
    PLUGIN.get().unwrap_or_else(|| fail("a callback came before the plugin was installed"))
}

impl Plugin {
    /// The `-plugin` of a QEMU that goes on in `ring`. There is none once the reader has gone, or
    /// if the program has given up the right to reach it.
    fn argument_after_exec(&self, ring: usize) -> Option<String> {
        let Self { shared, library, channel, .. } = self;
        let is_reachable = !shared.control.closed.load(Relaxed) && File::open(library).is_ok();
        is_reachable
            .then(|| format!("file={library},library={library},channel={channel},ring={ring}"))
    }
}

/// QEMU's entry. The arguments are `library=PATH`, `channel=PATH`, and after an exec `ring=N`.
///
/// # Safety
/// `arguments` must lead to `count` C strings.
#[cfg_attr(plugin, unsafe(export_name = "qemu_plugin_install"))]
unsafe extern "C" fn install(
    id: qemu::Id,
    _: &qemu::Info,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    // SAFETY: QEMU passes so many C strings.
    let arguments = unsafe { qemu::arguments(count, arguments) };
    if arguments.iter().any(|argument| argument == PROBE_ARGUMENT) {
        _exit(PROBE_STATUS);
    }
    let value = |name: &str| {
        arguments
            .iter()
            .find_map(|argument| argument.strip_prefix(name))
            .unwrap_or_default()
            .to_owned()
    };
    let (library, channel) = (value("library="), value("channel="));
    let mapped =
        File::options().read(true).write(true).open(&channel).and_then(|file| Channel::map(&file));
    let (Ok(mapped), Ok(qemu)) = (mapped, std::env::current_exe()) else {
        fail("the plugin cannot reach its channel")
    };
    PLUGIN.get_or_init(|| Plugin {
        shared: Box::leak(Box::new(mapped)).shared(),
        qemu,
        library,
        channel,
    });
    Writer::start_process(value("ring=").parse().ok(), false);
    register(id);
    0
}

extern "C" fn register(id: qemu::Id) {
    qemu::qemu_plugin_register_vcpu_tb_trans_cb(id, translate::on_translation, 0);
    qemu::qemu_plugin_register_vcpu_syscall_cb(id, syscalls::on_syscall);
    qemu::qemu_plugin_register_vcpu_syscall_ret_cb(id, syscalls::on_return);
}
