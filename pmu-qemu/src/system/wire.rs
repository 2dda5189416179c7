//! What the plugin and the host say to each other.
//!
//! The plugin writes 32-bit words. A run of a block is one word. Every other message starts with a
//! word whose low bits are zero, and goes on with a fixed number of fields.

use std::io::{self, Read, Write};

/// The bits of a word that say how many instructions started. A block has at most 512.
const STARTED_BITS: u32 = 10;
/// How many blocks the rest of a word can tell apart.
pub(crate) const MOST_BLOCKS: usize = 1 << (32 - STARTED_BITS);
const FIELDS: usize = 11;
const HEADER: usize = 4 * (1 + FIELDS);

/// An instruction's linear address, and its privilege.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CodeAddress {
    /// The address.
    pub ip: u64,
    /// Whether it is outside ring 0.
    pub is_user: bool,
}

/// Why the guest has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// CPUID, with the leaf and the subleaf, and what QEMU answers in EAX, EBX, ECX and EDX.
    Cpuid(u32, u32, [u32; 4]),
    /// RDMSR.
    Rdmsr(u32),
    /// WRMSR.
    Wrmsr(u32, u64),
    /// RDPMC, which the guest's CR4 allows.
    Rdpmc(u32),
    /// An NMI, while the APIC's LVT entry for the PMU had this value.
    Nmi(u32),
    /// It has used up its [`Watch`]. The block that it is about to run can no longer be stopped.
    Pause,
}

/// The guest is waiting for the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stop {
    /// The instruction that it would run next.
    pub address: CodeAddress,
    /// The length of that instruction, if it is the cause.
    pub length: u8,
    /// Why.
    pub cause: Cause,
}

/// From the plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// QEMU has loaded the plugin, for a machine with up to so many CPUs. It waits for a [`Reply`].
    Hello(u32),
    /// The machine has been reset, and the monitor is about to enter the guest.
    Boot,
    /// Describes the block with the next number. Each instruction is its length and then its bytes.
    Block(CodeAddress, &'a [u8]),
    /// The block with this number ran, and so many of its instructions started.
    Ran(u32, u32),
    /// Blocks are numbered from 0 again.
    Forget,
    /// Waits for a [`Reply`] whose [`Answer::Value`] is the CPU's privilege level.
    AskLevel,
    /// The CPU with this number has stopped, and waits for a [`Reply`]. The blocks that are reported
    /// after that have run on it.
    Stop(u32, Stop),
}

/// What becomes of the instruction or the NMI that stopped the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// Nothing is delivered.
    Done,
    /// The instruction gives this in EDX and EAX.
    Value(u64),
    /// CPUID gives this in EAX, EBX, ECX and EDX.
    Cpuid([u32; 4]),
    /// The instruction raises #GP.
    Fault,
    /// The guest gets the NMI.
    Nmi,
    /// The LVT entry is masked, and the guest gets an NMI if this is true.
    Pmi(bool),
}

/// Which of the guest's blocks the host wants to hear of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watch {
    /// None.
    Nothing,
    /// All, with a [`Cause::Pause`] once so many instructions have started.
    For(u64),
}

/// From the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply(pub Answer, pub Watch);

fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

fn whole(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn words<const N: usize>(bytes: &[u8]) -> [u32; N] {
    std::array::from_fn(|index| u32::from_le_bytes(bytes.as_chunks().0[index]))
}

impl Message<'_> {
    #[inline]
    pub(crate) fn append_to(self, bytes: &mut Vec<u8>) {
        let (kind, rest): (u32, &[u32]) = match self {
            Self::Ran(block, started) => {
                return bytes.extend((block << STARTED_BITS | started).to_le_bytes());
            }
            Self::Hello(cpus) => (0, &[cpus]),
            Self::Boot => (1, &[]),
            Self::Block(_, code) => (2, &[code.len() as u32]),
            Self::Forget => (3, &[]),
            Self::AskLevel => (4, &[]),
            Self::Stop(_, Stop { cause, .. }) => match cause {
                Cause::Cpuid(leaf, subleaf, [a, b, c, d]) => (5, &[leaf, subleaf, a, b, c, d]),
                Cause::Rdmsr(msr) => (6, &[msr]),
                Cause::Wrmsr(msr, value) => (7, &[msr, halves(value)[0], halves(value)[1]]),
                Cause::Rdpmc(index) => (8, &[index]),
                Cause::Nmi(lvt) => (9, &[lvt]),
                Cause::Pause => (10, &[]),
            },
        };
        let (address, length, cpu) = match self {
            Self::Block(address, _) => (address, 0, 0),
            Self::Stop(cpu, stop) => (stop.address, stop.length, cpu),
            _ => Default::default(),
        };
        let ([low, high], end) = (halves(address.ip), bytes.len() + HEADER);
        let start = [kind << STARTED_BITS, low, high, address.is_user.into(), length.into(), cpu];
        bytes.extend(start.iter().chain(rest).flat_map(|word| word.to_le_bytes()));
        bytes.resize(end, 0);
        if let Self::Block(_, code) = self {
            bytes.extend(code);
        }
    }

    /// The message at the start of `bytes` and its length, if all of it is there.
    #[inline]
    fn parse(bytes: &[u8]) -> Option<(Message<'_>, usize)> {
        let first = u32::from_le_bytes(*bytes.first_chunk()?);
        let (number, started) = (first >> STARTED_BITS, first % (1 << STARTED_BITS));
        if started != 0 {
            return Some((Message::Ran(number, started), 4));
        }
        let [low, high, is_user, length, cpu, a, b, c, d, e, f] =
            words::<FIELDS>(bytes.get(4..HEADER)?);
        let address = CodeAddress { ip: whole(low, high), is_user: is_user != 0 };
        let stop = |cause| Message::Stop(cpu, Stop { address, length: length as u8, cause });
        let message = match number {
            0 => Message::Hello(a),
            1 => Message::Boot,
            2 => {
                let end = HEADER + a as usize;
                return Some((Message::Block(address, bytes.get(HEADER..end)?), end));
            }
            3 => Message::Forget,
            4 => Message::AskLevel,
            5 => stop(Cause::Cpuid(a, b, [c, d, e, f])),
            6 => stop(Cause::Rdmsr(a)),
            7 => stop(Cause::Wrmsr(a, whole(b, c))),
            8 => stop(Cause::Rdpmc(a)),
            9 => stop(Cause::Nmi(a)),
            _ => stop(Cause::Pause),
        };
        Some((message, HEADER))
    }
}

