// Prints each of the values that differ between runs and between hosts.
#include <cpuid.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>
#include <x86intrin.h>

int main(void) {
    unsigned vendor[4] = {0}, signature, unused;
    unsigned long random;
    __cpuid(0, unused, vendor[0], vendor[2], vendor[1]);
    __cpuid(1, signature, unused, unused, unused);
    __asm__ volatile("rdrand %0" : "=r"(random));
    printf("%s %x\n%llu\n%lx\n%lx\n", (char *)vendor, signature, __rdtsc(), random, *(long *)getauxval(AT_RANDOM));
    fflush(stdout);
    if (fork() != 0)
        wait(NULL);
    return getrandom(&random, sizeof random, 0) != sizeof random || printf("%lx\n", random) < 0;
}
