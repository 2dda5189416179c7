//! The calling thread's own instructions, on the simulator.
//!
//! The trap flag raises SIGTRAP after each instruction, and a privileged one raises SIGSEGV. Both
//! handlers find the simulator through a thread-local scope, so tests can run side by side.

mod controls;

use crate::signals;
use controls::{TRAP_FLAG, can_fault_on_cpuid, fault_on_cpuid, fault_on_rdtsc, set_trap_flag};
use libc::{c_int, c_void, siginfo_t};
use pmu_core::{Interrupted, Ring};
use pmu_sim::trap::{Registers, Trapped};
use pmu_sim::{Fault, Simulator, Stepper};
use std::cell::{Cell, RefCell};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;

/// RDPMC is undefined, and not privileged, on some virtual processors.
const SIGNALS: [c_int; 3] = [libc::SIGTRAP, libc::SIGSEGV, libc::SIGILL];
/// The places of the registers in a signal's context, in the processor's order.
const GENERAL: [c_int; 16] = {
    use libc::*;
    [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ]
};

type Recover = fn(u64) -> Option<u64>;

/// Runs `code`, and gives `simulator` each of its instructions as if it had run in `ring`. The
/// simulator's interrupts stop it between any two, and their handler is not counted.
///
/// That handler runs inside a signal handler, so it must not allocate or take a lock that `code`
/// might hold. `code` must not start threads or block SIGTRAP. A few instructions of this function
/// are counted too, the same ones on every call.
///
/// ```
/// use pmu_core::{Event, Ring};
/// use pmu_host::Session;
/// use pmu_sim::Machine;
/// use std::hint::black_box;
///
/// let session = Session::new(Machine::preset("skylake").unwrap())?;
/// let sum = || (0..1000).map(black_box).sum::<u32>();
/// let (_, [instructions]) = session
///     .driver()
///     .measure([Event::INSTRUCTIONS], || pmu_host::step(session.simulator(), Ring::User, sum))?;
/// assert!(instructions.exact().unwrap() > 1000);
/// # Ok::<(), pmu_core::Error>(())
/// ```
pub fn step<R>(simulator: &Simulator, ring: Ring, code: impl FnOnce() -> R) -> R {
    within(simulator, |mode| mode.counts_in = Some(ring), code).0
}

/// Runs `code` as if it were in ring 0 of the simulated processor: `simulator` answers its RDMSR,
/// WRMSR, RDPMC, RDTSC, CPUID, CLI and STI, and its moves to and from CR4. So any driver can be
/// tested, unchanged, in `cargo test`. Use [`step`] inside it to have instructions counted too.
/// `code` must not start threads or programs.
///
/// An access that faults is put to `recover`, which stands for the driver's #GP handler: given the
/// instruction's address, it returns where to resume. If it returns `None`, the instruction is
/// skipped, and the first such fault is the result once `code` has ended.
///
/// ```
/// use pmu_core::Ring;
/// use pmu_sim::{Machine, Simulator};
///
/// fn wrmsr(msr: u32, value: u64) {
///     // SAFETY: in a process this only traps.
///     unsafe { std::arch::asm!("wrmsr", in("ecx") msr, in("eax") value as u32, in("edx") value >> 32) }
/// }
///
/// let cpu = Simulator::new(Machine::preset("skylake").unwrap());
/// pmu_host::trap(&cpu, |_| None, || wrmsr(0x186, 0x4100c0))?;
/// cpu.run(42, Ring::User);
/// assert_eq!(cpu.read_msr(0xc1)?, 42);
///
/// let fault = pmu_host::trap(&cpu, |_| None, || wrmsr(0x38f, 0xff)).unwrap_err();
/// assert!(fault.to_string().starts_with("IA32_PERF_GLOBAL_CTRL: the value sets reserved bits 4-7"));
/// # Ok::<(), pmu_sim::Fault>(())
/// ```
pub fn trap<R>(
    simulator: &Simulator,
    recover: fn(u64) -> Option<u64>,
    code: impl FnOnce() -> R,
) -> Result<R, Fault> {
    // The standard library asks CPUID once, and must not remember the simulator's answer.
    _ = std::arch::is_x86_feature_detected!("avx2");
    trap_with(simulator, recover, can_fault_on_cpuid(), code)
}

