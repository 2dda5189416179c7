//! What runs inside QEMU.
//!
//! Until the host watches a CPU, only the monitor's reports and the places where a CPU can start have
//! callbacks, and the guest runs at QEMU's own speed. Then everything is translated again, with a callback
//! for each block, and if need be for each access to data.

mod opcodes;
mod states;
mod tracer;
mod translations;
mod versions;
mod workarounds;

use crate::qemu::{self, BOTH, NO_REGISTERS, fail};
use crate::system::link::Writer;
use crate::system::monitor::layout::{self, code, smm};
use crate::system::wire::{Message, Question, Reply, Watch};
use states::{State, with_state};
use std::collections::BTreeSet;
use std::ffi::{c_char, c_int, c_uint};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use tracer::Tracer;
use translations::Translation;
use versions::{Marker, ShortBlocks};
use workarounds::{Crashes, Turns};

const PAGE: u64 = 4096;
const RESET_VECTOR: u64 = 0xFFFF_FFF0;
/// A start-up IPI names a page below this.
const START_UP_LIMIT: u64 = 1 << 20;
/// After so many blocks and accesses that needed fewer callbacks, it pays to translate everything again.
const MOST_NEEDLESS_WORK: u64 = 30_000_000;

#[repr(C)] // The tracer's first fields are used for each block.
struct Plugin {
    tracer: Tracer,
    id: qemu::Id,
    /// The version of QEMU's interface.
    version: c_int,
    crashes: Option<Crashes>,
    /// What the callbacks that blocks are given can report.
    instrumented: Watch,
    /// The tracer's work when all of that was last wanted.
    last_wanted: u64,
    /// Whether QEMU has been asked to translate everything again, and has not begun yet.
    is_resetting: bool,
    /// The blocks at which a CPU might start are numbered. The host has ruled these out.
    possible_starts: u64,
    false_starts: BTreeSet<u64>,
}

static mut PLUGIN: MaybeUninit<Plugin> = MaybeUninit::uninit();

#[inline(always)]
fn with_plugin<T>(f: impl FnOnce(&mut Plugin) -> T) -> T {
    // SAFETY: it is set before any callback is registered. With `-icount` all callbacks come from one
    // thread, and none comes from within another.
    f(unsafe { &mut *(&raw mut PLUGIN).cast() })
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
    let argument = |name: &str| arguments.iter().find_map(|it| it.strip_prefix(name));
    let link = || {
        let file = File::options().read(true).write(true).open(argument("link=")?).ok()?;
        // SAFETY: the socket was opened for the plugin alone.
        let socket = unsafe { UnixStream::from_raw_fd(argument("socket=")?.parse().ok()?) };
        Writer::open(&file, socket, || fail("the simulator has gone")).ok()
    };
    let (Some(mut link), Some(marker)) = (link(), Marker::new()) else { return 1 };
    let (cpus, pid, short_blocks) =
        (info.most_cpus as u32, std::process::id(), ShortBlocks::find());
    let hello = Question::Hello { cpus, pid, shortens_blocks: short_blocks.is_some() };
    link.ask(&Message::Question(hello).to_words());
    let plugin = Plugin {
        tracer: Tracer::new(link, marker, short_blocks, Turns::find(info.version, cpus), cpus),
        id,
        version: info.version,
        crashes: Crashes::find(),
        instrumented: Watch::Nothing,
        last_wanted: 0,
        is_resetting: false,
        possible_starts: 0,
        false_starts: BTreeSet::new(),
    };
    // SAFETY: no callback is registered yet.
    unsafe { (&raw mut PLUGIN).write(MaybeUninit::new(plugin)) };
    register(id);
    0
}

extern "C" fn register(_: qemu::Id) {
    with_plugin(|plugin| {
        plugin.is_resetting = false;
        qemu::qemu_plugin_register_vcpu_tb_trans_cb(plugin.id, on_translation, 0);
        qemu::qemu_plugin_register_flush_cb(plugin.id, on_flush, 0);
    });
}

