//! The real processor, as the subject of the checks.

use alloc::boxed::Box;
use core::arch::x86_64::__cpuid_count;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::SeqCst};
use kernel::traps::{self, Frame, Trap};
use pmu_bare::{Apic, Processor};
use pmu_conformance::{MEMORY_BYTES, NmiHandler, Program, Subject};
use pmu_core::{
    Cpuid, Enumeration, Hardware, Interrupted, MsrFault, PhysicalAddress, PinnedMemory,
};

const TRAP_FLAG: u64 = 1 << 8;
const LVT_NMI: u32 = 0x400;
const LVT_MASKED: u32 = 1 << 16;
const WRMSR: [u8; 2] = [0x0F, 0x30];
const RDPMC: [u8; 2] = [0x0F, 0x33];

#[repr(align(4096))]
struct Code([u8; Program::MOST_BYTES]);
static mut CODE: Code = Code([0; _]);

/// Twice what is needed, so that an aligned part lies within.
static MEMORY: [AtomicU64; MEMORY_BYTES / 4] = [const { AtomicU64::new(0) }; _];
static NMI_HANDLER: AtomicPtr<NmiHandler> = AtomicPtr::new(core::ptr::null_mut());
/// Whether a WRMSR or an RDPMC has faulted, and been skipped.
static HAS_FAULTED: AtomicBool = AtomicBool::new(false);

pub struct Silicon {
    processor: Processor,
    apic: Apic,
}

impl Silicon {
    /// # Safety
    /// This is ring 0, with interrupts off and the APIC enabled. The value stays on this CPU, and
    /// no other CPU runs while it is used.
    pub unsafe fn new() -> Self {
        // SAFETY: the caller says most of it, the handlers are put in place here, and physical
        // memory is mapped to itself.
        unsafe {
            catch_traps();
            let apic = Apic::detect_at_offset(0);
            Self { processor: Processor::new(apic), apic }
        }
    }

    pub fn apic_mode(&self) -> &'static str {
        if self.apic == Apic::X2Apic { "x2APIC" } else { "xAPIC" }
    }
}

/// What a function gives, unless an instruction in it has faulted.
fn unless_faulted<T>(f: impl FnOnce() -> T) -> Result<T, MsrFault> {
    HAS_FAULTED.store(false, SeqCst);
    let result = f();
    if HAS_FAULTED.load(SeqCst) { Err(MsrFault) } else { Ok(result) }
}

impl Subject for Silicon {
    fn cpuid(&self, leaf: u32, subleaf: u32) -> Cpuid {
        self.processor.cpuid(leaf, subleaf)
    }

    fn rdmsr(&self, msr: u32) -> Result<u64, MsrFault> {
        // SAFETY: reading an MSR has no effect on memory.
        unsafe { self.processor.try_rdmsr(msr) }
    }

    unsafe fn wrmsr(&self, msr: u32, value: u64) -> Result<(), MsrFault> {
        // SAFETY: the caller answers for the write.
        unsafe { self.processor.try_wrmsr(msr, value) }
    }

    fn rdpmc(&self, index: u32) -> Result<u64, MsrFault> {
        // SAFETY: if there is no such counter, `on_fault` skips the instruction.
        unless_faulted(|| unsafe { self.processor.rdpmc(index) })
    }

    fn read_lvt(&self) -> u32 {
        self.processor.read_lvt()
    }

    fn mask_lvt(&self, is_masked: bool) {
        // SAFETY: neither field is reserved.
        unsafe { self.processor.write_lvt(LVT_NMI | if is_masked { LVT_MASKED } else { 0 }) }
    }

    fn timestamp(&self) -> u64 {
        self.processor.timestamp()
    }

    fn spin(&self, turns: u64) {
        self.processor.spin(turns);
    }

    fn on_nmi(&self, handler: NmiHandler) {
        let old = NMI_HANDLER.swap(Box::into_raw(Box::new(handler)), SeqCst);
        if !old.is_null() {
            // SAFETY: it is from a box, and an NMI on this CPU has ended before this code goes on.
            drop(unsafe { Box::from_raw(old) });
        }
    }

