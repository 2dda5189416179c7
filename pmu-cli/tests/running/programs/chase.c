/* With "chase", follows pointers through 16 MiB. With "coin", branches on random bits. */
static unsigned next[1 << 22];
static volatile unsigned sink;

int main(int count, char **words) {
    unsigned at = 1;
    if (count > 1 && words[1][1] == 'h') {
        for (unsigned i = 0; i < 1 << 22; i += 16) next[i] = (i * 20021 + 16 * 12345) % (1 << 22);
        at = 0;
        for (int i = 0; i < 1000000; i++) at = next[at];
    } else {
        for (int i = 0; i < 500000; i++) {
            at ^= at << 13, at ^= at >> 17, at ^= at << 5;
            if (at & 256) sink = 1;
        }
    }
    sink = at;
    return 0;
}
