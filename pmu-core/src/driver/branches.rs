//! Running the last branch records, for sampled events and for snapshots.
//!
//! The LBR has one filter, and its entries belong to nobody. So it runs for as long as any event
//! that wants it is enabled, with or without a counter, and starts empty for each task.

use super::claim::Claim;
use super::program::Idle;
use super::slot::Slot;
use super::units::{LbrUnit, Recorded};
use super::{Driver, Pmu, Setup};
use crate::error::Error;
use crate::event::Flags;
use crate::hardware::Hardware;
use crate::lbr::{BranchEntry, BranchFilter, Call, Lbr, LbrRegisters, Sieve};
use crate::msr::debugctl;
use crate::options::Pmi;
use crate::refusal::Refusal;
use crate::ring::Draft;

pub(super) struct LbrSetup {
    pub(super) lbr: Lbr,
    /// Works out the filter that a slot needs, or says why it cannot have its branches.
    pub(super) resolve: fn(&mut Slot, &Setup) -> Result<(), Refusal>,
}

pub(super) struct LbrState {
    /// The claim that is no event's: that of snapshots, or of a trace.
    pub(super) claim: Claim,
    /// What snapshots show of that.
    for_snapshots: BranchFilter,
    /// What the hardware is recording, and whether a PMI freezes it.
    running: Option<BranchFilter>,
    freezes: bool,
    /// Whether those two are true of the registers.
    is_known: bool,
    /// Whether a task must find only its own entries in it.
    is_per_task: bool,
    /// Whether the handler has stopped it.
    is_held: bool,
    /// The ticket of the guest whose entries it still holds, or 0.
    pub(super) guest_ticket: u64,
}

impl LbrState {
    pub(super) const fn new() -> Self {
        Self {
            claim: Claim::Free,
            for_snapshots: BranchFilter::empty(),
            running: None,
            freezes: false,
            is_known: false,
            is_per_task: false,
            is_held: false,
            guest_ticket: 0,
        }
    }

    pub(super) const fn forget_registers(&mut self) {
        self.is_known = false;
    }

    pub(super) const fn claim(&self) -> Claim {
        self.claim
    }

    pub(super) const fn is_per_task(&self) -> bool {
        self.is_per_task
    }

    fn is_call_stack(&self) -> bool {
        self.running.is_some_and(BranchFilter::is_call_stack)
    }

