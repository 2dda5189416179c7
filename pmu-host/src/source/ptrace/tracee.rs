//! One traced thread, from each of its stops to the next.

use super::answers::Answers;
use super::requests::{self, Resume, Stop};
use super::signals::{self, FAULTS, Postponer, Restarter, TRAP, TrapSignal, will_restart};
use super::space::Space;
use super::stepping::Stepping;
use super::syscalls::Call;
use crate::job::{Error, Outcome};
use crate::os::linux::System;
use crate::source::translator::{Detail, Trap};
use crate::sys::process::SignalSets;
use crate::sys::registers::{Registers, TRAP_FLAG};
use libc::{c_int, pid_t};
use pmu_trace::Thread;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::path::PathBuf;
use std::rc::Rc;

const CS_64_BIT: u64 = 0x33;
/// The cause that Linux gives for the stop at the first instruction of a signal handler.
const ENTERED_HANDLER: c_int = libc::SIGTRAP;
/// Where a handler's stack has the flags and the mask to go back to: after the return address, in
/// `struct ucontext`.
const SAVED_FLAGS: u64 = 8 + 176;
const SAVED_MASK: u64 = 8 + 296;

/// What the threads of a run share.
pub(super) struct Run<'a, 'b> {
    pub(super) system: &'a mut System<'b>,
    pub(super) outcome: Outcome,
    /// What translated code logs, if there is to be any.
    pub(super) detail: Option<Detail>,
    /// The stops that have been reported and not dealt with.
    pub(super) stops: VecDeque<(pid_t, Stop)>,
    /// The threads that are in a restartable sequence. Only the first may run.
    pub(super) in_sections: VecDeque<pid_t>,
    /// Whether each thread is to be let go at its next stop.
    pub(super) is_ending: bool,
}

pub(super) struct Tracee {
    pub(super) thread: Thread,
    pub(super) space: Rc<RefCell<Space>>,
    pub(super) stepping: Stepping,
    pub(super) trap: TrapSignal,
    pub(super) answers: Option<Answers>,
    /// The address of the field that tells Linux which restartable sequence the thread is in.
    pub(super) rseq_pointer: Option<u64>,
    /// The system call that it is in, unless translated code has made that.
    pub(super) call: Option<Call>,
    /// Whether it has had its last stop, and so runs nothing more.
    pub(super) has_exited: bool,
    pub(super) postponer: Postponer,
    restarter: Restarter,
    /// How it was last resumed. It is in translated code if that is `Run`.
    last: Resume,
    /// Where the signal that is being delivered has interrupted it, and its stack pointer there.
    interrupted: [u64; 2],
}

/// What a thread does after a stop.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Course {
    /// It goes on, in translated code if it can.
    Free,
    /// It runs one instruction natively.
    Native,
    /// Like `Free`, and Linux is handed back this signal, which has been blocked.
    Postponing(c_int),
    /// It is given this signal.
    Signal(c_int),
}

impl Tracee {
    pub(super) fn new(
        thread: Thread,
        space: Rc<RefCell<Space>>,
        trap: TrapSignal,
        answers: Option<Answers>,
    ) -> Self {
        let (stepping, postponer, restarter, interrupted) = Default::default();
        let (rseq_pointer, call, last) = (None, None, Resume::Step);
        Self {
            thread,
            space,
            stepping,
            trap,
            answers,
            rseq_pointer,
            call,
            has_exited: false,
            postponer,
            restarter,
            last,
            interrupted,
        }
    }

    pub(super) fn tid(&self) -> pid_t {
        self.thread.tid as pid_t
    }

    pub(super) fn program(&self) -> PathBuf {
        std::fs::read_link(format!("/proc/{}/exe", self.tid())).unwrap_or_default()
    }

    pub(super) fn is_detached(&self) -> bool {
        self.last == Resume::Detach
    }

    pub(super) fn resume(&mut self, how: Resume, signal: c_int) -> Result<(), Error> {
        self.last = how;
        let could_tell = how == Resume::Detach || signal != 0 && !self.postponer.holds(signal);
        let holds_signal =
            self.postponer.holds_on(self.tid(), could_tell).map_err(Error::Engine)?;
        // No system call may wait with a signal blocked that the program has not blocked.
        let how = if holds_signal && how == Resume::Run { Resume::Syscall } else { how };
        requests::resume(self.tid(), how, signal).map_err(Error::Engine)
    }

