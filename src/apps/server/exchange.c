#include "apps/server/exchange.h"

#include <string.h>

#include "apps/server/client_watch.h"
#include "apps/server/protocols/typesafe.h"
#include "apps/server/routes.h"
#include "base/clock.h"
#include "base/size.h"
#include "base/text.h"

const char *exchange_header(const exchange *x, const char *name) {
    return MHD_lookup_connection_value(x->connection, MHD_HEADER_KIND, name);
}

const char *exchange_query(const exchange *x, const char *name) {
    const char *value = MHD_lookup_connection_value(x->connection, MHD_GET_ARGUMENT_KIND, name);
    return value && *value ? value : NULL;
}

/* The tail of a path that needs a model is an adapter's id. */
static const char *model_asked_for(const exchange *x) {
    const char *name = json_text_or_null(x->body, "model");
    if (!name) name = exchange_query(x, "model");
    return name ? name : text_ends_with(x->route->path, "*") ? x->tail : NULL;
}

model_wish exchange_wish(const exchange *x) {
    return (model_wish){.name = model_asked_for(x), .task = x->route->task, .sees_downloads = x->sees_downloads};
}

bool exchange_hold_model(exchange *x, hold_use use) {
    client_watch client = client_watch_of(x);
    model_wish wish = exchange_wish(x);
    wish.use = use;
    wish.waiting = (gesso_progress){client_is_waiting, &client};
    const double began_ms = clock_ms();
    gesso_error err;
    const gesso_status status = manager_acquire(&x->server->models, &wish, &x->hold, &err);
    x->load_ms = clock_ms() - began_ms;
    if (status == GESSO_BUSY && !client.hung_up)
        refuse(&x->refusal, MHD_HTTP_SERVICE_UNAVAILABLE, "the server is shutting down");
    if (status != GESSO_OK) client_refuse(&client, &x->refusal, &err);
    if (!x->hold.slot) return !x->refusal.status;
    x->served = &x->hold.slot->served;
    connection_hold_model(x->client, &x->hold.slot->leaving);
    /* The protocols find the adapter by its bare id, in the body. */
    if (x->hold.adapter_length && json_is_object(x->body))
        put(&x->refusal, x->body, "model", json_stringn(wish.name, x->hold.adapter_length));
    return !x->refusal.status;
}

static bool need_model(exchange *x, hold_use use) {
    if (!exchange_hold_model(x, use) || x->served) return !x->refusal.status;
    refuse(&x->refusal, MHD_HTTP_SERVICE_UNAVAILABLE, "no model is loaded; %schoose one with POST /api/hub/serve",
           x->server->models.loaded.on_demand && x->sees_downloads ? "name a downloaded one as `model`, or " : "");
    x->refusal.code = "no_model";
    return false;
}

bool exchange_need_model(exchange *x) { return need_model(x, HOLD_FOR_TASK); }

bool exchange_need_any_model(exchange *x) { return need_model(x, HOLD_ANY_MODEL); }

void exchange_release_model(exchange *x) {
    if (!x->served) return;
    x->served = NULL;
    connection_hold_model(x->client, NULL);
    manager_release(&x->server->models, &x->hold);
}

int exchange_abort_descriptor(const exchange *x) {
    return x->served ? x->hold.slot->abort_descriptor : x->server->abort_descriptor;
}

static void count_tokens(exchange *x, counter which, size_t amount) {
    if (!amount) return;
    metrics_add(x->server->metrics, which, amount);
    if (x->served) x->hold.slot->counts[which] += amount;
}

void exchange_count_tokens(exchange *x, size_t prompt, size_t cached, size_t generated) {
    count_tokens(x, COUNT_PROMPT_TOKENS, prompt);
    count_tokens(x, COUNT_CACHED_TOKENS, cached);
    count_tokens(x, COUNT_GENERATED_TOKENS, generated);
    x->record.prompt_tokens += prompt;
    x->record.cached_tokens += cached;
    x->record.generated_tokens += generated;
}

/* Subtracts an estimate of the value's bytes from *room. False if they do not fit. */
static bool fits(json_t *value, size_t *room) {
    enum { VALUE_BYTES = 100 };
    const size_t own = VALUE_BYTES + json_string_length(value);
    if (own > *room) return false;
    *room -= own;
    const char *key = NULL;
    json_t *part = NULL;
    size_t index = 0;
    json_object_foreach (value, key, part)
        if (!fits(part, room)) return false;
    json_array_foreach (value, index, part)
        if (!fits(part, room)) return false;
    return true;
}

