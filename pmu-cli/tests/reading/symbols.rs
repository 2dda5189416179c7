//! From addresses to names.

use super::places::Places;
use super::{THREAD, described, event, in_turn, sample, written};
use crate::fixture::Fixture;
use pmu_trace::{Mapping, Record, Symbolizer, Thread, What};

const FOLD: &str = "pmu convert perf.data --format folded";
const DEEP: &str = "places;main;outer;inlined;leaf 300";

#[test]
fn frames_have_demangled_names_inlined_functions_and_stubs() {
    for flags in ["", "-no-pie", "-fcf-protection -Wl,-z,ibtplt,-z,now"] {
        let places = Places::new(flags);
        let stacks = places.record_stacks(&["cxx", "rust", "stub"]).rows(FOLD);
        let others = ["<[u8: 4] as T>::f", "puts@plt", "shape::area<int>"];
        let [rust, stub, cxx] = others.map(|name| format!("places;main;{name} 100"));
        assert_eq!(stacks, [&rust, DEEP, &stub, &cxx], "{flags}");
    }
}

#[test]
fn a_caller_has_the_line_of_its_call() {
    let places = Places::new("");
    let fixture = places.record_stacks(&[]);
    let lines =
        "places;main (places.c:33);outer (places.c:16);inlined (places.c:12);leaf (places.c:9) 300";
    assert_eq!(fixture.rows(&format!("{FOLD} --lines")), [lines]);
    assert_eq!(fixture.rows(&format!("{FOLD} --no-inline")), ["places;main;outer;leaf 300"]);
}

#[test]
fn a_stripped_file_takes_its_names_from_its_debugging_file() {
    let places = Places::new("");
    let fixture = places.record_stacks(&["hidden", "label"]);
    fixture.out("objcopy --only-keep-debug places names && strip places");
    let nameless = fixture.rows(FOLD);
    assert!(nameless.iter().all(|line| line.starts_with("places;places+0x")), "{nameless:?}");
    let named = ["places;main;hidden 100", "places;main;label 100", DEEP];
    assert_eq!(fixture.rows(&format!("{FOLD} --elf names")), named);
    let by_id = "id=$(readelf -n places | sed -n 's/.*Build ID: //p'); at=root/usr/lib/debug/.build-id/${id:0:2}";
    fixture.out(&format!(
        "{by_id}; mkdir -p $at root$PWD && cp names $at/${{id:2}}.debug && cp places root$PWD"
    ));
    assert_eq!(fixture.rows(&format!("{FOLD} --symfs root")), named);
    fixture.out("objcopy --add-gnu-debuglink=names places");
    assert_eq!(fixture.rows(FOLD), named);
}

#[test]
fn a_changed_file_gives_addresses_and_a_wrong_one_is_refused() {
    let places = Places::new("");
    let fixture = places.record_stacks(&[]);
    fixture.out(
        "mv places old && cc -g -O1 -Wl,--build-id -o places $TESTS/reading/programs/places.c",
    );
    let [main, outer] = ["in_main", "in_inlined"].map(|name| places.at(name) - 1);
    let addresses = format!("places;{main:#x};{outer:#x};{:#x} 300\n", places.at("leaf") + 1);
    let ran = fixture.run(FOLD);
    assert!(ran.out == addresses && ran.err.contains("places has another build id"), "{ran:?}");
    assert_eq!(fixture.rows(&format!("{FOLD} --elf old")), [DEEP]);
    fixture.refuses(
        &format!("{FOLD} --elf places"),
        "places is not the file that was recorded: its build id is",
    );
    fixture.refuses("pmu report --elf perf.data", "cannot read perf.data: it is not an ELF file");
    let ran = fixture.run(&format!("rm places; {FOLD}"));
    assert!(ran.out == addresses && ran.err.contains("places is missing"), "{ran:?}");
}

