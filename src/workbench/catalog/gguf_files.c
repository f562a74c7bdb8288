#include "workbench/catalog/gguf_files.h"

#include <stdlib.h>
#include <string.h>

#include "base/gguf.h"
#include "base/optional.h"
#include "base/size.h"
#include "base/text.h"
#include "workbench/entries.h"
#include "workbench/hub/tags.h"

static size_t find_name(const gguf_models *models, const char *name) {
    size_t i = 0;
    while (i < models->names.count && strcasecmp(models->names.names[i], name) != 0) i++;
    return i;
}

/* The first model of a name wins. */
static gesso_status add_model(gguf_models *models, const char *repo, const char *tag, const char *path) {
    char name[NAME_MAX + 1];
    if (snprintf(name, sizeof name, "%s:%s", repo, tag) > NAME_MAX) return GESSO_OK;
    if (find_name(models, name) < models->names.count) return GESSO_OK;
    return name_list_add(&models->paths, path) && name_list_add(&models->names, name) ? GESSO_OK : GESSO_NO_MEMORY;
}

/* ---- Repositories ---- */

static bool is_whole(const char *path) {
    size_t number, count;
    if (!gguf_split_name(path, &number, &count)) return gguf_is_file(path);
    for (char part[PATH_MAX]; count; count--) {
        gguf_split_path(path, count, part);
        if (!gguf_is_file(part)) return false;
    }
    return true;
}

static gesso_status note_file(void *files, const folder_entry *entry, gesso_error *err) {
    (void)err;
    if (!hub_is_gguf_model(entry->name) || !is_whole(entry->path)) return GESSO_OK;
    return name_list_add(files, entry->relative) ? GESSO_OK : GESSO_NO_MEMORY;
}

static int compare_names(const void *a, const void *b) { return strcmp(*(char *const *)a, *(char *const *)b); }

typedef struct {
    gguf_models *models;
    const char *id; /* of the repository or the owner that is being listed */
} scope;

static gesso_status add_repo_folder(void *context, const char *folder, const char *name, gesso_error *err) {
    (void)name;
    const scope *repo = context;
    name_list files = {0};
    gesso_status status = if_readable(folder_walk(folder, note_file, &files, NULL), err);
    if (files.count) qsort(files.names, files.count, sizeof *files.names, compare_names);
    for (size_t i = 0; status == GESSO_OK && i < files.count; i++) {
        char tag[NAME_MAX + 1], path[PATH_MAX];
        hub_tag_of(&files, files.names[i], tag);
        if (path_join(path, folder, files.names[i], NULL) == GESSO_OK)
            status = add_model(repo->models, repo->id, tag, path);
    }
    name_list_free(&files);
    return status;
}

/* Quantizations that were fetched at different times lie in different snapshots. */
static gesso_status add_cached(const char *cache, const char *repo, gguf_models *out, gesso_error *err) {
    char path[PATH_MAX];
    scope s = {out, repo};
    TRY(hub_cache_find(cache, repo, "main", HUB_ANYTHING, path, err));
    if (*path) TRY(add_repo_folder(&s, path, NULL, err));
    TRY(hub_cache_path(path, cache, repo, "snapshots", "", err));
    path[strlen(path) - 1] = 0;
    return entries_visit(path, add_repo_folder, &s, err);
}

/* ---- LM Studio: <owner>/<name>/<file> ---- */

static gesso_status add_studio_repo(void *context, const char *path, const char *name, gesso_error *err) {
    const scope *owner = context;
    char repo[PATH_MAX];
    TRY(path_join(repo, owner->id, name, err));
    return add_repo_folder(&(scope){owner->models, repo}, path, name, err);
}

static gesso_status add_studio_owner(void *models, const char *path, const char *name, gesso_error *err) {
    return if_readable(entries_visit(path, add_studio_repo, &(scope){models, name}, NULL), err);
}

/* ---- Ollama: manifests/<host>/<owner>/<name>/<tag>, which names blobs/sha256-<digest> ---- */

static const char *model_digest(const json_t *manifest) {
    const json_t *layers = json_member(manifest, "layers");
    for (size_t i = 0; i < json_array_size(layers); i++) {
        const char *digest = json_text(json_array_get(layers, i), "digest");
        if (strcmp(json_text(json_array_get(layers, i), "mediaType"), "application/vnd.ollama.image.model") == 0 &&
            text_starts_with(digest, "sha256:") && hub_is_hex(digest + strlen("sha256:"), SHA256_DIGITS))
            return digest + strlen("sha256:");
    }
    return NULL;
}

static gesso_status add_manifest(void *context, const folder_entry *entry, gesso_error *err) {
    static const char *const implied[] = {"registry.ollama.ai/library/", "registry.ollama.ai/"};
    const scope *store = context;
    if (!S_ISREG(entry->info.st_mode) || !strchr(entry->relative, '/')) return GESSO_OK;
    size_t skipped = 0;
    for (size_t i = 0; !skipped && i < COUNT(implied); i++)
        if (text_starts_with(entry->relative, implied[i])) skipped = strlen(implied[i]);
    char repo[PATH_MAX], blob[PATH_MAX];
    snprintf(repo, sizeof repo, "%s", entry->relative + skipped);
    char *slash = strrchr(repo, '/');
    if (!slash) return GESSO_OK;
    *slash = 0;
    json_t *manifest = NULL;
    TRY(if_readable(json_read_object(entry->path, &manifest, NULL), err));
    const char *digest = model_digest(manifest);
    const bool found =
        digest && snprintf(blob, sizeof blob, "%s/blobs/sha256-%s", store->id, digest) < PATH_MAX && gguf_is_file(blob);
    json_decref(manifest);
    return found ? add_model(store->models, repo, entry->name, blob) : GESSO_OK;
}

