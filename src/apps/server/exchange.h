/* One HTTP request and its answer, and the state that all of them share. An exchange belongs to its connection's
 * thread. */
#pragma once

#include <microhttpd.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "apps/server/chats/live_turns.h"
#include "apps/server/connections.h"
#include "apps/server/fields.h"
#include "apps/server/metrics.h"
#include "apps/server/models/manager.h"
#include "apps/server/request_log.h"
#include "apps/server/response_store.h"
#include "apps/server/server.h"
#include "base/account.h"
#include "base/buffer.h"
#include "workbench/hub/background.h"
#include "workbench/jobs/runner.h"

#ifndef MHD_HTTP_CONTENT_TOO_LARGE /* before libmicrohttpd 0.9.74 */
#define MHD_HTTP_CONTENT_TOO_LARGE 413
#define MHD_HTTP_UNPROCESSABLE_CONTENT 422
#endif

typedef enum { SERVER_LOADING, SERVER_READY, SERVER_DRAINING } server_phase;

struct server {
    server_options options;
    bool loopback;
    char url[128];
    time_t started_at;
    struct MHD_Daemon *daemon;
    int abort_descriptor; /* polls readable once `aborted` is set */
    atomic_bool aborted;  /* the drain for the exit is out of time */
    pthread_t sweeper;
    bool sweeping;
    sem_t stop_sweeping;

    _Atomic server_phase phase;
    model_manager models;
    connection_table connections;
    ledger *memory;
    atomic_size_t exchanges;
    atomic_size_t body_bytes; /* of all the requests that are under way */
    metrics *metrics;
    response_store *responses;
    hub_downloads *downloads;
    job_runner *jobs;
    live_turns turns;
    pthread_mutex_t probe_lock;
    double cpu_bandwidth; /* guarded by probe_lock; measured when it is first needed */
};

/* Whose error shape a client expects. Every path under /api has gesso's own: {"ok": false, "error": message}. */
typedef enum { DIALECT_OPENAI, DIALECT_ANTHROPIC, DIALECT_API, DIALECT_TYPESAFE } dialect;

enum { HTTP_OVERLOADED = 529 }; /* TypeSafe's */

typedef struct route route;

/* A response of server-sent events, or of a JSON object a line. */
typedef struct {
    /* Called once all of `out` has been sent and cleared. It waits for more, and appends it. Appending nothing ends the
     * stream, and returning false breaks it off. */
    bool (*refill)(void *context);
    void (*release)(void *context); /* called when the exchange ends, so the context may point to the exchange */
    void *context;
    buffer *out; /* belongs to the context */
    bool json_lines;
    size_t sent;
} event_stream;

typedef struct {
    server *server;
    struct MHD_Connection *connection;
    connection *client;
    int socket;
    account *account; /* NULL for a health probe; the thread enters it while a handler or a refill runs */
    const route *route;
    const char *tail; /* what a route's closing "*" matched */
    char id[80];      /* what a route's "{id}" matched */
    dialect dialect;
    const char *allowed_origin; /* for the CORS headers, or NULL */
    char allowed_methods[48];   /* of this path, for 405 and for a preflight */
    char response_id[40];       /* for a proxy to know where a stored response is; or empty */
    bool is_admin;              /* the client may use an administrator's routes */
    bool sees_downloads;        /* it is an administrator, or on this machine */
    const char *challenge;      /* says which key a refused client needs; or NULL */
    bool last_on_connection, answered;
    model_hold hold;            /* until the handler returns, or its stream ends */
    const served_model *served; /* the hold's model, or NULL */
    buffer upload;
    size_t received_bytes, reserved_bytes, answer_bytes;
    json_t *body;        /* an object; of a POST, and under /api of a DELETE too */
    refusal refusal;     /* a stream that fails sets it too, for the log */
    event_stream stream; /* its context is NULL unless the answer is streamed */
    request_record record;
    double started_ms, load_ms, model_ms;
} exchange;

/* NULL if the request has no such header. */
const char *exchange_header(const exchange *x, const char *name);
/* A parameter after the path's "?", decoded; it may not be UTF-8. NULL if it is absent or empty. */
const char *exchange_query(const exchange *x, const char *name);
/* The model that the request names, or that its route's task chooses. */
model_wish exchange_wish(const exchange *x);
/* Waits for the model that the request names, and sets `served`, which stays NULL if there is none. False if the
 * request is refused. */
bool exchange_hold_model(exchange *x, hold_use use);
/* The same, and these refuse the request if there is no model. The first wants one that can do the route's task. */
bool exchange_need_model(exchange *x);
bool exchange_need_any_model(exchange *x);
void exchange_release_model(exchange *x);
/* Polls readable once the request must give up, since a drain, for the exit or for a switch, is out of time. */
int exchange_abort_descriptor(const exchange *x);
/* Adds to the server's counts of tokens, to the model's, and to the request's own. */
void exchange_count_tokens(exchange *x, size_t prompt, size_t cached, size_t generated);
/* Frees the large members of the body, but for those in `kept`, which ends with NULL and may be NULL. */
void exchange_trim_body(exchange *x, const char *const *kept);
/* If the request's account was denied memory, makes `r` say so. Whatever `r` said before was only a consequence. */
void exchange_explain_denial(exchange *x, refusal *r);

/* A route's handler calls one of these, or sets x->refusal. Each takes over its last argument, and treats NULL or a
 * failed buffer as lack of memory. */
void answer(exchange *x, unsigned status, const char *content_type, struct MHD_Response *response);
void answer_text(exchange *x, unsigned status, const char *content_type, buffer *text);
void answer_json(exchange *x, unsigned status, json_t *value);
/* Answers 200, unless the exchange has been refused. */
void answer_unless_refused(exchange *x, json_t *value);
void answer_events(exchange *x, event_stream stream);
/* A success under /api: {"ok": true} and the members of an object. An earlier refusal stands. */
void answer_ok(exchange *x, json_t *members);
void answer_refusal(exchange *x);

/* The body of an error. */
json_t *refusal_json(const refusal *r, dialect d);
/* Appends a server-sent event. `name` may be NULL. Takes the reference to `data`. */
void append_event(buffer *out, const char *name, json_t *data);
void append_json_line(buffer *out, json_t *data); /* takes the reference */
/* How long a stream may stay silent before it sends something, so that no one takes the connection for idle. */
int heartbeat_ms(const server *s);
