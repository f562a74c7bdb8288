/* The routes that read the wiki, and the one that makes it. */
#include <stdlib.h>
#include <string.h>

#include "apps/server/routes.h"
#include "apps/server/workbench/workbench.h"
#include "base/size.h"
#include "workbench/wiki/views.h"
#include "workbench/wiki/wiki.h"

static wiki_view *view_of(const exchange *x) {
    static const struct {
        const char *name;
        wiki_view *view;
    } views[] = {{"list", view_list},   {"search", view_search},   {"article", view_article},
                 {"links", view_links}, {"history", view_history}, {"diff", view_diff}};
    for (size_t i = 0; i < COUNT(views); i++)
        if (!strcmp(strrchr(x->route->path, '/') + 1, views[i].name)) return views[i].view;
    return view_status;
}

/* With its length, so that a NUL does not cut it short. */
static slice whole_parameter(const exchange *x, const char *name) {
    slice value = {0};
    MHD_lookup_connection_value_n(x->connection, MHD_GET_ARGUMENT_KIND, name, strlen(name), &value.text, &value.length);
    return value.text ? value : slice_of("");
}

void route_wiki_view(exchange *x) {
    char root[PATH_MAX];
    if (wiki_root(root, NULL) == GESSO_OK && !wiki_exists(root)) {
        answer_json(x, MHD_HTTP_OK,
                    json_pack("{sb sb ss so}", "ok", false, "enabled", false, "error", "no memory vault yet", "root",
                              text_json(root)));
        return;
    }
    const char *limit = exchange_query(x, "limit");
    const view_request request = {.name = whole_parameter(x, "name"),
                                  .query = whole_parameter(x, "q"),
                                  .scope = exchange_query(x, "scope"),
                                  .revision = exchange_query(x, "rev"),
                                  .limit = limit ? strtoul(limit, NULL, 10) : 0};
    if (limit && (!request.limit || limit[strspn(limit, "0123456789")])) {
        refuse_field(&x->refusal, "limit", "must be a whole number, 1 or more");
        return;
    }
    json_t *seen = NULL;
    gesso_error err;
    const gesso_status status = wiki_look(view_of(x), &request, &seen, &err);
    answer_outcome(x, status, &err, MHD_HTTP_NOT_FOUND, seen);
}

void route_wiki_init(exchange *x) {
    char root[PATH_MAX];
    json_t *reply = NULL;
    gesso_error err;
    const char *path = field_word(&x->refusal, x->body, "path");
    if (x->refusal.status) return;
    gesso_status status = wiki_root(root, &err);
    if (status == GESSO_OK && path && strcmp(path, root) != 0)
        status = error_set(&err, GESSO_INVALID, "path must be %s; GESSO_WIKI moves the wiki", root);
    if (status == GESSO_OK) status = wiki_set_up(NULL, &reply, &err);
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST, reply);
}
