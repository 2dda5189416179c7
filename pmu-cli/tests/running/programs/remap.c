/* Reads one address as small pages, as a huge page if Linux gives one, and as small pages again.
 * All are gone before it ends. It prints the size that each were of. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#define HUGE (2 << 20)
#define AT ((char *)0x70000000)

static int page_size(void) {
    char line[512];
    long kibibytes = 0;
    FILE *smaps = fopen("/proc/self/smaps", "r");
    while (fgets(line, sizeof line, smaps) && strncmp(line, "70000000-", 9)) continue;
    while (fgets(line, sizeof line, smaps) && !sscanf(line, "AnonHugePages: %ld", &kibibytes)) continue;
    return kibibytes ? HUGE : 4096;
}

/* Each phase reads its own 64 KiB, so an address says which it was of. */
static void use(int phase, int advice) {
    mmap(AT, HUGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    madvise(AT, HUGE, advice);
    AT[0] = 1;
    for (int at = 0; at < 1 << 16; at += 64) ((volatile char *)AT)[phase << 16 | at];
    printf("%d\n", page_size());
    munmap(AT, HUGE);
}

int main(void) {
    use(1, MADV_NOHUGEPAGE);
    use(2, MADV_HUGEPAGE);
    use(3, MADV_NOHUGEPAGE);
}
