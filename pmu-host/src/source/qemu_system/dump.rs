//! Reading the output of QEMU's `info registers`.

use pmu_qemu::system::monitor::{CodeSegment, Paging, Registers};

/// The general registers in the processor's order, without the letter that gives their width.
const GENERAL: [&str; 8] = ["AX=", "CX=", "DX=", "BX=", "SP=", "BP=", "SI=", "DI="];

/// The text that QEMU has printed for a CPU.
pub(super) struct Dump(pub(super) String);

impl Dump {
    /// The hexadecimal numbers after `name`, on its line.
    fn numbers(&self, name: &str) -> impl Iterator<Item = u64> {
        let rest = self.0.split_once(name).and_then(|(_, rest)| rest.lines().next());
        rest.unwrap_or_default().split(' ').map_while(|word| u64::from_str_radix(word, 16).ok())
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.numbers(name).next()
    }

    pub(super) fn registers(&self) -> Option<Registers> {
        let [cr0, cr3, cr4, efer] = ["CR0=", "CR3=", "CR4=", "EFER="].map(|name| self.number(name));
        let paging = Paging { cr0: cr0?, cr3: cr3?, cr4: cr4?, efer: efer? };
        let [_selector, base, _limit, attributes] =
            Vec::from_iter(self.numbers("CS =")).try_into().ok()?;
        let l_and_d = [21, 22].map(|bit| attributes >> bit & 1 == 1);
        let code = CodeSegment::new(base, l_and_d, &paging, self.number("CPL=")? as u8);
        let mut general = [0; 16];
        for (number, register) in general.iter_mut().enumerate() {
            *register = match GENERAL.get(number) {
                Some(name) => self.number(name)?,
                // Only 64-bit code has these.
                None => self.number(&format!("R{number:<2}=")).unwrap_or(0),
            };
        }
        Some(Registers {
            general,
            rip: self.number("IP=")?,
            flags: self.number("FL=")?,
            code,
            paging,
        })
    }

    /// The bases of FS and GS.
    pub(super) fn segment_bases(&self) -> [u64; 2] {
        ["FS =", "GS ="].map(|name| self.numbers(name).nth(1).unwrap_or(0))
    }

    /// QEMU prints a wider register if the guest has enabled it, and XMM is then its end.
    pub(super) fn xmm(&self) -> [u128; 16] {
        std::array::from_fn(|number| {
            let words = Vec::from_iter(self.numbers(&format!("MM{number:02}=")));
            words.last_chunk().map_or(0, |&[high, low]| u128::from(high) << 64 | u128::from(low))
        })
    }
}
