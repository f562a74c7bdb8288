#include "server/intake.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "server/guards.h"
#include "server/packing.h"
#include "server/routes.h"

/* Bodies of the largest size that may be in memory at once. */
enum { BODIES_MAX = 4 };

/* A connection beyond the limit is marked, and lives just long enough to be told so. */
void intake_connection(void *context, struct MHD_Connection *connection, void **mark,
                       enum MHD_ConnectionNotificationCode event) {
    (void)connection;
    server *s = context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        if (!*mark) s->connections--;
    } else if (s->connections < s->options.max_connections) {
        s->connections++;
    } else {
        *mark = s;
    }
}

static void check_connection(exchange *x) {
    if (!MHD_get_connection_info(x->connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context) return;
    x->last_on_connection = true;
    if (x->route && x->route->level == OPEN) return; /* a busy server must not be taken for a dead one */
    refuse(&x->refusal, x->dialect == DIALECT_TYPESAFE ? HTTP_OVERLOADED : MHD_HTTP_SERVICE_UNAVAILABLE,
           "the server has its limit of %zu connections; try again shortly", x->server->options.max_connections);
}

static void check_route(exchange *x, const char *method, const char *path) {
    const server_phase phase = x->server->phase;
    if (x->route && x->route->level == OPEN) return;
    guard_site(x);
    guard_key(x);
    if (!*x->allowed_methods)
        refuse(&x->refusal, MHD_HTTP_NOT_FOUND, "there is no route %.200s", path);
    else if (!x->route)
        refuse(&x->refusal, MHD_HTTP_METHOD_NOT_ALLOWED, "%.200s takes %s, not %.20s", path, x->allowed_methods,
               method);
    else if (phase == SERVER_LOADING && x->route->model != MODEL_UNUSED)
        refuse(&x->refusal, MHD_HTTP_SERVICE_UNAVAILABLE, "the model is still loading");
    else if (phase == SERVER_DRAINING && !strcmp(method, "POST"))
        refuse(&x->refusal, MHD_HTTP_SERVICE_UNAVAILABLE, "the server is shutting down");
}

static bool check_size(exchange *x, size_t bytes) {
    const size_t most = x->server->options.max_body_bytes;
    if (bytes > most)
        refuse(&x->refusal, MHD_HTTP_CONTENT_TOO_LARGE, "the request's body is over the limit of %zu bytes", most);
    return bytes <= most;
}

/* Returns whether to answer at once. Otherwise even a refused body is read to its end, since a client that is cut off
 * while it sends may never look at the answer. */
static bool take_headers(exchange *x, const char *method, const char *path) {
    route_find(x, method, path);
    guard_host(x);
    guard_origin(x);
    check_connection(x);
    /* A browser's preflight carries no key. */
    if (strcmp(method, "OPTIONS") != 0 || !*x->allowed_methods) check_route(x, method, path);
    const char *length = exchange_header(x, "Content-Length");
    return !check_size(x, length ? strtoull(length, NULL, 10) : 0) ||
           (x->refusal.status && exchange_header(x, "Expect"));
}

static void drop_body(exchange *x) {
    buffer_free(&x->upload);
    x->server->body_bytes -= x->reserved_bytes;
    x->reserved_bytes = 0;
}

static void reserve_body(exchange *x, size_t count) {
    server *s = x->server;
    check_size(x, x->received_bytes += count);
    x->reserved_bytes += count;
    if ((atomic_fetch_add(&s->body_bytes, count) + count) / BODIES_MAX > s->options.max_body_bytes)
        refuse(&x->refusal, MHD_HTTP_SERVICE_UNAVAILABLE,
               "the server holds too many large requests; try again shortly");
}

/* Returns false once a body of no declared length has gone on for too long to wait for its end. */
static bool take_upload(exchange *x, const char *bytes, size_t count) {
    reserve_body(x, count);
    if (x->refusal.status)
        drop_body(x);
    else
        buffer_append(&x->upload, bytes, count);
    return x->received_bytes / 2 <= x->server->options.max_body_bytes;
}

static bool read_body(exchange *x) {
    const bool is_api = x->dialect == DIALECT_API;
    if (strcmp(x->route->method, "POST") != 0 && (!is_api || strcmp(x->route->method, "DELETE") != 0)) return true;
    if ((is_api || x->route->needs_no_body) && !x->received_bytes) buffer_append_string(&x->upload, "{}");
    body_decompress(&x->refusal, exchange_header(x, "Content-Encoding"), x->server->options.max_body_bytes, &x->upload);
    if (x->upload.length > x->received_bytes) reserve_body(x, x->upload.length - x->received_bytes);
    if (x->refusal.status) return false;
    const bool decides = x->route->dialect == DIALECT_TYPESAFE; /* it reports a wrong shape in its own way */
    x->body = decides ? parse_body_or_form(&x->refusal, exchange_header(x, "Content-Type"), &x->upload)
                      : parse_body(&x->refusal, &x->upload);
    return x->body != NULL;
}

/* Returns whether the route may run. */
static bool hold_model(exchange *x) {
    if (x->route->model == MODEL_UNUSED) return true;
    if (!(x->holds_slot = slot_hold(&x->server->slot))) {
        refuse(&x->refusal, MHD_HTTP_SERVICE_UNAVAILABLE, "the server is shutting down");
    } else if (x->route->model == MODEL_NEEDED && !x->server->served.model) {
        refuse(&x->refusal, MHD_HTTP_SERVICE_UNAVAILABLE, "no model is loaded; choose one with POST /api/hub/serve");
        x->refusal.code = "no_model";
    }
    return !x->refusal.status;
}

static void run_route(exchange *x) {
    if (!x->route) {
        answer_text(x, MHD_HTTP_NO_CONTENT, NULL, &(buffer){0});
        return;
    }
    if (!read_body(x)) return;
    buffer_free(&x->upload);
    /* A client that waits for its answer is not idle. */
    MHD_set_connection_option(x->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    if (hold_model(x)) x->route->handle(x);
    if (x->holds_slot) slot_release(&x->server->slot);
    MHD_set_connection_option(x->connection, MHD_CONNECTION_OPTION_TIMEOUT,
                              (unsigned)x->server->options.idle_timeout_s);
}

enum MHD_Result intake_request(void *context, struct MHD_Connection *connection, const char *path, const char *method,
                               const char *version, const char *upload, size_t *upload_bytes, void **state) {
    (void)version;
    exchange *x = *state;
    if (!x) {
        if (!(*state = x = malloc(sizeof *x))) return MHD_NO;
        *x = (exchange){.server = context, .connection = connection, .started_ms = clock_ms()};
        x->server->exchanges++;
        if (!take_headers(x, method, path)) return MHD_YES;
    } else if (*upload_bytes) {
        const size_t count = *upload_bytes;
        *upload_bytes = 0;
        return take_upload(x, upload, count) ? MHD_YES : MHD_NO;
    }
    if (!x->refusal.status) run_route(x);
    if (!x->answered && x->refusal.status) answer_refusal(x);
    return x->answered ? MHD_YES : MHD_NO;
}

void intake_completed(void *context, struct MHD_Connection *connection, void **state,
                      enum MHD_RequestTerminationCode how) {
    (void)connection, (void)how;
    server *s = context;
    exchange *x = *state;
    if (!x) return;
    drop_body(x);
    json_decref(x->body);
    free(x);
    *state = NULL;
    s->exchanges--;
}
