//! The memory whose size a kernel chooses: the table of events, and the ring of samples.

use super::state::event::EventState;
use super::state::published::PublishedCount;
use super::state::table::MOST_EVENTS;
use crate::sample::ring::{RingCell, empty_cell};
use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::{fmt, ptr, slice};

/// Where a [`Driver`](crate::Driver) keeps its events and samples: in [`Arrays`], or in a [`Region`].
///
/// A reference to any driver converts to `&Driver<H, dyn Storage>`, for code that must not be generic.
pub trait Storage: Sync + sealed::Sealed {}

pub(crate) mod sealed {
    use super::StorageView;

    pub trait Sealed {
        fn view(&self) -> StorageView<'_>;
    }
}

/// A storage without its type. It has as many published counts as event states.
#[derive(Clone, Copy)]
pub struct StorageView<'a> {
    /// Only the holder of the driver's lock may use these.
    pub(crate) states: &'a UnsafeCell<[MaybeUninit<EventState>]>,
    pub(crate) published: &'a [PublishedCount],
    pub(crate) ring: &'a [RingCell],
}

/// Room for `EVENTS` open events and `SAMPLES` samples, inside a [`Pmu`](crate::Pmu).
pub struct Arrays<const EVENTS: usize, const SAMPLES: usize> {
    states: UnsafeCell<[MaybeUninit<EventState>; EVENTS]>,
    published: [PublishedCount; EVENTS],
    ring: [RingCell; SAMPLES],
}

impl<const EVENTS: usize, const SAMPLES: usize> Arrays<EVENTS, SAMPLES> {
    pub(crate) const fn new() -> Self {
        const { assert!(EVENTS <= MOST_EVENTS, "a CPU can have at most 64 events") };
        Self {
            states: UnsafeCell::new([const { MaybeUninit::uninit() }; EVENTS]),
            published: [const { PublishedCount::new() }; EVENTS],
            ring: [const { empty_cell() }; SAMPLES],
        }
    }
}

// SAFETY: a storage belongs to one driver, whose lock guards `states`. An event's state can be sent
// between threads, and the other fields are atomics.
unsafe impl<const EVENTS: usize, const SAMPLES: usize> Sync for Arrays<EVENTS, SAMPLES> {}

impl<const EVENTS: usize, const SAMPLES: usize> Storage for Arrays<EVENTS, SAMPLES> {}

impl<const EVENTS: usize, const SAMPLES: usize> sealed::Sealed for Arrays<EVENTS, SAMPLES> {
    fn view(&self) -> StorageView<'_> {
        StorageView { states: &self.states, published: &self.published, ring: &self.ring }
    }
}

/// Room for events and samples in memory that the caller gives, for sizes that are chosen at run time.
///
/// ```
/// use pmu_core::{Driver, Event, Options, Region, Ring};
///
/// # let cpu = pmu_sim::Simulator::new(pmu_sim::Machine::preset("icelake").unwrap());
/// let mut memory = Box::new_uninit_slice(Region::words_for(4, 256));
/// let pmu = Driver::with_storage(Region::new(&mut memory, 4).unwrap());
/// pmu.init(cpu.clone(), Options::new())?;
/// let ((), [count]) = pmu.measure([Event::INSTRUCTIONS], || cpu.run(1000, Ring::User))?;
/// assert_eq!(count.exact(), Some(1000));
/// # Ok::<(), pmu_core::Error>(())
/// ```
pub struct Region<'a>(StorageView<'a>);

const STATE_WORDS: usize = words_of::<EventState>();
const PUBLISHED_WORDS: usize = words_of::<PublishedCount>();
const CELL_WORDS: usize = words_of::<RingCell>();

const fn words_of<T>() -> usize {
    assert!(align_of::<T>() <= 8);
    size_of::<T>().div_ceil(8)
}

impl<'a> Region<'a> {
    /// The 64-bit words that so many open events and samples take.
    pub const fn words_for(events: usize, samples: usize) -> usize {
        let for_events = events.saturating_mul(STATE_WORDS + PUBLISHED_WORDS);
        for_events.saturating_add(samples.saturating_mul(CELL_WORDS))
    }

    /// Makes room for `events` open events in `memory`, and gives the rest to the ring of samples.
    /// Returns `None` if they do not fit or are more than 64, or if `memory` is not aligned to 8 bytes.
    pub fn new(memory: &'a mut [MaybeUninit<u64>], events: usize) -> Option<Self> {
        if events > MOST_EVENTS || !memory.as_ptr().addr().is_multiple_of(8) {
            return None;
        }
        memory.fill(MaybeUninit::new(0));
        let (states, rest) = memory.split_at_mut_checked(events.wrapping_mul(STATE_WORDS))?;
        let (published, ring) = rest.split_at_mut_checked(events.wrapping_mul(PUBLISHED_WORDS))?;
        let states = ptr::slice_from_raw_parts_mut(
            states.as_mut_ptr().cast::<MaybeUninit<EventState>>(),
            events,
        );
        // SAFETY: the three parts are borrowed mutably for `'a`, and do not overlap. Each is aligned for
        // its type and large enough for so many of it. Zeros are valid atomics, and `UnsafeCell` has the
        // layout of its contents.
        Some(Self(unsafe {
            StorageView {
                states: &*(states as *const UnsafeCell<[MaybeUninit<EventState>]>),
                published: slice::from_raw_parts(published.as_mut_ptr().cast(), events),
                ring: slice::from_raw_parts(ring.as_mut_ptr().cast(), ring.len() / CELL_WORDS),
            }
        }))
    }
}

// SAFETY: as for `Arrays`.
unsafe impl Sync for Region<'_> {}

// SAFETY: it is the only owner of its memory, as a mutable reference would be.
unsafe impl Send for Region<'_> {}

impl Storage for Region<'_> {}

impl sealed::Sealed for Region<'_> {
    fn view(&self) -> StorageView<'_> {
        self.0
    }
}

impl fmt::Debug for StorageView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Storage")
            .field("events", &self.published.len())
            .field("samples", &self.ring.len())
            .finish()
    }
}

impl fmt::Debug for Region<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<const EVENTS: usize, const SAMPLES: usize> fmt::Debug for Arrays<EVENTS, SAMPLES> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        sealed::Sealed::view(self).fmt(f)
    }
}
