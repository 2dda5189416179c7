/* Spends its time in a few functions, three calls deep, in two processes, and touches new pages. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

volatile long sink;

__attribute__((noinline)) void spin(long turns) {
    while (turns--) sink++;
}

__attribute__((noinline)) void touch(void) {
    volatile char *memory = malloc(200 * 4096);
    for (int page = 0; page < 200; page++) memory[page * 4096] = 1;
}

__attribute__((noinline)) void heavy(void) { spin(3 * TURNS); }
__attribute__((noinline)) void light(void) { spin(TURNS); }

int main(void) {
    int child = fork();
    touch();
    heavy();
    light();
    if (child) wait(0);
    return 0;
}
