//! Packets: the bytes of a trace, taken apart. Nothing here allocates.
//!
//! [`Packets`] iterates over a trace that is all in memory, and [`Reader`] takes one in pieces.
//! Both begin at the first PSB, and go on at the next one after an error.
//!
//! ```
//! use pmu_pt::{Options, packet::Packets};
//!
//! let mut trace = [0x02, 0x82].repeat(8);
//! trace.extend([0x02, 0x23, 0x31, 0x00, 0x10, 0b1100]);
//! let lines: Vec<_> = Packets::new(&trace, &Options::default())
//!     .map(|(offset, packet)| format!("{offset} {}", packet.unwrap()))
//!     .collect();
//! assert_eq!(lines[2..], ["18 tip_pge ipc=1 payload=0x1000 ip=0x1000", "21 tnt8 bits=10"]);
//! ```

mod count;
mod cursor;
mod display;
pub(crate) mod parse;
mod reader;

pub use count::Counter;
#[cfg(feature = "flow")]
pub(crate) use cursor::PSB;
pub use cursor::Packets;
#[cfg(feature = "flow")]
pub(crate) use reader::Skimmer;
pub use reader::{Reader, Visitor};

/// One packet. A field `fup` says that a FUP follows, with the address that the packet is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Packet {
    /// One byte of padding.
    Pad,
    /// A place where decoding can start. The packets up to PSBEND restate the processor's state.
    Psb,
    /// The end of that restatement.
    PsbEnd,
    /// OVF: the processor dropped packets.
    Overflow,
    /// TraceStop: execution entered a stop range.
    Stop,
    /// Up to 6 outcomes of conditional branches and compressed returns.
    Tnt8(Tnt),
    /// Up to 47 of them.
    Tnt64(Tnt),
    /// The target of a branch.
    Tip(Ip),
    /// Packet generation begins.
    TipPge(Ip),
    /// Packet generation ends.
    TipPgd(Ip),
    /// The address of an event.
    Fup(Ip),
    /// MODE.Exec: CS.L, CS.D and RFLAGS.IF.
    ModeExec { cs_l: bool, cs_d: bool, interrupts: bool },
    /// MODE.TSX: a transaction begins, commits or aborts.
    ModeTsx { in_transaction: bool, aborted: bool },
    /// A new CR3, and whether it is a guest's.
    Pip { cr3: u64, non_root: bool },
    /// The address of a new VMCS.
    Vmcs(u64),
    /// The low 56 bits of the TSC.
    Tsc(u64),
    /// The crystal clock at the last TSC packet, and the TSC ticks since it last ticked.
    Tma { ctc: u16, fast_counter: u16 },
    /// Eight bits of the crystal clock.
    Mtc(u8),
    /// Core cycles since the last CYC.
    Cyc(u64),
    /// The ratio of the core's clock to the bus's.
    Cbr(u8),
    /// Maintenance: its meaning depends on the model.
    Mnt(u64),
    /// The operand of a PTWRITE, of 4 or 8 bytes.
    Ptw { payload: u64, bytes: u8, fup: bool },
    /// Execution stopped, for sleep or a change of frequency.
    ExStop { fup: bool },
    /// The operands of an MWAIT.
    Mwait { hints: u32, extensions: u32 },
    /// The thread enters a C-state. In these fields 0 is C1 and 15 is C0.
    Pwre { state: u8, sub_state: u8, by_hardware: bool },
    /// The core wakes. In `reasons`, bit 0 is an interrupt, 2 a store and 3 the hardware.
    Pwrx { last: u8, deepest: u8, reasons: u8 },
    /// An event of Event Trace.
    Cfe { kind: u8, vector: u8, fup: bool },
    /// Data for the next CFE.
    Evd { kind: u8, payload: u64 },
    /// Triggers fired, so many instructions after the last packet that gave a place.
    Trig { triggers: u8, multiple: bool, instructions: Option<u16>, fup: bool },
    /// A block of PEBS items begins, each of 4 or 8 bytes.
    Bbp { kind: u8, item_bytes: u8 },
    /// An item of such a block.
    Bip { id: u8, payload: u64 },
    /// The block ends.
    Bep { fup: bool },
    /// Bytes that an erratum spoiled.
    Invalid,
}

/// Outcomes of branches. As an iterator it gives the oldest first, and `true` for taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tnt(
    /// The highest set bit is a marker, and the outcomes are below it.
    pub(crate) u64,
);

impl Tnt {
    pub(crate) const NONE: Self = Self(1);
}

impl Iterator for Tnt {
    type Item = bool;

    #[inline]
    fn next(&mut self) -> Option<bool> {
        if *self == Self::NONE {
            return None;
        }
        let oldest = 1 << (self.0.ilog2() - 1);
        let taken = self.0 & oldest != 0;
        self.0 = self.0 & (oldest - 1) | oldest;
        Some(taken)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.0.ilog2() as usize, Some(self.0.ilog2() as usize))
    }
}

impl ExactSizeIterator for Tnt {}

/// The address in a TIP, TIP.PGE, TIP.PGD or FUP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ip {
    address: u64,
    form: u8,
}

impl Ip {
    /// The whole address, unless the packet withholds it.
    #[inline]
    pub fn address(self) -> Option<u64> {
        (self.form != 0).then_some(self.address)
    }

    /// How it was compressed: the header's IPBytes field.
    #[inline]
    pub fn form(self) -> u8 {
        self.form
    }

    /// The part of the address that was in the packet.
    #[inline]
    pub fn payload(self) -> u64 {
        self.address & parse::IP_MASKS[usize::from(self.form & 7)]
    }
}
