/* Branches, and calls a library far away, until a timer has interrupted it twenty times. */
#include <signal.h>
#include <stdlib.h>
#include <sys/time.h>

static volatile int alarms, sink;

void handler(int signal) { alarms++; }

__attribute__((noinline)) static void work(int turn) {
    for (int left = rand() % 8; left > 0; left--) sink += turn;
}

int main(void) {
    struct itimerval often = {{0, 200}, {0, 200}}, never = {0};
    signal(SIGALRM, handler);
    setitimer(ITIMER_REAL, &often, 0);
    for (int turn = 0; alarms < 20 || turn < 10000; turn++) work(turn);
    return setitimer(ITIMER_REAL, &never, 0);
}
