//! The exact source of instructions: single steps through a program, and all that it starts.

mod sys;
mod tracee;

use crate::outcome::{Error, Outcome};
use crate::process::{self, status_field};
use crate::run_loop::{RunLoop, Source};
use crate::signals::RUNNING_PROGRAM;
use libc::{c_int, pid_t};
use pmu_trace::Thread;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use sys::Stop;
use tracee::Tracee;

/// How long to wait for threads that outlive the program to be ready to go.
const PATIENCE: Duration = Duration::from_secs(2);
/// The cause that Linux gives for the stop at the first instruction of a signal handler.
const ENTERED_HANDLER: c_int = libc::SIGTRAP;

pub(crate) struct SingleSteps;

impl Source for SingleSteps {
    fn run(
        &self,
        program: &OsStr,
        arguments: &[OsString],
        into: &mut RunLoop<'_>,
    ) -> Result<Outcome, Error> {
        // A thread of its own has no other children to wait for, and its affinity ends with it.
        std::thread::scope(|scope| {
            let tracer = scope.spawn(|| {
                sys::stay_on_this_cpu();
                let first = sys::spawn(Command::new(program).args(arguments))
                    .map_err(|source| Error::Start { program: program.into(), source })?;
                RUNNING_PROGRAM.store(first, Ordering::SeqCst);
                Tracer { first, threads: HashMap::new(), not_followed: Vec::new(), into }.trace()
            });
            tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

struct Tracer<'a, 'b> {
    first: pid_t,
    threads: HashMap<pid_t, Tracee>,
    not_followed: Vec<PathBuf>,
    into: &'a mut RunLoop<'b>,
}

impl Tracer<'_, '_> {
    fn trace(mut self) -> Result<Outcome, Error> {
        let randomised = process::is_randomised(self.first);
        let status = self.follow();
        _ = RUNNING_PROGRAM.compare_exchange(self.first, 0, Ordering::SeqCst, Ordering::SeqCst);
        if status.is_err() {
            self.threads.keys().for_each(|&tid| sys::signal_thread(tid, libc::SIGKILL));
            while sys::wait(-1).is_ok() {}
        }
        let (status, left_running) = (status?, self.let_go());
        Ok(Outcome {
            status,
            left_running,
            randomised,
            not_followed: self.not_followed,
            ..Outcome::default()
        })
    }

    fn follow(&mut self) -> Result<ExitStatus, Error> {
        let (first, stop) = sys::wait(self.first).map_err(Error::Engine)?;
        if let Stop::Ended(status) = stop {
            return Ok(status);
        }
        let thread = Thread { pid: first as u32, tid: first as u32 };
        self.threads.insert(first, Tracee::new(thread, false));
        sys::follow_children(first).map_err(Error::Engine)?;
        self.on_exec(first)?;
        self.arrive(first, false)?;
        sys::step(first, 0).map_err(Error::Engine)?;
        loop {
            let (tid, stop) = sys::wait(-1).map_err(Error::Engine)?;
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
            match signal.and_then(|signal| sys::step(tid, signal).map_err(Error::Engine)) {
                // It was killed meanwhile, and its end comes next.
                Err(Error::Engine(error)) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(Error::Not64Bit) => {
                    self.not_followed
                        .push(fs::read_link(format!("/proc/{tid}/exe")).unwrap_or_default());
                    self.on_end(tid)?;
                    _ = sys::detach(tid);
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
        let Ok(cause) = sys::signal_cause(tid) else { return Ok(0) };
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
            self.into.kernel.switch_to(tracee.thread)?;
            self.into.kernel.before_unmap()?;
        }
        Ok(deliver)
    }

    fn arrive(&mut self, tid: pid_t, stepped: bool) -> Result<(), Error> {
        self.threads.get_mut(&tid).map_or(Ok(()), |tracee| tracee.arrive(stepped, self.into))
    }

    fn on_event(&mut self, tid: pid_t, event: c_int) -> Result<(), Error> {
        let other = sys::event_thread(tid).map_err(Error::Engine)?;
        if event != libc::PTRACE_EVENT_EXEC {
            // It may have run, and ended, before this event was seen.
            return if is_traced(other) { self.adopt(other).map(drop) } else { Ok(()) };
        }
        // The thread that called exec takes over the number of the first.
        if let Some(mut tracee) = self.threads.remove(&other) {
            tracee.retire_syscall(self.into)?;
            tracee.thread.tid = tid as u32;
            self.threads.insert(tid, tracee);
        }
        self.on_exec(tid)
    }

    fn on_exec(&mut self, pid: pid_t) -> Result<(), Error> {
        let thread = Thread { pid: pid as u32, tid: pid as u32 };
        let mut name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        name.pop_if(|last| *last == b'\n');
        self.into.kernel.switch_to(thread)?;
        self.into.kernel.exec(OsString::from_vec(name))?;
        tracee::report_code(thread, self.into)
    }

    fn on_end(&mut self, tid: pid_t) -> Result<(), Error> {
        let Some(mut tracee) = self.threads.remove(&tid) else { return Ok(()) };
        if tracee.is_at_syscall(&[libc::SYS_exit, libc::SYS_exit_group]) {
            tracee.retire_syscall(self.into)?;
        }
        self.into.kernel.switch_to(tracee.thread)?;
        self.into.kernel.exit()
    }

    /// The thread's state, which is made and announced if it is new.
    fn adopt(&mut self, tid: pid_t) -> Result<&mut Tracee, Error> {
        let mut thread = Thread { pid: tid as u32, tid: tid as u32 };
        if !self.threads.contains_key(&tid) {
            thread.pid = status_field(tid, "Tgid:").unwrap_or(thread.pid);
            let is_process = thread.pid == thread.tid;
            let parent =
                if is_process { status_field(tid, "PPid:").unwrap_or(0) } else { thread.pid };
            self.into.kernel.switch_to(Thread { pid: parent, tid: parent })?;
            self.into.kernel.spawn(thread)?;
            if is_process {
                // Its parent may have mapped other code since, or be gone.
                tracee::report_code(thread, self.into)?;
            }
        }
        Ok(self.threads.entry(tid).or_insert_with(|| Tracee::new(thread, true)))
    }

    /// Lets the threads that outlive the first process run on, and returns their processes.
    fn let_go(&mut self) -> Vec<u32> {
        let mut processes: Vec<u32> =
            self.threads.values().map(|tracee| tracee.thread.pid).collect();
        // A thread can be detached only while it is stopped. One that has ended never stops, and
        // one that waits for its child of vfork may not for long.
        self.threads.retain(|&tid, _| process::is_alive(tid));
        for (&tid, _) in self.threads.iter().filter(|(_, tracee)| !tracee.is_new) {
            sys::signal_thread(tid, libc::SIGSTOP);
        }
        let mut attached: HashSet<pid_t> = self.threads.keys().copied().collect();
        let deadline = Instant::now() + PATIENCE;
        while !attached.is_empty() && Instant::now() < deadline {
            match sys::poll() {
                None => std::thread::sleep(Duration::from_millis(1)),
                Some((tid, Stop::Ended(_))) => _ = attached.remove(&tid),
                Some((tid, Stop::Signal(libc::SIGSTOP))) => {
                    _ = (sys::detach(tid), attached.remove(&tid))
                }
                Some((tid, Stop::Signal(libc::SIGTRAP))) => _ = sys::resume(tid, 0),
                Some((tid, Stop::Signal(signal))) => _ = sys::resume(tid, signal),
                Some((tid, Stop::Event(_))) => {
                    attached.extend(sys::event_thread(tid).ok().filter(|other| is_traced(*other)));
                    _ = sys::resume(tid, 0);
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
