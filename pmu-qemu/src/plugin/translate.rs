//! Instrumenting a block, once, when QEMU translates it.

use super::hazard::{self, Hazard};
use super::qemu::{self, *};
use super::writer::{Writer, progress_address};
use super::{fail, plugin};

use crate::message::{Message, Word};

use std::ffi::c_uint;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Mutex, PoisonError};

/// What QEMU adds to the program's addresses to get its own.
pub(super) static GUEST_BASE: AtomicU64 = AtomicU64::new(0);
/// Threads would fight over the one progress, so with threads it is not kept.
pub(super) static HAS_THREADS: AtomicBool = AtomicBool::new(false);
/// Set when the program may have mapped something over code.
pub(super) static MAPPINGS_CHANGED: AtomicBool = AtomicBool::new(false);
/// The mappings that the reader has been told of. QEMU translates under a lock that fork takes too.
static KNOWN_MAPPINGS: Mutex<Vec<Range<u64>>> = Mutex::new(Vec::new());
/// The size and direction for each of QEMU's descriptions of an access, with bit 7 set once known.
static ACCESS_KINDS: [AtomicU8; 1 << 18] = [const { AtomicU8::new(0) }; 1 << 18];

pub(super) extern "C" fn on_translation(_: Id, block: qemu::Block) {
    let control = &plugin().shared.control;
    // SAFETY: QEMU's handles, and the bytes of its instructions, are valid during this callback.
    let instructions: Vec<(Instruction, &[u8])> = unsafe {
        let handles =
            (0..qemu_plugin_tb_n_insns(block)).map(|index| qemu_plugin_tb_get_insn(block, index));
        handles
            .map(|it| {
                (
                    it,
                    std::slice::from_raw_parts(
                        qemu_plugin_insn_data(it),
                        qemu_plugin_insn_size(it),
                    ),
                )
            })
            .collect()
    };
    let Some(&(first, _)) = instructions.first() else { return };
    // SAFETY: as above.
    let (ip, host_address) =
        unsafe { (qemu_plugin_insn_vaddr(first), qemu_plugin_insn_haddr(first) as u64) };
    let writer = Writer::of_this_thread();
    if host_address != 0 {
        GUEST_BASE.store(host_address.wrapping_sub(ip), Relaxed);
        report_mapping(&writer, host_address);
    }
    let id = control.next_block.fetch_add(1, Relaxed);
    if id >= Word::MOST_BLOCKS {
        fail("the program has run more code than can be numbered");
    }

    let (mut hazards, mut ends_in_hazard) = (Vec::new(), false);
    let keeps_progress = !HAS_THREADS.load(Relaxed);
    let (calls, lines) = (control.reports_calls.load(Relaxed), control.reports_lines.load(Relaxed));
    for (index, &(instruction, bytes)) in instructions.iter().enumerate() {
        let hazard = hazard::of(bytes);
        let reporter: Option<extern "C" fn(_, _, _, _)> = match hazard {
            Hazard::None | Hazard::Branch(0) => None,
            Hazard::Branch(_) if calls => Some(on_access::<true>),
            Hazard::Branch(_) | Hazard::Other => lines.then_some(on_access::<false>),
        };
        // SAFETY: the handles are valid, and the progress is in a static.
        unsafe {
            match (hazard, instructions.get(index + 1)) {
                (Hazard::Other, None) => ends_in_hazard = true,
                // The start of the next instruction proves that this one is done.
                (Hazard::Other, Some(&(next, _))) if keeps_progress => {
                    qemu_plugin_register_vcpu_insn_exec_inline(next, ADD, progress_address(), 1);
                    hazards.push(index as u16);
                }
                (Hazard::Branch(accesses @ 1..), _) if keeps_progress => {
                    qemu_plugin_register_vcpu_mem_inline(
                        instruction,
                        READS_AND_WRITES,
                        ADD,
                        progress_address(),
                        1,
                    );
                    hazards.extend((0..accesses).map(|_| index as u16));
                }
                _ => {}
            }
            if let Some(reporter) = reporter {
                qemu_plugin_register_vcpu_mem_cb(
                    instruction,
                    reporter,
                    NO_REGISTERS,
                    READS_AND_WRITES,
                    (index as u64) << 48,
                );
            }
        }
    }
    let code = instructions.iter().flat_map(|(_, bytes)| bytes.iter().copied()).collect();
    writer.send(&Message::Block { id, ip, code, hazards, ends_in_hazard });
    // SAFETY: the handle is valid.
    unsafe {
        qemu_plugin_register_vcpu_tb_exec_cb(
            block,
            on_entry,
            NO_REGISTERS,
            Word::Enter { block: id, progress: 0 }.bits(),
        )
    };
}

extern "C" fn on_entry(vcpu: c_uint, entry: u64) {
    #[cold]
    #[inline(never)]
    extern "C" fn in_new_thread(vcpu: c_uint, entry: u64) {
        Writer::adopt(vcpu).enter(entry);
    }
    let writer = Writer::of(vcpu);
    if writer.has_ring() { writer.enter(entry) } else { in_new_thread(vcpu, entry) }
}

extern "C" fn on_access<const ALWAYS: bool>(vcpu: c_uint, info: u32, address: u64, index: u64) {
    const LINE_BITS: u32 = 6;
    let kind = ACCESS_KINDS[info as usize % ACCESS_KINDS.len()].load(Relaxed);
    if kind == 0 {
        return on_new_kind_of_access::<ALWAYS>(vcpu, info, address, index);
    }
    let word = u64::from(kind & 0xF) << 57 | index | address & 0xFFFF_FFFF_FFFF;
    let last = address.wrapping_add((1 << (kind >> 1 & 7)) - 1);
    Writer::of(vcpu).access(word, address >> LINE_BITS, last >> LINE_BITS, ALWAYS);
}

#[cold]
#[inline(never)]
extern "C" fn on_new_kind_of_access<const ALWAYS: bool>(
    vcpu: c_uint,
    info: u32,
    address: u64,
    index: u64,
) {
    let size = qemu_plugin_mem_size_shift(info) as u8 & 7;
    let kind = 0x80 | size << 1 | u8::from(qemu_plugin_mem_is_store(info));
    ACCESS_KINDS[info as usize % ACCESS_KINDS.len()].store(kind, Relaxed);
    on_access::<ALWAYS>(vcpu, info, address, index);
}

fn report_mapping(writer: &Writer, host_address: u64) {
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
        let [start, end] = [addresses.start, addresses.end]
            .map(|address| address.wrapping_sub(GUEST_BASE.load(Relaxed)));
        writer.send(&Message::Mapping([format!("{start:x}-{end:x}").as_bytes(), rest].concat()));
        known.push(addresses);
    }
}