    /// Whether the handler's own branches would go into it.
    fn follows_handler(&self) -> bool {
        !self.freezes && self.running.is_some_and(|it| it.contains(BranchFilter::KERNEL))
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// Takes over the last branch records, for events [`with_branches`](crate::Event::with_branches) and
    /// for [`record_branches`](Self::record_branches), or says why it cannot. They stay off until
    /// one of those wants them. A kernel that does not call it has none of the code.
    pub fn enable_lbr(&self) -> Result<Lbr, Error> {
        self.locked(|driver| {
            if let Some(setup) = driver.setup.lbr.get() {
                return Ok(setup.lbr);
            }
            let found = Lbr::discover(driver.bank.hardware, &driver.setup.capabilities);
            let lbr = found.map_err(Error::NoLbr)?;
            let (hardware, found) = (driver.bank.hardware, &mut driver.state.found);
            found.note_debugctl(hardware, debugctl::LBR | debugctl::FREEZE_LBRS);
            lbr.settings().for_each(|address| found.note(hardware, address, u64::MAX));
            driver.setup.lbr.set(LbrSetup { lbr, resolve });
            driver.units.lbr.set(LbrUnit {
                commit: |driver| driver.program_lbr(None),
                run: |registers, filter| registers.run(filter),
                switch: |driver, leaving, coming| driver.switch_lbr(leaving, coming),
                hold: |driver| driver.hold_lbr(),
                release: |driver, had_pmi| driver.release_lbr(had_pmi),
                attach: |driver, slot, recorded, draft| driver.attach(slot, recorded, draft),
            });
            driver.program_lbr(None);
            Ok(lbr)
        })
    }

    /// Records branches from now on, with no event and no interrupt, so that
    /// [`snapshot_branches`](Self::snapshot_branches) has something to show. `None` stops that. A
    /// filter that names no ring records in all.
    ///
    /// ```
    /// use pmu_core::{BranchFilter, Ring};
    /// use pmu_sim::{Branch, Instruction};
    ///
    /// # let cpu = pmu_sim::Simulator::new(pmu_sim::Machine::preset("icelake").unwrap());
    /// # let pmu = std::sync::Arc::new(pmu_core::Pmu::<_>::new());
    /// # cpu.connect(&pmu, |pmu, interrupt| _ = pmu.handle_pmi(interrupt.state));
    /// # pmu.init(cpu.clone(), pmu_core::Options::new().pmi(pmu_core::Pmi::Nmi))?;
    /// pmu.record_branches(Some(BranchFilter::ANY))?;
    /// cpu.execute(Instruction::at(0x1000, Ring::User).branch(Branch::Jump, 0x2000));
    /// let newest = pmu.snapshot_branches().unwrap().entries()[0];
    /// assert_eq!((newest.from, newest.to), (0x1000, 0x2000));
    /// # Ok::<(), pmu_core::Error>(())
    /// ```
    pub fn record_branches(&self, filter: Option<BranchFilter>) -> Result<(), Error> {
        let lbr = self.enable_lbr()?;
        self.locked(|driver| {
            let wanted = filter.map(|filter| filter.or_rings(BranchFilter::RINGS));
            let recorded = wanted.map(|wanted| lbr.recorded_for(wanted, &driver.setup.options));
            let recorded = recorded.transpose().map_err(Error::BranchesRefused)?;
            let trace = Some(driver.state.lbr.claim).filter(|claim| *claim == Claim::Trace);
            let mut rivals = driver.slots.iter().map(|slot| Claim::by(slot.lbr)).chain(trace);
            if let Some(refusal) = rivals.find_map(|rival| rival.refuses(recorded)) {
                return Err(Error::BranchesRefused(refusal));
            }
            driver.state.lbr.claim = trace.unwrap_or(Claim::by(recorded));
            driver.state.lbr.for_snapshots = wanted.unwrap_or(BranchFilter::empty());
            driver.pause();
            driver.carry_on(Idle::Leave);
            Ok(())
        })
    }
}

fn resolve(slot: &mut Slot, setup: &Setup) -> Result<(), Refusal> {
    let lbr = &setup.lbr.get().ok_or(Refusal::NeedsLbr)?.lbr;
    let (event, wanted) =
        (&slot.event, slot.event.wanted_branches().ok_or(Refusal::BadBranchFilter)?);
    if wanted.contains(BranchFilter::KERNEL)
        && !event.counts_kernel()
        && !event.has(Flags::PRIVILEGED)
    {
        return Err(Refusal::NeedsPrivilege);
    }
    slot.lbr = Some(lbr.recorded_for(wanted, &setup.options)?);
    Ok(())
}

impl<'a, H: Hardware> Driver<'a, H> {
    /// Who has the LBR now. The CPU's own events come before a task's.
    pub(super) fn lbr_claim(&self) -> Claim {
        let users = self.slots.iter().filter(|slot| slot.enabled && slot.lbr.is_some());
        match self.state.lbr.claim {
            Claim::Free => {
                Claim::by(users.min_by_key(|it| it.task.is_some()).and_then(|it| it.lbr))
            }
            claim => claim,
        }
    }

    fn lbr_registers(&self) -> Option<LbrRegisters<'a, H>> {
        Some(LbrRegisters { hardware: self.bank.hardware, lbr: &self.setup.lbr.get()?.lbr })
    }

