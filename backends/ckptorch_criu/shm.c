/* Preloaded into jobs under CRIU.
 *
 * Without root, CRIU (4.2) cannot dump a file that is mapped and deleted, which is what the
 * semaphores of multiprocessing and the shared tensors of PyTorch are. So in the job's private
 * /dev/shm, deleting only hides a file under another name. session.py removes it once unused.
 */
#include "interpose.h"

#include <limits.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SHM "/dev/shm/"

static int hide(const char *path) {
    static unsigned made;
    char hidden[PATH_MAX];
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    sprintf(hidden, SHM ".ckptorch-deleted-%d-%u-%lx-%lx", getpid(),
            __atomic_fetch_add(&made, 1, __ATOMIC_RELAXED), (long)now.tv_sec, now.tv_nsec);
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
