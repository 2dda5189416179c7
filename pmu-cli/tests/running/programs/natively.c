// Things that a program does which an engine could get wrong. The argument names one, and each prints what it has
// seen, so that the output can be compared with that of a native run.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

static char *self;
static volatile long counter;
static sigjmp_buf escape;

static void handle(int number, void (*handler)(int, siginfo_t *, void *), int flags) {
    sigaction(number, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags}, NULL);
}

static void count(int number, siginfo_t *info, void *context) {
    (void)number, (void)info, (void)context;
    counter++;
}

static void tick_every(long microseconds) {
    setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL);
}

static int status_of(pid_t child) {
    int status = -1;
    waitpid(child, &status, 0);
    return status;
}

static void *add(void *turns) {
    for (long turn = 0; turn < (long)turns; turn++)
        __atomic_fetch_add(&counter, 1, __ATOMIC_SEQ_CST);
    return NULL;
}

static void in_threads(int number, void *(*work)(void *), long argument) {
    pthread_t threads[number];
    for (int index = 0; index < number; index++)
        pthread_create(&threads[index], NULL, work, (void *)argument);
    for (int index = 0; index < number; index++)
        pthread_join(threads[index], NULL);
}

static void *sleep_for_ever(void *unused) {
    for (;;)
        pause();
    return unused;
}

static void threads(void) {
    in_threads(40, add, 1000);
    printf("%ld\n", counter);
}

static void fork_with_threads(void) {
    pthread_t sleeper;
    pthread_create(&sleeper, NULL, sleep_for_ever, NULL);
    pid_t child = fork();
    if (child == 0) {
        in_threads(2, add, 20);
        _exit(counter);
    }
    printf("%x\n", status_of(child));
}

static void *exec_self(void *unused) {
    syscall(SYS_execveat, open(self, O_RDONLY), "", (char *[]){self, "own_files", NULL}, environ, AT_EMPTY_PATH);
    return unused;
}

static void spawning(void) {
    pid_t child;
    printf("%s\n", strerror(posix_spawn(&child, "/missing", NULL, NULL, (char *[]){"missing", NULL}, environ)));
    if ((child = vfork()) == 0) {
        counter = 7;
        _exit(3);
    }
    printf("%ld %x\n", counter, status_of(child));
    fflush(stdout);
    in_threads(1, exec_self, 0);
}

static void own_files(void) {
    char path[4096] = "";
    printf("%d %s %d\n", readlink("/proc/self/exe", path, sizeof path - 1) > 0, strrchr(path, '/'), dup(0));
}

typedef int (*code)(void);

static void write_code(unsigned char *place, int value) {
    memcpy(place, (unsigned char[]){0xB8, value, 0, 0, 0, 0xC3}, 6);
}

static void changing_code(void) {
    const int all = PROT_READ | PROT_WRITE | PROT_EXEC, file = memfd_create("code", 0);
    if (ftruncate(file, 4096) != 0)
        abort();
    unsigned char *both = mmap(NULL, 4096, all, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned char *flipped = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned char *written = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    code shared = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
    code private = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
    for (int value = 1; value <= 3; value++) {
        write_code(both, value);
        write_code(written, 10 + value);
        mprotect(flipped, 4096, PROT_READ | PROT_WRITE);
        write_code(flipped, 20 + value);
        mprotect(flipped, 4096, PROT_READ | PROT_EXEC);
        printf("%d %d %d %d\n", ((code)both)(), shared(), private(), ((code)flipped)());
    }
    // The first instruction changes the operand of the second.
    memcpy(both, (unsigned char[]){0xFE, 0x05, 1, 0, 0, 0, 0xB8, 0, 0, 0, 0, 0xC3}, 12);
    for (int turn = 0; turn < 3; turn++)
        printf("%d\n", ((code)both)());
    const int memory = open("/proc/self/mem", O_RDWR);
    for (char value = 30; value < 33; value++)
        printf("%d\n", pwrite(memory, &value, 1, (off_t)flipped + 1) == 1 ? ((code)flipped)() : -1);
}

static void fork_from_written_code(void) {
    void *place = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(place, (unsigned char[]){0xB8, SYS_fork, 0, 0, 0, 0x0F, 0x05, 0xC3}, 8);
    const pid_t child = ((code)place)();
    if (child == 0)
        _exit(4);
    printf("%x\n", status_of(child));
}

extern char faulting[];

static void on_fault(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    printf("%d %d %p %lld %llx %llx %llx\n", number, info->si_code, info->si_addr,
           registers[REG_RIP] - (greg_t)faulting, registers[REG_RCX], registers[REG_RAX], registers[REG_ERR]);
    siglongjmp(escape, 1);
}

static void faults(void) {
    static char stack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    handle(SIGSEGV, on_fault, SA_ONSTACK);
    for (volatile int turn = 0; turn < 2; turn++)
        if (!sigsetjmp(escape, 1))
            __asm__ volatile("mov $0x1234, %%ecx; mov $0x48, %%eax; faulting: incl (%%rax)" ::: "rax", "rcx");
}

static void on_trap(int number, siginfo_t *info, void *context) {
    count(number, info, context);
    if (counter == 5)
        ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] &= ~0x100;
}

static void traps(void) {
    sigset_t all, old;
    handle(SIGTRAP, on_trap, 0);
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    add((void *)100);
    raise(SIGTRAP);
    printf("%ld\n", counter);
    sigprocmask(SIG_UNBLOCK, &all, &old);
    printf("%ld\n", counter);
    counter = 0;
    raise(SIGTRAP);
    __asm__ volatile("int3; sub $128, %rsp; pushf; orl $0x100, (%rsp); popf; nop; nop; nop; nop; add $128, %rsp");
    signal(SIGTRAP, SIG_IGN);
    raise(SIGTRAP);
    printf("%d %ld %d\n", sigismember(&old, SIGTRAP), counter, signal(SIGTRAP, SIG_DFL) == SIG_IGN);
}

