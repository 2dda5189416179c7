//! Telling the host which blocks each CPU runs, and pausing a CPU that has used up its allowance.
//!
//! QEMU runs the CPUs in turn on one thread, so there is one stream of words for all of them.

use super::states::{State, States};
use super::translations::{Translation, Translations};
use super::versions::{Marker, ShortBlocks};
use super::workarounds::Turns;
use crate::qemu::{qemu_plugin_mem_is_store, qemu_plugin_mem_size_shift};
use crate::system::link::Writer;
use crate::system::wire::{Allowance, Message, Question, Reply, Watch, Word};

/// While nothing is watched, the callbacks are reviewed after so many blocks.
const REVIEW_PERIOD: u64 = 1 << 20;

/// Where QEMU needs it, a CPU's turn is ended after about so much work.
const TURN: u64 = 1 << 15;

#[derive(Clone, Copy)]
#[repr(C)]
struct PerCpu {
    left: Allowance,
    watch: Watch,
    /// Whether its privilege level or its code segment may have changed since its last block.
    follows_far_branch: bool,
}

#[repr(C)] // The fields that each block needs come first.
pub(super) struct Tracer {
    /// The present CPU if its next block may take the fast path.
    fast_cpu: State,
    reports_accesses: bool,
    /// What is known of the present CPU. Its entry in `cpus` is out of date.
    present: PerCpu,
    pub(super) marker: Marker,
    link: Writer,
    /// The CPU whose iterations are being passed over, and their number so far.
    repeat: (State, u32),
    pub(super) states: States,
    /// The present CPU.
    state: State,
    number: u32,
    /// Whether a block has been reported, and not yet whether it was cut.
    is_in_block: bool,
    cpus: Vec<PerCpu>,
    pub(super) translations: Translations,
    short_blocks: Option<ShortBlocks>,
    turns: Option<Turns>,
    /// The work at which the present CPU's turn ends.
    end_of_turn: u64,
    unwatched_runs: u64,
    /// The bits of an access's word, by the low bits of QEMU's description, which is kept beside them.
    kinds: [(u32, u64); 256],
}

impl Tracer {
    pub(super) fn new(
        link: Writer,
        marker: Marker,
        short_blocks: Option<ShortBlocks>,
        turns: Option<Turns>,
        cpus: u32,
    ) -> Self {
        let present =
            PerCpu { left: Allowance::UNLIMITED, watch: Watch::Nothing, follows_far_branch: true };
        Self {
            fast_cpu: State::NONE,
            reports_accesses: false,
            present,
            marker,
            link,
            repeat: (State::NONE, 0),
            states: States::new(),
            state: State::NONE,
            number: 0,
            is_in_block: false,
            cpus: vec![present; cpus as usize],
            translations: Translations::default(),
            short_blocks,
            turns,
            end_of_turn: TURN,
            unwatched_runs: 0,
            kinds: [(u32::MAX, 0); _],
        }
    }

    /// The most that the host wants to hear of any CPU.
    pub(super) fn most_watched(&self) -> Watch {
        self.cpus.iter().map(|cpu| cpu.watch).max().unwrap_or_default()
    }

    /// Whether [`pass_loop`](Self::pass_loop) is needed while blocks have no callbacks.
    pub(super) fn ends_turns(&self) -> bool {
        self.turns.is_some()
    }

    /// The CPU with this number has begun a block that closes a loop.
    #[inline(always)]
    pub(super) fn pass_loop(&mut self, number: u32) {
        self.unwatched_runs += 1;
        self.end_turn_if_due(number);
    }

    #[inline(always)]
    fn end_turn_if_due(&mut self, number: u32) {
        if let Some(turns) = self.turns.filter(|_| self.work() >= self.end_of_turn) {
            self.end_of_turn = self.work() + TURN;
            turns.end(number);
        }
    }

    /// Grows with each block and each reported access.
    pub(super) fn work(&self) -> u64 {
        self.link.words_sent + self.unwatched_runs
    }

    /// Reports a block that does not end in a far branch, if nothing else has to be done. Returns whether
    /// it did. `told` is the number of a CPU that QEMU has given the callback.
    #[inline(always)]
    pub(super) fn try_begin_block(&mut self, cpu: State, told: u32, block: &Translation) -> bool {
        let left = &mut self.present.left;
        let is_usual = cpu == self.fast_cpu
            && self.marker.is_set()
            // SAFETY: the CPU is watched, which it can be only after an exit.
            && unsafe { self.states.rip(cpu) } == block.rip
            && left.instructions >= block.instructions
            && left.blocks != 0
            && self.link.try_push(block.word);
        if is_usual {
            self.marker.clear(told);
            left.instructions -= block.instructions;
            left.blocks -= 1;
        }
        is_usual
    }

    /// Passes over a block that is one repeated string instruction, if it is making a further iteration of
    /// which the host need not hear. Returns whether it did. QEMU begins such a block for each iteration.
    #[inline(always)]
    pub(super) fn try_skip_iteration(&mut self, cpu: State, block: &Translation) -> bool {
        let iterations = &mut self.present.left.iterations;
        let skips = (cpu == self.fast_cpu || cpu == self.repeat.0)
            && block.is_known()
            && self.link.ends_in(block.word)
            && *iterations != 0;
        if skips {
            *iterations -= 1;
            // The next block takes the slow path, which tells of them.
            (self.fast_cpu, self.repeat) = (State::NONE, (cpu, self.repeat.1.saturating_add(1)));
        }
        skips
    }

