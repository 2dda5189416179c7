/* Preloaded, it makes a fork send the parent SIGTERM, and hold the child back meanwhile. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

pid_t fork(void) {
    pid_t child = ((pid_t (*)(void))dlsym(RTLD_NEXT, "fork"))();
    if (child)
        raise(SIGTERM);
    else
        usleep(200000);
    return child;
}
