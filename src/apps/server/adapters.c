/* /v1/adapters: mounting LoRA adapters on the model that a request names. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "apps/server/models/survey.h"
#include "apps/server/redact.h"
#include "apps/server/routes.h"
#include "base/folder.h"
#include "base/home.h"
#include "base/staging.h"
#include "workbench/catalog/catalog.h"

/* Those of the model that the request holds, or else names. It loads no model. */
static adapter_survey list_mounted(exchange *x) {
    model_wish wish = exchange_wish(x);
    if (x->served) wish.name = x->served->name;
    adapter_survey list;
    gesso_error err;
    if (survey_adapters(&x->server->models, &wish, &list, &err) != GESSO_OK) refuse_error(&x->refusal, &err);
    return list;
}

/* By its id or its folder, whichever is not NULL. */
static const gesso_adapter_info *find_mounted(const adapter_survey *list, const char *id, const char *folder) {
    for (const adapter_status *a = list->adapters; a < list->adapters + list->count; a++)
        if (strcmp(id ? a->id : a->path, id ? id : folder) == 0) return &a->info;
    return NULL;
}

static json_t *mounted_json(const exchange *x, const gesso_adapter_info *a) {
    return json_pack("{so so* sI sf sI sI sb}", "id", text_json(a->id), "path", x->is_admin ? text_json(a->path) : NULL,
                     "rank", (json_int_t)a->rank, "scale", (double)a->scale, "size_bytes", (json_int_t)a->bytes,
                     "mounted_layers", (json_int_t)a->modules, "default", a->is_default);
}

void route_adapters(exchange *x) {
    const adapter_survey list = list_mounted(x);
    json_t *adapters = json_array();
    for (size_t i = 0; i < list.count; i++) push(&x->refusal, adapters, mounted_json(x, &list.adapters[i].info));
    free(list.adapters);
    answer_unless_refused(x, json_pack("{so}", "adapters", adapters));
}

void route_mount_adapter(exchange *x) {
    refusal *r = &x->refusal;
    required(r, "id", json_member(x->body, "id"));
    required(r, "path", json_member(x->body, "path"));
    const char *id = field_word(r, x->body, "id"), *path = field_word(r, x->body, "path");
    if (r->status) return;
    gesso_error err;
    if (gesso_adapter_mount(x->served->model, id, path, &err) != GESSO_OK) {
        if (err.kind == GESSO_NOT_FOUND || err.kind == GESSO_IO)
            err.kind = GESSO_INVALID; /* the route itself is there */
        refuse_error(r, &err);
        return;
    }
    const adapter_survey list = list_mounted(x);
    const gesso_adapter_info *mounted = find_mounted(&list, id, NULL);
    if (!mounted) refuse(r, MHD_HTTP_CONFLICT, "another request has unmounted the adapter");
    answer_unless_refused(x, mounted ? mounted_json(x, mounted) : NULL);
    free(list.adapters);
}

/* Returns how many modules the adapter had. */
static size_t unmount_from_loaded(exchange *x) {
    if (!exchange_need_any_model(x)) return 0;
    const adapter_survey list = list_mounted(x);
    const gesso_adapter_info *mounted = find_mounted(&list, x->tail, NULL);
    const size_t modules = mounted ? mounted->modules : 0;
    free(list.adapters);
    gesso_error err;
    if (!x->refusal.status && gesso_adapter_unmount(x->served->model, x->tail, &err) != GESSO_OK)
        refuse(&x->refusal, MHD_HTTP_NOT_FOUND, "%s", err.message);
    return modules;
}

void route_unmount_adapter(exchange *x) {
    const model_wish wish = exchange_wish(x);
    size_t modules = 0;
    if (!manager_forget_adapter(&x->server->models, &wish, x->tail, &modules))
        modules = unmount_from_loaded(x);
    else if (!modules)
        refuse(&x->refusal, MHD_HTTP_NOT_FOUND, "no adapter \"%.128s\" is mounted", x->tail);
    answer_unless_refused(x, json_pack("{so sI}", "id", text_json(x->tail), "removed_layers", (json_int_t)modules));
}

static bool names_agree(const char *a, const char *b) {
    const size_t length = model_bare_name(&a);
    return model_bare_name(&b) == length && strncasecmp(a, b, length) == 0;
}

static void add_if_suitable(exchange *x, const char *root, const char *id, const adapter_survey *mounted,
                            json_t *adapters) {
    char path[PATH_MAX], folder[PATH_MAX];
    if (path_join(path, root, id, NULL) != GESSO_OK || !realpath(path, folder)) return;
    json_t *row = NULL;
    gesso_error err;
    if (catalog_describe_adapter(id, folder, &row, &err) != GESSO_OK) refuse_error(&x->refusal, &err);
    const char *base = json_text_or_null(row, "base_model");
    if (row &&
        (!base || !*mounted->folder || names_agree(base, mounted->folder) || names_agree(base, mounted->given_name))) {
        put(&x->refusal, row, "mounted", json_boolean(find_mounted(mounted, NULL, folder)));
        push(&x->refusal, adapters, json_incref(row));
    }
    json_decref(row);
}

void route_available_adapters(exchange *x) {
    char root[PATH_MAX];
    name_list folders = {0};
    gesso_error err;
    if (home_path(root, "adapters", &err) != GESSO_OK || folder_list(root, &folders, &err) != GESSO_OK)
        refuse_error(&x->refusal, &err);
    const adapter_survey mounted = list_mounted(x);
    json_t *adapters = json_array();
    for (size_t i = 0; i < folders.count; i++)
        if (!strstr(folders.names[i], STAGING_MARK)) add_if_suitable(x, root, folders.names[i], &mounted, adapters);
    free(mounted.adapters);
    name_list_free(&folders);
    answer_unless_refused(x, json_pack("{so}", "adapters", adapters));
}
