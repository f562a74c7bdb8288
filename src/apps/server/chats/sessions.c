/* The routes that read and manage saved chats and standing approvals. Each opens the store for itself, so a server
 * that is never asked for them makes no file. */
#include <stdlib.h>
#include <string.h>

#include "apps/server/routes.h"
#include "apps/server/workbench/workbench.h"
#include "base/size.h"
#include "workbench/chats/approvals.h"
#include "workbench/chats/chats.h"
#include "workbench/chats/search.h"

enum { LISTED_DEFAULT = 50, LISTED_MAX = 500 };

/* One route's use of the store. */
typedef struct {
    store *store;
    json_t *result; /* stays NULL if the reply has nothing to say */
    gesso_error err;
} store_call;

/* False if the request is refused, now or before. */
static bool open_store(exchange *x, store_call *c) {
    *c = (store_call){0};
    if (!x->refusal.status && store_open(NULL, &c->store, &c->err) != GESSO_OK)
        refuse_outcome(x, &c->err, MHD_HTTP_NOT_FOUND);
    return !x->refusal.status;
}

/* Closes the store, and answers. The result becomes the reply's `member`, or with NULL gives all its members. */
static void finish(exchange *x, store_call *c, const char *member, gesso_status status) {
    store_close(c->store);
    json_t *members = !c->result ? json_object() : member ? json_pack("{so}", member, c->result) : c->result;
    answer_outcome(x, status, &c->err, MHD_HTTP_NOT_FOUND, members);
}

static const char *required_query(exchange *x, const char *name) {
    const char *value = exchange_query(x, name);
    if (!value) refuse_field(&x->refusal, name, "is required");
    return value;
}

static size_t query_count(exchange *x, const char *name, size_t fallback) {
    const char *text = exchange_query(x, name);
    if (text && (strlen(text) > 9 || text[strspn(text, "0123456789")]))
        refuse_field(&x->refusal, name, "must be a whole number");
    return text ? strtoul(text, NULL, 10) : fallback;
}

void route_sessions(exchange *x) {
    const size_t offset = query_count(x, "offset", 0),
                 limit = size_min(query_count(x, "limit", LISTED_DEFAULT), LISTED_MAX);
    store_call c;
    if (open_store(x, &c)) finish(x, &c, "sessions", chats_list(c.store, offset, limit, &c.result, &c.err));
}

void route_session(exchange *x) {
    const char *id = required_query(x, "id");
    store_call c;
    if (open_store(x, &c)) finish(x, &c, "session", chats_read(c.store, id, &c.result, &c.err));
}

void route_search_sessions(exchange *x) {
    const char *query = required_query(x, "q");
    store_call c;
    if (open_store(x, &c)) finish(x, &c, "results", chats_search(c.store, query, &c.result, &c.err));
}

void route_export_session(exchange *x) {
    const char *id = required_query(x, "id");
    store_call c;
    if (open_store(x, &c)) finish(x, &c, NULL, chats_export(c.store, id, &c.result, &c.err));
}

void route_delete_session(exchange *x) {
    const char *id = required_word(x, "id");
    store_call c;
    if (open_store(x, &c)) finish(x, &c, NULL, chats_delete(c.store, id, &c.err));
}

void route_rename_session(exchange *x) {
    const char *title = field_word(&x->refusal, x->body, "title");
    if (!title) refuse_field(&x->refusal, "title", "is required");
    const char *id = required_word(x, "id");
    store_call c;
    if (open_store(x, &c)) finish(x, &c, NULL, chats_rename(c.store, id, title, &c.err));
}

void route_approvals(exchange *x) {
    const char *revoked = strcmp(x->route->method, "DELETE") == 0 ? required_word(x, "tool") : NULL;
    store_call c;
    if (!open_store(x, &c)) return;
    const gesso_status status = revoked ? approval_remove(c.store, revoked, &c.err) : GESSO_OK;
    finish(x, &c, "alwaysAllow", status == GESSO_OK ? approvals_list(c.store, &c.result, &c.err) : status);
}
