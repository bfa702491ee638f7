/* Preloaded under engines that save process images.
 *
 * glibc maps a new named semaphore under a temporary name, which it then deletes. CRIU (4.2) cannot
 * dump that without root. DMTCP (4.2.0) restores it apart from the copies that other processes
 * opened by name, and multiprocessing with `spawn` hangs. So the file is created here, and glibc
 * opens it as one that exists.
 */
#include "interpose.h"

#include <errno.h>
#include <limits.h>
#include <semaphore.h>
#include <stdio.h>
#include <unistd.h>

static int create_semaphore(const char *name, mode_t mode, unsigned value) {
    static unsigned made;
    char draft[PATH_MAX], path[NAME_MAX + 32];
    sem_t initial = {0};
    if (sem_init(&initial, 1, value) != 0)
        return -1;
    snprintf(path, sizeof path, "/dev/shm/sem.%s", name + strspn(name, "/"));
    sprintf(draft, "%s.%d-%u", path, getpid(), __atomic_fetch_add(&made, 1, __ATOMIC_RELAXED));
    int descriptor = open(draft, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (descriptor < 0)
        return -1;
    int result = -1;
    if (write(descriptor, &initial, sizeof initial) == sizeof initial)
        result = link(draft, path); /* Not renameat2, which a job's glibc may be too old for. */
    int error = errno;
    close(descriptor);
    unlinkat(AT_FDCWD, draft, 0); /* Under CRIU, unlink would only hide it. */
    errno = error;
    return result;
}

sem_t *sem_open(const char *name, int flags, ...) {
    if (flags & O_CREAT) {
        va_list rest;
        va_start(rest, flags);
        mode_t mode = va_arg(rest, mode_t);
        unsigned value = va_arg(rest, unsigned);
        va_end(rest);
        if (create_semaphore(name, mode, value) != 0 && (errno != EEXIST || (flags & O_EXCL)))
            return SEM_FAILED;
    }
    return NEXT(sem_open)(name, 0);
}
