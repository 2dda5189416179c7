//! The stack that the driver takes, where a kernel has least: in an NMI, and in a panic.
//!
//! Each operation runs on a painted stack, and the simulator under it on another.

use pmu_core::{BranchFilter, Cpuid, Event, Hardware, Interrupted, MsrFault, Options, Pmi};
use pmu_core::{Pmu, Precision, Profiler, ProfilerConfig, Ring, Task};
use pmu_sim::Simulator;
use std::arch::asm;
use std::hint::black_box;
use std::sync::Arc;

const PAINT: u128 = 0xA5A5_A5A5_A5A5_A5A5_A5A5_A5A5_A5A5_A5A5;
const STACK_BYTES: usize = 256 << 10;

/// Runs `f` on the stack that ends at `top`.
///
/// # Safety
/// That is aligned to 16 bytes, has room for `f`, and is used by nothing else.
#[inline(always)]
unsafe fn on_stack<R>(top: *mut u128, f: impl FnOnce() -> R) -> R {
    extern "sysv64" fn call(f: &mut &mut dyn FnMut()) {
        f();
    }
    let (mut f, mut result) = (Some(f), None);
    let mut run: &mut dyn FnMut() = &mut || result = f.take().map(|f| f());
    // SAFETY: the caller answers for the stack, and R12 survives the call to bring the old one back.
    unsafe {
        asm!(
            "mov r12, rsp", "mov rsp, {top}", "call {call}", "mov rsp, r12",
            top = in(reg) top, call = sym call, in("rdi") &mut run, out("r12") _,
            clobber_abi("sysv64"),
        );
    }
    result.expect("it has run")
}

fn bytes_of_stack(operation: impl FnOnce()) -> usize {
    let mut stack = vec![PAINT; STACK_BYTES / 16];
    // SAFETY: the vector is aligned and unshared, and no operation here comes near its size.
    unsafe { on_stack(stack.as_mut_ptr_range().end, operation) };
    size_of_val(&stack[stack.iter().take_while(|&&word| word == PAINT).count()..])
}

/// A simulator that keeps off the stack of its caller, and leaves interrupts to be taken by hand.
struct Aside(Simulator);

impl Aside {
    #[inline(always)]
    fn call<R>(&self, f: impl FnOnce(&Simulator) -> R) -> R {
        static mut STACK: [u128; STACK_BYTES / 16] = [0; _];
        // SAFETY: there is one thread, and with no handler set the simulator never calls back.
        unsafe { on_stack((&raw mut STACK).add(1).cast(), || f(&self.0)) }
    }
}

macro_rules! forward {
    ($($($unsafe:ident)? : $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        $($unsafe)? fn $name(&self, $($argument: $type),*) -> $result {
            // SAFETY: the caller's promise is passed on.
            self.call(|cpu| $($unsafe)? { cpu.$name($($argument),*) })
        }
    )*};
}

// SAFETY: each method is the simulator's, and no maskable interrupt is ever delivered.
unsafe impl Hardware for Aside {
    forward! {
        : cpuid(leaf: u32, subleaf: u32) -> Cpuid;
        unsafe: rdmsr(msr: u32) -> u64;
        unsafe: wrmsr(msr: u32, value: u64) -> ();
        unsafe: rdpmc(index: u32) -> u64;
        unsafe: try_rdmsr(msr: u32) -> Result<u64, MsrFault>;
        unsafe: try_wrmsr(msr: u32, value: u64) -> Result<(), MsrFault>;
        : read_lvt() -> u32;
        unsafe: write_lvt(entry: u32) -> ();
        : allow_user_rdpmc(allowed: bool) -> ();
        : timestamp() -> u64;
        : spin(turns: u64) -> ();
    }

    fn without_interrupts<R>(&self, f: impl FnOnce() -> R) -> R {
        f()
    }
}

const STATE: Interrupted = Interrupted::at(Simulator::USER_IP, Ring::User);

fn icelake() -> Simulator {
    Simulator::new(pmu_tests::machine("icelake"))
}

fn main() {
    let report = |what: &str, bytes: usize| println!("{bytes:>6} bytes of stack: {what}");
    let (cpu, pmu) = (icelake(), Arc::new(Pmu::<_, 16, 256>::new()));
    let options = Options::new().pmi(Pmi::Nmi).unwinder(&|_, frame| _ = frame(0x1000));
    report("init", bytes_of_stack(|| _ = pmu.init(Aside(cpu.clone()), options).expect("a PMU")));
    pmu.enable_pebs(cpu.pin(64 << 10))
        .map_err(|it| it.error)
        .and(pmu.enable_lbr())
        .expect("PEBS and LBR");

    let plain = Event::INSTRUCTIONS.user_only().period(1000);
    let all =
        plain.precise(Precision::ExactIp).with_xmm().with_branches(BranchFilter::ANY).with_stack();
    let mut opening = 0;
    for (what, event) in
        [("handle_pmi", plain), ("handle_pmi, with PEBS, branches and a stack", all)]
    {
        let mut id = None;
        opening = opening.max(bytes_of_stack(|| id = pmu.open(event).ok()));
        cpu.run(1500, Ring::User);
        cpu.take_interrupt(STATE).expect("a PMI");
        report(what, bytes_of_stack(|| _ = pmu.handle_pmi(STATE)));
        cpu.finish_interrupt();
        assert_eq!(pmu.drain().count(), 1);
        pmu.close(id.expect("an open event")).expect("an open event");
    }
    report("open", opening);
    let mut task: Task = Task::new(1);
    pmu.open_for(&mut task, &[plain; 4]).expect("four counters");
    report("switch", bytes_of_stack(|| _ = pmu.switch(None, Some(&mut task)).expect("a switch")));

    // Its self-test needs a handler, so here the simulator shares the stack.
    let (cpu, profiler) = (icelake(), Arc::new(Profiler::<_, 1, 256>::new()));
    cpu.connect(&profiler, |profiler, interrupt| _ = profiler.handle_pmi(0, interrupt.state));
    let (config, memory) = (ProfilerConfig::new().flight_recorder(true), Some(cpu.pin(1 << 16)));
    assert!(profiler.start(0, cpu.clone(), &config, memory).expect("a profiler").has_trace);
    cpu.run(3_000_000, Ring::Kernel);
    let dump = || profiler.dump(0, &"a panic", |record| _ = black_box(record));
    report("Profiler::dump, with the simulator's own frames", bytes_of_stack(dump));
}