impl Plugin {
    /// Has everything translated again if that needs more callbacks, or has long needed fewer. QEMU does
    /// it before the next block runs.
    #[cold]
    fn review_callbacks(&mut self) {
        let (wanted, work) = (self.tracer.most_watched(), self.tracer.work());
        let is_wasteful =
            wanted < self.instrumented && work - self.last_wanted > MOST_NEEDLESS_WORK;
        if wanted >= self.instrumented {
            self.last_wanted = work;
        }
        if wanted > self.instrumented || is_wasteful || self.tracer.translations.are_too_many() {
            self.instrumented = wanted;
            if !std::mem::replace(&mut self.is_resetting, true) {
                qemu::qemu_plugin_reset(self.id, register, 0);
            }
        }
    }

    /// # Safety
    /// The block must be the one that is being translated.
    unsafe fn instrument(&mut self, block: qemu::Block) {
        // SAFETY: the block and its instructions are valid, and it has at least one.
        unsafe {
            let call = |callback, data| {
                qemu::qemu_plugin_register_vcpu_tb_exec_cb(block, callback, NO_REGISTERS, data);
            };
            let count = qemu::qemu_plugin_tb_n_insns(block);
            let instruction = |index| qemu::qemu_plugin_tb_get_insn(block, index);
            let ip = qemu::qemu_plugin_insn_vaddr(instruction(0));
            let (mut bytes, mut last) = (Vec::new(), 0);
            for instruction in (0..count).map(instruction) {
                bytes.push(0);
                last = bytes.len();
                bytes[last - 1] = qemu::append_code(instruction, &mut bytes) as u8;
                if self.crashes.is_some() && opcodes::is_cmpxchg8b_or_16b(&bytes[last..]) {
                    let callback = with_state!(on_cmpxchg);
                    qemu::qemu_plugin_register_vcpu_insn_exec_cb(
                        instruction,
                        callback,
                        NO_REGISTERS,
                        0,
                    );
                }
                if opcodes::can_exit_with_prefix(&bytes[last..]) {
                    let offset = qemu::qemu_plugin_insn_vaddr(instruction) % PAGE;
                    self.tracer.tell(&Message::Prefixed(offset as u32));
                }
            }
            let is_monitor = is_monitor(ip, qemu::qemu_plugin_insn_haddr(instruction(0)));
            let is_first_smm_entry = (ip & !1) == smm::FIRST_BASE + smm::ENTRY;
            if (is_monitor || is_first_smm_entry) && bytes[last..] == smm::HANDLER[1..] {
                return call(with_state!(on_leaving_smm), 0);
            } else if is_monitor && ip == layout::HOME + code::REPORT {
                return call(with_state!(on_report), 0);
            } else if is_monitor {
                return;
            }
            if ip == RESET_VECTOR || ip < START_UP_LIMIT && ip.is_multiple_of(PAGE) {
                self.possible_starts += 1;
                call(with_state!(on_possible_start), self.possible_starts);
            }
            if self.instrumented >= Watch::Blocks {
                let ends_far = opcodes::is_far(&bytes[last..]);
                let callback = match count {
                    _ if ends_far => with_state!(on_block_slowly),
                    1 if opcodes::repeats(&bytes[last..]) => with_state!(on_iteration),
                    _ => with_state!(on_block),
                };
                call(callback, self.tracer.translations.add(bytes, count, ends_far) as u64);
                self.tracer.marker.mark(instruction(count - 1));
            } else if self.tracer.ends_turns() && opcodes::jumps_back(&bytes[last..]) {
                call(on_loop, 0);
            }
            if self.instrumented == Watch::Accesses {
                for index in 0..count {
                    let place = (index as u64) << 48;
                    let it = instruction(index);
                    qemu::qemu_plugin_register_vcpu_mem_cb(
                        it,
                        on_access,
                        NO_REGISTERS,
                        BOTH,
                        place,
                    );
                }
            }
        }
    }
}

