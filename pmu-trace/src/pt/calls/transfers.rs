//! The part of a decoder's output that can change the stack.

use crate::pt::{Batch, Event, Exit, Run, Sink, Tally};

/// A sink that keeps what [`Calls`](super::Calls) needs.
#[derive(Clone, Debug, Default)]
pub struct Transfers {
    pub(super) steps: Vec<Step>,
    tally: Tally,
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    Stretch(Stretch),
    Event(Box<Event>),
}

/// Blocks with nothing but conditional branches between them.
#[derive(Clone, Debug)]
pub(super) struct Stretch {
    pub(super) position: u64,
    pub(super) start: u64,
    /// The address of its last instruction, and that after it.
    pub(super) last: u64,
    pub(super) end: u64,
    pub(super) instructions: u64,
    pub(super) exit: Exit,
}

impl Transfers {
    /// The totals of what it has taken.
    pub fn tally(&self) -> &Tally {
        &self.tally
    }
}

impl Sink for Transfers {
    const READS_ADDRESSES: bool = false;

    #[inline]
    fn run(&mut self, run: Run<'_>) {
        self.tally.run(run);
        for block in run.blocks() {
            let addresses @ &[start, ..] = block.addresses() else { continue };
            let mut stretch = Stretch {
                position: run.position(),
                start,
                last: addresses[addresses.len() - 1],
                end: block.end(),
                instructions: addresses.len() as u64,
                exit: block.exit(),
            };
            match self.steps.last_mut() {
                Some(Step::Stretch(
                    open @ Stretch { exit: Exit::None | Exit::Conditional, .. },
                )) => {
                    stretch.instructions += open.instructions;
                    *open = Stretch { position: open.position, start: open.start, ..stretch };
                }
                _ => self.steps.push(Step::Stretch(stretch)),
            }
        }
    }

    fn event(&mut self, event: &Event) {
        self.tally.event(event);
        self.steps.push(Step::Event(Box::new(*event)));
    }
}

impl Batch for Transfers {
    #[inline]
    fn is_full(&self) -> bool {
        self.steps.len() >= 4000
    }
}
