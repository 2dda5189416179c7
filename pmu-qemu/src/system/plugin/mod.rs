//! What runs inside QEMU.
//!
//! Until the host watches, only the monitor's reports have callbacks, and the guest runs at QEMU's
//! own speed. Then everything is translated again, with a callback for each block.

mod link;
mod monitor;
mod opcodes;
mod tracer;
mod versions;

use crate::qemu::{self, NO_REGISTERS};
use crate::system::layout::rom;
use crate::system::wire::Message;
use link::Link;
use monitor::{Monitor, UPPER_MEMORY};
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_uint};
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicPtr, Ordering};
use tracer::Tracer;
use versions::InlineCounter;

/// The length of CPUID, RDMSR, WRMSR and RDPMC with no prefix.
const USUAL_LENGTH: u8 = 2;

struct Plugin {
    id: qemu::Id,
    link: Link,
    monitor: Option<Monitor>,
    tracer: Tracer,
    /// The length of each instruction that can exit, by its address. Prefixes make it longer than usual.
    lengths: BTreeMap<u64, u8>,
    /// Whether the guest's blocks get callbacks.
    instruments: bool,
    /// Whether QEMU has been asked to translate everything again, and has not begun yet.
    is_resetting: bool,
}

static PLUGIN: AtomicPtr<Plugin> = AtomicPtr::new(std::ptr::null_mut());

#[inline]
fn with_plugin(f: impl FnOnce(&mut Plugin)) {
    // SAFETY: it is set before any callback is registered. All callbacks come from the thread of
    // the only CPU, and none from within another.
    f(unsafe { &mut *PLUGIN.load(Ordering::Relaxed) });
}

/// QEMU's entry.
///
/// # Safety
/// `arguments` must lead to `count` C strings, which name a socket that nothing else in QEMU uses.
#[cfg_attr(plugin, unsafe(export_name = "qemu_plugin_install"))]
unsafe extern "C" fn install(
    id: qemu::Id,
    info: &qemu::Info,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    // SAFETY: QEMU passes so many C strings.
    let arguments = unsafe { qemu::arguments(count, arguments) };
    let descriptor = arguments.iter().find_map(|it| it.strip_prefix("socket=")?.parse().ok());
    let (Some(descriptor), Some(counter)) = (descriptor, InlineCounter::new()) else { return 1 };
    // SAFETY: the socket was opened for the plugin alone.
    let mut link = Link::new(unsafe { UnixStream::from_raw_fd(descriptor) });
    link.ask(Message::Hello(info.most_cpus as u32));
    let tracer = Tracer::new(counter);
    let plugin = Plugin {
        id,
        link,
        monitor: None,
        tracer,
        lengths: BTreeMap::new(),
        instruments: false,
        is_resetting: false,
    };
    PLUGIN.store(Box::into_raw(Box::new(plugin)), Ordering::Relaxed);
    register(id);
    0
}

extern "C" fn register(id: qemu::Id) {
    with_plugin(|plugin| plugin.is_resetting = false);
    qemu::qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
    qemu::qemu_plugin_register_flush_cb(id, on_flush);
}

impl Plugin {
    /// QEMU does it before the next block runs.
    #[cold]
    fn translate_again(&mut self, instruments: bool) {
        self.instruments = instruments;
        if !std::mem::replace(&mut self.is_resetting, true) {
            qemu::qemu_plugin_reset(self.id, register);
        }
    }

    /// The offset in the monitor's ROM of the code at `ip`, which QEMU keeps at `code`.
    ///
    /// # Safety
    /// `code` must be null, or in the guest's memory.
    unsafe fn offset_in_monitor(&mut self, ip: u64, code: *mut u8) -> Option<usize> {
        if !UPPER_MEMORY.contains(&ip) || code.is_null() {
            return None;
        }
        // SAFETY: the caller says so.
        self.monitor = self.monitor.or_else(|| unsafe { Monitor::entered_at(ip, code) });
        self.monitor?.offset_of(code)
    }
}

extern "C" fn on_translation(_: qemu::Id, block: qemu::Block) {
    // SAFETY: the block and its instructions are valid during this callback, and it has at least one.
    with_plugin(|plugin| unsafe {
        let call = |callback, data| {
            qemu::qemu_plugin_register_vcpu_tb_exec_cb(block, callback, NO_REGISTERS, data);
        };
        let first = qemu::qemu_plugin_tb_get_insn(block, 0);
        let ip = qemu::qemu_plugin_insn_vaddr(first);
        match plugin.offset_in_monitor(ip, qemu::qemu_plugin_insn_haddr(first)) {
            Some(rom::READY) => call(on_ready, 0),
            Some(rom::REPORT) => call(on_report, 0),
            Some(_) => {}
            None => {
                let (mut code, mut last) = (Vec::new(), 0);
                for index in 0..qemu::qemu_plugin_tb_n_insns(block) {
                    let instruction = qemu::qemu_plugin_tb_get_insn(block, index);
                    last = code.len();
                    // Each instruction is its length, and then its bytes.
                    code.push(0);
                    code[last] = qemu::append_code(instruction, &mut code) as u8;
                    if opcodes::can_exit(&code[last + 1..]) {
                        plugin
                            .lengths
                            .insert(qemu::qemu_plugin_insn_vaddr(instruction), code[last]);
                    }
                    if plugin.instruments {
                        plugin.tracer.started.count(instruction);
                    }
                }
                if !plugin.instruments {
                    return;
                }
                call(on_block, plugin.tracer.add(ip, code, last) as u64);
                if plugin.tracer.is_full() {
                    plugin.translate_again(true);
                }
            }
        }
    });
}

extern "C" fn on_flush(_: qemu::Id) {
    with_plugin(|plugin| plugin.tracer.forget(&mut plugin.link));
}

extern "C" fn on_block(cpu: c_uint, index: u64) {
    with_plugin(|plugin| {
        plugin.tracer.start_block(cpu, index as usize, &mut plugin.link);
        if plugin.tracer.has_been_unwatched_for_long() {
            plugin.translate_again(false);
        }
    });
}

extern "C" fn on_ready(_: c_uint, _: u64) {
    with_plugin(|Plugin { link, monitor, tracer, .. }| {
        monitor.inspect(|monitor| monitor.prepare_guest());
        tracer.reset();
        link.tell(Message::Boot);
        link.flush();
    });
}

extern "C" fn on_report(cpu: c_uint, _: u64) {
    with_plugin(|plugin| {
        let Plugin { link, monitor: Some(monitor), tracer, lengths, .. } = plugin else { return };
        let length_at = |ip| lengths.get(&ip).copied().unwrap_or(USUAL_LENGTH);
        monitor.handle_exit(length_at, |stop| tracer.stop(cpu, stop, link));
        if plugin.tracer.is_watched() && !plugin.instruments {
            plugin.translate_again(true);
        }
    });
}
