#include "workbench/hub/cache.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/model_folder.h"
#include "base/optional.h"
#include "workbench/entries.h"

static const char model_prefix[] = "models--";

/* Writes "<prefix>models--<owner>--<name>" under the cache. */
static gesso_status repo_path(char out[PATH_MAX], const char *cache, const char *prefix, const char *repo,
                              gesso_error *err) {
    const int owner = (int)strcspn(repo, "/");
    const bool owned = repo[owner] == '/';
    if (snprintf(out, PATH_MAX, "%s/%s%s%.*s%s%s", cache, prefix, model_prefix, owner, repo, owned ? "--" : "",
                 repo + owner + owned) < PATH_MAX)
        return GESSO_OK;
    return error_set(err, GESSO_INVALID, "the path of %s in the cache is too long", repo);
}

gesso_status hub_cache_repo_folder(char out[PATH_MAX], const char *cache, const char *repo, gesso_error *err) {
    return repo_path(out, cache, "", repo, err);
}

gesso_status hub_cache_lock_folder(char out[PATH_MAX], const char *cache, const char *repo, gesso_error *err) {
    return repo_path(out, cache, ".locks/", repo, err);
}

gesso_status hub_cache_path(char out[PATH_MAX], const char *cache, const char *repo, const char *kind, const char *name,
                            gesso_error *err) {
    char folder[PATH_MAX], rest[PATH_MAX];
    TRY(hub_cache_repo_folder(folder, cache, repo, err));
    TRY(path_join(rest, kind, name, err));
    return path_join(out, folder, rest, err);
}

/* ---- Reading ---- */

/* Shards that say in their names how many they are, as model-00001-of-00002.safetensors does. Some checkpoints have
 * them with no index, or with the index of the checkpoint that they were made from. */
static bool has_numbered_shards(const char *folder, const name_list *files) {
    static const char first[] = "model-00001-of-";
    unsigned long count = 0, present = 0;
    for (size_t i = 0; i < files->count; i++)
        if (strncmp(files->names[i], first, strlen(first)) == 0)
            count = strtoul(files->names[i] + strlen(first), NULL, 10);
    for (char name[80]; present < count; present++) {
        snprintf(name, sizeof name, "model-%05lu-of-%05lu.safetensors", present + 1, count);
        if (!path_exists_in(folder, name)) return false;
    }
    return count > 0;
}

static gesso_status has_weights(const char *folder, bool *out, gesso_error *err) {
    if ((*out = path_exists_in(folder, "model.safetensors"))) return GESSO_OK;
    name_list files = {0};
    const gesso_status status = if_readable(folder_list(folder, &files, NULL), err);
    *out = has_numbered_shards(folder, &files);
    name_list_free(&files);
    if (status != GESSO_OK || *out) return status;
    json_t *index = NULL, *shard;
    const char *tensor;
    TRY(if_readable(json_read_optional(folder, "model.safetensors.index.json", &index, NULL), err));
    json_t *shards = json_member(index, "weight_map");
    bool complete = json_object_size(shards) > 0;
    json_object_foreach (shards, tensor, shard)
        complete = complete && json_is_string(shard) && path_exists_in(folder, json_string_value(shard));
    json_decref(index);
    *out = complete;
    return GESSO_OK;
}

static gesso_status has_parts(const char *folder, hub_parts parts, bool *out, gesso_error *err) {
    if (parts == HUB_ANYTHING) return *out = path_is_folder(folder), GESSO_OK;
    *out = (parts == HUB_WEIGHTS || path_exists_in(folder, model_tokenizer_file(folder))) &&
           (parts == HUB_TOKENIZER || path_exists_in(folder, model_config_file(folder)));
    return *out && parts != HUB_TOKENIZER ? has_weights(folder, out, err) : GESSO_OK;
}

gesso_status hub_cache_read_ref(const char *path, buffer *commit, gesso_error *err) {
    TRY(file_read_text(path, commit, err));
    buffer_truncate(commit, strcspn(commit->data, " \t\r\n"));
    return GESSO_OK;
}

gesso_status hub_cache_find(const char *cache, const char *repo, const char *revision, hub_parts parts,
                            char folder[PATH_MAX], gesso_error *err) {
    char path[PATH_MAX];
    buffer ref = {0};
    gesso_status status = hub_cache_path(path, cache, repo, "refs", revision, NULL);
    if (status == GESSO_OK) status = hub_cache_read_ref(path, &ref, NULL);
    const char *commit = status == GESSO_OK ? ref.data : revision;
    bool found =
        hub_is_hex(commit, COMMIT_DIGITS) && hub_cache_path(folder, cache, repo, "snapshots", commit, NULL) == GESSO_OK;
    buffer_free(&ref);
    TRY(if_readable(status, err));
    if (found) TRY(has_parts(folder, parts, &found, err));
    if (!found) *folder = '\0';
    return GESSO_OK;
}

/* Lists the id of the repository that a folder of the cache holds, if it holds a model. */
static gesso_status add_repo(void *repos, const char *path, const char *name, gesso_error *err) {
    (void)path;
    if (strncmp(name, model_prefix, sizeof model_prefix - 1) != 0) return GESSO_OK;
    char repo[NAME_MAX + 1];
    snprintf(repo, NAME_MAX + 1, "%s", name + sizeof model_prefix - 1);
    char *separator = strstr(repo, "--");
    if (separator) {
        *separator = '/';
        memmove(separator + 1, separator + 2, strlen(separator + 2) + 1);
    }
    return hub_check_repo(repo, NULL) != GESSO_OK || name_list_add(repos, repo) ? GESSO_OK : error_no_memory(err);
}

gesso_status hub_cache_repos(const char *cache, name_list *out, gesso_error *err) {
    return entries_visit(cache, add_repo, out, err);
}

/* ---- Writing ---- */

gesso_status hub_cache_open_lock(const char *cache, const char *repo, const char *blob, int *fd, gesso_error *err) {
    char name[NAME_MAX + 1], folder[PATH_MAX], path[PATH_MAX];
    snprintf(name, sizeof name, "%s.lock", blob);
    TRY(hub_cache_lock_folder(folder, cache, repo, err));
    TRY(path_join(path, folder, name, err));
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

static gesso_status mark_path(char out[PATH_MAX], const char *snapshot, gesso_error *err) {
    const char *commit = strrchr(snapshot, '/');
    const int repo_length = (int)(commit - snapshot) - (int)strlen("/snapshots");
    if (snprintf(out, PATH_MAX, "%.*s/.gesso%s", repo_length, snapshot, commit) < PATH_MAX) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "the cache's path is too long");
}

bool hub_cache_is_wanted(const char *snapshot) {
    char mark[PATH_MAX];
    return mark_path(mark, snapshot, NULL) == GESSO_OK && path_exists(mark);
}

gesso_status hub_cache_mark_wanted(const char *snapshot, gesso_error *err) {
    char mark[PATH_MAX];
    TRY(mark_path(mark, snapshot, err));
    return path_exists(mark) ? GESSO_OK : file_replace(mark, "", 0, 0666, err);
}

gesso_status hub_cache_remove_snapshot(const char *snapshot, gesso_error *err) {
    char mark[PATH_MAX];
    TRY(mark_path(mark, snapshot, err));
    TRY(folder_remove(snapshot, err));
    return folder_remove(mark, err);
}
