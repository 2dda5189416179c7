//! How much of each thing a recording has.

use crate::record::{Record, What};

/// How much of each thing a recording has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Samples of all events. Counters that were only read with one do not add to them.
    pub samples: u64,
    /// Entries of branch stacks, with the empty ones that Linux leaves in.
    pub branch_entries: u64,
    /// Samples with a data address other than 0.
    pub samples_with_address: u64,
    /// Samples whose address is that of the very instruction.
    pub exact_samples: u64,
    /// Samples that the recording says were lost.
    pub lost_samples: u64,
    /// Records of any kind that the recording says were lost.
    pub lost_records: u64,
    /// Mappings of code and of data.
    pub mappings: u64,
    /// Bytes of Intel PT, with their padding.
    pub trace_bytes: u64,
    /// Places where trace was lost.
    pub trace_losses: u64,
    /// Each event's samples, with those of its group at which it was read, and their periods' sum.
    events: Vec<(u64, u64)>,
}

impl Totals {
    /// Takes the next record.
    pub fn add(&mut self, record: &Record) {
        match &record.what {
            What::Sample(sample) => {
                self.samples += u64::from(!sample.is_group_read);
                self.branch_entries += sample.branches.len() as u64;
                self.samples_with_address += u64::from(sample.address != 0);
                self.exact_samples += u64::from(sample.is_exact);
                self.events.resize(self.events.len().max(sample.event + 1), (0, 0));
                let (samples, count) = &mut self.events[sample.event];
                (*samples, *count) = (*samples + 1, count.saturating_add(sample.period));
            }
            What::Lost { samples, .. } => {
                self.lost_samples = self.lost_samples.saturating_add(*samples)
            }
            What::LostRecords(count) => {
                self.lost_records = self.lost_records.saturating_add(*count)
            }
            What::Map(_) | What::MapData(_) | What::MapKernel(_) => self.mappings += 1,
            What::Trace(chunk) => self.trace_bytes += chunk.bytes.len() as u64,
            What::TraceLoss(_) => self.trace_losses += 1,
            _ => {}
        }
    }

    /// An event's samples, with those of its group at which it was read.
    pub fn samples_of(&self, event: usize) -> u64 {
        self.events.get(event).map_or(0, |&(samples, _)| samples)
    }

    /// How often an event occurred, as its samples' periods add up.
    pub fn count_of(&self, event: usize) -> u64 {
        self.events.get(event).map_or(0, |&(_, count)| count)
    }
}
