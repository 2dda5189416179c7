//! Reading one thread's ring.
//!
//! A word says that a block is about to run. Only the next says how far it got, and where its
//! branch led. So each block waits here until its successor comes.

use crate::maps;
use crate::outcome::Error;
use crate::run_loop::RunLoop;
use pmu_qemu::{Message, Word};
use pmu_sim::{Access, Block};
use pmu_trace::{Thread, What};
use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How long a new thread waits for its parent to announce it, which a killed one never does.
const PATIENCE: Duration = Duration::from_secs(1);
/// The words come from another core, and are asked for this far ahead.
const WORDS_AHEAD: usize = 128;
/// Linux keeps so many bytes of a program's name.
const LONGEST_NAME: usize = 15;

/// A block that QEMU has translated.
struct Translated {
    /// The progress of a whole run that needs no closer look. Odd endings have one that never
    /// comes.
    usual_progress: u32,
    block: Block,
    hazards: Box<[u16]>,
    /// Whether only falling through shows that the last instruction has retired.
    has_odd_ending: bool,
}

/// What the threads' streams share.
#[derive(Default)]
pub(super) struct World {
    blocks: Vec<Option<Translated>>,
    /// The numbers that the plugin has given out, above which a block is nonsense.
    pub(super) block_limit: u32,
    /// The threads that have been announced and have not started, and whether they have company.
    pub(super) announced: HashMap<u32, bool>,
}

pub(super) struct Stream {
    pub(super) thread: Option<Thread>,
    /// The program that the thread is trying to exec.
    pub(super) exec: Option<PathBuf>,
    pub(super) has_exited: bool,
    /// The block that was last entered, and the progress then.
    entered: Option<(u32, u32)>,
    accesses: Vec<Access>,
    /// Whether a repeated instruction has had a turn, and not retired yet.
    is_repeating: bool,
    /// With several threads in a process the progress is not kept, and every block counts as whole.
    has_company: bool,
    created: Instant,
}

impl Stream {
    pub(super) fn new(exec: Option<PathBuf>) -> Self {
        Self {
            thread: None,
            exec,
            has_exited: false,
            entered: None,
            accesses: Vec::new(),
            is_repeating: false,
            has_company: false,
            created: Instant::now(),
        }
    }

    /// Returns how many words it took. It stops at what must first come through another ring.
    pub(super) fn read(
        &mut self,
        words: &[u64],
        most: usize,
        world: &mut World,
        into: &mut RunLoop<'_>,
    ) -> Result<usize, Error> {
        if let Some(thread) = self.thread {
            into.switch_to(thread)?;
        }
        let (mut taken, most) = (0, most.min(words.len()));
        while taken < most {
            if self.thread.is_some() {
                let (words, blocks) = (&words[taken..most], &world.blocks);
                taken += match into.wants_accesses() {
                    true => self.read_blocks::<true>(words, blocks, into)?,
                    false => self.read_blocks::<false>(words, blocks, into)?,
                };
            }
            let length = match words[..most].get(taken).map(|word| Word::from_bits(*word)) {
                Some(Word::Message(length)) => length,
                Some(Word::Enter { block, .. }) if block >= world.block_limit => {
                    return Err(Error::Overwritten);
                }
                _ => break,
            };
            let message = words.get(taken + 1..taken + 1 + length).and_then(Message::decode);
            if length > 0 && !self.on_message(message.ok_or(Error::Overwritten)?, world, into)? {
                break;
            }
            taken += 1 + length;
        }
        Ok(taken)
    }

    /// The inner loop. It ends at a message, or at a block that is not known yet.
    #[inline(never)]
    fn read_blocks<const HAS_ACCESSES: bool>(
        &mut self,
        words: &[u64],
        blocks: &[Option<Translated>],
        into: &mut RunLoop<'_>,
    ) -> Result<usize, Error> {
        let find = |id: u32| blocks.get(id as usize)?.as_ref();
        let mut entered = self.entered.and_then(|(id, progress)| Some((id, find(id)?, progress)));
        let mut taken = 0;
        for &word in words {
            match Word::from_bits(word) {
                Word::Access(bits) if HAS_ACCESSES => self.accesses.push(Access::from_bits(bits)),
                Word::Access(_) => return Err(Error::Overwritten),
                Word::Enter { block: id, progress } => {
                    // SAFETY: a prefetch has no effect but on speed, and all x86-64 have it.
                    unsafe {
                        _mm_prefetch::<_MM_HINT_T0>(
                            words.as_ptr().wrapping_add(taken + WORDS_AHEAD).cast(),
                        )
                    };
                    let Some(next) = find(id) else { break };
                    if let Some((_, last, before)) = entered {
                        let passed = progress.wrapping_sub(before);
                        if passed == last.usual_progress {
                            let accesses = if HAS_ACCESSES { &self.accesses[..] } else { &[] };
                            into.block(&last.block, next.block.ip(), accesses)?;
                        } else {
                            self.retire_unusual(last, passed, next.block.ip(), into)?;
                        }
                    }
                    if HAS_ACCESSES {
                        self.accesses.clear();
                    }
                    entered = Some((id, next, progress));
                }
                Word::Message(_) => break,
            }
            taken += 1;
        }
        self.entered = entered.map(|(id, _, progress)| (id, progress));
        Ok(taken)
    }

