//! Prints the register accesses that each operation takes.

fn main() {
    println!("{:40}{:>8}{:>8}{:>8}", "Accesses on Ice Lake", "driver", "least", "Linux");
    for cost in pmu_tests::costs::all() {
        let linux = cost.linux.map_or("-".into(), |linux| linux.to_string());
        println!("{:40}{:>8}{:>8}{linux:>8}", cost.operation, cost.measured, cost.least);
        cost.extras.iter().for_each(|reason| println!("  +1 {reason}"));
    }
    println!("\n{:40}{:>12}{:>16}", "Accesses per VM entry + exit", "emulated", "pass-through");
    for cost in pmu_tests::costs::transitions() {
        let [emulated, direct] =
            [cost.emulated, cost.pass_through].map(|[entry, exit]| format!("{entry} + {exit}"));
        println!("{:40}{emulated:>12}{direct:>16}", cost.situation);
    }
}
