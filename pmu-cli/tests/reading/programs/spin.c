/* Spends its time in one static function, which -DSPIN names. -DPAD moves it. */
static volatile int counter;

#ifdef PAD
void pad(void) { counter = 1; }
#endif

/* A global label with no size, which must not give its name to the code after it. */
__asm__(".text\n.globl label\nlabel: nop");

static void SPIN(void) {
    for (int round = 0; round < ROUNDS; round++) counter++;
}

void _start(void) {
    SPIN();
    __asm__ volatile("syscall" : : "a"(60), "D"(0));
}