    /// A block that faulted, or that ends in a repeated instruction or in one that might fault.
    #[inline(never)]
    fn retire_unusual(
        &mut self,
        last: &Translated,
        passed: u32,
        next_ip: u64,
        into: &mut RunLoop<'_>,
    ) -> Result<(), Error> {
        let Translated { block, hazards, has_odd_ending, .. } = last;
        let repeats = block.ends_in_repeat() && next_ip == block.ip_of(block.len() - 1);
        let had_turns = std::mem::replace(&mut self.is_repeating, repeats);
        let retired = match hazards.get(passed as usize).filter(|_| !self.has_company) {
            Some(&faulted) => block.len().min(faulted.into()),
            None if *has_odd_ending && next_ip != block.end_ip() => block.len() - 1,
            None if block.ends_in_repeat() && !had_turns => {
                return self.retire_first_turn(block, into);
            }
            None => return into.block(block, next_ip, &self.accesses),
        };
        if retired == 0 {
            into.touch(&self.accesses);
            return Ok(());
        }
        into.part_of_block(block, retired, next_ip, &self.accesses)
    }

    /// A block whose repeated instruction fell through at once. QEMU comes back to one that stores
    /// after every turn, so that had none. One that compares can end on its first.
    fn retire_first_turn(&self, block: &Block, into: &mut RunLoop<'_>) -> Result<(), Error> {
        let (last, next_ip) = (block.len() - 1, block.end_ip());
        let mut repeated = block.instruction(last, next_ip);
        if !repeated.stores {
            return into.block(block, next_ip, &self.accesses);
        }
        (repeated.loads, repeated.stores) = (false, false);
        into.part_of_block(block, last, next_ip, &self.accesses)?;
        into.instruction(repeated, next_ip, &[])
    }

    /// Retires the last block of a thread, which ran up to the given progress, or to its end.
    pub(super) fn retire_last(
        &mut self,
        progress: Option<u32>,
        world: &World,
        into: &mut RunLoop<'_>,
    ) -> Result<(), Error> {
        if let Some((id, before)) = self.entered.take()
            && let Some(Some(last)) = world.blocks.get(id as usize)
        {
            let passed = progress.map_or(u32::MAX, |progress| progress.wrapping_sub(before));
            let next_ip = if last.has_odd_ending { 0 } else { last.block.end_ip() };
            self.retire_unusual(last, passed, next_ip, into)?;
        }
        self.accesses.clear();
        Ok(())
    }

    /// Returns whether the message could be dealt with yet.
    fn on_message(
        &mut self,
        message: Message,
        world: &mut World,
        into: &mut RunLoop<'_>,
    ) -> Result<bool, Error> {
        match (message, self.thread) {
            (Message::Start { pid, tid, is_child: true }, _) => {
                let Some(has_company) = world
                    .announced
                    .remove(&tid)
                    .or((self.created.elapsed() > PATIENCE).then_some(true))
                else {
                    return Ok(false);
                };
                self.has_company = has_company;
                into.switch_to(*self.thread.insert(Thread { pid, tid }))?;
            }
            (Message::Start { pid, tid, is_child: false }, _) => {
                self.retire_last(None, world, into)?;
                self.has_company = false;
                into.switch_to(*self.thread.insert(Thread { pid, tid }))?;
                let path = self.exec.take().unwrap_or_default();
                let mut name = path.file_name().unwrap_or_default().as_encoded_bytes().to_vec();
                name.truncate(LONGEST_NAME);
                into.exec(OsString::from_vec(name))?;
            }
            (_, None) => return Err(Error::Overwritten),
            (Message::Block { id, code, .. }, _) if id >= world.block_limit || code.is_empty() => {
                return Err(Error::Overwritten);
            }
            (Message::Block { id, ip, code, hazards, ends_in_hazard }, _) => {
                let block = Block::decode(ip, &code);
                let has_odd_ending = ends_in_hazard && block.branch().is_none();
                let usual_progress = if has_odd_ending { u32::MAX } else { hazards.len() as u32 };
                let id = id as usize;
                world.blocks.resize_with(world.blocks.len().max(id + 1), || None);
                world.blocks[id] = Some(Translated {
                    usual_progress,
                    block,
                    hazards: hazards.into(),
                    has_odd_ending,
                });
            }
            (Message::Mapping(line), Some(thread)) => {
                maps::parse(&line)
                    .map_or(Ok(()), |(mapping, _)| into.record(thread, What::Map(mapping)))?;
            }
            (Message::Spawned { tid, is_thread }, Some(parent)) => {
                self.has_company |= is_thread;
                world.announced.insert(tid, self.has_company);
                into.spawn(Thread { pid: if is_thread { parent.pid } else { tid }, tid })?;
            }
            (Message::Exec(path), _) => self.exec = Some(OsString::from_vec(path).into()),
            (Message::ExecFailed, _) => self.exec = None,
            (Message::Exit, _) => {
                self.retire_last(None, world, into)?;
                self.has_exited = true;
            }
        }
        Ok(true)
    }
}
