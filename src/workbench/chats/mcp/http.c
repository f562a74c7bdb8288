/* MCP over Streamable HTTP: each message is a POST, and its response comes as JSON or among server-sent events. */
#include <curl/curl.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/account.h"
#include "base/clock.h"
#include "base/text.h"
#include "workbench/chats/mcp/connection.h"

enum { END_TIMEOUT_MS = 1000, HTTP_NOT_FOUND = 404 };

typedef struct {
    mcp_exchange *exchange;
    bool is_stream;
    buffer line, data; /* of a stream's event; without a stream, `data` is the body */
} transfer;

/* The header's value, or NULL if it has another name. */
static const char *value_of(const char *header, const char *name) {
    const size_t length = strlen(name);
    return strncasecmp(header, name, length) == 0 ? header + length + strspn(header + length, " \t") : NULL;
}

static size_t take_header(char *bytes, size_t size, size_t count, void *context) {
    transfer *t = context;
    mcp_connection *c = t->exchange->connection;
    char header[sizeof c->session];
    snprintf(header, sizeof header, "%.*s", (int)(size * count), bytes);
    header[strcspn(header, "\r\n")] = 0;
    const char *type = value_of(header, "Content-Type:"), *session = value_of(header, "Mcp-Session-Id:");
    if (type) t->is_stream = value_of(type, "text/event-stream") != NULL;
    if (session && !*c->session) snprintf(c->session, sizeof c->session, "%s", session);
    return size * count;
}

static void take_line(transfer *t) {
    const char *line = buffer_text(&t->line);
    if (text_starts_with(line, "data:")) buffer_printf(&t->data, "%s\n", line + strlen("data:"));
    if (!*line && t->data.length) mcp_receive(t->exchange, t->data.data, t->data.length);
    if (!*line) buffer_truncate(&t->data, 0);
    buffer_truncate(&t->line, 0);
}

/* Returning 0 ends the transfer, since a stream may stay open after its response. */
static size_t take_body(char *bytes, size_t size, size_t count, void *context) {
    transfer *t = context;
    if (!t->is_stream) buffer_append(&t->data, bytes, size * count);
    for (size_t i = 0; t->is_stream && i < size * count; i++) {
        if (bytes[i] == '\n')
            take_line(t);
        else if (bytes[i] != '\r')
            buffer_append_byte(&t->line, bytes[i]);
    }
    t->exchange->out_of_memory |= t->line.failed || t->data.failed;
    return t->exchange->response || t->exchange->out_of_memory ||
                   t->line.length + t->data.length > MCP_MESSAGE_BYTES_MAX
               ? 0
               : size * count;
}

static int is_impatient(void *context, curl_off_t to_read, curl_off_t read, curl_off_t to_send, curl_off_t sent) {
    (void)to_read, (void)read, (void)to_send, (void)sent;
    return mcp_check_patience(context, NULL) != GESSO_OK;
}

static bool add_header(struct curl_slist **list, const char *name, const char *value) {
    if (!*value) return true;
    buffer line = {0};
    buffer_printf(&line, "%s: %s", name, value);
    struct curl_slist *longer = line.failed ? NULL : curl_slist_append(*list, line.data);
    buffer_free(&line);
    if (longer) *list = longer;
    return longer != NULL;
}

static bool make_headers(const mcp_connection *c, struct curl_slist **list) {
    bool whole = add_header(list, "Content-Type", "application/json") &&
                 add_header(list, "Accept", "application/json, text/event-stream") &&
                 add_header(list, "Mcp-Session-Id", c->session) && add_header(list, "MCP-Protocol-Version", c->version);
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (json_member(c->config, "headers"), name, value)
        whole = whole && add_header(list, name, json_string_value(value));
    return whole;
}

/* A POST, or without a message a DELETE. It follows no redirect, which would take the headers' keys elsewhere. */
static CURLcode perform(transfer *t, const char *message, long *code) {
    const mcp_connection *c = t->exchange->connection;
    struct curl_slist *headers = NULL;
    CURL *curl = make_headers(c, &headers) && account_charge(CURL_HANDLE_BYTES) ? curl_easy_init() : NULL;
    CURLcode outcome = CURLE_OUT_OF_MEMORY;
    if (curl) {
        curl_easy_setopt(curl, CURLOPT_URL, json_text(c->config, "url"));
        curl_easy_setopt(curl, message ? CURLOPT_POSTFIELDS : CURLOPT_CUSTOMREQUEST, message ? message : "DELETE");
        curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
        curl_easy_setopt(curl, CURLOPT_USERAGENT, "gesso/" GESSO_VERSION);
        curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
        curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
        curl_easy_setopt(curl, CURLOPT_HEADERDATA, t);
        curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
        curl_easy_setopt(curl, CURLOPT_WRITEDATA, t);
        curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, is_impatient);
        curl_easy_setopt(curl, CURLOPT_XFERINFODATA, t->exchange);
        curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
        outcome = curl_easy_perform(curl);
        curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, code);
        curl_easy_cleanup(curl);
        account_credit(CURL_HANDLE_BYTES);
    }
    curl_slist_free_all(headers);
    if (outcome == CURLE_OK && !t->is_stream && t->data.length) mcp_receive(t->exchange, t->data.data, t->data.length);
    buffer_free(&t->line);
    buffer_free(&t->data);
    return outcome;
}

gesso_status mcp_http_send(mcp_exchange *x, const char *message, gesso_error *err) {
    long code = 0;
    const CURLcode outcome = perform(&(transfer){.exchange = x}, message, &code);
    if (code == HTTP_NOT_FOUND && x->connection->ready) {
        x->connection->ready = false;
        return error_set(err, GESSO_NOT_FOUND, "it has ended the session");
    }
    if (x->response) return GESSO_OK;
    TRY(mcp_check_patience(x, err));
    if (outcome == CURLE_WRITE_ERROR)
        return error_set(err, GESSO_IO, "it sent a message of over %d MiB", MCP_MESSAGE_BYTES_MAX >> 20);
    if (outcome != CURLE_OK) return error_set(err, GESSO_IO, "it cannot be reached: %s", curl_easy_strerror(outcome));
    if (code / 100 != 2) return error_set(err, GESSO_IO, "it answered with HTTP status %ld", code);
    return x->id ? error_set(err, GESSO_IO, "its answer holds no response") : GESSO_OK;
}

void mcp_http_end_session(mcp_connection *c) {
    long code = 0;
    perform(&(transfer){.exchange = &(mcp_exchange){.connection = c, .deadline_ms = clock_ms() + END_TIMEOUT_MS}}, NULL,
            &code);
}
