//! The plugin's end of the socket.

use crate::qemu::fail;
use crate::system::wire::{Message, Reply};
use std::io::Write;
use std::os::unix::net::UnixStream;

/// So much is gathered before it is sent.
const BATCH: usize = 64 << 10;
const HOST_IS_GONE: &str = "the simulator has gone";

pub(super) struct Link {
    socket: UnixStream,
    unsent: Vec<u8>,
}

impl Link {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket, unsent: Vec::new() }
    }

    #[inline]
    pub(super) fn tell(&mut self, message: Message<'_>) {
        message.append_to(&mut self.unsent);
        if self.unsent.len() >= BATCH {
            self.flush();
        }
    }

    /// The guest's time stands still meanwhile.
    pub(super) fn ask(&mut self, message: Message<'_>) -> Reply {
        message.append_to(&mut self.unsent);
        self.flush();
        Reply::read_from(&self.socket).unwrap_or_else(|_| fail(HOST_IS_GONE))
    }

    #[cold]
    pub(super) fn flush(&mut self) {
        self.socket.write_all(&self.unsent).unwrap_or_else(|_| fail(HOST_IS_GONE));
        self.unsent.clear();
    }
}