#[test]
fn a_file_with_no_build_id_is_known_by_its_name_or_its_place() {
    let places = Places::new("-no-pie -Wl,--build-id=none");
    let fixture = places.record_stacks(&[]);
    fixture.out("mkdir kept && cp places kept && mv places renamed");
    for file in ["kept/places", "renamed"] {
        assert_eq!(fixture.rows(&format!("{FOLD} --elf {file}")), [DEEP]);
    }
}

#[test]
fn a_kernel_is_named_as_it_was_linked_or_as_it_was_moved() {
    let places = Places::new("-no-pie");
    let (fixture, leaf) = (&places.fixture, places.at("leaf"));
    let description = described([event("cycles", |_| {})]);
    fixture.write(
        "perf.data",
        written(&description, &in_turn([sample(leaf, |it| it.in_kernel = true)])),
    );
    assert_eq!(fixture.rows(&format!("{FOLD} --elf places")), [":70;leaf 100"]);

    let (slide, id) = (0xFFFF_FFFF_8000_0000, vec![0xAB; 20]);
    fixture.out(&format!(
        "cc -no-pie -Wl,--build-id=0x{} -o vmlinux $TESTS/reading/programs/places.c",
        "ab".repeat(20)
    ));
    let path = "[kernel.kallsyms]leaf";
    let records = in_turn([
        What::BuildId { path: "[kernel.kallsyms]".into(), id },
        What::MapKernel(Mapping::new(slide..u64::MAX, path, slide + leaf)),
        sample(slide + places.at("cxx"), |it| it.in_kernel = true),
    ]);
    fixture.write("perf.data", written(&description, &records));
    assert_eq!(fixture.rows(&format!("{FOLD} --vmlinux vmlinux")), [":70;shape::area<int> 100"]);
    let (cache, at) = (format!(".debug/.build-id/ab/{}", "ab".repeat(19)), places.at("cxx") - leaf);
    fixture.out(&format!(
        "mkdir -p {cache}; printf '1000 T leaf\\n{:x} t listed\\n' >{cache}/kallsyms",
        0x1000 + at
    ));
    assert_eq!(fixture.rows(FOLD), [":70;listed 100"]);
}

#[test]
fn a_jit_names_its_code_in_a_list() {
    let fixture = Fixture::with_shell();
    let map = What::Map(Mapping::new(0x1000..0x2000, "", 0));
    let records = in_turn([map, sample(0x1010, |_| {}), sample(0x1100, |_| {})]);
    fixture.write("perf.data", written(&described([event("cycles", |_| {})]), &records));
    fixture.out(
        r"mkdir tmp; printf '1000 20 old\n0x1000 20 JS:*f a.js\r\nnonsense\n' >tmp/perf-70.map",
    );
    assert_eq!(
        fixture.rows(&format!("{FOLD} --symfs .")),
        [":70;0x1100 100", ":70;JS:*f a.js 100"]
    );
}

#[test]
fn a_mapping_hides_only_what_it_covers_and_only_in_its_process() {
    let (mut symbolizer, child) = (Symbolizer::default(), Thread { pid: 71, tid: 71 });
    let map = |path: &str, addresses| What::Map(Mapping::new(addresses, path, 0));
    let mut files_after = |thread: Thread, what| {
        symbolizer.add(&Record::new(0, thread, what));
        let file = |at| Some(symbolizer.locate(thread.pid, at).file.as_ref()?.to_str()?.to_owned());
        [10, 20, 29, 30, 40].map(file).map(|file| file.unwrap_or("-".into())).concat()
    };
    assert_eq!(files_after(THREAD, map("a", 10..40)), "aaaa-");
    assert_eq!(files_after(child, What::Fork(THREAD)), "aaaa-");
    assert_eq!(files_after(child, map("b", 20..30)), "abba-");
    assert_eq!(files_after(child, map("c", 25..41)), "abccc");
    assert_eq!(files_after(THREAD, What::Name("same".into())), "aaaa-");
    assert_eq!(files_after(THREAD, What::Exec("other".into())), "-----");
}
