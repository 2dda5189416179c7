//! The formats that a recording can be turned into, and the names that suggest each.

use std::path::Path;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    /// A plain perf.data (*.data, *.perf)
    Perf,
    /// A line for each stack (*.folded, *.collapsed, *.txt)
    Folded,
    /// A flame graph (*.svg)
    Flamegraph,
    /// A profile for pprof (*.pprof, *.prof, *.pb, each perhaps with .gz)
    Pprof,
    /// Stacks along time, for Perfetto (*.json, *.perfetto, *.pftrace, *.perfetto-trace, *.trace)
    Perfetto,
}

impl Format {
    pub(crate) fn suggested_by(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_ascii_lowercase();
        let (name, is_gzip) = name.strip_suffix(".gz").map_or((&*name, false), |it| (it, true));
        match name.rsplit('.').next()? {
            "pprof" | "prof" | "pb" => Some(Self::Pprof),
            _ if is_gzip => None,
            "data" | "perf" => Some(Self::Perf),
            "folded" | "collapsed" | "txt" => Some(Self::Folded),
            "svg" => Some(Self::Flamegraph),
            "json" | "perfetto" | "pftrace" | "perfetto-trace" | "trace" => Some(Self::Perfetto),
            _ => None,
        }
    }
}
