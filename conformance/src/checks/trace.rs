//! Intel PT: the packets of known code, and where they go.

use crate::bench::{Bench, Outcome, require};
use crate::msr::{self, RTIT_CTL, TRACE_ON};
use crate::program::{Program, Writer};
use crate::text::{bits, list, yes_no};
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
use pmu_core::PinnedMemory;
use pmu_pt::Options;
use pmu_pt::packet::{Ip, Packet, Packets};

/// Bits of IA32_RTIT_CTL.
const CYC: u64 = 1 << 1;
const KERNEL: u64 = 1 << 2;
const USER: u64 = 1 << 3;
const TOPA: u64 = 1 << 8;
const MTC: u64 = 1 << 9;
const TSC: u64 = 1 << 10;
const NO_RETURN_COMPRESSION: u64 = 1 << 11;
const PTWRITE: u64 = 1 << 12;
const BRANCHES: u64 = 1 << 13;
const USUAL: u64 = KERNEL | TOPA | BRANCHES;

/// Bits of an entry of the table.
const END: u64 = 1;
const INT: u64 = 1 << 2;
const STOP: u64 = 1 << 4;
const SIZE_16_KIB: u64 = 2 << 6;

/// Bits of CPUID leaf 0x14, with ECX above EBX.
const HAS_CYC: u32 = 1;
const HAS_MTC: u32 = 3;
const HAS_PTWRITE: u32 = 4;
const HAS_TOPA: u32 = 32;
const HAS_MANY_ENTRIES: u32 = 33;
const HAS_SINGLE_RANGE: u32 = 34;

/// Output starts at the start of the memory. The table lies beyond the reach of any region.
const TABLE: u64 = 48 * 1024;
const PAGE: u64 = 4096;

struct Tracer<'a> {
    bench: &'a Bench<'a>,
    memory: PinnedMemory,
}

impl<'a> Tracer<'a> {
    fn find(bench: &'a Bench) -> Outcome<Self> {
        require(bench.plan.has(RTIT_CTL), "Intel PT")?;
        let tracer = Self { bench, memory: bench.memory() };
        require(tracer.offers(HAS_TOPA), "Intel PT with ToPA").map(|()| tracer)
    }

    fn offers(&self, feature: u32) -> bool {
        let leaf = self.bench.plan.leaf(0x14, 0);
        (u64::from(leaf.ecx) << 32 | u64::from(leaf.ebx)) >> feature & 1 != 0
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: no driver has the memory.
        unsafe { self.memory.words() }
    }

    /// Starts afresh, with a table of these entries and an END. Their addresses are offsets.
    fn prepare(&self, entries: &[u64]) -> Outcome {
        self.bench.reset();
        let (start, table) = (self.memory.physical().0, &self.words()[TABLE as usize / 8..]);
        for (word, entry) in table.iter().zip(entries.iter().chain(&[TABLE | END])) {
            word.store(start + entry, SeqCst);
        }
        self.bench.point(msr::RTIT_BASE, start + TABLE)?;
        self.bench.point(msr::RTIT_POINTERS, 0x7F)
    }

    fn run(&self, control: u64, body: impl FnOnce(&mut Writer) -> &mut Writer) -> Outcome {
        self.bench.write(RTIT_CTL, control)?;
        self.bench.run(&Program::new(|code| {
            body(code.wrmsr(RTIT_CTL, control | TRACE_ON)).wrmsr(RTIT_CTL, control)
        }))
    }

    /// The packets in the first region, with their offsets.
    fn packets(&self) -> Outcome<Vec<(usize, Packet)>> {
        let length = (self.bench.read(msr::RTIT_POINTERS)? >> 32).min(TABLE) as usize;
        let bytes = self.words().iter().flat_map(|word| word.load(SeqCst).to_le_bytes());
        Ok(parse(&bytes.take(length).collect::<Vec<_>>()))
    }

