/* A checkpoint that meets a fork, an exec or an exit kills the process or the coordinator about one
 * time in fifteen (DMTCP 4.2.0). So processes leave a mark while they are in one of those, and begin
 * none while the file `closed` exists. turnstile.py closes it, and waits for the marks to go.
 *
 * A mark is a symbolic link named PID, or PID.SERIAL for a fork. That of an exit outlives its process.
 */
#include "interpose.h"
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

__attribute__((weak)) pid_t dmtcp_virtual_to_real_pid(pid_t);
int dmtcp_execvpe(const char *file, char *const argv[], char *const env[]);

typedef char path[PATH_MAX];

static void name_mark(path mark, const char *suffix) {
    pid_t pid = dmtcp_virtual_to_real_pid ? dmtcp_virtual_to_real_pid(getpid()) : getpid();
    snprintf(mark, sizeof(path), "%sengine/turnstile/%d%s", scratch(), pid, suffix);
}

static void leave(const path mark) {
    int saved_errno = errno;
    syscall(SYS_unlinkat, AT_FDCWD, mark, 0);
    errno = saved_errno;
}

static void enter(path mark, const char *suffix) {
    path closed;
    snprintf(closed, sizeof closed, "%sengine/turnstile/closed", scratch());
    for (;;) {
        name_mark(mark, suffix); /* Each time, since a restart changes the real pid. */
        syscall(SYS_symlinkat, ".", AT_FDCWD, mark);
        if (syscall(SYS_faccessat, AT_FDCWD, closed, F_OK) != 0)
            return;
        leave(mark);
        while (syscall(SYS_faccessat, AT_FDCWD, closed, F_OK) == 0)
            nanosleep(&(struct timespec){0, 2000000}, NULL);
    }
}

/* Ends an exec, and clears what an earlier process with this pid left. */
__attribute__((constructor)) static void arrive(void) {
    path mark;
    name_mark(mark, "");
    leave(mark);
}

/* Runs before DMTCP's own destructor. */
__attribute__((destructor)) static void depart(void) {
    path mark;
    enter(mark, "");
}

pid_t fork(void) {
    static unsigned forks;
    char suffix[16];
    path mark;
    sprintf(suffix, ".%u", __atomic_fetch_add(&forks, 1, __ATOMIC_RELAXED));
    enter(mark, suffix);
    pid_t child = NEXT(fork)();
    if (child == 0)
        arrive();
    if (child <= 0)
        leave(mark);
    return child;
}

/* Every exec comes through here. */
int dmtcp_execvpe(const char *file, char *const argv[], char *const env[]) {
    path mark;
    enter(mark, "");
    int result = NEXT(dmtcp_execvpe)(file, argv, env);
    leave(mark);
    return result;
}

void _exit(int status) {
    depart();
    NEXT(_exit)(status);
    __builtin_unreachable();
}
