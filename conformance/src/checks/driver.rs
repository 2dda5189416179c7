//! The driver itself, through its public methods.

use super::trace;
use crate::bench::{Bench, Outcome, Stop};
use crate::program::{Program, Writer};
use crate::text::{list, yes_no};
use crate::{Subject, msr};
use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use pmu_core::{BranchFilter, Cpuid, Details, Event, Hardware, MsrFault, Options, Pmi, Pmu};
use pmu_core::{Precision, Sample, Totals, TraceConfig, TraceMode, builtin};
use pmu_pt::packet::Packet;

/// No check causes a tenth as many. After so many the PMI stays masked, so that a storm ends.
const MOST_NMIS: u32 = 1000;
/// The driver's own branches count too, and are far fewer than this.
const PERIOD: u32 = 4000;

/// A subject on which even the accesses that the driver takes to be safe survive a fault.
struct Guarded {
    subject: Arc<dyn Subject>,
    /// The last register for which one has faulted, or 0.
    fault: Arc<AtomicU32>,
}

impl Guarded {
    fn survive<T: Default>(&self, result: Result<T, MsrFault>, msr: u32) -> T {
        result.inspect_err(|_| self.fault.store(msr, SeqCst)).unwrap_or_default()
    }
}

// SAFETY: a subject is one logical processor, and survives every fault.
unsafe impl Hardware for Guarded {
    fn cpuid(&self, leaf: u32, subleaf: u32) -> Cpuid {
        self.subject.cpuid(leaf, subleaf)
    }

    unsafe fn rdmsr(&self, msr: u32) -> u64 {
        self.survive(self.subject.rdmsr(msr), msr)
    }

    unsafe fn wrmsr(&self, msr: u32, value: u64) {
        // SAFETY: the caller answers for the write.
        self.survive(unsafe { self.try_wrmsr(msr, value) }, msr);
    }

    unsafe fn rdpmc(&self, index: u32) -> u64 {
        let first = if index >> 30 == 1 { msr::FIXED_CTR } else { msr::PMC };
        self.survive(self.subject.rdpmc(index), first + (index & 0xFF))
    }

    unsafe fn try_rdmsr(&self, msr: u32) -> Result<u64, MsrFault> {
        self.subject.rdmsr(msr)
    }

    unsafe fn try_wrmsr(&self, msr: u32, value: u64) -> Result<(), MsrFault> {
        // SAFETY: the driver writes the PMU's registers, and is given only the subject's memory.
        unsafe { self.subject.wrmsr(msr, value) }
    }

    fn read_lvt(&self) -> u32 {
        self.subject.read_lvt()
    }

    unsafe fn write_lvt(&self, entry: u32) {
        self.subject.mask_lvt(entry & msr::LVT_MASKED != 0);
    }

    /// No user code runs here.
    fn allow_user_rdpmc(&self, _: bool) {}

    fn timestamp(&self) -> u64 {
        self.subject.timestamp()
    }

    fn spin(&self, turns: u64) {
        self.subject.spin(turns);
    }

    /// A subject's interrupts are always off.
    fn without_interrupts<R>(&self, f: impl FnOnce() -> R) -> R {
        f()
    }
}

type Driver = Pmu<Guarded, 4, 256>;

/// Starts a driver for `check`. A fault that a kernel would have died of stops the check.
fn with_driver(bench: &Bench, check: &dyn Fn(&Driver) -> Outcome) -> Outcome {
    let (pmu, fault) = (Arc::new(Driver::new()), Arc::new(AtomicU32::new(0)));
    let (handling, nmis) = (pmu.clone(), AtomicU32::new(0));
    bench.subject.on_nmi(Arc::new(move |state| {
        if nmis.fetch_add(1, SeqCst) < MOST_NMIS {
            handling.handle_pmi(state);
        }
    }));
    let hardware = Guarded { subject: bench.subject.clone(), fault: fault.clone() };
    // The other threads are halted. An emulator is slow enough to be throttled otherwise.
    let options = Options::new().pmi(Pmi::Nmi).sibling_is_idle(true).throttle(u32::MAX, 1);
    let outcome = pmu.init(hardware, options).map_err(Stop::from).and_then(|_| check(&pmu));
    match fault.load(SeqCst) {
        0 => outcome,
        msr => Err(Stop(format!("the driver has a #GP on {}", msr::name(msr)))),
    }
}

fn plain_loop(turns: u32) -> Program {
    Program::new(|code| code.repeat(turns, |body| body.nops(1)))
}

/// Runs a program under one event.
fn sample(bench: &Bench, pmu: &Driver, event: Event, program: &Program) -> Outcome<Totals> {
    let id = pmu.open(event)?;
    bench.run(program)?;
    Ok(pmu.close(id)?)
}

fn places(bench: &Bench, samples: impl Iterator<Item = Sample>) -> Vec<String> {
    samples
        .map(|it| it.interrupted.map_or("nowhere".into(), |state| bench.place(state.ip)))
        .collect()
}

