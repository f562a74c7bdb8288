#include "server/routes.h"

#include <stdio.h>
#include <string.h>

#include "base/size.h"

static const route routes[] = {
    {"POST", "/v1/chat/completions", .handle = route_chat_completions},
    {"POST", "/v1/completions", .handle = route_completions},
    {"POST", "/v1/responses", .handle = route_responses},
    {"GET", "/v1/responses/*", .handle = route_get_response},
    {"DELETE", "/v1/responses/*", .handle = route_delete_response},
    {"POST", "/v1/messages", .handle = route_messages, .dialect = DIALECT_ANTHROPIC},
    {"POST", "/v1/messages/count_tokens", .handle = route_count_tokens, .dialect = DIALECT_ANTHROPIC},
    {"GET", "/v1/models", .handle = route_models},
    {"GET", "/v1/models/*", .handle = route_model},
    {"GET", "/health", .handle = route_health, .is_probe = true},
    {"GET", "/ready", .handle = route_ready, .is_probe = true},
    {"GET", "/stats", .handle = route_stats},
    {"GET", "/metrics", .handle = route_metrics},
};

/* What follows the route's own part of the path, or NULL if they do not match. */
static const char *match(const route *r, const char *path) {
    const size_t length = strcspn(r->path, "*");
    if (strncmp(r->path, path, length) != 0) return NULL;
    const char *tail = path + length;
    return (r->path[length] ? *tail != '\0' : !*tail || !strcmp(tail, "/")) ? tail : NULL;
}

void route_find(exchange *x, const char *method, const char *path) {
    if (strcmp(method, "HEAD") == 0) method = "GET"; /* libmicrohttpd leaves the body out */
    if (exchange_header(x, "anthropic-version")) x->dialect = DIALECT_ANTHROPIC;
    for (const route *r = routes; r < routes + COUNT(routes); r++) {
        const char *tail = match(r, path);
        if (!tail) continue;
        const size_t used = strlen(x->allowed_methods);
        snprintf(x->allowed_methods + used, sizeof x->allowed_methods - used, "%s%s", used ? ", " : "", r->method);
        if (r->dialect == DIALECT_ANTHROPIC) x->dialect = DIALECT_ANTHROPIC;
        if (strcmp(r->method, method) != 0) continue;
        x->route = r;
        x->tail = tail;
    }
}