    unsafe fn memory(&self) -> PinnedMemory {
        let words = &MEMORY[MEMORY.as_ptr().align_offset(MEMORY_BYTES)..][..MEMORY_BYTES / 8];
        words.iter().for_each(|word| word.store(0, SeqCst));
        // SAFETY: physical memory is mapped to itself, and the stores have made its pages dirty. The
        // caller says that nobody else has it.
        unsafe { PinnedMemory::new(words, PhysicalAddress(words.as_ptr().addr() as u64)) }
    }

    fn code_address(&self) -> u64 {
        &raw const CODE as u64
    }

    unsafe fn run(&self, program: &Program) -> Result<(), MsrFault> {
        // SAFETY: a program fits, nothing else uses the memory, and all memory is executable. The
        // code is a function, and the caller answers for its writes.
        let function = unsafe {
            let start = (&raw mut CODE.0).cast::<u8>();
            start.copy_from(program.code().as_ptr(), program.code().len());
            core::mem::transmute::<*mut u8, extern "sysv64" fn()>(start)
        };
        unless_faulted(|| function())
    }
}

/// What CPUID says on this CPU.
pub fn enumeration() -> Enumeration {
    Enumeration::read(&|leaf, subleaf| {
        let answer = __cpuid_count(leaf, subleaf);
        Cpuid { eax: answer.eax, ebx: answer.ebx, ecx: answer.ecx, edx: answer.edx }
    })
}

pub fn is_simulated() -> bool {
    // SAFETY: this is ring 0, and only CPUID is used.
    unsafe { Processor::new(Apic::X2Apic) }.is_simulated()
}

pub fn apic_id() -> u32 {
    const TOPOLOGY: u32 = 0xB;
    let topology = Some(__cpuid_count(TOPOLOGY, 0)).filter(|leaf| leaf.ebx != 0);
    let wide = topology.filter(|_| __cpuid_count(0, 0).eax >= TOPOLOGY);
    wide.map_or(__cpuid_count(1, 0).ebx >> 24, |leaf| leaf.edx)
}

/// A trap that has no gate raises #GP or #DF, so each one ends in a report.
///
/// # Safety
/// This is ring 0, with this CPU's tables loaded.
pub unsafe fn catch_traps() {
    // SAFETY: nothing has been done yet that could trap, and all code runs in ring 0.
    unsafe {
        traps::set_handler(Trap::Debug, on_single_step);
        traps::set_handler(Trap::Nmi, on_nmi);
        traps::set_handler(Trap::Undefined, on_fault);
        traps::set_handler(Trap::DoubleFault, on_double_fault);
        traps::set_handler(Trap::Protection, on_fault);
    }
}

extern "C" fn on_single_step(frame: &mut Frame) {
    frame.rflags &= !TRAP_FLAG;
}

extern "C" fn on_nmi(frame: &mut Frame) {
    // SAFETY: the pointer is null or from a box, which is not freed before this returns.
    if let Some(handler) = unsafe { NMI_HANDLER.load(SeqCst).as_ref() } {
        handler(Interrupted::from_frame(frame.rip, frame.cs, frame.rsp));
    }
}

extern "C" fn on_fault(frame: &mut Frame) {
    if let Some(resume) = pmu_bare::recover(frame.rip) {
        return frame.rip = resume;
    }
    // SAFETY: the instruction is in the kernel's own memory, which is mapped.
    match unsafe { (frame.rip as *const [u8; 2]).read() } {
        WRMSR | RDPMC => {
            HAS_FAULTED.store(true, SeqCst);
            frame.rip += 2;
        }
        _ => panic!("an unexpected trap: {frame:x?}"),
    }
}

extern "C" fn on_double_fault(frame: &mut Frame) {
    // SAFETY: this is ring 0.
    panic!("a double fault, with CR2 at {:#x}: {frame:x?}", unsafe { x86::controlregs::cr2() })
}
