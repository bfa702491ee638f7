/* DMTCP (4.2.0) does not save a child that has ended and not yet been waited for: after a restart
 * its parent gets ECHILD, and the exit status is lost. So stream.c reaps such children before each
 * image is written, and the functions here report them from memory.
 */
#include "interpose.h"

#include <errno.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>

__attribute__((weak)) pid_t dmtcp_real_to_virtual_pid(pid_t);

enum { MOST_ZOMBIES = 4096, BEING_FILLED = -1, LONGEST_NAP_NS = 10 * 1000 * 1000 };

static struct zombie {
    pid_t pid;
    int status;
    struct rusage usage;
} zombies[MOST_ZOMBIES];
static int slots_used;

static pid_t same_pid(pid_t pid) { return pid; }

/* Moves a child that has ended, if there is one, into a free slot. */
static bool keep(pid_t wanted, __typeof__(&wait4) reap, pid_t (*translate)(pid_t)) {
    for (int slot = 0; slot < MOST_ZOMBIES; slot++) {
        struct zombie *zombie = &zombies[slot];
        if (!__sync_bool_compare_and_swap(&zombie->pid, 0, BEING_FILLED))
            continue;
        __sync_bool_compare_and_swap(&slots_used, slot, slot + 1);
        pid_t pid = reap(wanted, &zombie->status, WNOHANG, &zombie->usage);
        __atomic_store_n(&zombie->pid, pid > 0 ? translate(pid) : 0, __ATOMIC_RELEASE);
        return pid > 0;
    }
    return false;
}

/* Called while every other thread is suspended. `reap` is the C library's own wait4. */
void ckptorch_collect_zombies(__typeof__(&wait4) reap) {
    while (keep(-1, reap, dmtcp_real_to_virtual_pid))
        continue;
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
        if (pid > 0 && (wanted <= 0 || wanted == pid) &&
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

/* Reports a child's exit without DMTCP's waitid, which forgets the child's pid even with WNOWAIT. */
static bool report_end(pid_t wanted, siginfo_t *info, int options) {
    struct zombie zombie;
    if (!find(wanted, false, &zombie))
        keep(wanted, NEXT(wait4), same_pid);
    if (!find(wanted, !(options & WNOWAIT), &zombie))
        return false;
    bool exited = WIFEXITED(zombie.status);
    *info = (siginfo_t){.si_signo = SIGCHLD, .si_code = exited ? CLD_EXITED : CLD_KILLED};
    info->si_pid = zombie.pid;
    info->si_status = exited ? WEXITSTATUS(zombie.status) : WTERMSIG(zombie.status);
    return true;
}

int waitid(idtype_t kind, id_t id, siginfo_t *info, int options) {
    if ((kind != P_PID && kind != P_ALL) || (options & ~(WNOHANG | WNOWAIT)) != WEXITED || !info)
        return NEXT(waitid)(kind, id, info, options);
    pid_t wanted = kind == P_PID ? (pid_t)id : -1;
    for (long pause = 10000;; nap(&pause)) {
        errno = 0;
        if (report_end(wanted, info, options))
            return 0;
        if (errno == ECHILD)
            return -1;
        if (options & WNOHANG) {
            info->si_pid = info->si_signo = 0;
            return 0;
        }
    }
}

__attribute__((constructor)) static void forget_at_each_fork(void) {
    pthread_atfork(NULL, NULL, forget_zombies);
}
