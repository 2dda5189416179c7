//! Where the data of a sampled access came from.

/// Where the data of an access came from, as Linux's `perf_mem_data_src`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DataSource(pub u64);

/// Nothing is known.
impl Default for DataSource {
    fn default() -> Self {
        Self(0x1E_0508_0021)
    }
}
