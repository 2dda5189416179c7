//! A trace of one function, streamed to the console in hex through a buffer that is smaller than it.

use crate::{Cpu, let_others_run, say};
use core::arch::naked_asm;
use core::fmt;
use core::sync::atomic::Ordering::Relaxed;
use kernel::cpus;
use pmu_core::{Error, PinnedMemory, TraceConfig, TraceMode, TraceReader};

const CONFIG: TraceConfig = TraceConfig::new(TraceMode::Stream).tsc(false);
/// The size of each CPU's memory for its trace.
pub const MEMORY: usize = CONFIG.memory_for(16 << 10);
/// The first CPU takes so many numbers from 1, and each other CPU the next as many.
const NUMBERS: u64 = 800;
const COLLATZ_BYTES: u64 = 22;

/// Halves an even number, and takes an odd `n` to `3n + 1`, until it has reached 1.
#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn collatz(number: u64) {
    naked_asm!(
        "2: shr rdi, 1",
        "jz 3f",
        "jnc 2b",
        "lea rdi, [rdi + 2 * rdi + 2]",
        "add rdi, rdi",
        "jmp 2b",
        "3: ret",
        // The filter must not reach into the next function.
        ".skip {bytes} - (. - 2b), 0xCC",
        bytes = const COLLATZ_BYTES,
    )
}

pub fn run(cpu: &Cpu, memory: PinnedMemory) -> Result<(), Error> {
    let start = collatz as extern "C" fn(u64) as usize as u64;
    let mut trace = cpu.pmu.new_trace(CONFIG.only_in(start..=start + COLLATZ_BYTES - 1), memory)?;
    let mut reader = trace.take_reader().expect("a new stream has its reader");
    cpu.pmis.store(0, Relaxed);
    cpu.pmu.start_trace(trace)?;
    for number in 1..=NUMBERS {
        collatz(cpus::current() as u64 * NUMBERS + number);
        // There is something to read only after each PMI.
        if print(&mut reader) {
            let_others_run();
        }
    }
    let trace = cpu.pmu.stop_trace()?;
    print(&mut reader);
    say!("trace: {} losses, {} PMIs", trace.losses(), cpu.pmis.load(Relaxed));
    Ok(())
}

/// Prints the bytes that are waiting, and says whether there were any.
fn print(reader: &mut TraceReader) -> bool {
    let (mut buffer, mut has_printed) = ([0; 64], false);
    while let Some(chunk) = reader.read(&mut buffer) {
        let hex = fmt::from_fn(|f| chunk.bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}")));
        say!("packets {hex}");
        has_printed = true;
    }
    has_printed
}
