//! The driver's state. Nothing here touches a register.

pub(super) mod config;
pub(super) mod context;
pub(super) mod deferred;
pub(super) mod event;
pub(super) mod period;
pub(super) mod published;
pub(super) mod table;
