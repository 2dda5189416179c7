//! Random programs, run at random and traced as the architecture allows.

use crate::stream::Stream;
use fastrand::Rng;
use pmu_pt::{Code, Image};

#[derive(Clone, Copy)]
enum Kind {
    Plain,
    Conditional(usize),
    Jump(usize),
    Call(usize),
    IndirectJump,
    IndirectCall,
    Return,
    Syscall,
}

/// Instructions by address. Targets are indices, and direct ones lie ahead, so every loop is traced.
struct Program(Vec<(u64, Kind)>);

impl Program {
    fn new(random: &mut Rng, base: u64) -> (Self, Vec<u8>) {
        let count = random.usize(20..300);
        let mut address = base;
        let mut instructions = Vec::new();
        for index in 0..count {
            let ahead = random.usize(index + 2..index + 30).min(count - 1);
            let (kind, length) = match random.u8(..24) {
                _ if index + 3 > count => (Kind::Return, 1),
                0..5 => (Kind::Conditional(random.usize(..count)), 6),
                5 => (Kind::Jump(ahead), 5),
                6..9 => (Kind::Call(ahead), 5),
                9 => (Kind::IndirectJump, 2),
                10 => (Kind::IndirectCall, 2),
                11..14 => (Kind::Return, 1),
                14 if random.u8(..8) == 0 => (Kind::Syscall, 2),
                _ => (Kind::Plain, random.u64(1..12)),
            };
            instructions.push((address, kind));
            address += length;
        }
        let mut code = Vec::new();
        for (index, &(start, kind)) in instructions.iter().enumerate() {
            let next = instructions.get(index + 1).map_or(address, |it| it.0);
            let to = |opcode: &[u8], target: usize| {
                [opcode, &instructions[target].0.wrapping_sub(next).to_le_bytes()[..4]].concat()
            };
            code.extend(match kind {
                Kind::Plain => [vec![0x66; (next - start) as usize - 1], vec![0x90]].concat(),
                Kind::Conditional(target) => to(&[0x0F, 0x84], target),
                Kind::Jump(target) => to(&[0xE9], target),
                Kind::Call(target) => to(&[0xE8], target),
                Kind::IndirectJump => vec![0xFF, 0xE0],
                Kind::IndirectCall => vec![0xFF, 0xD0],
                Kind::Return => vec![0xC3],
                Kind::Syscall => vec![0x0F, 0x05],
            });
        }
        (Self(instructions), code)
    }
}

/// A trace, the code behind it, and the instructions that ran.
pub(crate) struct Recording {
    pub(crate) trace: Stream,
    pub(crate) image: Image,
    pub(crate) truth: Vec<u64>,
}

struct Tracer {
    trace: Stream,
    outcomes: String,
    deferred: Vec<u64>,
    /// The outcomes in a full TNT.
    room: usize,
    defers: bool,
    /// The indices to which the calls that the processor remembers return.
    calls: Vec<usize>,
}

impl Tracer {
    fn flush(&mut self) -> &mut Stream {
        self.trace.tnt(&std::mem::take(&mut self.outcomes));
        for target in self.deferred.drain(..) {
            self.trace.tip(target);
        }
        &mut self.trace
    }

    fn outcome(&mut self, taken: bool) {
        self.outcomes.push(if taken { 'T' } else { 'N' });
        if self.outcomes.len() == self.room {
            self.flush();
        }
    }

    fn tip(&mut self, address: u64) {
        self.deferred.push(address);
        if !self.defers || self.outcomes.is_empty() {
            self.flush();
        }
    }

    fn call(&mut self, returns_to: usize) {
        self.calls.drain(..self.calls.len().saturating_sub(63));
        self.calls.push(returns_to);
    }
}

/// Runs so many instructions. Now and then another program takes the place of the last.
pub(crate) fn record(seed: u64, instructions: usize) -> Recording {
    record_with(seed, instructions, false)
}

/// The same, but a branch nearly always does what it did before, and little else happens.
pub(crate) fn record_repeating(seed: u64, instructions: usize) -> Recording {
    record_with(seed, instructions, true)
}

