/* The root of a job's process tree:  launcher STATUS STDIN STDOUT STDERR COMMAND...
 *
 * It is saved and restored with the job. It adopts orphans, so that they stay in the tree that an
 * engine saves, and it reports the command's real status, which engines lose. The report is a
 * symbolic link at STATUS whose target is the exit status, or minus the fatal signal.
 */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OWN_FAILURE = 70, CANNOT_EXECUTE = 126, NOT_FOUND = 127 };

static void fail(const char *what) {
    perror(what);
    _exit(OWN_FAILURE);
}

static void redirect(int target, const char *path, int flags) {
    int descriptor = open(path, flags, 0600);
    if (descriptor < 0 || dup2(descriptor, target) < 0)
        fail(path);
    close(descriptor);
}

/* Helpers such as `tee` in `command > >(tee log)` finish just after the command does. */
static void wait_briefly_for_stragglers(void) {
    for (int tries = 0; tries < 200; tries++) {
        pid_t reaped = waitpid(-1, NULL, WNOHANG);
        if (reaped < 0)
            return;
        if (reaped == 0)
            usleep(10 * 1000);
    }
}

int main(int argc, char **argv) {
    if (argc < 6)
        return OWN_FAILURE;
    char **command = argv + 5;

    redirect(STDIN_FILENO, argv[2], O_RDONLY);
    redirect(STDOUT_FILENO, argv[3], O_WRONLY | O_CREAT | O_APPEND);
    redirect(STDERR_FILENO, argv[4], O_WRONLY | O_CREAT | O_APPEND);
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    /* Outlive whatever is sent to the whole group, to report what it did to the command. */
    sigset_t everything, original;
    sigfillset(&everything);
    sigprocmask(SIG_BLOCK, &everything, &original);

    pid_t child = fork();
    if (child < 0)
        fail("fork");
    if (child == 0) {
        sigprocmask(SIG_SETMASK, &original, NULL);
        execvp(command[0], command);
        int error = errno;
        fprintf(stderr, "%s: %s\n", command[0], strerror(error));
        _exit(error == ENOENT ? NOT_FOUND : CANNOT_EXECUTE);
    }

    int status;
    for (pid_t reaped; (reaped = wait(&status)) != child;)
        if (reaped < 0 && errno != EINTR)
            fail("wait");
    wait_briefly_for_stragglers();

    char report[16];
    sprintf(report, "%d", WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status));
    return symlink(report, argv[1]) == 0 ? 0 : OWN_FAILURE;
}
