/* DMTCP (4.2.0) does not save a child that has ended and not yet been waited for: after a restart
 * its parent gets ECHILD, and the exit status is lost. So stream.c reaps such children before each
 * image is written, and the functions here hand them out from memory.
 */
#include "interpose.h"

#include <errno.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>

__attribute__((weak)) pid_t dmtcp_real_to_virtual_pid(pid_t);

enum { MOST_ZOMBIES = 4096, LONGEST_NAP_NS = 10 * 1000 * 1000 };

static struct zombie {
    pid_t pid;
    int status;
    struct rusage usage;
} zombies[MOST_ZOMBIES];
static int slots_used;

/* Called while every other thread is suspended. `reap` is the C library's own wait4. */
void ckptorch_collect_zombies(__typeof__(&wait4) reap) {
    for (int slot = 0; slot < MOST_ZOMBIES; slot++) {
        struct zombie *zombie = &zombies[slot];
        if (zombie->pid)
            continue;
        pid_t pid = reap(-1, &zombie->status, WNOHANG, &zombie->usage);
        if (pid <= 0)
            return;
        zombie->pid = dmtcp_real_to_virtual_pid(pid);
        slots_used = slot < slots_used ? slots_used : slot + 1;
    }
}

static void forget_zombies(void) {
    memset(zombies, 0, slots_used * sizeof *zombies);
    slots_used = 0;
}

/* A request for a process group is taken as one for any child. */
static bool find(pid_t wanted, bool remove, struct zombie *found) {
    for (int slot = 0; slot < slots_used; slot++) {
        *found = zombies[slot];
        pid_t pid = found->pid;
        if (pid && (wanted <= 0 || wanted == pid) &&
            (!remove || __sync_bool_compare_and_swap(&zombies[slot].pid, pid, 0)))
            return true;
    }
    return false;
}

/* DMTCP polls as well, but its naps grow to a second, which slows shell scripts down. */
static void nap(long *nanoseconds) {
    nanosleep(&(struct timespec){0, *nanoseconds}, NULL);
    *nanoseconds += *nanoseconds < LONGEST_NAP_NS ? *nanoseconds / 2 : 0;
}

pid_t wait4(pid_t pid, int *status, int options, struct rusage *usage) {
    struct zombie zombie;
    int saved_errno = errno;
    for (long pause = 10000; !find(pid, true, &zombie); nap(&pause)) {
        pid_t result = NEXT(wait4)(pid, status, options | WNOHANG, usage);
        if (result <= 0 && find(pid, true, &zombie)) /* A checkpoint came in between. */
            break;
        if (result != 0 || (options & WNOHANG))
            return result;
    }
    if (status)
        *status = zombie.status;
    if (usage)
        *usage = zombie.usage;
    errno = saved_errno;
    return zombie.pid;
}

pid_t wait(int *status) { return wait4(-1, status, 0, NULL); }
pid_t waitpid(pid_t pid, int *status, int options) { return wait4(pid, status, options, NULL); }
pid_t wait3(int *status, int options, struct rusage *use) { return wait4(-1, status, options, use); }

static bool report(idtype_t kind, id_t id, siginfo_t *info, int options) {
    struct zombie zombie;
    if (!(options & WEXITED) || (kind != P_PID && kind != P_ALL && kind != P_PGID) ||
        !find(kind == P_PID ? (pid_t)id : -1, !(options & WNOWAIT), &zombie))
        return false;
    bool exited = WIFEXITED(zombie.status);
    *info = (siginfo_t){.si_signo = SIGCHLD, .si_code = exited ? CLD_EXITED : CLD_KILLED};
    info->si_pid = zombie.pid;
    info->si_status = exited ? WEXITSTATUS(zombie.status) : WTERMSIG(zombie.status);
    return true;
}

int waitid(idtype_t kind, id_t id, siginfo_t *info, int options) {
    siginfo_t unused;
    info = info ? info : &unused;
    for (long pause = 10000; !report(kind, id, info, options); nap(&pause)) {
        int result = NEXT(waitid)(kind, id, info, options | WNOHANG);
        if ((result != 0 || !info->si_pid) && report(kind, id, info, options))
            break;
        if (result != 0 || info->si_pid || (options & WNOHANG))
            return result;
    }
    return 0;
}

__attribute__((constructor)) static void forget_at_each_fork(void) {
    pthread_atfork(NULL, NULL, forget_zombies);
}
