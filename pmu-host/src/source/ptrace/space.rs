//! An address space of the program: its memory, its code, and its translator.

use super::answers::Answers;
use super::inject::Injector;
use super::requests::Stop;
use super::rseq::Sections;
use super::seccomp::Filters;
use super::syscalls;
use crate::job::Error;
use crate::os::linux::System;
use crate::source::translator::{Arena, Detail, Program, Translator};
use crate::sys::maps::{self, CodeMapping};
use crate::sys::process;
use crate::sys::registers::Registers;
use iced_x86::{Instruction, Mnemonic};
use libc::pid_t;
use pmu_trace::Thread;
use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Where the arena goes, if that is free. It is far below Linux's own choices, so that the program's mappings
/// are where they would be without it, and it is in the part that sanitizers leave to a program.
const ARENA: u64 = 0x7E90_0000_0000;

/// All of an address space but its translator.
pub(super) struct Memory {
    /// These stay open, since a process can forbid opening them later.
    file: File,
    maps: File,
    /// In ascending order.
    code: Vec<CodeMapping>,
    /// Whether the program has opened its `/proc/self/mem`, through which it can change any code.
    pub(super) is_open_to_writes: bool,
    pub(super) sections: Sections,
    pub(super) filters: Filters,
    /// Whether system calls have to come from their own addresses, since Linux may tell the program those.
    pub(super) steps_syscalls: bool,
    has_answers: bool,
}

pub(super) struct Space {
    pub(super) memory: Memory,
    pub(super) translator: Option<Translator>,
    /// Whether making the translator has failed.
    has_failed: bool,
}

impl Space {
    /// The address space of a process that has just begun a program.
    pub(super) fn open(pid: pid_t, has_answers: bool, filters: Filters) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
        let memory = Memory {
            file,
            maps: File::open(format!("/proc/{pid}/maps"))?,
            code: Vec::new(),
            is_open_to_writes: false,
            sections: Sections::default(),
            steps_syscalls: !filters.is_empty(),
            filters,
            has_answers,
        };
        Ok(Self { memory, translator: None, has_failed: false })
    }

    /// The copy that a child of fork has. The arena is not inherited.
    pub(super) fn forked(&self, pid: pid_t) -> io::Result<Self> {
        let mut space = Self::open(pid, self.memory.has_answers, self.memory.filters.clone())?;
        (space.memory.code, space.memory.sections) =
            (self.memory.code.clone(), self.memory.sections.clone());
        Ok(space)
    }

    /// Reads the mappings again, tells the kernel of new code, and drops the translations of code that has gone.
    pub(super) fn review_code(
        &mut self,
        thread: Thread,
        system: &mut System<'_>,
    ) -> Result<(), Error> {
        let (arena, text) = (self.arena(), self.memory.read_maps(thread.tid));
        if system.kernel.needs.stack_copies {
            maps::data_of_files(&text)
                .try_for_each(|mapping| system.kernel.map_data(thread, mapping))?;
        }
        let mut code = maps::code(&text);
        code.retain(|it| !arena.contains(&it.mapping.addresses.start));
        let old = std::mem::replace(&mut self.memory.code, code);
        let is_unchanged = |it: &&CodeMapping| {
            self.memory.mapping_at(it.mapping.addresses.start).is_some_and(|new| new.extends(it))
        };
        for gone in Vec::from_iter(old.iter().filter(|it| !is_unchanged(it))) {
            self.invalidate(gone.mapping.addresses.clone(), system)?;
        }
        let mut new = self.memory.code.iter().filter(|it| !old.contains(it));
        new.try_for_each(|it| system.kernel.map_code(thread, it.mapping.clone()))
    }

    /// The code at some addresses may have changed.
    pub(super) fn invalidate(
        &mut self,
        addresses: Range<u64>,
        system: &mut System<'_>,
    ) -> Result<(), Error> {
        self.memory.sections.forget(&addresses);
        let Some(translator) = &mut self.translator else { return Ok(()) };
        // What other threads have run there must be in the recording before any new mapping is.
        if translator.invalidate(addresses) { translator.catch_up_with_all(system) } else { Ok(()) }
    }

    pub(super) fn arena(&mut self) -> Range<u64> {
        self.translator.as_mut().map_or(0..0, |translator| translator.arena().addresses())
    }

    /// Makes what a stopped thread needs to enter translated code, and returns whether it has that. The thread's
    /// registers are lost, and an error is given only the first time.
    pub(super) fn admit(
        &mut self,
        thread: Thread,
        registers: &Registers,
        detail: Detail,
        watches_heap: bool,
        stops: &mut VecDeque<(pid_t, Stop)>,
    ) -> io::Result<bool> {
        if self.translator.as_mut().is_some_and(|it| it.admit(thread)) {
            return Ok(true);
        } else if self.has_failed {
            return Ok(false);
        }
        let made = self.make_room(thread, registers, detail, watches_heap, stops);
        self.has_failed =
            made.as_ref().is_err_and(|error| error.raw_os_error() != Some(libc::ESRCH));
        made
    }

    fn make_room(
        &mut self,
        thread: Thread,
        registers: &Registers,
        detail: Detail,
        watches_heap: bool,
        stops: &mut VecDeque<(pid_t, Stop)>,
    ) -> io::Result<bool> {
        let (tid, Memory { file, filters, .. }) = (thread.tid as pid_t, &self.memory);
        let mut injector = Injector::new(tid, *registers, file, filters, stops)?;
        let translator = match &mut self.translator {
            Some(translator) => {
                let Range { start, end } = translator.arena().addresses();
                let remap = |bytes| {
                    injector.call(libc::SYS_mremap, [start, end - start, bytes, 0, 0, 0]).map(drop)
                };
                translator.arena().grow(remap)?;
                translator
            }
            none => none.insert(Translator::new(
                map_arena(tid, &mut injector, detail)?,
                syscalls::watched(watches_heap),
            )),
        };
        Ok(translator.admit(thread))
    }
}

