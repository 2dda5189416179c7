// Threads race on one word while a timer's signals interrupt them. The output depends on the very
// instruction at which each was preempted, so a replay prints the same only if the PMU counts exactly.
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

enum { THREADS = 4, STEPS = 30000 };

static volatile unsigned long hash, last, switches;
static pthread_barrier_t barrier;

static void mix(unsigned long value) {
    hash = hash * 31 + value;
}

static void *race(void *number) {
    pthread_barrier_wait(&barrier);
    for (int step = 0; step < STEPS; step++) {
        mix((unsigned long)number);
        switches += last != (unsigned long)number;
        last = (unsigned long)number;
    }
    return NULL;
}

static void on_timer(int number) {
    mix(number);
}

int main(void) {
    pthread_t threads[THREADS];
    const struct timeval interval = {.tv_usec = 50000};
    signal(SIGALRM, on_timer);
    setitimer(ITIMER_REAL, &(struct itimerval){interval, interval}, NULL);
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (long number = 0; number < THREADS; number++)
        pthread_create(&threads[number], NULL, race, (void *)(number + 1));
    for (int number = 0; number < THREADS; number++)
        pthread_join(threads[number], NULL);
    printf("%lu switches, hash %lu\n", switches, hash);
}
