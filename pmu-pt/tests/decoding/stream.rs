//! Writes packets.

#[derive(Clone, Default)]
pub(crate) struct Stream {
    pub(crate) bytes: Vec<u8>,
    last_ip: u64,
}

impl std::ops::Deref for Stream {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Stream {
    /// A trace of 64-bit code that is under way at an address.
    pub(crate) fn at(address: u64) -> Self {
        Self::default().status(Some(address)).clone()
    }

    pub(crate) fn position(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub(crate) fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend(bytes);
        self
    }

    pub(crate) fn psb(&mut self) -> &mut Self {
        self.last_ip = 0;
        self.raw(&[0x02, 0x82].repeat(8))
    }

    /// A whole PSB+, with a FUP if tracing is on.
    pub(crate) fn status(&mut self, address: Option<u64>) -> &mut Self {
        self.psb().mode(64);
        if let Some(address) = address {
            self.fup(address);
        }
        self.raw(&[0x02, 0x23])
    }

    pub(crate) fn mode(&mut self, bits: u8) -> &mut Self {
        self.raw(&[0x99, u8::from(bits == 64) | u8::from(bits == 32) << 1])
    }

    pub(crate) fn overflow(&mut self) -> &mut Self {
        self.raw(&[0x02, 0xF3])
    }

    /// `T` is taken.
    pub(crate) fn tnt(&mut self, outcomes: &str) -> &mut Self {
        let bits =
            outcomes.bytes().fold(1u64, |bits, outcome| bits << 1 | u64::from(outcome == b'T'));
        match outcomes.len() {
            0 => self,
            1..=6 => self.raw(&[(bits << 1) as u8]),
            _ => self.raw(&[0x02, 0xA3]).raw(&bits.to_le_bytes()[..6]),
        }
    }

    fn with_ip(&mut self, opcode: u8, address: u64) -> &mut Self {
        let (form, length) = match (address ^ self.last_ip).leading_zeros() {
            48.. => (1, 2),
            32.. => (2, 4),
            _ if ((address << 16) as i64 >> 16) as u64 == address => (3, 6),
            16.. => (4, 6),
            _ => (6, 8),
        };
        self.last_ip = address;
        self.raw(&[form << 5 | opcode]).raw(&address.to_le_bytes()[..length])
    }

    pub(crate) fn tip(&mut self, address: u64) -> &mut Self {
        self.with_ip(0x0D, address)
    }

    pub(crate) fn fup(&mut self, address: u64) -> &mut Self {
        self.with_ip(0x1D, address)
    }

    pub(crate) fn enable(&mut self, address: u64) -> &mut Self {
        self.with_ip(0x11, address)
    }

    pub(crate) fn disable(&mut self) -> &mut Self {
        self.raw(&[0x01])
    }

    /// Tracing ends before this instruction.
    pub(crate) fn stop_at(&mut self, address: u64) -> &mut Self {
        self.fup(address).disable()
    }
}
