#include "workbench/hub/shared_blobs.h"

#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "workbench/entries.h"
#include "workbench/hub/names.h"

/* The name of the shared blob that a path links to. */
static bool read_target(const char *path, char name[SHA256_DIGITS + 1]) {
    char target[PATH_MAX] = {0};
    const char *slash = readlink(path, target, sizeof target - 1) > 0 ? strrchr(target, '/') : NULL;
    if (!slash || !hub_is_hex(slash + 1, SHA256_DIGITS)) return false;
    memcpy(name, slash + 1, SHA256_DIGITS + 1);
    return true;
}

static gesso_status change_count(json_t *users, const char *name, json_int_t change, gesso_error *err) {
    json_t *count = json_integer(json_number(users, name) + change);
    return json_object_set_new(users, name, count) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status count_link(void *context, const folder_entry *entry, gesso_error *err) {
    char name[SHA256_DIGITS + 1];
    return read_target(entry->path, name) ? change_count(context, name, 1, err) : GESSO_OK;
}

static gesso_status count_links(void *users, const char *path, const char *name, gesso_error *err) {
    char blobs[PATH_MAX];
    if (!strstr(name, "--")) return GESSO_OK;
    TRY(path_join(blobs, path, "blobs", err));
    return folder_walk(blobs, count_link, users, err);
}

/* Over the repositories of every kind: models, data sets and spaces. NULL if any cannot be read. */
static json_t *count_users(const char *cache) {
    json_t *users = json_object();
    json_keep_if_ok(entries_visit(cache, count_links, users, NULL), &users);
    return users;
}

shared_blobs shared_blobs_open(const char *cache, bool execute) {
    char marker[PATH_MAX];
    buffer version = {0};
    const bool known = path_join(marker, cache, "blobs/.huggingface-shared-blobs", NULL) == GESSO_OK &&
                       file_read(marker, &version, NULL) == GESSO_OK && strcmp(buffer_text(&version), "1\n") == 0;
    buffer_free(&version);
    return (shared_blobs){cache, execute, known ? count_users(cache) : NULL};
}

void shared_blobs_close(shared_blobs *store) { json_decref(store->users); }

static bool blob_path(char out[PATH_MAX], const char *cache, const char *name, const char *ending) {
    return snprintf(out, PATH_MAX, "%s/blobs/%.2s/%s%s", cache, name, name, ending) < PATH_MAX;
}

/* A download may have linked to it since the store was opened, so the links are counted again under its lock. */
static bool delete_if_unused(const char *cache, const char *name) {
    char blob[PATH_MAX], refs[PATH_MAX], lock_path[PATH_MAX];
    if (!blob_path(blob, cache, name, "") || !blob_path(refs, cache, name, ".refs") ||
        !blob_path(lock_path, cache, name, ".lock"))
        return false;
    const int lock = open(lock_path, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (lock < 0) return false;
    json_t *users = flock(lock, LOCK_EX | LOCK_NB) == 0 ? count_users(cache) : NULL;
    const bool deleted = users && !json_number(users, name) && unlink(blob) == 0;
    if (deleted) unlink(refs);
    json_decref(users);
    close(lock);
    return deleted;
}

static bool free_blob(const shared_blobs *store, const char *name, uint64_t *bytes) {
    char path[PATH_MAX];
    struct stat info;
    if (!blob_path(path, store->cache, name, "") || lstat(path, &info) != 0 || !S_ISREG(info.st_mode)) return false;
    if (store->execute && !delete_if_unused(store->cache, name)) return false;
    *bytes += (uint64_t)info.st_size;
    return true;
}

gesso_status shared_blobs_drop(shared_blobs *store, const char *path, uint64_t *bytes, gesso_error *err) {
    char name[SHA256_DIGITS + 1];
    struct stat info;
    if (lstat(path, &info) == 0 && S_ISREG(info.st_mode)) *bytes += (uint64_t)info.st_size;
    const bool shared = store->users && read_target(path, name);
    if (store->execute) TRY(folder_remove(path, err));
    if (!shared) return GESSO_OK;
    TRY(change_count(store->users, name, -1, err));
    if (!json_number(store->users, name)) free_blob(store, name, bytes);
    return GESSO_OK;
}

static gesso_status note_blob(void *context, const folder_entry *entry, gesso_error *err) {
    const bool is_blob = hub_is_hex(entry->name, SHA256_DIGITS);
    return !is_blob || name_list_add(context, entry->name) ? GESSO_OK : error_no_memory(err);
}

gesso_status shared_blobs_sweep(shared_blobs *store, size_t *count, uint64_t *bytes, gesso_error *err) {
    if (!store->users) return GESSO_OK;
    char folder[PATH_MAX];
    TRY(path_join(folder, store->cache, "blobs", err));
    name_list names = {0};
    const gesso_status status = folder_walk(folder, note_blob, &names, err);
    for (size_t i = 0; status == GESSO_OK && i < names.count; i++)
        if (!json_object_get(store->users, names.names[i])) *count += free_blob(store, names.names[i], bytes);
    name_list_free(&names);
    return status;
}
