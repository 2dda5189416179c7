//! Page sizes: the walk, and mappings that change while records wait.

use pmu_bare::PageTables;
use pmu_core::{DebugStore, Event, EventId, Ring};
use pmu_sim::{Instruction, Simulator};
use pmu_tests::{AddressSpace, Rig, machine};
use std::sync::Mutex;

const SIZES: [u64; 3] = [4 << 10, 2 << 20, 1 << 30];
const DATA: u64 = 0x7F00_4000_0000;
const PERIOD: u64 = 10;

fn size_in(space: &AddressSpace, levels: u32, address: u64) -> Option<u64> {
    PageTables::new(AddressSpace::CR3, levels == 5).page_size(address, |at| Some(space.read(at.0)))
}

#[test]
fn the_walk_finds_each_size_and_no_page_that_is_not_present() {
    for (levels, far) in [(4, 0xFFFF_8000_0000_0000), (5, 0x00FF_0000_0000_0000)] {
        for (size, address) in SIZES.into_iter().flat_map(|size| [(size, DATA), (size, far)]) {
            let mut space = AddressSpace::new(levels);
            space.map(address, size);
            let found = [0, size - 1, size].map(|offset| size_in(&space, levels, address + offset));
            assert_eq!(found, [Some(size), Some(size), None], "{levels} levels");
            space.unmap(address, size);
            assert_eq!(size_in(&space, levels, address), None, "{levels} levels");
        }
    }
}

#[test]
fn the_walk_refuses_what_the_processor_would() {
    let mut space = AddressSpace::new(4);
    space.map(DATA, 4096);
    assert_eq!(size_in(&space, 4, DATA | 1 << 48), None);
    space.map(DATA, 512 << 30);
    assert_eq!(size_in(&space, 4, DATA), None);
    assert_eq!(PageTables::new(AddressSpace::CR3, false).page_size(DATA, |_| None), None);
}

#[test]
fn the_walk_reads_each_entry_once_so_a_change_gives_the_old_answer_or_the_new() {
    for reads_before in 0..=4 {
        let mut space = AddressSpace::new(4);
        space.map(DATA, 4096);
        let mut read = Vec::new();
        let size = PageTables::new(AddressSpace::CR3, false).page_size(DATA, |at| {
            if read.len() == reads_before {
                space.map(DATA, 2 << 20);
            }
            assert!(!read.contains(&at));
            read.push(at);
            Some(space.read(at.0))
        });
        assert_eq!(size, Some(if reads_before <= 2 { 2 << 20 } else { 4096 }));
    }
}

struct Kernel {
    rig: Rig<2048>,
    store: DebugStore,
    space: &'static Mutex<AddressSpace>,
}

impl Kernel {
    /// Its code is on a page of 2 MiB.
    fn new(preset: &str) -> Self {
        let space: &Mutex<_> = Box::leak(Box::new(Mutex::new(AddressSpace::new(4))));
        space.lock().unwrap().map(Simulator::USER_IP, 2 << 20);
        let find = Box::leak(Box::new(move |address| size_in(&space.lock().unwrap(), 4, address)));
        let rig = Rig::sized(machine(preset), Rig::options().page_sizes(find));
        Self { store: rig.enable_pebs(64 << 10), rig, space }
    }

    fn sample_loads(&self) -> EventId {
        let loads = Event::raw(0x81D0).user_only().period(PERIOD);
        self.rig.open(loads.with_data_page_size().with_code_page_size())
    }

    /// Maps a page, takes so many samples in it, and unmaps it. Returns what has reached the ring.
    fn use_page(&self, address: u64, size: u64, samples: u64, has_hook: bool) -> Vec<(u64, u64)> {
        self.space.lock().unwrap().map(address, size);
        let load = Instruction::at(Simulator::USER_IP, Ring::User).load_from(address + size / 2);
        self.rig.cpu.repeat(load, samples * PERIOD);
        if has_hook {
            self.rig.pmu.before_unmap(self.store).unwrap();
        }
        self.space.lock().unwrap().unmap(address, size);
        self.sizes()
    }

