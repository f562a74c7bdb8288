#include "server/exchange.h"

#include <stdlib.h>

#include "server/protocols/typesafe.h"

const char *exchange_header(const exchange *x, const char *name) {
    return MHD_lookup_connection_value(x->connection, MHD_HEADER_KIND, name);
}

const char *exchange_query(const exchange *x, const char *name) {
    const char *value = MHD_lookup_connection_value(x->connection, MHD_GET_ARGUMENT_KIND, name);
    return value && *value ? value : NULL;
}

static void add_header(struct MHD_Response *response, const char *name, const char *value) {
    if (value && *value) MHD_add_response_header(response, name, value);
}

static void add_cors_headers(const exchange *x, unsigned status, struct MHD_Response *response) {
    add_header(response, "Access-Control-Allow-Origin", x->allowed_origin);
    add_header(response, "Vary", "Origin");
    if (status != MHD_HTTP_NO_CONTENT) return;
    add_header(response, "Access-Control-Allow-Methods", x->allowed_methods);
    add_header(response, "Access-Control-Allow-Headers", exchange_header(x, "Access-Control-Request-Headers"));
    add_header(response, "Access-Control-Max-Age", "600");
}

void answer(exchange *x, unsigned status, const char *content_type, struct MHD_Response *response) {
    if (!response) {
        refuse_no_memory(&x->refusal);
        return;
    }
    add_header(response, "Content-Type", content_type);
    add_header(response, "Cache-Control", "no-store");
    add_header(response, "X-Content-Type-Options", "nosniff");
    if (*x->response_id && status == MHD_HTTP_OK) add_header(response, "X-Response-Id", x->response_id);
    if (x->allowed_origin) add_cors_headers(x, status, response);
    if (status == MHD_HTTP_UNAUTHORIZED) add_header(response, "WWW-Authenticate", "Bearer");
    if (status == MHD_HTTP_METHOD_NOT_ALLOWED) add_header(response, "Allow", x->allowed_methods);
    if (x->dialect == DIALECT_TYPESAFE)
        typesafe_add_headers(x, status, response);
    else if (status == MHD_HTTP_TOO_MANY_REQUESTS || status == MHD_HTTP_SERVICE_UNAVAILABLE)
        add_header(response, "Retry-After", "1");
    if (x->last_on_connection || x->server->phase == SERVER_DRAINING) add_header(response, "Connection", "close");
    x->answered = MHD_queue_response(x->connection, status, response) == MHD_YES;
    MHD_destroy_response(response);
    metrics_count_answer(x->server->metrics, status);
}

void answer_events(exchange *x, MHD_ContentReaderCallback read, MHD_ContentReaderFreeCallback release, void *context) {
    enum { CHUNK_BYTES = 16 * 1024 };
    struct MHD_Response *response =
        context ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, CHUNK_BYTES, read, context, release) : NULL;
    if (response)
        MHD_add_response_header(response, "X-Accel-Buffering", "no"); /* or nginx would hold the events back */
    else if (context)
        release(context);
    answer(x, MHD_HTTP_OK, "text/event-stream; charset=utf-8", response);
}

void answer_text(exchange *x, unsigned status, const char *content_type, buffer *text) {
    answer(x, status, content_type,
           text->failed ? NULL : MHD_create_response_from_buffer(text->length, text->data, MHD_RESPMEM_MUST_COPY));
    buffer_free(text);
}

void answer_json(exchange *x, unsigned status, json_t *value) {
    buffer text = {0};
    append_json(&text, value);
    answer_text(x, status, "application/json", &text);
}

void answer_ok(exchange *x, json_t *members) {
    json_t *reply = json_pack("{sb}", "ok", true);
    if (json_object_update_new(reply, members) != 0) refuse_no_memory(&x->refusal);
    if (x->refusal.status)
        json_decref(reply);
    else
        answer_json(x, MHD_HTTP_OK, reply);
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