static bool is_among(const char *const *names, const char *name) {
    while (names && *names && strcmp(*names, name) != 0) names++;
    return names && *names;
}

void exchange_trim_body(exchange *x, const char *const *kept) {
    enum { SMALL_BYTES = 16 << 10 };
    const char *name = NULL;
    json_t *member = NULL;
    void *next = NULL;
    json_object_foreach_safe(x->body, next, name, member) {
        if (!is_among(kept, name) && !fits(member, &(size_t){SMALL_BYTES})) json_object_del(x->body, name);
    }
}

void exchange_explain_denial(exchange *x, refusal *r) {
    const denial why = account_denial(x->account);
    if (!why) return;
    *r = (refusal){0};
    if (why == DENIED_TOO_LARGE) {
        refuse(r, MHD_HTTP_BAD_REQUEST,
               "this request needs more than the %zu MiB of memory that one may take; ask for less, or raise "
               "--request-memory",
               ledger_statistics(x->server->memory).most_for_one >> 20);
        r->code = "request_too_large";
        return;
    }
    client_watch client = client_watch_of(x);
    if (why == DENIED_UNWANTED && !client_is_waiting(&client, 0, 1)) {
        client_refuse(&client, r, NULL);
        return;
    }
    refuse(r, MHD_HTTP_SERVICE_UNAVAILABLE, "other requests have the memory that this one needs; try again shortly");
    r->reason = "memory_busy";
}

static void add_header(struct MHD_Response *response, const char *name, const char *value) {
    if (value && *value) MHD_add_response_header(response, name, value);
}

static void add_cors_headers(const exchange *x, unsigned status, struct MHD_Response *response) {
    add_header(response, "Access-Control-Allow-Origin", x->allowed_origin);
    add_header(response, "Vary", "Origin");
    add_header(response, "Access-Control-Expose-Headers", "X-Request-Id, X-Model");
    if (status != MHD_HTTP_NO_CONTENT) return;
    add_header(response, "Access-Control-Allow-Methods", x->allowed_methods);
    add_header(response, "Access-Control-Allow-Headers", exchange_header(x, "Access-Control-Request-Headers"));
    add_header(response, "Access-Control-Max-Age", "600");
}

void answer(exchange *x, unsigned status, const char *content_type, struct MHD_Response *response) {
    /* A failed allocation may have left something out. */
    if (!response || account_denial(account_current())) {
        if (response) MHD_destroy_response(response);
        refuse_no_memory(&x->refusal);
        return;
    }
    add_header(response, "Content-Type", content_type);
    add_header(response, "X-Request-Id", x->record.id);
    if (x->dialect == DIALECT_ANTHROPIC) add_header(response, "Request-Id", x->record.id);
    add_header(response, "Cache-Control", "no-store");
    add_header(response, "X-Content-Type-Options", "nosniff");
    if (x->served) add_header(response, "X-Model", x->served->name);
    if (*x->response_id && status == MHD_HTTP_OK) add_header(response, "X-Response-Id", x->response_id);
    if (x->allowed_origin) add_cors_headers(x, status, response);
    add_header(response, "WWW-Authenticate", x->challenge);
    if (status == MHD_HTTP_METHOD_NOT_ALLOWED) add_header(response, "Allow", x->allowed_methods);
    if (x->dialect == DIALECT_TYPESAFE)
        typesafe_add_headers(x, status, response);
    else if (status == MHD_HTTP_TOO_MANY_REQUESTS || status == MHD_HTTP_SERVICE_UNAVAILABLE)
        add_header(response, "Retry-After", "1");
    if (x->last_on_connection || x->server->phase == SERVER_DRAINING) add_header(response, "Connection", "close");
    x->answered = MHD_queue_response(x->connection, status, response) == MHD_YES;
    MHD_destroy_response(response);
    x->record.status = status;
    metrics_count_answer(x->server->metrics, status);
}

void append_event(buffer *out, const char *name, json_t *data) {
    if (name) buffer_printf(out, "event: %s\n", name);
    buffer_append_string(out, "data: ");
    append_json(out, data);
    buffer_append_string(out, "\n\n");
}

void append_json_line(buffer *out, json_t *data) {
    append_json(out, data);
    buffer_append_byte(out, '\n');
}

