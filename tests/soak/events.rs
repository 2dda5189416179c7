//! Random events, and what the soak knows of each without asking the driver.

use fastrand::Rng;
use pmu_core::{BranchFilter, Event, EventId, Precision, Ring, Sample, Skid, builtin};
use pmu_sim::{Instruction, Retired};
use std::cell::RefCell;

thread_local! {
    /// The event of each overflow callback so far.
    pub(crate) static CALLBACKS: RefCell<Vec<EventId>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum What {
    Instructions,
    /// In a script, each instruction takes one.
    Cycles,
    Branches,
    Loads,
}

impl What {
    pub(crate) const ALL: [Self; 4] =
        [Self::Instructions, Self::Cycles, Self::Branches, Self::Loads];

    pub(crate) fn is_caused_by(self, instruction: &Instruction) -> bool {
        match self {
            Self::Instructions | Self::Cycles => true,
            Self::Branches => instruction.branch.is_some(),
            Self::Loads => instruction.loads,
        }
    }

    pub(crate) fn among(self, retired: Retired) -> u64 {
        match self {
            Self::Instructions | Self::Cycles => retired.instructions,
            Self::Branches => retired.branches,
            Self::Loads => retired.loads,
        }
    }
}

/// An event, with those of its settings that it does not tell.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    pub(crate) event: Event,
    pub(crate) what: What,
    pub(crate) in_host: bool,
    pub(crate) in_guests: bool,
    pub(crate) is_exact: bool,
    pub(crate) keeps_skid: bool,
    pub(crate) has_callback: bool,
}

impl Wanted {
    /// In the host's user code.
    pub(crate) fn plain(what: What) -> Self {
        Self::in_both_rings(what).with(Event::user_only)
    }

    fn in_both_rings(what: What) -> Self {
        let event = match what {
            What::Instructions => Event::INSTRUCTIONS,
            What::Cycles => Event::CYCLES,
            What::Branches => Event::BRANCHES,
            What::Loads => Event::named(builtin::find("L1-dcache-loads").unwrap()),
        };
        Self {
            event,
            what,
            in_host: true,
            in_guests: false,
            is_exact: false,
            keeps_skid: false,
            has_callback: false,
        }
    }

    pub(crate) fn with(self, change: impl FnOnce(Event) -> Event) -> Self {
        Self { event: change(self.event), ..self }
    }

    pub(crate) fn random(random: &mut Rng) -> Self {
        let mut wanted = Self::plain(random.choice(What::ALL).unwrap());
        wanted = match random.u32(..10) {
            0 => Self::in_both_rings(wanted.what).with(Event::kernel_only),
            1 | 2 => Self::in_both_rings(wanted.what),
            3 => Self { in_guests: true, ..wanted.with(Event::with_guests) },
            4 => Self { in_guests: true, in_host: false, ..wanted.with(Event::guests_only) },
            _ => wanted,
        };
        wanted = match random.u32(..8) {
            0 => Self { is_exact: true, ..wanted.with(Event::exact) },
            1 => wanted.with(Event::pinned),
            _ => wanted,
        };
        if random.u32(..3) == 0 { wanted } else { wanted.sampled(random) }
    }

    fn sampled(mut self, random: &mut Rng) -> Self {
        let is_frequent = matches!(self.what, What::Instructions | What::Cycles);
        self.event = match random.u32(..10) {
            0 => self.event.frequency(random.u32(200..1000)),
            // Any step that an erratum asks for.
            _ if is_frequent || self.event.counts_kernel() => {
                self.event.period(64 * random.u64(3..16))
            }
            _ => self.event.period(random.u64(32..150)),
        };
        match random.u32(..4) {
            0 => self.event = self.event.on_skid(Skid::Drop),
            1 => {
                (self.event, self.keeps_skid) = (self.event.privileged().on_skid(Skid::Keep), true)
            }
            _ => {}
        }
        if random.u32(..8) == 0 {
            let note = &|sample: &Sample| CALLBACKS.with_borrow_mut(|all| all.push(sample.event));
            (self.event, self.has_callback) = (self.event.on_overflow(note), true);
        }
        type Ask = fn(Event) -> Event;
        let details: [(u32, Ask); _] = [
            (3, |event| event.precise(Precision::IfPossible)),
            (8, |event| event.precise(Precision::Record)),
            (8, Event::with_memory),
            (8, Event::with_registers),
            (4, Event::untimed),
            (6, Event::with_stack),
            (6, Event::with_code_page_size),
            (4, |event| event.with_branches(BranchFilter::ANY)),
            (16, |event| event.with_branches(BranchFilter::CALL_STACK)),
        ];
        let chosen = details.into_iter().filter(|(one_in, _)| random.u32(..*one_in) == 0);
        chosen.fold(self, |wanted, (_, add)| wanted.with(add))
    }

    pub(crate) fn counts(&self, instruction: &Instruction) -> bool {
        self.what.is_caused_by(instruction)
            && match instruction.ring {
                Ring::User => self.event.counts_user(),
                Ring::Kernel => self.event.counts_kernel(),
            }
    }

    /// Whether it counts some of what the driver and the handlers run, which has no loads.
    pub(crate) fn sees_driver(&self) -> bool {
        self.event.counts_kernel() && self.what != What::Loads
    }

    pub(crate) fn may_see_kernel(&self) -> bool {
        self.event.counts_kernel() || self.keeps_skid
    }
}
