//! What the reader keeps of each block.

use pmu_qemu::user::Hazard;
use pmu_sim::internal::Block;

const PAGE: u64 = 4096;
/// QEMU reads at most so many bytes of an instruction at once.
const WIDEST_FIELD: u64 = 8;

/// A block that QEMU has translated.
#[repr(C)] // What each run reads comes first.
pub(super) struct Translated {
    /// The hazards of a whole run that needs no closer look. Odd endings have more than can come.
    pub(super) usual_hazards: u32,
    /// Whether only falling through shows that the last instruction has retired.
    pub(super) has_odd_ending: bool,
    pub(super) block: Block,
    pub(super) hazards: Box<[Hazard]>,
    pub(super) code: Box<[u8]>,
}

impl Translated {
    /// The arguments are those of a [`pmu_qemu::user::Message::Block`].
    pub(super) fn new(
        ip: u64,
        mut code: Vec<u8>,
        mut hazards: Vec<Hazard>,
        mut ends_in_hazard: bool,
    ) -> Self {
        // QEMU leaves an instruction that reaches into another page to the next block, but has by
        // then shown the plugin its first bytes.
        let is_near_page_end =
            ip.wrapping_add(code.len() as u64).wrapping_neg() % PAGE < WIDEST_FIELD;
        let whole = if is_near_page_end { Block::whole_bytes(&code) } else { code.len() };
        let is_cut = 0 < whole && whole < code.len();
        code.truncate(if is_cut { whole } else { code.len() });
        let block = Block::decode(ip, &code);
        if is_cut {
            hazards.retain(|hazard| hazard.instruction() < block.len());
            let is_lost =
                |it: &mut Hazard| it.is_counted_late() && it.instruction() + 1 == block.len();
            ends_in_hazard = hazards.pop_if(is_lost).is_some();
        }
        let has_odd_ending = ends_in_hazard && block.branch().is_none();
        let usual_hazards = if has_odd_ending { u32::MAX } else { hazards.len() as u32 };
        Self { usual_hazards, has_odd_ending, block, hazards: hazards.into(), code: code.into() }
    }

    /// Whether a plain block with an odd ending ran whole.
    #[inline]
    pub(super) fn fell_through(&self, passed: u16, next: &Self) -> bool {
        std::hint::cold_path();
        usize::from(passed) == self.hazards.len()
            && next.block.ip() == self.block.end_ip()
            && !self.block.ends_in_repeat()
    }
}
