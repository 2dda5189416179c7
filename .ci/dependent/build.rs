fn main() {
    pmu_events::Tables::new()
        .processors(["skylake"])
        .events(["MEM_INST_RETIRED.ALL_LOADS"])
        .build("events.rs");
}
