//! The guest's LVT entry for the PMU: whether a PMI passes it, and whether to warn if one does not.
//!
//! A PMI masks the entry, and a correct driver loses any other that comes before it has unmasked the entry
//! again. So such a loss is reported only if the entry stays masked.

pub(super) const MASKED: u32 = 1 << 16;
/// No handler takes so many ticks of the time-stamp counter. Other CPUs have their turns meanwhile.
const LONGEST_HANDLER: u64 = 100_000_000;

const IS_MASKED: &str = "a PMI was dropped, since the LVT entry is masked";
const IS_DISABLED: &str = "a PMI was dropped, since the APIC is disabled";

#[derive(Default)]
pub(super) struct Lvt {
    entry: u32,
    has_apic: bool,
    now: u64,
    /// Whether a PMI has masked the entry, and it has not been seen unmasked since.
    is_masked_by_pmi: bool,
    /// When a further PMI was first dropped during that.
    dropped_at: Option<u64>,
}

impl Lvt {
    /// Takes the state of the APIC at time `now`. Returns the entry as it acts.
    pub(super) fn update(&mut self, entry: u32, has_apic: bool, now: u64) -> u32 {
        (self.entry, self.has_apic, self.now) = (entry, has_apic, now);
        if entry & MASKED == 0 {
            (self.is_masked_by_pmi, self.dropped_at) = (false, None);
        }
        if has_apic { entry } else { entry | MASKED }
    }

    /// Passes a PMI through the entry. If it is dropped, the error says why, and whether to warn at once.
    pub(super) fn pass_pmi(&mut self) -> Result<(), (&'static str, bool)> {
        if !self.has_apic {
            Err((IS_DISABLED, true))
        } else if self.entry & MASKED == 0 {
            self.is_masked_by_pmi = true;
            Ok(())
        } else {
            self.dropped_at = self.dropped_at.or(self.is_masked_by_pmi.then_some(self.now));
            Err((IS_MASKED, !self.is_masked_by_pmi))
        }
    }

    /// The warning for a PMI that was dropped behind another, if that has turned out to be a mistake. It
    /// is one if the entry has been masked for too long, or if the run `has_ended`.
    pub(super) fn overdue_warning(&mut self, has_ended: bool) -> Option<&'static str> {
        let now = self.now;
        let is_overdue = |at: &mut u64| has_ended || now.saturating_sub(*at) > LONGEST_HANDLER;
        self.dropped_at.take_if(is_overdue).map(|_| IS_MASKED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pmi_that_is_lost_behind_another_is_a_mistake_only_if_the_entry_stays_masked() {
        for (later_entry, warning) in [(0x400, None), (0x400 | MASKED, Some(IS_MASKED))] {
            let mut lvt = Lvt::default();
            lvt.update(0x400, true, 0);
            assert_eq!(lvt.pass_pmi(), Ok(()));
            lvt.update(0x400 | MASKED, true, 10);
            assert_eq!(
                (lvt.pass_pmi(), lvt.overdue_warning(false)),
                (Err((IS_MASKED, false)), None)
            );
            lvt.update(later_entry, true, 2 * LONGEST_HANDLER);
            assert_eq!(lvt.overdue_warning(false), warning);
        }
    }
}
