/* HTTP calls to the Hub, with its rules for redirects, tokens, retries and ranges. A client serves one thread. */
#pragma once

#include "base/json.h"
#include "workbench/hub/settings.h"

typedef struct hub_client hub_client;

/* `settings` must outlive the client. Fails if they forbid calls. */
gesso_status hub_client_new(const hub_settings *settings, hub_client **out, gesso_error *err);
void hub_client_free(hub_client *client); /* accepts NULL */

/* From now on, calls fail once this much time has passed, retries included. */
void hub_client_limit_time(hub_client *client, double limit_ms);

/* From now on, `on_pause` hears of each wait of several seconds that the Hub asks for. */
void hub_client_watch_pauses(hub_client *client, void (*on_pause)(void *context, long seconds), void *context);

/* Where a body goes. A sink that holds bytes is sent only those that follow, if the server can do that. */
typedef struct {
    void *context;
    uint64_t length; /* the bytes that it holds; the client keeps this up to date */
    gesso_status (*append)(void *context, const char *bytes, size_t length, gesso_error *err);
    gesso_status (*empty)(void *context, gesso_error *err);
} hub_sink;

/* What the Hub's headers say of a file. */
typedef struct {
    char etag[80]; /* without quotes; empty if there was none */
    int64_t bytes; /* -1 if unknown */
} hub_file_headers;

/* A `route` follows the endpoint: it starts with a slash, and is escaped already. */
gesso_status hub_get(hub_client *client, const char *route, hub_sink *sink, gesso_error *err);
/* For a body that may differ from call to call, and so is never resumed. `out` starts empty. */
gesso_status hub_get_text(hub_client *client, const char *route, buffer *out, gesso_error *err);
gesso_status hub_get_json(hub_client *client, const char *route, json_t **out, gesso_error *err);
/* Makes `out`, which is empty or holds an earlier start of the same file, hold its first `bytes`. */
gesso_status hub_get_start(hub_client *client, const char *route, size_t bytes, buffer *out, gesso_error *err);
gesso_status hub_head(hub_client *client, const char *route, hub_file_headers *out, gesso_error *err);

typedef struct {
    long status;    /* 0 if there was no reply */
    char etag[160]; /* as it was sent, quotes and all */
} hub_reply;

/* A request whose reply is short. */
typedef struct {
    const char *method;  /* "POST" or "PUT"; NULL for a GET, which has no body */
    const char *address; /* a route, or a whole URL that the Hub gave */
    const char *type;    /* of the body, or NULL; one that ends in "+json" is also asked for in return */
    const void *body;
    size_t bytes;
    bool anonymous;   /* not even the endpoint gets the token */
    hub_reply *reply; /* optional; filled in whether or not the call succeeds */
} hub_message;

/* With `answer`, the reply must be JSON, which the caller then owns. */
gesso_status hub_send(hub_client *client, const hub_message *message, json_t **answer, gesso_error *err);
/* POSTs a value, and releases it; NULL is lack of memory. The type is application/json unless the message has one. */
gesso_status hub_post_json(hub_client *client, hub_message message, json_t *body, json_t **answer, gesso_error *err);
/* Records "<what>: <words>", where the words are a server's, with any copy of the token struck out. */
gesso_status hub_quote_refusal(const hub_client *client, const char *what, const char *words, gesso_error *err);

/* Searching the Hub for models in safetensors. *out is [{id, downloads, likes, size_estimate}], the most downloaded
 * first. It takes ten seconds at most. */
gesso_status hub_search(const hub_settings *settings, const char *words, json_t **out, gesso_error *err);

/* Appends `text`, percent-encoded. */
void url_append_escaped(buffer *url, const char *text, bool keep_slashes);