fn trap_with<R>(
    simulator: &Simulator,
    recover: Recover,
    cpuid_faults: bool,
    code: impl FnOnce() -> R,
) -> Result<R, Fault> {
    let (result, fault) = within(
        simulator,
        |mode| (mode.recover, mode.cpuid_faults) = (Some(recover), cpuid_faults),
        code,
    );
    fault.map_or(Ok(result), Err)
}

/// A page that stands for the simulated processor's xAPIC, for a driver under [`trap`] that does
/// not use x2APIC. Only the LVT performance entry is live. The page is never freed.
pub fn xapic_page(simulator: &Simulator) -> NonNull<u8> {
    #[repr(align(4096))]
    struct Page([AtomicU32; 1024]);
    let page: &'static Page = Box::leak(Box::new(Page([const { AtomicU32::new(0) }; 1024])));
    simulator.map_xapic(&page.0[0x340 / 4]);
    NonNull::from(page).cast()
}

#[derive(Clone, Copy, Default)]
struct Mode {
    counts_in: Option<Ring>,
    /// Set while privileged instructions are answered.
    recover: Option<Recover>,
    cpuid_faults: bool,
}

impl Mode {
    /// Where CPUID cannot be made to fault, single steps are the only way to see it coming.
    fn looks_for_cpuid(self) -> bool {
        self.recover.is_some() && !self.cpuid_faults
    }

    fn enter(self) {
        fault_on_cpuid(self.cpuid_faults);
        fault_on_rdtsc(self.recover.is_some());
        set_trap_flag(self.counts_in.is_some() || self.looks_for_cpuid());
    }
}

struct Scope<'a> {
    simulator: &'a Simulator,
    mode: Mode,
    stepper: RefCell<Stepper>,
    fault: Cell<Option<Fault>>,
}

thread_local! {
    static SCOPE: Cell<*const Scope<'static>> = const { Cell::new(ptr::null()) };
}

fn current_scope<'a>() -> Option<&'a Scope<'a>> {
    // SAFETY: the pointer is set only while `within`, further up this thread's stack, keeps the
    // scope alive, and the callers here do not keep the reference.
    unsafe { SCOPE.get().cast::<Scope<'a>>().as_ref() }
}

/// Runs `code` in the mode of the enclosing scope, as changed by `change`.
fn within<R>(
    simulator: &Simulator,
    change: impl FnOnce(&mut Mode),
    code: impl FnOnce() -> R,
) -> (R, Option<Fault>) {
    /// Puts the enclosing scope back, also if `code` unwinds.
    struct Leave<'a>(&'a Scope<'a>, Option<&'a Scope<'a>>);
    impl Drop for Leave<'_> {
        fn drop(&mut self) {
            set_trap_flag(false);
            let Self(inner, outer) = *self;
            SCOPE.set(outer.map_or(ptr::null(), |outer| ptr::from_ref(outer).cast()));
            if let Some(outer) = outer {
                outer.stepper.borrow_mut().abandon();
                outer.fault.set(outer.fault.get().or(inner.fault.get()));
            }
            outer.map_or(Mode::default(), |outer| outer.mode).enter();
        }
    }

    set_trap_flag(false);
    previous_actions();
    controls::vdso();
    let outer = current_scope();
    let mut mode = outer.map_or(Mode::default(), |outer| outer.mode);
    change(&mut mode);
    let scope = Scope { simulator, mode, stepper: RefCell::default(), fault: Cell::new(None) };
    SCOPE.set(ptr::from_ref(&scope).cast());
    let leave = Leave(&scope, outer);
    mode.enter();
    let result = code();
    drop(leave);
    (result, scope.fault.get())
}

