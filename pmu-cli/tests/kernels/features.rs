//! PEBS, Intel PT, freeze-on-PMI and `frequency`, in a kernel on two CPUs that has only the driver in it.
//! What it prints is compared with what its code must do.

use super::{Booted, has_x2apic};

/// As in the kernel.
const PERIOD: u64 = 2003;
const WORDS: u64 = 16_384;
const NUMBERS: u64 = 800;
/// The offsets of the three instructions in the loop of `fill`.
const LOOP: [u64; 3] = [5, 10, 13];

/// The lines of one CPU.
struct Cpu<'a> {
    booted: &'a Booted,
    number: u64,
    console: &'a str,
}

impl Cpu<'_> {
    /// What follows `start`, in each line that has it.
    fn lines(&self, start: &str) -> Vec<&str> {
        let start = format!("CPU {}: {start}", self.number);
        self.console.lines().filter_map(|line| line.strip_prefix(&start)).collect()
    }

    /// The numbers in each of those lines.
    fn rows<const N: usize>(&self, start: &str) -> Vec<[u64; N]> {
        let number = |word: &str| match word.strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16).ok(),
            None => word.parse().ok(),
        };
        let row = |line: &str| Vec::from_iter(line.split([' ', ',']).filter_map(number));
        self.lines(start).into_iter().map(|line| row(line).try_into().expect(line)).collect()
    }

    #[track_caller]
    fn row<const N: usize>(&self, start: &str) -> [u64; N] {
        let [row] = self.rows(start)[..] else { panic!("`{start}` in:\n{}", self.console) };
        row
    }

    fn address_of(&self, symbol: &str) -> u64 {
        let line = self.booted.run(&format!("nm \"$ELF\" | grep ' {symbol}$'"));
        u64::from_str_radix(&line[..16], 16).unwrap()
    }

    /// A sample's address and RSI say how many instructions of the loop have run. The event has a counter
    /// with PDist, so one period lies between two samples.
    fn check_precise_instructions(&self) {
        let (fill, samples) = (self.address_of("fill"), self.rows("instruction at"));
        assert_eq!(self.row("instructions:"), [3 * WORDS / PERIOD, 0, 0]);
        assert_eq!(samples.len() as u64, 3 * WORDS / PERIOD);
        let position = |[ip, rsi]: [u64; 2]| {
            let index = LOOP.iter().position(|offset| fill + offset == ip).expect(self.console);
            // RSI is as the instruction has left it, and the second one lowers it.
            3 * (WORDS - rsi - u64::from(index > 0)) + index as u64
        };
        let positions = Vec::from_iter(samples.into_iter().map(position));
        assert!(positions.array_windows().all(|[a, b]| b - a == PERIOD), "{positions:?}");
    }

    /// Each sample is of the loop's store, to the word of this CPU's array that RSI names.
    fn check_precise_stores(&self) {
        let (store, samples) = (self.address_of("fill") + LOOP[0], self.rows("store at"));
        let array = self.address_of("ARRAYS") + 8 * WORDS * self.number;
        assert_eq!(self.row("stores:"), [WORDS / PERIOD, 0, 0]);
        assert_eq!(samples.len() as u64, WORDS / PERIOD);
        for &[ip, rsi, address] in &samples {
            assert_eq!((ip, address), (store, array + 8 * (rsi - 1)));
        }
        assert!(samples.array_windows().all(|[a, b]| a[1] - b[1] == PERIOD), "{samples:?}");
    }

    /// The trace decodes to the very instructions that `collatz` runs for this CPU's numbers.
    fn check_trace(&self) {
        let mut offsets = Vec::new();
        for mut number in (1..=NUMBERS).map(|it| self.number * NUMBERS + it) {
            while number != 1 {
                let is_odd = number % 2 == 1;
                offsets.extend(if is_odd { &[0, 3, 5, 7, 12, 15][..] } else { &[0, 3, 5] });
                number = if is_odd { 3 * number + 1 } else { number / 2 };
            }
            offsets.extend([0, 3, 17]);
        }

        let hex = self.lines("packets ").concat();
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let packets = Vec::from_iter((0..hex.len()).step_by(2).map(byte));
        // It has gone round the buffer, with a PMI after each quarter.
        assert!(packets.len() > 16 << 10);
        assert_eq!(self.row("trace:"), [0, packets.len() as u64 / 4096]);
        self.booted.fixture.write("trace.pt", packets);
        let flow = self.booted.run("pmu pt flow trace.pt --elf \"$ELF\"");
        assert_eq!(flow.lines().find(|line| line.starts_with("[error")), None);
        let collatz = self.address_of("collatz");
        let decoded = flow.lines().filter_map(|line| u64::from_str_radix(line, 16).ok());
        let decoded = Vec::from_iter(decoded.map(|ip| ip.wrapping_sub(collatz)));
        let first_wrong = decoded.iter().zip(&offsets).position(|(a, b)| a != b);
        assert_eq!((first_wrong, decoded.len()), (None, offsets.len()));
    }

    /// Without the freeze, a counter also counts the skid and the way into the handler.
    fn check_freeze(&self) {
        let [samples, least, most] = self.row("freeze NotRequested:");
        assert!(samples >= 5 && 0 < least && least < most, "{}", self.console);
        let [samples, least, most] = self.row("freeze Streamlined:");
        assert!(samples >= 5 && (least, most) == (0, 0), "{}", self.console);
    }
}

#[test]
#[ignore = "needs qemu-system-x86_64 and binutils"]
fn two_cpus_get_exact_samples_traces_and_freezes_and_a_frequency_is_kept() {
    for preset in std::env::var("PMU_GUEST_CPUS").unwrap_or("icelake".into()).split_whitespace() {
        let booted = Booted::new("features", &format!("cpu={preset} x2apic"));
        assert_eq!(
            booted.run("nm -C \"$ELF\" | grep -o 'pmu_core\\|pmu_sim' | sort -u"),
            "pmu_core\n"
        );
        let console = &booted.run("cat serial.log");
        let mode = if has_x2apic() { "by x2APIC" } else { "by xAPIC" };
        assert_eq!(console.matches(mode).count(), 2, "{console}");
        let cpus = [0, 1].map(|number| Cpu { booted: &booted, number, console });
        for cpu in &cpus {
            cpu.check_precise_instructions();
            cpu.check_precise_stores();
            cpu.check_trace();
            cpu.check_freeze();
        }
        // The time-stamp counter runs at 1 GHz.
        let [ticks] = cpus[0].row("at 4000 Hz:");
        assert!(ticks.abs_diff(250_000) < 2500, "{preset}: {ticks} ticks between samples");
    }
}