pub(super) fn counting(bench: &Bench) -> Outcome {
    with_driver(bench, &|pmu| {
        let verdict = pmu.self_test().map_or_else(|why| why.to_string(), |()| "passes".into());
        bench.observe("the self-test", verdict);
        let count = |program: Program| {
            let events = [Event::INSTRUCTIONS, Event::BRANCHES];
            let (ran, counts) = pmu.measure(events, || bench.run(&program))?;
            ran.map(|()| counts.map(|count| count.raw()))
        };
        let (short, long) = (count(plain_loop(100))?, count(plain_loop(1100))?);
        let more = [0, 1].map(|event| long[event].wrapping_sub(short[event]) as i64);
        bench.observe("instructions and branches in 1,000 more turns", list(more));
        Ok(())
    })
}

pub(super) fn sampling(bench: &Bench) -> Outcome {
    with_driver(bench, &|pmu| {
        let (event, program) = (Event::BRANCHES.period(PERIOD.into()), plain_loop(PERIOD * 9 / 4));
        for (case, freezes) in [("", false), (", with freeze-on-PMI", true)] {
            let is_frozen = pmu.request_freeze(freezes)?.is_on();
            bench.observe(format_args!("the counters freeze{case}"), yes_no(is_frozen));
            let samples = sample(bench, pmu, event, &program)?.samples;
            let in_loop =
                places(bench, pmu.drain()).iter().filter(|it| it.starts_with('+')).count();
            let answer = format!("{} overflows, {in_loop} samples in the loop", samples.overflows);
            bench.observe(format_args!("2 periods and a quarter{case}"), answer);
        }
        Ok(())
    })
}

pub(super) fn branches(bench: &Bench) -> Outcome {
    with_driver(bench, &|pmu| {
        pmu.enable_lbr()?;
        // A turn has 8 branches: each near kind once, and a second return and jump.
        let program = Program::new(|code| {
            code.repeat(PERIOD * 3 / 16, |body| {
                body.call(|it| it.indirect_call(Writer::indirect_jump))
            })
        });
        for (case, filter) in [
            ("conditional jumps", BranchFilter::CONDITIONAL),
            ("direct jumps", BranchFilter::JUMP),
            ("indirect jumps", BranchFilter::INDIRECT_JUMP),
            ("direct calls", BranchFilter::CALL),
            ("indirect calls", BranchFilter::INDIRECT_CALL),
            ("returns", BranchFilter::RETURN),
        ] {
            let event = Event::BRANCHES.period(PERIOD.into()).with_branches(filter);
            let answer = sample(bench, pmu, event, &program).map(|_| {
                let mut details = Details::new();
                pmu.next_sample(&mut details);
                pmu.drain().for_each(drop);
                list(details.branches().map(|it| bench.branch(&program, it.from, it.to)))
            });
            // Old cores cannot filter every kind.
            let answer = answer.unwrap_or_else(|Stop(why)| why);
            bench.observe(format_args!("the branches of a sample that asks for {case}"), answer);
        }
        Ok(())
    })
}

pub(super) fn precise(bench: &Bench) -> Outcome {
    with_driver(bench, &|pmu| {
        pmu.enable_pebs(bench.memory())?;
        let event = Event::BRANCHES.period(PERIOD.into()).precise(Precision::Record).untimed();
        let run = |periods: u32| {
            let turns = PERIOD * periods + PERIOD / 4;
            let program = Program::new(|code| code.repeat(turns, Writer::dawdle));
            let total = sample(bench, pmu, event, &program)?.count.raw();
            Outcome::Ok((total, places(bench, pmu.drain())))
        };
        let ((short, _), (long, places)) = (run(1)?, run(3)?);
        bench.observe("the samples of 3 periods and a quarter", list(places));
        bench.observe("what 2 periods more add to the total", long.wrapping_sub(short) as i64);
        Ok(())
    })
}

/// Silicon times only the loads that it picks, so their number is not compared.
pub(super) fn load_latency(bench: &Bench) -> Outcome {
    with_driver(bench, &|pmu| {
        pmu.enable_pebs(bench.memory())?;
        let loads = builtin::find("mem-loads").ok_or(Stop("it needs `mem-loads`".into()))?;
        let program = Program::new(|code| code.repeat(4000, |body| body.load().dawdle()));
        sample(bench, pmu, Event::named(loads).config1(3).period(131).with_memory(), &program)?;
        let accesses = pmu.drain().filter_map(|sample| sample.access);
        let ours = accesses.filter(|it| it.address.and_then(|at| bench.offset(at)) == Some(0));
        let levels = ours.map(|access| format!("{:?}", access.source().level));
        bench.measure("the sources of the sampled of 4,000 loads that hit the L1", list(levels));
        Ok(())
    })
}

pub(super) fn tracing(bench: &Bench) -> Outcome {
    with_driver(bench, &|pmu| {
        let program = Program::new(Writer::tour);
        let config = TraceConfig::new(TraceMode::UntilFull).return_compression(false);
        pmu.start_trace(pmu.new_trace(config, bench.memory())?)?;
        bench.run(&program)?;
        let bytes: Vec<u8> = pmu.stop_trace()?.bytes().collect();
        let targets = trace::parse(&bytes).into_iter().filter_map(|(_, packet)| match packet {
            Packet::Tip(ip) => bench.offset(ip.address()?),
            _ => None,
        });
        // How a program is entered and left is not its own affair.
        let within = targets.filter(|offset| (1..program.code().len()).contains(offset));
        bench.observe("the TIPs within a tour", list(within.map(|it| format!("+{it:#x}"))));
        Ok(())
    })
}
