//! From packets to the instructions that ran.
//!
//! Each packet advances the flow exactly as far as it proves that execution went. So decoding can pause
//! between any two packets, and nothing is reported that the trace does not show. A packet passes
//! through these modules:
//!
//! - `workarounds` undoes the errata that add or drop packets.
//! - `bind` keeps the packets of a compound event in `pending` until the event is complete. Then
//!   `branch`, `senders` or `status` acts on it.
//! - `walk` follows the code to the instruction that the event is about.
//!
//! While none of these is waiting for a packet, `fast_path` decodes TNT and TIP packets along cached
//! routes. A route is the list of blocks that one TNT packet selects from a given address. Where the same
//! bytes have come before, `replay` takes a whole chain of routes at once.
//!
//! The records of the Branch Trace Store go to `bts`, which shares only `walk` with the packets.

mod batch;
mod bind;
mod branch;
mod bts;
mod display;
mod event;
mod fast_path;
mod hot_loop;
mod pending;
mod piece;
mod replay;
mod returns;
mod senders;
mod sink;
mod status;
mod threads;
mod walk;
mod workarounds;

pub use batch::Batch;
pub use event::{Event, EventKind, Gap};
pub use piece::Piece;
pub use sink::{Listing, Sink, Tally};
pub use threads::decode_pieces;

use crate::code::{Cache, Mode};
use crate::packet::{Packet, Reader, Tnt, Visitor};
use crate::{Clock, Error, Image, Options};
use pending::Pending;
use returns::Returns;
use walk::IpState;
use workarounds::Workarounds;

/// Decodes one stream of packets, whole or in pieces. Its memory does not grow with the stream.
///
/// ```
/// use pmu_pt::{Code, Decoder, Image, Options, Tally};
///
/// # let mut trace = [0x02, 0x82].repeat(8);
/// # trace.extend([0x02, 0x23, 0x31, 0x00, 0x10, 0b1100, 0x01]);
/// # let image = Image::from_iter([Code::new(0x1000, [0x90, 0x75, 0xFD, 0x0F, 0x05])]);
/// let (mut decoder, mut tally) = (Decoder::new(&image, &Options::default()), Tally::default());
/// for (position, bytes) in (0..).step_by(5).zip(trace.chunks(5)) {
///     decoder.feed(position, bytes, &mut tally);
/// }
/// decoder.finish(&mut tally);
/// assert_eq!((tally.instructions, tally.failures), (5, 0));
/// ```
#[doc(alias("pt_insn_decoder", "pt_block_decoder"))]
pub struct Decoder<'a> {
    options: Options,
    cache: Cache<'a>,
    state: State,
}

impl std::fmt::Debug for Decoder<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Decoder").field("options", &self.options).finish_non_exhaustive()
    }
}

/// All that decides what the next bytes decode to. It holds nothing of the cache, so two decoders
/// with equal states go on alike.
#[derive(Clone, Debug, PartialEq)]
struct State {
    reader: Reader,
    records: crate::bts::Reader,
    flow: Flow,
}

#[derive(Clone, Debug, PartialEq)]
struct Flow {
    clock: Clock,
    workarounds: Workarounds,
    pending: Pending,
    ip_state: IpState,
    returns: Returns,
    /// Outcomes that wait for a deferred TIP.
    outcomes: Tnt,
    mode: Mode,
    /// Whether `mode` has been stated since the last overflow.
    is_mode_known: bool,
    interrupts: Option<bool>,
    is_speculative: bool,
    /// Instructions since the last packet that gave a place. TRIG counts from there.
    since_anchor: u64,
    /// With ticks, the time of the last event.
    reported_time: Option<u64>,
}

impl State {
    fn new(options: &Options) -> Self {
        let flow = Flow {
            clock: Clock::new(options),
            workarounds: Workarounds::default(),
            pending: Pending::default(),
            ip_state: if options.no_sync { IpState::Undecided } else { IpState::Unsynced },
            returns: Returns::new(),
            outcomes: Tnt::NONE,
            mode: Mode::Bits64,
            is_mode_known: false,
            interrupts: None,
            is_speculative: false,
            since_anchor: 0,
            reported_time: None,
        };
        Self { reader: Reader::new(options), records: crate::bts::Reader::default(), flow }
    }
}

impl<'a> Decoder<'a> {
    /// A decoder for the start of a stream.
    pub fn new(image: &'a Image, options: &Options) -> Self {
        Self { options: options.clone(), cache: Cache::new(image), state: State::new(options) }
    }