/// The file is made by the program, so that no namespace or change of user keeps it from that.
fn map_arena(tid: pid_t, injector: &mut Injector<'_>, detail: Detail) -> io::Result<Arena> {
    const ACCESS: i32 = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
    let name = injector.lend(b"pmu\0")?;
    let descriptor =
        injector.call(libc::SYS_memfd_create, [name, libc::MFD_CLOEXEC.into(), 0, 0, 0, 0])?;
    let mut map = || {
        let file =
            File::options().read(true).write(true).open(format!("/proc/{tid}/fd/{descriptor}"))?;
        let mut arena = Arena::new(file, detail, process::address_space_limit(tid))?;
        let bytes = arena.addresses().end;
        let base = injector.call(
            libc::SYS_mmap,
            [ARENA, bytes, ACCESS as u64, libc::MAP_SHARED as u64, descriptor, 0],
        )?;
        arena.place(base);
        for advice in [libc::MADV_DONTFORK, libc::MADV_DONTDUMP] {
            injector.call(libc::SYS_madvise, [base, bytes, advice as u64, 0, 0, 0])?;
        }
        Ok(arena)
    };
    let arena = map();
    injector.call(libc::SYS_close, [descriptor, 0, 0, 0, 0, 0]).and(arena)
}

impl Memory {
    pub(super) fn write(&self, address: u64, bytes: &[u8]) {
        _ = self.file.write_all_at(bytes, address);
    }

    /// Zero, if it cannot be read.
    pub(super) fn word(&self, address: u64) -> u64 {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes);
        u64::from_le_bytes(bytes)
    }

    pub(super) fn mapping_at(&self, ip: u64) -> Option<&CodeMapping> {
        let index = self.code.partition_point(|it| it.mapping.addresses.end <= ip);
        self.code.get(index).filter(|it| it.mapping.addresses.contains(&ip))
    }

    pub(super) fn has_code_in(&self, addresses: &Range<u64>) -> bool {
        let index = self.code.partition_point(|it| it.mapping.addresses.end <= addresses.start);
        self.code.get(index).is_some_and(|it| it.mapping.addresses.start < addresses.end)
    }

    /// Whether [`Answers`] has to carry an instruction out.
    pub(super) fn is_answered(&self, instruction: &Instruction) -> bool {
        let is_in_vdso =
            || self.mapping_at(instruction.ip()).is_some_and(|it| it.mapping.path == *"[vdso]");
        self.has_answers && Answers::covers(instruction, is_in_vdso)
    }

    /// Looks for the start of a restartable sequence.
    pub(super) fn inspect(&mut self, instruction: &Instruction) {
        self.sections
            .discover(instruction, |address, bytes| self.file.read_at(bytes, address).unwrap_or(0));
    }

    /// The thread through which the file was opened may have ended, so that is the second choice.
    fn read_maps(&mut self, tid: u32) -> Vec<u8> {
        fs::read(format!("/proc/{tid}/maps")).unwrap_or_else(|_| {
            let mut text = Vec::new();
            _ = self.maps.rewind().and_then(|()| self.maps.read_to_end(&mut text));
            text
        })
    }
}

impl Program for Memory {
    fn read_code(&self, ip: u64, bytes: &mut [u8]) -> Option<(usize, bool)> {
        let code = self.mapping_at(ip)?;
        let length = bytes.len().min((code.mapping.addresses.end - ip) as usize);
        Some((self.read(ip, &mut bytes[..length]), code.may_change || self.is_open_to_writes))
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> usize {
        self.file.read_at(bytes, address).unwrap_or(0)
    }

    fn is_stepped(&mut self, instruction: &Instruction) -> bool {
        self.inspect(instruction);
        self.is_answered(instruction)
            || self.steps_syscalls && instruction.mnemonic() == Mnemonic::Syscall
            || self.sections.may_hold(instruction.ip())
    }
}
