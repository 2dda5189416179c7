//! The two things that a plugin cannot do: interrupt the CPU, and tell its privilege level.
//!
//! QEMU's main thread does both on request. The CPU waits in the plugin meanwhile, so an interrupt
//! comes at the same instruction on every run.

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use serde_json::{Value, json};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

const TIMEOUT_MS: u16 = 60_000;
/// A write here is a message to every local APIC.
const BROADCAST: u32 = 0xFEEF_F000;
const NMI: u32 = 0x400;

pub(super) struct Control {
    /// The sockets for QMP, QEMU's control protocol, and for qtest, which can write to memory.
    sockets: [UnixStream; 2],
    unread: [Vec<u8>; 2],
    /// Once QEMU is ending, its main thread waits for the CPU and answers nobody.
    is_ending: bool,
}

const QMP: usize = 0;
const QTEST: usize = 1;

/// A line that QEMU has sent.
struct Line<'a> {
    text: &'a str,
    /// Its JSON if it came by QMP, and otherwise null.
    qmp: Value,
}

impl Control {
    pub(super) fn new(mut qmp: UnixStream, qtest: UnixStream) -> Self {
        // If QEMU has gone already, the first request finds that out.
        _ = qmp.write_all(format!("{}\n", json!({ "execute": "qmp_capabilities" })).as_bytes());
        Self { sockets: [qmp, qtest], unread: Default::default(), is_ending: false }
    }

    pub(super) fn privilege_level(&mut self, cpu: u32) -> io::Result<u8> {
        let request = json!({
            "execute": "human-monitor-command",
            "arguments": { "command-line": "info registers", "cpu-index": cpu },
        });
        self.ask(QMP, &request.to_string(), |reply| {
            reply.qmp["return"].as_str()?.split_once("CPL=")?.1.get(..1)?.parse().ok()
        })
    }

    pub(super) fn send_nmi(&mut self) -> io::Result<()> {
        self.send_message(NMI)
    }

    pub(super) fn send_vector(&mut self, vector: u8) -> io::Result<()> {
        self.send_message(vector.into())
    }

    fn send_message(&mut self, data: u32) -> io::Result<()> {
        let request = format!("writel {BROADCAST:#x} {data:#x}");
        self.ask(QTEST, &request, |reply| reply.text.starts_with("OK").then_some(()))
    }

    /// Sends a request, and waits for the line in which `find` finds the answer. If QEMU is ending,
    /// nothing depends on the answer any more, and the default value stands for it.
    fn ask<T: Default>(
        &mut self,
        channel: usize,
        request: &str,
        find: impl Fn(&Line<'_>) -> Option<T>,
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
            for text in String::from_utf8_lossy(unread.drain(..whole).as_slice()).lines() {
                let qmp = if ready == QMP { text.parse().unwrap_or_default() } else { Value::Null };
                self.is_ending |= qmp["event"] == "SHUTDOWN";
                if ready == channel && answer.is_none() {
                    answer = find(&Line { text, qmp });
                }
            }
        }
        Ok(answer.unwrap_or_default())
    }

    /// Returns a channel that can be read.
    fn wait(&self) -> io::Result<usize> {
        let mut polled =
            self.sockets.each_ref().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN));
        loop {
            match poll(&mut polled, TIMEOUT_MS) {
                Ok(0) => return Err(io::Error::other("it has not answered for a minute")),
                Ok(_) => return Ok(if polled[QMP].any() == Some(false) { QTEST } else { QMP }),
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}
