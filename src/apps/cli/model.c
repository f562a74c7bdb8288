#include "apps/cli/model.h"

#include <string.h>

#include "apps/cli/output.h"
#include "apps/cli/progress.h"
#include "base/optional.h"
#include "workbench/catalog/catalog.h"
#include "workbench/catalog/find.h"
#include "workbench/catalog/gguf_files.h"
#include "workbench/hub/tags.h"

static gesso_status find_or_download(const char *name, const char *repo, const char *tag, hub_parts parts,
                                     char folder[PATH_MAX], gesso_error *err) {
    hub_settings hub;
    TRY(hub_settings_from_environment(&hub, err));
    if (!*tag) TRY(hub_cache_find(hub.cache, repo, "main", parts, folder, err));
    if (!*tag && *folder) return GESSO_OK;
    local_model file;
    const gesso_status located = gguf_models_find(hub.cache, name, &file, NULL);
    TRY(if_readable(located, err));
    if (located == GESSO_OK) {
        memcpy(folder, file.folder, PATH_MAX);
        return GESSO_OK;
    }

    hub_snapshot snapshot;
    const hub_request request = {.repo = repo,
                                 .parts = parts,
                                 .tag = tag,
                                 .check_config = parts == HUB_MODEL ? catalog_check_config : NULL,
                                 .check_gguf = parts == HUB_MODEL ? catalog_check_gguf : NULL};
    const gesso_status status = download_with_progress(&hub, &request, &snapshot, err);
    if (status == GESSO_OK) memcpy(folder, snapshot.folder, PATH_MAX);
    if (status != GESSO_OK) error_prefix(err, "%s is neither a folder nor in the cache", name);
    return status;
}

gesso_status model_locate(const char *name, hub_parts parts, char folder[PATH_MAX], gesso_error *err) {
    char repo[PATH_MAX];
    const char *tag = hub_split_tag(name, repo);
    if (catalog_is_hub_id(repo) && !path_exists(name)) return find_or_download(name, repo, tag, parts, folder, err);
    local_model found;
    TRY(catalog_find(name, parts, &found, err));
    memcpy(folder, found.folder, PATH_MAX);
    return GESSO_OK;
}

gesso_status model_find(const char *name, hub_parts parts, char folder[PATH_MAX], gesso_error *err) {
    TRY(model_locate(name, parts, folder, err));
    catalog_pin(folder);
    return GESSO_OK;
}

gesso_status model_find_draft(const arguments *args, gesso_model_options *options, char folder[PATH_MAX],
                              gesso_error *err) {
    gesso_request_options request = {0};
    flags_apply(args, &sampling_settings, &request);
    if (!options->draft_model && request.draft_kind == GESSO_DRAFT_NONE) options->draft_model = "none";
    if (!options->draft_model || strcmp(options->draft_model, "none") == 0) return GESSO_OK;
    TRY(model_find(options->draft_model, HUB_MODEL, folder, err));
    options->draft_model = folder;
    return GESSO_OK;
}

gesso_status model_open(const gesso_model_options *options, gesso_model **out, gesso_error *err) {
    TRY(gesso_model_open(options, out, err));
    const gesso_model_info *info = gesso_model_describe(*out);
    if (info->gpu_passed_over) note("running on %s: %s", info->device, info->gpu_passed_over);
    if (info->split) note("%s", info->split);
    return GESSO_OK;
}

gesso_status model_open_named(const char *name, const arguments *args, gesso_model **out, gesso_error *err) {
    gesso_model_options options = GESSO_MODEL_OPTIONS(.path = NULL);
    char folder[PATH_MAX];
    *out = NULL;
    TRY(model_find(name, HUB_MODEL, folder, err));
    options.path = folder;
    flags_apply(args, &model_settings, &options);
    char draft_folder[PATH_MAX];
    TRY(model_find_draft(args, &options, draft_folder, err));
    return model_open(&options, out, err);
}

gesso_request_options request_from_flags(const gesso_model *model, const arguments *args) {
    gesso_request_options options;
    gesso_request_defaults(model, &options, sizeof options);
    flags_apply(args, &sampling_settings, &options);
    flags_apply(args, &diffusion_settings, &options);
    return options;
}