    /// `calls` is the stack of a task that has just come.
    fn program_lbr(&mut self, calls: Option<&[Call]>) {
        let Some(registers) = self.lbr_registers() else { return };
        let wanted = match self.lbr_claim() {
            Claim::Filter(filter) if !self.state.suspended => Some(filter),
            _ => None,
        };
        let is_user = |slot: &Slot| slot.enabled && slot.lbr == wanted;
        let is_sampled = wanted.is_some() && self.slots.iter().any(is_user);
        let is_per_task = is_sampled || wanted == Some(BranchFilter::USER_CALLS);
        // A freeze near a call or a return can move the top of a call stack wrongly.
        let freezes = registers.lbr.can_freeze
            && self.setup.options.pmi != Pmi::None
            && wanted.is_some_and(|filter| {
                !filter.is_call_stack() && (is_sampled || filter.contains(BranchFilter::KERNEL))
            });

        let state = &mut self.state.lbr;
        let was_known = core::mem::replace(&mut state.is_known, true);
        let was_per_task = core::mem::replace(&mut state.is_per_task, is_per_task);
        let was_running = core::mem::replace(&mut state.running, wanted);
        let has_new_reader = is_per_task && (!was_per_task || calls.is_some());
        let has_new_filter = wanted != was_running || !was_known;
        if wanted.is_some() || !was_known {
            state.guest_ticket = 0;
        }
        let has_new_freeze = core::mem::replace(&mut state.freezes, freezes) != freezes;
        let starts_afresh = has_new_filter || has_new_reader;
        // First, so that a call stack never runs under the freeze of the next filter.
        if starts_afresh && (was_running.is_some() || !was_known) {
            self.snapshots.run(&registers, None);
        }
        if has_new_freeze || !was_known {
            self.bank.set_lbr_freeze(freezes);
        }
        if let Some(filter) = wanted.filter(|_| starts_afresh) {
            if has_new_filter {
                registers.select(filter);
            }
            registers.clear();
            if let Some(calls) = calls.filter(|_| filter == BranchFilter::USER_CALLS) {
                registers.restore(calls);
            }
            self.snapshots.run(&registers, wanted);
        }
        self.snapshots.offer(registers.lbr, wanted, self.state.lbr.for_snapshots);
    }

    fn switch_lbr(&mut self, leaving: &mut [Call], coming: &[Call]) {
        let Some(registers) = self.lbr_registers() else { return };
        if self.state.lbr.is_call_stack() && !self.state.lbr.follows_handler() {
            registers.save(leaving);
        }
        self.program_lbr(Some(coming));
    }

    /// Sets again what a VM exit has cleared, in IA32_DEBUGCTL and IA32_LBR_CTL.
    pub(super) fn restore_debug_controls(&self) {
        let state = &self.state.lbr;
        self.bank.restore_freezes(self.state.freeze.is_on(), state.freezes);
        if let Some(registers) = self.lbr_registers().filter(|_| state.running.is_some()) {
            self.snapshots.run(&registers, state.running);
        }
    }

    /// Where a PMI does not stop the LBR, the handler does, first of all.
    fn hold_lbr(&mut self) {
        let state = &mut self.state.lbr;
        state.is_held = state.follows_handler() && !state.is_call_stack();
        if let Some(registers) = self.lbr_registers().filter(|_| self.state.lbr.is_held) {
            self.snapshots.run(&registers, None);
        }
    }

    /// Before version 4, a freeze clears the enable bit. From then on it only sets a status bit,
    /// whose clearing must not start the LBR under a snapshot.
    fn release_lbr(&mut self, had_pmi: bool) {
        let state = &mut self.state.lbr;
        let was_cleared = had_pmi && state.freezes && self.setup.capabilities.version() < 4;
        let running = state.running.filter(|filter| !filter.is_call_stack());
        let was_held = core::mem::take(&mut state.is_held);
        if let Some(registers) = self.lbr_registers().filter(|_| running.is_some())
            && (was_held || was_cleared || self.snapshots.is_under_way())
        {
            self.snapshots.run(&registers, running);
        }
    }

    fn attach(&self, slot: &Slot, recorded: Option<Recorded<'_>>, draft: &mut Draft<'_>) -> bool {
        let (Some(filter), Some(registers)) = (slot.lbr, self.lbr_registers()) else { return true };
        let wanted = slot.event.wanted_branches().unwrap_or(filter);
        let may_see_kernel = slot.event.may_see_kernel() || wanted.contains(BranchFilter::KERNEL);
        let sieve =
            Sieve { wanted, recorded: filter, may_see_kernel, options: &self.setup.options };
        let (mut seen, mut all_fit) = (0u8, true);
        let mut add = |entry: BranchEntry| {
            seen = seen.wrapping_add(1);
            all_fit = all_fit && sieve.pass(entry).is_none_or(|entry| draft.add_branch(&entry));
        };
        let state = &self.state.lbr;
        let is_moving = state.follows_handler() && !state.is_held && !self.snapshots.is_under_way();
        match recorded {
            Some(entries) => entries.filter_map(|raw| registers.lbr.decode(raw)).for_each(add),
            // Around a VM entry or exit, the entries can be a guest's.
            None if is_moving || state.running != Some(filter) => return !filter.is_call_stack(),
            None => registers.entries().for_each(&mut add),
        }
        // A stack that is full has perhaps lost its oldest calls.
        !filter.is_call_stack() || all_fit && seen < registers.lbr.depth
    }
}
