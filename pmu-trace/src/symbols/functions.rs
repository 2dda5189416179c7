//! Tells functions apart. Their names do not: two files may each have a `static step()`, and a name
//! leaves out the parameters of a C++ overload and the hash of a Rust generic.

use foldhash::{HashMap, HashSet};
use std::sync::Arc;

/// One function, among those that a [`Symbolizer`](super::Symbolizer) has met.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FunctionId(u32);

/// What tells a function from others. `mapped` is a position among the things that were mapped.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Key {
    /// A symbol that starts at this address, or an address that has no symbol.
    Address { mapped: Option<u32>, address: u64 },
    /// A function of the debugging information, which may have been inlined in many places.
    Source { mapped: Option<u32>, name: Arc<str>, origin: Origin },
}

/// What the debugging information has of a function besides its name: its mangled name, and its
/// source file unless that name is unique.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Origin {
    pub(super) mangled: Option<Arc<str>>,
    pub(super) file: Option<Arc<str>>,
}

#[derive(Default)]
pub(super) struct Functions {
    ids: HashMap<Key, FunctionId>,
    /// The key of each, which is that of its symbol if it has one.
    keys: Vec<Key>,
    /// Those of the debugging information whose symbol is known.
    with_symbol: HashSet<FunctionId>,
}

impl Functions {
    pub(super) fn id(&mut self, key: Key) -> FunctionId {
        *self.ids.entry(key).or_insert_with_key(|key| {
            self.keys.push(key.clone());
            FunctionId(self.keys.len() as u32 - 1)
        })
    }

    /// A symbol is one function with the inlined copies of its `source`. A second symbol with the
    /// same source is another.
    pub(super) fn id_of_symbol(&mut self, symbol: Key, source: Option<Key>) -> FunctionId {
        if let Some(source) = source
            && !self.ids.contains_key(&symbol)
        {
            let id = self.id(source);
            if self.with_symbol.insert(id) {
                self.keys[id.0 as usize] = symbol.clone();
                self.ids.insert(symbol, id);
                return id;
            }
        }
        self.id(symbol)
    }

    pub(super) fn key(&self, id: FunctionId) -> &Key {
        &self.keys[id.0 as usize]
    }
}
