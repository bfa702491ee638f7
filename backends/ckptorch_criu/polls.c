/* Preloaded into jobs under CRIU.
 *
 * A dump or a restore makes a waiting poll fail with EINTR (CRIU 4.2), and XGBoost's collective takes
 * that for a lost peer. So a poll that spans a thaw is repeated, except in a main thread. A real
 * signal is likely to arrive there at that very moment, and the program must see its EINTR.
 */
#include "interpose.h"
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static bool was_thawed_since(struct timespec moment) {
    char path[PATH_MAX];
    struct stat thawed;
    snprintf(path, sizeof path, "%sengine/thawed", scratch());
    return stat(path, &thawed) == 0 &&
           (thawed.st_mtim.tv_sec != moment.tv_sec ? thawed.st_mtim.tv_sec > moment.tv_sec
                                                   : thawed.st_mtim.tv_nsec > moment.tv_nsec);
}

int poll(struct pollfd *watched, nfds_t count, int timeout) {
    for (struct timespec began;;) {
        clock_gettime(CLOCK_REALTIME, &began);
        int result = NEXT(poll)(watched, count, timeout);
        if (result >= 0 || errno != EINTR)
            return result;
        if (syscall(SYS_gettid) == getpid() || !was_thawed_since(began)) {
            errno = EINTR;
            return result;
        }
    }
}
