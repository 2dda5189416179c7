//! The kinds of core of some processors, and what each calls its events.

use crate::code_names::cores_of;
use crate::event_file::{Definition, EventFile};
use crate::mapfile::Mapfile;
use crate::{Error, search};
use pmu_core::builtin::{self, Builtin, Kind};
use pmu_core::{Capabilities, Cpuid, Encoding, Enumeration, Signature};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// One kind of core of one model.
pub(crate) struct Core {
    pub(crate) signature: Signature,
    pub(crate) file: Option<Arc<EventFile>>,
    /// Enough of what it offers to choose among a built-in event's encodings.
    pub(crate) stand_in: Capabilities,
}

#[derive(Default)]
pub(crate) struct Cores {
    pub(crate) all: Vec<Core>,
    /// Every file that was read.
    pub(crate) inputs: Vec<PathBuf>,
}

impl Cores {
    /// Reads the files of every core of the `wanted` models, if there is a directory.
    pub(crate) fn load(wanted: &[Signature], directory: Option<&Path>) -> Result<Self, Error> {
        let mut cores = Self::default();
        if let Some(mapfile) = directory.map(Mapfile::read).transpose()? {
            cores.inputs.push(mapfile.path.clone());
            for row in &mapfile.rows {
                let overlaps = |other: &Signature| {
                    is_same_model(other, &row.signature)
                        && other.steppings & row.signature.steppings != 0
                };
                if wanted.iter().any(overlaps) {
                    let file = cores.file(mapfile.locate(row)?)?;
                    cores.add(row.signature, Some(file));
                }
            }
        }
        for signature in wanted {
            let model = Signature::new(signature.family, signature.model);
            let kinds = match cores_of(model.family, model.model) {
                Some([]) => vec![None],
                Some(kinds) => kinds.iter().copied().map(Some).collect(),
                None => vec![signature.core],
            };
            for kind in kinds {
                let is_it = |other: &&Signature| {
                    is_same_model(other, &model) && (other.core.is_none() || other.core == kind)
                };
                let present = cores.all.iter().map(|core| &core.signature).filter(is_it);
                if present.fold(signature.steppings, |left, other| left & !other.steppings) != 0 {
                    cores.add(kind.map_or(model, |(kind, native)| model.core(kind, native)), None);
                }
            }
        }
        Ok(cores)
    }

    fn add(&mut self, signature: Signature, file: Option<Arc<EventFile>>) {
        self.all.push(Core { signature, file, stand_in: stand_in(signature) });
    }

    fn file(&mut self, path: PathBuf) -> Result<Arc<EventFile>, Error> {
        if let Some(file) = self.files().find(|file| file.path == path) {
            return Ok(file.clone());
        }
        self.inputs.push(path.clone());
        EventFile::read(path).map(Arc::new)
    }

    fn files(&self) -> impl Iterator<Item = &Arc<EventFile>> {
        self.all.iter().filter_map(|core| core.file.as_ref())
    }

    /// The event as the first file that has it defines it.
    pub(crate) fn definition(&self, name: &str) -> Option<&Definition> {
        let key = name.to_ascii_uppercase();
        self.files().find_map(|file| file.events.get(&key))
    }

    /// The event's encoding on each core that has it. A core's file holds over the built-in table.
    pub(crate) fn encodings(&self, name: &str) -> Vec<(Signature, Encoding)> {
        let (key, builtin) = (name.to_ascii_uppercase(), builtin::find(name));
        let on = |core: &Core| {
            let defined = core.file.as_ref().and_then(|file| file.events.get(&key));
            let encoding = defined.map(|definition| definition.encoding);
            Some((core.signature, encoding.or_else(|| builtin?.encoding(&core.stand_in))?))
        };
        self.all.iter().filter_map(on).collect()
    }

    /// The known names that are nearest to a wrong one.
    pub(crate) fn suggest(&self, wrong: &str) -> Vec<String> {
        let is_here = |builtin: &Builtin| {
            builtin.kind == Kind::Architectural
                || self.all.iter().any(|core| builtin.event.encoding(&core.stand_in).is_some())
        };
        let builtins = builtin::all().filter(is_here);
        let builtins = builtins.flat_map(|builtin| builtin.aliases().chain([builtin.event.name()]));
        let defined = self.files().flat_map(|file| file.events.values());
        let mut names: Vec<&str> = builtins.collect();
        names.extend(defined.map(|definition| definition.name.as_str()));
        names.sort_unstable();
        names.dedup();
        search::nearest(wrong, names.into_iter())
    }

    pub(crate) fn unknown(&self, name: &str) -> Error {
        let only_builtins = self.files().next().is_none();
        Error::UnknownEvent { name: name.into(), near: self.suggest(name), only_builtins }
    }
}

/// The built-in event with this name, in any of its spellings.
pub(crate) fn find_builtin(name: &str) -> Option<Builtin> {
    let name = builtin::find(name)?.name();
    builtin::all().find(|builtin| builtin.event.name() == name)
}

fn is_same_model(a: &Signature, b: &Signature) -> bool {
    (a.family, a.model) == (b.family, b.model)
}

/// A processor with this signature, and the counters and architectural events of all of them.
fn stand_in(signature: Signature) -> Capabilities {
    let [ebx, edx, ecx] = [*b"Genu", *b"ineI", *b"ntel"].map(u32::from_le_bytes);
    let mut cpuid = Enumeration::read(&|leaf, _| match leaf {
        0 => Cpuid { eax: 0xA, ebx, ecx, edx },
        0xA => Cpuid { eax: 0x0728_0202, edx: 0x503, ..Cpuid::default() },
        _ => Cpuid::default(),
    });
    (cpuid.family, cpuid.model) = (signature.family, signature.model);
    cpuid.stepping = signature.steppings.trailing_zeros() as u8;
    (cpuid.core_type, cpuid.native_model) = signature.core.unwrap_or_default();
    Capabilities::expected(cpuid).expect("leaf 0xA above describes a PMU")
}
