/* Shared by the libraries that are preloaded into jobs. */
#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>

/* DMTCP (4.2.0) replaces dlsym with one whose RTLD_NEXT can lead back to the caller. Asking for a
 * version finds glibc's own: the current one, or the first on x86-64, or on ARM and POWER. */
static inline __typeof__(&dlsym) glibc_dlsym(void) {
    const char *versions[] = {"GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17"};
    void *found = NULL;
    for (size_t i = 0; !found && i < sizeof versions / sizeof *versions; i++)
        found = dlvsym(RTLD_DEFAULT, "dlsym", versions[i]);
    return found ? found : dlsym;
}

/* The definition of a function that this library hides. Looked up at first use, because other
 * libraries' constructors may call it before ours have run. */
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static __typeof__(&name) next;                                                             \
        if (!next)                                                                                 \
            next = glibc_dlsym()(RTLD_NEXT, #name);                                                \
        next;                                                                                      \
    })

/* The optional last argument of open() and its kin. */
#define MODE_AFTER(flags)                                                                          \
    ({                                                                                             \
        mode_t mode = 0;                                                                           \
        if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) {                               \
            va_list rest;                                                                          \
            va_start(rest, flags);                                                                 \
            mode = va_arg(rest, mode_t);                                                           \
            va_end(rest);                                                                          \
        }                                                                                          \
        mode;                                                                                      \
    })

/* Headers promise that paths are never null, so a plain test would be optimised away. */
static inline bool is_null(const void *pointer) {
    const void *volatile unknown = pointer;
    return !unknown;
}

static inline bool starts_with(const char *text, const char *prefix) {
    return !is_null(text) && strncmp(text, prefix, strlen(prefix)) == 0;
}

static inline bool ends_with(const char *text, const char *suffix) {
    if (is_null(text))
        return false;
    size_t length = strlen(text), wanted = strlen(suffix);
    return length >= wanted && strcmp(text + length - wanted, suffix) == 0;
}

/* The job's scratch directory, with a final slash. Every library is in its folder `lib`. */
static inline const char *scratch(void) {
    static char directory[PATH_MAX / 2];
    static bool found;
    Dl_info self;
    if (!__atomic_load_n(&found, __ATOMIC_ACQUIRE) && dladdr(directory, &self)) {
        size_t length = strrchr(self.dli_fname, '/') - strlen("lib") - self.dli_fname;
        memcpy(directory, self.dli_fname, length < sizeof directory ? length : 0);
        __atomic_store_n(&found, true, __ATOMIC_RELEASE);
    }
    return directory;
}
