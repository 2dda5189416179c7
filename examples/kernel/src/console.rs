//! The first serial port.

use core::fmt;
use spin::mutex::SpinMutex;

const DATA: u16 = 0x3F8;
const LINE_STATUS: u16 = DATA + 5;
const READY_TO_SEND: u8 = 1 << 5;

/// The console, for one line at a time.
pub static CONSOLE: SpinMutex<Console> = SpinMutex::new(Console);

/// Writes to the serial port.
pub struct Console;

impl fmt::Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        write(text.as_bytes());
        Ok(())
    }
}

/// Writes to the serial port, and takes no lock.
pub fn write(bytes: &[u8]) {
    for &byte in bytes {
        // SAFETY: these ports are the serial controller's.
        unsafe {
            while x86::io::inb(LINE_STATUS) & READY_TO_SEND == 0 {}
            x86::io::outb(DATA, byte);
        }
    }
}

/// Prints a line on the serial port.
#[macro_export]
macro_rules! println {
    ($($arguments:tt)*) => {{
        use core::fmt::Write;
        _ = writeln!($crate::console::CONSOLE.lock(), $($arguments)*);
    }};
}