static gesso_status add_ollama(const char *place, gguf_models *out, gesso_error *err) {
    char root[PATH_MAX], manifests[PATH_MAX];
    if (path_expand(root, place, "", "", NULL) != GESSO_OK || path_join(manifests, root, "manifests", NULL) != GESSO_OK)
        return GESSO_OK;
    return if_readable(folder_walk(manifests, add_manifest, &(scope){out, root}, NULL), err);
}

/* ---- All of them ---- */

gesso_status gguf_models_list(const char *cache, gguf_models *out, gesso_error *err) {
    static const char *const studio[] = {"~/.lmstudio/models", "~/.cache/lm-studio/models"};
    name_list repos = {0};
    gesso_status status = hub_cache_repos(cache, &repos, err);
    for (size_t i = 0; status == GESSO_OK && i < repos.count; i++)
        status = if_readable(add_cached(cache, repos.names[i], out, NULL), err);
    name_list_free(&repos);
    TRY(status);
    for (size_t i = 0; i < COUNT(studio); i++) {
        char root[PATH_MAX];
        if (path_expand(root, studio[i], "", "", NULL) == GESSO_OK)
            TRY(if_readable(entries_visit(root, add_studio_owner, out, NULL), err));
    }
    const char *chosen = getenv("OLLAMA_MODELS");
    if (chosen && *chosen) return add_ollama(chosen, out, err);
    TRY(add_ollama("~/.ollama/models", out, err));
    return add_ollama("/usr/share/ollama/.ollama/models", out, err); /* that of its systemd service */
}

void gguf_models_free(gguf_models *models) {
    name_list_free(&models->names);
    name_list_free(&models->paths);
}

/* *found is the place of the model that a repository and any tag name, or the length of the list. */
static gesso_status find_in_repo(const gguf_models *models, const char *name, size_t *found, gesso_error *err) {
    char repo[PATH_MAX], own[PATH_MAX];
    const char *tag = hub_split_tag(name, repo);
    name_list paths = {0};
    size_t count = 0, last = 0; /* of the repository's models */
    for (size_t i = 0; i < models->names.count; i++) {
        const char *own_tag = hub_split_tag(models->names.names[i], own);
        const bool mine = strcasecmp(own, repo) == 0;
        if (mine && !*tag && strcmp(own_tag, "latest") == 0) {
            name_list_free(&paths);
            *found = i;
            return GESSO_OK;
        }
        count += mine;
        last = mine ? i : last;
        if (!name_list_add(&paths, mine ? models->paths.names[i] : "")) {
            name_list_free(&paths);
            return error_no_memory(err);
        }
    }
    const char *chosen = hub_choose_gguf(&paths, tag);
    *found = !*tag && count == 1 ? last : models->names.count;
    for (size_t i = 0; i < paths.count; i++)
        if (paths.names[i] == chosen) *found = i;
    name_list_free(&paths);
    return GESSO_OK;
}

static gesso_status find_by_part(const gguf_models *models, const char *part, size_t *found, gesso_error *err) {
    buffer names = {0};
    size_t matches = 0;
    for (size_t i = 0; i < models->names.count; i++) {
        if (!strcasestr(models->names.names[i], part)) continue;
        buffer_printf(&names, "%s%s", matches++ ? ", " : "", models->names.names[i]);
        *found = i;
    }
    const gesso_status status = matches > 1 ? error_set(err, GESSO_INVALID, "%s could mean %zu models; name one of %s",
                                                        part, matches, buffer_text(&names))
                                            : GESSO_OK;
    buffer_free(&names);
    return status;
}

/* `name` is what follows the owner's. */
static gesso_status find_without_owner(const gguf_models *models, const char *name, size_t *found, gesso_error *err) {
    for (size_t i = 0; i < models->names.count; i++) {
        const char *own = models->names.names[i], *slash = memrchr(own, '/', strcspn(own, ":"));
        char whole[PATH_MAX];
        if (!slash || snprintf(whole, sizeof whole, "%.*s/%s", (int)(slash - own), own, name) >= PATH_MAX) continue;
        size_t named = 0;
        TRY(find_in_repo(models, whole, &named, err));
        if (named != i && strcasecmp(own, whole) != 0) continue;
        if (*found < models->names.count)
            return error_set(err, GESSO_INVALID, "%s could mean %s or %s; name one of them", name,
                             models->names.names[*found], own);
        *found = i;
    }
    return GESSO_OK;
}

typedef gesso_status loose_search(const gguf_models *models, const char *name, size_t *found, gesso_error *err);

static gesso_status find(const char *cache, const char *name, loose_search *search, local_model *out,
                         gesso_error *err) {
    gguf_models models = {0};
    gesso_status status = gguf_models_list(cache, &models, err);
    size_t found = find_name(&models, name);
    if (status == GESSO_OK && found == models.names.count) status = find_in_repo(&models, name, &found, err);
    if (status == GESSO_OK && found == models.names.count && *name && !strchr(name, '/'))
        status = search(&models, name, &found, err);
    if (status == GESSO_OK && found == models.names.count) status = GESSO_NOT_FOUND;
    if (status == GESSO_OK) {
        snprintf(out->repo, sizeof out->repo, "%s", models.names.names[found]);
        snprintf(out->folder, sizeof out->folder, "%s", models.paths.names[found]);
    }
    gguf_models_free(&models);
    return status;
}

gesso_status gguf_models_find(const char *cache, const char *name, local_model *out, gesso_error *err) {
    return find(cache, name, find_by_part, out, err);
}

gesso_status gguf_models_find_whole(const char *cache, const char *name, local_model *out, gesso_error *err) {
    return find(cache, name, find_without_owner, out, err);
}
