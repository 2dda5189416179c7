/* Runs code that is in no file: two functions at one address, a patched one of its own, and the
 * vDSO's. Each is run by a thread and by a child too. */
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static const char LOOP[] = "\xB9\x05\0\0\0\xFF\xC9\x75\xFC\xC3"; /* five turns, and ret */
static const char JUMPS[] = "\x90\xEB\x01\xCC\x90\x90\xC3";
static char *page;

__attribute__((naked, noinline)) static void patched(void) { __asm__("nop; nop; nop; nop; ret"); }

static void *run(void *unused) {
    ((void (*)(void))page)();
    patched();
    return unused;
}

int main(void) {
    int all = PROT_READ | PROT_WRITE | PROT_EXEC;
    struct timespec now;
    pthread_t thread;
    page = mmap(0, 4096, all, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(page, LOOP, sizeof LOOP);
    run(0);
    memcpy(page, JUMPS, sizeof JUMPS);
    mprotect((void *)((long)patched & -4096), 8192, all);
    memcpy(patched, "\xEB\x02", 2);
    run(0);
    pthread_create(&thread, 0, run, 0);
    pthread_join(thread, 0);
    if (fork() == 0) _exit(run(0) != 0);
    wait(0);
    return clock_gettime(CLOCK_MONOTONIC, &now);
}
