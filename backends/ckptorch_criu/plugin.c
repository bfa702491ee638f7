/* Loaded into CRIU itself, both as a plugin and with LD_PRELOAD. It is never part of an image.
 *
 * Without root, CRIU (4.2) cannot save TCP connections, Unix sockets to outside daemons, inotify
 * watches or message queues. descriptors.py can, and this is its link to CRIU, which still restores
 * the numbers of the descriptors, their sharing among processes and their places in epoll sets. The
 * rest of this file helps CRIU over steps that assume root.
 */
#include "plugin.h"

#include <elf.h>
#include <errno.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/user.h>
#include <unistd.h>

enum { ANON_INODE_FS = 0x09041934, SOCKET_FS = 0x534F434B, MQUEUE_FS = 0x19800202 };
enum { OVERLAY_FS = 0x794C7630 };
enum question { IS_YOURS = 1, SAVE = 2, RESTORE = 3 };

/* Asks descriptors.py, whose socket is in CRIU's working directory. Sends `*descriptor` unless it is
 * -1, and replaces it with the one in the reply, if there is one. */
static bool ask(enum question question, int id, int *descriptor) {
    const struct sockaddr_un address = {AF_UNIX, "descriptors.sock"};
    int32_t request[] = {question, id};
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } rights = {.header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&rights.header), descriptor, sizeof(int));
    struct iovec text = {request, sizeof request};
    struct msghdr message = {.msg_iov = &text, .msg_iovlen = 1, .msg_control = &rights};
    message.msg_controllen = *descriptor < 0 ? 0 : sizeof rights;

    char yes = 0;
    int link = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(link, &address, sizeof address) == 0 && sendmsg(link, &message, MSG_NOSIGNAL) > 0) {
        text = (struct iovec){&yes, 1};
        message.msg_controllen = sizeof rights;
        if (TEMP_FAILURE_RETRY(recvmsg(link, &message, 0)) > 0 && message.msg_controllen)
            memcpy(descriptor, CMSG_DATA(&rights.header), sizeof(int));
    }
    close(link);
    return yes;
}

static bool is_dumping;

static int begin(int stage) {
    may_hide_memory = is_dumping = stage == 0;
    if (is_dumping)
        offer_calls();
    return 0;
}

static int save(int descriptor, int id) { return ask(SAVE, id, &descriptor) ? 0 : -ENOTSUP; }

static int restore(int id) {
    int descriptor = -1;
    return ask(RESTORE, id, &descriptor) ? descriptor : -EIO;
}

/* As in criu-plugin.h, which is not installed with CRIU. The hooks are those for external files. */
struct {
    const char *name;
    int (*begin)(int stage);
    void (*end)(int stage, int result);
    unsigned version, hook_count;
    void *hooks[4];
} CR_PLUGIN_DESC = {"ckptorch", begin, NULL, 0x200, 4, {NULL, NULL, save, restore}};

/* CRIU offers a plugin only files of a kind that it does not know. It tells the kind by an fstat and
 * then an fstatfs, so both conceal it. */
static int concealed = -1;

int fstat64(int descriptor, struct stat64 *status) {
    struct statfs system;
    concealed = -1;
    if (syscall(SYS_newfstatat, descriptor, "", status, AT_EMPTY_PATH) != 0)
        return -1;
    if (is_dumping && S_ISREG(status->st_mode) && is_deleted_on_nfs(descriptor, status->st_nlink))
        status->st_nlink = 0; /* Now CRIU saves its contents, as it does on a local disk. */
    if (is_dumping && syscall(SYS_fstatfs, descriptor, &system) == 0 &&
        (system.f_type == SOCKET_FS || system.f_type == ANON_INODE_FS ||
         system.f_type == MQUEUE_FS) &&
        ask(IS_YOURS, 0, &(int){descriptor})) {
        status->st_mode &= ~S_IFMT;
        concealed = descriptor;
    }
    return 0;
}

/* What a CRIU that was built with glibc 2.32 or older calls. */
int __fxstat64(int version, int descriptor, struct stat64 *status) {
    return fstat64(descriptor, status);
}

int fstatfs64(int descriptor, struct statfs64 *system) {
    int result = syscall(SYS_fstatfs, descriptor, system);
    if (result == 0 && descriptor == concealed)
        system->f_type = 0;
    return result;
}

/* CRIU looks behind its own mapping of a System V segment, which only root may, to learn whether it
 * has huge pages or holes. /dev/zero has neither. */
int stat64(const char *path, struct stat64 *status) {
    int result = syscall(SYS_newfstatat, AT_FDCWD, path, status, 0);
    if (result != 0 && errno == EPERM && is_dumping && starts_with(path, "/proc/self/map_files/"))
        return stat64("/dev/zero", status);
    return result;
}

