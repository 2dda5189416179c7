//! The layout of each packet.

use super::{Ip, Packet, Tnt};
use crate::{Errata, Error};

pub(crate) const PSB: [u8; 16] = 0x8202_8202_8202_8202_8202_8202_8202_8202_u128.to_le_bytes();
/// The first byte of every packet with a longer opcode.
pub(crate) const EXTENDED: u8 = 0x02;
/// The low five bits of the packets that carry an address.
pub(crate) const TIP: u8 = 0x0D;
pub(super) const TIP_PGE: u8 = 0x11;
pub(super) const TIP_PGD: u8 = 0x01;
pub(super) const FUP: u8 = 0x1D;
pub(super) const TSC: u8 = 0x19;
pub(crate) const MTC: u8 = 0x59;
const MODE: u8 = 0x99;
const TRIG: u8 = 0xD9;
const OVF: [u8; 2] = [EXTENDED, 0xF3];

/// The bits of an address that each form carries. Forms 5 and 7 are reserved.
pub(super) const IP_MASKS: [u64; 8] =
    [0, 0xFFFF, 0xFFFF_FFFF, 0xFFFF_FFFF_FFFF, 0xFFFF_FFFF_FFFF, 0, u64::MAX, 0];

/// The length of a packet with an address in this form.
#[inline(always)]
pub(crate) const fn ip_packet_size(form: u8) -> usize {
    (0x0907_7531_usize >> (form * 4)) & 15
}

/// The address that a packet stands for. `payload` may run on past the packet's end.
#[inline(always)]
pub(crate) fn expand_ip(form: u8, payload: u64, last: u64) -> u64 {
    let mask = IP_MASKS[usize::from(form & 7)];
    let upper = if form == 3 { ((payload << 16) as i64 >> 16) as u64 } else { last };
    upper & !mask | payload & mask
}

/// What earlier packets leave behind for later ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Context {
    /// It survives an overflow: it is the last address that was really sent.
    pub(crate) last_ip: u64,
    /// Inside a block of PEBS items, their size. Else 0.
    pub(crate) item_bytes: u8,
}

/// A packet and its length. [`Error::Cut`] means that more bytes are needed.
pub(crate) type Parsed = Result<(Packet, usize), Error>;

/// Parses the packet at the start of `bytes`. `is_final` says that no more bytes will come.
#[inline(always)]
pub(super) fn packet(
    bytes: &[u8],
    context: &mut Context,
    errata: &Errata,
    is_final: bool,
) -> Parsed {
    // Nearly all of a trace is these two.
    if let Some(([header], payload)) = bytes.split_first_chunk()
        && let Some(payload) = payload.first_chunk()
        && context.item_bytes == 0
    {
        if header & 1 == 0 && *header > EXTENDED {
            return Ok((Packet::Tnt8(Tnt(u64::from(header >> 1))), 1));
        }
        let form = header >> 5;
        if header & 0x1F == TIP && ip_packet_size(form) != 0 {
            context.last_ip = expand_ip(form, u64::from_le_bytes(*payload), context.last_ip);
            return Ok((Packet::Tip(Ip { address: context.last_ip, form }), ip_packet_size(form)));
        }
    }
    let (packet, size) = any(bytes, *context, errata, is_final)?;
    context.follow(&packet);
    Ok((packet, size))
}

impl Context {
    #[inline]
    fn follow(&mut self, packet: &Packet) {
        use Packet::*;
        match *packet {
            Psb => self.last_ip = 0,
            Tip(ip) | TipPge(ip) | TipPgd(ip) | Fup(ip) => self.last_ip = ip.address,
            _ => {}
        }
        match *packet {
            Bbp { item_bytes, .. } => self.item_bytes = item_bytes,
            // These can come inside a block.
            Bip { .. } | Pad | Fup(_) | Tsc(_) | Tma { .. } | Mtc(_) | Cyc(_) | Cbr(_) | Mnt(_) => {
            }
            ExStop { .. } | Pwre { .. } | Pwrx { .. } => {}
            _ => self.item_bytes = 0,
        }
    }
}

