#include "workbench/chats/chat_adapters.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"

/* Whether the id is one of those in "a+b" or "a,b". */
static bool in_stack(const char *stack, const char *id) {
    for (size_t length; *stack; stack += length + (stack[length] != 0))
        if ((length = strcspn(stack, "+,")) == strlen(id) && strncmp(stack, id, length) == 0) return true;
    return false;
}

/* {id: folder} of the mounted adapters that the request would use. */
static gesso_status find_mounted(gesso_model *model, const char *adapter, json_t **out, gesso_error *err) {
    gesso_adapter_info **mounted = NULL;
    size_t count = 0;
    TRY(gesso_adapter_list(model, &mounted, &count, err));
    bool whole = (*out = json_object()) != NULL;
    for (size_t i = 0; whole && i < count; i++)
        if (adapter ? in_stack(adapter, mounted[i]->id) : mounted[i]->is_default)
            whole = json_object_set_new(*out, mounted[i]->id, text_json(mounted[i]->path)) == 0;
    gesso_free((void *)mounted);
    return json_keep_if_ok(whole ? GESSO_OK : error_no_memory(err), out);
}

/* A folder that is gone may have been moved, and mounted again from there. */
static bool is_other_folder(const char *own, const char *mounted) {
    char folder[PATH_MAX];
    return realpath(own, folder) && strcmp(folder, mounted) != 0;
}

/* The mount fails if the id of the chat's own adapter now stands for other weights, which must not answer for it. */
static gesso_status mount_missing(gesso_model *model, const char *adapter, const json_t *settings, json_t *paths,
                                  gesso_error *err) {
    const char *id = NULL, *own = json_text(settings, "adapter");
    json_t *path = NULL;
    json_object_foreach (json_member(settings, "adapter_paths"), id, path) {
        if (!in_stack(adapter, id) || !json_is_string(path)) continue;
        const char *mounted = json_text_or_null(paths, id);
        if (mounted && !(in_stack(own, id) && is_other_folder(json_string_value(path), mounted))) continue;
        account *request = account_enter(NULL); /* the adapter outlives the request, and is in the model's budget */
        const gesso_status status = gesso_adapter_mount(model, id, json_string_value(path), err);
        account_enter(request);
        if (status != GESSO_OK) {
            error_prefix(err, "this chat's adapter %s cannot be mounted; choose another", id);
            return status;
        }
        if (json_object_set(paths, id, path) != 0) return error_no_memory(err);
    }
    return GESSO_OK;
}

/* The chat's own folders stay, though this turn may use other adapters. */
static bool record_folders(json_t *settings, json_t *paths) {
    const char *id = NULL;
    json_t *path = NULL;
    json_object_foreach (json_member(settings, "adapter_paths"), id, path)
        if (in_stack(json_text(settings, "adapter"), id) && !json_member(paths, id) &&
            json_object_set(paths, id, path) != 0)
            return false;
    return json_object_set(settings, "adapter_paths", paths) == 0;
}

gesso_status chat_adapters_prepare(gesso_model *model, const char *adapter, json_t *settings, json_t **used,
                                   gesso_error *err) {
    json_t *paths = NULL, *path = NULL;
    *used = NULL;
    TRY(find_mounted(model, adapter, &paths, err));
    gesso_status status = adapter ? mount_missing(model, adapter, settings, paths, err) : GESSO_OK;
    buffer ids = {0};
    const char *id = NULL;
    json_object_foreach (paths, id, path) buffer_printf(&ids, "%s%s", ids.length ? "+" : "", id);
    if (status == GESSO_OK && json_object_size(paths) &&
        (ids.failed || !(*used = text_json(ids.data)) || !record_folders(settings, paths)))
        status = error_no_memory(err);
    buffer_free(&ids);
    json_decref(paths);
    return status;
}
