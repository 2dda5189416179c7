//! One run of one check, on one side: its way to the processor, and the answers that it gives.

use crate::plan::{Counter, Plan};
use crate::program::Writer;
use crate::{Program, Subject, msr, text};
use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::fmt::Display;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
use pmu_core::PinnedMemory;

/// Why a check could not go on. On the simulator that skips it, and on silicon it is a difference.
pub(crate) struct Stop(pub(crate) String);

pub(crate) type Outcome<T = ()> = Result<T, Stop>;

impl<T> From<pmu_core::Returned<T>> for Stop {
    fn from(returned: pmu_core::Returned<T>) -> Self {
        returned.error.into()
    }
}

impl From<pmu_core::Error> for Stop {
    fn from(error: pmu_core::Error) -> Self {
        Self(error.to_string())
    }
}

/// Stops a check that lacks something.
pub(crate) fn require(is_there: bool, what: &str) -> Outcome {
    if is_there { Ok(()) } else { Err(Stop(format!("it needs {what}"))) }
}

pub(crate) struct Answer {
    pub(crate) question: String,
    pub(crate) text: String,
    /// Whether the simulator makes no claim about it.
    pub(crate) is_measurement: bool,
}

/// The NMIs that have come, and where the last one stopped the code.
#[derive(Default)]
struct Nmis {
    count: AtomicU64,
    ip: AtomicU64,
}

pub(crate) struct Bench<'a> {
    pub(crate) subject: Arc<dyn Subject>,
    pub(crate) plan: &'a Plan,
    nmis: Arc<Nmis>,
    answers: RefCell<Vec<Answer>>,
}

impl<'a> Bench<'a> {
    /// Runs a check on a quiet PMU, and leaves it quiet.
    pub(crate) fn perform(
        subject: Arc<dyn Subject>,
        plan: &'a Plan,
        check: fn(&Bench) -> Outcome,
    ) -> (Vec<Answer>, Outcome) {
        let bench = Self { subject, plan, nmis: Arc::default(), answers: RefCell::default() };
        let nmis = bench.nmis.clone();
        bench.subject.on_nmi(Arc::new(move |state| {
            nmis.count.fetch_add(1, SeqCst);
            nmis.ip.store(state.ip, SeqCst);
        }));
        bench.reset();
        let outcome = check(&bench);
        // The driver's handler would unmask the LVT entry again, and it holds the subject.
        bench.subject.on_nmi(Arc::new(drop));
        bench.reset();
        (bench.answers.into_inner(), outcome)
    }

    /// Gives an answer that both sides should agree on.
    pub(crate) fn observe(&self, question: impl Display, answer: impl Display) {
        self.note(&question, &answer, false);
    }

    /// Gives an answer that is only reported.
    pub(crate) fn measure(&self, question: impl Display, answer: impl Display) {
        self.note(&question, &answer, true);
    }

    fn note(&self, question: &dyn Display, answer: &dyn Display, is_measurement: bool) {
        let (question, text) = (question.to_string(), answer.to_string());
        self.answers.borrow_mut().push(Answer { question, text, is_measurement });
    }

    /// Stops everything, and clears what one check could leave to the next.
    pub(crate) fn reset(&self) {
        self.subject.mask_lvt(true);
        // A processor may refuse to change other bits along with TraceEn.
        self.try_write(msr::RTIT_CTL, self.try_read(msr::RTIT_CTL).unwrap_or(0) & !msr::TRACE_ON);
        let controls = [msr::GLOBAL_CTRL, msr::PEBS_ENABLE, msr::DEBUGCTL, msr::FIXED_CTRL];
        let recorders = [msr::LBR_CTL, msr::LBR_SELECT, msr::RTIT_CTL, msr::RTIT_STATUS];
        let counters = self.plan.counters().flat_map(|it| it.select.into_iter().chain([it.value]));
        let rest = [msr::METRICS, msr::PEBS_DATA_CFG];
        for msr in controls.into_iter().chain(recorders).chain(counters).chain(rest) {
            self.try_write(msr, 0);
        }
        let status = self.try_read(msr::STATUS).unwrap_or(0);
        for bit in (0..64).map(|index| 1 << index).filter(|bit| status & bit != 0) {
            self.try_write(msr::STATUS_RESET, bit);
        }
        self.take_nmis();
    }

    pub(crate) fn try_read(&self, msr: u32) -> Option<u64> {
        self.subject.rdmsr(msr).ok()
    }

    pub(crate) fn read(&self, msr: u32) -> Outcome<u64> {
        self.try_read(msr).ok_or_else(|| Stop(format!("#GP on reading {}", msr::name(msr))))
    }

