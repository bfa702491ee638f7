/* Loaded after DMTCP's own libraries, where it sees the calls that write a checkpoint.
 *
 * Each process writes ckpt_*.dmtcp.temp, waits for all the others, renames its image and runs on.
 * Here the image becomes a FIFO that the supervisor drains into the store, so a full disk cannot
 * kill the job, and the process stays frozen until the supervisor removes the renamed FIFO.
 */
#include "interpose.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

__attribute__((weak)) void ckptorch_note_attributes(void);
__attribute__((weak)) void ckptorch_collect_zombies(__typeof__(&wait4) reap);

#define WIDEST_PIPE (1 << 20)

/* Set only in DMTCP's own thread. */
static __thread __attribute__((tls_model("initial-exec"))) int image = -1;

static bool is_image(const char *path) {
    return ends_with(path, ".dmtcp.temp") && strstr(path, "/image/ckpt_");
}

int open(const char *path, int flags, ...) {
    if (!(flags & O_CREAT) || !is_image(path))
        return NEXT(open)(path, flags, MODE_AFTER(flags));
    ckptorch_note_attributes();
    ckptorch_collect_zombies(NEXT(wait4));
    syscall(SYS_mknodat, AT_FDCWD, path, S_IFIFO | 0600, 0);
    return image = NEXT(open)(path, flags, MODE_AFTER(flags));
}

/* vmsplice lends pages to the FIFO instead of copying them. The last pipeful is copied as usual,
 * which pushes the lent pages out, so the caller may change its memory once it has written it all. */
ssize_t write(int descriptor, const void *data, size_t size) {
    if (size > 2 * WIDEST_PIPE && descriptor == image) {
        struct iovec pages = {(void *)data, size - WIDEST_PIPE};
        ssize_t lent = syscall(SYS_vmsplice, descriptor, &pages, 1, 0);
        if (lent > 0)
            return lent;
    }
    return NEXT(write)(descriptor, data, size);
}

/* Looks `write` up now. Its first call may come from a signal handler, where that is unsafe. */
__attribute__((constructor)) static void prepare_write(void) {
    int error = errno;
    (void)!write(-1, "", 0);
    errno = error;
}

int rename(const char *from, const char *to) {
    int result = NEXT(rename)(from, to);
    const struct timespec nap = {0, 1000000};
    if (result == 0 && is_image(from))
        while (syscall(SYS_faccessat, AT_FDCWD, to, F_OK) == 0)
            syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &nap, NULL);
    return result;
}

/* DMTCP writes a message to its coordinator in two parts, and the second would wait 40 ms. */
int connect(int socket, __CONST_SOCKADDR_ARG address, socklen_t size) {
    const struct sockaddr_in *peer = address.__sockaddr_in__;
    const char *port = getenv("DMTCP_COORD_PORT");
    if (port && size == sizeof *peer && peer->sin_family == AF_INET &&
        ntohs(peer->sin_port) == atoi(port))
        NEXT(setsockopt)(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return NEXT(connect)(socket, address, size);
}

/* For plugins, which are loaded ahead of DMTCP's own wrapper of `syscall`. */
long ckptorch_syscall(long number, long first, long second, long third, long fourth, long fifth) {
    return NEXT(syscall)(number, first, second, third, fourth, fifth);
}
