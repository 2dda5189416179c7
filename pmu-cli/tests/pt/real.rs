//! Real programs, recorded by `pmu record` and decoded again.

use crate::fixture::Fixture;

#[test]
fn libraries_at_one_address_a_signal_and_an_exec_decode_with_their_own_names() {
    let fixture = Fixture::with_shell();
    for (name, turns) in [("first", 3), ("second", 5), ("third", 4)] {
        let flags = "-shared -fPIC -Wl,-Ttext-segment=0x10000000";
        let source = "\"$TESTS/pt/programs/plugin.c\"";
        fixture.out(&format!("cc {flags} -DNAME={name} -DTURNS={turns} -o {name}.so {source}"));
    }
    fixture.compile("pt/programs/loader.c", &[]);
    for event in ["intel_pt//u", "intel_pt/tsc=0,mtc=0,noretcomp/u"] {
        fixture.out(&format!("pmu record -e {event} -- ./loader"));
        let ran = fixture.run("pmu pt calls perf.data");
        // The C library's symbols need not be installed.
        assert!(ran.status == 0 && ran.err.lines().all(|it| it.contains("is stripped")), "{ran:?}");
        let calls = |name: &str| -> u64 {
            let rows = ran.out.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
            rows.filter(|row| row[3] == name).map(|row| row[2].parse::<u64>().unwrap()).sum()
        };
        assert_eq!(
            ["main", "use", "first", "second", "on_signal"].map(calls),
            [2, 4, 6, 10, 2],
            "{}",
            ran.out
        );
    }

    std::fs::rename(fixture.path("first.so"), fixture.path("elsewhere")).unwrap();
    std::fs::rename(fixture.path("third.so"), fixture.path("first.so")).unwrap();
    assert!(
        fixture
            .run("pmu pt flow --count perf.data")
            .err
            .contains("first.so is missing, or has changed")
    );
    assert_eq!(fixture.run("pmu pt flow --count perf.data --elf elsewhere").err, "");
    fixture.refuses("pmu pt flow perf.data --elf first.so", "was recorded: its build id is");
}
