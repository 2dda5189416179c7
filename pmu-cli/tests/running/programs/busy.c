/* Spends a million turns each in a thread, a child, a signal handler, a library that it loads, and
   code that it writes. Each is reached through `outer` and `inner`. */
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SPIN(name) \
    __attribute__((noinline)) void name(void) { \
        long turns = 1000000; \
        __asm__ volatile("1: dec %0; jnz 1b" : "+r"(turns)); \
    }

#ifdef LIBRARY
SPIN(in_library)
#else
SPIN(in_thread)
SPIN(in_child)
SPIN(in_handler)
SPIN(after_longjmp)

static jmp_buf back;
static volatile int calls;

__attribute__((noinline)) void inner(void (*work)(void)) { work(), calls++; }
__attribute__((noinline)) void outer(void (*work)(void)) { inner(work), calls++; }
static void leap(void) { longjmp(back, 1); }
static void *thread(void *unused) { return outer(in_thread), unused; }
static void handler(int signal) { (void)signal, outer(in_handler), calls++; }

int main(void) {
    pthread_t other;
    pthread_create(&other, 0, thread, 0);
    if (fork() == 0) outer(in_child), _exit(0);
    signal(SIGUSR1, handler), raise(SIGUSR1);
    if (!setjmp(back)) outer(leap);
    outer(after_longjmp);
    outer((void (*)(void))dlsym(dlopen("./library.so", RTLD_NOW), "in_library"));

    /* The same address holds two loops in turn: 500,000 turns of 2 instructions, then of 3. */
    void *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    outer((void (*)(void))memcpy(code, "\xb9\x20\xa1\x07\x00\xff\xc9\x75\xfc\xc3", 10));
    outer((void (*)(void))memcpy(code, "\xb9\x20\xa1\x07\x00\x90\xff\xc9\x75\xfb\xc3", 11));
    pthread_join(other, 0), wait(0);
    return 0;
}
#endif
