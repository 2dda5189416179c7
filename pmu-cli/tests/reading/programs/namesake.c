/* Built twice, as two files of one program that each have a static `step` and a static `counter`.
 * The first also has `hot` and `_start`. All rounds cost the same. */
#define SPIN(rounds) for (int round = 0; round < (rounds); round++) counter++

static volatile int counter;

static STEP void step(void) { SPIN(3000); }

#ifdef FIRST
void (*second(void))(void);

__attribute__((noinline)) void hot(void) { SPIN(4000); }

void _start(void) {
    step();
    second()();
    hot();
    __asm__ volatile("syscall" : : "a"(60), "D"(0));
}
#else
static void caller(void) { step(); }
void (*second(void))(void) { return OTHER; }
#endif