/// Whether the code at `ip` is the monitor's. A guest may have its own code at the same linear address.
///
/// # Safety
/// `code` must be null, or where QEMU keeps the code at `ip`.
unsafe fn is_monitor(ip: u64, code: *const u8) -> bool {
    let signature = code.wrapping_sub((ip % PAGE) as usize).wrapping_add(code::SIGNATURE as usize);
    (layout::HOME..layout::HOME + layout::SIZE).contains(&ip)
        && !code.is_null()
        // SAFETY: it is in the same page as the code.
        && unsafe { signature.cast::<u64>().read_unaligned() } == code::SIGNATURE_VALUE
}

extern "C" fn on_translation(first: qemu::Id, second: qemu::Block) {
    with_plugin(|plugin| {
        let block = if plugin.version >= 7 { first as qemu::Block } else { second };
        // SAFETY: that is the block which is being translated.
        unsafe { plugin.instrument(block) }
    });
}

extern "C" fn on_flush(_: qemu::Id) {
    with_plugin(|plugin| {
        plugin.crashes.inspect(|crashes| crashes.forget_freed_callbacks());
        plugin.tracer.forget();
        plugin.false_starts.clear();
    });
}

extern "C" fn on_block(told: c_uint, translation: u64, cpu: State) {
    // SAFETY: a translation is freed only when QEMU has dropped the code that names it.
    let block = unsafe { &*(translation as *const Translation) };
    if !with_plugin(|plugin| plugin.tracer.try_begin_block(cpu, told, block)) {
        on_block_slowly(told, translation, cpu);
    }
}

extern "C" fn on_iteration(told: c_uint, translation: u64, cpu: State) {
    // SAFETY: as in `on_block`.
    let block = unsafe { &*(translation as *const Translation) };
    if !with_plugin(|plugin| plugin.tracer.try_skip_iteration(cpu, block)) {
        on_block(told, translation, cpu);
    }
}

#[inline(never)]
extern "C" fn on_block_slowly(told: c_uint, translation: u64, cpu: State) {
    with_plugin(|plugin| {
        // SAFETY: as in `on_block`.
        if unsafe { plugin.tracer.begin_block(cpu, told, translation as *mut Translation) } {
            plugin.review_callbacks();
        }
    });
}

extern "C" fn on_loop(cpu: c_uint, _: u64) {
    with_plugin(|plugin| plugin.tracer.pass_loop(cpu));
}

extern "C" fn on_access(_: c_uint, info: u32, address: u64, place: u64) {
    with_plugin(|plugin| plugin.tracer.access(info, address, place));
}

extern "C" fn on_cmpxchg(_: c_uint, _: u64, cpu: State) {
    with_plugin(|plugin| {
        if let Some((crashes, place)) = plugin.crashes.zip(plugin.tracer.states.after_rip(cpu)) {
            // SAFETY: that is the state of the running CPU.
            unsafe { crashes.mask_flags(place) }
        }
    });
}

extern "C" fn on_report(_: c_uint, _: u64, cpu: State) {
    with_plugin(|plugin| {
        plugin.tracer.states.find_rip(cpu, layout::HOME + code::REPORT);
        plugin.tracer.exit(cpu);
        plugin.review_callbacks();
    });
}

extern "C" fn on_leaving_smm(_: c_uint, _: u64, cpu: State) {
    with_plugin(|plugin| _ = plugin.tracer.ask(cpu, Question::LeavingSmm));
}

extern "C" fn on_possible_start(_: c_uint, number: u64, cpu: State) {
    with_plugin(|Plugin { tracer, false_starts, .. }| {
        if !false_starts.contains(&number)
            && tracer.ask(cpu, Question::MayBeStarting) == Reply::AsBefore
        {
            false_starts.insert(number);
        }
    });
}
