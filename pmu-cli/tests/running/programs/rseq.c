// Threads add to counters of their CPUs with no lock, in a restartable sequence, while signals interrupt them.
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/rseq.h>
#include <sys/time.h>

enum { THREADS = 4, TURNS = 200, MOST_CPUS = 4096 };

static long counters[MOST_CPUS];
static long signalled;

static __attribute__((noinline)) int try_to_add(void) {
    struct rseq *own = (struct rseq *)((char *)__builtin_thread_pointer() + __rseq_offset);
    const int cpu = *(volatile unsigned *)&own->cpu_id_start;
    __asm__ goto(".pushsection .data; .balign 32; 3: .long 0, 0; .quad 1f, 2f - 1f, 4f; .popsection;"
                 "lea 3b(%%rip), %%rax; mov %%rax, %0;"
                 "1: cmp %1, %2; jne 4f; mov %3, %%rax; inc %%rax; jmp 5f; 5: mov %%rax, %3; 2:"
                 ".pushsection .text.aborts, \"ax\"; .long %c4; 4: jmp %l5; .popsection"
                 :
                 : "m"(own->rseq_cs), "m"(own->cpu_id), "r"(cpu), "m"(counters[cpu]), "i"(RSEQ_SIG)
                 : "rax", "memory"
                 : aborted);
    return 1;
aborted:
    return 0;
}

static void on_timer(int number) {
    (void)number;
    __atomic_fetch_add(&signalled, try_to_add(), __ATOMIC_SEQ_CST);
}

static void *work(void *unused) {
    for (int added = 0; added < TURNS;)
        added += try_to_add();
    return unused;
}

int main(void) {
    pthread_t threads[THREADS];
    long sum = 0;
    signal(SIGALRM, on_timer);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL);
    for (int index = 1; index < THREADS; index++)
        pthread_create(&threads[index], NULL, work, NULL);
    work(NULL);
    for (int index = 1; index < THREADS; index++)
        pthread_join(threads[index], NULL);
    signal(SIGALRM, SIG_IGN);
    for (int cpu = 0; cpu < MOST_CPUS; cpu++)
        sum += counters[cpu];
    printf("%ld\n", sum - signalled);
}
