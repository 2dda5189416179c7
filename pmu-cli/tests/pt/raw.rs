//! Raw streams, the flags, and input that is wrong.

use super::{LONG, PGD, PGE, SHORT, packet, pass, psb};
use crate::fixture::Fixture;
use std::io::Read;
use std::process::Stdio;

fn fixture() -> Fixture {
    let fixture = Fixture::with_shell();
    fixture
        .write("short", SHORT)
        .write("long", LONG)
        .write("trace", [psb(), pass(), vec![0, 0]].concat());
    fixture
}

/// A loop that turns six times for each byte.
fn long_loop(fixture: &Fixture, bytes: usize) {
    let stretch = [psb(), packet(PGE, 0x1000), vec![0xFE; 1000], vec![PGD]].concat();
    fixture.write("loop", [0x90, 0x75, 0xFD]).write("trace", stretch.repeat(bytes / 1000));
}

#[test]
fn dump_gives_a_line_for_each_packet_and_counts_padding() {
    let expected = "\
00000000 psb
00000010 mode_exec cs_l=1 cs_d=0 iflag=0
00000012 psbend
00000014 tip_pge ipc=2 payload=0x1000 ip=0x1000
00000019 tip_pgd ipc=0
0000001a pad
0000001b pad
";
    assert_eq!(fixture().out("pmu pt dump trace"), expected);
    assert_eq!(fixture().out("pmu pt dump --count trace"), "7\n");
}

#[test]
fn flow_gives_addresses_and_events_from_a_file_or_a_pipe() {
    let (fixture, expected) =
        (fixture(), "[enabled ip=0x1000]\n1000\n1001\n1002\n1003\n[disabled]\n");
    assert_eq!(fixture.out("pmu pt flow trace --raw short@0x1000"), expected);
    assert_eq!(
        fixture.feed("pmu pt flow - --raw short@1000", &[psb(), pass()].concat()).out,
        expected
    );
    assert_eq!(fixture.out("pmu pt flow trace --raw short@0X1000 --count"), "4\n");
    // The later file wins, and a name may have an @ in it.
    fixture.write("a@b", &LONG[..3]);
    assert_eq!(fixture.out("pmu pt flow trace --raw short@0x1000 --raw a@b@0x1000 --count"), "2\n");
}

#[test]
fn addresses_of_every_length_are_printed_whole() {
    let fixture = fixture();
    for address in [
        0,
        0xA,
        0x9F,
        0xFFE,
        0xFFFE,
        0x1_0000_0000,
        0x0123_4567_89AB_CDEF,
        0xFFFF_FFFF_FFFF_FF00_u64,
    ] {
        fixture
            .write("trace", [&psb()[..], &[0xC0 | PGE], &address.to_le_bytes(), &[PGD]].concat());
        let out = fixture.out(&format!("pmu pt flow trace --raw long@{address:x}"));
        assert!(out.contains(&format!("]\n{address:x}\n{:x}\n[", address + 3)), "{out}");
    }
}

#[test]
fn threads_change_nothing_in_the_output() {
    let fixture = fixture();
    long_loop(&fixture, 100_000);
    for command in ["flow", "flow --count", "calls", "calls --format perfetto"] {
        let on = |threads| {
            fixture.out(&format!("pmu pt {command} trace --raw loop@0x1000 -j {threads}"))
        };
        assert!(on(1) == on(3), "{command}");
    }
    assert_eq!(
        fixture.out("pmu pt flow --count trace --raw loop@0x1000"),
        format!("{}\n", 100 * 6001 * 2)
    );
}

#[test]
fn errors_are_in_the_output_and_with_count_in_a_note() {
    let fixture = fixture();
    fixture.write("trace", [psb(), vec![0x02, 0xFF], pass(), psb(), pass(), vec![0x19]].concat());
    let error = "error bad_opc offset=0x14";
    assert!(fixture.out("pmu pt flow trace --raw long@0x1000").starts_with(&format!("[{error} (")));
    let dump = fixture.run("pmu pt dump trace");
    assert!(
        dump.out.contains(&format!("\n[{error} ("))
            && dump.err.contains("ends inside the packet at offset 0x36")
    );
    for (command, count) in [("flow --raw long@0x1000", "2\n"), ("dump", "8\n")] {
        let ran = fixture.run(&format!("pmu pt {command} --count trace"));
        assert!(ran.status == 0 && ran.out == count && ran.err.contains(error), "{ran:?}");
    }
    let ran = fixture.run("pmu pt flow trace");
    assert!(ran.out.contains("[error nomap") && ran.err.contains("--elf or --raw"), "{ran:?}");
}

#[test]
fn a_ring_may_start_with_any_bytes_and_a_stream_without_a_psb_needs_no_sync() {
    let fixture = fixture();
    fixture.write("ring", [vec![0x1F, 0x8B, 8, 0], psb(), pass()].concat()).write("bare", pass());
    assert_eq!(fixture.out("pmu pt flow ring --raw long@0x1000 --count"), "2\n");
    assert_eq!(fixture.out("pmu pt flow bare --raw long@0x1000 --count --no-sync"), "2\n");
    fixture.refuses("pmu pt flow bare --raw long@0x1000", "has no PSB");
}

#[test]
fn bad_input_is_refused_with_its_name_and_the_cause() {
    let fixture = fixture();
    fixture.write("empty", []).write("cut", b"PERFILE2\x68");
    for (arguments, message) in [
        ("dump empty", "cannot read empty: it is empty"),
        ("dump absent", "cannot read absent: No such file"),
        ("dump .", "it is a directory"),
        ("dump cut", "cannot read cut: it is cut short"),
        ("dump trace --model skylake", "FAMILY/MODEL/STEPPING"),
        ("dump trace --model 6/256", "FAMILY/MODEL/STEPPING"),
        ("dump trace --mtc-freq 16", "from 0 to 15"),
        ("dump trace --cpu 1", "has no trace of cpu 1"),
        ("flow trace --filter 0x20-0x10", "two rising addresses"),
        ("flow trace --raw short", "as in code.bin@0x401000, not short"),
        ("flow trace --raw absent@0x10", "cannot read absent"),
        ("flow trace --raw /dev/zero@0x10", "not a regular file"),
        ("flow trace --elf short", "cannot read short: it is not a valid ELF file"),
        ("flow trace --threads 0", "1..=256"),
        ("calls trace -o trace", "trace is also an input"),
        ("calls trace --raw short@0x1000 -o short", "short is also an input"),
        ("dump trace --cpu skylake", "the processor is given with --model"),
    ] {
        fixture.refuses(&format!("pmu pt {arguments}"), message);
    }
}

#[test]
fn a_reader_that_has_had_enough_ends_it_quietly() {
    let fixture = fixture();
    long_loop(&fixture, 3_000_000);
    let mut command = fixture.command("pmu pt flow trace --raw loop@0x1000 -j 2");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
#[ignore = "needs script, of util-linux"]
fn a_terminal_shows_a_progress_bar_and_a_pipe_does_not() {
    let fixture = fixture();
    long_loop(&fixture, 3_000_000);
    let line = "pt flow trace --raw loop@0x1000 --count";
    let shown = fixture.out(&format!("TERM=xterm script -qe /dev/null -c 'pmu {line}'"));
    assert!(shown.contains(" MiB/2.94 MiB") && shown.ends_with("36006000\r\n"), "{shown:?}");
    assert_eq!(fixture.run(&format!("pmu {line}")).err, "");
}