    fn trace(
        &self,
        control: u64,
        body: impl FnOnce(&mut Writer) -> &mut Writer,
    ) -> Outcome<Vec<(usize, Packet)>> {
        self.prepare(&[SIZE_16_KIB | STOP])?;
        self.run(control, body)?;
        self.packets()
    }

    /// What is left in the registers, but for the enables and the count of bytes.
    fn state(&self) -> Outcome<String> {
        self.bench.wait()?;
        let trace = bits(self.bench.read(msr::RTIT_STATUS)? & 0xF0);
        let (global, nmis) = (self.bench.status()?, self.bench.take_nmis());
        let entry = self.bench.read(msr::RTIT_POINTERS)? as u32 >> 7;
        Ok(format!("entry {entry}, trace status {trace}, global status {global}, {nmis} NMIs"))
    }
}

pub(super) fn parse(bytes: &[u8]) -> Vec<(usize, Packet)> {
    let options = Options::default();
    let packets = Packets::new(bytes, &options);
    packets.map(|(offset, packet)| (offset, packet.unwrap_or(Packet::Invalid))).collect()
}

/// The packets of control flow. A processor may hold TIPs back behind a TNT packet, so the results
/// of branches come apart from the rest. What a PSB restates is left out.
fn flow(bench: &Bench, packets: &[(usize, Packet)]) -> String {
    let (mut results, mut others, mut is_restating) = (String::new(), Vec::new(), false);
    for &(_, packet) in packets {
        let name = packet.name();
        let at =
            |ip: Ip| ip.address().map_or(name.into(), |it| format!("{name} {}", bench.place(it)));
        match packet {
            Packet::Psb | Packet::PsbEnd => is_restating = packet == Packet::Psb,
            Packet::Fup(_) if is_restating => {}
            Packet::Tnt8(bits) | Packet::Tnt64(bits) => {
                results.extend(bits.map(|is_taken| if is_taken { 'T' } else { 'N' }))
            }
            Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
                others.push(at(ip))
            }
            Packet::Ptw { payload, .. } => others.push(format!("{name} {payload:#x}")),
            Packet::Overflow | Packet::Stop | Packet::Invalid => others.push(name.into()),
            _ => {}
        }
    }
    format!("{}; results {}", list(others), if results.is_empty() { "none" } else { &results })
}

/// A loop that makes 3 bytes of TIP and a result for each turn, slowly enough to lose none.
fn fill(turns: u32) -> impl FnOnce(&mut Writer) -> &mut Writer {
    move |code| code.repeat(turns, |body| body.indirect_jump().dawdle())
}

pub(super) fn packets(bench: &Bench) -> Outcome {
    let tracer = Tracer::find(bench)?;
    for (case, control) in [
        ("", USUAL),
        (", with no return compression", USUAL | NO_RETURN_COMPRESSION),
        (", tracing only the outer rings", USUAL & !KERNEL | USER),
    ] {
        let packets = tracer.trace(control, Writer::tour)?;
        bench.observe(format_args!("a tour of all near branches{case}"), flow(bench, &packets));
    }
    if tracer.offers(HAS_PTWRITE) {
        let packets = tracer.trace(USUAL | PTWRITE, |code| code.ptwrite(0x5EED))?;
        bench.observe("a PTWRITE", flow(bench, &packets));
    }

    let timing = [(HAS_CYC, CYC), (HAS_MTC, MTC)].into_iter().filter(|it| tracer.offers(it.0));
    let packets = tracer.trace(USUAL | TSC | timing.map(|it| it.1).sum::<u64>(), fill(1500))?;
    let kinds = || packets.iter().map(|(_, packet)| packet.name()).filter(|name| *name != "pad");
    let clocks = ["tsc", "tma", "mtc", "cyc", "cbr"].into_iter();
    bench.observe(
        "kinds of timing packet",
        list(clocks.filter(|it| kinds().any(|kind| kind == *it))),
    );
    let opening = kinds().take_while(|kind| !kind.starts_with("tip"));
    bench.measure("the packets that open a trace", list(opening));
    let starts: Vec<_> = packets.iter().filter(|it| it.1 == Packet::Psb).map(|it| it.0).collect();
    bench.measure("bytes between PSBs, for 2 KiB", list(starts.windows(2).map(|it| it[1] - it[0])));
    Ok(())
}

