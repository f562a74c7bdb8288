/* For a handler that waits in a library call: stops the work when its client hangs up or a drain runs out of time. */
#pragma once

#include "apps/server/exchange.h"

typedef struct {
    server *server;
    int socket, abort_descriptor;
    bool hung_up, aborted;
} client_watch;

client_watch client_watch_of(const exchange *x);
/* A gesso_progress's `report`, whose context is a client_watch. */
bool client_is_waiting(void *context, size_t done, size_t total);
/* Refuses the request whose watched work has failed. `err` may be NULL if the watch stopped it. */
void client_refuse(const client_watch *client, refusal *r, const gesso_error *err);
/* Refuses a request that has seen the abort descriptor readable. */
void refuse_aborted(const server *s, refusal *r);
