// Runs two libraries at one address, takes a signal, and then does it all again after an exec.
#include <dlfcn.h>
#include <signal.h>
#include <stddef.h>
#include <unistd.h>

static void on_signal(int number) { (void)number; }

// It gives the page at which the library had its code.
static size_t use(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    int (*run)(void) = dlsym(library, "run");
    run();
    dlclose(library);
    return (size_t)run / 4096;
}

int main(int count, char **arguments) {
    if (use("./first.so") != use("./second.so")) return 1;
    signal(SIGUSR1, on_signal);
    raise(SIGUSR1);
    return count > 1 ? 0 : execl(arguments[0], arguments[0], "again", NULL);
}