    /// Lets it go on as it was last told to.
    pub(super) fn resume_again(&mut self) -> Result<(), Error> {
        self.resume(self.last, 0)
    }

    pub(super) fn on_signal(&mut self, signal: c_int, run: &mut Run<'_, '_>) -> Result<(), Error> {
        let cause = requests::signal_cause(self.tid()).map_err(Error::Engine)?;
        let (mut registers, was_translated) = (self.registers()?, self.last == Resume::Run);
        if was_translated && (signal, cause) == (libc::SIGTRAP, libc::SI_KERNEL) {
            return self.on_trap(registers, run);
        }
        let (has_stepped, steps_itself) =
            ((signal, cause) == (libc::SIGTRAP, libc::TRAP_TRACE), self.stepping.has_trap_flag);
        let mut course = match (signal, cause) {
            _ if has_stepped && !steps_itself => Course::Free,
            // The end of a system call that was made with INT 0x80.
            (libc::SIGTRAP, libc::TRAP_BRKPT) => Course::Free,
            (libc::SIGTRAP, ENTERED_HANDLER) => {
                self.enter_handler(&registers, run).map(|()| Course::Free)?
            }
            (libc::SIGTRAP, ..=libc::SI_USER) if self.trap.is_ignored.get() => Course::Free,
            // The fault is raised again by the original instruction, so all that its handler sees is true.
            (_, 1..) if was_translated && signals::bit(signal) & FAULTS != 0 => Course::Native,
            _ => Course::Signal(signal),
        };
        let before = registers;
        self.catch_up(&mut registers, has_stepped, run)?;
        if course == Course::Signal(signal)
            && !will_restart(&registers)
            && self
                .postponer
                .postpones(self.tid(), signal, cause, registers.rip)
                .map_err(Error::Engine)?
        {
            course = Course::Postponing(signal);
        }
        self.go_on(registers, &before, course, run)
    }

    pub(super) fn on_syscall(&mut self, run: &mut Run<'_, '_>) -> Result<(), Error> {
        self.postponer.holds_on(self.tid(), true).map_err(Error::Engine)?;
        if self.last == Resume::Run {
            return self.resume_again();
        }
        let before = self.registers()?;
        let Some(call) = self.call.take() else {
            let call = *self.call.insert(Call::of(&before));
            let unfollowed = self.before_syscall(call, run)?;
            let how = if unfollowed.is_some() { Resume::Detach } else { Resume::Syscall };
            run.outcome.not_followed.extend(unfollowed);
            return self.resume(how, 0);
        };
        let mut registers = before;
        // A handler can return to the very instruction that returns from it.
        self.catch_up(&mut registers, call.returns_from_handler(), run)?;
        self.after_syscall(call, &registers, run)?;
        self.go_on(registers, &before, Course::Free, run)
    }

    /// It has stopped for no reason of its own. If it `is_suspended`, job control has stopped it.
    pub(super) fn on_pause(
        &mut self,
        is_suspended: bool,
        run: &mut Run<'_, '_>,
    ) -> Result<(), Error> {
        let SignalSets { pending, blocked, .. } = SignalSets::of(self.tid());
        if is_suspended && !run.is_ending {
            return requests::resume(self.tid(), Resume::Listen, 0).map_err(Error::Engine);
        } else if pending & !blocked & (TRAP | FAULTS) != 0 {
            // Its last instruction has raised a signal, and the stop for that comes next.
            return self.resume_again();
        }
        let (before, mut registers) = self.registers().map(|it| (it, it))?;
        self.catch_up(&mut registers, false, run)?;
        self.go_on(registers, &before, Course::Free, run)
    }

    /// It is new, and has not run.
    pub(super) fn on_start(&mut self, run: &mut Run<'_, '_>) -> Result<(), Error> {
        self.trap.unblock(self.tid()).map_err(Error::Engine)?;
        let registers = self.registers()?;
        self.go_on(registers, &registers, Course::Free, run)
    }

    /// It is about to end, and still has its memory.
    pub(super) fn on_exit(&mut self, run: &mut Run<'_, '_>) -> Result<(), Error> {
        let mut registers = self.registers()?;
        self.has_exited = true;
        self.catch_up(&mut registers, false, run)?;
        self.stepping.abandon();
        run.system.kernel.check_name()?;
        run.system.kernel.before_unmap()?;
        self.resume(Resume::Syscall, 0)
    }

