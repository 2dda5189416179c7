/* Spends three quarters of its instructions in one function, and a quarter in the other. */
static volatile unsigned long sink;

__attribute__((noinline)) void three_quarters(void) {
    for (int i = 0; i < 9000; i++) sink += i;
}

__attribute__((noinline)) void one_quarter(void) {
    for (int i = 0; i < 3000; i++) sink ^= i;
}

int main(void) {
    for (int round = 0; round < 40; round++) {
        three_quarters();
        one_quarter();
    }
    return 0;
}
