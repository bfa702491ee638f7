/* Preloaded into jobs under CRIU, so that a save or a restore does not cut a wait short.
 *
 * After either, a sleep, a poll or an epoll_wait fails with EINTR (CRIU 4.2), and a program cannot
 * tell that from a signal. ppoll goes on instead, for the time that was left, so these all wait there.
 */
#include "interpose.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

enum { BILLION = 1000000000 };
static const struct timespec NO_TIME;

static struct timespec from_now(struct timespec span) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    long nanoseconds = now.tv_nsec + span.tv_nsec;
    return (struct timespec){now.tv_sec + span.tv_sec + nanoseconds / BILLION, nanoseconds % BILLION};
}

static struct timespec until(struct timespec end) {
    struct timespec now = from_now(NO_TIME);
    struct timespec left = {end.tv_sec - now.tv_sec, end.tv_nsec - now.tv_nsec};
    if (left.tv_nsec < 0)
        left = (struct timespec){left.tv_sec - 1, left.tv_nsec + BILLION};
    return left.tv_sec < 0 ? NO_TIME : left;
}

static struct timespec milliseconds(int count) {
    return (struct timespec){count / 1000, count % 1000 * 1000000L};
}

/* Signals come through only inside ppoll. Otherwise one that arrives while the job is frozen would be
 * handled just before the call begins again, and the program would miss its EINTR. */
static int wait_for(struct pollfd *watched, nfds_t count, const struct timespec *span,
                    const sigset_t *mask) {
    sigset_t everything, usual;
    sigfillset(&everything);
    sigprocmask(SIG_BLOCK, &everything, &usual);
    int result = ppoll(watched, count, span, mask ? mask : &usual), error = errno;
    sigprocmask(SIG_SETMASK, &usual, NULL);
    errno = error;
    return result;
}

int poll(struct pollfd *watched, nfds_t count, int timeout) {
    struct timespec span = milliseconds(timeout);
    if (timeout == 0)
        return ppoll(watched, count, &span, NULL);
    return wait_for(watched, count, timeout < 0 ? NULL : &span, NULL);
}

/* What `poll` becomes in a program that was compiled with _FORTIFY_SOURCE. */
int __poll_chk(struct pollfd *watched, nfds_t count, int timeout, size_t size) {
    if (size / sizeof *watched < count)
        return NEXT(__poll_chk)(watched, count, timeout, size);
    return poll(watched, count, timeout);
}

int epoll_pwait(int set, struct epoll_event *events, int most, int timeout, const sigset_t *mask) {
    int found = NEXT(epoll_pwait)(set, events, most, 0, mask);
    if (found || !timeout)
        return found;
    struct timespec span = milliseconds(timeout), end = from_now(span);
    for (;; span = until(end)) { /* Another thread may take the events first. */
        int ready = wait_for(&(struct pollfd){set, POLLIN}, 1, timeout < 0 ? NULL : &span, mask);
        if (ready <= 0)
            return ready;
        if ((found = NEXT(epoll_pwait)(set, events, most, 0, mask)))
            return found;
    }
}

int epoll_wait(int set, struct epoll_event *events, int most, int timeout) {
    return epoll_pwait(set, events, most, timeout, NULL);
}

int nanosleep(const struct timespec *span, struct timespec *left) {
    if (is_null(span) || span->tv_sec < 0 || span->tv_sec > INT_MAX)
        return NEXT(nanosleep)(span, left);
    struct timespec end = from_now(*span);
    int result = wait_for(NULL, 0, span, NULL);
    if (result < 0 && errno == EINTR && left)
        *left = until(end);
    return result;
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *span, struct timespec *left) {
    if (flags || (clock != CLOCK_REALTIME && clock != CLOCK_MONOTONIC))
        return NEXT(clock_nanosleep)(clock, flags, span, left);
    int saved_errno = errno, error = nanosleep(span, left) == 0 ? 0 : errno;
    errno = saved_errno;
    return error;
}

int usleep(useconds_t count) {
    return nanosleep(&(struct timespec){count / 1000000, count % 1000000 * 1000L}, NULL);
}

unsigned sleep(unsigned seconds) {
    struct timespec left = {seconds, 0};
    return nanosleep(&left, &left) == 0 ? 0 : left.tv_sec;
}
