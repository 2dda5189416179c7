/* The manual's `./program`. It follows links through 4 MiB, and so misses the caches. */
#define LINKS (1 << 20)
static unsigned next[LINKS];

__attribute__((noinline)) void shuffle(void) {
    for (unsigned at = 0; at < LINKS; at += 16) next[at] = (at * 20021 + 16 * 12345) % LINKS;
}

__attribute__((noinline)) unsigned follow(unsigned at) {
    for (int step = 0; step < 200000; step++) at = next[at];
    return at;
}

int main(void) {
    shuffle();
    return follow(0) % 16;
}
