//! Exceptions and interrupts. Each has a stack of its own, since `core` uses the red zone, and each
//! CPU has its own gates.

use crate::cpus;
use core::arch::naked_asm;
use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use x86::bits64::task::TaskStateSegment;
use x86::dtables::{self, DescriptorTablePointer};
use x86::segmentation::SegmentSelector;

/// Selectors in the GDT. The task state segments of the other CPUs follow the first one's.
const CODE_SEGMENT: u16 = 0x08;
pub(crate) const TASK_STATE: u16 = 0x18;
const VECTORS: usize = Trap::Performance as usize + 1;
const STACKS: usize = 6;
const UNUSED_STACK: u8 = 0xA5;
const STACK_SIZE: usize = 32 * 1024;

/// The traps that a kernel can handle.
#[derive(Clone, Copy)]
pub enum Trap {
    /// #DB, after a single step.
    Debug = 1,
    /// The non-maskable interrupt.
    Nmi = 2,
    /// #UD.
    Undefined = 6,
    /// #DF. It follows a page fault, which has no gate.
    DoubleFault = 8,
    /// #GP.
    Protection = 13,
    /// The local APIC's timer.
    Timer = 32,
    /// For a kernel that takes the PMI as an ordinary vector.
    Performance = 33,
}

impl Trap {
    /// The code that builds its [`Frame`], and the number of its stack.
    fn entry_and_stack(self) -> (unsafe extern "C" fn(), usize) {
        match self {
            Self::Debug => (enter::<1>, 0),
            Self::Nmi => (enter::<2>, 1),
            Self::Undefined => (enter::<6>, 2),
            // Nothing goes on after it, so it needs no stack of its own.
            Self::DoubleFault => (enter::<8>, 2),
            Self::Protection => (enter::<13>, 3),
            Self::Timer => (enter::<32>, 4),
            Self::Performance => (enter::<33>, 5),
        }
    }
}

/// The state of the code that trapped. A handler may change it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    /// RAX, RCX, RDX, RBX, a gap, RBP, RSI, RDI, and R8 to R15.
    pub general: [u64; 16],
    _vector: u64,
    _error_code: u64,
    /// The next instruction, or the one that faulted.
    pub rip: u64,
    /// The code segment.
    pub cs: u64,
    /// The flags.
    pub rflags: u64,
    /// The stack pointer.
    pub rsp: u64,
    /// The stack segment.
    pub ss: u64,
}

impl Frame {
    /// The frame pointer.
    pub fn rbp(&self) -> u64 {
        self.general[5]
    }
}

/// Handles a trap.
pub type Handler = extern "C" fn(&mut Frame);

#[repr(C, align(16))]
struct Tables {
    stacks: [[u8; STACK_SIZE]; STACKS],
    idt: [u128; VECTORS],
    tss: TaskStateSegment,
}

// SAFETY: all of its fields are numbers.
static mut TABLES: [Tables; cpus::MOST] = unsafe { core::mem::zeroed() };
static HANDLERS: [AtomicUsize; VECTORS] = [const { AtomicUsize::new(0) }; _];

unsafe extern "C" {
    static mut boot_gdt: [u64; 3 + 2 * cpus::MOST];
}

/// Loads the first CPU's tables. Until a trap has a handler, it resets the machine.
///
/// # Safety
/// Call it once, in ring 0.
pub unsafe fn init() {
    // SAFETY: the caller promises all that it asks.
    unsafe { init_cpu(0) }
}

/// # Safety
/// Call it once on each CPU, in ring 0, with a number of that CPU's own.
pub(crate) unsafe fn init_cpu(cpu: usize) {
    let selector = TASK_STATE + 16 * cpu as u16;
    // SAFETY: the tables are this CPU's, and nothing uses them before they are loaded here. The
    // kernel lies below 16 MiB, so the segment's base fits the descriptor's low field.
    unsafe {
        let tables = &raw mut TABLES[cpu];
        let (stacks, tss) = (&raw mut (*tables).stacks, &raw const (*tables).tss as u64);
        stacks.write_bytes(UNUSED_STACK, 1);
        (*tables).tss.ist =
            core::array::from_fn(|index| (stacks.addr() + (index + 1) * STACK_SIZE) as u64);
        boot_gdt[usize::from(selector / 8)] = 0x89 << 40 | tss << 16 | 0x67;
        x86::task::load_tr(SegmentSelector::from_raw(selector));
        let limit = VECTORS as u16 * 16 - 1;
        dtables::lidt(&DescriptorTablePointer { limit, base: &raw const (*tables).idt });
    }
}

/// Makes `handler` run for `trap` on this CPU.
///
/// # Safety
/// The trap must not come during the call. Any other CPU that takes the trap gets the same handler.
pub unsafe fn set_handler(trap: Trap, handler: Handler) {
    const PRESENT_INTERRUPT_GATE: u128 = 0x8E;
    HANDLERS[trap as usize].store(handler as usize, SeqCst);
    let (entry, stack) = trap.entry_and_stack();
    let address = entry as usize as u128;
    let gate = address >> 16 << 48
        | PRESENT_INTERRUPT_GATE << 40
        | (stack as u128 + 1) << 32
        | u128::from(CODE_SEGMENT) << 16
        | address & 0xFFFF;
    // SAFETY: the table is this CPU's, and the caller keeps the trap away.
    unsafe { (&raw mut TABLES[cpus::current()].idt[trap as usize]).write_volatile(gate) };
}

/// The most bytes that a trap's stack has held on any CPU. The first 704 are the processor's and
/// the entry's, and the rest the handler's.
pub fn stack_used(trap: Trap) -> usize {
    let used = |cpu: usize| {
        // SAFETY: the bytes are in a static, and a handler that writes one meanwhile does no harm.
        let byte = |at: usize| unsafe {
            (&raw const TABLES[cpu].stacks[trap.entry_and_stack().1][at]).read_volatile()
        };
        STACK_SIZE - (0..STACK_SIZE).take_while(|&at| byte(at) == UNUSED_STACK).count()
    };
    (0..cpus::started()).map(used).max().unwrap_or(0)
}

/// Builds a [`Frame`], saves the SSE state, and calls the vector's handler.
#[unsafe(naked)]
unsafe extern "C" fn enter<const VECTOR: usize>() {
    naked_asm!(
        ".if {vector} != 8 && {vector} != 13",
        "push 0",
        ".endif",
        "push {vector}",
        ".irp register, r15, r14, r13, r12, r11, r10, r9, r8, rdi, rsi, rbp, rax, rbx, rdx, rcx, rax",
        "push \\register",
        ".endr",
        "mov rbx, rsp",
        "mov rdi, rsp",
        "sub rsp, 512",
        "and rsp, -16",
        "fxsave64 [rsp]",
        "cld",
        "call [rip + {handlers} + 8 * {vector}]",
        "fxrstor64 [rsp]",
        "mov rsp, rbx",
        ".irp register, rax, rcx, rdx, rbx, rbp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15",
        "pop \\register",
        ".endr",
        "add rsp, 16",
        "iretq",
        vector = const VECTOR,
        handlers = sym HANDLERS,
    )
}
