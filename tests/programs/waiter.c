/* Waits in one way in each of many processes and threads, and reports those that ended too soon.
 * It is driven like gate.py. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/sem.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { LONG_S = 9999 };

static void *wait_in(void *name) {
    struct timespec span = {LONG_S}, end = {time(NULL) + LONG_S};
    struct epoll_event event;
    sigset_t set;
    sem_t semaphore;
    int ends[2];
#define IS(call) (strcmp(name, call) == 0)
    if (IS("sleep"))
        sleep(LONG_S);
    else if (IS("usleep"))
        usleep(2000000000);
    else if (IS("nanosleep"))
        nanosleep(&span, NULL);
    else if (IS("clock_nanosleep"))
        clock_nanosleep(CLOCK_MONOTONIC, 0, &span, NULL);
    else if (IS("poll"))
        poll(NULL, 0, LONG_S * 1000);
    else if (IS("epoll_wait"))
        epoll_wait(epoll_create1(0), &event, 1, LONG_S * 1000);
    else if (IS("semop"))
        semop(semget(IPC_PRIVATE, 1, 0600), &(struct sembuf){0, -1}, 1);
    else if (IS("sem_timedwait") && !sem_init(&semaphore, 0, 0))
        sem_timedwait(&semaphore, &end);
    else if (IS("sigwaitinfo") && !sigemptyset(&set))
        sigwaitinfo(&set, NULL);
    else if (IS("recv") && !socketpair(AF_UNIX, SOCK_STREAM, 0, ends) &&
             !setsockopt(*ends, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){LONG_S}, sizeof span))
        recv(*ends, &event, 1, 0);
    dprintf(1, "%s ended: %s\n", (char *)name, strerror(errno));
    return NULL;
}

static void on_signal(int number) {}

static int gate(void) {
    int steps = 0;
    FILE *file = fopen("gate", "r");
    (void)!fscanf(file, "%d", &steps);
    fclose(file);
    return steps;
}

int main(int argc, char **argv) {
    pid_t children[argc];
    pthread_t thread;
    signal(SIGUSR1, on_signal);
    for (int i = 1; i < argc; i++)
        if (!(children[i] = fork())) {
            pthread_create(&thread, NULL, wait_in, argv[i]);
            wait_in(argv[i]);
            _exit(0);
        }
    for (int step = 0; step < 6; step++) {
        while (gate() <= step)
            usleep(20000);
        dprintf(1, "step %d\n", step);
    }
    for (int i = 1; i < argc; i++)
        kill(children[i], SIGKILL);
}
