//! A guest under EPT, and a bare processor with the same memory, for tests that do the same on both.

use crate::vm::*;
use pmu_core::vpmu::{Mode, Policy};
use pmu_core::{PinnedMemory, Vpmu};
use pmu_sim::vmx::Step;
use pmu_sim::{Instruction, Machine, Simulator};
use pmu_tests::{Rig, contents, machine};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) const PEBS_ENABLE: u32 = 0x3F1;
pub(crate) const DATA_CFG: u32 = 0x3F2;
pub(crate) const PEBS_BASE: u32 = 0x3F4;
pub(crate) const PEBS_INDEX: u32 = 0x3F5;
pub(crate) const OUTPUT_BASE: u32 = 0x560;
pub(crate) const OUTPUT_POINTERS: u32 = 0x561;
pub(crate) const TRACE_CTL: u32 = 0x570;
pub(crate) const TRACE_STATUS: u32 = 0x571;
pub(crate) const DS_AREA: u32 = 0x600;
pub(crate) const CFG_C0: u32 = 0x1903;

/// The guest-physical address of a guest's memory, and its size.
pub(crate) const RAM: u64 = 0x10_0000;
pub(crate) const RAM_BYTES: usize = 0x8000;
/// Offsets in it, after the debug store's table. The records have two pages, and the packets four.
pub(crate) const TOPA: u64 = 0x1000;
pub(crate) const RECORDS: u64 = 0x2000;
pub(crate) const PACKETS: u64 = 0x4000;

/// With adaptive PEBS of formats 4, 5 and 6, and with architectural PEBS on each kind of core.
pub(crate) const PRESETS: [&str; 5] =
    ["sapphirerapids", "graniterapids", "lunarlake-e", "pantherlake-p", "clearwaterforest"];
/// The counter for PEBS. It has no precise distribution, so it waits for an event after its overflow.
pub(crate) const PRECISE: u32 = 2;

pub(crate) struct EptVm<'a> {
    pub(crate) vm: Vm<'a>,
    pub(crate) ram: PinnedMemory,
}

impl<'a> EptVm<'a> {
    pub(crate) fn new(rig: &'a Rig, mode: Mode) -> Self {
        let (mut vm, ram) = (Vm::with(rig, Policy::NONE), rig.cpu.pin_for_guest(RAM_BYTES));
        vm.vcpu.enable_ept(&rig.cpu).unwrap();
        vm.vcpu.vmcs.map(RAM, &ram);
        vm.vcpu.vpmu = Vpmu::new(rig.pmu.extended_guest_policy(mode, vm.vcpu.controls).unwrap());
        Self { vm, ram }
    }

    /// The same guest on another machine, by its saved PMU and a copy of its memory.
    pub(crate) fn moved_to<'b>(&mut self, rig: &'b Rig) -> EptVm<'b> {
        let mut moved = EptVm::new(rig, Mode::Emulated);
        let saved = self.vm.vcpu.vpmu.save(&self.vm.rig.pmu).unwrap();
        moved.vm.vcpu.vpmu = Vpmu::restore(&rig.pmu, &saved).unwrap();
        moved
            .words()
            .iter()
            .zip(self.words())
            .for_each(|(to, from)| to.store(from.load(Relaxed), Relaxed));
        moved
    }
}

/// All that a guest under EPT can have.
pub(crate) fn offer(rig: &Rig) -> Policy {
    *EptVm::new(rig, Mode::Emulated).vm.vcpu.vpmu.policy()
}

/// A preset that states its widths: 46 bits of a physical address, and 57 of a linear one.
pub(crate) fn wide(preset: &str) -> Machine {
    machine(preset)
        .with_cpuid(7, 0, |leaf| leaf.ecx |= 1 << 16)
        .with_cpuid(0x8000_0000, 0, |leaf| leaf.eax = 0x8000_0008)
        .with_cpuid(0x8000_0008, 0, |leaf| leaf.eax = 57 << 8 | 46)
}

pub(crate) struct Bare {
    cpu: Simulator,
    ram: PinnedMemory,
}

impl Bare {
    pub(crate) fn new(preset: &str) -> Self {
        let cpu = Simulator::new(machine(preset));
        Self { ram: cpu.pin(RAM_BYTES), cpu }
    }
}

/// What a kernel can do with its processor.
pub(crate) trait Kernel {
    /// `None` for a fault.
    fn try_read(&mut self, msr: u32) -> Option<u64>;
    fn write(&mut self, msr: u32, value: u64);
    fn repeat(&mut self, instruction: Instruction, times: u64);
    fn words(&self) -> &'static [AtomicU64];
    /// The linear and the physical address of its memory.
    fn addresses(&self) -> (u64, u64);

    fn read(&mut self, msr: u32) -> u64 {
        self.try_read(msr).expect("the read faulted")
    }

