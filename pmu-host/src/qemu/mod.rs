//! The fast source of instructions: the program runs under QEMU, whose plugin streams its blocks
//! to this process.

mod find;
mod flow;
mod segments;
mod stream;
mod translated;

pub use find::NoQemu;
pub(crate) use find::Qemu;

use crate::launching::{SharedFile, search_path};
use crate::needs::Needs;
use crate::outcome::{Error, Outcome};
use crate::process;
use crate::run_loop::{RunLoop, Source};
use crate::signals::{RUNNING_PROGRAM, start_program};
use pmu_qemu::user::{Channel, Detail, Launch, Reader, Unfit};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use stream::{Stream, World};

/// The words that a thread gets before the next has its turn on the simulated processor.
const TURN: usize = 1 << 13;
/// The nap while there is nothing to read grows from the one to the other.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// How often to look for threads that have been killed.
const ROLL_CALL: Duration = Duration::from_millis(50);

impl Source for Qemu {
    fn lacks(&self, needs: Needs) -> Option<&'static str> {
        let registers = needs.registers.then_some("registers, which QEMU does not show a plugin");
        registers.or(needs.ptwrite.then_some("PTWRITE, which QEMU does not have"))
    }

    fn run(
        &self,
        program: &OsStr,
        arguments: &[OsString],
        into: &mut RunLoop<'_>,
    ) -> Result<Outcome, Error> {
        let cannot_start = |source| Error::Start { program: program.into(), source };
        let path = search_path(program)
            .ok_or_else(|| cannot_start(io::Error::from_raw_os_error(libc::ENOENT)))?;
        let needs = into.kernel.needs;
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
            world: World::default(),
            first_program: Some(path),
            outcome,
        };
        let outcome = follower.follow(&mut child, into);
        _ = RUNNING_PROGRAM.compare_exchange(pid, 0, SeqCst, SeqCst);
        outcome.inspect_err(|_| {
            for process in follower.processes() {
                // SAFETY: it takes no pointers.
                unsafe { libc::kill(process as libc::pid_t, libc::SIGKILL) };
            }
            _ = (child.kill(), child.wait());
        })
    }
}

struct Follower<'a> {
    channel: &'a Channel,
    /// By the number of their ring.
    streams: BTreeMap<usize, Stream>,
    world: World,
    /// Until the first ring has been seen.
    first_program: Option<PathBuf>,
    outcome: Outcome,
}

impl Follower<'_> {
    fn follow(&mut self, first: &mut Child, into: &mut RunLoop<'_>) -> Result<Outcome, Error> {
        let (mut nap, mut next_roll_call) = (SHORTEST_NAP, Instant::now() + ROLL_CALL);
        self.outcome.status = loop {
            let found_words = self.take_turns(false, into)?;
            let is_roll_call = Instant::now() >= next_roll_call;
            if is_roll_call {
                self.take_turns(true, into)?;
                next_roll_call = Instant::now() + ROLL_CALL;
            }
            // Waiting for more than a few words keeps this core off the line that QEMU is writing.
            if found_words < TURN / 4 || is_roll_call {
                if let Some(status) = first.try_wait().map_err(Error::Engine)? {
                    break status;
                }
                nap = if found_words > 0 { SHORTEST_NAP } else { LONGEST_NAP.min(nap * 2) };
                std::thread::sleep(nap);
            }
        };
        // Children that are still running go on writing, so only what is there now is read.
        let mut turns_left = 64;
        while self.take_turns(true, into)? > 0 && (turns_left > 0 || self.has_dead_streams()) {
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
        let announced = self.world.announced.keys();
        let unborn =
            announced.filter_map(|&tid| process::status_field(tid as libc::pid_t, "Tgid:"));
        Vec::from_iter(BTreeSet::from_iter(running.chain(unborn)))
    }

    /// Gives each thread a turn, and returns the number of words read.
    fn take_turns(&mut self, is_roll_call: bool, into: &mut RunLoop<'_>) -> Result<usize, Error> {
        let mut all = 0;
        for (number, reader) in self.channel.readers() {
            let stream = self
                .streams
                .entry(number)
                .or_insert_with(|| Stream::new(self.first_program.take()));
            // A thread that is dead before its ring is seen empty has said its last word.
            let is_dead = is_roll_call && is_dead(stream);
            let words = reader.waiting();
            self.world.block_limit = self.channel.blocks();
            let taken = if words.is_empty() {
                0
            } else {
                stream.read(reader, words, TURN, &mut self.world, into)?
            };
            let is_over = stream.has_exited || is_dead && words.is_empty();
            // SAFETY: `words` is not used again.
            unsafe { reader.consume(taken) };
            all += taken;
            if is_over {
                self.bury(number, reader, into)?;
            }
        }
        self.world.words_offered += if all == 0 { Reader::CAPACITY } else { TURN / 2 };
        Ok(all)
    }

    fn has_dead_streams(&self) -> bool {
        self.streams.values().any(is_dead)
    }

    fn bury(
        &mut self,
        number: usize,
        reader: Reader<'_>,
        into: &mut RunLoop<'_>,
    ) -> Result<(), Error> {
        if let Some(mut stream @ Stream { thread: Some(thread), .. }) = self.streams.remove(&number)
        {
            into.kernel.switch_to(thread)?;
            stream.retire_last(reader, reader.last_mark(), &mut self.world, into)?;
            self.outcome.not_followed.extend(stream.exec);
            into.kernel.exit()?;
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
