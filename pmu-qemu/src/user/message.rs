//! What goes through a ring.

/// How far a thread has come. Both numbers wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    /// The hazards that its process has passed. See [`Message::Block`].
    pub hazards: u16,
    /// The accesses that it has reported.
    pub accesses: u16,
}

impl Mark {
    /// In a thread's progress, the hazards are the top bits and the accesses are all the others.
    pub(crate) const HAZARD: u64 = 1 << 48;

    #[inline(always)]
    pub(crate) const fn of_progress(progress: u64) -> Self {
        Self::from_bits(progress.rotate_left(16) as u32)
    }

    #[inline(always)]
    const fn from_bits(bits: u32) -> Self {
        Self { hazards: bits as u16, accesses: (bits >> 16) as u16 }
    }
}

/// One word of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Word(pub(crate) u64);

impl Word {
    /// Block numbers are below this.
    pub const MOST_BLOCKS: u32 = 1 << 30;

    /// With the [`number`](Self::number) of a block, or else of words.
    #[inline(always)]
    pub(crate) const fn new(number: u32, is_message: bool) -> Self {
        Self(((number + is_message as u32 * Self::MOST_BLOCKS) as u64) << 32)
    }

    #[inline(always)]
    pub(crate) const fn at(self, progress: u64) -> u64 {
        self.0 | progress.rotate_left(16) as u32 as u64
    }

    /// The block that is about to run, if this is below [`MOST_BLOCKS`](Self::MOST_BLOCKS).
    #[inline(always)]
    pub const fn number(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// If it is no block: so many words follow, and are a [`Message`]. With none, this only fills
    /// the ring.
    pub const fn message_length(self) -> Option<u32> {
        self.number().checked_sub(Self::MOST_BLOCKS)
    }

    /// How far the thread had come.
    #[inline(always)]
    pub const fn mark(self) -> Mark {
        Mark::from_bits(self.0 as u32)
    }
}

/// A place at which a block could fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hazard(u16);

impl Hazard {
    pub(crate) const fn new(instruction: usize, is_counted_late: bool) -> Self {
        Self((instruction as u16) << 1 | is_counted_late as u16)
    }

    /// The index of the instruction that could.
    pub const fn instruction(self) -> usize {
        self.0 as usize >> 1
    }

    /// Whether it is counted at the start of the next instruction, and not by an access of its own.
    pub const fn is_counted_late(self) -> bool {
        self.0 & 1 == 1
    }
}

/// What the plugin has to say now and then.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// The ring's first message, and the first after an exec.
    Start {
        /// The process.
        pid: u32,
        /// The thread.
        tid: u32,
        /// Whether another thread started it, and so has a [`Spawned`](Self::Spawned) for it.
        is_child: bool,
    },
    /// QEMU has translated a block, which any thread may now enter.
    Block {
        /// Its number.
        id: u32,
        /// Its address.
        ip: u64,
        /// Its instructions.
        code: Vec<u8>,
        /// The places at which it could fault, in order. Passing one adds 1 to
        /// the [`Mark`], which so says how far a block got.
        hazards: Vec<Hazard>,
        /// Whether its last instruction could fault without that showing in the mark.
        ends_in_hazard: bool,
    },
    /// Code is about to run from a mapping.
    Mapping {
        /// As in `/proc/self/maps`, with the program's addresses.
        line: Vec<u8>,
        /// What QEMU adds to those to get its own.
        base: u64,
    },
    /// The thread is about to make a system call that may remove a mapping, and waits until this has
    /// been read.
    Unmapping,
    /// The thread has started another, or a process.
    Spawned {
        /// Its number.
        tid: u32,
        /// Whether it is a thread of the same process. From then on, no hazards are counted.
        is_thread: bool,
    },
    /// The thread is about to run the program at this path. [`Start`](Self::Start) follows if the
    /// plugin goes along, [`ExecFailed`](Self::ExecFailed) if it fails, and otherwise nothing.
    Exec(Vec<u8>),
    /// The thread goes on as it was.
    ExecFailed,
    /// The thread is about to end.
    Exit,
}

impl Message {
    /// Its words: a kind and three numbers, and the bytes with their length.
    pub fn encode(&self) -> Vec<Word> {
        let (numbers, bytes): ([u64; 4], Vec<u8>) = match self {
            &Self::Start { pid, tid, is_child } => {
                ([0, pid.into(), tid.into(), is_child.into()], vec![])
            }
            Self::Block { id, ip, code, hazards, ends_in_hazard } => {
                let bytes = code
                    .iter()
                    .copied()
                    .chain(hazards.iter().flat_map(|hazard| hazard.0.to_le_bytes()));
                (
                    [1, (*id).into(), *ip, (code.len() as u64) << 1 | u64::from(*ends_in_hazard)],
                    bytes.collect(),
                )
            }
            Self::Mapping { line, base } => ([2, *base, 0, 0], line.clone()),
            &Self::Spawned { tid, is_thread } => ([3, tid.into(), is_thread.into(), 0], vec![]),
            Self::Exec(path) => ([4, 0, 0, 0], path.clone()),
            Self::ExecFailed => ([5, 0, 0, 0], vec![]),
            Self::Exit => ([6, 0, 0, 0], vec![]),
            Self::Unmapping => ([7, 0, 0, 0], vec![]),
        };
        let word =
            |chunk: &[u8]| chunk.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let head = numbers.into_iter().chain([bytes.len() as u64]);
        head.chain(bytes.chunks(8).map(word)).map(Word).collect()
    }

    /// `None` if the words are no message, as when the program has written over the ring.
    pub fn decode(words: &[Word]) -> Option<Self> {
        let &[Word(kind), Word(a), Word(b), Word(c), Word(length), ref rest @ ..] = words else {
            return None;
        };
        let mut bytes: Vec<u8> =
            rest.iter().flat_map(|word| word.0.to_le_bytes()).take(length as usize).collect();
        Some(match kind {
            0 => Self::Start { pid: a as u32, tid: b as u32, is_child: c != 0 },
            1 => {
                let code_length = (c >> 1) as usize;
                let hazards = bytes
                    .get(code_length..)?
                    .as_chunks()
                    .0
                    .iter()
                    .map(|pair| Hazard(u16::from_le_bytes(*pair)))
                    .collect();
                bytes.truncate(code_length);
                Self::Block {
                    id: a as u32,
                    ip: b,
                    code: bytes,
                    hazards,
                    ends_in_hazard: c & 1 != 0,
                }
            }
            2 => Self::Mapping { line: bytes, base: a },
            3 => Self::Spawned { tid: a as u32, is_thread: b != 0 },
            4 => Self::Exec(bytes),
            5 => Self::ExecFailed,
            6 => Self::Exit,
            7 => Self::Unmapping,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_comes_back_as_it_went_and_a_cut_one_does_not() {
        let block = Message::Block {
            id: 7,
            ip: 1 << 40,
            code: (1..12).collect(),
            hazards: vec![Hazard::new(0, true), Hazard::new(300, false)],
            ends_in_hazard: true,
        };
        let words = block.encode();
        assert_eq!((Message::decode(&words), Message::decode(&words[..6])), (Some(block), None));
    }
}