    /// Decodes a whole trace that starts at position 0.
    pub fn decode(&mut self, trace: &[u8], sink: &mut impl Sink) {
        self.feed(0, trace, sink);
        self.finish(sink);
    }

    /// Decodes the bytes at a position, which counts from the start of tracing. They may be cut
    /// anywhere. If the last bytes did not end at this position, that is a gap.
    pub fn feed(&mut self, position: u64, bytes: &[u8], sink: &mut impl Sink) {
        let (reader, records, mut engine) = self.engine(sink);
        if engine.options.is_bts {
            records.feed(position, bytes, |position, item| engine.take_bts(position, item));
        } else {
            reader.feed_with_fast_path(position, bytes, &mut engine);
        }
    }

    /// Marks a gap that the positions do not show, before the bytes at `position`.
    pub fn lose(&mut self, position: u64, sink: &mut impl Sink) {
        let (reader, records, mut engine) = self.engine(sink);
        if engine.options.is_bts { records.lose() } else { reader.lose(position, &mut engine) }
    }

    /// Ends the stream. The decoder can then take another, and keeps what it has learnt of the code.
    pub fn finish(&mut self, sink: &mut impl Sink) {
        let (reader, records, mut engine) = self.engine(sink);
        let end = if engine.options.is_bts { records.end() } else { reader.end() };
        reader.finish(&mut engine);
        records.finish(|position, item| engine.take_bts(position, item));
        engine.drain(end);
        if engine.flow.ip_state.is_on() {
            engine.report(EventKind::EndOfTrace, None);
        }
        self.state = State::new(&self.options);
    }

    fn engine<'e, S>(
        &'e mut self,
        sink: &'e mut S,
    ) -> (&'e mut Reader, &'e mut crate::bts::Reader, Engine<'e, 'a, S>) {
        let Self { options, cache, state: State { reader, records, flow } } = self;
        (reader, records, Engine { options, cache, flow, sink, position: 0 })
    }
}

/// The parts of a decoder, borrowed together with the sink of one call.
struct Engine<'e, 'a, S> {
    options: &'e Options,
    cache: &'e mut Cache<'a>,
    flow: &'e mut Flow,
    sink: &'e mut S,
    /// The position of the packet that is being decoded.
    position: u64,
}

impl<S: Sink> Engine<'_, '_, S> {
    fn report(&mut self, kind: EventKind, ip: Option<u64>) {
        let time = self.flow.clock.now();
        self.flow.reported_time = if self.options.ticks { time } else { None };
        self.sink.event(&Event { kind, position: self.position, ip, time });
    }

    /// Reports what still waits for a packet, since none will come.
    fn drain(&mut self, position: u64) {
        // No packet will come to confirm a held FUP. It is believed unless tracing was off, since no
        // packet has shown that tracing was turned on.
        self.release_held(!matches!(self.flow.ip_state, IpState::Off { .. }));
        self.position = position;
        self.end_overflow(None);
        self.flush_waiting();
    }

    /// Reports that packets are missing or unreadable, and waits for a PSB.
    fn break_off(&mut self, position: u64, why: EventKind) {
        self.drain(position);
        self.report(why, None);
        self.flow.clock.interrupt();
        self.forget(IpState::Unsynced);
    }

    /// Drops all that depends on an unbroken flow.
    fn forget(&mut self, ip_state: IpState) {
        self.flow.returns.clear();
        (self.flow.ip_state, self.flow.outcomes) = (ip_state, Tnt::NONE);
        self.flow.pending = Pending::default();
    }
}

impl<S: Sink> Visitor for Engine<'_, '_, S> {
    fn packet(&mut self, position: u64, packet: Result<Packet, Error>) {
        match packet {
            Ok(Packet::Pad | Packet::Invalid) | Err(Error::Cut) => {}
            Ok(
                packet @ (Packet::Tsc(_) | Packet::Tma { .. } | Packet::Mtc(_) | Packet::Cyc(_)),
            ) => {
                self.flow.clock.advance(&packet);
            }
            Ok(packet) => {
                self.flow.clock.advance(&packet);
                self.apply_workarounds(position, packet);
            }
            Err(error) => self.break_off(position, EventKind::Error(error)),
        }
    }

    fn loss(&mut self, position: u64) {
        self.break_off(position, EventKind::Gap(Gap::Trace));
    }
}
