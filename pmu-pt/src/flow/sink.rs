//! Where decoded instructions and events go.

use super::Event;
use crate::Run;

/// Takes what a trace says, in order. Any method that it gains will have a default.
///
/// ```
/// use pmu_pt::{Code, Decoder, Event, Exit, Image, Options, Run, Sink};
///
/// struct Branches(Vec<u64>);
///
/// impl Sink for Branches {
///     fn run(&mut self, run: Run<'_>) {
///         let blocks = run.blocks().filter(|block| block.exit() == Exit::Conditional);
///         self.0.extend(blocks.filter_map(|block| block.addresses().last()));
///     }
///
///     fn event(&mut self, event: &Event) {
///         assert!(!event.is_failure(), "{event}");
///     }
/// }
///
/// # let mut trace = [0x02, 0x82].repeat(8);
/// # trace.extend([0x02, 0x23, 0x31, 0x00, 0x10, 0b1100, 0x01]);
/// # let image = Image::from_iter([Code::new(0x1000, [0x90, 0x75, 0xFD, 0x0F, 0x05])]);
/// let mut branches = Branches(Vec::new());
/// Decoder::new(&image, &Options::default()).decode(&trace, &mut branches);
/// assert_eq!(branches.0, [0x1001, 0x1001]);
/// ```
pub trait Sink {
    /// Whether it uses [`Run::addresses`]. This is a hint, which changes only the speed.
    const READS_ADDRESSES: bool = true;

    /// Instructions that ran.
    fn run(&mut self, run: Run<'_>);

    /// An event, a gap or an error.
    fn event(&mut self, event: &Event);
}

/// A sink that only counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Executed instructions.
    pub instructions: u64,
    /// Executed blocks.
    pub blocks: u64,
    /// Errors and gaps.
    pub failures: u64,
    /// The first of those.
    pub first_failure: Option<Event>,
}

impl Tally {
    /// Adds the tally of what came after.
    pub fn append(&mut self, later: &Self) {
        self.instructions += later.instructions;
        self.blocks += later.blocks;
        self.failures += later.failures;
        self.first_failure = self.first_failure.or(later.first_failure);
    }
}

impl Sink for Tally {
    const READS_ADDRESSES: bool = false;

    #[inline(always)]
    fn run(&mut self, run: Run<'_>) {
        self.instructions += run.instruction_count();
        self.blocks += run.block_count();
    }

    fn event(&mut self, event: &Event) {
        if event.is_failure() {
            self.failures += 1;
            self.first_failure.get_or_insert(*event);
        }
    }
}

/// A sink that keeps everything, for short traces.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The address of each executed instruction.
    pub addresses: Vec<u64>,
    /// Each event, with the number of instructions that came before it.
    pub events: Vec<(usize, Event)>,
}

impl Listing {
    /// The errors and gaps.
    pub fn failures(&self) -> impl Iterator<Item = &Event> {
        self.events.iter().map(|(_, event)| event).filter(|event| event.is_failure())
    }

    /// Adds the listing of what came after.
    pub fn append(&mut self, later: &Self) {
        let before = self.addresses.len();
        self.events.extend(later.events.iter().map(|&(index, event)| (before + index, event)));
        self.addresses.extend(&later.addresses);
    }
}

impl Sink for Listing {
    fn run(&mut self, run: Run<'_>) {
        self.addresses.extend(run.addresses());
    }

    fn event(&mut self, event: &Event) {
        self.events.push((self.addresses.len(), *event));
    }
}
