//! The fast source of instructions: the program runs under QEMU, whose plugin streams its blocks
//! to this process.

mod find;
mod flow;
mod segments;
mod stream;
mod translated;

pub use find::NoQemu;
pub(crate) use find::Qemu;

use crate::sys::launching::{SharedFile, search_path};

use super::ProgramSource;
use crate::cpu::{Supplies, Supply};
use crate::job::{Error, Outcome};
use crate::os::linux::System;
use crate::sys::process;
use crate::sys::signals::{self, RUNNING_PROGRAM, start_program};
use pmu_qemu::user::{Channel, Detail, Launch, Reader, Unfit};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use stream::{SharedState, Stream};

/// The words that a thread gets before the next has its turn on the simulated processor.
const TURN: usize = 1 << 13;
/// The sleep while there is nothing to read grows from the one to the other.
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
/// How often to look for threads that have been killed.
const LIVENESS_CHECK: Duration = Duration::from_millis(50);

impl ProgramSource for Qemu {
    fn supplies(&self) -> Supplies {
        Supplies {
            data_addresses: Supply::Available,
            registers: Supply::Missing("registers, which QEMU does not show a plugin"),
            xmm: Supply::Missing("XMM registers"),
            ptwrite: Supply::Missing("PTWRITE, which QEMU does not have"),
        }
    }

    fn run(
        &self,
        program: &OsStr,
        arguments: &[OsString],
        system: &mut System<'_>,
    ) -> Result<Outcome, Error> {
        let cannot_start = |source| Error::Start { program: program.into(), source };
        let path = search_path(program)
            .ok_or_else(|| cannot_start(io::Error::from_raw_os_error(libc::ENOENT)))?;
        let needs = system.kernel.needs;
        let detail =
            Detail { calls: needs.stacks, all: needs.all_accesses(), unmappings: needs.lookups };
        let memory = SharedFile::new(c"pmu-channel", &[]).map_err(Error::Engine)?;
        let channel = Channel::create(&memory.file, detail).map_err(Error::Engine)?;

        let bytes = |text: &OsStr| text.as_encoded_bytes().to_vec();
        let arguments =
            [bytes(program)].into_iter().chain(arguments.iter().map(|it| bytes(it))).collect();
        let environment = std::env::vars_os()
            .map(|(name, value)| [bytes(&name), bytes(&value)].join(&b'='))
            .collect();
        let plugin = format!("file={0},library={0},channel={1}", self.plugin.path, memory.path);
        let launch =
            Launch::new(&self.path, &plugin, &bytes(path.as_os_str()), arguments, environment)
                .map_err(|unfit| match unfit {
                    Unfit::NoProgram(error) => cannot_start(error),
                    Unfit::OtherMachine => Error::Not64Bit,
                    Unfit::SetId => cannot_start(io::Error::other(
                        "it is set-user-ID or set-group-ID, which QEMU does not honour",
                    )),
                })?;
        let mut command = Command::new(&self.path);
        // SAFETY: the closure makes only system calls, which is allowed between fork and exec.
        unsafe {
            command.pre_exec(move || {
                process::stop_randomising();
                Err(launch.exec())
            })
        };
        let mut child = start_program(&mut command).map_err(cannot_start)?;
        let pid = child.id() as libc::pid_t;
        let outcome = Outcome { randomised: process::is_randomised(pid), ..Outcome::default() };
        let mut follower = Follower {
            channel: &channel,
            streams: BTreeMap::new(),
            shared: SharedState::default(),
            first_program: Some(path),
            outcome,
        };
        let outcome = follower.follow(&mut child, system);
        _ = RUNNING_PROGRAM.compare_exchange(pid, 0, SeqCst, SeqCst);
        outcome.inspect_err(|_| {
            for process in follower.processes() {
                signals::send(process as libc::pid_t, libc::SIGKILL);
            }
            _ = (child.kill(), child.wait());
        })
    }
}

struct Follower<'a> {
    channel: &'a Channel,
    /// By the number of their ring.
    streams: BTreeMap<usize, Stream>,
    shared: SharedState,
    /// Until the first ring has been seen.
    first_program: Option<PathBuf>,
    outcome: Outcome,
}

