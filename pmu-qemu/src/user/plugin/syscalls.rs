//! Following the program through fork, clone, exec and exit.

use super::translate::{GUEST_BASE, HAS_THREADS, MAPPINGS_CHANGED};
use super::writer::Writer;
use super::{plugin, register};
use crate::qemu::{Id, qemu_plugin_path_to_binary, qemu_plugin_reset};
use crate::user::launch::Launch;
use crate::user::message::Message;
use std::cell::Cell;
use std::ffi::{CStr, c_uint};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

const MMAP: i64 = 9;
const CLONE: i64 = 56;
const FORK: i64 = 57;
const VFORK: i64 = 58;
const EXECVE: i64 = 59;
const EXIT: i64 = 60;
const EXIT_GROUP: i64 = 231;
const EXECVEAT: i64 = 322;
const CLONE_VM: u64 = 0x100;
const CLONE_VFORK: u64 = 0x4000;
const PROT_EXEC: u64 = 4;
const LONGEST_PATH: usize = 4096;

thread_local! {
    /// Whether the clone in progress makes a thread. QEMU makes a process for vfork.
    static MAKES_THREAD: Cell<bool> = const { Cell::new(false) };
    /// Whether that is the second of the process.
    static STARTS_COMPANY: Cell<bool> = const { Cell::new(false) };
}

#[allow(clippy::too_many_arguments, reason = "QEMU passes them")]
pub(super) extern "C" fn on_syscall(
    _: Id,
    vcpu: c_uint,
    number: i64,
    a: u64,
    b: u64,
    c: u64,
    d: u64,
    _: u64,
    _: u64,
    _: u64,
    _: u64,
) {
    let writer = Writer::adopt(vcpu);
    if plugin().shared.control.reports_unmappings.load(Relaxed) && crate::user::may_unmap(number, d)
    {
        writer.send(&Message::Unmapping);
        writer.wait_until_read();
    }
    match number {
        MMAP if c & PROT_EXEC != 0 => MAPPINGS_CHANGED.store(true, Relaxed),
        CLONE => {
            MAKES_THREAD.set(a & (CLONE_VM | CLONE_VFORK) == CLONE_VM);
            // The new thread may start a third before this call has returned.
            if MAKES_THREAD.get() && !HAS_THREADS.swap(true, Relaxed) {
                STARTS_COMPANY.set(true);
                writer.count_hazards(vcpu, false);
            }
        }
        FORK | VFORK => MAKES_THREAD.set(false),
        EXECVE => exec(writer, a, b, c),
        EXECVEAT => writer.send(&Message::Exec(
            Memory::open().and_then(|memory| memory.path(b)).unwrap_or_default(),
        )),
        // QEMU may put the call off, to deliver a signal first. The thread then takes a new ring.
        EXIT | EXIT_GROUP => writer.finish(vcpu),
        _ => {}
    }
}

pub(super) extern "C" fn on_return(id: Id, vcpu: c_uint, number: i64, result: i64) {
    match (number, result) {
        (CLONE | FORK | VFORK, 0) => Writer::start_process(None, true),
        (CLONE | FORK | VFORK, 1..) => {
            let is_thread = MAKES_THREAD.get();
            Writer::adopt(vcpu).send(&Message::Spawned { tid: result as u32, is_thread });
            if STARTS_COMPANY.take() {
                // Throws away the code that keeps the progress.
                qemu_plugin_reset(id, register, 0);
            }
        }
        (CLONE, _) if STARTS_COMPANY.take() => {
            HAS_THREADS.store(false, Relaxed);
            Writer::adopt(vcpu).count_hazards(vcpu, true);
        }
        (EXECVE | EXECVEAT, _) => Writer::adopt(vcpu).send(&Message::ExecFailed),
        _ => {}
    }
}

/// Execs a new QEMU for the program. If this returns, QEMU goes on to exec the program natively,
/// which gives it the right error too.
fn exec(writer: Writer, path: u64, arguments: u64, environment: u64) {
    let memory = Memory::open();
    let mut path = memory.as_ref().and_then(|memory| memory.path(path)).unwrap_or_default();
    if path == b"/proc/self/exe" {
        // SAFETY: in a virtual CPU's callback, QEMU returns a C string.
        path = unsafe { CStr::from_ptr(qemu_plugin_path_to_binary()) }.to_bytes().into();
    }
    writer.send(&Message::Exec(path.clone()));
    let launch = || {
        let (memory, plugin) = (memory?, plugin());
        let argument = plugin.argument_after_exec(writer.ring_number())?;
        Launch::new(
            &plugin.qemu,
            &argument,
            &path,
            memory.strings(arguments)?,
            memory.strings(environment)?,
        )
        .ok()
    };
    if let Some(launch) = launch() {
        launch.exec();
    }
}

/// The program's memory, read so that a bad pointer is an error and no crash.
struct Memory(File);

impl Memory {
    fn open() -> Option<Self> {
        File::open("/proc/self/mem").ok().map(Self)
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Option<usize> {
        self.0
            .read_at(bytes, address.wrapping_add(GUEST_BASE.load(Relaxed)))
            .ok()
            .filter(|read| *read > 0)
    }

    fn string(&self, address: u64) -> Option<Vec<u8>> {
        let (mut string, mut chunk) = (Vec::new(), [0; 256]);
        loop {
            let read = self.read(address + string.len() as u64, &mut chunk)?;
            let end = chunk[..read].iter().position(|&byte| byte == 0);
            string.extend(&chunk[..end.unwrap_or(read)]);
            if end.is_some() {
                return Some(string);
            }
        }
    }

    fn path(&self, address: u64) -> Option<Vec<u8>> {
        self.string(address).filter(|path| path.len() < LONGEST_PATH)
    }

    /// A list that ends in a null pointer. A null list is empty.
    fn strings(&self, list: u64) -> Option<Vec<Vec<u8>>> {
        let (mut strings, mut pointer) = (Vec::new(), [0; 8]);
        if list == 0 {
            return Some(strings);
        }
        loop {
            self.read(list + 8 * strings.len() as u64, &mut pointer)?;
            match u64::from_le_bytes(pointer) {
                0 => return Some(strings),
                address => strings.push(self.string(address)?),
            }
        }
    }
}