static void job_control(void) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        raise(SIGSTOP);
        _exit(5);
    }
    waitpid(child, &status, WUNTRACED);
    usleep(20000);
    printf("%x %d\n", status, waitpid(child, &status, WNOHANG));
    kill(child, SIGCONT);
    printf("%x\n", status_of(child));
}

static void interrupted_calls(void) {
    struct epoll_event event;
    int ends[2];
    signal(SIGALRM, SIG_IGN);
    tick_every(5000);
    printf("%d\n", epoll_wait(epoll_create(1), &event, 1, 30));
    handle(SIGALRM, count, 0);
    tick_every(20000);
    printf("%d\n", pipe(ends) == 0 && read(ends[0], &event, 1) == -1 && errno == EINTR);
    printf("%d\n", epoll_wait(epoll_create(1), &event, 1, -1) == -1 && errno == EINTR);
    tick_every(0);
}

static void ends_after(long microseconds) {
    if (fork() == 0)
        _exit(usleep(microseconds));
}

static long milliseconds(void) {
    struct timeval now;
    gettimeofday(&now, NULL);
    return now.tv_sec * 1000 + now.tv_usec / 1000;
}

// A child's end is a signal that is ignored, and natively wakes nothing.
static void ignored_signals(void) {
    static char bytes[1 << 20];
    struct iovec halves[] = {{bytes, sizeof bytes / 2}, {bytes + sizeof bytes / 2, sizeof bytes / 2}};
    struct epoll_event event;
    int ends[2];
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    bytes[sizeof bytes - 1] = 7;
    for (int way = 0; way < 3; way++) {
        ends_after(10000), ends_after(30000);
        const pid_t reader = fork();
        if (reader == 0) {
            usleep(60000);
            bytes[sizeof bytes - 1] = 0;
            _exit(recv(ends[1], bytes, sizeof bytes, MSG_WAITALL) == sizeof bytes ? bytes[sizeof bytes - 1] : 0);
        }
        printf("%ld ", way == 0   ? write(ends[0], bytes, sizeof bytes)
                       : way == 1 ? writev(ends[0], halves, 2)
                                  : sendmsg(ends[0], &(struct msghdr){.msg_iov = halves, .msg_iovlen = 2}, 0));
        printf("%x\n", status_of(reader));
    }
    setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 40000}, sizeof(struct timeval));
    ends_after(10000);
    printf("%d\n", read(ends[0], bytes, 1) == -1 && errno == EAGAIN);
    sigset_t none;
    sigemptyset(&none);
    ends_after(10000), ends_after(25000);
    printf("%d\n", sigtimedwait(&none, NULL, &(struct timespec){0, 50000000}) == -1 && errno == EAGAIN);
    ends_after(10000);
    const long start = milliseconds();
    printf("%d\n", epoll_wait(epoll_create(1), &event, 1, 50) == 0 && milliseconds() - start >= 50);
}

static void *fork_for_ever(void *unused) {
    for (pid_t child; (child = fork()) != 0;)
        status_of(child);
    _exit(unused != NULL);
}

// The pipe ends only once each child has, also one whose parent was killed as it forked.
static void orphans(void) {
    for (int turn = 0; turn < 10; turn++) {
        int ends[2];
        pthread_t thread;
        if (pipe(ends) == 0 && fork() == 0) {
            for (int index = 0; index < 3; index++)
                pthread_create(&thread, NULL, fork_for_ever, NULL);
            _exit(usleep(5000));
        }
        close(ends[1]);
        printf("%ld", read(ends[0], &thread, 1));
        wait(NULL);
    }
}

static void on_sigsys(int number, siginfo_t *info, void *context) {
    printf("%d %d\n", number, (greg_t)info->si_call_addr == ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP]);
}

static void forbid(int call, int action) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, filter});
}

static void seccomp(void) {
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    handle(SIGSYS, on_sigsys, 0);
    getppid();
    forbid(SYS_getppid, SECCOMP_RET_TRAP);
    getppid();
    forbid(SYS_memfd_create, SECCOMP_RET_KILL_PROCESS);
    pid_t child = fork();
    if (child == 0)
        _exit(9);
    printf("%x\n", status_of(child));
}

static void segments(void) {
    static long words[2] = {11, 22};
    long value, base;
    syscall(SYS_arch_prctl, 0x1001, words);
    __asm__ volatile("mov %%gs:8, %0" : "=r"(value));
    syscall(SYS_arch_prctl, 0x1004, &base);
    printf("%ld %d\n", value, base == (long)words);
}

static const struct {
    const char *name;
    void (*run)(void);
} CASES[] = {
    {"threads", threads},         {"fork_with_threads", fork_with_threads},
    {"spawning", spawning},       {"own_files", own_files},
    {"faults", faults},           {"changing_code", changing_code},
    {"traps", traps},             {"job_control", job_control},
    {"seccomp", seccomp},         {"interrupted_calls", interrupted_calls},
    {"segments", segments},       {"ignored_signals", ignored_signals},
    {"orphans", orphans},         {"fork_from_written_code", fork_from_written_code},
};

int main(int count, char **arguments) {
    self = arguments[0];
    for (size_t index = 0; index < sizeof CASES / sizeof *CASES; index++)
        if (count == 1)
            puts(CASES[index].name);
        else if (strcmp(arguments[1], CASES[index].name) == 0)
            CASES[index].run();
    return 0;
}
