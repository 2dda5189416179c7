//! The signal handler, which hands a thread's registers to its scope.

use super::controls::{IS_TRYING_RDPMC, TRAP_FLAG};
use super::scope::current_scope;
use crate::sys::signals;
use libc::{c_int, c_void, siginfo_t};
use nix::sys::signal::{SaFlags, SigHandler, Signal};
use pmu_sim::RegisterFile;
use pmu_sim::trap::Registers;
use std::cell::Cell;
use std::sync::OnceLock;

/// RDPMC is undefined, and not privileged, on some virtual processors.
const SIGNALS: [Signal; 3] = [Signal::SIGTRAP, Signal::SIGSEGV, Signal::SIGILL];
/// The places of the registers in a signal's context, in the processor's order.
const GENERAL: [c_int; 16] = {
    use libc::*;
    [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ]
};

thread_local! {
    /// Whether this thread is stopped between two instructions of safe code.
    pub(super) static IS_IN_SIGNAL: Cell<bool> = const { Cell::new(false) };
}

/// Installs the handler at the first call. It runs the simulator, and so needs more room than an
/// alternate stack has. It nests where an interrupt handler that runs inside it traps too.
pub(super) fn previous_actions() -> &'static [SigHandler; 3] {
    static PREVIOUS: OnceLock<[SigHandler; 3]> = OnceLock::new();
    PREVIOUS.get_or_init(|| {
        // SAFETY: the handler does not allocate, does not enter a simulator that is busy, and leaves
        // the caller's interrupt handlers to a helper thread.
        SIGNALS.map(|signal| unsafe { signals::install(signal, on_signal, SaFlags::SA_NODEFER) })
    })
}

extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both, valid and ours alone until this returns, to a handler that
    // was installed with SA_SIGINFO.
    let (cause, machine) =
        unsafe { ((*info).si_code, &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext) };
    let saved = &mut machine.gregs;
    let mut registers = Registers::new(
        GENERAL.map(|place| saved[place as usize] as u64),
        saved[libc::REG_RIP as usize] as u64,
    );
    if signal != libc::SIGTRAP && IS_TRYING_RDPMC.replace(false) {
        saved[libc::REG_RIP as usize] += 2;
        return;
    }
    let flags = saved[libc::REG_EFL as usize];
    let was_in_signal = IS_IN_SIGNAL.replace(true);
    let handled = current_scope().is_some_and(|scope| {
        let stepping = match (signal, cause) {
            (libc::SIGTRAP, libc::TRAP_TRACE) => {
                if !scope.simulator.is_busy()
                    && let Some(mut cpu) = scope.counting_cpu()
                {
                    // SAFETY: the kernel has saved the vector registers there, or left it null.
                    let vectors = unsafe { machine.fpregs.as_ref() };
                    let file = register_file(&registers, (flags & !TRAP_FLAG) as u64, vectors);
                    cpu.set_registers(file);
                }
                scope.after_step(&mut registers);
                true
            }
            (libc::SIGSEGV, libc::SI_KERNEL) | (libc::SIGILL, 1..)
                if scope.after_fault(&mut registers, flags & TRAP_FLAG != 0) =>
            {
                flags & TRAP_FLAG != 0
            }
            _ => return false,
        };
        let trap_flag = if scope.goes_on_stepping(stepping) { TRAP_FLAG } else { 0 };
        saved[libc::REG_EFL as usize] = flags & !TRAP_FLAG | trap_flag;
        true
    });
    IS_IN_SIGNAL.set(was_in_signal);
    if !handled {
        return pass_on(signal, info, context);
    }
    for (&index, value) in GENERAL.iter().zip(registers.general) {
        saved[index as usize] = value as i64;
    }
    saved[libc::REG_RIP as usize] = registers.rip as i64;
}

fn register_file(
    registers: &Registers,
    flags: u64,
    vectors: Option<&libc::_libc_fpstate>,
) -> RegisterFile {
    let mut file = RegisterFile::default();
    (file.general, file.flags) = (registers.general, flags);
    for (to, from) in file.xmm.iter_mut().zip(vectors.iter().flat_map(|it| &it._xmm)) {
        *to = from.element.iter().rev().fold(0, |high, &low| high << 32 | u128::from(low));
    }
    file
}

fn pass_on(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let previous =
        SIGNALS.iter().zip(previous_actions()).find(|(ours, _)| **ours as c_int == signal);
    match previous {
        Some((_, SigHandler::SigAction(handler))) => handler(signal, info, context),
        Some((_, SigHandler::Handler(handler))) => handler(signal),
        _ => signals::raise_unhandled(signal),
    }
}
