//! Every kept input still passes its target's checks.

#[test]
fn no_kept_input_shows_a_fault() {
    let mut failures = Vec::new();
    for target in pmu_fuzz::ALL {
        let inputs = target.inputs().unwrap();
        assert!(!inputs.is_empty(), "{} has no inputs", target.name);
        for (name, input) in inputs {
            let outcome = std::panic::catch_unwind(|| target.run(&input));
            failures.extend(outcome.is_err().then(|| format!("{}/{name}", target.name)));
        }
    }
    assert!(failures.is_empty(), "{failures:?}");
}