    fn poke(&self, offset: u64, value: u64) {
        self.words()[offset as usize / 8].store(value, Relaxed);
    }

    fn bytes(&self, offset: u64, length: u64) -> Vec<u8> {
        let all = self.words().iter().flat_map(|word| word.load(Relaxed).to_le_bytes());
        all.skip(offset as usize).take(length as usize).collect()
    }

    fn is_architectural(&mut self) -> bool {
        self.read(0x345) >> 8 & 0xF == 0xF
    }

    /// Records every 131st branch with its registers, and interrupts once so many bytes are written.
    fn start_pebs(&mut self, threshold: u64, with_lbr: bool) {
        let ((linear, physical), reload) = (self.addresses(), (1 << 48) - 130);
        let adaptive = if self.is_architectural() {
            self.write(PEBS_BASE, (physical + RECORDS) | 1);
            self.write(PEBS_INDEX, threshold << 32 | 1 << 32);
            self.write(
                CFG_C0 + 4 * PRECISE,
                0b101 << 61 | (3 * u64::from(with_lbr)) << 40 | reload & 0xFFFF_FFFF,
            );
            0
        } else {
            for (field, offset) in (0x20..).step_by(8).zip([0, 0, 0x2000, threshold]) {
                self.poke(field, linear + RECORDS + offset);
            }
            self.poke(0x40 + 8 * u64::from(PRECISE), reload);
            self.write(DS_AREA, linear);
            self.write(DATA_CFG, if with_lbr { 31 << 24 | 0b1010 } else { 0b10 });
            self.write(PEBS_ENABLE, 1 << PRECISE);
            1 << 34
        };
        self.write(FULL_PMC0 + PRECISE, reload);
        self.write(SELECT0 + PRECISE, BRANCHES | adaptive);
    }

    /// The words of each record, with its time stamp as zero.
    fn records(&mut self) -> Vec<Vec<u64>> {
        let is_architectural = self.is_architectural();
        let filled = match is_architectural {
            true => self.read(PEBS_INDEX) & 0x7FF_FFF0,
            false => self.words()[5].load(Relaxed) - self.addresses().0 - RECORDS,
        };
        let mut rest = &self.words()[RECORDS as usize / 8..][..filled as usize / 8];
        Vec::from_iter(std::iter::from_fn(|| {
            let header = rest.first()?.load(Relaxed);
            let (size, time) =
                if is_architectural { (header & 0xFFFF, 4) } else { (header >> 48, 3) };
            let record = rest.split_off(..size as usize / 8).unwrap();
            let mut words = Vec::from_iter(record.iter().map(|word| word.load(Relaxed)));
            words[time] = 0;
            Some(words)
        }))
    }

    /// Traces both rings into four regions. The first has INT, and the last STOP.
    fn start_trace(&mut self) {
        let physical = self.addresses().1;
        for (entry, flags) in (0..).zip([1 << 2, 0, 0, 1 << 4]) {
            self.poke(TOPA + 8 * entry, (physical + PACKETS + 4096 * entry) | flags);
        }
        self.write(OUTPUT_BASE, physical + TOPA);
        self.write(OUTPUT_POINTERS, 0);
        self.write(TRACE_CTL, 0x250D);
    }

    fn stop_trace(&mut self) -> Vec<u8> {
        self.write(TRACE_CTL, 0x250C);
        let pointers = self.read(OUTPUT_POINTERS);
        self.bytes(PACKETS, (pointers >> 7 & 3) * 4096 + (pointers >> 32))
    }
}

impl Kernel for EptVm<'_> {
    fn try_read(&mut self, msr: u32) -> Option<u64> {
        self.vm.step(Step::Rdmsr(msr)).unwrap().ok()
    }

    fn write(&mut self, msr: u32, value: u64) {
        self.vm.write(msr, value);
    }

    fn repeat(&mut self, instruction: Instruction, times: u64) {
        self.vm.step(Step::Run(instruction, times));
    }

    fn words(&self) -> &'static [AtomicU64] {
        contents(&self.ram)
    }

    fn addresses(&self) -> (u64, u64) {
        (RAM, RAM)
    }
}

impl Kernel for Bare {
    fn try_read(&mut self, msr: u32) -> Option<u64> {
        self.cpu.read_msr(msr).ok()
    }

    fn write(&mut self, msr: u32, value: u64) {
        self.cpu.write_msr(msr, value).unwrap();
    }

    fn repeat(&mut self, instruction: Instruction, times: u64) {
        self.cpu.repeat(instruction, times);
    }

    fn words(&self) -> &'static [AtomicU64] {
        contents(&self.ram)
    }

    fn addresses(&self) -> (u64, u64) {
        (self.ram.linear(), self.ram.physical().0)
    }
}