/// The little-endian number in the bytes from `start` up to `end`.
fn field(bytes: &[u8], start: usize, end: usize) -> Result<u64, Error> {
    let bytes = bytes.get(start..end).ok_or(Error::Cut)?;
    Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

fn byte(bytes: &[u8], at: usize) -> Result<u8, Error> {
    bytes.get(at).copied().ok_or(Error::Cut)
}

fn any(bytes: &[u8], context: Context, errata: &Errata, is_final: bool) -> Parsed {
    let header = byte(bytes, 0)?;
    let with_ip = |packet: fn(Ip) -> Packet| {
        let (form, size) = (header >> 5, ip_packet_size(header >> 5));
        if size == 0 {
            return Err(Error::BadPacket);
        }
        let address = expand_ip(form, field(bytes, 1, size)?, context.last_ip);
        Ok((packet(Ip { address, form }), size))
    };
    match header {
        0 => Ok((Packet::Pad, 1)),
        EXTENDED => extended(bytes, errata),
        _ if header & 7 == 4 && context.item_bytes != 0 => {
            let size = 1 + usize::from(context.item_bytes);
            Ok((Packet::Bip { id: header >> 3, payload: field(bytes, 1, size)? }, size))
        }
        _ if header & 1 == 0 => Ok((Packet::Tnt8(Tnt(u64::from(header >> 1))), 1)),
        _ if header & 3 == 3 => cyc(bytes, errata, is_final),
        TSC => Ok((Packet::Tsc(field(bytes, 1, 8)?), 8)),
        MTC => Ok((Packet::Mtc(byte(bytes, 1)?), 2)),
        MODE => {
            let payload = byte(bytes, 1)?;
            let [first, second, third] = [1, 2, 4].map(|bit| payload & bit != 0);
            match payload >> 5 {
                0 => Ok((Packet::ModeExec { cs_l: first, cs_d: second, interrupts: third }, 2)),
                1 => Ok((Packet::ModeTsx { in_transaction: first, aborted: second }, 2)),
                _ => Err(Error::BadPacket),
            }
        }
        TRIG => {
            let (flags, triggers) = (byte(bytes, 1)?, byte(bytes, 2)?);
            let [fup, counted, multiple] = [0x80, 0x40, 0x20].map(|bit| flags & bit != 0);
            let instructions = if counted { Some(field(bytes, 3, 5)? as u16) } else { None };
            Ok((
                Packet::Trig { triggers, multiple, instructions, fup },
                if counted { 5 } else { 3 },
            ))
        }
        _ => match header & 0x1F {
            TIP => with_ip(Packet::Tip),
            TIP_PGE => with_ip(Packet::TipPge),
            TIP_PGD => with_ip(Packet::TipPgd),
            FUP => with_ip(Packet::Fup),
            _ => Err(Error::BadOpcode),
        },
    }
}

pub(crate) fn cyc(bytes: &[u8], errata: &Errata, is_final: bool) -> Parsed {
    let header = byte(bytes, 0)?;
    let (mut cycles, mut more, mut size) = (u64::from(header >> 3), header & 4 != 0, 1);
    if more && errata.skd007 {
        match bytes[1..] {
            [first, second, ..] if [first, second] == OVF => return Ok((Packet::Overflow, 3)),
            [EXTENDED] if !is_final => return Err(Error::Cut),
            _ => {}
        }
    }
    while more {
        let shift = 7 * size - 2;
        if shift >= 64 {
            return Err(Error::BadPacket);
        }
        let next = byte(bytes, size)?;
        cycles |= u64::from(next >> 1) << shift;
        (more, size) = (next & 1 != 0, size + 1);
    }
    Ok((Packet::Cyc(cycles), size))
}

fn extended(bytes: &[u8], errata: &Errata) -> Parsed {
    let opcode = byte(bytes, 1)?;
    let fup = opcode & 0x80 != 0;
    let sized = |size, packet: &dyn Fn(u64) -> Packet| Ok((packet(field(bytes, 2, size)?), size));
    match opcode {
        0x82 if bytes.starts_with(&PSB) => Ok((Packet::Psb, PSB.len())),
        0x82 if PSB.starts_with(bytes) => Err(Error::Cut),
        0x82 => Err(Error::BadPacket),
        0x23 => Ok((Packet::PsbEnd, 2)),
        0xF3 => Ok((Packet::Overflow, 2)),
        0x83 => Ok((Packet::Stop, 2)),
        0xA3 => match field(bytes, 2, 8)? {
            0 | 1 => Err(Error::BadPacket),
            bits => Ok((Packet::Tnt64(Tnt(bits)), 8)),
        },
        0x43 => sized(8, &|it| Packet::Pip { cr3: it >> 1 << 5, non_root: it & 1 != 0 }),
        0xC8 => sized(7, &|it| Packet::Vmcs(it << 12)),
        0x03 => sized(4, &|it| Packet::Cbr(it as u8)),
        0x73 => match field(bytes, 2, 7)? {
            it if it & 0xFE_00FF_0000 == 0 => {
                Ok((Packet::Tma { ctc: it as u16, fast_counter: (it >> 24) as u16 }, 7))
            }
            _ if errata.skz84 => sized(8, &|_| Packet::Invalid),
            _ => Err(Error::BadPacket),
        },
        0xC3 if byte(bytes, 2)? == 0x88 => Ok((Packet::Mnt(field(bytes, 3, 11)?), 11)),
        0x12 | 0x92 => sized(6, &|payload| Packet::Ptw { payload, bytes: 4, fup }),
        0x32 | 0xB2 => sized(10, &|payload| Packet::Ptw { payload, bytes: 8, fup }),
        0x52 | 0xD2 | 0x72 | 0xF2 => Err(Error::BadPacket),
        0x62 | 0xE2 => Ok((Packet::ExStop { fup }, 2)),
        0xC2 => sized(10, &|it| Packet::Mwait { hints: it as u32, extensions: (it >> 32) as u32 }),
        // Intel's manual has the hardware flag in bit 7, and Intel's encoder puts it in bit 3.
        0x22 => sized(4, &|it| Packet::Pwre {
            state: (it >> 12) as u8,
            sub_state: (it >> 8) as u8 & 15,
            by_hardware: it & 0x88 != 0,
        }),
        0xA2 => sized(7, &|it| Packet::Pwrx {
            last: it as u8 >> 4,
            deepest: it as u8 & 15,
            reasons: (it >> 8) as u8 & 15,
        }),
        0x13 => sized(4, &|it| Packet::Cfe {
            kind: it as u8 & 0x1F,
            vector: (it >> 8) as u8,
            fup: it & 0x80 != 0,
        }),
        0x53 => {
            Ok((Packet::Evd { kind: byte(bytes, 2)? & 0x3F, payload: field(bytes, 3, 11)? }, 11))
        }
        0x63 => sized(3, &|it| Packet::Bbp {
            kind: it as u8 & 0x1F,
            item_bytes: if it & 0x80 != 0 { 4 } else { 8 },
        }),
        0x33 | 0xB3 => Ok((Packet::Bep { fup }, 2)),
        _ => Err(Error::BadOpcode),
    }
}
