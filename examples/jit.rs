//! Traces a JIT that puts three functions at one address, patches the last, and frees them all.
//!
//! By the time that the trace is decoded, none of the code exists. It decodes all the same, because
//! the JIT tells the driver before each change.

use pmu_core::{CodeChange, Options, Pmu, Ring, Trace, TraceConfig, TraceMode};
use pmu_pt::{Code, Decoder, Image, Listing};
use pmu_sim::{Machine, Simulator};
use std::error::Error;
use std::{io, ptr};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PAGE: usize = 4096;
/// lea eax, [rdi + rdi]; ret
const DOUBLE: &[u8] = &[0x8D, 0x04, 0x3F, 0xC3];
/// xor eax, eax; 1: add eax, edi; dec edi; jnz 1b; ret
const SUM_UP_TO: &[u8] = &[0x31, 0xC0, 0x01, 0xF8, 0xFF, 0xCF, 0x75, 0xFA, 0xC3];
/// nop; neg edi; mov eax, edi; ret
const NEGATE: &[u8] = &[0x66, 0x90, 0xF7, 0xDF, 0x89, 0xF8, 0xC3];
/// In place of that NOP, a jump over the negation. It leaves no packet.
const SKIP: &[u8] = &[0xEB, 0x02];

fn main() -> Result<()> {
    let (start, trace, results) = run(true)?;
    println!("Four calls of the code at {start:#x} returned {results:?}.");
    println!("The trace has {} bytes, and the code log has:", trace.bytes().len());
    for version in trace.code_versions() {
        println!("  {} bytes for the trace from byte {} on", version.len, version.positions.start);
    }

    let listing = decode(&trace, Image::new());
    if let Some(failure) = listing.failures().next() {
        return Err(failure.to_string().into());
    }
    print!("The instructions that ran, by their offsets:");
    for offset in listing.addresses.iter().map(|address| address - start) {
        print!("{} +{offset}", if offset == 0 { "\n " } else { "" });
    }
    println!();
    Ok(())
}

/// Returns the address of the code, its trace, and what each call returned.
fn run(notifies: bool) -> Result<(u64, Trace, Vec<i32>)> {
    let cpu = Simulator::new(Machine::preset("icelake").ok_or("no such preset")?);
    let pmu = Pmu::<_, 1, 1>::new();
    pmu.init(cpu.clone(), Options::new())?;
    let notify =
        |change: CodeChange<'_>| if notifies { pmu.before_code_change(change) } else { Ok(()) };

    let mut page = Page::new()?;
    let address = page.address();
    let config =
        TraceConfig::new(TraceMode::UntilFull).only_in(address..=address + PAGE as u64 - 1);
    pmu.start_trace(pmu.new_trace(config, cpu.pin(config.memory_for(PAGE)))?)?;

    let mut results = Vec::new();
    for mut code in [DOUBLE, SUM_UP_TO, NEGATE].map(Vec::from) {
        notify(CodeChange::Load { address, bytes: &code })?;
        // SAFETY: each of the three is such a function.
        results.push(unsafe { page.call(&cpu, &code, 3) }?);
        if code == NEGATE {
            notify(CodeChange::Patch { address, old: &code[..SKIP.len()], new: SKIP })?;
            code[..SKIP.len()].copy_from_slice(SKIP);
            // SAFETY: and so is this.
            results.push(unsafe { page.call(&cpu, &code, 3) }?);
        }
        notify(CodeChange::Free { address, bytes: &code })?;
    }
    drop(page);
    Ok((address, pmu.stop_trace()?, results))
}

/// Decodes a trace with its own versions of the code, on top of `image`.
fn decode(trace: &Trace, mut image: Image) -> Listing {
    for version in trace.code_versions() {
        let code = match version.bytes {
            Some(bytes) => Code::new(version.address, Vec::from_iter(bytes)),
            None => Code::lost(version.address, version.len),
        };
        image.add(code.during(version.positions));
    }
    let mut listing = Listing::default();
    Decoder::new(&image, &pmu_pt::Options::default())
        .decode(&Vec::from_iter(trace.bytes()), &mut listing);
    listing
}

/// Memory for code, which is never writable and executable at once.
struct Page(*mut libc::c_void);

impl Page {
    fn new() -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new mapping disturbs nothing.
        match unsafe { libc::mmap(ptr::null_mut(), PAGE, libc::PROT_NONE, flags, -1, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self(start)),
        }
    }

    fn address(&self) -> u64 {
        self.0.addr() as u64
    }

    /// Puts `code` in the page, and calls it on the simulator.
    ///
    /// # Safety
    /// It must fit, and be a C function from one integer to another with no other effect.
    unsafe fn call(&mut self, cpu: &Simulator, code: &[u8], argument: i32) -> io::Result<i32> {
        self.protect(libc::PROT_WRITE)?;
        // SAFETY: the page is writable, and the caller answers for the code.
        let function = unsafe {
            ptr::copy_nonoverlapping(code.as_ptr(), self.0.cast(), code.len());
            std::mem::transmute::<*mut libc::c_void, extern "C" fn(i32) -> i32>(self.0)
        };
        self.protect(libc::PROT_EXEC)?;
        Ok(pmu_host::step(cpu, Ring::User, || function(argument)))
    }

    fn protect(&mut self, access: i32) -> io::Result<()> {
        // SAFETY: the page is this value's own, and nothing in it is running.
        match unsafe { libc::mprotect(self.0, PAGE, libc::PROT_READ | access) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: as in `protect`.
        unsafe { libc::munmap(self.0, PAGE) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATHS: [&[u64]; 4] =
        [&[0, 3], &[0, 2, 4, 6, 2, 4, 6, 2, 4, 6, 8], &[0, 2, 4, 6], &[0, 4, 6]];

    /// Whether the trace decodes exactly, for a decoder that is also given these bytes.
    fn decodes_exactly(notifies: bool, file: &[u8]) -> bool {
        let (start, trace, results) = run(notifies).unwrap();
        assert_eq!(results, [6, 6, -3, 3]);
        let listing = decode(&trace, Image::from_iter([Code::new(start, file)]));
        let offsets = listing.addresses.iter().map(|address| address - start);
        listing.failures().next().is_none() && offsets.eq(PATHS.concat())
    }

    #[test]
    fn the_trace_decodes_exactly_with_the_notifications_and_with_no_one_image_without_them() {
        for file in [&[], DOUBLE, SUM_UP_TO, NEGATE, &[SKIP, &NEGATE[SKIP.len()..]].concat()] {
            assert!(decodes_exactly(true, file), "{file:x?}");
            assert!(!decodes_exactly(false, file), "{file:x?}");
        }
    }
}
