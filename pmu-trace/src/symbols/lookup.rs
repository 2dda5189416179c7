//! Finds what is at an address, and remembers the answer and what was wrong with it.

use super::functions::Key;
use super::image::{Image, Kind, Layout};
use super::spaces::Region;
use super::{Elf, Frame, ImageKey, Location, NameProblem, Symbolizer};
use std::path::PathBuf;
use std::sync::Arc;

/// How many recent answers are kept, to spare the search through a process's mappings.
const RECENT: usize = 1 << 14;

impl Symbolizer {
    /// The position in `locations` of what is at an address of a process.
    pub(crate) fn index_of(&mut self, pid: u32, address: u64) -> u32 {
        self.recent.resize(RECENT, None);
        let key = (self.spaces.version(pid), address);
        let slot = (address ^ address >> 14 ^ key.0.0.wrapping_mul(0x9E37)) as usize % RECENT;
        match self.recent[slot] {
            Some((recent, index)) if recent == key => index,
            _ => {
                let index = self.find(self.spaces.region(pid, address), address);
                self.recent[slot] = Some((key, index));
                index
            }
        }
    }

    fn find(&mut self, region: Option<Region>, address: u64) -> u32 {
        let linked = self.linked(region, address).ok().and_then(|(_, linked)| linked);
        let key = (region.map(|region| region.mapped), linked.unwrap_or(address));
        if let Some(&index) = self.indices.get(&key) {
            return index;
        }
        let found = self
            .linked(region, address)
            .ok()
            .zip(linked)
            .map(|((image, _), linked)| (image, linked));
        let mut inlined = found.map_or_else(Vec::new, |(image, linked)| image.frames(linked));
        let symbol = found.and_then(|(image, linked)| image.symbols.at(linked));
        let is_named = symbol.is_some_and(|symbol| !symbol.is_nameless)
            || symbol.is_none() && inlined.last().is_some_and(|(it, _)| !it.function.is_empty());
        let symbol = symbol.map(|symbol| (symbol.name().clone(), symbol.addresses.start));
        let offset = symbol.as_ref().map(|(_, start)| key.1 - start);

        self.note_problems(region, address, is_named);

        let outermost = inlined.pop();
        let source = outermost.as_ref().and_then(|(frame, _)| frame.source.clone());
        let outermost = outermost.filter(|(frame, _)| !frame.function.is_empty());
        let in_source =
            |name: &Arc<str>, origin| Key::Source { mapped: key.0, name: name.clone(), origin };
        let at = |address| Key::Address { mapped: key.0, address };
        let (function, id) = match (symbol, outermost) {
            (Some((name, start)), outermost) => {
                let in_source = outermost.map(|(_, origin)| in_source(&name, origin));
                (name, self.functions.id_of_symbol(at(start), in_source))
            }
            (None, Some((Frame { function, .. }, origin))) => {
                let id = self.functions.id(in_source(&function, origin));
                (function, id)
            }
            (None, None) => (format!("{:#x}", key.1).into(), self.functions.id(at(key.1))),
        };
        let (mut frames, mut ids) = (Vec::new(), Vec::new());
        for (frame, origin) in inlined {
            ids.push(self.functions.id(in_source(&frame.function, origin)));
            frames.push(frame);
        }
        frames.push(Frame { function: function.clone(), source });
        ids.push(id);
        let mapped = key.0.map(|index| &self.spaces.mapped[index as usize]);
        let index = self.locations.len() as u32;
        self.locations.push(Location {
            function,
            offset,
            file: mapped.map(|mapped| mapped.path.clone()),
            frames,
            ids,
            mapped: key.0,
            address: key.1,
        });
        self.indices.insert(key, index);
        index
    }

    fn note_problems(&mut self, region: Option<Region>, address: u64, is_named: bool) {
        let mapped = region.map(|region| self.spaces.mapped[region.mapped as usize].path.clone());
        let problems = match self.linked(region, address) {
            Ok((image, linked)) => [
                (!is_named && !linked.is_some_and(|linked| image.is_stub(linked)))
                    .then(|| (image.if_nameless, image.path.clone())),
                (!image.is_verified).then(|| (NameProblem::Unverified, image.path.clone())),
            ],
            Err(problem) => {
                [Some((problem, mapped.as_deref().map(PathBuf::from).unwrap_or_default())), None]
            }
        };
        self.problems.extend(problems.into_iter().flatten());
    }

    /// The image that names an address, and the address as the image has it, if it has.
    pub(super) fn linked(
        &mut self,
        region: Option<Region>,
        address: u64,
    ) -> Result<(&Image, Option<u64>), NameProblem> {
        let Self { spaces, loader, images, .. } = self;
        let Some(region) = region else {
            // A file that can run anywhere was not where it was linked, if anything was mapped.
            let is_there =
                |elf: &Elf| elf.is_fixed || spaces.mapped.iter().all(|it| it.kind == Kind::Guest);
            let given = loader.given.iter().position(|elf| is_there(elf) && elf.contains(address));
            let given = given.ok_or(NameProblem::Unmapped)?;
            let image = images
                .entry(ImageKey::Given(given))
                .or_insert_with(|| Ok(loader.at_linked_addresses(given)));
            return Ok((image.as_ref().map_err(|problem| *problem)?, Some(address)));
        };
        // Modules are in the list of the kernel's symbols, where they were in that one boot.
        let is_module = spaces.mapped[region.mapped as usize].kind == Kind::Module;
        let index = if is_module {
            spaces.kernel().ok_or(NameProblem::NoKernelSymbols)?
        } else {
            region.mapped
        };
        let mapped = &spaces.mapped[index as usize];
        let image = images.entry(ImageKey::Mapped(index)).or_insert_with(|| loader.load(mapped));
        let image = image.as_ref().map_err(|problem| *problem)?;
        let code_offset = mapped.code.as_ref().map_or(0, |code| code.offset);
        let linked = match &image.layout {
            Layout::File(elf) => elf.address_of(region.offset_of(address), code_offset),
            Layout::Slid(slide) if is_module && *slide != 0 => {
                return Err(NameProblem::NoKernelSymbols);
            }
            Layout::Slid(slide) => Some(address.wrapping_sub(*slide)),
        };
        Ok((image, linked))
    }
}
