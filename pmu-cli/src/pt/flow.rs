//! `pmu pt flow`.

use super::arguments::{Code, Trace};
use super::input::{Input, LARGE_PIECE};
use anyhow::Result;
use pmu_trace::pt::{Batch, Count, Event, Run, Sink, decode_pieces};
use std::io::{self, Write};

/// A byte of trace makes some 200 bytes of text, and a piece's text may have to wait its turn.
const SMALL_PIECE: usize = 24 << 10;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    code: Code,
    /// Print only the number of instructions
    #[arg(long)]
    count: bool,
    /// Print a tick at the first traced branch after each change of the time
    #[arg(long, visible_alias = "ticks")]
    tick_events: bool,
    /// Print changes of the interrupt flag, which a trace has under Event Trace
    #[arg(long)]
    iflag_events: bool,
    #[command(flatten)]
    trace: Trace,
}

pub(super) fn run(arguments: &Arguments) -> Result<()> {
    let input = Input::open(&arguments.trace, &arguments.code.elf, !arguments.count)?;
    let program = arguments.code.program(&input)?;
    let mut options = input.options.clone();
    options.resync = arguments.code.resync_on_error;
    options.ticks = arguments.tick_events && !arguments.count;
    options.interrupt_flag = arguments.iflag_events;
    let threads = arguments.code.threads();

    let mut out = io::stdout().lock();
    let mut total = Count::default();
    for &stream in &input.streams {
        let layout = program.layout(&input.file, stream, &options)?;
        if arguments.count {
            let pieces = input.pieces(stream, LARGE_PIECE);
            decode_pieces(layout.image(), &options, threads, pieces, &Count::default(), |count| {
                total.append(&count);
                Ok(())
            })?;
        } else {
            input.introduce(stream, &mut out)?;
            let pieces = input.pieces(stream, SMALL_PIECE);
            let empty = Lines { text: Vec::new(), failures: 0, time_suffix: input.time_suffix() };
            decode_pieces(layout.image(), &options, threads, pieces, &empty, |lines| {
                total.failures += lines.failures;
                Ok(out.write_all(&lines.text)?)
            })?;
        }
    }
    input.end_progress();
    if total.failures > 0 {
        input.note_failures(total.failures, total.first_failure);
        input.note_missing_code(&arguments.code, &program);
    }
    if arguments.count {
        writeln!(out, "{}", total.instructions)?;
    }
    Ok(())
}

#[derive(Clone)]
struct Lines {
    text: Vec<u8>,
    failures: u64,
    time_suffix: &'static str,
}

const BATCH: usize = 256 << 10;

impl Sink for Lines {
    fn run(&mut self, run: Run<'_>) {
        if self.text.capacity() < BATCH {
            self.text.reserve(BATCH + BATCH / 8);
        }
        run.addresses().for_each(|address| {
            push_hex(&mut self.text, address);
            if run.is_speculative() {
                self.text.extend(b" speculative");
            }
            self.text.push(b'\n');
        });
    }

    fn event(&mut self, event: &Event) {
        self.failures += u64::from(event.is_failure());
        _ = writeln!(
            self.text,
            "[{event}{}]",
            if event.time.is_some() { self.time_suffix } else { "" }
        );
    }
}

impl Batch for Lines {
    fn is_full(&self) -> bool {
        self.text.len() >= BATCH
    }
}

/// Like `{:x}`, which would take most of the command's time.
#[inline]
fn push_hex(text: &mut Vec<u8>, value: u64) {
    /// Eight digits at once: each nibble is spread to a byte, and those above 9 are moved to `a`.
    fn digits(value: u32) -> [u8; 8] {
        const ONES: u64 = u64::MAX / 255;
        let mut spread = u64::from(value);
        spread = (spread | spread << 16) & 0x0000_FFFF_0000_FFFF;
        spread = (spread | spread << 8) & 0x00FF_00FF_00FF_00FF;
        spread = (spread | spread << 4) & (ONES * 15);
        let letters = ((spread + ONES * 6) >> 4) & ONES;
        (spread + ONES * u64::from(b'0') + letters * u64::from(b'a' - b'9' - 1)).to_be_bytes()
    }
    let zeros = (value | 1).leading_zeros() / 4;
    let (aligned, end) = (value << (4 * zeros), text.len() + 16 - zeros as usize);
    text.extend_from_slice([digits((aligned >> 32) as u32), digits(aligned as u32)].as_flattened());
    text.truncate(end);
}
