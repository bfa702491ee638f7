/* Preloaded into jobs under CRIU.
 *
 * Without root, CRIU (4.2) cannot dump a file that is mapped and deleted, which is what the
 * semaphores of multiprocessing and the shared tensors of PyTorch are. So in the job's private
 * /dev/shm, deleting only hides a file under another name. shm.py removes those no longer in use.
 */
#include "interpose.h"

#include <errno.h>
#include <limits.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SHM "/dev/shm/"

static void make_hidden_name(char path[PATH_MAX], const char *kind) {
    static unsigned made;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    sprintf(path, SHM ".ckptorch-%s-%d-%u-%lx-%lx", kind, getpid(),
            __atomic_fetch_add(&made, 1, __ATOMIC_RELAXED), (long)now.tv_sec, now.tv_nsec);
}

static int hide(const char *path) {
    char hidden[PATH_MAX];
    make_hidden_name(hidden, "deleted");
    return syscall(SYS_renameat2, AT_FDCWD, path, AT_FDCWD, hidden, 0);
}

static const char *in_shm(char path[PATH_MAX], const char *prefix, const char *name) {
    snprintf(path, PATH_MAX, SHM "%s%s", prefix, name + strspn(name, "/"));
    return path;
}

int unlink(const char *path) {
    struct stat status;
    bool hidden = starts_with(path, SHM) && lstat(path, &status) == 0 && S_ISREG(status.st_mode) &&
                  hide(path) == 0;
    return hidden ? 0 : NEXT(unlink)(path);
}

int shm_unlink(const char *name) {
    char path[PATH_MAX];
    return hide(in_shm(path, "", name));
}

int sem_unlink(const char *name) {
    char path[PATH_MAX];
    return hide(in_shm(path, "sem.", name));
}

/* glibc maps a new semaphore under a temporary name, which it then deletes. So create the file
 * here, and let glibc open it as one that exists. */
static int create_semaphore(const char *name, mode_t mode, unsigned value) {
    char draft[PATH_MAX], path[PATH_MAX];
    sem_t initial = {0};
    if (sem_init(&initial, 1, value) != 0)
        return -1;
    make_hidden_name(draft, "draft");
    int descriptor = open(draft, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (descriptor < 0)
        return -1;
    int result = -1;
    if (write(descriptor, &initial, sizeof initial) == sizeof initial)
        result = syscall(SYS_renameat2, AT_FDCWD, draft, AT_FDCWD, in_shm(path, "sem.", name),
                         RENAME_NOREPLACE);
    int error = errno;
    close(descriptor);
    if (result != 0)
        hide(draft);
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
