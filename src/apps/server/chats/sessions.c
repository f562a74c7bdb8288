/* The routes that read and manage saved chats and standing approvals. Each opens the store for itself, so a server
 * that is never asked for them makes no file. */
#include <stdlib.h>
#include <string.h>

#include "apps/server/chats/routes.h"
#include "apps/server/routes.h"
#include "apps/server/workbench/workbench.h"
#include "base/size.h"
#include "workbench/chats/approvals.h"
#include "workbench/chats/chats.h"
#include "workbench/chats/search.h"

enum { LISTED_DEFAULT = 50, LISTED_MAX = 500 };

/* Sets *result, unless the reply has nothing to say. */
typedef gesso_status store_route(exchange *x, store *s, const char *subject, json_t **result, gesso_error *err);

/* The result becomes the reply's `member`, or with NULL gives all its members. */
static void answer_from_store(exchange *x, store_route *work, const char *subject, const char *member) {
    if (x->refusal.status) return;
    store *s = NULL;
    json_t *result = NULL;
    gesso_error err;
    gesso_status status = store_open(NULL, &s, &err);
    if (status == GESSO_OK) status = work(x, s, subject, &result, &err);
    store_close(s);
    answer_outcome(x, status, &err, MHD_HTTP_NOT_FOUND,
                   !result  ? json_object()
                   : member ? json_pack("{so}", member, result)
                            : result);
}

static const char *required_query(exchange *x, const char *name) {
    const char *value = exchange_query(x, name);
    if (!value) refuse_field(&x->refusal, name, "is required");
    return value;
}

static gesso_status query_count(const exchange *x, const char *name, size_t *count, gesso_error *err) {
    const char *text = exchange_query(x, name);
    if (!text) return GESSO_OK;
    if (strlen(text) > 9 || text[strspn(text, "0123456789")])
        return error_set(err, GESSO_INVALID, "%s must be a whole number", name);
    *count = strtoul(text, NULL, 10);
    return GESSO_OK;
}

static gesso_status list(exchange *x, store *s, const char *subject, json_t **result, gesso_error *err) {
    (void)subject;
    size_t offset = 0, limit = LISTED_DEFAULT;
    TRY(query_count(x, "offset", &offset, err));
    TRY(query_count(x, "limit", &limit, err));
    return chats_list(s, offset, size_min(limit, LISTED_MAX), result, err);
}

static gesso_status read_chat(exchange *x, store *s, const char *id, json_t **result, gesso_error *err) {
    (void)x;
    return chats_read(s, id, result, err);
}

static gesso_status search(exchange *x, store *s, const char *query, json_t **result, gesso_error *err) {
    (void)x;
    return chats_search(s, query, result, err);
}

static gesso_status export_chat(exchange *x, store *s, const char *id, json_t **result, gesso_error *err) {
    (void)x;
    return chats_export(s, id, result, err);
}

static gesso_status rename_chat(exchange *x, store *s, const char *id, json_t **result, gesso_error *err) {
    (void)result;
    return chats_rename(s, id, json_string_value(json_member(x->body, "title")), err);
}

static gesso_status delete_chat(exchange *x, store *s, const char *id, json_t **result, gesso_error *err) {
    (void)x, (void)result;
    return chats_delete(s, id, err);
}

static gesso_status approvals(exchange *x, store *s, const char *revoked, json_t **result, gesso_error *err) {
    (void)x;
    if (revoked) TRY(approval_remove(s, revoked, err));
    return approvals_list(s, result, err);
}

void route_sessions(exchange *x) { answer_from_store(x, list, NULL, "sessions"); }
void route_session(exchange *x) { answer_from_store(x, read_chat, required_query(x, "id"), "session"); }
void route_search_sessions(exchange *x) { answer_from_store(x, search, required_query(x, "q"), "results"); }
void route_export_session(exchange *x) { answer_from_store(x, export_chat, required_query(x, "id"), NULL); }
void route_delete_session(exchange *x) { answer_from_store(x, delete_chat, required_word(x, "id"), NULL); }

void route_rename_session(exchange *x) {
    if (!field_word(&x->refusal, x->body, "title")) refuse_field(&x->refusal, "title", "is required");
    answer_from_store(x, rename_chat, required_word(x, "id"), NULL);
}

void route_approvals(exchange *x) {
    const bool revokes = !strcmp(x->route->method, "DELETE");
    answer_from_store(x, approvals, revokes ? required_word(x, "tool") : NULL, "alwaysAllow");
}
