//! Executed instructions, as a sink sees them.

use super::chains::Chain;
use super::route::Lists;
use super::{Cache, Class, Mode, Route};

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
    /// The first of those addresses again, since many sinks want no other.
    pub(crate) start: u64,
    pub(crate) first: u32,
    pub(crate) instructions: u16,
    pub(crate) class: Class,
}

impl Span {
    #[inline]
    pub(crate) fn of(self, addresses: &[u64]) -> &[u64] {
        &addresses[self.first as usize..][..self.instructions.into()]
    }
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
        self.span.start
    }

    /// The address after its last instruction.
    #[inline]
    pub fn end(&self) -> u64 {
        self.addresses[self.span.first as usize + usize::from(self.span.instructions)]
    }

    /// The address of each instruction. There is at least one.
    #[inline]
    pub fn addresses(&self) -> &'a [u64] {
        self.span.of(self.addresses)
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
#[derive(Clone, Copy)]
pub struct Run<'a> {
    path: Path<'a>,
    addresses: &'a [u64],
    setting: &'a Setting,
}

/// A run holds only references, so that a sink pays for no more than it asks for.
#[derive(Clone, Copy)]
enum Path<'a> {
    Route(&'a Route, &'a Lists),
    Block(&'a Span),
}

/// What many runs have in common.
pub(crate) struct Setting {
    pub(crate) position: u64,
    pub(crate) mode: Mode,
    pub(crate) is_speculative: bool,
}

impl<'a> Run<'a> {
    #[inline(always)]
    pub(crate) fn of_route(route: &'a Route, cache: &'a Cache, setting: &'a Setting) -> Self {
        Self {
            path: Path::Route(route, &cache.routes.lists),
            addresses: cache.blocks.addresses(),
            setting,
        }
    }

    #[inline(always)]
    pub(crate) fn of_chain(chain: &'a Chain, cache: &'a Cache, setting: &'a Setting) -> Self {
        let path = Path::Route(&chain.route, &cache.routes.chains.lists);
        Self { path, addresses: cache.blocks.addresses(), setting }
    }

    pub(crate) fn of_block(span: &'a Span, cache: &'a Cache, setting: &'a Setting) -> Self {
        Self { path: Path::Block(span), addresses: cache.blocks.addresses(), setting }
    }

    pub(crate) fn route(&self) -> Option<&'a Route> {
        match self.path {
            Path::Route(route, _) => Some(route),
            Path::Block(_) => None,
        }
    }

    #[inline(always)]
    fn spans(&self) -> &'a [Span] {
        match self.path {
            Path::Route(route, lists) => lists.spans(route),
            Path::Block(span) => std::slice::from_ref(span),
        }
    }

    /// The blocks, in order.
    #[inline(always)]
    pub fn blocks(&self) -> impl Iterator<Item = Block<'a>> + use<'a> {
        let addresses = self.addresses;
        self.spans().iter().map(move |&span| Block { span, addresses })
    }

    /// The address of each instruction, in order. It is fastest with `fold` or `for_each`.
    #[inline(always)]
    pub fn addresses(&self) -> impl Iterator<Item = u64> + use<'a> {
        let ((start, distances), unlisted) = match self.path {
            Path::Route(route, lists) if lists.has_instructions => {
                (lists.instructions(route), &[][..])
            }
            _ => ((0, &[][..]), self.spans()),
        };
        let addresses = self.addresses;
        let near =
            distances.iter().map(move |&distance| start.wrapping_add_signed(distance.into()));
        near.chain(unlisted.iter().flat_map(move |span| span.of(addresses)).copied())
    }

    /// The number of its blocks.
    #[inline(always)]
    pub fn block_count(&self) -> u64 {
        match self.path {
            Path::Route(route, _) => route.blocks.into(),
            Path::Block(_) => 1,
        }
    }

    /// The number of its instructions.
    #[inline(always)]
    pub fn instruction_count(&self) -> u64 {
        match self.path {
            Path::Route(route, _) => route.instructions.into(),
            Path::Block(span) => span.instructions.into(),
        }
    }

    /// A position in the trace at which the image has this code.
    #[inline]
    pub fn position(&self) -> u64 {
        self.setting.position
    }

    /// Whether it is 16-, 32- or 64-bit code.
    #[inline]
    pub fn bits(&self) -> u8 {
        self.setting.mode as u8
    }

    /// Whether it ran inside a transaction, which may yet abort.
    #[inline]
    pub fn is_speculative(&self) -> bool {
        self.setting.is_speculative
    }
}

impl std::fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.blocks().map(|block| block.start()..block.end())).finish()
    }
}
