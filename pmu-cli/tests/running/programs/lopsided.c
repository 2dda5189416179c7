/* One side of its branch is taken 99 times as often as the other. */
volatile long sink;

__attribute__((noinline)) void often(long n) { sink += n; }
__attribute__((noinline)) void seldom(long n) { sink -= n; }

int main(void) {
    for (long n = 0; n < 3000000; n++) {
        if (n % 100 == 0)
            seldom(n);
        else
            often(n);
    }
}