    /// Reports any block. Returns whether the callbacks should be reviewed.
    ///
    /// # Safety
    /// The translation must be one of this tracer's.
    pub(super) unsafe fn begin_block(
        &mut self,
        cpu: State,
        told: u32,
        block: *mut Translation,
    ) -> bool {
        self.end_block(cpu);
        self.end_turn_if_due(self.number);
        if self.present.watch == Watch::Nothing {
            self.unwatched_runs += 1;
            return self.unwatched_runs.is_multiple_of(REVIEW_PERIOD);
        }
        self.translations.make_room(&mut self.link);
        // SAFETY: the caller vouches for the block. The CPU is watched, so it has had an exit.
        let (block, rip) = unsafe { (&mut *block, self.states.rip(cpu)) };
        let PerCpu { left, follows_far_branch, .. } = &mut self.present;
        let pauses = *follows_far_branch && (left.ends_at_far_branch || !block.is_known())
            || left.instructions < block.instructions
            || left.blocks == 0;
        if rip != block.rip {
            self.translations.move_to(block, rip, &mut self.link);
        }
        if pauses {
            self.ask(cpu, Question::Pause(block.word.0 as u32));
        } else {
            left.instructions -= block.instructions;
            left.blocks -= 1;
        }
        if self.present.watch != Watch::Nothing {
            self.link.tell(&[block.word]);
            self.marker.clear(told);
            (self.is_in_block, self.present.follows_far_branch) = (true, block.ends_far);
            self.fast_cpu = if block.ends_far { State::NONE } else { cpu };
            self.reports_accesses = self.present.watch == Watch::Accesses;
        }
        false
    }

    /// Reports an access. `place` has the instruction's index where the word wants it.
    #[inline(always)]
    pub(super) fn access(&mut self, info: u32, address: u64, place: u64) {
        if !self.reports_accesses {
            return;
        }
        let (known_info, kind) = self.kinds[Self::slot_of(info)];
        let place = place | address & 0xFFFF_FFFF_FFFF;
        if known_info == info
            && self.present.left.accesses != 0
            && self.link.try_push(Word(kind | place))
        {
            self.present.left.accesses -= 1;
        } else {
            self.access_slowly(info, place);
        }
    }

    #[cold]
    #[inline(never)]
    fn access_slowly(&mut self, info: u32, place: u64) {
        let size = u64::from(qemu_plugin_mem_size_shift(info) & 7);
        let kind = size << 58 | u64::from(qemu_plugin_mem_is_store(info)) << 57;
        self.kinds[Self::slot_of(info)] = (info, kind);
        self.link.tell(&[Word(kind | place)]);
        let left = &mut self.present.left;
        match left.accesses {
            0 => (left.blocks, left.iterations) = (0, 0),
            _ => left.accesses -= 1,
        }
    }

    #[inline(always)]
    fn slot_of(info: u32) -> usize {
        (info.wrapping_mul(0x9E37_79B1) >> 24) as usize
    }

    pub(super) fn exit(&mut self, cpu: State) {
        self.ask(cpu, Question::Exit);
        self.present.follows_far_branch = true;
    }

    pub(super) fn ask(&mut self, cpu: State, question: Question) -> Reply {
        self.end_block(cpu);
        let reply = self.link.ask(&Message::Question(question).to_words());
        if let Reply::Run { watch, allowance, has_short_blocks } = reply {
            self.short_blocks.inspect(|flag| flag.set(has_short_blocks));
            (self.present.watch, self.present.left) = (watch, allowance);
            self.cpus[self.number as usize].watch = watch;
        }
        reply
    }

    pub(super) fn tell(&mut self, message: &Message) {
        self.link.tell(&message.to_words());
    }

    /// QEMU has thrown all its translations away.
    pub(super) fn forget(&mut self) {
        self.end_block(self.state);
        self.translations.free(&mut self.link);
    }

    /// Says how the last block ended, and makes `cpu` the present one.
    #[inline]
    fn end_block(&mut self, cpu: State) {
        if let (_, iterations @ 1..) = std::mem::replace(&mut self.repeat, (State::NONE, 0)) {
            self.tell(&Message::Repeated(iterations));
        }
        if std::mem::take(&mut self.is_in_block) && !self.marker.is_set() {
            self.tell(&Message::Cut);
        }
        (self.fast_cpu, self.reports_accesses) = (State::NONE, false);
        if cpu != self.state {
            self.switch_to(cpu);
        }
    }

    #[cold]
    fn switch_to(&mut self, cpu: State) {
        let identify = || match self.link.ask(&Message::Question(Question::WhichCpu).to_words()) {
            Reply::Cpu(number) => Some(number),
            _ => None,
        };
        let number = self.states.number_of(cpu, identify);
        self.cpus[self.number as usize] = self.present;
        (self.state, self.number, self.present) = (cpu, number, self.cpus[number as usize]);
        self.end_of_turn = self.work() + TURN;
        self.tell(&Message::Switch(number));
    }
}