impl Follower<'_> {
    fn follow(&mut self, first: &mut Child, system: &mut System<'_>) -> Result<Outcome, Error> {
        let (mut sleep, mut next_liveness_check) =
            (SHORTEST_SLEEP, Instant::now() + LIVENESS_CHECK);
        self.outcome.status = loop {
            let found_words = self.take_turns(false, system)?;
            let checks_liveness = Instant::now() >= next_liveness_check;
            if checks_liveness {
                self.take_turns(true, system)?;
                next_liveness_check = Instant::now() + LIVENESS_CHECK;
            }
            // Waiting for more than a few words keeps this core off the line that QEMU is writing.
            if found_words < TURN / 4 || checks_liveness {
                if let Some(status) = first.try_wait().map_err(Error::Engine)? {
                    break status;
                }
                sleep = if found_words > 0 { SHORTEST_SLEEP } else { LONGEST_SLEEP.min(sleep * 2) };
                std::thread::sleep(sleep);
            }
        };
        // Children that are still running go on writing, so only what is there now is read.
        let mut turns_left = 64;
        while self.take_turns(true, system)? > 0 && (turns_left > 0 || self.has_dead_streams()) {
            turns_left -= 1;
        }
        self.outcome.left_running = self.processes();
        self.outcome.not_followed.extend(self.streams.values_mut().filter_map(|it| it.exec.take()));
        Ok(std::mem::take(&mut self.outcome))
    }

    /// Those that have not been seen to end.
    fn processes(&self) -> Vec<u32> {
        let running = self.streams.values().filter_map(|stream| Some(stream.thread?.pid));
        // A child may not have had its first turn on a real processor yet.
        let announced = self.shared.announced.keys();
        let unborn =
            announced.filter_map(|&tid| process::status_field(tid as libc::pid_t, "Tgid:"));
        Vec::from_iter(BTreeSet::from_iter(running.chain(unborn)))
    }

    /// Gives each thread a turn, and returns the number of words read.
    fn take_turns(
        &mut self,
        checks_liveness: bool,
        system: &mut System<'_>,
    ) -> Result<usize, Error> {
        let mut all = 0;
        for (number, reader) in self.channel.readers() {
            let stream = self
                .streams
                .entry(number)
                .or_insert_with(|| Stream::new(self.first_program.take()));
            // A thread that is dead before its ring is seen empty has said its last word.
            let is_dead = checks_liveness && is_dead(stream);
            let words = reader.waiting();
            self.shared.block_limit = self.channel.blocks();
            let taken = if words.is_empty() {
                0
            } else {
                stream.read(reader, words, TURN, &mut self.shared, system)?
            };
            let is_over = stream.has_exited || is_dead && words.is_empty();
            // SAFETY: `words` is not used again.
            unsafe { reader.consume(taken) };
            all += taken;
            if is_over {
                self.reap(number, reader, system)?;
            }
        }
        self.shared.words_offered += if all == 0 { Reader::CAPACITY } else { TURN / 2 };
        Ok(all)
    }

    fn has_dead_streams(&self) -> bool {
        self.streams.values().any(is_dead)
    }

    fn reap(
        &mut self,
        number: usize,
        reader: Reader<'_>,
        system: &mut System<'_>,
    ) -> Result<(), Error> {
        if let Some(mut stream @ Stream { thread: Some(thread), .. }) = self.streams.remove(&number)
        {
            system.kernel.switch_to(thread)?;
            stream.retire_last(reader, reader.last_mark(), &mut self.shared, system)?;
            self.outcome.not_followed.extend(stream.exec);
            system.kernel.exit()?;
        }
        reader.release();
        Ok(())
    }
}

/// In an exec, a thread takes over the number of its process.
fn is_dead(stream: &Stream) -> bool {
    stream.thread.is_some_and(|thread| {
        !process::is_alive(thread.tid as libc::pid_t)
            && (stream.exec.is_none() || !process::is_alive(thread.pid as libc::pid_t))
    })
}
