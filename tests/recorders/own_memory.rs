//! PEBS and Intel PT on a `Memory` of the caller's, as a guest's RAM would be.

use crate::trace_registers::{BASE, BRANCHES, CTL, ON, POINTERS, TOPA, USER};
use crate::{Registers, pebs, user};
use pmu_core::Ring;
use pmu_sim::{Address, Branch, Memory, Simulator, Unmapped, Warning};
use std::ops::Range;
use std::sync::{Arc, Mutex};

const RAM_BYTES: usize = 0x8000;
/// The linear address at which the RAM is mapped, as in Linux's direct map.
const DIRECT_MAP: u64 = 0xFFFF_8880_0000_0000;
const DS_AREA: u32 = 0x600;

#[derive(Clone)]
struct Ram(Arc<Mutex<Vec<u8>>>);

impl Ram {
    fn with_processor() -> (Self, Simulator) {
        let ram = Self(Arc::new(Mutex::new(vec![0; RAM_BYTES])));
        (ram.clone(), Simulator::with_memory(pmu_tests::machine("icelake"), ram))
    }

    fn offsets(address: Address, length: usize) -> Result<Range<usize>, Unmapped> {
        let (given, start) = match address {
            Address::Linear(linear) => (linear, linear.wrapping_sub(DIRECT_MAP)),
            Address::Physical(physical) => (physical, physical),
        };
        let end = start.saturating_add(length as u64);
        if end <= RAM_BYTES as u64 {
            Ok(start as usize..end as usize)
        } else {
            Err(Unmapped(given))
        }
    }

    fn set_words(&self, physical: u64, words: &[u64]) {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.write(Address::Physical(physical), &bytes).unwrap();
    }

    fn bytes<const N: usize>(&self, physical: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.read(Address::Physical(physical), &mut bytes).unwrap();
        bytes
    }

    fn word(&self, physical: u64) -> u64 {
        u64::from_le_bytes(self.bytes(physical))
    }
}

impl Memory for Ram {
    fn read(&self, address: Address, bytes: &mut [u8]) -> Result<(), Unmapped> {
        bytes.copy_from_slice(&self.0.lock().unwrap()[Self::offsets(address, bytes.len())?]);
        Ok(())
    }

    fn write(&self, address: Address, bytes: &[u8]) -> Result<(), Unmapped> {
        self.0.lock().unwrap()[Self::offsets(address, bytes.len())?].copy_from_slice(bytes);
        Ok(())
    }
}

/// Samples every tenth instruction of user code into a buffer at a linear address. The debug store is
/// at the start of the RAM.
fn start_pebs(ram: &Ram, cpu: &Simulator, buffer: u64) {
    let reload = 9u64.wrapping_neg();
    ram.set_words(0x20, &[buffer, buffer, buffer + 0x1000, buffer + 0x1000, reload]);
    cpu.set(&[(DS_AREA, DIRECT_MAP), (0x186, 0x41_00C0), (0xC1, reload), (pebs::ENABLE, 1)]);
}

#[test]
fn pebs_reads_its_debug_store_and_writes_its_records_at_linear_addresses() {
    const RECORD_BYTES: u64 = 32;
    let (ram, cpu) = Ram::with_processor();
    start_pebs(&ram, &cpu, DIRECT_MAP + 0x1000);
    cpu.run(35, Ring::User);
    assert_eq!(ram.word(0x28), DIRECT_MAP + 0x1000 + 3 * RECORD_BYTES);
    let ips = [0, 1, 2].map(|record| ram.word(0x1000 + record * RECORD_BYTES + 8));
    assert_eq!(ips, [9, 19, 29].map(|index| Simulator::USER_IP + 4 * index));
    assert_eq!(cpu.take_warnings(), []);
}

#[test]
fn a_trace_follows_its_topa_table_at_physical_addresses() {
    const END: u64 = 1;
    const TIP_BYTES: u64 = 3;
    let (ram, cpu) = Ram::with_processor();
    ram.set_words(0x1000, &[0x5000, 0x3000, 0x1000 | END]);
    cpu.set(&[(BASE, 0x1000), (CTL, USER | BRANCHES | TOPA | ON)]);
    cpu.repeat(user(0x1000).branch(Branch::IndirectJump, 0x1000), 6000 / TIP_BYTES);
    cpu.set(&[(CTL, USER | BRANCHES | TOPA)]);
    assert_eq!(ram.bytes(0x5000), [0x02, 0x82, 0x02, 0x82], "the first region starts with a PSB");
    assert_eq!(cpu.get(POINTERS) as u32 >> 7, 1, "the output has gone on to the second entry");
    assert!(ram.bytes::<16>(0x3000).windows(3).any(|tip| tip == [0x2D, 0x00, 0x10]));
    assert_eq!((ram.bytes(0x6000), cpu.take_warnings()), ([0; 0x2000], vec![]));
}

#[test]
fn the_built_in_memory_is_out_of_reach() {
    let (ram, cpu) = Ram::with_processor();
    let pinned = cpu.pin(0x1000);
    start_pebs(&ram, &cpu, pinned.linear());
    cpu.run(10, Ring::User);
    let warnings = cpu.take_warnings();
    let address_of = |warning: &Warning| match *warning {
        Warning::StrayAccess { address, .. } => Some(address),
        _ => None,
    };
    assert_eq!(warnings.iter().map(address_of).collect::<Vec<_>>(), [Some(pinned.linear())]);
    assert!(crate::words(&pinned).iter().all(|&word| word == 0));
}