int __xstat64(int version, const char *path, struct stat64 *status) { return stat64(path, status); }

static bool is_own_mapping(int directory, const char *path) {
    struct stat given, own;
    return starts_with(path, "map_files/") && fstatat(directory, ".", &given, 0) == 0 &&
           fstatat(AT_FDCWD, "/proc/self", &own, 0) == 0 && given.st_ino == own.st_ino;
}

/* Without root, CRIU finds a mapped file by its path, and compares its device and inode with those in
 * smaps. For a file in an overlay, as in a rehearsal, they differ: always before Linux 6.8, and since
 * then if the layers lie on two file systems. So CRIU reads a copy of smaps that agrees with stat. */
static int with_numbers_of_overlays(int smaps) {
    int copy = syscall(SYS_memfd_create, "smaps", 0);
    FILE *in = fdopen(smaps, "r"), *out = fdopen(dup(copy), "w");
    char *line = NULL;
    size_t room = 0;
    while (in && out && getline(&line, &room, in) > 0) {
        line[strcspn(line, "\n")] = '\0';
        const char *path = strchr(line, '/');
        unsigned high, low;
        int numbers;
        struct stat status;
        struct statfs system;
        if (path && sscanf(line, "%*x-%*x %*s %*x %n%x:%x", &numbers, &high, &low) == 2 &&
            fstatat(AT_FDCWD, path, &status, 0) == 0 && status.st_dev != makedev(high, low) &&
            syscall(SYS_statfs, path, &system) == 0 && system.f_type == OVERLAY_FS)
            fprintf(out, "%.*s%02x:%02x %lu %s\n", numbers, line, major(status.st_dev),
                    minor(status.st_dev), status.st_ino, path);
        else
            fprintf(out, "%s\n", line);
    }
    free(line);
    bool is_whole = in && out && feof(in) && fflush(out) == 0 && !ferror(out);
    in ? fclose(in) : close(smaps);
    if (out)
        fclose(out);
    if (is_whole && lseek(copy, 0, SEEK_SET) == 0)
        return copy;
    close(copy);
    return -1;
}

/* Likewise for the file of a Unix socket. The kernel lists that with the overlay's own device, which
 * stat gives only for directories. */
int fstatat64(int directory, const char *path, struct stat64 *status, int flags) {
    if (syscall(SYS_newfstatat, directory, path, status, flags) != 0)
        return -1;
    const char *name = is_dumping && S_ISSOCK(status->st_mode) ? strrchr(path, '/') : NULL;
    if (name) {
        int parent = openat(directory, strndupa(path, name + 1 - path), O_PATH);
        struct statfs system;
        struct stat folder;
        if (syscall(SYS_fstatfs, parent, &system) == 0 && system.f_type == OVERLAY_FS &&
            fstatat(parent, "", &folder, AT_EMPTY_PATH) == 0)
            status->st_dev = folder.st_dev;
        close(parent);
    }
    return 0;
}

int __fxstatat64(int version, int directory, const char *path, struct stat64 *status, int flags) {
    return fstatat64(directory, path, status, flags);
}

int openat64(int directory, const char *path, int flags, ...) {
    /* This is the first thing that a restore does in the IPC namespace that it has made for the job.
     * The container's own is as empty, and is where queues.py looks. */
    if (!is_dumping && strcmp(path, "sys/kernel/sem") == 0) {
        int container = open("/proc/1/ns/ipc", O_RDONLY), joined = setns(container, CLONE_NEWIPC);
        if (joined != 0 || close(container) != 0)
            return -1;
    }
    int descriptor = syscall(SYS_openat, directory, path, flags, MODE_AFTER(flags));
    if (descriptor >= 0 && is_dumping && strcmp(path, "smaps") == 0 && geteuid() != 0)
        return with_numbers_of_overlays(descriptor);
    if (descriptor < 0 && errno == EPERM && is_dumping && is_own_mapping(directory, path))
        return open("/dev/zero", flags);
    /* A restore sets the limits of the job's IPC namespace, which only its root may do. The job has
     * no root, so they still have their defaults. */
    bool is_limit = starts_with(path, "sys/kernel/sem") || starts_with(path, "sys/kernel/shm") ||
                    starts_with(path, "sys/kernel/msg") || starts_with(path, "sys/fs/mqueue/") ||
                    starts_with(path, "sys/kernel/auto_msgmni");
    if (descriptor < 0 && errno == EACCES && is_limit)
        return ends_with(path, "_next_id") ? open_substitute_for_next_id() : open("/dev/null", flags);
    return descriptor;
}

