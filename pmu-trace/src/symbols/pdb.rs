//! The PDB file that has the names and source lines of a PE file.

use super::caught::caught;
use super::elf::Elf;
use super::table::{Symbol, Table};
use pdb_addr2line::{Context, ContextPdbData, TypeFormatterFlags, pdb};
use std::fs::File;
use std::path::{Path, PathBuf};

type Borrowing<'a> = Context<'a, 'static>;

self_cell::self_cell!(
    struct Parsed {
        owner: ContextPdbData<'static, 'static, File>,
        #[not_covariant]
        dependent: Borrowing,
    }
);

/// A function's name, and a file and a line.
pub(super) type Place = (String, Option<(String, u32)>);

pub(super) struct Pdb {
    pub(super) path: PathBuf,
    image_base: u64,
    parsed: Parsed,
}

impl Pdb {
    /// Looks where the linker wrote it, and beside the PE file. Only one with that file's GUID will do.
    pub(super) fn of(pe: &Elf) -> Option<Self> {
        let (recorded, image_base, id) =
            (pe.pdb_path.as_ref()?, pe.image_base?, pe.build_id.as_ref()?);
        let name = recorded.rsplit(['/', '\\']).next()?;
        // Cargo links in `deps`, and gives the copy beside the program the name of the crate.
        let of_crate = pe.path.file_stem()?.to_string_lossy().replace('-', "_") + ".pdb";
        let paths = [
            pe.path.with_file_name(name),
            pe.path.with_extension("pdb"),
            pe.path.with_file_name(of_crate),
            pe.path.with_file_name("deps").join(name),
            recorded.into(),
        ];
        paths
            .into_iter()
            .find_map(|path| Some(Self { parsed: caught(|| parse(&path, id))?, path, image_base }))
    }

    pub(super) fn symbols(&self) -> Table {
        let address = |relative: u32| self.image_base.wrapping_add(relative.into());
        let functions = caught(|| {
            self.parsed.with_dependent(|_, context| Some(Vec::from_iter(context.functions())))
        });
        let symbols = functions.into_iter().flatten().filter_map(|function| {
            // A public symbol has no size, and ends at the next.
            let addresses =
                address(function.start_rva)..address(function.end_rva.unwrap_or(u32::MAX));
            Some(Symbol::new(addresses, &function.name?, ""))
        });
        Table::new(symbols.collect())
    }

    /// The functions at an address, innermost first.
    pub(super) fn places(&self, address: u64) -> Vec<Place> {
        self.parsed.with_dependent(|_, context| {
            let relative = u32::try_from(address.wrapping_sub(self.image_base)).ok();
            let found =
                relative.and_then(|relative| caught(|| context.find_frames(relative).ok()?));
            let frames = found.into_iter().flat_map(|function| function.frames);
            let place = |frame: pdb_addr2line::Frame<'_>| {
                let source =
                    frame.file.map(|file| (file.replace('\\', "/"), frame.line.unwrap_or(0)));
                (frame.function.unwrap_or_default(), source)
            };
            frames.map(place).collect()
        })
    }
}

fn parse(path: &Path, id: &[u8]) -> Option<Parsed> {
    // A device or a pipe could block.
    let file = path.is_file().then(|| File::open(path).ok())??;
    let size = file.metadata().ok()?.len();
    let mut pdb = pdb::PDB::open(file).ok()?;
    if !id.starts_with(&pdb.pdb_information().ok()?.guid.to_bytes_le()) {
        return None;
    }
    // The crate reserves memory for as many records as the headers claim, and each takes at least 4 bytes.
    let records = pdb.type_information().ok()?.len() + pdb.id_information().ok()?.len();
    if records as u64 > size / 4 {
        return None;
    }
    let flags = TypeFormatterFlags::default() | TypeFormatterFlags::NO_ARGUMENTS;
    Parsed::try_new(ContextPdbData::try_from_pdb(pdb).ok()?, |data| {
        data.make_context_with_formatter_flags(flags)
    })
    .ok()
}
