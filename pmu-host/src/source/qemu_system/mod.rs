//! Whole machines under QEMU's system emulator, with a simulated PMU for each CPU.
//!
//! The plugin of `pmu-qemu` reports the guest's exits, and the blocks of code that it runs. The guest runs
//! ahead for as long as no PMI and no PEBS record can be due, and then waits for the simulator to catch up.
//!
//! | Module | Job |
//! |---|---|
//! | [`arguments`], [`image`], [`launch`] | Starting QEMU |
//! | [`control`], [`dump`], [`memory`], [`inspector`] | Asking QEMU for registers and memory |
//! | [`startup`] | Putting the monitor under each CPU that starts |
//! | [`blocks`], [`flow`] | Retiring what a CPU has run |
//! | [`pacing`] | Deciding how far it may run next |
//! | [`exits`] | Carrying out an instruction or delivering an event that has exited |
//! | [`server`] | Passing each of the plugin's messages to those |

mod arguments;
mod blocks;
mod control;
mod dump;
mod exits;
mod flow;
mod image;
mod inspector;
mod launch;
mod memory;
mod pacing;
mod server;
mod startup;

pub use arguments::Guest;

use crate::os::vm::{AccessLog, GuestError, Observer, Processors};
use launch::Launcher;
use server::Server;
use std::process::ExitStatus;

const UNUSED: &str = "the guest never accessed its PMU; if it did not boot, \
                      `-- -machine graphics=off` shows the firmware's messages";

impl Guest {
    /// Runs it until QEMU ends, with its serial console on standard input and output.
    pub fn run(
        &self,
        processors: &Processors,
        observer: Observer<'_>,
    ) -> Result<ExitStatus, GuestError> {
        processors.check()?;
        let arguments = self.arguments(processors)?;
        let launcher = Launcher::find()?;
        let (mut qemu, connection) = launcher.start(&arguments.words, processors)?;
        let mut log = AccessLog::new(observer);
        let has_loaded = Server::serve(connection, processors, &mut log)?;
        let status = qemu.wait()?;
        if !has_loaded {
            launcher.check_plugin(processors)?;
        } else if status.success() && self.kernel.is_none() && !log.has_accesses {
            log.note(UNUSED);
        }
        Ok(status)
    }
}