/* A restore gives a terminal back to its owner, but /dev/ptmx belongs to a root that the job's user
 * namespace does not know, and is read-only in a rehearsal. Open MPI's ranks write to terminals. */
int fchown(int descriptor, uid_t user, gid_t group) {
    int result = syscall(SYS_fchown, descriptor, user, group);
    return result != 0 && (errno == EINVAL || errno == EROFS) && isatty(descriptor) ? 0 : result;
}

/* A restore says of every socket whether the kernel may resize its buffers, if the kernel that saved it
 * could tell. Before Linux 5.14 there is no such option, and the buffers keep their saved sizes. */
int setsockopt(int descriptor, int level, int name, const void *value, socklen_t size) {
    enum { BUFFER_LOCK = 72 };
    int result = syscall(SYS_setsockopt, descriptor, level, name, value, size);
    return result != 0 && errno == ENOPROTOOPT && level == SOL_SOCKET && name == BUFFER_LOCK ? 0 : result;
}

#ifdef __x86_64__
/* Whether a call can begin again without harm. One with a relative timeout would wait all of it
 * anew, and never end if saves come faster. waits.c deals with the common ones of those. */
static bool can_begin_again(const struct user_regs_struct *call) {
    switch (call->orig_rax) {
    case SYS_semop:
        return true;
    case SYS_semtimedop:
        return !call->r10;
    case SYS_rt_sigtimedwait:
        return !call->rdx;
    case SYS_futex:
        return (call->rsi & FUTEX_CMD_MASK) == FUTEX_WAIT_BITSET;
    case SYS_poll:
        return (int)call->rdx < 0;
    case SYS_epoll_wait:
    case SYS_epoll_pwait:
        return (int)call->r10 < 0;
    /* These fail so on a socket with a timeout, which is there to bound the wait, not to end it. */
    case SYS_read: case SYS_readv: case SYS_recvfrom: case SYS_recvmsg:
    case SYS_write: case SYS_writev: case SYS_sendto: case SYS_sendmsg:
    case SYS_accept: case SYS_accept4:
        return true;
    }
    return false;
}

/* Stopping a thread makes some waits fail with EINTR. CRIU saves, and later puts back, the registers
 * that it reads here, so these say instead that the call is to begin again. */
long ptrace(enum __ptrace_request request, ...) {
    enum { ERESTARTNOHAND = 514, ERESTART_RESTARTBLOCK = 516, GET_RSEQ_CONFIGURATION = 0x420F };
    va_list rest;
    va_start(rest, request);
    pid_t thread = va_arg(rest, pid_t);
    void *address = va_arg(rest, void *);
    struct iovec *data = va_arg(rest, void *);
    va_end(rest);
    /* If a restore is killed, the job must die too: memory.py may not have filled in its pages. */
    if (!is_dumping && (request == PTRACE_SEIZE || request == PTRACE_SETOPTIONS))
        data = (void *)((long)data | PTRACE_O_EXITKILL);
    /* Not NEXT, which would make the wheel's build load the system's libdl into CRIU's own glibc.
     * The kernel stores a word that is read, where the C library returns it. */
    bool peeks = request == PTRACE_PEEKTEXT || request == PTRACE_PEEKDATA || request == PTRACE_PEEKUSER;
    long word, result = syscall(SYS_ptrace, request, thread, address, peeks ? (void *)&word : data);
    if (peeks && result == 0) {
        errno = 0;
        return word;
    }
    /* The kernel writes to a thread's area for restartable sequences during a restore, and memory.py
     * would overwrite that. The answer begins with the area's address. */
    if (result > 0 && (int)request == GET_RSEQ_CONFIGURATION && *(uint64_t *)data)
        may_hide_memory = false;
    if (result == 0 && request == PTRACE_GETREGSET && (int)(long)address == NT_PRSTATUS &&
        data->iov_len == sizeof(struct user_regs_struct)) {
        struct user_regs_struct *call = data->iov_base;
        if ((call->rax == -EINTR || call->rax == -ERESTART_RESTARTBLOCK) && can_begin_again(call))
            call->rax = -ERESTARTNOHAND;
    }
    return result;
}
#endif

/* CRIU gives a deleted file its old group again, which has no number here if it is that of a setgid
 * folder. After EPERM it only checks the group, and the folder has seen to that. */
int fchownat(int directory, const char *path, uid_t user, gid_t group, int flags) {
    int result = syscall(SYS_fchownat, directory, path, user, group, flags);
    if (result != 0 && errno == EINVAL)
        errno = EPERM;
    return result;
}