    fn registers(&self) -> Result<Registers, Error> {
        requests::registers(self.tid()).map_err(Error::Engine)
    }

    fn on_trap(&mut self, mut registers: Registers, run: &mut Run<'_, '_>) -> Result<(), Error> {
        let (before, shared) = (registers, self.space.clone());
        let trap = {
            let Space { translator, memory, .. } = &mut *shared.borrow_mut();
            let translator = translator.as_mut().ok_or(Error::Overwritten)?;
            translator.on_trap(self.thread.tid, &mut registers, memory, run.system)?
        };
        if let Trap::Left = trap {
            self.last = Resume::Step;
            // Entering is tried again only where something else kept it from that, such as an unknown mapping.
            let is_known = shared.borrow().memory.mapping_at(registers.rip).is_some();
            return self.go_on(
                registers,
                &before,
                if is_known { Course::Native } else { Course::Free },
                run,
            );
        }
        if let Trap::HasFullLog = trap {
            _ = self.postponer.holds_on(self.tid(), true);
        }
        let resumed = requests::set_registers(self.tid(), &registers).map_err(Error::Engine);
        let resumed = resumed.and_then(|()| self.resume(Resume::Run, 0));
        if run.is_ending {
            requests::interrupt(self.tid());
        }
        if let (Trap::HasFullLog, Some(translator)) = (trap, &mut shared.borrow_mut().translator) {
            translator.retire_full_log(self.thread.tid, run.system)?;
        }
        resumed
    }

    /// Retires all that the thread has run, and makes its registers the program's own.
    fn catch_up(
        &mut self,
        registers: &mut Registers,
        has_stepped: bool,
        run: &mut Run<'_, '_>,
    ) -> Result<(), Error> {
        let Space { translator, memory, .. } = &mut *self.space.borrow_mut();
        if let Some(translator) = translator.as_mut().filter(|_| self.last == Resume::Run) {
            self.last = Resume::Step;
            translator.leave(self.thread.tid, registers, memory, run.system)?;
        }
        self.restarter.review(registers);
        run.system.kernel.switch_to(self.thread)?;
        self.stepping.retire(registers, has_stepped, memory, run.system)
    }

    fn enter_handler(&mut self, registers: &Registers, run: &mut Run<'_, '_>) -> Result<(), Error> {
        self.stepping.abandon();
        let set_bit = |offset, bit: u64, is_set| {
            let (memory, place) = (&self.space.borrow().memory, registers.rsp + offset);
            memory.write(
                place,
                &(memory.word(place) & !bit | if is_set { bit } else { 0 }).to_le_bytes(),
            );
        };
        set_bit(SAVED_FLAGS, TRAP_FLAG, std::mem::take(&mut self.stepping.has_trap_flag));
        self.trap.is_blocked.then(|| set_bit(SAVED_MASK, TRAP, true));
        self.trap.unblock(self.tid()).map_err(Error::Engine)?;
        let [ip, stack_pointer] = self.interrupted;
        run.system.kernel.switch_to(self.thread)?;
        run.system.kernel.enter_handler(ip, stack_pointer, registers.rsp);
        Ok(())
    }

    /// Resumes a thread that has nothing left to retire, and is to have these `registers`. It has those from
    /// `before` now.
    fn go_on(
        &mut self,
        mut registers: Registers,
        before: &Registers,
        mut course: Course,
        run: &mut Run<'_, '_>,
    ) -> Result<(), Error> {
        let (tid, is_restarting) = (self.tid(), will_restart(&registers));
        registers.eflags =
            registers.eflags & !TRAP_FLAG | if self.stepping.has_trap_flag { TRAP_FLAG } else { 0 };
        let (signal, is_caught) = match course {
            Course::Signal(signal) => {
                (signal, SignalSets::of(tid).caught & signals::bit(signal) != 0)
            }
            Course::Postponing(signal) => (signal, false),
            _ => (0, false),
        };
        if is_caught || run.is_ending {
            self.abort_section(&mut registers);
            self.interrupted = [registers.rip, registers.rsp];
        }
        let mut is_unchanged = true;
        let how = loop {
            if registers.cs != CS_64_BIT {
                return Err(Error::Not64Bit);
            } else if run.is_ending {
                self.trap.block_again(tid).map_err(Error::Engine)?;
                break Resume::Detach;
            } else if self.space.borrow().memory.mapping_at(registers.rip).is_none() {
                self.space.borrow_mut().review_code(self.thread, run.system)?;
            }
            if matches!(course, Course::Free | Course::Postponing(_))
                && !is_restarting
                && !self.stepping.has_trap_flag
                && let Some(detail) = run.detail
            {
                is_unchanged = false;
                if self.enter(&mut registers, detail, run)? {
                    break Resume::Run;
                }
            }
            run.system.kernel.switch_to(self.thread)?;
            self.stepping.prepare(&registers, &mut self.space.borrow_mut().memory, run.system)?;
            // A system call is not stepped, since its SIGTRAP would come while the program's own mask holds.
            if is_caught {
                break Resume::Step;
            } else if is_restarting || self.stepping.is_at_syscall() {
                break Resume::Syscall;
            } else if !self.emulate(&mut registers, run)? {
                break Resume::Step;
            }
            course = if course == Course::Native { Course::Free } else { course };
        };
        if !is_unchanged || registers.0 != before.0 {
            requests::set_registers(tid, &registers).map_err(Error::Engine)?;
        }
        if self.must_wait_for_section(&registers, run) {
            self.last = how;
            // A stop cannot hold a signal for later, so one without a handler is sent again.
            (signal != 0).then(|| requests::signal_thread(tid, signal));
            return Ok(());
        }
        self.resume(how, signal)
    }

