#include "workbench/catalog/find.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/gguf.h"
#include "base/optional.h"
#include "workbench/catalog/gguf_files.h"
#include "workbench/hub/settings.h"
#include "workbench/hub/tags.h"

static bool is_later(struct timespec a, struct timespec b) {
    return a.tv_sec != b.tv_sec ? a.tv_sec > b.tv_sec : a.tv_nsec > b.tv_nsec;
}

gesso_status catalog_snapshot(const char *cache, const char *repo, hub_parts parts, char folder[PATH_MAX],
                              gesso_error *err) {
    char snapshots[PATH_MAX], candidate[PATH_MAX];
    TRY(hub_cache_find(cache, repo, "main", parts, folder, err));
    if (*folder || hub_cache_path(snapshots, cache, repo, "snapshots", "", NULL) != GESSO_OK) return GESSO_OK;
    name_list commits = {0};
    gesso_status status = if_readable(folder_list(snapshots, &commits, NULL), err);
    struct stat newest = {0}, info;
    for (size_t i = 0; status == GESSO_OK && i < commits.count; i++) {
        status = hub_cache_find(cache, repo, commits.names[i], parts, candidate, err);
        if (status != GESSO_OK || stat(candidate, &info) != 0) continue;
        if (*folder && !is_later(info.st_mtim, newest.st_mtim)) continue;
        memcpy(folder, candidate, PATH_MAX);
        newest = info;
    }
    name_list_free(&commits);
    return status;
}

/* `parts` is NULL to take any repository. */
static gesso_status search(const char *cache, const char *part, const hub_parts *parts, local_model *out,
                           gesso_error *err) {
    name_list repos = {0};
    buffer names = {0};
    size_t matches = 0;
    bool best_is_whole = false;
    gesso_status status = hub_cache_repos(cache, &repos, err);
    for (size_t i = 0; status == GESSO_OK && i < repos.count; i++) {
        const char *repo = repos.names[i], *slash = strchr(repo, '/');
        const bool whole = !strcasecmp(slash ? slash + 1 : repo, part);
        if (!*part || !strcasestr(repo, part) || (best_is_whole && !whole)) continue;
        local_model match = {0};
        if (parts) status = catalog_snapshot(cache, repo, *parts, match.folder, err);
        if (parts && (status != GESSO_OK || !*match.folder)) continue;
        if (whole && !best_is_whole) {
            matches = 0;
            buffer_truncate(&names, 0);
        }
        best_is_whole = whole;
        buffer_printf(&names, "%s%s", matches++ ? ", " : "", repo);
        snprintf(match.repo, sizeof match.repo, "%s", repo);
        *out = match;
    }
    if (status == GESSO_OK && matches == 0)
        status =
            error_set(err, GESSO_NOT_FOUND,
                      parts ? "\"%s\" is neither a folder nor part of a downloaded model's name; to download a model, "
                              "give its Hub id, as in Qwen/Qwen3-0.6B"
                            : "\"%s\" is no part of a downloaded model's name; `gesso ls` lists them",
                      part);
    if (status == GESSO_OK && matches > 1)
        status = error_set(err, GESSO_INVALID, "%s could mean %zu models; name one of %s", part, matches,
                           buffer_text(&names));
    buffer_free(&names);
    name_list_free(&repos);
    return status;
}

bool catalog_is_hub_id(const char *name) {
    return strchr(name, '/') && hub_check_repo(name, NULL) == GESSO_OK && !path_exists(name);
}

static gesso_status find_snapshot(const char *cache, const char *name, hub_parts parts, local_model *out,
                                  gesso_error *err) {
    /* With an owner, a name is a whole id: Qwen/Qwen3-0.6B must not find a cached Qwen/Qwen3-0.6B-Base. */
    if (!strchr(name, '/')) return search(cache, name, &parts, out, err);
    char repo[PATH_MAX];
    const char *tag = hub_split_tag(name, repo);
    if (!catalog_is_hub_id(repo)) return error_set(err, GESSO_NOT_FOUND, "there is no folder %s", name);
    snprintf(out->repo, sizeof out->repo, "%s", name);
    if (!*tag) TRY(catalog_snapshot(cache, name, parts, out->folder, err));
    if (*out->folder) return GESSO_OK;
    return error_set(err, GESSO_NOT_FOUND, "%s is neither a folder nor a downloaded model; download it first", name);
}

gesso_status catalog_find(const char *name, hub_parts parts, local_model *out, gesso_error *err) {
    *out = (local_model){0};
    if (path_is_folder(name) || gguf_is_file(name)) {
        snprintf(out->folder, PATH_MAX, "%s", name);
        return GESSO_OK;
    }
    if (path_exists(name))
        return error_set(err, GESSO_INVALID, "%s is a file; MODEL is the folder that holds config.json, or a GGUF file",
                         name);
    char cache[PATH_MAX];
    TRY(hub_find_cache(cache, err));
    const gesso_status status = find_snapshot(cache, name, parts, out, err);
    return status == GESSO_NOT_FOUND ? gguf_models_find(cache, name, out, err) : status;
}

gesso_status catalog_find_repo(const char *cache, const char *name, char repo[NAME_MAX + 1], gesso_error *err) {
    local_model found = {0};
    if (strchr(name, '/'))
        TRY(hub_check_repo(name, err));
    else
        TRY(search(cache, name, NULL, &found, err));
    snprintf(repo, NAME_MAX + 1, "%s", *found.repo ? found.repo : name);
    return GESSO_OK;
}

int catalog_pin(const char *path) {
    static const char mark[] = "/snapshots/";
    char resolved[PATH_MAX];
    char *commit = gguf_is_file(path) && model_realpath(path, resolved) ? strstr(resolved, "/models--") : NULL;
    if (!commit || !(commit = strstr(commit, mark))) return folder_pin(path);
    commit += strlen(mark);
    commit[strcspn(commit, "/")] = 0;
    return folder_pin(resolved);
}

static gesso_status add_weight_bytes(void *context, const folder_entry *entry, gesso_error *err) {
    (void)err;
    struct stat info; /* of what a link leads to */
    const bool loaded = fnmatch("*.safetensors", entry->relative, FNM_PATHNAME | FNM_PERIOD) == 0 ||
                        strcmp(entry->relative, "optiq/optiq_vision.safetensors") == 0;
    if (loaded && stat(entry->path, &info) == 0) *(uint64_t *)context += (uint64_t)info.st_size;
    return GESSO_OK;
}

static uint64_t gguf_bytes(const char *path) {
    struct stat info;
    size_t number, count;
    if (!gguf_split_name(path, &number, &count)) return stat(path, &info) == 0 ? (uint64_t)info.st_size : 0;
    uint64_t bytes = 0;
    for (char part[PATH_MAX]; count; count--) {
        gguf_split_path(path, count, part);
        if (stat(part, &info) == 0) bytes += (uint64_t)info.st_size;
    }
    return bytes;
}

uint64_t catalog_weight_bytes(const char *folder) {
    if (gguf_is_file(folder)) return gguf_bytes(folder);
    uint64_t bytes = 0;
    folder_walk(folder, add_weight_bytes, &bytes, NULL);
    return bytes;
}

bool catalog_names_folder(const char *name, const char *folder) {
    local_model found;
    char named[PATH_MAX], given[PATH_MAX];
    return *name && catalog_find(name, HUB_MODEL, &found, NULL) == GESSO_OK && realpath(found.folder, named) &&
           realpath(folder, given) && strcmp(named, given) == 0;
}
