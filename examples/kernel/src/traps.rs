//! Exceptions and the NMI. Each has a stack of its own, since `core` uses the red zone.

use core::arch::naked_asm;
use x86::dtables::{self, DescriptorTablePointer};
use x86::segmentation::SegmentSelector;

/// The code segment of ring 0.
pub const RING_0_CODE: u16 = 0x08;
/// The code segment of ring 1.
pub const RING_1_CODE: u16 = 0x18 | 1;
/// The stack segment of ring 1.
pub const RING_1_STACK: u16 = 0x20 | 1;
const TASK_STATE: u16 = 0x28;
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
    /// #GP.
    Protection = 13,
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
    _ss: u64,
}

/// Handles a trap.
pub type Handler = extern "C" fn(&mut Frame);

#[repr(align(16))]
struct Stacks(#[expect(dead_code, reason = "only the processor uses them")] [[u8; STACK_SIZE]; 4]);

static mut STACKS: Stacks = Stacks([[0; STACK_SIZE]; 4]);
static mut TSS: x86::bits64::task::TaskStateSegment = x86::bits64::task::TaskStateSegment::new();
static mut IDT: [u128; 14] = [0; 14];
static mut HANDLERS: [Option<Handler>; 14] = [None; 14];

unsafe extern "C" {
    static mut boot_gdt: [u64; 7];
}

/// Loads the tables. Until a trap has a handler, it resets the machine.
///
/// # Safety
/// Call it once, in ring 0.
pub unsafe fn init() {
    let (stacks, tss) = (&raw const STACKS as u64, &raw const TSS as u64);
    // SAFETY: there is one CPU, and nothing uses the tables before they are loaded here. The kernel
    // lies below 16 MiB, so the segment's base fits the descriptor's low field.
    unsafe {
        TSS.ist =
            core::array::from_fn(|index| stacks + (index.min(3) as u64 + 1) * STACK_SIZE as u64);
        boot_gdt[usize::from(TASK_STATE / 8)] = 0x89 << 40 | tss << 16 | 0x67;
        x86::task::load_tr(SegmentSelector::from_raw(TASK_STATE));
        dtables::lidt(&DescriptorTablePointer { limit: 14 * 16 - 1, base: &raw const IDT });
    }
}

/// Makes `handler` run for `trap`, in the ring of `code_segment`.
///
/// # Safety
/// The trap must not come during the call, nor afterwards from a more privileged ring than that.
pub unsafe fn set_handler(trap: Trap, code_segment: u16, handler: Handler) {
    let entry = match trap {
        Trap::Debug => enter::<1>,
        Trap::Nmi => enter::<2>,
        Trap::Undefined => enter::<6>,
        Trap::Protection => enter::<13>,
    };
    // SAFETY: there is one CPU, and the caller keeps the trap away. `enter` returns with IRET.
    unsafe {
        HANDLERS[trap as usize] = Some(handler);
        set_gate(trap, code_segment, entry);
    }
}

/// Points a gate at raw code.
///
/// # Safety
/// As for [`set_handler`], and `entry` must be fit to be entered by the processor.
pub unsafe fn set_gate(trap: Trap, code_segment: u16, entry: unsafe extern "C" fn()) {
    const PRESENT_INTERRUPT_GATE: u128 = 0x8E;
    let stack: u128 = match trap {
        Trap::Debug => 1,
        Trap::Nmi => 2,
        Trap::Undefined => 3,
        Trap::Protection => 4,
    };
    let address = entry as usize as u128;
    let gate = address >> 16 << 48
        | PRESENT_INTERRUPT_GATE << 40
        | stack << 32
        | u128::from(code_segment) << 16;
    // SAFETY: there is one CPU, and the caller keeps the trap away.
    unsafe { (&raw mut IDT[trap as usize]).write_volatile(gate | address & 0xFFFF) };
}

/// Builds a [`Frame`], saves the SSE state, and calls the vector's handler.
#[unsafe(naked)]
unsafe extern "C" fn enter<const VECTOR: usize>() {
    naked_asm!(
        ".if {vector} != 13",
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
