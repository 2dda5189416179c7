// Three equal calls, with a system call before each.

#include <unistd.h>

static volatile int turns;

__attribute__((noinline)) static void work(void) {
    for (int turn = 0; turn < 100000; turn++) turns++;
}

int main(void) {
    for (int call = 0; call < 3; call++) {
        getppid();
        work();
    }
}
