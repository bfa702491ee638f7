/* Preloaded into DMTCP's coordinator, which obeys anybody who connects (4.2.0).
 *
 * This refuses connections from other local users. Unlike a private network namespace, it leaves the job its
 * network, and works where namespaces are switched off.
 */
#include "interpose.h"

#include <errno.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

/* Whether the socket at `peer`, connected to `own`, is ours. A closed one has no inode. */
static bool is_listed_as_ours(const struct sockaddr_in *peer, const struct sockaddr_in *own) {
    char endpoints[64], line[512];
    sprintf(endpoints, ": %08X:%04X %08X:%04X ", peer->sin_addr.s_addr, ntohs(peer->sin_port),
            own->sin_addr.s_addr, ntohs(own->sin_port));
    FILE *table = fopen("/proc/net/tcp", "re");
    if (!table)
        return false;
    bool ours = false;
    while (!ours && fgets(line, sizeof line, table)) {
        const char *found = strstr(line, endpoints);
        unsigned long uid, inode;
        ours = found &&
               sscanf(found + strlen(endpoints), "%*s %*s %*s %*s %lu %*s %lu", &uid, &inode) == 2 &&
               uid == getuid() && inode != 0;
    }
    fclose(table);
    return ours;
}

static bool comes_from_this_user(int connection) {
    struct sockaddr_in peer, own;
    socklen_t size = sizeof peer;
    if (getpeername(connection, &peer, &size) != 0 || getsockname(connection, &own, &size) != 0)
        return false;
    /* The kernel may skip a row when the table changes under a reader. */
    for (int tries = 0; tries < 5; tries++)
        if (is_listed_as_ours(&peer, &own))
            return true;
    return false;
}

int accept(int listener, __SOCKADDR_ARG address, socklen_t *size) {
    int connection = NEXT(accept)(listener, address, size);
    if (connection < 0 || comes_from_this_user(connection))
        return connection;
    close(connection);
    errno = ECONNABORTED;
    return -1;
}

/* The coordinator would die of SIGPIPE when it writes to a process that has just been killed. */
__attribute__((constructor)) static void ignore_sigpipe(void) { signal(SIGPIPE, SIG_IGN); }