impl Reply {
    /// Sends it to the plugin.
    pub fn write_to(self, mut socket: impl Write) -> io::Result<()> {
        let (kind, [a, b, c, d]) = match self.0 {
            Answer::Done => (0, [0; 4]),
            Answer::Value(value) => (1, [halves(value)[0], halves(value)[1], 0, 0]),
            Answer::Cpuid(registers) => (2, registers),
            Answer::Fault => (3, [0; 4]),
            Answer::Nmi => (4, [0; 4]),
            Answer::Pmi(as_nmi) => (5, [as_nmi.into(), 0, 0, 0]),
        };
        let (watches, [low, high]) = match self.1 {
            Watch::Nothing => (0, [0; 2]),
            Watch::For(instructions) => (1, halves(instructions)),
        };
        socket
            .write_all([kind, a, b, c, d, watches, low, high].map(u32::to_le_bytes).as_flattened())
    }

    pub(crate) fn read_from(mut socket: impl Read) -> io::Result<Self> {
        let mut bytes = [0; 32];
        socket.read_exact(&mut bytes)?;
        let [kind, a, b, c, d, watches, low, high] = words(&bytes);
        let answer = match kind {
            0 => Answer::Done,
            1 => Answer::Value(whole(a, b)),
            2 => Answer::Cpuid([a, b, c, d]),
            3 => Answer::Fault,
            4 => Answer::Nmi,
            _ => Answer::Pmi(a != 0),
        };
        Ok(Self(answer, if watches == 0 { Watch::Nothing } else { Watch::For(whole(low, high)) }))
    }
}

/// What has come from the plugin.
pub struct Inbox {
    bytes: Box<[u8]>,
    unread: std::ops::Range<usize>,
}

impl Default for Inbox {
    fn default() -> Self {
        Self { bytes: vec![0; 256 << 10].into(), unread: 0..0 }
    }
}

impl Inbox {
    /// Waits for more, once [`take`](Self::take) has no more to give. It is false if QEMU has gone.
    pub fn fill(&mut self, mut socket: impl Read) -> io::Result<bool> {
        self.bytes.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let count = socket.read(&mut self.bytes[self.unread.end..])?;
        self.unread.end += count;
        Ok(count != 0)
    }

    /// The next message, if all of it has come.
    #[inline]
    pub fn take(&mut self) -> Option<Message<'_>> {
        let (message, length) = Message::parse(&self.bytes[self.unread.clone()])?;
        self.unread.start += length;
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_being_cut_anywhere() {
        let address = CodeAddress { ip: 0xFFFF_FFFF_8100_0000, is_user: true };
        let stop = |cause| Message::Stop(5, Stop { address, length: 3, cause });
        let messages = [
            Message::Hello(2),
            Message::Block(address, &[1, 0x90, 1, 0xC3, 1]),
            Message::Ran(MOST_BLOCKS as u32 - 1, 512),
            stop(Cause::Cpuid(1, 2, [3, 4, 5, 6])),
            stop(Cause::Wrmsr(0x38F, 7 << 32 | 15)),
            stop(Cause::Pause),
        ];
        let mut bytes = Vec::new();
        messages.iter().for_each(|message| message.append_to(&mut bytes));
        let (mut inbox, mut expected) = (Inbox::default(), messages.into_iter());
        for byte in bytes.chunks(1) {
            assert!(inbox.fill(byte).unwrap());
            if let Some(message) = inbox.take() {
                assert_eq!(Some(message), expected.next());
            }
        }
        assert_eq!(expected.next(), None);
    }
}
