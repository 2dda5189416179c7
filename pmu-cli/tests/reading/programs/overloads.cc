// Two overloads of `step` that take 30% each, and `hot`, which takes 40%.
#define SPIN(rounds) for (int round = 0; round < (rounds); round++) counter = counter + 1

volatile int counter;

STEP void step(int) { SPIN(3000); }
STEP void step(long) { SPIN(3000); }
__attribute__((noinline)) void hot() { SPIN(4000); }

extern "C" void _start() {
    step(0);
    step(0L);
    hot();
    __asm__ volatile("syscall" : : "a"(60), "D"(0));
}
