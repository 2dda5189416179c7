//! Running on several CPUs.

use crate::{apic, traps};
use core::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use core::time::Duration;
use spin::Once;

/// The most CPUs that a kernel uses.
pub const MOST: usize = 2;

/// A free page below 1 MiB, where a CPU can start in real mode.
pub const START_PAGE: u32 = 8;
const INIT: u32 = 0x4500;
const START_UP: u32 = 0x4600;
/// QEMU's `fw_cfg` ports, and its key for the number of CPUs.
const CONFIG_KEY: u16 = 0x510;
const CONFIG_DATA: u16 = 0x511;
const CPU_COUNT: u16 = 5;

type Work = dyn Fn(usize) + Sync;

static WORK: Once<&'static Work> = Once::new();
static COUNT: AtomicUsize = AtomicUsize::new(1);
static OTHERS_STARTED: AtomicUsize = AtomicUsize::new(0);
static OTHERS_DONE: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    static other_cpu_start: u8;
    static other_cpu_entry: u8;
    safe static other_stacks_used: AtomicU32;
}

/// The number of this CPU, from 0. It takes no branch, and so no entry of the LBR.
#[inline(always)]
pub fn current() -> usize {
    let selector: u16;
    // SAFETY: reading the task register has no effect.
    unsafe { core::arch::asm!("str {:x}", out(reg) selector, options(nomem, nostack)) };
    usize::from(selector.wrapping_sub(traps::TASK_STATE) / 16)
}

pub(crate) fn started() -> usize {
    OTHERS_STARTED.load(SeqCst) + 1
}

/// Runs `work` on each CPU, with its tables loaded and its APIC enabled, and waits for all.
///
/// # Safety
/// Call it once, at the start of ring 0, in place of [`traps::init`].
pub unsafe fn run_on_all(work: &(dyn Fn(usize) + Sync)) {
    // SAFETY: the work is not used after this function has returned. The ports are QEMU's, and
    // nothing else uses the page.
    let count = unsafe {
        WORK.call_once(|| core::mem::transmute::<&(dyn Fn(usize) + Sync), &'static Work>(work));
        traps::init();
        fill_start_page();
        x86::io::outw(CONFIG_KEY, CPU_COUNT);
        usize::from(x86::io::inb(CONFIG_DATA)).clamp(1, MOST)
    };
    COUNT.store(count, SeqCst);
    apic::enable();
    for id in 1..count as u32 {
        apic::send(id, INIT);
        apic::send(id, START_UP | START_PAGE);
    }
    let wait_for = |others: &AtomicUsize| {
        while others.load(SeqCst) + 1 < count {
            core::hint::spin_loop();
        }
    };
    wait_for(&OTHERS_STARTED);
    work(0);
    wait_for(&OTHERS_DONE);
}

/// Returns once each CPU of [`run_on_all`] has called it as often as this one.
pub fn barrier() {
    static ARRIVALS: AtomicUsize = AtomicUsize::new(0);
    let count = COUNT.load(SeqCst);
    let goal = (ARRIVALS.fetch_add(1, SeqCst) + 1).next_multiple_of(count);
    while ARRIVALS.load(SeqCst) < goal {
        core::hint::spin_loop();
    }
}

/// How far another CPU came.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visit {
    /// It did not start.
    NoAnswer,
    /// It started, and was stopped when the time was up.
    Unfinished,
    /// The work has returned.
    Done,
}

/// Starts the CPU with this APIC id, waits for it to run `work`, and stops it again. `wait` waits
/// for a condition for at most some time, and says whether it came.
///
/// # Safety
/// This is the first CPU, and no other runs. Each call has the same `work`, and [`run_on_all`] is
/// never called. Nothing else uses [`START_PAGE`].
pub unsafe fn visit(
    id: u32,
    work: &'static Work,
    wait: fn(Duration, &dyn Fn() -> bool) -> bool,
) -> Visit {
    let stop = || {
        apic::send(id, INIT);
        wait(Duration::from_millis(10), &|| false);
    };
    WORK.call_once(|| work);
    // SAFETY: the caller says that the page is free.
    unsafe { fill_start_page() };
    // Each CPU in turn is the second one, with the same stack and tables.
    other_stacks_used.store(0, SeqCst);
    OTHERS_STARTED.store(0, SeqCst);
    OTHERS_DONE.store(0, SeqCst);
    stop();
    let has_started = (0..2).any(|_| {
        apic::send(id, START_UP | START_PAGE);
        wait(Duration::from_millis(500), &|| OTHERS_STARTED.load(SeqCst) != 0)
    });
    let is_done = has_started && wait(Duration::from_secs(60), &|| OTHERS_DONE.load(SeqCst) != 0);
    stop();
    match (has_started, is_done) {
        (false, _) => Visit::NoAnswer,
        (true, false) => Visit::Unfinished,
        (true, true) => Visit::Done,
    }
}

/// # Safety
/// Nothing else uses the page.
unsafe fn fill_start_page() {
    let (start, end) = (&raw const other_cpu_start, &raw const other_cpu_entry);
    // SAFETY: the code between those is shorter than the page.
    unsafe { start.copy_to((START_PAGE << 12) as *mut u8, end.addr() - start.addr()) };
}

pub(crate) extern "C" fn other_cpu_main() -> ! {
    let cpu = OTHERS_STARTED.fetch_add(1, SeqCst) + 1;
    // SAFETY: this is the start of ring 0, and the number is this CPU's alone.
    unsafe { traps::init_cpu(cpu) };
    apic::enable();
    (**WORK.wait())(cpu);
    OTHERS_DONE.fetch_add(1, SeqCst);
    halt()
}

/// Stops this CPU for good.
pub fn halt() -> ! {
    loop {
        // SAFETY: this is ring 0, and the CPU has nothing left to do.
        unsafe { core::arch::asm!("cli", "hlt") };
    }
}