    /// Whether the write is accepted. A register that the simulator lacks is never written: on this
    /// processor its address may be something else's.
    pub(crate) fn try_write(&self, msr: u32, value: u64) -> bool {
        // SAFETY: the register is the PMU's. Checks enable PEBS and Intel PT only after `point`
        // has aimed them at the subject's memory.
        self.plan.has(msr) && unsafe { self.subject.wrmsr(msr, value) }.is_ok()
    }

    pub(crate) fn write(&self, msr: u32, value: u64) -> Outcome {
        let fault = || Stop(format!("#GP on writing {value:#x} to {}", msr::name(msr)));
        self.try_write(msr, value).then_some(()).ok_or_else(fault)
    }

    /// Writes a register that says where the processor will write, and makes sure of it.
    pub(crate) fn point(&self, msr: u32, value: u64) -> Outcome {
        self.write(msr, value)?;
        require(self.read(msr)? == value, &format!("{} to keep its value", msr::name(msr)))
    }

    /// The bits of the global status.
    pub(crate) fn status(&self) -> Outcome<String> {
        Ok(text::bits(self.read(msr::STATUS)? & !msr::CONDITION_CHANGED))
    }

    /// Zeroed memory. A check asks for it while the PMU is quiet, and drops what it had before.
    pub(crate) fn memory(&self) -> PinnedMemory {
        // SAFETY: as said above.
        unsafe { self.subject.memory() }
    }

    /// Loads a counter, and gives it these bits of an event select. A fixed one takes what it can.
    pub(crate) fn program(&self, counter: Counter, select: u64, value: u64) -> Outcome {
        self.write(counter.value, value)?;
        let Some(address) = counter.select else {
            let fields =
                [(msr::KERNEL, 0), (msr::USER, 1), (msr::INTERRUPT, 3), (msr::ADAPTIVE, 32)];
            let wanted = fields.into_iter().filter(|(bit, _)| select & bit != 0);
            let field: u64 = wanted.map(|(_, index)| 1 << index).sum();
            let others = self.read(msr::FIXED_CTRL)?;
            return self.write(msr::FIXED_CTRL, others | field << (4 * counter.number()));
        };
        self.write(address, select)
    }

    /// Makes a counter ready to count in ring 0, and to overflow after so many events if not 0.
    pub(crate) fn arm(&self, counter: Counter, event: u64, period: u64) -> Outcome {
        self.program(counter, event | msr::KERNEL | msr::ENABLE, counter.before_overflow(period))
    }

    pub(crate) fn run(&self, program: &Program) -> Outcome {
        // SAFETY: programs write only the controls of what their check has required and set up.
        let result = unsafe { self.subject.run(program) };
        result.map_err(|_| Stop("#GP on the write that starts or stops the PMU".into()))
    }

    /// Runs code with these bits of the global control set.
    pub(crate) fn count(
        &self,
        enabled: u64,
        body: impl FnOnce(&mut Writer) -> &mut Writer,
    ) -> Outcome<Program> {
        require(self.plan.has(msr::GLOBAL_CTRL), "perfmon version 2")?;
        let program = Program::new(|code| {
            body(code.wrmsr(msr::GLOBAL_CTRL, enabled)).wrmsr(msr::GLOBAL_CTRL, 0)
        });
        self.run(&program).map(|()| program)
    }

    /// Leaves time for an interrupt or a record that is on its way.
    pub(crate) fn wait(&self) -> Outcome {
        self.run(&Program::new(|code| code.repeat(25, |body| body.nops(8000))))
    }

    /// The NMIs since the last call.
    pub(crate) fn take_nmis(&self) -> u64 {
        self.nmis.count.swap(0, SeqCst)
    }

    /// Where the last NMI stopped the code.
    pub(crate) fn nmi_address(&self) -> u64 {
        self.nmis.ip.load(SeqCst)
    }

    /// The offset of an address in a program.
    pub(crate) fn offset(&self, address: u64) -> Option<usize> {
        let offset = address.wrapping_sub(self.subject.code_address());
        (offset < Program::MOST_BYTES as u64).then_some(offset as usize)
    }

    /// An address, in words that do not depend on where programs run.
    pub(crate) fn place(&self, address: u64) -> String {
        self.offset(address).map_or("elsewhere".into(), |offset| format!("+{offset:#x}"))
    }

    /// The kind of the program's branch between two addresses, or else those.
    pub(crate) fn branch(&self, program: &Program, from: u64, to: u64) -> String {
        let offsets = self.offset(from).zip(self.offset(to));
        match offsets.and_then(|(from, to)| program.branch(from, to)) {
            Some(kind) => text::mnemonic(kind).into(),
            None => format!("{} to {}", self.place(from), self.place(to)),
        }
    }
}