int heartbeat_ms(const server *s) {
    enum { LONGEST_MS = 10000 };
    return (int)(s->options.idle_timeout_s ? size_min(LONGEST_MS, s->options.idle_timeout_s * 1000 / 3) : LONGEST_MS);
}

static bool refill(exchange *x) {
    buffer_truncate(x->stream.out, x->stream.sent = 0);
    connection_set_writing(x->client, false);
    account_enter(x->account);
    const bool goes_on = x->stream.refill(x->stream.context);
    account_settle();
    account_enter(NULL);
    connection_set_writing(x->client, true);
    return goes_on;
}

/* libmicrohttpd calls this only when the socket has room. A slow reader so holds up its own thread, and no other. */
static ssize_t read_events(void *context, uint64_t position, char *to, size_t room) {
    (void)position;
    exchange *x = context;
    event_stream *s = &x->stream;
    if ((s->sent == s->out->length && !refill(x)) || s->out->failed) return MHD_CONTENT_READER_END_WITH_ERROR;
    const size_t length = size_min(room, s->out->length - s->sent);
    if (!length) return MHD_CONTENT_READER_END_OF_STREAM;
    memcpy(to, s->out->data + s->sent, length);
    s->sent += length;
    return (ssize_t)length;
}

void answer_events(exchange *x, event_stream stream) {
    enum { CHUNK_BYTES = 16 * 1024 };
    x->stream = stream;
    struct MHD_Response *response =
        MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, CHUNK_BYTES, read_events, x, NULL);
    if (response)
        MHD_add_response_header(response, "X-Accel-Buffering", "no"); /* or nginx would hold the events back */
    answer(x, MHD_HTTP_OK, stream.json_lines ? "application/x-ndjson" : "text/event-stream; charset=utf-8", response);
}

void answer_text(exchange *x, unsigned status, const char *content_type, buffer *text) {
    struct MHD_Response *response =
        text->failed ? NULL : MHD_create_response_from_buffer(text->length, text->data, MHD_RESPMEM_MUST_FREE);
    x->answer_bytes = text->capacity;
    if (response) *text = (buffer){0};
    buffer_free(text);
    answer(x, status, content_type, response);
}

void answer_json(exchange *x, unsigned status, json_t *value) {
    buffer text = {0};
    append_json(&text, value);
    answer_text(x, status, "application/json", &text);
}

void answer_unless_refused(exchange *x, json_t *value) {
    if (x->refusal.status)
        json_decref(value);
    else
        answer_json(x, MHD_HTTP_OK, value);
}

void answer_ok(exchange *x, json_t *members) {
    json_t *reply = json_pack("{sb}", "ok", true);
    if (json_object_update_new(reply, members) != 0) refuse_no_memory(&x->refusal);
    answer_unless_refused(x, reply);
}

void answer_refusal(exchange *x) {
    if (x->dialect == DIALECT_TYPESAFE)
        typesafe_answer_refusal(x);
    else
        answer_json(x, x->refusal.status, refusal_json(&x->refusal, x->dialect));
}

static const char *error_type(unsigned status, dialect d) {
    const bool anthropic = d == DIALECT_ANTHROPIC;
    switch (status) {
    case MHD_HTTP_UNAUTHORIZED: return "authentication_error";
    case MHD_HTTP_FORBIDDEN: return "permission_error";
    case MHD_HTTP_NOT_FOUND: return "not_found_error";
    case MHD_HTTP_TOO_MANY_REQUESTS: return "rate_limit_error";
    case MHD_HTTP_CONTENT_TOO_LARGE: return anthropic ? "request_too_large" : "invalid_request_error";
    case MHD_HTTP_SERVICE_UNAVAILABLE: return anthropic ? "overloaded_error" : "server_error";
    case MHD_HTTP_INTERNAL_SERVER_ERROR: return anthropic ? "api_error" : "server_error";
    default: return "invalid_request_error";
    }
}

json_t *refusal_json(const refusal *r, dialect d) {
    const char *type = error_type(r->status, d);
    json_t *message = text_json(r->cause.message);
    if (d == DIALECT_API) return json_pack("{sb so}", "ok", false, "error", message);
    if (d == DIALECT_ANTHROPIC)
        return json_pack("{ss s{ss so}}", "type", "error", "error", "type", type, "message", message);
    return json_pack("{s{so ss ss? ss?}}", "error", "message", message, "type", type, "param", r->field, "code",
                     r->code);
}
