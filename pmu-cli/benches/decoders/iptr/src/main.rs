//! Times the iptr crates on one trace. Arguments and output are those of `../libipt.c`.

use iptr_decoder::packet_handler::packet_counter::PacketCounter;
use iptr_decoder::{DecodeOptions, decode};
use iptr_edge_analyzer::{ControlFlowTransitionKind, EdgeAnalyzer, HandleControlFlow, ReadMemory};
use std::convert::Infallible;
use std::time::Instant;
use std::{fs, io};

struct Memory(Vec<(u64, Vec<u8>)>);

impl ReadMemory for Memory {
    type Error = io::Error;

    fn at_decode_begin(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn read_memory<T>(
        &mut self,
        address: u64,
        size: usize,
        read: impl FnOnce(&[u8]) -> T,
    ) -> io::Result<T> {
        let found = self.0.iter().rev().find_map(|(start, bytes)| {
            bytes.get(address.checked_sub(*start)? as usize..).filter(|rest| !rest.is_empty())
        });
        let bytes = found.ok_or_else(|| io::Error::other(format!("no code at {address:#x}")))?;
        Ok(read(&bytes[..size.min(bytes.len())]))
    }
}

/// Counts blocks. For a cached stretch it is given only their number, which is the least work.
#[derive(Default)]
struct Blocks {
    total: u64,
    cached: u32,
}

impl HandleControlFlow for Blocks {
    type Error = Infallible;
    type CachedKey = u32;

    fn at_decode_begin(&mut self) -> Result<(), Infallible> {
        Ok(())
    }

    fn on_new_block(
        &mut self,
        _: u64,
        _: ControlFlowTransitionKind,
        cache: bool,
    ) -> Result<(), Infallible> {
        self.total += 1;
        self.cached += u32::from(cache);
        Ok(())
    }

    fn cache_prev_cached_key(&mut self, blocks: u32) -> Result<(), Infallible> {
        self.cached += blocks;
        Ok(())
    }

    fn take_cache(&mut self) -> Result<Option<u32>, Infallible> {
        Ok(Some(std::mem::take(&mut self.cached)))
    }

    fn clear_current_cache(&mut self) -> Result<(), Infallible> {
        self.cached = 0;
        Ok(())
    }

    fn on_reused_cache(&mut self, blocks: &u32, _: u64) -> Result<(), Infallible> {
        self.total += u64::from(*blocks);
        Ok(())
    }

    fn should_clear_all_cache(&mut self) -> Result<bool, Infallible> {
        Ok(false)
    }
}

fn section(line: &str) -> Option<(u64, Vec<u8>)> {
    let mut words = line.splitn(4, ' ');
    let mut number = || words.next()?.parse::<usize>().ok();
    let (address, length, offset) = (number()?, number()?, number()?);
    let file = fs::read(words.next()?).ok()?;
    Some((address as u64, file.get(offset..file.len().min(offset + length))?.to_vec()))
}

fn main() {
    let [_, work, trace, sections] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("expected WORK TRACE SECTIONS");
    };
    let trace = fs::read(trace).unwrap();
    let sections = fs::read_to_string(sections).unwrap();
    let memory = Memory(sections.lines().map(|line| section(line).expect(line)).collect());

    let start = Instant::now();
    let result = if work == "packets" {
        let mut counter = PacketCounter::new();
        decode(&trace, DecodeOptions::default(), &mut counter).unwrap();
        counter.packet_count() as u64
    } else {
        let mut analyzer = EdgeAnalyzer::new(Blocks::default(), memory);
        decode(&trace, DecodeOptions::default(), &mut analyzer).unwrap();
        analyzer.handler().total
    };
    println!("{} {result}", start.elapsed().as_secs_f64());
}
