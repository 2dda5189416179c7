//! Instrumenting a block, once, when QEMU translates it.

use super::plugin;
use super::risk::{self, Risk};
use super::writer::{Writer, progress_address};
use crate::qemu::{self, *};

use crate::user::message::{Hazard, Mark, Message, Word};

use std::ffi::c_uint;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};

/// What QEMU adds to the program's addresses to get its own.
pub(super) static GUEST_BASE: AtomicU64 = AtomicU64::new(0);
/// Threads would fight over the one progress, so with threads it is not kept.
pub(super) static HAS_THREADS: AtomicBool = AtomicBool::new(false);
/// Set when the program may have mapped something over code.
pub(super) static MAPPINGS_CHANGED: AtomicBool = AtomicBool::new(false);
/// The mappings that the reader has been told of. QEMU translates under a lock that fork takes too.
static KNOWN_MAPPINGS: Mutex<Vec<Range<u64>>> = Mutex::new(Vec::new());
/// For each of QEMU's descriptions of an access, its size and direction as a ring has them, and
/// [`IS_KNOWN`].
static ACCESS_KINDS: [AtomicU64; 1 << 18] = [const { AtomicU64::new(0) }; 1 << 18];
const IS_KNOWN: u64 = 1 << 61;

pub(super) extern "C" fn on_translation(_: Id, block: qemu::Block) {
    let control = &plugin().shared.control;
    let mut code = Vec::with_capacity(64);
    // SAFETY: QEMU's handles are valid during this callback.
    let lengths: Vec<(Instruction, usize)> = unsafe {
        let handles =
            (0..qemu_plugin_tb_n_insns(block)).map(|index| qemu_plugin_tb_get_insn(block, index));
        handles.map(|it| (it, append_code(it, &mut code))).collect()
    };
    let mut rest = &code[..];
    let with_bytes = |(it, length)| Some((it, rest.split_off(..length)?));
    let instructions: Vec<(Instruction, &[u8])> =
        lengths.into_iter().map_while(with_bytes).collect();
    let Some(&(first, _)) = instructions.first() else { return };
    // SAFETY: as above.
    let (ip, host_address) =
        unsafe { (qemu_plugin_insn_vaddr(first), qemu_plugin_insn_haddr(first) as u64) };
    let writer = Writer::of_this_thread();
    if host_address != 0 {
        GUEST_BASE.store(host_address.wrapping_sub(ip), Relaxed);
        report_mapping(writer, host_address);
    }
    let id = control.next_block.fetch_add(1, Relaxed);
    if id >= Word::MOST_BLOCKS {
        fail("the program has run more code than can be numbered");
    }

    let (mut hazards, mut ends_in_hazard) = (Vec::new(), false);
    let keeps_progress = !HAS_THREADS.load(Relaxed);
    let (calls, all) = (control.reports_calls.load(Relaxed), control.reports_all.load(Relaxed));
    for (index, &(instruction, bytes)) in instructions.iter().enumerate() {
        let (risk, next) = (risk::of(bytes), instructions.get(index + 1));
        let is_reported = match risk {
            Risk::None | Risk::Branch(0) => continue,
            Risk::Branch(_) => calls || all,
            Risk::Accesses(_) | Risk::Other => all,
        };
        // Whether its accesses show that it has retired. Reporting one counts it for free.
        let counted = match risk {
            Risk::Branch(accesses) => accesses,
            Risk::Accesses(accesses) if is_reported => accesses,
            _ => 0,
        };
        ends_in_hazard = counted == 0 && next.is_none();
        if keeps_progress {
            hazards.extend(
                (0..counted.max(next.is_some().into())).map(|_| Hazard::new(index, counted == 0)),
            );
        }
        let (progress, place) = (progress_address(), (index as u64) << 48 | IS_KNOWN);
        // SAFETY: the handles are valid, and the progress is in a static.
        unsafe {
            if is_reported {
                let counts = keeps_progress && counted > 0;
                let callback = if counts { on_access::<true> } else { on_access::<false> };
                qemu_plugin_register_vcpu_mem_cb(instruction, callback, NO_REGISTERS, BOTH, place);
            }
            match (counted, next) {
                _ if !keeps_progress => {}
                // The start of the next instruction proves that this one is done.
                (0, Some(&(next, _))) => {
                    qemu_plugin_register_vcpu_insn_exec_inline(next, ADD, progress, Mark::HAZARD)
                }
                (1.., _) if !is_reported => qemu_plugin_register_vcpu_mem_inline(
                    instruction,
                    BOTH,
                    ADD,
                    progress,
                    Mark::HAZARD,
                ),
                _ => {}
            }
        }
    }
    writer.send(&Message::Block { id, ip, code, hazards, ends_in_hazard });
    // SAFETY: the handle is valid.
    unsafe {
        qemu_plugin_register_vcpu_tb_exec_cb(block, on_entry, NO_REGISTERS, Word::new(id, false).0)
    };
}

extern "C" fn on_entry(vcpu: c_uint, entry: u64) {
    Writer::enter(vcpu, Word(entry));
}

/// `place` has the instruction's index, and [`IS_KNOWN`] to cancel that of the kind.
extern "C" fn on_access<const IS_HAZARD: bool>(vcpu: c_uint, info: u32, address: u64, place: u64) {
    match ACCESS_KINDS[info as usize % ACCESS_KINDS.len()].load(Relaxed) {
        0 => on_new_kind_of_access::<IS_HAZARD>(vcpu, info, address, place),
        kind => Writer::access::<IS_HAZARD>(vcpu, kind ^ place | address & 0xFFFF_FFFF_FFFF),
    }
}

#[cold]
#[inline(never)]
extern "C" fn on_new_kind_of_access<const IS_HAZARD: bool>(
    vcpu: c_uint,
    info: u32,
    address: u64,
    place: u64,
) {
    let size = u64::from(qemu_plugin_mem_size_shift(info) & 7);
    let kind = IS_KNOWN | size << 58 | u64::from(qemu_plugin_mem_is_store(info)) << 57;
    ACCESS_KINDS[info as usize % ACCESS_KINDS.len()].store(kind, Relaxed);
    on_access::<IS_HAZARD>(vcpu, info, address, place);
}

fn report_mapping(writer: Writer, host_address: u64) {
    let mut known = KNOWN_MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner);
    if MAPPINGS_CHANGED.swap(false, Relaxed) {
        known.clear();
    }
    if known.iter().any(|addresses| addresses.contains(&host_address)) {
        return;
    }
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let found = maps.split(|&byte| byte == b'\n').find_map(|line| {
        let (addresses, rest) = line.split_at(line.iter().position(|&byte| byte == b' ')?);
        let (start, end) = str::from_utf8(addresses).ok()?.split_once('-')?;
        let addresses = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        addresses.contains(&host_address).then_some((addresses, rest))
    });
    if let Some((addresses, rest)) = found {
        let base = GUEST_BASE.load(Relaxed);
        let [start, end] = [addresses.start, addresses.end].map(|it| it.wrapping_sub(base));
        let line = [format!("{start:x}-{end:x}").as_bytes(), rest].concat();
        writer.send(&Message::Mapping { line, base });
        known.push(addresses);
    }
}
