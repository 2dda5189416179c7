//! The exact source of instructions: single steps through a program, and all that it starts.

mod requests;
mod tracee;

use super::ProgramSource;
use crate::cpu::{Supplies, Supply};
use crate::job::{Error, Outcome};
use crate::os::linux::System;
use crate::sys::process::{self, status_field};
use crate::sys::signals::RUNNING_PROGRAM;
use libc::{c_int, pid_t};
use pmu_trace::Thread;
use requests::Stop;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use tracee::Tracee;

/// How long to wait for the threads that outlive the program to stop, so that they can be detached.
const DETACH_TIMEOUT: Duration = Duration::from_secs(2);
/// The cause that Linux gives for the stop at the first instruction of a signal handler.
const ENTERED_HANDLER: c_int = libc::SIGTRAP;

pub(crate) struct SingleSteps;

impl ProgramSource for SingleSteps {
    fn supplies(&self) -> Supplies {
        Supplies { xmm: Supply::Missing("XMM registers"), ..Supplies::EVERYTHING }
    }

    fn run(
        &self,
        program: &OsStr,
        arguments: &[OsString],
        system: &mut System<'_>,
    ) -> Result<Outcome, Error> {
        // The tracer gets a thread of its own. So it waits for none of the caller's children, and the
        // caller's CPU affinity stays as it is.
        std::thread::scope(|scope| {
            let tracer = scope.spawn(|| {
                requests::stay_on_this_cpu();
                let first = requests::spawn(Command::new(program).args(arguments))
                    .map_err(|source| Error::Start { program: program.into(), source })?;
                RUNNING_PROGRAM.store(first, Ordering::SeqCst);
                Tracer { first, threads: HashMap::new(), not_followed: Vec::new(), system }.trace()
            });
            tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

struct Tracer<'a, 'b> {
    first: pid_t,
    threads: HashMap<pid_t, Tracee>,
    not_followed: Vec<PathBuf>,
    system: &'a mut System<'b>,
}

impl Tracer<'_, '_> {
    fn trace(mut self) -> Result<Outcome, Error> {
        let randomised = process::is_randomised(self.first);
        let status = self.follow();
        _ = RUNNING_PROGRAM.compare_exchange(self.first, 0, Ordering::SeqCst, Ordering::SeqCst);
        if status.is_err() {
            self.threads.keys().for_each(|&tid| requests::signal_thread(tid, libc::SIGKILL));
            while requests::wait(-1).is_ok() {}
        }
        let (status, left_running) = (status?, self.detach_all());
        Ok(Outcome {
            status,
            left_running,
            randomised,
            not_followed: self.not_followed,
            ..Outcome::default()
        })
    }

    fn follow(&mut self) -> Result<ExitStatus, Error> {
        let (first, stop) = requests::wait(self.first).map_err(Error::Engine)?;
        if let Stop::Ended(status) = stop {
            return Ok(status);
        }
        let thread = Thread { pid: first as u32, tid: first as u32 };
        self.threads.insert(first, Tracee::new(thread, false));
        requests::follow_children(first).map_err(Error::Engine)?;
        self.on_exec(first)?;
        self.arrive(first, false)?;
        requests::step(first, 0).map_err(Error::Engine)?;
        loop {
            let (tid, stop) = requests::wait(-1).map_err(Error::Engine)?;
            let signal = match stop {
                Stop::Ended(status) => {
                    self.on_end(tid)?;
                    if tid == first {
                        return Ok(status);
                    }
                    continue;
                }
                Stop::Event(event) => self.on_event(tid, event).map(|()| 0),
                Stop::Signal(signal) => self.on_signal(tid, signal),
            };
            match signal.and_then(|signal| requests::step(tid, signal).map_err(Error::Engine)) {
                // The thread was killed while it was stopped. The next wait reports its end.
                Err(Error::Engine(error)) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(Error::Not64Bit) => {
                    self.not_followed
                        .push(fs::read_link(format!("/proc/{tid}/exe")).unwrap_or_default());
                    self.on_end(tid)?;
                    _ = requests::detach(tid);
                }
                result => result?,
            }
        }
    }

    /// Returns the signal to deliver, or 0.
    fn on_signal(&mut self, tid: pid_t, signal: c_int) -> Result<c_int, Error> {
        // A new thread can stop before the event that announces it.
        let tracee = self.adopt(tid)?;
        let is_first_stop = signal == libc::SIGSTOP && std::mem::take(&mut tracee.is_new);
        // Job control stops `pmu` too, and with it the program.
        let Ok(cause) = requests::signal_cause(tid) else { return Ok(0) };
        let (stepped, deliver) = match (signal, cause) {
            (libc::SIGTRAP, libc::TRAP_TRACE) => (true, 0),
            // The end of a system call. If Linux restarted that, nothing has moved.
            (libc::SIGTRAP, libc::TRAP_BRKPT) => (false, 0),
            (libc::SIGTRAP, ENTERED_HANDLER) => {
                tracee.stepper.abandon();
                (false, 0)
            }
            _ => (false, if is_first_stop { 0 } else { signal }),
        };
        self.arrive(tid, stepped)?;
        // The signal may end the process.
        if deliver != 0
            && let Some(tracee) = self.threads.get(&tid)
        {
            self.system.kernel.switch_to(tracee.thread)?;
            self.system.kernel.before_unmap()?;
        }
        Ok(deliver)
    }

    fn arrive(&mut self, tid: pid_t, stepped: bool) -> Result<(), Error> {
        self.threads.get_mut(&tid).map_or(Ok(()), |tracee| tracee.arrive(stepped, self.system))
    }

    fn on_event(&mut self, tid: pid_t, event: c_int) -> Result<(), Error> {
        let other = requests::event_thread(tid).map_err(Error::Engine)?;
        if event != libc::PTRACE_EVENT_EXEC {
            // It may have run, and ended, before this event was seen.
            return if is_traced(other) { self.adopt(other).map(drop) } else { Ok(()) };
        }
        // The thread that called exec takes over the number of the first.
        if let Some(mut tracee) = self.threads.remove(&other) {
            tracee.retire_syscall(self.system)?;
            tracee.thread.tid = tid as u32;
            self.threads.insert(tid, tracee);
        }
        self.on_exec(tid)
    }

    fn on_exec(&mut self, pid: pid_t) -> Result<(), Error> {
        let thread = Thread { pid: pid as u32, tid: pid as u32 };
        let mut name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        name.pop_if(|last| *last == b'\n');
        self.system.kernel.switch_to(thread)?;
        self.system.kernel.exec(OsString::from_vec(name))?;
        tracee::report_code(thread, self.system)
    }

    fn on_end(&mut self, tid: pid_t) -> Result<(), Error> {
        let Some(mut tracee) = self.threads.remove(&tid) else { return Ok(()) };
        if tracee.is_at_syscall(&[libc::SYS_exit, libc::SYS_exit_group]) {
            tracee.retire_syscall(self.system)?;
        }
        self.system.kernel.switch_to(tracee.thread)?;
        self.system.kernel.exit()
    }

    /// The thread's state, which is made and announced if it is new.
    fn adopt(&mut self, tid: pid_t) -> Result<&mut Tracee, Error> {
        let mut thread = Thread { pid: tid as u32, tid: tid as u32 };
        if !self.threads.contains_key(&tid) {
            thread.pid = status_field(tid, "Tgid:").unwrap_or(thread.pid);
            let is_process = thread.pid == thread.tid;
            let parent =
                if is_process { status_field(tid, "PPid:").unwrap_or(0) } else { thread.pid };
            self.system.kernel.switch_to(Thread { pid: parent, tid: parent })?;
            self.system.kernel.spawn(thread)?;
            if is_process {
                // Its parent may have mapped other code since, or be gone.
                tracee::report_code(thread, self.system)?;
            }
        }
        Ok(self.threads.entry(tid).or_insert_with(|| Tracee::new(thread, true)))
    }

    /// Lets the threads that outlive the first process run on, and returns their processes.
    fn detach_all(&mut self) -> Vec<u32> {
        let mut processes: Vec<u32> =
            self.threads.values().map(|tracee| tracee.thread.pid).collect();
        // A thread can be detached only while it is stopped. One that has ended never stops, and
        // one that waits for its child of vfork may not for long.
        self.threads.retain(|&tid, _| process::is_alive(tid));
        for (&tid, _) in self.threads.iter().filter(|(_, tracee)| !tracee.is_new) {
            requests::signal_thread(tid, libc::SIGSTOP);
        }
        let mut attached: HashSet<pid_t> = self.threads.keys().copied().collect();
        let deadline = Instant::now() + DETACH_TIMEOUT;
        while !attached.is_empty() && Instant::now() < deadline {
            match requests::poll() {
                None => std::thread::sleep(Duration::from_millis(1)),
                Some((tid, Stop::Ended(_))) => _ = attached.remove(&tid),
                Some((tid, Stop::Signal(libc::SIGSTOP))) => {
                    _ = (requests::detach(tid), attached.remove(&tid))
                }
                Some((tid, Stop::Signal(libc::SIGTRAP))) => _ = requests::resume(tid, 0),
                Some((tid, Stop::Signal(signal))) => _ = requests::resume(tid, signal),
                Some((tid, Stop::Event(_))) => {
                    attached
                        .extend(requests::event_thread(tid).ok().filter(|other| is_traced(*other)));
                    _ = requests::resume(tid, 0);
                }
            }
        }
        processes.sort_unstable();
        processes.dedup();
        processes
    }
}

fn is_traced(tid: pid_t) -> bool {
    status_field(tid, "TracerPid:").is_some_and(|tracer| tracer != 0)
}