    /// Changes the registers to those of translated code, if the thread can run that.
    fn enter(
        &mut self,
        registers: &mut Registers,
        detail: Detail,
        run: &mut Run<'_, '_>,
    ) -> Result<bool, Error> {
        let space = &mut *self.space.borrow_mut();
        match space.admit(
            self.thread,
            registers,
            detail,
            run.system.kernel.needs.lookups,
            &mut run.stops,
        ) {
            Ok(true) => {}
            Ok(false) => return Ok(false),
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {
                return Err(Error::Engine(error));
            }
            Err(error) => return Ok((run.outcome.stepped.push((self.program(), error)), false).1),
        }
        // A full cache is cleared once all threads have left it. Until then they are stepped.
        if let Some(full) =
            space.translator.take_if(|it| it.is_full() && it.inside().next().is_none())
        {
            space.translator = Some(full.cleared());
        }
        let Some(translator) = &mut space.translator else { return Ok(false) };
        if translator.is_full() {
            translator.inside().for_each(|tid| requests::interrupt(tid as pid_t));
        }
        let has_entered = translator.enter(self.thread.tid, registers, &mut space.memory);
        has_entered.then(|| self.stepping.abandon());
        Ok(has_entered)
    }

    /// Carries out and retires the next instruction, if it is one that the thread must not run itself.
    fn emulate(&mut self, registers: &mut Registers, run: &mut Run<'_, '_>) -> Result<bool, Error> {
        let memory = &self.space.borrow().memory;
        let answered = self
            .stepping
            .next()
            .copied()
            .filter(|it| memory.is_answered(it))
            .zip(self.answers.as_mut());
        match answered {
            Some((instruction, answers)) => {
                answers.carry_out(&instruction, registers, run.system.kernel.instructions())
            }
            None if run.system.has_ptwrite && self.stepping.emulate_ptwrite(registers, memory) => {}
            None => return Ok(false),
        }
        self.stepping.retire(registers, true, memory, run.system).map(|()| true)
    }

    fn abort_section(&mut self, registers: &mut Registers) {
        if let Some(section) = self.space.borrow().memory.sections.holding(registers.rip) {
            registers.rip = section.abort_ip;
            self.stepping.abandon();
        }
    }

    /// Joins or leaves the queue of the threads that are in restartable sequences. A `membarrier` waits there too,
    /// since it has to end those that have begun.
    fn must_wait_for_section(&mut self, registers: &Registers, run: &mut Run<'_, '_>) -> bool {
        let (tid, memory) = (self.tid(), &self.space.borrow().memory);
        let is_in_section = memory.sections.holding(registers.rip).is_some();
        let is_barrier =
            self.stepping.is_at_syscall() && registers.rax as i64 == libc::SYS_membarrier;
        if run.is_ending || !is_in_section && !is_barrier {
            run.in_sections.retain(|&other| other != tid);
            return false;
        }
        if !run.in_sections.contains(&tid) {
            run.in_sections.push_back(tid);
            self.rseq_pointer
                .filter(|_| is_in_section)
                .inspect(|&pointer| memory.write(pointer, &[0; 8]));
        }
        run.in_sections.front() != Some(&tid)
    }
}