/// Installs the handler at the first call. It nests, because a driver's interrupt handler traps
/// too, and so it needs more room than an alternate stack has.
fn previous_actions() -> &'static [libc::sigaction; 3] {
    static PREVIOUS: OnceLock<[libc::sigaction; 3]> = OnceLock::new();
    PREVIOUS.get_or_init(|| {
        SIGNALS.map(|signal| signals::install(signal, Some(on_signal), libc::SA_NODEFER))
    })
}

extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both, valid and ours alone until this returns, to a handler that
    // was installed with SA_SIGINFO.
    let (cause, saved) =
        unsafe { ((*info).si_code, &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs) };
    let mut registers = Registers {
        general: GENERAL.map(|place| saved[place as usize] as u64),
        rip: saved[libc::REG_RIP as usize] as u64,
    };
    let stepping = saved[libc::REG_EFL as usize] & TRAP_FLAG != 0;
    let handled = current_scope().is_some_and(|scope| match (signal, cause) {
        (libc::SIGTRAP, libc::TRAP_TRACE) => {
            scope.after_step(&mut registers);
            true
        }
        (libc::SIGSEGV, libc::SI_KERNEL) | (libc::SIGILL, 1..) => {
            scope.after_fault(&mut registers, stepping)
        }
        _ => false,
    });
    if !handled {
        return pass_on(signal, info, context);
    }
    GENERAL
        .iter()
        .zip(registers.general)
        .for_each(|(&place, value)| saved[place as usize] = value as i64);
    saved[libc::REG_RIP as usize] = registers.rip as i64;
}

fn pass_on(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let previous = SIGNALS.iter().zip(previous_actions()).find(|(ours, _)| **ours == signal);
    match previous.map(|(_, action)| (action.sa_sigaction, action.sa_flags & libc::SA_SIGINFO != 0))
    {
        None | Some((libc::SIG_DFL | libc::SIG_IGN, _)) => signals::raise_unhandled(signal),
        // SAFETY: the flag says which of the two signatures the earlier handler has.
        Some((handler, true)) => unsafe {
            std::mem::transmute::<usize, signals::Handler>(handler)(signal, info, context)
        },
        // SAFETY: as above.
        Some((handler, false)) => unsafe {
            std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal)
        },
    }
}

impl Scope<'_> {
    fn after_step(&self, registers: &mut Registers) {
        // The simulator's own code is being stepped, and cannot be entered twice.
        if self.simulator.is_busy() {
            return self.stepper.borrow_mut().abandon();
        }
        self.catch_up(registers);
        self.arrive(registers.rip, registers);
        while self.mode.looks_for_cpuid()
            && let Some(cpuid @ (Trapped::Cpuid, _)) = decode(registers.rip)
        {
            self.emulate(cpuid, registers);
            self.arrive(registers.rip, registers);
        }
    }

    /// Returns whether the instruction was one to answer.
    fn after_fault(&self, registers: &mut Registers, stepping: bool) -> bool {
        let Some(instruction) = self.mode.recover.and_then(|_| decode(registers.rip)) else {
            return false;
        };
        if stepping {
            self.catch_up(registers);
        }
        self.emulate(instruction, registers);
        if stepping {
            // An instruction that never ran raises no single-step trap.
            self.after_step(registers);
        }
        if !stepping || self.mode.counts_in.is_none() {
            self.simulator.deliver(Interrupted::at(registers.rip, Ring::Kernel));
        }
        true
    }

    /// Linux raises no trap between a system call and the instruction after it.
    fn catch_up(&self, registers: &Registers) {
        let stepper = self.stepper.borrow();
        let skipped = stepper
            .pending()
            .filter(|syscall| stepper.is_at_syscall() && syscall.next_ip != registers.rip);
        drop(stepper);
        if let Some(syscall) = skipped {
            self.arrive(syscall.next_ip, registers);
        }
    }

    fn arrive(&self, ip: u64, registers: &Registers) {
        let Some(ring) = self.mode.counts_in else { return };
        let mut stepper = self.stepper.borrow_mut();
        let retired = stepper.retired(ip);
        stepper.stop_at(ip, ring, registers.general[1], |address, bytes| {
            bytes.iter_mut().zip(address..).for_each(|(byte, address)| *byte = code_byte(address));
        });
        drop(stepper);
        if let Some(instruction) = retired {
            self.simulator.execute(instruction);
        }
    }

    fn emulate(&self, instruction: (Trapped, u64), registers: &mut Registers) {
        // The process's own clocks keep the real time.
        if let (read @ (Trapped::Rdtsc | Trapped::Rdtscp), length) = instruction
            && controls::vdso().contains(&registers.rip)
        {
            let (time_stamp, processor) = controls::real_time_stamp();
            let [rax, rcx, rdx, ..] = &mut registers.general;
            (*rax, *rdx) = (time_stamp & 0xFFFF_FFFF, time_stamp >> 32);
            if read == Trapped::Rdtscp {
                *rcx = processor.into();
            }
            registers.rip += length;
            return;
        }
        let Err(fault) = self.simulator.emulate(instruction, registers) else { return };
        self.stepper.borrow_mut().abandon();
        registers.rip =
            self.mode.recover.and_then(|recover| recover(registers.rip)).unwrap_or_else(|| {
                self.fault.set(self.fault.get().or(Some(fault)));
                registers.rip + instruction.1
            });
    }
}

