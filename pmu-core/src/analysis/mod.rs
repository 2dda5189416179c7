//! Measurements that are built on the driver's public methods.

mod self_test;
pub(crate) mod stop;
pub(crate) mod top_down;
