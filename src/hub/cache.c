#include "hub/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"

static const char model_prefix[] = "models--";

/* Writes "<prefix>models--<owner>--<name>/<rest>" under the cache. */
static gesso_status repo_path(char out[PATH_MAX], const char *cache, const char *prefix, const char *repo,
                              const char *rest, gesso_error *err) {
    const int owner = (int)strcspn(repo, "/");
    const bool owned = repo[owner] == '/';
    if (snprintf(out, PATH_MAX, "%s/%s%s%.*s%s%s/%s", cache, prefix, model_prefix, owner, repo, owned ? "--" : "",
                 repo + owner + owned, rest) < PATH_MAX)
        return GESSO_OK;
    return error_set(err, GESSO_INVALID, "the path of %s in the cache is too long", repo);
}

gesso_status hub_cache_path(char out[PATH_MAX], const char *cache, const char *repo, const char *kind, const char *name,
                            gesso_error *err) {
    char rest[PATH_MAX];
    TRY(path_join(rest, kind, name, err));
    return repo_path(out, cache, "", repo, rest, err);
}

/* ---- Reading ---- */

static bool has_file(const char *folder, const char *name) {
    char path[PATH_MAX];
    return name && path_join(path, folder, name, NULL) == GESSO_OK && path_exists(path);
}

static bool has_weights(const char *folder) {
    if (has_file(folder, "model.safetensors")) return true;
    json_t *index = NULL, *shard;
    const char *tensor;
    json_read_optional(folder, "model.safetensors.index.json", &index, NULL);
    json_t *shards = json_member(index, "weight_map");
    bool complete = json_object_size(shards) > 0;
    json_object_foreach (shards, tensor, shard) complete = complete && has_file(folder, json_string_value(shard));
    json_decref(index);
    return complete;
}

static bool has_parts(const char *folder, hub_parts parts) {
    return has_file(folder, "tokenizer.json") &&
           (parts == HUB_TOKENIZER || (has_file(folder, "config.json") && has_weights(folder)));
}

bool hub_cache_find(const char *cache, const char *repo, const char *revision, hub_parts parts, char folder[PATH_MAX]) {
    char path[PATH_MAX];
    buffer ref = {0};
    const char *commit = revision;
    if (hub_cache_path(path, cache, repo, "refs", revision, NULL) == GESSO_OK &&
        file_read(path, &ref, NULL) == GESSO_OK) {
        buffer_truncate(&ref, strcspn(ref.data, "\r\n"));
        commit = ref.data;
    }
    const bool found = hub_is_hex(commit, COMMIT_DIGITS) &&
                       hub_cache_path(folder, cache, repo, "snapshots", commit, NULL) == GESSO_OK &&
                       has_parts(folder, parts);
    buffer_free(&ref);
    return found;
}

/* The id of the repository that a folder of the cache holds, if it holds a model. */
static bool repo_of_folder(const char *name, char repo[NAME_MAX + 1]) {
    if (strncmp(name, model_prefix, sizeof model_prefix - 1) != 0) return false;
    snprintf(repo, NAME_MAX + 1, "%s", name + sizeof model_prefix - 1);
    char *separator = strstr(repo, "--");
    if (separator) {
        *separator = '/';
        memmove(separator + 1, separator + 2, strlen(separator + 2) + 1);
    }
    return hub_check_repo(repo, NULL) == GESSO_OK;
}

gesso_status hub_cache_search(const char *cache, const char *part, hub_parts parts, char folder[PATH_MAX],
                              gesso_error *err) {
    struct dirent **entries = NULL;
    const int entry_count = scandir(cache, &entries, NULL, alphasort);
    buffer names = {0};
    size_t matches = 0;
    bool best_is_whole = false;
    for (int i = 0; i < entry_count; free(entries[i++])) {
        char repo[NAME_MAX + 1], snapshot[PATH_MAX];
        if (!repo_of_folder(entries[i]->d_name, repo) || !strcasestr(repo, part)) continue;
        const char *slash = strchr(repo, '/');
        const bool whole = !strcasecmp(slash ? slash + 1 : repo, part);
        if ((best_is_whole && !whole) || !hub_cache_find(cache, repo, "main", parts, snapshot)) continue;
        if (whole && !best_is_whole) {
            matches = 0;
            buffer_truncate(&names, 0);
        }
        best_is_whole = whole;
        buffer_printf(&names, "%s%s", matches++ ? ", " : "", repo);
        memcpy(folder, snapshot, PATH_MAX);
    }
    free(entries);

    gesso_status status = GESSO_OK;
    if (matches == 0)
        status =
            error_set(err, GESSO_NOT_FOUND,
                      "%s is neither a folder nor part of a downloaded model's name; to download a model, give its "
                      "Hub id, as in Qwen/Qwen3-0.6B",
                      part);
    if (matches > 1)
        status = error_set(err, GESSO_INVALID, "%s could mean %zu models; name one of %s", part, matches,
                           buffer_text(&names));
    buffer_free(&names);
    return status;
}

/* ---- Writing ---- */

gesso_status hub_cache_open_lock(const char *cache, const char *repo, const char *blob, int *fd, gesso_error *err) {
    char name[NAME_MAX + 1], path[PATH_MAX];
    snprintf(name, sizeof name, "%s.lock", blob);
    TRY(repo_path(path, cache, ".locks/", repo, name, err));
    TRY(make_parent_folders(path, err));
    *fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    return *fd >= 0 ? GESSO_OK : error_from_errno(err, "open", path);
}

gesso_status hub_cache_link(const char *snapshot, const char *path, const char *blob, gesso_error *err) {
    char link[PATH_MAX];
    TRY(path_join(link, snapshot, path, err));
    if (path_exists(link)) return GESSO_OK; /* one that dangles is replaced */

    buffer target = {0};
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/'))
        buffer_append_string(&target, "../");
    buffer_printf(&target, "../../blobs/%s", blob);
    const gesso_status status = target.failed ? error_no_memory(err) : link_replace(link, target.data, err);
    buffer_free(&target);
    return status;
}

gesso_status hub_cache_write_ref(const char *cache, const char *repo, const char *revision, const char *commit,
                                 gesso_error *err) {
    char path[PATH_MAX];
    TRY(hub_cache_path(path, cache, repo, "refs", revision, err));
    return file_replace(path, commit, strlen(commit), 0666, err);
}
