//! The two things that a plugin cannot do: interrupt the CPU, and tell its privilege level.
//!
//! QEMU's main thread does both on request. The CPU waits in the plugin meanwhile, so an interrupt
//! comes at the same instruction on every run.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

const PATIENCE_MS: i32 = 60_000;
/// A write here is a message to every local APIC.
const BROADCAST: u32 = 0xFEEF_F000;
const NMI: u32 = 0x400;

pub(super) struct Control {
    /// QEMU's machine protocol, and its protocol for tests, which can write to memory.
    sockets: [UnixStream; 2],
    unread: [Vec<u8>; 2],
    /// Once QEMU is ending, its main thread waits for the CPU and answers nobody.
    is_ending: bool,
}

const QMP: usize = 0;
const QTEST: usize = 1;

impl Control {
    pub(super) fn new(mut qmp: UnixStream, qtest: UnixStream) -> Self {
        // If QEMU has gone already, the first request finds that out.
        _ = qmp.write_all(b"{\"execute\":\"qmp_capabilities\"}\n");
        Self { sockets: [qmp, qtest], unread: Default::default(), is_ending: false }
    }

    pub(super) fn privilege_level(&mut self) -> io::Result<u8> {
        let request =
            r#"{"execute":"human-monitor-command","arguments":{"command-line":"info registers"}}"#;
        self.ask(QMP, request, |line| line.split_once("CPL=")?.1.get(..1)?.parse().ok())
    }

    pub(super) fn send_nmi(&mut self) -> io::Result<()> {
        self.send_message(NMI)
    }

    pub(super) fn send_vector(&mut self, vector: u8) -> io::Result<()> {
        self.send_message(vector.into())
    }

    fn send_message(&mut self, data: u32) -> io::Result<()> {
        let request = format!("writel {BROADCAST:#x} {data:#x}");
        self.ask(QTEST, &request, |line| line.starts_with("OK").then_some(()))
    }

    /// Waits for the line in which `find` finds the answer. That is of no account if QEMU is ending.
    fn ask<T: Default>(
        &mut self,
        channel: usize,
        request: &str,
        find: impl Fn(&str) -> Option<T>,
    ) -> io::Result<T> {
        self.is_ending = self.is_ending
            || self.sockets[channel].write_all(format!("{request}\n").as_bytes()).is_err();
        let mut answer = None;
        while answer.is_none() && !self.is_ending {
            let ready = self.wait()?;
            let mut bytes = [0; 8192];
            let count = self.sockets[ready].read(&mut bytes).unwrap_or(0);
            self.is_ending = count == 0;
            let unread = &mut self.unread[ready];
            unread.extend(&bytes[..count]);
            let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
            for line in String::from_utf8_lossy(unread.drain(..whole).as_slice()).lines() {
                self.is_ending |= line.contains(r#""event": "SHUTDOWN""#);
                answer = answer.or_else(|| find(line).filter(|_| ready == channel));
            }
        }
        Ok(answer.unwrap_or_default())
    }

    /// Returns a channel that can be read.
    fn wait(&self) -> io::Result<usize> {
        let mut polled = self.sockets.each_ref().map(|socket| libc::pollfd {
            fd: socket.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        });
        loop {
            // SAFETY: the array has so many entries.
            match unsafe { libc::poll(polled.as_mut_ptr(), polled.len() as _, PATIENCE_MS) } {
                0 => return Err(io::Error::other("it has not answered for a minute")),
                1.. => return Ok(if polled[QMP].revents != 0 { QMP } else { QTEST }),
                _ => match io::Error::last_os_error() {
                    error if error.kind() == io::ErrorKind::Interrupted => {}
                    error => return Err(error),
                },
            }
        }
    }
}
