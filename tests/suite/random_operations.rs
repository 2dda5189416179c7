//! Random operations on random machines, against a model that only adds up what ran.

use crate::accounts::{assert_pmis_were_claimed, assert_samples_add_up};
use pmu_core::{Error, Event, EventId, Freeze, Pmi, Ring, Sampling, Skid, Totals};
use pmu_sim::{Branch, Hostility, Instruction, Simulator};
use pmu_tests::{Rig, WORKING_PRESETS, machine, with_version};
use proptest::prelude::*;
use proptest::sample::{Index, select};

#[derive(Clone, Debug)]
enum Operation {
    Open(Event),
    Close(Index),
    Enable(Index, bool),
    Run { ring: Ring, branching: bool, times: u64 },
    Drain,
    Tick,
    Freeze(bool),
    Sleep,
}

fn events() -> impl Strategy<Value = Event> {
    let what = select(vec![Event::INSTRUCTIONS, Event::CYCLES, Event::BRANCHES]);
    let policy = select(vec![Skid::Scrub, Skid::Drop, Skid::Keep]);
    (what, 0..4, prop::option::of(32..3000u64), policy, 0..5).prop_map(
        |(event, rings, period, policy, exact)| {
            let event =
                [event, event.kernel_only(), event.user_only(), event.user_only()][rings as usize];
            let event = period.map_or(event, |period| event.period(period));
            let event = if policy == Skid::Keep { event.privileged() } else { event };
            if exact == 0 { event.exact() } else { event }.on_skid(policy)
        },
    )
}

fn operations() -> impl Strategy<Value = Vec<Operation>> {
    let run = (
        select(vec![Ring::User, Ring::Kernel]),
        any::<bool>(),
        prop_oneof![0..50u64, 0..20_000u64],
    );
    let operation = prop_oneof![
        6 => events().prop_map(Operation::Open),
        2 => any::<Index>().prop_map(Operation::Close),
        2 => any::<(Index, bool)>().prop_map(|(index, on)| Operation::Enable(index, on)),
        12 => run.prop_map(|(ring, branching, times)| Operation::Run { ring, branching, times }),
        3 => Just(Operation::Drain),
        2 => Just(Operation::Tick),
        1 => any::<bool>().prop_map(Operation::Freeze),
        1 => Just(Operation::Sleep),
    ];
    prop::collection::vec(operation, 1..80)
}

/// What the model knows of an event.
struct Expected {
    id: EventId,
    event: Event,
    enabled: bool,
    /// What the workload has done while the event was enabled.
    count: u64,
    drained: u64,
    closed: Option<Totals>,
}

struct Model<'a> {
    rig: &'a Rig,
    events: Vec<Expected>,
    multiplexes: bool,
    /// Whether the driver itself runs instructions, which events in ring 0 then count in part.
    driver_costs: bool,
}

