/* ledger STEPS [deleted|large|ipc]: takes a step whenever the number in the file `gate` allows it,
 * and exits with 7. Each step changes files in a way that shows if it is replayed without a rollback.
 * With `deleted`, it also keeps its past steps in a file that it has deleted and holds twice.
 * With `large`, each step changes all of 16 MiB of memory, so that a save takes a while.
 * With `ipc`, it counts in a System V semaphore and a shared segment, neither the first of its kind,
 * and passes its sum on to the next step through a Unix socket and a TCP connection. */
#include <fcntl.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static long number_in(const char *name) {
    long number = 0;
    FILE *file = fopen(name, "r");
    if (file) {
        (void)!fscanf(file, "%ld", &number);
        fclose(file);
    }
    return number;
}

static int checked(int result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}

static void write_number(const char *name, int flags, long number) {
    int file = checked(open(name, O_WRONLY | O_CREAT | flags, 0666), name);
    checked(dprintf(file, "%08ld\n", number), name);
    checked(close(file), name);
}

/* Clocks are read through the vDSO, which differs from kernel to kernel. */
static void check_clocks(void) {
    static time_t running, real;
    struct timespec now;
    checked(clock_gettime(CLOCK_MONOTONIC, &now), "clock_gettime");
    if (now.tv_sec < running || time(NULL) < real)
        dprintf(1, "a clock went back\n");
    running = now.tv_sec;
    real = time(NULL);
}

static void connect_pair(int ends[2]) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
    checked(bind(listener, (void *)&address, size), "bind");
    checked(listen(listener, 1), "listen");
    checked(getsockname(listener, (void *)&address, &size), "getsockname");
    checked(connect(ends[0] = socket(AF_INET, SOCK_STREAM, 0), (void *)&address, size), "connect");
    ends[1] = checked(accept(listener, NULL, NULL), "accept");
}

int main(int argc, char **argv) {
    int held = checked(open("held.txt", O_WRONLY | O_CREAT | O_APPEND, 0666), "held.txt");
    int deleted = -1, reader = -1;
    size_t words = argc > 2 && strcmp(argv[2], "large") == 0 ? 2 << 20 : 0;
    unsigned long *memory = calloc(words, sizeof *memory), mixed = 0;
    if (argc > 2 && strcmp(argv[2], "deleted") == 0) {
        deleted = checked(open("deleted", O_WRONLY | O_CREAT | O_APPEND, 0600), "deleted");
        reader = checked(open("deleted", O_RDONLY), "deleted");
        checked(unlink("deleted"), "deleted");
    }
    int semaphore = -1, *shared = NULL, pairs[2][2];
    if (argc > 2 && strcmp(argv[2], "ipc") == 0) {
        semctl(semget(IPC_PRIVATE, 1, 0600), 0, IPC_RMID);
        shmctl(shmget(IPC_PRIVATE, 4096, 0600), IPC_RMID, NULL);
        semaphore = checked(semget(IPC_PRIVATE, 1, 0600), "semget");
        shared = shmat(checked(shmget(IPC_PRIVATE, 4096, 0600), "shmget"), NULL, 0);
        checked(socketpair(AF_UNIX, SOCK_STREAM, 0, pairs[0]), "socketpair");
        connect_pair(pairs[1]);
    }
    long sum = 0;
    for (int step = 1; step <= atoi(argv[1]); step++) {
        while (number_in("gate") < step)
            usleep(500000);
        check_clocks();
        char name[32], past[256] = "";
        for (size_t i = 0; i < words; i++)
            mixed = memory[i] = (memory[i] + mixed + (mixed >> 29)) * 6364136223846793005u + 1;
        if (shared) {
            checked(semop(semaphore, &(struct sembuf){0, step}, 1), "semop");
            sum += *shared += semctl(semaphore, 0, GETVAL);
            for (int pair = 0; pair < 2; pair++) {
                long earlier = 0;
                if (step > 1)
                    checked(read(pairs[pair][1], &earlier, sizeof earlier), "read");
                sum += earlier;
                checked(write(pairs[pair][0], &sum, sizeof sum), "write");
            }
        }
        sum += step * step + mixed % 1000;
        checked(dprintf(held, "%ld\n", sum), "held.txt");
        checked(fsync(held), "held.txt");
        write_number("appended.txt", O_APPEND, sum);
        write_number("in-place.txt", 0, number_in("in-place.txt") + step);
        write_number("replaced.new", O_TRUNC, number_in("replaced.txt") + step);
        checked(rename("replaced.new", "replaced.txt"), "replaced.txt");
        sprintf(name, "step-%d.txt", step);
        write_number(name, O_EXCL, sum);
        if (deleted >= 0) {
            checked(dprintf(deleted, " %d", step), "deleted");
            checked(fsync(deleted), "deleted");
            checked(pread(reader, past, sizeof past - 1, 0), "deleted");
        }
        dprintf(1, "step %d: %ld%s\n", step, sum, past);
        fsync(1); /* Or an NFS server would not see it for half a minute. */
    }
    return 7;
}
