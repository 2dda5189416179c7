/* Prints some of its own addresses, and then its mappings. */
#include <stdio.h>

#define SHOW(name, address) printf("%s %lx\n", name, (unsigned long)(address))

int table[64] = {1};
char zeros[1 << 20];

__attribute__((noinline)) void leaf(void) { SHOW("in_inlined", __builtin_return_address(0)); }

static inline __attribute__((always_inline)) void inlined(void) {
    leaf();
}

__attribute__((noinline)) void outer(void) {
    inlined();
    SHOW("in_main", __builtin_return_address(0));
}

static __attribute__((noinline)) int hidden(int x) { return 3 * x + table[x]; }

void cxx(void) __asm__("_ZN5shape4areaIiEET_S1_");
void cxx(void) { table[1]++; }
void rust(void) __asm__("_ZN45_$LT$$u5b$u8$u3b$$u20$4$u5d$$u20$as$u20$T$GT$1f17h0123456789abcdefE");
void rust(void) { table[2]++; }

__asm__(".text\nlabel: nop");
void label(void);

int main(void) {
    unsigned long stub;
    char line[4096];
    outer();
    __asm__("lea puts@PLT(%%rip), %0" : "=r"(stub));
    SHOW("stub", stub);
    SHOW("leaf", leaf);
    SHOW("hidden", hidden);
    SHOW("label", label);
    SHOW("cxx", cxx);
    SHOW("rust", rust);
    SHOW("table", &table[5]);
    SHOW("zeros", &zeros[500000]);
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
        printf("map %s", line);
    return 0;
}
