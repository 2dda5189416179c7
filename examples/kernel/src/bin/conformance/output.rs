//! The report's way out: the first serial port and the screen, whichever there are.

use crate::clock;
use crate::screen::Screen;
use core::fmt;
use core::time::Duration;
use kernel::{console, cpus};
use spin::mutex::SpinMutex;

/// A USB keyboard would need a driver, so pages turn by themselves.
const TIME_FOR_A_PAGE: Duration = Duration::from_secs(15);

struct Devices {
    has_serial_port: bool,
    screen: Option<Screen>,
}

static DEVICES: SpinMutex<Devices> =
    SpinMutex::new(Devices { has_serial_port: false, screen: None });

pub fn start(screen: Option<Screen>) {
    *DEVICES.lock() = Devices { has_serial_port: console::configure(), screen };
}

/// # Safety
/// Nobody is in the middle of writing, or will go on with that.
pub unsafe fn unlock() {
    // SAFETY: the caller says so.
    unsafe { DEVICES.force_unlock() }
}

/// Adds text to the report.
pub struct Output;

impl fmt::Write for Output {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let Devices { has_serial_port, screen } = &mut *DEVICES.lock();
        screen.iter_mut().for_each(|screen| screen.append(text));
        for byte in text.replace('\n', "\r\n").bytes() {
            // A port that takes nothing is given up.
            *has_serial_port =
                *has_serial_port && clock::wait(Duration::from_secs(2), &console::is_ready);
            if *has_serial_port {
                console::write(&[byte]);
            }
        }
        Ok(())
    }
}

/// Shows each page of the report in turn, until the machine is switched off.
pub fn show(verdict: &str) -> ! {
    let Some(mut screen) = DEVICES.lock().screen.take() else { cpus::halt() };
    loop {
        for page in 0..screen.pages() {
            screen.show(page, verdict);
            clock::wait(TIME_FOR_A_PAGE, &|| false);
        }
    }
}
