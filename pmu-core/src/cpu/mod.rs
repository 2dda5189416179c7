//! What one processor offers: its CPUID, the table of core designs, and what the driver makes of both.

pub(crate) mod discovery;
pub(crate) mod enumeration;
pub(crate) mod model;
