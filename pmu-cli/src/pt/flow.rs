//! `pmu pt flow`.

use super::code::Code;
use super::decoding::Decoding;
use super::described::{Described, Detail};
use super::input::Input;
use super::lines::Lines;
use super::part::Part;
use super::trace::Trace;
use crate::messages::note;
use crate::{names, output};
use anyhow::{Result, ensure};
use pmu_trace::pt::{Tally, decode_pieces};
use std::io::{BufWriter, Write};

/// For counting. Each thread decodes a little before its piece too, and the last piece runs alone.
const LARGE_PIECE: usize = 384 << 10;
/// A byte of trace makes some 200 bytes of text, and a piece's text may have to wait its turn.
const SMALL_PIECE: usize = 24 << 10;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  pmu record -e intel_pt//u -- ./program && pmu pt flow --count
  pmu pt flow --last 20 --disassemble
  pmu pt flow trace.pt --raw code.bin@0x1000 --model 6/85/4")]
pub(super) struct Arguments {
    #[command(flatten)]
    code: Code,
    /// Print only the number of instructions
    #[arg(long)]
    count: bool,
    /// Print each instruction's function, and its offset there
    #[arg(long, short)]
    symbols: bool,
    /// Print that and the instruction itself
    #[arg(long, short)]
    disassemble: bool,
    /// Print a tick at the first traced branch or PSB after each change of the time
    #[arg(long)]
    tick_events: bool,
    /// Print changes of the interrupt flag, which a trace has under Event Trace
    #[arg(long)]
    iflag_events: bool,
    #[command(flatten)]
    pub(super) trace: Trace,
    #[command(flatten)]
    part: Part,
}

pub(super) fn run(arguments: &Arguments) -> Result<()> {
    let input = Input::open(&arguments.trace, &arguments.code.elf, !arguments.count)?;
    let program = arguments.code.program(&input)?;
    let mut options = input.options.clone();
    options.resync = arguments.code.resync_on_error;
    options.ticks = arguments.tick_events && !arguments.count;
    options.interrupt_flag = arguments.iflag_events;
    if options.no_tnt {
        ensure!(!arguments.count && arguments.part.is_whole(), "{}", input.lacks_tnt());
        note(
            "the trace has no TNT packets, so it shows only events and the targets of indirect branches",
        );
    }
    let decoding =
        Decoding { input: &input, program: &program, options, threads: arguments.code.threads() };

    let mut out = output::stdout();
    let is_plain = arguments.part.is_whole() && !arguments.symbols && !arguments.disassemble;
    let total = match is_plain {
        true => write_plain(&decoding, arguments.count, &mut out)?,
        false => write_described(&decoding, arguments, &mut out)?,
    };
    input.end_progress();
    if total.failures > 0 {
        // Unless they are only counted, the lines have shown them.
        input.note_failures(total.failures, total.first_failure.filter(|_| arguments.count));
        arguments.code.note_missing(&input, &program);
    }
    Code::note_unverified(&program);
    if arguments.count {
        writeln!(out, "{}", total.instructions)?;
    }
    Ok(())
}

/// All addresses or their number, as fast as can be.
fn write_plain(decoding: &Decoding, counts: bool, out: &mut impl Write) -> Result<Tally> {
    let (Decoding { input, threads, .. }, mut total) = (decoding, Tally::default());
    for &stream in &input.streams {
        let layout = decoding.layout(stream)?;
        let options = layout.with_filters(&decoding.options);
        if counts {
            let pieces = input.pieces(stream, LARGE_PIECE);
            decode_pieces(
                layout.image(),
                &options,
                *threads,
                pieces,
                &Tally::default(),
                |count| {
                    total.append(&count);
                    Ok(())
                },
            )?;
        } else {
            input.introduce(stream, out)?;
            let pieces = input.pieces(stream, SMALL_PIECE);
            let empty = Lines::new(input.time_suffix());
            decode_pieces(layout.image(), &options, *threads, pieces, &empty, |lines| {
                total.failures += lines.failures;
                Ok(out.write_all(lines.text())?)
            })?;
        }
    }
    Ok(total)
}

fn write_described(
    decoding: &Decoding,
    arguments: &Arguments,
    out: &mut impl Write,
) -> Result<Tally> {
    let Arguments { part, count, symbols, disassemble, .. } = arguments;
    let detail = match (count, disassemble, symbols) {
        (true, ..) => Detail::Nothing,
        (_, true, _) => Detail::Disassembly,
        (.., true) => Detail::Symbol,
        _ => Detail::Address,
    };
    let filter = part.has_filter().then(|| part.filter());
    let mut described = Described { decoding, detail, filter, names: Default::default() };
    let (mut out, mut total) = (BufWriter::with_capacity(1 << 16, out), Tally::default());
    for window in part.windows(decoding, &mut described.names[0])? {
        if !count {
            decoding.input.introduce(window.0, &mut out)?;
        }
        total.append(&described.write(window, &mut out)?);
    }
    out.flush()?;
    decoding.input.end_progress();
    described.filter.iter().for_each(|filter| part.note_unmatched(filter));
    names::note_problems(described.names[usize::from(*symbols || *disassemble)].problems());
    Ok(total)
}
