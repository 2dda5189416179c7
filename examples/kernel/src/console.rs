//! The first serial port.

use core::fmt;
use spin::mutex::SpinMutex;

const DATA: u16 = 0x3F8;
const LINE_CONTROL: u16 = DATA + 3;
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

/// Sets a real port to 115,200 baud, 8 bits and no parity, and says whether there is one. QEMU's
/// works without this.
pub fn configure() -> bool {
    const DIVISOR_LATCH: u8 = 0x80;
    const EIGHT_BITS: u8 = 3;
    let settings =
        [(LINE_CONTROL, DIVISOR_LATCH), (DATA, 1), (DATA + 1, 0), (LINE_CONTROL, EIGHT_BITS)];
    // SAFETY: these ports are the serial controller's, or nothing.
    unsafe {
        settings.into_iter().for_each(|(port, value)| x86::io::outb(port, value));
        x86::io::inb(LINE_CONTROL) == EIGHT_BITS
    }
}

/// Whether the port can take a byte without a wait.
pub fn is_ready() -> bool {
    // SAFETY: the port is the serial controller's.
    unsafe { x86::io::inb(LINE_STATUS) & READY_TO_SEND != 0 }
}

/// Writes to the serial port, and takes no lock.
pub fn write(bytes: &[u8]) {
    for &byte in bytes {
        while !is_ready() {}
        // SAFETY: the port is the serial controller's.
        unsafe { x86::io::outb(DATA, byte) };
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
