/* DMTCP's interface to plugins, which is not installed everywhere. */
#pragma once

#include "interpose.h"

struct plugin {
    const char *interface_version, *dmtcp_version, *name, *author, *email, *description;
    void (*on_event)(int event, void *data);
};
__attribute__((weak)) void dmtcp_register_plugin(struct plugin);
__attribute__((weak)) int dmtcp_get_local_status(int *checkpoints, int *restarts);

static inline int restarts_so_far(void) {
    int checkpoints, restarts;
    dmtcp_get_local_status(&checkpoints, &restarts);
    return restarts;
}

#define REGISTER_PLUGIN(description, on_event)                                                     \
    void dmtcp_initialize_plugin(void) {                                                           \
        dmtcp_register_plugin((struct plugin){"3", "", "ckptorch", "", "", description, on_event}); \
        void (*next)(void) = NEXT(dmtcp_initialize_plugin);                                        \
        if (next)                                                                                  \
            next();                                                                                \
    }