fn decode(ip: u64) -> Option<(Trapped, u64)> {
    Trapped::decode(|offset| code_byte(ip + offset))
}

fn code_byte(address: u64) -> u8 {
    // SAFETY: the callers ask only for bytes in the pages of the instruction that this thread is
    // about to run. If those cannot be read, the process was about to crash anyway.
    unsafe { ptr::with_exposed_provenance::<u8>(address as usize).read_volatile() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pmu_sim::Machine;
    use std::arch::asm;
    use std::arch::x86_64::{__cpuid, _rdtsc};

    #[test]
    fn cpuid_is_answered_whether_or_not_it_can_be_made_to_fault() {
        let cpu = Simulator::new(Machine::preset("goldmont").unwrap());
        let real = __cpuid(1).eax;
        for faults in [false, can_fault_on_cpuid()] {
            assert_eq!(trap_with(&cpu, |_| None, faults, || __cpuid(1).eax), Ok(0x506C9));
            assert_eq!(__cpuid(1).eax, real);
        }
        assert_eq!(cpu.truth().kernel.instructions, 0);
    }

    #[test]
    fn the_time_stamp_is_the_simulators_and_the_clock_stays_real() {
        let cpu = Simulator::new(Machine::preset("skylake").unwrap());
        cpu.idle(5 << 32 | 7);
        let before = std::time::Instant::now();
        // SAFETY: the instruction has no effect.
        let (time_stamp, inside) =
            trap(&cpu, |_| None, || (unsafe { _rdtsc() }, std::time::Instant::now())).unwrap();
        assert_eq!(time_stamp, 5 << 32 | 7);
        assert!(before < inside && inside < std::time::Instant::now());
    }

    #[test]
    fn system_calls_and_repeated_instructions_count_once_each() {
        let count = |turns: u64| {
            let cpu = Simulator::new(Machine::preset("skylake").unwrap());
            let mut buffer = [0u8; 8];
            // SAFETY: the loop calls getpid, and fills `buffer`.
            step(&cpu, Ring::User, || unsafe {
                asm!(
                    "2: mov eax, 39", "syscall", "mov rdi, {buffer}", "mov ecx, 8", "rep stosb", "dec {turns}", "jnz 2b",
                    turns = inout(reg) turns => _, buffer = in(reg) buffer.as_mut_ptr(),
                    out("rax") _, out("rcx") _, out("rdi") _, out("r11") _,
                );
            });
            let user = cpu.truth().user;
            [user.instructions, user.branches, user.stores]
        };
        let (few, more) = (count(1), count(11));
        assert_eq!([0, 1, 2].map(|kind| more[kind] - few[kind]), [70, 20, 10]);
    }
}