pub(super) fn ranges(bench: &Bench) -> Outcome {
    let tracer = Tracer::find(bench)?;
    require(bench.plan.has(msr::RTIT_BOUND), "Intel PT with address ranges")?;
    for (case, purpose) in [("a filter", 1), ("a stop", 2)] {
        let (mut first, mut end) = (0, 0);
        let control = USUAL | purpose << 32;
        let program = Program::new(|code| {
            code.wrmsr(RTIT_CTL, control | TRACE_ON).indirect_jump();
            code.indirect_call(|it| it.mark(&mut first).not_taken().indirect_jump());
            code.mark(&mut end).indirect_jump().wrmsr(RTIT_CTL, control)
        });
        tracer.prepare(&[SIZE_16_KIB | STOP])?;
        bench.write(msr::RTIT_BOUND, bench.subject.code_address() + first as u64)?;
        bench.write(msr::RTIT_BOUND + 1, bench.subject.code_address() + end as u64 - 1)?;
        bench.write(RTIT_CTL, control)?;
        bench.run(&program)?;
        bench.observe(
            format_args!("a call of a function in {case} range"),
            flow(bench, &tracer.packets()?),
        );
        bench.observe(format_args!("the registers after {case} range"), tracer.state()?);
    }
    Ok(())
}

pub(super) fn output(bench: &Bench) -> Outcome {
    let tracer = Tracer::find(bench)?;
    let mut tables = Vec::from([
        ("STOP", Vec::from([STOP])),
        ("INT and STOP", Vec::from([INT | STOP])),
        ("a region that is not aligned to its size", Vec::from([PAGE | SIZE_16_KIB])),
        ("END in entry 0", Vec::new()),
    ]);
    if tracer.offers(HAS_MANY_ENTRIES) {
        tables.push(("INT, and a second region", Vec::from([INT, (4 * PAGE) | SIZE_16_KIB])));
    }
    for (case, entries) in tables {
        tracer.prepare(&entries)?;
        bench.subject.mask_lvt(false);
        tracer.run(USUAL, fill(1600))?;
        bench.observe(format_args!("after more than 4 KiB, with {case}"), tracer.state()?);
        if entries == [STOP] {
            bench.observe("the offset at a STOP", bench.read(msr::RTIT_POINTERS)? >> 32);
        }
    }
    if tracer.offers(HAS_SINGLE_RANGE) {
        bench.reset();
        bench.point(msr::RTIT_BASE, tracer.memory.physical().0)?;
        bench.point(msr::RTIT_POINTERS, PAGE - 1)?;
        tracer.run(USUAL & !TOPA, Writer::tour)?;
        bench.observe("the tour, in a single range", flow(bench, &tracer.packets()?));
    }

    // The outer rings never run, so this trace stays empty. No write moves its output.
    let control = USUAL & !KERNEL | USER;
    tracer.prepare(&[SIZE_16_KIB | STOP])?;
    bench.write(RTIT_CTL, control | TRACE_ON)?;
    let table = tracer.memory.physical().0 + TABLE;
    for (case, msr, value) in [
        ("its own value to IA32_RTIT_CTL", RTIT_CTL, control | TRACE_ON),
        ("its own value to IA32_RTIT_OUTPUT_BASE", msr::RTIT_BASE, table),
        ("zero to IA32_RTIT_STATUS", msr::RTIT_STATUS, 0),
        ("another setting to IA32_RTIT_CTL", RTIT_CTL, control | TSC | TRACE_ON),
        ("another setting with TraceEn clear", RTIT_CTL, control | NO_RETURN_COMPRESSION),
    ] {
        let is_accepted = yes_no(bench.try_write(msr, value));
        bench.observe(format_args!("while tracing, a write of {case} is accepted"), is_accepted);
    }
    Ok(())
}
