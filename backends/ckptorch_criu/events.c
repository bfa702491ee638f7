/* Preloaded into jobs under CRIU, for two sources of events that it cannot save (4.2). */
#include "interpose.h"

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/inotify.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The kernel tells only root which path a watch is on, so leave a note for inotify.py. */
int inotify_add_watch(int instance, const char *path, uint32_t mask) {
    int watch = NEXT(inotify_add_watch)(instance, path, mask), saved_errno = errno;
    char real[PATH_MAX], note[PATH_MAX];
    if (watch >= 0 && realpath(path, real)) {
        uint64_t hash = 0xcbf29ce484222325u;
        for (const char *letter = real; *letter; letter++)
            hash = (hash ^ (unsigned char)*letter) * 0x100000001b3u;
        sprintf(note, "%sengine/watched/%llx", scratch(), (unsigned long long)hash);
        syscall(SYS_symlinkat, real, AT_FDCWD, note);
    }
    errno = saved_errno;
    return watch;
}

#ifdef __x86_64__
/* Not glibc's own: allocators such as jemalloc call this while they start, and a look-up allocates. */
static long call_kernel(long number, const long word[6]) {
    register long fourth __asm__("r10") = word[3], fifth __asm__("r8") = word[4],
                         sixth __asm__("r9") = word[5];
    long result;
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "0"(number), "D"(word[0]), "S"(word[1]), "d"(word[2]), "r"(fourth),
                       "r"(fifth), "r"(sixth)
                     : "rcx", "r11", "memory");
    if (result >= 0 || result < -4095)
        return result;
    errno = -result;
    return -1;
}
#else
static long call_kernel(long number, const long word[6]) {
    return NEXT(syscall)(number, word[0], word[1], word[2], word[3], word[4], word[5]);
}
#endif

/* libuv, and with it Node.js, Julia and torchrun, uses io_uring wherever the kernel has it, and epoll
 * otherwise. No setting turns that off in all its versions. */
long syscall(long number, ...) {
    enum { IO_URING_SETUP = 425 };
    if (number == IO_URING_SETUP) {
        errno = ENOSYS;
        return -1;
    }
    long word[6];
    va_list rest;
    va_start(rest, number);
    for (int i = 0; i < 6; i++)
        word[i] = va_arg(rest, long);
    va_end(rest);
    return call_kernel(number, word);
}
