//! Reading one thread's ring, and acting on its messages.

use super::flow::{Code, Flow};
use super::segments;
use super::translated::Translated;
use crate::job::Error;
use crate::os::linux::System;
use crate::sys::maps;
use pmu_qemu::user::{Mark, Message, Reader, Word};
use pmu_trace::Thread;
use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How long a new thread waits for its parent to announce it, which a killed one never does.
const ANNOUNCEMENT_TIMEOUT: Duration = Duration::from_secs(1);
/// Linux keeps so many bytes of a program's name.
const LONGEST_NAME: usize = 15;

/// What the threads' streams share.
#[derive(Default)]
pub(super) struct SharedState {
    code: Code,
    /// The numbers that the plugin has given out, above which a block is nonsense.
    pub(super) block_limit: u32,
    /// How many words each ring has had the chance to give, at the least.
    pub(super) words_offered: usize,
    /// The threads that have been announced and have not started, and whether their process has other threads.
    pub(super) announced: HashMap<u32, bool>,
}

pub(super) struct Stream {
    pub(super) thread: Option<Thread>,
    /// The program that the thread is trying to exec.
    pub(super) exec: Option<PathBuf>,
    pub(super) has_exited: bool,
    flow: Flow,
    /// While the thread waits to unmap: the [`SharedState::words_offered`] when it began to.
    unmapping_since: Option<usize>,
    created: Instant,
}

impl Stream {
    pub(super) fn new(exec: Option<PathBuf>) -> Self {
        Self {
            thread: None,
            exec,
            has_exited: false,
            flow: Flow::default(),
            unmapping_since: None,
            created: Instant::now(),
        }
    }

    /// Returns how many words it took. It stops at what must first come through another ring.
    pub(super) fn read(
        &mut self,
        reader: Reader<'_>,
        words: &[Word],
        most: usize,
        shared: &mut SharedState,
        system: &mut System<'_>,
    ) -> Result<usize, Error> {
        if let Some(thread) = self.thread {
            system.kernel.switch_to(thread)?;
        }
        let (mut taken, most) = (0, most.min(words.len()));
        while taken < most {
            if self.thread.is_some() {
                taken += self.flow.read(reader, &words[taken..most], &mut shared.code, system)?;
            }
            let Some(&word) = words[..most].get(taken) else { break };
            let Some(length) = word.message_length().map(|length| length as usize) else {
                if word.number() >= shared.block_limit {
                    return Err(Error::Overwritten);
                }
                break;
            };
            if length > 0 {
                let message = words.get(taken + 1..taken + 1 + length).and_then(Message::decode);
                let message = message.ok_or(Error::Overwritten)?;
                if matches!(message, Message::Start { .. } | Message::Unmapping | Message::Exit) {
                    self.retire_last(reader, word.mark(), shared, system)?;
                }
                if !self.on_message(message, shared, system)? {
                    break;
                }
            }
            taken += 1 + length;
        }
        Ok(taken)
    }

    /// Retires the last block of a program, which ran up to `mark`.
    pub(super) fn retire_last(
        &mut self,
        reader: Reader<'_>,
        mark: Mark,
        shared: &mut SharedState,
        system: &mut System<'_>,
    ) -> Result<(), Error> {
        self.flow.finish(reader, mark, &mut shared.code, system)
    }

    /// Returns whether the message could be dealt with yet.
    fn on_message(
        &mut self,
        message: Message,
        shared: &mut SharedState,
        system: &mut System<'_>,
    ) -> Result<bool, Error> {
        match (message, self.thread) {
            (Message::Start { pid, tid, is_child: true }, _) => {
                let Some(is_multithreaded) = shared.announced.remove(&tid).or((self
                    .created
                    .elapsed()
                    > ANNOUNCEMENT_TIMEOUT)
                    .then_some(true))
                else {
                    return Ok(false);
                };
                self.flow.is_multithreaded = is_multithreaded;
                system.kernel.switch_to(*self.thread.insert(Thread { pid, tid }))?;
            }
            (Message::Start { pid, tid, is_child: false }, _) => {
                self.flow.is_multithreaded = false;
                system.kernel.switch_to(*self.thread.insert(Thread { pid, tid }))?;
                let path = self.exec.take().unwrap_or_default();
                let mut name = path.file_name().unwrap_or_default().as_encoded_bytes().to_vec();
                name.truncate(LONGEST_NAME);
                system.kernel.exec(OsString::from_vec(name))?;
            }
            (_, None) => return Err(Error::Overwritten),
            (Message::Block { id, code, .. }, _) if id >= shared.block_limit || code.is_empty() => {
                return Err(Error::Overwritten);
            }
            (Message::Block { id, ip, code, hazards, ends_in_hazard }, _) => {
                shared.code.insert(id, Translated::new(ip, code, hazards, ends_in_hazard));
            }
            (Message::Mapping { line, base }, Some(thread)) => {
                for part in maps::parse(&line).into_iter().flat_map(|it| segments::code_in(it.0)) {
                    system.kernel.map_code(thread, part, base)?;
                }
            }
            (Message::Unmapping, _) => {
                // What the other threads did to the mapping may still be in their rings.
                let since = *self.unmapping_since.get_or_insert(shared.words_offered);
                if self.flow.is_multithreaded && shared.words_offered < since + 2 * Reader::CAPACITY
                {
                    return Ok(false);
                }
                self.unmapping_since = None;
                system.kernel.before_unmap()?;
            }
            (Message::Spawned { tid, is_thread }, Some(parent)) => {
                self.flow.is_multithreaded |= is_thread;
                shared.announced.insert(tid, self.flow.is_multithreaded);
                system
                    .kernel
                    .spawn(Thread { pid: if is_thread { parent.pid } else { tid }, tid })?;
            }
            (Message::Exec(path), _) => self.exec = Some(OsString::from_vec(path).into()),
            (Message::ExecFailed, _) => self.exec = None,
            (Message::Exit, _) => {
                self.has_exited = true;
            }
        }
        Ok(true)
    }
}
