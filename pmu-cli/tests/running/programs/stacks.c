// Each function that is named `in_…` spins, on a stack that is hard to follow.
#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <ucontext.h>

#define KEPT __attribute__((noinline))
#define SPINNING(name)                                                  \
    KEPT void name(void) {                                              \
        for (volatile int turn = 0; turn < 500; turn++) {               \
        }                                                               \
    }

SPINNING(in_first)
SPINNING(in_second)
SPINNING(in_scheduler)
SPINNING(in_handler)
SPINNING(in_survivor)
SPINNING(in_depths)
SPINNING(in_catcher)
SPINNING(in_named)
SPINNING(in_renamed)

static ucontext_t scheduler, coroutines[2];
static sigjmp_buf escape;
static volatile int escapes;
static pthread_barrier_t barrier;

KEPT void yield(int own) {
    swapcontext(&coroutines[own], &scheduler);
}

KEPT void first(void) {
    for (;; yield(0))
        in_first();
}

KEPT void second(void) {
    for (;; yield(1))
        in_second();
}

// One stack is within the scheduler's own, and the other is not.
KEPT void schedule(void) {
    static char below[1 << 15];
    char within[1 << 15];
    for (int index = 0; index < 2; index++) {
        getcontext(&coroutines[index]);
        coroutines[index].uc_stack = (stack_t){.ss_sp = index ? below : within, .ss_size = sizeof below};
        makecontext(&coroutines[index], index ? second : first, 0);
    }
    for (int turn = 0; turn < 6; turn++) {
        swapcontext(&scheduler, &coroutines[turn % 2]);
        in_scheduler();
    }
}

KEPT void handler(int number) {
    in_handler();
    if (escapes)
        siglongjmp(escape, number);
}

KEPT void interrupted(void) {
    if (!sigsetjmp(escape, 1))
        raise(SIGUSR1);
    in_survivor();
}

KEPT void catcher(int bytes) {
    if (!sigsetjmp(escape, 0)) {
        *(volatile char *)__builtin_alloca(bytes) = 0;
        siglongjmp(escape, 1);
    }
    in_catcher();
}

KEPT void descend(int depth) {
    depth ? descend(depth - 1) : in_depths();
}

KEPT void *thread(void *unused) {
    prctl(PR_SET_NAME, "named");
    in_named();
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    in_renamed();
    return unused;
}

int main(void) {
    char alternate[1 << 16];
    pthread_t other;
    schedule();
    sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
    for (escapes = 0; escapes < 2; escapes++)
        interrupted();
    catcher(4000);
    descend(200);
#ifdef ALONE
    return 0;
#endif
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_create(&other, NULL, thread, NULL);
    pthread_barrier_wait(&barrier);
    prctl(PR_SET_NAME, "main");
    pthread_setname_np(other, "renamed");
    pthread_barrier_wait(&barrier);
    return pthread_join(other, NULL);
}
