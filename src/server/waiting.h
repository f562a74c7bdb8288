/* For a handler that waits on a series: stops the work when its client hangs up or the drain runs out of time. */
#pragma once

#include "server/exchange.h"

typedef struct {
    server *server;
    int socket;
    bool hung_up, aborted;
} client_watch;

client_watch client_watch_of(const exchange *x);
/* A watcher's `report`, whose context is a client_watch. */
bool client_is_waiting(void *context, size_t done, size_t total);
/* Refuses the request whose watched work has failed. */
void client_refuse(const client_watch *client, refusal *r, const gesso_error *err);
