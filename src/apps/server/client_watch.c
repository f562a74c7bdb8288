#include "apps/server/client_watch.h"

#include <poll.h>

#include "base/size.h"

client_watch client_watch_of(const exchange *x) {
    return (client_watch){.server = x->server, .socket = x->socket, .abort_descriptor = exchange_abort_descriptor(x)};
}

bool client_is_waiting(void *context, size_t done, size_t total) {
    client_watch *client = context;
    struct pollfd watched[] = {{.fd = client->socket, .events = POLLRDHUP},
                               {.fd = client->abort_descriptor, .events = POLLIN}};
    if (done == total || poll(watched, COUNT(watched), 0) <= 0) return true;
    client->hung_up = watched[0].revents;
    client->aborted = watched[1].revents;
    return false;
}

void client_refuse(const client_watch *client, refusal *r, const gesso_error *err) {
    if (client->hung_up) metrics_add(client->server->metrics, COUNT_ABANDONED, 1);
    if (r->status) return;
    if (client->aborted) {
        refuse_aborted(client->server, r);
    } else if (client->hung_up) {
        refuse(r, HTTP_CLIENT_CLOSED, "the client hung up");
        r->reason = "abandoned";
    } else {
        refuse_error(r, err);
    }
}

void refuse_aborted(const server *s, refusal *r) {
    refuse(r, MHD_HTTP_SERVICE_UNAVAILABLE, "the server %s before the reply was finished",
           s->aborted ? "shut down" : "switched models");
}
