//! Who is told of calls and returns.

use crate::pt::Event;
use std::io;
use std::sync::Arc;

/// Is told how the stack of functions changes, by [`follow_calls`](crate::pt::follow_calls). `at`
/// counts the instructions so far. An error ends the decoding.
#[expect(unused_variables, reason = "the defaults do nothing")]
pub trait CallObserver {
    /// A function is entered. One function always has the same `Arc`, and another of its name has
    /// another. Without a symbol, the name is the address.
    fn enter(&mut self, at: u64, function: &Arc<str>) -> io::Result<()> {
        Ok(())
    }

    /// The innermost function is left.
    fn leave(&mut self, at: u64) -> io::Result<()> {
        Ok(())
    }

    /// Something else happens.
    fn event(&mut self, at: u64, event: &Event) -> io::Result<()> {
        Ok(())
    }
}

/// For when only the end of a trace is wanted.
impl CallObserver for () {}
