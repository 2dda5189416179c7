//! The flags that say when to take a sample, and what it holds.

use super::user_state;
use crate::messages::printable;
use crate::values::Suggesting;
use anyhow::{Result, anyhow, bail, ensure};
use clap::builder::StringValueParser;
use pmu_core::{BranchFilter, Event, Sampling};
use pmu_events::internal::parse_branch_filter;
use pmu_host::Engine;
use pmu_trace::{EventInfo, Fields};

/// The usual periods are prime, so that they do not keep time with a loop.
const PERIOD: u64 = 100_003;
/// Short, since stepped programs are.
const STEP_PERIOD: u64 = 1009;

#[derive(clap::Args)]
pub(super) struct Flags {
    #[arg(short = 'c', long = "count", value_name = "PERIOD", help = format!(
        "Take a sample after every PERIOD events [default: {PERIOD}, and {STEP_PERIOD} with \
         --engine step]"
    ))]
    period: Option<u64>,
    /// Take HZ samples in each simulated second, which is one to four billion cycles
    #[arg(short = 'F', long = "freq", value_name = "HZ", conflicts_with = "period")]
    frequency: Option<u32>,
    /// Record call stacks. The program needs no frame pointers
    #[arg(short = 'g')]
    stacks: bool,
    /// Record call stacks: fp is the same as -g, lbr takes them from the LBR, and dwarf or dwarf,SIZE copies
    /// the registers and the stack for perf to unwind
    #[arg(long, value_name = "MODE", hide_possible_values = true)]
    #[arg(value_parser = Suggesting(StringValueParser::new(), vec!["fp", "lbr", "dwarf"]))]
    call_graph: Option<String>,
    /// Record the last taken branches, with modelled mispredictions and cycles
    #[arg(short = 'b', long = "branch-any")]
    branches: bool,
    /// Like -b, for some branches: any, any_call, any_ret, ind_call, call, cond, ind_jmp, stack,
    /// save_type and u, with commas between
    #[arg(short = 'j', long, value_name = "FILTER", conflicts_with = "branches")]
    branch_filter: Option<String>,
    /// Record the address of each load or store, and its modelled data source
    #[arg(short = 'd', long = "data")]
    data: bool,
    /// Record the modelled latency of each load
    #[arg(short = 'W', long = "weight")]
    weight: bool,
    /// Record the size of the page that each load or store used
    #[arg(long)]
    data_page_size: bool,
    /// Record the size of the page that holds each sampled instruction
    #[arg(long)]
    code_page_size: bool,
    /// Record all the general registers.
    #[arg(short = 'I', long)]
    intr_regs: bool,
    /// Record the general registers at each interrupt, or only those of a list such as ax,sp,r12
    #[arg(long, value_name = "LIST", num_args = 0..=1, require_equals = true)]
    user_regs: Option<Option<String>>,
}

impl Flags {
    /// Refuses what makes no sense.
    pub(super) fn check(&self) -> Result<()> {
        let (_, stack_copy) = self.user_state()?;
        match self.call_graph.as_deref().filter(|_| stack_copy == 0) {
            None | Some("fp" | "lbr") => self.branch_filter().map(drop),
            Some(mode) => {
                bail!("--call-graph {} is not available; use fp, lbr or dwarf", printable(mode))
            }
        }
    }

    /// The mask of the user registers that samples have, and their bytes of stack. Unwinding needs all registers.
    pub(super) fn user_state(&self) -> Result<(u64, u16)> {
        let registers =
            self.user_regs.as_ref().map_or(Ok(0), |list| user_state::registers(list.as_deref()))?;
        let stack_copy = self.call_graph.as_deref().map_or(Ok(None), user_state::stack_copy)?;
        Ok(stack_copy.map_or((registers, 0), |bytes| (EventInfo::GENERAL_REGISTERS, bytes)))
    }

    /// Whether any of them asks for something of an access to memory.
    pub(super) fn wants_memory(&self) -> bool {
        self.data || self.weight || self.data_page_size
    }

    pub(super) fn wants_registers(&self) -> bool {
        self.intr_regs
    }

    /// Whether any is given that means something only for samples.
    pub(super) fn any(&self) -> bool {
        let has_rate = self.period.is_some() || self.frequency.is_some();
        let has_calls = self.stacks || self.call_graph.is_some();
        let has_branches = self.branches || self.branch_filter.is_some();
        let has_registers = self.wants_registers() || self.user_regs.is_some();
        has_rate || has_calls || has_branches || has_registers || !self.fields().is_empty()
    }

    /// An event's own `period=` or `freq=` holds over the flags.
    pub(super) fn apply(&self, mut event: Event, engine: Engine) -> Result<Event> {
        let has_stack = self.call_graph.as_deref().map_or(self.stacks, |mode| mode == "fp");
        for (is_wanted, add) in [
            (has_stack, Event::with_stack as fn(_) -> _),
            (self.wants_memory(), Event::with_memory),
            (self.data_page_size, Event::with_data_page_size),
            (self.code_page_size, Event::with_code_page_size),
            (self.wants_registers(), Event::with_registers),
        ] {
            event = if is_wanted { add(event) } else { event };
        }
        let event = self.branch_filter()?.map_or(event, |filter| event.with_branches(filter));
        let usual_period = if engine == Engine::step() { STEP_PERIOD } else { PERIOD };
        Ok(match (event.sampling(), self.frequency) {
            (Sampling::Off, Some(hz)) => event.frequency(hz),
            (Sampling::Off, None) => event.period(self.period.unwrap_or(usual_period)),
            _ => event,
        })
    }

    pub(super) fn fields(&self) -> Fields {
        let all = [
            (self.data, Fields::ADDRESS | Fields::DATA_SOURCE),
            (self.weight, Fields::WEIGHT),
            (self.data_page_size, Fields::ADDRESS | Fields::DATA_PAGE_SIZE),
            (self.code_page_size, Fields::CODE_PAGE_SIZE),
        ];
        all.into_iter()
            .filter(|(is_wanted, _)| *is_wanted)
            .map(|(_, fields)| fields)
            .fold(Fields::empty(), Fields::union)
    }

    fn branch_filter(&self) -> Result<Option<BranchFilter>> {
        let filter = match &self.branch_filter {
            Some(names) => Some(parse_filter(names)?),
            None => self.branches.then_some(BranchFilter::ANY),
        };
        if self.call_graph.as_deref() != Some("lbr") {
            return Ok(filter);
        }
        ensure!(
            filter.is_none(),
            "--call-graph lbr needs the LBR to itself, so it cannot go with -b or -j"
        );
        Ok(Some(BranchFilter::CALL_STACK))
    }
}

fn parse_filter(names: &str) -> Result<BranchFilter> {
    let filter =
        parse_branch_filter(names).map_err(|error| anyhow!(printable(&error.to_string())))?;
    ensure!(
        !filter.contains(BranchFilter::KERNEL),
        "-j k asks for the kernel's branches, and Linux's own code is not seen"
    );

    Ok(filter)
}
