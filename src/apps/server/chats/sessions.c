/* The routes that read and manage saved chats and standing approvals. Each opens the store for itself, so a server
 * that is never asked for them makes no file. */
#include <stdlib.h>
#include <string.h>

#include "apps/server/routes.h"
#include "apps/server/workbench/workbench.h"
#include "base/size.h"
#include "workbench/chats/approvals.h"
#include "workbench/chats/attachment.h"
#include "workbench/chats/export.h"
#include "workbench/chats/import.h"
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
    const char *id = required_query(x, "id"), *format = exchange_query(x, "format");
    const bool markdown = format && strcmp(format, "markdown") == 0;
    if (format && !markdown && strcmp(format, "json") != 0)
        refuse_field(&x->refusal, "format", "must be json or markdown");
    store_call c;
    if (!open_store(x, &c)) return;
    buffer text = {0};
    gesso_status status =
        markdown ? chats_export_markdown(c.store, id, &text, &c.err) : chats_export(c.store, id, &c.result, &c.err);
    if (status == GESSO_OK && markdown) status = json_give(buffer_json(&text), &c.result, &c.err);
    buffer_free(&text);
    finish(x, &c, markdown ? "markdown" : NULL, status);
}

void route_import_session(exchange *x) {
    buffer file = {0};
    const char *name = required_upload(x, &file);
    store_call c;
    if (open_store(x, &c)) {
        chat_id id;
        gesso_status status = chats_import(c.store, name, &file, &id, &c.err);
        if (status == GESSO_OK) status = json_give(json_string(id.text), &c.result, &c.err);
        finish(x, &c, "id", status);
    }
    buffer_free(&file);
}

void route_attach(exchange *x) {
    buffer file = {0};
    const char *name = required_upload(x, &file);
    json_t *attachment = NULL;
    gesso_error err;
    if (name) {
        const gesso_status status = attachment_read(name, &file, &attachment, &err);
        answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST, attachment);
    }
    buffer_free(&file);
}

void route_configure_session(exchange *x) {
    const char *system = field_word(&x->refusal, x->body, "system"), *id = required_word(x, "id");
    const json_t *settings = field_object(&x->refusal, x->body, "settings");
    store_call c;
    if (open_store(x, &c)) finish(x, &c, NULL, chats_configure(c.store, id, system, settings, &c.err));
}

void route_show_version(exchange *x) {
    const size_t message = field_count(&x->refusal, x->body, "message", 1, 0);
    if (!message) refuse_field(&x->refusal, "message", "is required");
    const char *id = required_word(x, "id");
    store_call c;
    if (!open_store(x, &c)) return;
    const gesso_status status = chats_show_version(c.store, id, (int64_t)message, &c.err);
    finish(x, &c, "session", status == GESSO_OK ? chats_read(c.store, id, &c.result, &c.err) : status);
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
