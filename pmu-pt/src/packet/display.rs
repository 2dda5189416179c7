//! A packet as a line of text: its kind, then `name=value` for each field.

use super::{Ip, Packet};
use core::fmt::{self, Display, Formatter, Write};

impl Packet {
    /// One word for its kind, such as `tip_pge`.
    pub const fn name(&self) -> &'static str {
        match self {
            Self::Pad => "pad",
            Self::Psb => "psb",
            Self::PsbEnd => "psbend",
            Self::Overflow => "ovf",
            Self::Stop => "stop",
            Self::Tnt8(_) => "tnt8",
            Self::Tnt64(_) => "tnt64",
            Self::Tip(_) => "tip",
            Self::TipPge(_) => "tip_pge",
            Self::TipPgd(_) => "tip_pgd",
            Self::Fup(_) => "fup",
            Self::ModeExec { .. } => "mode_exec",
            Self::ModeTsx { .. } => "mode_tsx",
            Self::Pip { .. } => "pip",
            Self::Vmcs(_) => "vmcs",
            Self::Tsc(_) => "tsc",
            Self::Tma { .. } => "tma",
            Self::Mtc(_) => "mtc",
            Self::Cyc(_) => "cyc",
            Self::Cbr(_) => "cbr",
            Self::Mnt(_) => "mnt",
            Self::Ptw { .. } => "ptw",
            Self::ExStop { .. } => "exstop",
            Self::Mwait { .. } => "mwait",
            Self::Pwre { .. } => "pwre",
            Self::Pwrx { .. } => "pwrx",
            Self::Cfe { .. } => "cfe",
            Self::Evd { .. } => "evd",
            Self::Trig { .. } => "trig",
            Self::Bbp { .. } => "bbp",
            Self::Bip { .. } => "bip",
            Self::Bep { .. } => "bep",
            Self::Invalid => "invalid",
        }
    }

    /// Writes the fields, each after a space, but for the flag that announces a FUP.
    pub(crate) fn write_fields(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let bit = u8::from;
        match *self {
            Self::Tnt8(mut bits) | Self::Tnt64(mut bits) => {
                f.write_str(" bits=")?;
                bits.try_for_each(|taken| f.write_char(if taken { '1' } else { '0' }))
            }
            Self::Tip(ip) | Self::TipPge(ip) | Self::TipPgd(ip) | Self::Fup(ip) => write_ip(f, ip),
            Self::ModeExec { cs_l, cs_d, interrupts } => {
                write!(f, " cs_l={} cs_d={} iflag={}", bit(cs_l), bit(cs_d), bit(interrupts))
            }
            Self::ModeTsx { in_transaction, aborted } => {
                write!(f, " intx={} abort={}", bit(in_transaction), bit(aborted))
            }
            Self::Pip { cr3, non_root } => write!(f, " cr3={cr3:#x} non_root={}", bit(non_root)),
            Self::Vmcs(base) => write!(f, " base={base:#x}"),
            Self::Tsc(tsc) => write!(f, " tsc={tsc:#x}"),
            Self::Tma { ctc, fast_counter } => write!(f, " ctc={ctc:#x} fc={fast_counter:#x}"),
            Self::Mtc(ctc) => write!(f, " ctc={ctc:#x}"),
            Self::Cyc(cycles) => write!(f, " cycles={cycles}"),
            Self::Cbr(ratio) => write!(f, " ratio={ratio}"),
            Self::Mnt(payload) => write!(f, " payload={payload:#x}"),
            Self::Ptw { payload, bytes, .. } => write!(f, " bytes={bytes} payload={payload:#x}"),
            Self::Mwait { hints, extensions } => write!(f, " hints={hints:#x} ext={extensions:#x}"),
            Self::Pwre { state, sub_state, by_hardware } => {
                write!(f, " state={state} sub_state={sub_state} hw={}", bit(by_hardware))
            }
            Self::Pwrx { last, deepest, reasons } => {
                write!(f, " last={last} deepest={deepest}")?;
                let names = ["interrupt", "timer", "store", "hardware"].iter().enumerate();
                let given = names.filter(|(index, _)| reasons >> index & 1 != 0);
                given.enumerate().try_for_each(|(nth, (_, name))| {
                    write!(f, "{}{name}", if nth == 0 { " wake=" } else { "," })
                })
            }
            Self::Cfe { kind, vector, .. } => write!(f, " type={kind} vector={vector}"),
            Self::Evd { kind, payload } => write!(f, " type={kind} payload={payload:#x}"),
            Self::Trig { triggers, multiple, instructions, .. } => {
                write!(f, " trbv={triggers:#x} mult={}", bit(multiple))?;
                instructions.map_or(Ok(()), |count| write!(f, " icnt={count}"))
            }
            Self::Bbp { kind, item_bytes } => write!(f, " type={kind} bytes={item_bytes}"),
            Self::Bip { id, payload } => write!(f, " id={id} payload={payload:#x}"),
            _ => Ok(()),
        }
    }
}

fn write_ip(f: &mut Formatter<'_>, ip: Ip) -> fmt::Result {
    write!(f, " ipc={}", ip.form())?;
    ip.address().map_or(Ok(()), |address| write!(f, " payload={:#x} ip={address:#x}", ip.payload()))
}

impl Display for Packet {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        self.write_fields(f)?;
        match *self {
            Self::Ptw { fup, .. }
            | Self::ExStop { fup }
            | Self::Cfe { fup, .. }
            | Self::Trig { fup, .. }
            | Self::Bep { fup } => write!(f, " ip_bit={}", u8::from(fup)),
            _ => Ok(()),
        }
    }
}
