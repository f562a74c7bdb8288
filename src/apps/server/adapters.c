/* /v1/adapters: mounting LoRA adapters on the model that a request names. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "apps/server/redact.h"
#include "apps/server/routes.h"
#include "base/folder.h"
#include "base/home.h"
#include "base/staging.h"
#include "workbench/catalog/catalog.h"

typedef struct {
    gesso_adapter_info **adapters;
    size_t count;
} mounted_list;

static mounted_list list_mounted(exchange *x) {
    mounted_list list = {0};
    gesso_error err;
    if (x->served && gesso_adapter_list(x->served->model, &list.adapters, &list.count, &err) != GESSO_OK)
        refuse_error(&x->refusal, &err);
    return list;
}

/* By its id or its folder, whichever is not NULL. */
static const gesso_adapter_info *find_mounted(mounted_list list, const char *id, const char *folder) {
    for (size_t i = 0; i < list.count; i++)
        if (strcmp(id ? list.adapters[i]->id : list.adapters[i]->path, id ? id : folder) == 0) return list.adapters[i];
    return NULL;
}

static json_t *mounted_json(const exchange *x, const gesso_adapter_info *a) {
    return json_pack("{so so* sI sf sI sI sb}", "id", text_json(a->id), "path", x->is_admin ? text_json(a->path) : NULL,
                     "rank", (json_int_t)a->rank, "scale", (double)a->scale, "size_bytes", (json_int_t)a->bytes,
                     "mounted_layers", (json_int_t)a->modules, "default", a->is_default);
}

void route_adapters(exchange *x) {
    const mounted_list list = list_mounted(x);
    json_t *adapters = json_array();
    for (size_t i = 0; i < list.count; i++) push(&x->refusal, adapters, mounted_json(x, list.adapters[i]));
    free((void *)list.adapters);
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
    const mounted_list list = list_mounted(x);
    const gesso_adapter_info *mounted = find_mounted(list, id, NULL);
    if (!mounted) refuse(r, MHD_HTTP_CONFLICT, "another request has unmounted the adapter");
    answer_unless_refused(x, mounted ? mounted_json(x, mounted) : NULL);
    free((void *)list.adapters);
}

void route_unmount_adapter(exchange *x) {
    const mounted_list list = list_mounted(x);
    const gesso_adapter_info *mounted = find_mounted(list, x->tail, NULL);
    const size_t modules = mounted ? mounted->modules : 0;
    free((void *)list.adapters);
    gesso_error err;
    if (!x->refusal.status && gesso_adapter_unmount(x->served->model, x->tail, &err) != GESSO_OK)
        refuse(&x->refusal, MHD_HTTP_NOT_FOUND, "%s", err.message);
    answer_unless_refused(x, json_pack("{so sI}", "id", text_json(x->tail), "removed_layers", (json_int_t)modules));
}

static bool names_agree(const char *a, const char *b) {
    const size_t length = model_bare_name(&a);
    return model_bare_name(&b) == length && strncasecmp(a, b, length) == 0;
}

static void add_if_suitable(exchange *x, const char *root, const char *id, mounted_list mounted, json_t *adapters) {
    char path[PATH_MAX], folder[PATH_MAX];
    if (path_join(path, root, id, NULL) != GESSO_OK || !realpath(path, folder)) return;
    json_t *row = catalog_describe_adapter(id, folder);
    const char *base = json_text_or_null(row, "base_model");
    if (row &&
        (!base || !x->served || names_agree(base, x->hold.slot->folder) || names_agree(base, x->served->given_name))) {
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
    const mounted_list mounted = list_mounted(x);
    json_t *adapters = json_array();
    for (size_t i = 0; i < folders.count; i++)
        if (!strstr(folders.names[i], STAGING_MARK)) add_if_suitable(x, root, folders.names[i], mounted, adapters);
    free((void *)mounted.adapters);
    name_list_free(&folders);
    answer_unless_refused(x, json_pack("{so}", "adapters", adapters));
}
