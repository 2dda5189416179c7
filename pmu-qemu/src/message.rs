//! What goes through a ring.

/// One word of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// An access to memory by the block that was last entered: the address in bits 0 to 47, the
    /// instruction's index in 48 to 56, whether it is a store in 57, and the size's logarithm
    /// above.
    Access(u64),
    /// A block is about to run.
    Enter {
        /// Its number.
        block: u32,
        /// The hazards that the process has passed so far. See [`Message::Block`].
        progress: u32,
    },
    /// So many words follow, and are a [`Message`]. With none, this only fills the ring.
    Message(usize),
}

const ENTER: u64 = 0b10 << 62;
const MESSAGE: u64 = 0b11 << 62;

impl Word {
    /// Block numbers are below this.
    pub const MOST_BLOCKS: u32 = 1 << 30;

    /// Unpacks a word.
    #[inline(always)]
    pub const fn from_bits(bits: u64) -> Self {
        if bits < ENTER {
            Self::Access(bits)
        } else if bits < MESSAGE {
            Self::Enter { block: (bits >> 32) as u32 % Self::MOST_BLOCKS, progress: bits as u32 }
        } else {
            Self::Message(bits as u32 as usize)
        }
    }

    /// Packs a word.
    #[inline(always)]
    pub const fn bits(self) -> u64 {
        match self {
            Self::Access(bits) => bits,
            Self::Enter { block, progress } => ENTER | (block as u64) << 32 | progress as u64,
            Self::Message(words) => MESSAGE | words as u64,
        }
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
        /// The places at which it could fault, as indexes of instructions. Passing one adds 1 to
        /// the progress, so the progress says how far a block got.
        hazards: Vec<u16>,
        /// Whether its last instruction could fault without that showing in the progress.
        ends_in_hazard: bool,
    },
    /// Code is about to run from this mapping, given as a line of `/proc/self/maps`.
    Mapping(Vec<u8>),
    /// The thread has started another, or a process.
    Spawned {
        /// Its number.
        tid: u32,
        /// Whether it is a thread of the same process. From then on, the progress means nothing.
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
    pub fn encode(&self) -> Vec<u64> {
        let (numbers, bytes): ([u64; 4], Vec<u8>) = match self {
            &Self::Start { pid, tid, is_child } => {
                ([0, pid.into(), tid.into(), is_child.into()], vec![])
            }
            Self::Block { id, ip, code, hazards, ends_in_hazard } => {
                let bytes = code
                    .iter()
                    .copied()
                    .chain(hazards.iter().flat_map(|index| index.to_le_bytes()));
                (
                    [1, (*id).into(), *ip, (code.len() as u64) << 1 | u64::from(*ends_in_hazard)],
                    bytes.collect(),
                )
            }
            Self::Mapping(line) => ([2, 0, 0, 0], line.clone()),
            &Self::Spawned { tid, is_thread } => ([3, tid.into(), is_thread.into(), 0], vec![]),
            Self::Exec(path) => ([4, 0, 0, 0], path.clone()),
            Self::ExecFailed => ([5, 0, 0, 0], vec![]),
            Self::Exit => ([6, 0, 0, 0], vec![]),
        };
        let word =
            |chunk: &[u8]| chunk.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        numbers.into_iter().chain([bytes.len() as u64]).chain(bytes.chunks(8).map(word)).collect()
    }

    /// `None` if the words are no message, as when the program has written over the ring.
    pub fn decode(words: &[u64]) -> Option<Self> {
        let &[kind, a, b, c, length, ref rest @ ..] = words else { return None };
        let mut bytes: Vec<u8> =
            rest.iter().flat_map(|word| word.to_le_bytes()).take(length as usize).collect();
        Some(match kind {
            0 => Self::Start { pid: a as u32, tid: b as u32, is_child: c != 0 },
            1 => {
                let code_length = (c >> 1) as usize;
                let hazards = bytes
                    .get(code_length..)?
                    .as_chunks()
                    .0
                    .iter()
                    .map(|pair| u16::from_le_bytes(*pair))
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
            2 => Self::Mapping(bytes),
            3 => Self::Spawned { tid: a as u32, is_thread: b != 0 },
            4 => Self::Exec(bytes),
            5 => Self::ExecFailed,
            6 => Self::Exit,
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
            hazards: vec![0, 300, 300],
            ends_in_hazard: true,
        };
        let words = block.encode();
        assert_eq!((Message::decode(&words), Message::decode(&words[..6])), (Some(block), None));
    }
}
