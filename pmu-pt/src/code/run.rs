//! Executed instructions, as a sink sees them.

use super::{Class, Mode};

/// How a [`Block`] ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// Its last instruction is no branch.
    None,
    /// A conditional branch, taken or not.
    Conditional,
    /// A near jump, direct or indirect. A call of the next instruction, which only serves to read
    /// the instruction pointer, counts as one.
    Jump,
    /// A near call, direct or indirect.
    Call,
    /// A near return.
    Return,
    /// A far call, a system call or a software interrupt.
    FarCall,
    /// A far return, or a return from a system call or an interrupt.
    FarReturn,
    /// A far jump, or a VM entry.
    FarJump,
}

/// A block, as a place in the cache's list of addresses. The address after its last instruction
/// follows it there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) first: u32,
    pub(crate) instructions: u16,
    pub(crate) class: Class,
}

/// Instructions that lie one after another and all ran. Only the last can be a branch.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    span: Span,
    addresses: &'a [u64],
}

impl<'a> Block<'a> {
    /// The address of its first instruction.
    #[inline]
    pub fn start(&self) -> u64 {
        self.addresses[self.span.first as usize]
    }

    /// The address after its last instruction.
    #[inline]
    pub fn end(&self) -> u64 {
        self.addresses[self.span.first as usize + usize::from(self.span.instructions)]
    }

    /// The address of each instruction. There is at least one.
    #[inline]
    pub fn addresses(&self) -> &'a [u64] {
        &self.addresses[self.span.first as usize..][..self.span.instructions.into()]
    }

    /// What its last instruction is.
    #[inline]
    pub fn exit(&self) -> Exit {
        match self.span.class {
            Class::Plain | Class::WriteCr3 | Class::LoadVmcs | Class::PtWrite => Exit::None,
            Class::Conditional => Exit::Conditional,
            Class::Jump | Class::IndirectJump => Exit::Jump,
            Class::Call | Class::IndirectCall => Exit::Call,
            Class::Return => Exit::Return,
            Class::FarCall => Exit::FarCall,
            Class::FarReturn => Exit::FarReturn,
            Class::FarJump | Class::VmEntry => Exit::FarJump,
        }
    }
}

/// Blocks that ran one after another, with no event between them. Where one run ends and the next
/// begins means nothing.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    pub(crate) spans: &'a [Span],
    pub(crate) addresses: &'a [u64],
    pub(crate) instructions: u32,
    pub(crate) position: u64,
    pub(crate) mode: Mode,
    pub(crate) is_speculative: bool,
}

impl<'a> Run<'a> {
    /// The blocks, in order.
    #[inline]
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = Block<'a>> + use<'a> {
        let addresses = self.addresses;
        self.spans.iter().map(move |&span| Block { span, addresses })
    }

    /// The address of each instruction, in order.
    #[inline]
    pub fn addresses(&self) -> impl Iterator<Item = u64> + use<'a> {
        self.blocks().flat_map(|block| block.addresses()).copied()
    }

    /// The number of instructions in all its blocks.
    #[inline]
    pub fn instructions(&self) -> u64 {
        self.instructions.into()
    }

    /// A position in the trace at which the image has this code.
    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Whether it is 16-, 32- or 64-bit code.
    #[inline]
    pub fn bits(&self) -> u8 {
        self.mode as u8
    }

    /// Whether it ran inside a transaction, which may yet abort.
    #[inline]
    pub fn is_speculative(&self) -> bool {
        self.is_speculative
    }
}
