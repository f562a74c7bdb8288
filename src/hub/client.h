/* HTTP calls to the Hub, with its rules for redirects, tokens, retries and ranges. A client serves one thread. */
#pragma once

#include "hub/settings.h"

typedef struct hub_client hub_client;

/* `settings` must outlive the client. Fails if they forbid calls. */
gesso_status hub_client_new(const hub_settings *settings, hub_client **out, gesso_error *err);
void hub_client_free(hub_client *client); /* accepts NULL */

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
gesso_status hub_head(hub_client *client, const char *route, hub_file_headers *out, gesso_error *err);

/* Appends `text`, percent-encoded. */
void url_append_escaped(buffer *url, const char *text, bool keep_slashes);
