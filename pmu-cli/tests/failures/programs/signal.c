/* Preloaded, it sends the process the signal SIGNAL just before each call of the function AT. */
#define _GNU_SOURCE
#include <dlfcn.h>

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

/* Their headers would declare AT with its own types. */
int getpid(void), kill(int, int);

int AT(long first, long second) {
    kill(getpid(), SIGNAL);
    return ((int (*)(long, long))dlsym(RTLD_NEXT, NAME_OF(AT)))(first, second);
}
