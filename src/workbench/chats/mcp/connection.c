#include "workbench/chats/mcp/connection.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/settings/table.h"

enum { NOTICE_TIMEOUT_MS = 2000, POLL_MS = 20, METHOD_NOT_FOUND = -32601 };

/* Tools are listed and called alike in all of these. */
#define NEWEST_VERSION "2025-11-25"
static const char versions[] = NEWEST_VERSION "|2025-06-18|2025-03-26|2024-11-05";

gesso_status mcp_check_patience(const mcp_exchange *x, gesso_error *err) {
    if (x->out_of_memory) return error_no_memory(err);
    if (x->stop && *x->stop) return error_set(err, GESSO_BUSY, "the user stopped the call");
    return clock_ms() < x->deadline_ms ? GESSO_OK : error_set(err, GESSO_BUSY, "it did not answer in time");
}

/* Takes the reference to `message`. */
static gesso_status transmit(mcp_exchange *x, json_t *message, gesso_error *err) {
    buffer text = {.failed = json_object_set_new(message, "jsonrpc", json_string("2.0")) != 0};
    append_json(&text, message);
    const gesso_status status =
        text.failed ? error_no_memory(err)
                    : (json_member(x->connection->config, "url") ? mcp_http_send : mcp_stdio_send)(x, text.data, err);
    buffer_free(&text);
    return status;
}

/* Sends a notification or a response. */
static gesso_status tell(mcp_connection *c, json_t *message, gesso_error *err) {
    return transmit(&(mcp_exchange){.connection = c, .deadline_ms = clock_ms() + NOTICE_TIMEOUT_MS}, message, err);
}

/* gesso declares no capabilities, so a ping is all that it must answer. */
void mcp_receive(mcp_exchange *x, const char *text, size_t length) {
    json_t *message = NULL;
    if (x->id) x->out_of_memory |= json_parse_if_valid(text, length, &message, NULL) != GESSO_OK;
    if (!message) return;
    json_t *id = json_member(message, "id");
    const char *method = json_text_or_null(message, "method");
    if (!method && json_integer_value(id) == x->id && !x->response) x->response = json_incref(message);
    if (method && id)
        tell(x->connection,
             !strcmp(method, "ping") ? json_pack("{sO s{}}", "id", id, "result")
                                     : json_pack("{sO s{si ss}}", "id", id, "error", "code", METHOD_NOT_FOUND,
                                                 "message", "Method not found"),
             NULL);
    json_decref(message);
}

static gesso_status ask(mcp_exchange x, const char *method, json_t *params, json_t **result, gesso_error *err) {
    x.id = ++x.connection->last_id;
    gesso_status status = transmit(&x, json_pack("{sI ss sO*}", "id", x.id, "method", method, "params", params), err);
    if (status == GESSO_BUSY && x.connection->ready)
        tell(x.connection, json_pack("{ss s{sI}}", "method", "notifications/cancelled", "params", "requestId", x.id),
             NULL);
    if (status == GESSO_OK && !(*result = json_incref(json_member(x.response, "result"))))
        status = error_set(err, GESSO_IO, "it refused %s: %.300s", method,
                           json_text(json_member(x.response, "error"), "message"));
    json_decref(x.response);
    return status;
}

static gesso_status shake_hands(mcp_exchange x, gesso_error *err) {
    mcp_connection *c = x.connection;
    mcp_disconnect(c);
    json_t *result = NULL, *params = json_pack("{ss s{} s{ss ss}}", "protocolVersion", NEWEST_VERSION, "capabilities",
                                               "clientInfo", "name", "gesso", "version", GESSO_VERSION);
    const gesso_status status = params ? ask(x, "initialize", params, &result, err) : error_no_memory(err);
    const char *version = json_text(result, "protocolVersion");
    snprintf(c->version, sizeof c->version, "%.*s", (int)strcspn(version, "\r\n"), version); /* it goes into a header */
    json_decref(params);
    json_decref(result);
    TRY(status);
    if (choice_index(versions, c->version) < 0)
        return error_set(err, GESSO_UNSUPPORTED, "it speaks version \"%s\" of the protocol, and gesso %s", c->version,
                         versions);
    TRY(tell(c, json_pack("{ss}", "method", "notifications/initialized"), err));
    c->ready = true;
    return GESSO_OK;
}

gesso_status mcp_request(mcp_connection *c, const char *method, json_t *params, double timeout_ms,
                         const atomic_bool *stop, json_t **result, gesso_error *err) {
    const mcp_exchange x = {.connection = c, .deadline_ms = clock_ms() + timeout_ms, .stop = stop};
    *result = NULL;
    for (; pthread_mutex_trylock(&c->lock) != 0; clock_sleep_ms(POLL_MS)) TRY(mcp_check_patience(&x, err));
    gesso_status status = c->ready ? ask(x, method, params, result, err) : GESSO_NOT_FOUND;
    /* A transport gives that status only for a request that the server cannot have run, so it is safe to repeat. */
    if (status == GESSO_NOT_FOUND && (status = shake_hands(x, err)) == GESSO_OK)
        status = ask(x, method, params, result, err);
    pthread_mutex_unlock(&c->lock);
    if (status != GESSO_OK) error_prefix(err, "the MCP server %s", c->name);
    return status;
}

void mcp_disconnect(mcp_connection *c) {
    if (*c->session) mcp_http_end_session(c);
    process_end(&c->process);
    *c->session = *c->version = 0;
    c->ready = c->inside_line = c->gave_up = false;
}
