// Built with several names and numbers of turns, into libraries that branch differently.
__attribute__((noinline)) static int NAME(int turn) { return turn * TURNS; }

int run(void) {
    int sum = 0;
    for (int turn = 0; turn < TURNS; turn++) sum += NAME(turn) + (TURNS > 3 && turn % 2 ? 7 : 0);
    return sum;
}