impl Model<'_> {
    fn open_ones(&mut self) -> Vec<&mut Expected> {
        self.events.iter_mut().filter(|event| event.closed.is_none()).collect()
    }

    /// One event each of instructions and cycles can have a fixed counter.
    fn would_fit(&mut self, new: Event) -> bool {
        let usable = self.rig.pmu.capabilities().unwrap().usable_counters();
        let names: Vec<_> = self
            .open_ones()
            .iter()
            .map(|open| open.event)
            .chain([new])
            .map(|event| event.name())
            .collect();
        let on_fixed = |name, counter: u16| {
            usize::from(usable.fixed() >> counter & 1 == 1 && names.contains(&Some(name)))
        };
        names.len() - on_fixed("instructions", 0) - on_fixed("cycles", 1)
            <= usable.general().count_ones() as usize
    }

    fn apply(&mut self, operation: Operation) {
        let Rig { pmu, cpu, .. } = self.rig;
        match operation {
            Operation::Open(event) => match (self.would_fit(event), pmu.open(event)) {
                (fits, Ok(id)) if fits || self.multiplexes => {
                    self.events.push(Expected {
                        id,
                        event,
                        enabled: true,
                        count: 0,
                        drained: 0,
                        closed: None,
                    });
                }
                (false, Err(Error::Conflict(_))) => {}
                (_, Err(Error::TooManyEvents { .. })) => assert_eq!(self.open_ones().len(), 16),
                other => panic!("{event:?} gave {other:?}"),
            },
            Operation::Close(_) | Operation::Enable(..) if self.open_ones().is_empty() => {}
            Operation::Close(index) => {
                let mut open = self.open_ones();
                let event = index.get_mut(&mut open);
                event.closed = Some(pmu.close(event.id).unwrap());
            }
            Operation::Enable(index, on) => {
                let mut open = self.open_ones();
                let event = index.get_mut(&mut open);
                if on { pmu.enable(event.id) } else { pmu.disable(event.id) }.unwrap();
                event.enabled = on;
            }
            Operation::Run { ring, branching, times } => {
                let ip = if ring == Ring::User { Simulator::USER_IP } else { Simulator::KERNEL_IP };
                let plain = Instruction::at(ip, ring);
                cpu.repeat(if branching { plain.branch(Branch::Jump, ip) } else { plain }, times);
                for Expected { event, enabled, count, .. } in self.open_ones() {
                    let in_ring = if ring == Ring::User {
                        event.counts_user()
                    } else {
                        event.counts_kernel()
                    };
                    if *enabled && in_ring && (branching || event.name() != Some("branches")) {
                        *count += times;
                    }
                }
            }
            Operation::Drain => self.drain(),
            Operation::Tick => pmu.tick().unwrap(),
            Operation::Freeze(on) => {
                assert!(matches!(pmu.request_freeze(on), Ok(_) | Err(Error::NoFreeze(_))))
            }
            Operation::Sleep => {
                pmu.suspend().unwrap();
                cpu.power_cycle();
                pmu.resume().unwrap();
            }
        }
    }

    fn drain(&mut self) {
        for sample in self.rig.samples() {
            let owner = self.events.iter_mut().find(|event| event.id == sample.event).unwrap();
            owner.drained += 1;
            let may_see_kernel =
                owner.event.counts_kernel() || format!("{:?}", owner.event).contains("PRIVILEGED");
            assert!(
                may_see_kernel || sample.interrupted.is_none_or(|state| state.ring == Ring::User),
                "{sample:?}"
            );
        }
    }

    fn check(&self) {
        let freeze = self.rig.pmu.freeze_state().unwrap();
        for expected in &self.events {
            let Expected { id, event, closed, .. } = expected;
            let count =
                closed.map_or_else(|| self.rig.pmu.read(*id).unwrap(), |totals| totals.count);
            let is_exact_event = format!("{event:?}").contains("EXACT");
            let was_whole = is_exact_event || !self.multiplexes && !count.has_gaps();
            assert!(count.exact().is_some() || !was_whole, "{event:?}: {count:?}");
            assert!(!(is_exact_event && expected.enabled && closed.is_none() && freeze.is_on()));
            assert!(
                freeze != Freeze::HeldOffBy(*id)
                    || is_exact_event && expected.enabled && closed.is_none()
            );
            let sees_driver =
                self.driver_costs && event.counts_kernel() && event.name() != Some("branches");
            match (count.exact(), sees_driver) {
                (Some(exact), false) => assert_eq!(exact, expected.count, "{event:?}"),
                (Some(exact), true) => assert!(exact >= expected.count, "{event:?}"),
                (None, _) => assert!(sees_driver || count.raw() <= expected.count, "{event:?}"),
            }
        }
    }

    fn finish(mut self) {
        let pmu = &self.rig.pmu;
        self.open_ones()
            .into_iter()
            .for_each(|event| event.closed = Some(pmu.close(event.id).unwrap()));
        self.drain();
        self.check();
        for Expected { event, drained, closed, .. } in &self.events {
            let totals = closed.unwrap();
            let periods = if let Sampling::Period(period) = event.sampling() {
                totals.count.raw() / period
            } else {
                0
            };
            assert_eq!(totals.samples.overflows, periods, "{event:?}");
            assert_samples_add_up(&totals, *drained, event);
        }
        assert_pmis_were_claimed(self.rig);
    }
}

proptest! {
    #![proptest_config(crate::seeded(1500))]

    #[test]
    fn the_driver_agrees_with_the_model_and_the_simulator_has_no_complaint(
        kind in 0..WORKING_PRESETS.len() + 6,
        width in select(vec![14, 40, 48]),
        pmi in select(vec![Pmi::Nmi, Pmi::Nmi, Pmi::Vector(0xF0)]),
        (seed, multiplexes, driver_costs) in any::<(u64, bool, bool)>(),
        (skid, surprises) in (0..200u32, select(vec![0, 3, 30])),
        operations in operations(),
    ) {
        let machine = WORKING_PRESETS.get(kind).map_or_else(|| with_version((kind - WORKING_PRESETS.len()) as u32 + 1), |name| machine(name));
        let is_guest = machine.cpuid(1, 0).ecx >> 31 == 1;
        let options = Rig::options().pmi(pmi).multiplex(multiplexes).throttle(200, 50_000);
        let rig = Rig::with(machine.with_counter_width(width), options);
        let cost = u32::from(driver_costs);
        rig.cpu.set_hostility(Hostility::seeded(seed).skid(0..=skid).surprises(surprises).access_cost(2 * cost).interrupt_cost(10 * cost));

        let mut model = Model { rig: &rig, events: Vec::new(), multiplexes, driver_costs };
        for operation in operations {
            model.apply(operation);
            model.check();
        }
        model.finish();
        // A guest has to try what CPUID cannot tell it. Any other fault would have panicked.
        prop_assert!(is_guest || rig.cpu.truth().faults == 0);
    }
}
