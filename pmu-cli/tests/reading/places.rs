//! A real program that tells its own addresses, to make recordings of.

use super::{described, event, in_turn, sample, written};
use crate::fixture::Fixture;
use pmu_trace::{Description, Mapping, What};
use std::collections::HashMap;

pub(crate) struct Places {
    pub(crate) fixture: Fixture,
    addresses: HashMap<String, u64>,
    pub(crate) start: Vec<What>,
}

impl Places {
    /// Builds `places` with the C compiler that Rust links with, and runs it.
    pub(crate) fn new(flags: &str) -> Self {
        let fixture = Fixture::with_shell();
        let out = fixture.out(&format!(
            "cc -g -Wl,--build-id {flags} -o places $TESTS/reading/programs/places.c && ./places"
        ));
        let (mut addresses, mut start) = (HashMap::new(), vec![What::Exec("places".into())]);
        let hex = |digits| u64::from_str_radix(digits, 16).unwrap();
        for line in out.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["map", range, modes, offset, _, _, ref path @ ..] => {
                    let (first, end) = range.split_once('-').unwrap();
                    let (addresses, path) = (hex(first)..hex(end), path.join(" "));
                    let map = if modes.contains('x') { What::Map } else { What::MapData };
                    start.push(map(Mapping::new(addresses, path, hex(offset))));
                }
                [name, address] => _ = addresses.insert(name.to_owned(), hex(address)),
                _ => panic!("{line}"),
            }
        }
        Self { fixture, addresses, start }
    }

    pub(crate) fn at(&self, name: &str) -> u64 {
        self.addresses[name]
    }

    /// Writes `perf.data`, with the program's mappings first.
    pub(crate) fn record(
        &self,
        description: &Description,
        rest: impl IntoIterator<Item = What>,
    ) -> &Fixture {
        let records = in_turn(self.start.iter().cloned().chain(rest));
        self.fixture.write("perf.data", written(description, &records))
    }

    /// Three samples in `leaf`, called through `inlined`, and then one in each of `others`.
    pub(crate) fn record_stacks(&self, others: &[&str]) -> &Fixture {
        let stack = vec![self.at("in_inlined"), self.at("in_main")];
        let deep = sample(self.at("leaf") + 1, |sample| sample.stack = stack);
        let others = others
            .iter()
            .map(|name| sample(self.at(name), |it| it.stack = vec![self.at("in_main")]));
        let description = described([event("instructions:u", |event| event.has_stack = true)]);
        self.record(&description, vec![deep; 3].into_iter().chain(others))
    }
}
