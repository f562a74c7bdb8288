#include "apps/server/intake.h"

#include <nettle/sha2.h>
#include <stdlib.h>
#include <string.h>

#include "apps/server/body_encoding.h"
#include "apps/server/client_watch.h"
#include "apps/server/guards.h"
#include "apps/server/routes.h"
#include "base/clock.h"

static void log_request(const server *s, const request_record *record) {
    const server_options *o = &s->options;
    if (!o->log || (!record->reason && !o->log_requests)) return;
    buffer line = {0};
    request_record_write(record, o->log_as_json, &line);
    if (!line.failed) o->log(line.data);
    buffer_free(&line);
}

static int socket_of(struct MHD_Connection *link) {
    return MHD_get_connection_info(link, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

void intake_connection(void *context, struct MHD_Connection *link, void **client,
                       enum MHD_ConnectionNotificationCode event) {
    server *s = context;
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        *client = connections_add(&s->connections, socket_of(link));
        return;
    }
    const char *why_cut = *client ? connections_remove(*client) : NULL;
    if (!why_cut) return;
    request_record record = request_record_new();
    record.reason = why_cut;
    log_request(s, &record);
}

/* ---- Headers ---- */

static void check_route(exchange *x, const char *method, const char *path) {
    const server_phase phase = x->server->phase;
    if (x->route && x->route->level == OPEN) return;
    guard_site(x);
    guard_key(x);
    if (x->refusal.status) return;
    if (!*x->allowed_methods)
        refuse(&x->refusal, MHD_HTTP_NOT_FOUND, "there is no route %.200s", path);
    else if (!x->route)
        refuse(&x->refusal, MHD_HTTP_METHOD_NOT_ALLOWED, "%.200s takes %s, not %.20s", path, x->allowed_methods,
               method);
    else if (phase == SERVER_LOADING && x->route->model != MODEL_UNUSED)
        refuse(&x->refusal, MHD_HTTP_SERVICE_UNAVAILABLE, "the model is still loading");
    else if (phase == SERVER_DRAINING && !strcmp(method, "POST"))
        refuse(&x->refusal, MHD_HTTP_SERVICE_UNAVAILABLE, "the server is shutting down");
    refusal_keep_paths(&x->refusal);
}

static bool check_size(exchange *x, size_t bytes) {
    const size_t most = x->server->options.max_body_bytes;
    if (bytes > most)
        refuse(&x->refusal, MHD_HTTP_CONTENT_TOO_LARGE, "the request's body is over the limit of %zu bytes", most);
    return bytes <= most;
}

static bool is_wanted(void *context) {
    client_watch client = client_watch_of(context);
    return client_is_waiting(&client, 0, 1);
}

/* A health probe has no account, so it never waits for memory, and a busy server is not taken for a dead one. */
static void open_account(exchange *x) {
    if (x->refusal.status || !x->route || x->route->level == OPEN) return;
    x->account = account_open(x->server->memory, (account_terms){.is_wanted = is_wanted, .context = x});
    if (!x->account) refuse_no_memory(&x->refusal);
}

/* Returns whether to answer at once. Otherwise even a refused body is read to its end, since a client that is cut off
 * while it sends may never look at the answer. */
static bool take_headers(exchange *x, const char *method, const char *path) {
    route_find(x, method, path);
    guard_host(x);
    guard_origin(x);
    /* A browser's preflight carries no key. */
    if (strcmp(method, "OPTIONS") != 0 || !*x->allowed_methods) check_route(x, method, path);
    open_account(x);
    const char *length = exchange_header(x, "Content-Length");
    return !check_size(x, length ? strtoull(length, NULL, 10) : 0) ||
           (x->refusal.status && exchange_header(x, "Expect"));
}

/* ---- The body ---- */

static void drop_body(exchange *x) {
    buffer_free(&x->upload);
    x->server->body_bytes -= x->reserved_bytes;
    x->reserved_bytes = 0;
}

static void count_body(exchange *x, size_t count) {
    check_size(x, x->received_bytes += count);
    x->reserved_bytes += count;
    x->server->body_bytes += count;
}

/* Returns false once a body of no declared length has gone on for too long to wait for its end. */
static bool take_upload(exchange *x, const char *bytes, size_t count) {
    count_body(x, count);
    connection_pause(x->client);
    account_enter(x->account);
    if (x->account && !x->refusal.status) buffer_append(&x->upload, bytes, count);
    if (x->upload.failed) refuse_no_memory(&x->refusal);
    if (x->refusal.status) drop_body(x);
    account_settle();
    account_enter(NULL);
    connection_resume(x->client, count);
    return x->received_bytes / 2 <= x->server->options.max_body_bytes;
}

/* The cache salt is stored in the account, so that no route can forget to pass it on. */
static void take_salt(exchange *x) {
    const json_t *salt = field_string(&x->refusal, x->body, "cache_salt");
    if (salt && !json_string_length(salt)) refuse_field(&x->refusal, "cache_salt", "must not be empty");
    if (!salt) return;
    account_terms *terms = account_terms_of(x->account);
    struct sha256_ctx context;
    sha256_init(&context);
    sha256_update(&context, json_string_length(salt), (const uint8_t *)json_string_value(salt));
    sha256_digest(&context, sizeof terms->salt, terms->salt);
    terms->salted = true;
    json_object_del(x->body, "cache_salt");
}

static bool read_body(exchange *x) {
    const bool is_api = x->dialect == DIALECT_API;
    if (strcmp(x->route->method, "POST") != 0 && (!is_api || strcmp(x->route->method, "DELETE") != 0)) return true;
    if ((is_api || x->route->needs_no_body) && !x->received_bytes) buffer_append_string(&x->upload, "{}");
    body_decompress(&x->refusal, exchange_header(x, "Content-Encoding"), x->server->options.max_body_bytes, &x->upload);
    if (x->upload.length > x->received_bytes) count_body(x, x->upload.length - x->received_bytes);
    if (x->refusal.status) return false;
    const bool decides = x->route->dialect == DIALECT_TYPESAFE; /* that route reports a wrong shape itself */
    x->body = decides ? parse_body_or_form(&x->refusal, exchange_header(x, "Content-Type"), &x->upload)
                      : parse_body(&x->refusal, &x->upload);
    take_salt(x);
    return x->body && !x->refusal.status;
}

/* ---- The route ---- */

/* Returns whether the route may run. */
static bool hold_model(exchange *x) {
    const bool any = x->route->any_model;
    if (x->route->model == MODEL_NEEDED) return any ? exchange_need_any_model(x) : exchange_need_model(x);
    return x->route->model != MODEL_OPTIONAL || exchange_hold_model(x, any ? HOLD_ANY_MODEL : HOLD_FOR_TASK);
}

static void run_handler(exchange *x) {
    account_terms *terms = account_terms_of(x->account);
    /* An administrator's request changes things, and so is not left half done because its client has gone. */
    terms->interruptible = x->route->level == INFERENCE;
    const bool parsed = read_body(x);
    buffer_free(&x->upload);
    account_settle();
    terms->exempt = x->route->exempt;
    if (parsed && hold_model(x)) x->route->handle(x);
    terms->exempt = false;
    if (!x->stream.context) {
        /* A client may be slow to read its answer, so everything else is released now. */
        exchange_release_model(x);
        json_decref(x->body);
        x->body = NULL;
        account_rewind(x->answer_bytes);
    }
    account_settle();
}

static void run_route(exchange *x) {
    if (!x->route) {
        answer_text(x, MHD_HTTP_NO_CONTENT, NULL, &(buffer){0});
    } else if (x->route->level == OPEN) {
        x->route->handle(x);
    } else if (!connection_serve(x->client)) {
        x->last_on_connection = true;
        refuse(&x->refusal, x->dialect == DIALECT_TYPESAFE ? HTTP_OVERLOADED : MHD_HTTP_SERVICE_UNAVAILABLE,
               "the server has its limit of %zu connections; try again shortly", x->server->options.max_connections);
    } else {
        /* A client that waits for its answer is not idle. */
        MHD_set_connection_option(x->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
        account_enter(x->account);
        run_handler(x);
        account_enter(NULL);
        MHD_set_connection_option(x->connection, MHD_CONNECTION_OPTION_TIMEOUT,
                                  (unsigned)x->server->options.idle_timeout_s);
    }
}

enum MHD_Result intake_request(void *context, struct MHD_Connection *link, const char *path, const char *method,
                               const char *version, const char *upload, size_t *upload_bytes, void **state) {
    (void)version;
    exchange *x = *state;
    if (!x) {
        connection *client = MHD_get_connection_info(link, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
        if (!client || !(*state = x = malloc(sizeof *x))) return MHD_NO;
        *x = (exchange){.server = context,
                        .connection = link,
                        .client = client,
                        .socket = socket_of(link),
                        .record = request_record_new(),
                        .started_ms = clock_ms()};
        x->server->exchanges++;
        connection_begin_body(client);
        if (!take_headers(x, method, path)) return MHD_YES;
    } else if (*upload_bytes) {
        const size_t count = *upload_bytes;
        *upload_bytes = 0;
        return take_upload(x, upload, count) ? MHD_YES : MHD_NO;
    }
    if (!x->refusal.status) run_route(x);
    if (!x->answered) exchange_explain_denial(x, &x->refusal);
    if (!x->answered && x->refusal.status) answer_refusal(x);
    connection_set_writing(x->client, true);
    return x->answered ? MHD_YES : MHD_NO;
}

/* ---- The end ---- */

static void complete_record(exchange *x, const char *why_cut, bool delivered) {
    request_record *record = &x->record;
    const refusal *r = &x->refusal;
    if (x->route) {
        record->method = x->route->method;
        record->route = x->route->path;
    }
    record->total_ms = clock_ms() - x->started_ms;
    record->field = r->field;
    if (r->status >= MHD_HTTP_INTERNAL_SERVER_ERROR) record->detail = r->original.message;
    if (why_cut && !delivered)
        record->reason = why_cut;
    else if (r->status)
        record->reason = r->reason ? r->reason : r->code ? r->code : status_reason(r->status);
    else if (!delivered)
        record->reason = "abandoned";
    else if (record->status >= MHD_HTTP_BAD_REQUEST && x->account)
        record->reason = status_reason(record->status);
}

void intake_completed(void *context, struct MHD_Connection *link, void **state, enum MHD_RequestTerminationCode how) {
    (void)link;
    server *s = context;
    exchange *x = *state;
    if (!x) return;
    if (x->stream.context) x->stream.release(x->stream.context);
    exchange_release_model(x);
    drop_body(x);
    json_decref(x->body);
    complete_record(x, connection_end_request(x->client), how == MHD_REQUEST_TERMINATED_COMPLETED_OK);
    metrics_count_request(s->metrics, &x->record);
    log_request(s, &x->record);
    account_close(x->account);
    free(x);
    *state = NULL;
    s->exchanges--;
}
