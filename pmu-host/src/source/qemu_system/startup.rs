//! Putting the monitor under each CPU that starts: the first at a reset, and any other at a start-up IPI.
//!
//! The plugin reports the CPU's first block, and the CPU is sent an SMI, through which it is taken over. A
//! CPU's first SMI uses the guest's memory, so that is borrowed until the CPU has reached the monitor.

use super::inspector::Machine;
use pmu_qemu::system::monitor::layout::{HOME, smm};
use pmu_qemu::system::monitor::{Monitor, MonitorCpu, SavedState};
use pmu_sim::Address;
use std::collections::BTreeMap;
use std::io;

/// The device and the function of the PCI device that holds the monitor. Firmware and kernels look no
/// further at a device that has no function 0.
pub(super) const MONITOR_SLOT: [u8; 2] = [0x1E, 7];
/// Registers in its configuration space.
const IDENTITY: u8 = 0;
const COMMAND: u8 = 4;
const REGISTER_BAR: u8 = 0x10;
const MEMORY_BAR: u8 = 0x18;
const IVSHMEM: u32 = 0x1110_1AF4;
const MEMORY_ENABLED: u32 = 2;
/// Where a TPM has its first register. A PC with none reads all ones there, but QEMU reads 0. OVMF then
/// polls for 750 ms, which under `-icount` takes minutes.
const TPM: u32 = 0xFED4_0000;

const HANDLER: Address = Address::Physical(smm::FIRST_BASE + smm::ENTRY);
const STATE: Address = Address::Physical(smm::FIRST_BASE + smm::STATE);
pub(super) const RESET_VECTOR: u64 = 0xFFFF_FFF0;

#[derive(Default)]
pub(super) struct Startup {
    /// The APIC id of each CPU that has been sent an SMI since the reset.
    apic_ids: BTreeMap<u32, u32>,
    /// The CPUs that are in their first SMI or just out of it. Each has its state here if another CPU has
    /// needed the memory.
    borrowers: BTreeMap<u32, Option<SavedState>>,
    /// The borrower whose state is in the memory, or is about to be.
    last_borrower: Option<u32>,
    /// What the guest had where the handler and the state are.
    displaced: Option<([u8; smm::HANDLER.len()], SavedState)>,
}

/// Maps the monitor's memory, unless that has been done since the machine was last reset. Returns whether
/// it did.
pub(super) fn map_monitor(machine: &mut Machine) -> io::Result<bool> {
    let control = &mut machine.control;
    if control.read_config(MONITOR_SLOT, IDENTITY)? != IVSHMEM && !control.is_ending() {
        return Err(io::Error::other("the monitor's device is not on its first PCI bus"));
    }
    let is_reset = control.read_config(MONITOR_SLOT, COMMAND)? & MEMORY_ENABLED == 0;
    control.write_config(MONITOR_SLOT, MEMORY_BAR, HOME as u32)?;
    // The device's first register keeps what is written, and has no effect. A real TPM would hide it.
    control.write_config(MONITOR_SLOT, REGISTER_BAR, TPM)?;
    control.write_config(MONITOR_SLOT, COMMAND, MEMORY_ENABLED)?;
    control.write_register(TPM, u32::MAX)?;
    Ok(is_reset)
}

impl Startup {
    /// Makes a CPU exit after the block that it is in.
    pub(super) fn kick(&self, cpu: u32, machine: &mut Machine) -> io::Result<()> {
        machine.control.send_msi(MonitorCpu::kick(self.apic_id(cpu)))
    }

    fn apic_id(&self, cpu: u32) -> u32 {
        self.apic_ids.get(&cpu).copied().unwrap_or(cpu)
    }

    /// The CPU is in its first block, and so may be outside the monitor.
    pub(super) fn begin(&mut self, cpu: u32, machine: &mut Machine) -> io::Result<()> {
        if let std::collections::btree_map::Entry::Vacant(entry) = self.apic_ids.entry(cpu) {
            entry.insert(machine.control.apic_id(cpu)?);
            if self.displaced.is_none() {
                let mut handler = [0; _];
                in_ram(machine.read(HANDLER, &mut handler))?;
                self.displaced = Some((handler, read_state(machine)?));
                in_ram(machine.write(HANDLER, &smm::HANDLER))?;
            }
            self.set_last_state_aside(machine)?;
            in_ram(machine.write(STATE, &SavedState::BLANK.0))?;
            self.borrowers.insert(cpu, None);
            self.last_borrower = Some(cpu);
        }
        self.kick(cpu, machine)
    }

    /// The CPU is about to run RSM.
    pub(super) fn leave_smm(
        &mut self,
        cpu: u32,
        monitor: &Monitor,
        machine: &mut Machine,
    ) -> io::Result<()> {
        let (own, apic_id) = (monitor.cpu(cpu), self.apic_id(cpu));
        if self.borrowers.contains_key(&cpu) {
            self.set_last_state_aside(machine)?;
            let set_aside = self.borrowers.insert(cpu, None).flatten();
            let mut state = set_aside.map_or_else(|| read_state(machine), Ok)?;
            own.take_over(&mut state, apic_id);
            return in_ram(machine.write(STATE, &state.0));
        }
        let mut state = own.saved_state();
        if state.is_new() {
            own.take_over(&mut state, apic_id);
            own.set_saved_state(&state);
        }
        Ok(())
    }

    /// The CPU has reached the monitor, so it needs the guest's memory no more.
    pub(super) fn finish(&mut self, cpu: u32, machine: &mut Machine) -> io::Result<()> {
        self.borrowers.remove(&cpu);
        if let Some((handler, state)) = self.displaced.take_if(|_| self.borrowers.is_empty()) {
            in_ram(machine.write(HANDLER, &handler))?;
            in_ram(machine.write(STATE, &state.0))?;
        }
        Ok(())
    }

    /// QEMU turns to the next CPU after each SMI, so several that start together share the memory.
    fn set_last_state_aside(&mut self, machine: &mut Machine) -> io::Result<()> {
        if let Some(place) = self.last_borrower.take().and_then(|cpu| self.borrowers.get_mut(&cpu))
        {
            *place = Some(read_state(machine)?).filter(SavedState::is_new);
        }
        Ok(())
    }
}

fn read_state(machine: &mut Machine) -> io::Result<SavedState> {
    let mut state = SavedState::BLANK;
    in_ram(machine.read(STATE, &mut state.0)).map(|()| state)
}

fn in_ram(result: io::Result<Result<(), pmu_sim::Unmapped>>) -> io::Result<()> {
    result?.map_err(io::Error::other)
}
