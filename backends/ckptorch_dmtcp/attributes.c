/* DMTCP (4.2.0) restarts every process in the directory, and with the umask and limits, of
 * dmtcp_restart: after `cd run1 && program`, files would land in the wrong place. This plugin
 * notes them before each image is written, and puts them back before a restored process runs on.
 *
 * It does the same for offsets, which DMTCP leaves at 0 in a file that has shrunk below them.
 */
#include "plugin.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((weak)) int dmtcp_is_running_state(void);

enum { DESCRIPTORS = 800 }; /* DMTCP's own begin above. */

static struct {
    bool valid, has_offsets;
    int restarts;
    char directory[PATH_MAX];
    mode_t umask;
    struct rlimit limits[RLIM_NLIMITS];
    off_t offsets[DESCRIPTORS];
} noted;

/* Called from stream.c, while every other thread is suspended. */
void ckptorch_note_attributes(void) {
    if (syscall(SYS_getcwd, noted.directory, sizeof noted.directory) < 0)
        noted.directory[0] = '\0';
    umask(noted.umask = umask(0));
    for (int kind = 0; kind < RLIM_NLIMITS; kind++)
        getrlimit(kind, &noted.limits[kind]);
    for (int descriptor = 0; descriptor < DESCRIPTORS; descriptor++)
        noted.offsets[descriptor] = syscall(SYS_lseek, descriptor, 0, SEEK_CUR);
    noted.restarts = restarts_so_far();
    noted.valid = noted.has_offsets = true;
}

/* Called at every event of a restart, since files are reopened between two of them. */
static void seek_beyond_ends(void) {
    noted.has_offsets = !dmtcp_is_running_state();
    for (int descriptor = 0; noted.has_offsets && descriptor < DESCRIPTORS; descriptor++) {
        struct stat status;
        off_t offset = noted.offsets[descriptor];
        if (offset > 0 && fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) &&
            status.st_size < offset && syscall(SYS_lseek, descriptor, 0, SEEK_CUR) == 0)
            syscall(SYS_lseek, descriptor, offset, SEEK_SET);
    }
}

/* Events are numbered differently from one version to the next, so go by the count of restarts. */
static void on_event(int event, void *data) {
    if (noted.has_offsets && restarts_so_far() > noted.restarts)
        seek_beyond_ends();
    if (!noted.valid || restarts_so_far() <= noted.restarts)
        return;
    noted.valid = false;
    if (noted.directory[0] && chdir(noted.directory) != 0)
        abort();
    umask(noted.umask);
    for (int kind = 0; kind < RLIM_NLIMITS; kind++)
        prlimit(0, kind, &noted.limits[kind], NULL);
}

REGISTER_PLUGIN("attributes", on_event)

/* DMTCP's wrapper fails for fewer than 1024 descriptors, and its own restart aborts on that. */
int setrlimit(__rlimit_resource_t kind, const struct rlimit *limit) {
    return NEXT(setrlimit)(kind, limit) == 0 ? 0 : prlimit(0, kind, limit, NULL);
}
