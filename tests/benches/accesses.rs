//! Prints the register accesses that each operation takes.

fn main() {
    println!("{:40}{:>8}{:>8}{:>8}", "Accesses on Ice Lake", "driver", "least", "Linux");
    for cost in pmu_tests::costs::all() {
        let linux = cost.linux.map_or("-".into(), |linux| linux.to_string());
        println!("{:40}{:>8}{:>8}{linux:>8}", cost.operation, cost.measured, cost.least);
        cost.extras.iter().for_each(|reason| println!("  +1 {reason}"));
    }
}
