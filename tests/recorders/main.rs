//! The simulator's LBR, PEBS and Intel PT through their registers, with no driver.

mod abuse;
mod allocation;
mod allocator;
mod batches;
mod lbr;
mod libipt;
mod own_memory;
mod pebs;
mod pebs_records;
mod program;
mod trace_flow;
mod trace_output;
mod trace_registers;

use pmu_core::{PinnedMemory, Ring};
use pmu_sim::{Instruction, Machine, Simulator};
use std::sync::atomic::Ordering::Relaxed;

const STATUS: u32 = 0x38E;
const DEBUGCTL: u32 = 0x1D9;
const UNMASKED_NMI: (u32, u64) = (0x834, 0x400);

/// Register accesses that must succeed.
trait Registers {
    fn get(&self, address: u32) -> u64;
    fn set(&self, writes: &[(u32, u64)]);
    /// Why a write faults, which it must.
    fn refusal(&self, address: u32, value: u64) -> String;
}

impl Registers for Simulator {
    #[track_caller]
    fn get(&self, address: u32) -> u64 {
        self.read_msr(address).unwrap()
    }

    #[track_caller]
    fn set(&self, writes: &[(u32, u64)]) {
        for &(address, value) in writes {
            self.write_msr(address, value).unwrap();
        }
    }

    #[track_caller]
    fn refusal(&self, address: u32, value: u64) -> String {
        self.write_msr(address, value).unwrap_err().to_string()
    }
}

fn simulator(preset: &str) -> Simulator {
    Simulator::new(pmu_tests::machine(preset))
}

/// A preset with other bits of IA32_PERF_CAPABILITIES under `mask`.
fn with_capabilities(preset: &str, mask: u64, bits: u64) -> Machine {
    pmu_tests::machine(preset).with_perf_capabilities(simulator(preset).get(0x345) & !mask | bits)
}

fn user(ip: u64) -> Instruction {
    Instruction::at(ip, Ring::User)
}

fn words(memory: &PinnedMemory) -> Vec<u64> {
    pmu_tests::contents(memory).iter().map(|word| word.load(Relaxed)).collect()
}

fn bytes(memory: &PinnedMemory) -> Vec<u8> {
    words(memory).into_iter().flat_map(u64::to_le_bytes).collect()
}

fn fill(memory: &PinnedMemory, first: usize, values: &[u64]) {
    pmu_tests::contents(memory)[first..]
        .iter()
        .zip(values)
        .for_each(|(word, &value)| word.store(value, Relaxed));
}