fn record_with(seed: u64, instructions: usize, repeats: bool) -> Recording {
    let random = &mut Rng::with_seed(seed);
    let base =
        random.choice([0x40_0000, 0x7FFF_FFFF_F000 - 300, 0xFFFF_FFFF_8000_0000 - 300]).unwrap();
    let (mut program, code) = Program::new(random, base);
    let (mut image, mut truth) = (Image::from_iter([Code::new(base, code)]), Vec::new());
    let (room, defers) = (if random.u8(..3) == 0 { 47 } else { 6 }, random.bool());
    let (compresses, is_timed, psb_period) =
        (random.u8(..4) > 0, random.bool(), 64 << random.u8(..8));
    let mut tracer = Tracer {
        trace: Stream::at(base),
        outcomes: String::new(),
        deferred: Vec::new(),
        room,
        defers,
        calls: Vec::new(),
    };
    let (mut index, mut last_psb, mut mtc) = (0, 0, 0u8);

    while truth.len() < instructions {
        let (address, kind) = program.0[index];
        let is_as_before = repeats && random.u8(..) > 0;
        let mut choices = if is_as_before { Rng::with_seed(index as u64) } else { random.fork() };
        let anywhere = choices.usize(..program.0.len());
        match random.u32(..if repeats { 40_000 } else { 4000 }) {
            0..4 => {
                tracer.flush().fup(address).tip(program.0[anywhere].0);
                index = anywhere;
                continue;
            }
            4 => {
                let position = tracer.flush().stop_at(address).position();
                let code;
                (program, code) = Program::new(random, base);
                image.add(Code::new(base, code).during(position..u64::MAX));
                tracer.calls.clear();
                tracer.trace.enable(base);
                index = 0;
                continue;
            }
            5..25 => _ = tracer.trace.raw(&[0; 3]),
            25..100 if is_timed => {
                mtc = mtc.wrapping_add(1);
                tracer.trace.raw(&[0x07, random.u8(..) & 0xFE, 0x59, mtc]);
            }
            _ if tracer.trace.len() > last_psb + psb_period => {
                last_psb = tracer.flush().len();
                tracer.trace.status(Some(address));
                if is_timed {
                    let tsc = (truth.len() as u64).to_le_bytes();
                    tracer.trace.raw(&[0x19]).raw(&tsc[..7]).raw(&[0x02, 0x73, mtc, 0, 0, 0, 0]);
                }
                tracer.calls.clear();
            }
            _ => {}
        }

        truth.push(address);
        if matches!(kind, Kind::Call(_) | Kind::IndirectCall) {
            tracer.call(index + 1);
        }
        index = match kind {
            Kind::Plain => index + 1,
            Kind::Jump(target) | Kind::Call(target) => target,
            Kind::Conditional(target) => {
                let taken = choices.bool();
                tracer.outcome(taken);
                if taken { target } else { index + 1 }
            }
            Kind::IndirectJump | Kind::IndirectCall => {
                tracer.tip(program.0[anywhere].0);
                anywhere
            }
            // Some returns go elsewhere than after their calls.
            Kind::Return => {
                match tracer.calls.pop().and_then(|to| (choices.u8(..16) > 0).then_some(to)) {
                    Some(target) if compresses => {
                        tracer.outcome(true);
                        target
                    }
                    target => {
                        tracer.flush().tip(program.0[target.unwrap_or(anywhere)].0);
                        target.unwrap_or(anywhere)
                    }
                }
            }
            Kind::Syscall => {
                tracer.flush().disable().enable(program.0[index + 1].0);
                index + 1
            }
        };
    }
    tracer.flush().stop_at(program.0[index].0);
    Recording { trace: tracer.trace, image, truth }
}

/// The same as records of BTS, in user code. The kernel's returns have no source, and its entries no record.
pub(crate) fn record_branches(seed: u64, instructions: usize) -> (Vec<[u64; 2]>, Image, Vec<u64>) {
    let random = &mut Rng::with_seed(seed);
    let base = 0x40_0000;
    let (Program(program), code) = Program::new(random, base);
    let (mut records, mut truth, mut index) = (vec![[0, base]], Vec::new(), 0);
    while truth.len() < instructions {
        let ((address, kind), anywhere) = (program[index], random.usize(..program.len()));
        if random.u8(..50) == 0 {
            records.push([0, address]);
        }
        truth.push(address);
        let (from, target) = match kind {
            Kind::Conditional(target) if random.bool() => (Some(address), target),
            Kind::Plain | Kind::Conditional(_) => (None, index + 1),
            Kind::Jump(target) | Kind::Call(target) => (Some(address), target),
            Kind::IndirectJump | Kind::IndirectCall | Kind::Return => (Some(address), anywhere),
            Kind::Syscall => (Some(0), index + 1),
        };
        records.extend(from.map(|from| [from, program[target].0]));
        index = target;
    }
    records.push([0, program[index].0]);
    (records, Image::from_iter([Code::new(base, code)]), truth)
}