    /// The size that each sample's address was mapped with, and the size in the sample.
    fn sizes(&self) -> Vec<(u64, u64)> {
        let sizes = self.rig.samples().into_iter().map(|sample| {
            assert_eq!(sample.code_page_size, 2 << 20);
            (sample.access.unwrap().address.unwrap() % (1 << 30) * 2, sample.data_page_size)
        });
        sizes.collect()
    }
}

#[test]
fn with_the_hook_every_size_is_right_under_large_pebs() {
    for preset in ["skylake", "icelake", "sapphirerapids", "goldmont"] {
        let kernel = Kernel::new(preset);
        kernel.rig.pmu.before_unmap(kernel.store).unwrap();
        let id = kernel.sample_loads();
        for (size, samples) in SIZES.repeat(4).into_iter().zip([700, 30, 1000, 450].repeat(3)) {
            assert_eq!(
                kernel.use_page(DATA, size, samples, true),
                vec![(size, size); samples as usize]
            );
        }
        let (totals, truth) = (kernel.rig.pmu.close(id).unwrap().samples, kernel.rig.cpu.truth());
        assert_eq!((totals.kept, totals.unknown_page_sizes), (6540, 0));
        assert!(truth.pmis > 0 && truth.pmis * 100 <= truth.records, "{preset}: {truth:?}");
    }
}

#[test]
fn without_the_hook_no_record_waits_for_its_address_to_be_mapped_anew() {
    let kernel = Kernel::new("icelake");
    kernel.sample_loads();
    for size in SIZES {
        assert_eq!(kernel.use_page(DATA, size, 40, false), [(size, size); 40]);
    }
}

#[test]
fn a_page_that_has_gone_behind_the_hooks_back_gives_0_and_is_counted() {
    let kernel = Kernel::new("icelake");
    kernel.rig.pmu.before_unmap(kernel.store).unwrap();
    let id = kernel.sample_loads();
    let mut sizes = Vec::new();
    for (index, size) in (0..).zip(SIZES.repeat(3)) {
        sizes.extend(kernel.use_page(DATA + (index << 30), size, 400, false));
    }
    let (totals, truth) = (kernel.rig.pmu.close(id).unwrap().samples, kernel.rig.cpu.truth());
    sizes.extend(kernel.sizes());
    let gone = sizes.iter().filter(|(_, found)| *found == 0).count();
    assert!(sizes.iter().all(|(mapped, found)| [*mapped, 0].contains(found)));
    assert!(sizes.len() == 3600 && (1..3600).contains(&gone), "{gone}");
    assert_eq!(totals.unknown_page_sizes, gone as u64);
    assert!(truth.pmis * 100 <= truth.records);
}

#[test]
fn with_nothing_waiting_the_hook_touches_no_register() {
    let kernel = Kernel::new("icelake");
    kernel.sample_loads();
    assert_eq!(kernel.rig.accesses(|| kernel.rig.pmu.before_unmap(kernel.store)), 0);
}

#[test]
fn a_sample_with_no_data_address_has_only_the_size_of_its_code() {
    let kernel = Kernel::new("icelake");
    kernel.space.lock().unwrap().map(0x0BAD_0BAD_0BA0, 4096);
    let event = Event::INSTRUCTIONS.period(100).with_code_page_size();
    let ids = [event, event.with_data_page_size()].map(|event| kernel.rig.open(event));
    kernel.rig.user(100);
    let sizes =
        kernel.rig.detailed().into_iter().map(|(it, _)| (it.data_page_size, it.code_page_size));
    assert!(sizes.eq([(0, 2 << 20); 2]));
    assert_eq!(ids.map(|id| kernel.rig.pmu.close(id).unwrap().samples.unknown_page_sizes), [0, 0]);
}
