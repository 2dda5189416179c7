//! What a plugin cannot do, and QEMU's main thread does on request: interrupt a CPU, show its registers,
//! say where memory is, and shorten the blocks.
//!
//! The CPUs wait in the plugin meanwhile, so an interrupt comes at the same instruction on every run.

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use serde_json::{Value, json};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

const TIMEOUT_MS: u16 = 60_000;
/// The ports of PCI's configuration space.
const CONFIG_ADDRESS: u16 = 0xCF8;
const CONFIG_DATA: u16 = 0xCFC;

pub(super) struct Control {
    /// The sockets for QMP, QEMU's control protocol, and for qtest, which can reach devices.
    sockets: [UnixStream; 2],
    unread: [Vec<u8>; 2],
    /// Once QEMU is ending, its main thread waits for the CPUs and answers nobody.
    is_ending: bool,
    /// The command that limits a block to one instruction. QEMU 8.1 renamed it.
    short_blocks_command: &'static str,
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
        let (sockets, unread) = ([qmp, qtest], Default::default());
        Self { sockets, unread, is_ending: false, short_blocks_command: "one-insn-per-tb" }
    }

    /// Whether QEMU is ending, so that nothing depends on an answer any more.
    pub(super) fn is_ending(&self) -> bool {
        self.is_ending
    }

    /// The output of `info registers`.
    pub(super) fn registers(&mut self, cpu: u32) -> io::Result<String> {
        self.command("info registers", cpu)
    }

    /// The same for each CPU, with its number.
    pub(super) fn registers_of_all(&mut self) -> io::Result<Vec<(u32, String)>> {
        let numbered = |part: &str| {
            let (number, registers) = part.split_once(char::is_whitespace)?;
            Some((number.parse().ok()?, registers.into()))
        };
        Ok(self.command("info registers -a", 0)?.split("CPU#").filter_map(numbered).collect())
    }

    /// Where QEMU keeps the RAM or the ROM at a physical address, if there is any.
    pub(super) fn host_address(&mut self, physical: u64) -> io::Result<Option<u64>> {
        let text = self.command(&format!("gpa2hva {physical:#x}"), 0)?;
        Ok(text.rsplit_once(" is 0x").and_then(|(_, it)| u64::from_str_radix(it.trim(), 16).ok()))
    }

    /// Limits each block to one instruction, or ends that. A CPU follows once it leaves the blocks that
    /// QEMU has chained together.
    pub(super) fn shorten_blocks(&mut self, are_short: bool) -> io::Result<()> {
        let argument = if are_short { "on" } else { "off" };
        loop {
            let complaint =
                self.command(&format!("{} {argument}", self.short_blocks_command), 0)?;
            if complaint.is_empty() {
                return Ok(());
            } else if std::mem::replace(&mut self.short_blocks_command, "singlestep")
                == "singlestep"
            {
                return Err(io::Error::other(complaint));
            }
        }
    }

    pub(super) fn apic_id(&mut self, cpu: u32) -> io::Result<u32> {
        let cpus = self.execute("query-cpus-fast", json!({}))?;
        let found = cpus.as_array().into_iter().flatten().find(|it| it["cpu-index"] == cpu);
        let Some(path) = found.map(|it| &it["qom-path"]) else { return Ok(cpu) };
        let id = self.execute("qom-get", json!({ "path": path, "property": "apic-id" }))?;
        Ok(id.as_u64().map_or(cpu, |id| id as u32))
    }

    /// Sends a message-signalled interrupt.
    pub(super) fn send_msi(&mut self, (address, data): (u32, u32)) -> io::Result<()> {
        self.write_register(address, data)
    }

    /// Writes a register of a device, at its physical address.
    pub(super) fn write_register(&mut self, address: u32, value: u32) -> io::Result<()> {
        self.test(&format!("writel {address:#x} {value:#x}")).map(drop)
    }

    /// Reads a register of a function on the first PCI bus. The guest must not be using the ports.
    pub(super) fn read_config(&mut self, slot: [u8; 2], register: u8) -> io::Result<u32> {
        self.select_config(slot, register)?;
        self.test(&format!("inl {CONFIG_DATA:#x}"))
    }

    pub(super) fn write_config(
        &mut self,
        slot: [u8; 2],
        register: u8,
        value: u32,
    ) -> io::Result<()> {
        self.select_config(slot, register)?;
        self.test(&format!("outl {CONFIG_DATA:#x} {value:#x}")).map(drop)
    }

    fn select_config(&mut self, [device, function]: [u8; 2], register: u8) -> io::Result<u32> {
        let address = u32::from_le_bytes([register, device << 3 | function, 0, 0x80]);
        self.test(&format!("outl {CONFIG_ADDRESS:#x} {address:#x}"))
    }

    /// Runs a command of qtest's, and gives the number in its answer, or 0.
    fn test(&mut self, request: &str) -> io::Result<u32> {
        self.ask(QTEST, request, |reply| {
            let rest = reply.text.strip_prefix("OK")?.trim_start_matches(" 0x");
            Some(u32::from_str_radix(rest, 16).unwrap_or(0))
        })
    }

    /// Runs a command of the human monitor's, and gives its output.
    fn command(&mut self, line: &str, cpu: u32) -> io::Result<String> {
        let arguments = json!({ "command-line": line, "cpu-index": cpu });
        Ok(self.execute("human-monitor-command", arguments)?.as_str().unwrap_or_default().into())
    }

    fn execute(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments, "id": 0 }).to_string();
        let mut reply =
            self.ask(QMP, &request, |line| line.qmp.get("id").map(|_| line.qmp.clone()))?;
        match reply["error"]["desc"].as_str() {
            Some(error) => Err(io::Error::other(format!("{command}: {error}"))),
            None => Ok(reply["return"].take()),
        }
    }

    /// Sends a request, and waits for the line in which `find` finds the answer. If QEMU is ending,
    /// the default value stands for the answer.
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
