#include "workbench/hub/gc.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "workbench/entries.h"
#include "workbench/hub/cache.h"
#include "workbench/hub/shared_blobs.h"

typedef struct {
    char path[PATH_MAX];
    enum { KEPT, SKIPPED, PRUNED } fate;
    int hold;
} snapshot;

/* One repository, locked so that no download can start in it. Each snapshot that is not in use is locked too. */
typedef struct {
    char folder[PATH_MAX];
    int hold;
    snapshot *snapshots;
    size_t snapshot_count, snapshot_capacity;
    json_t *named, *linked; /* sets: the commits in refs, and the blobs of the snapshots that stay */
    name_list dead_blobs;
    size_t pruned, skipped;
    uint64_t bytes;
} repository;

static bool is_real_folder(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

static gesso_status set_add(json_t *set, const char *name, gesso_error *err) {
    return json_object_set_new_nocheck(set, name, json_true()) == 0 ? GESSO_OK : error_no_memory(err);
}

/* ---- Who is using it ---- */

static gesso_status busy(gesso_error *err) {
    return error_set(err, GESSO_BUSY, "a server, a job or a download is using it");
}

/* huggingface_hub pins nothing, but holds a blob's lock while it writes that. */
static gesso_status check_lock(void *context, const folder_entry *entry, gesso_error *err) {
    (void)context;
    const int lock = S_ISREG(entry->info.st_mode) ? open(entry->path, O_RDONLY | O_CLOEXEC) : -1;
    if (lock < 0) return GESSO_OK;
    const bool held = flock(lock, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    close(lock);
    return held ? busy(err) : GESSO_OK;
}

static gesso_status lock_snapshot(void *context, const char *path, const char *name, gesso_error *err) {
    (void)name;
    repository *r = context;
    if (!path_is_folder(path)) return GESSO_OK;
    if (!ARRAY_RESERVE(r->snapshots, r->snapshot_capacity, r->snapshot_count + 1)) return error_no_memory(err);
    snapshot *s = &r->snapshots[r->snapshot_count++];
    snprintf(s->path, sizeof s->path, "%s", path);
    s->fate = folder_try_lock(path, &s->hold) ? PRUNED : KEPT;
    return GESSO_OK;
}

/* Call unlock_repository whether or not this succeeds. */
static gesso_status lock_repository(repository *r, const char *cache, const char *repo, gesso_error *err) {
    *r = (repository){.hold = -1, .named = json_object(), .linked = json_object()};
    char path[PATH_MAX];
    TRY(hub_cache_repo_folder(r->folder, cache, repo, err));
    if (!folder_try_lock(r->folder, &r->hold)) return busy(err);
    TRY(hub_cache_lock_folder(path, cache, repo, err));
    TRY(folder_walk(path, check_lock, NULL, err));

    TRY(path_join(path, r->folder, "snapshots", err));
    return entries_visit(path, lock_snapshot, r, err);
}

static void unlock_repository(repository *r) {
    for (size_t i = 0; i < r->snapshot_count; i++) folder_unlock(&r->snapshots[i].hold);
    folder_unlock(&r->hold);
    free(r->snapshots);
    json_decref(r->named);
    json_decref(r->linked);
    name_list_free(&r->dead_blobs);
}

/* Two collectors would each mistake the other's locks for a model in use, so only one runs at a time. */
static int wait_for_turn(const char *cache) {
    const int turn = open(cache, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    while (turn >= 0 && flock(turn, LOCK_EX) != 0 && errno == EINTR) continue;
    return turn;
}

/* ---- Planning ---- */

static gesso_status read_ref(void *context, const folder_entry *entry, gesso_error *err) {
    if (S_ISDIR(entry->info.st_mode)) return GESSO_OK;
    buffer text = {0};
    gesso_status status = hub_cache_read_ref(entry->path, &text, err);
    if (status == GESSO_OK) status = set_add(context, buffer_text(&text), err);
    buffer_free(&text);
    return status;
}

/* Fails for a repository that is not as huggingface_hub would have left it, where nothing is known to be superseded. */
static gesso_status keep_named(repository *r, gesso_error *err) {
    char refs[PATH_MAX], snapshots[PATH_MAX], blobs[PATH_MAX];
    TRY(path_join(refs, r->folder, "refs", err));
    TRY(path_join(snapshots, r->folder, "snapshots", err));
    TRY(path_join(blobs, r->folder, "blobs", err));
    TRY(folder_walk(refs, read_ref, r->named, err));
    if (!r->snapshots) return error_set(err, GESSO_UNSUPPORTED, "it has no snapshot");
    bool any_named = false, plain = is_real_folder(r->folder) && is_real_folder(snapshots);
    for (snapshot *s = r->snapshots; s < r->snapshots + r->snapshot_count; s++) {
        plain = plain && is_real_folder(s->path);
        if (!json_object_get(r->named, strrchr(s->path, '/') + 1)) continue;
        s->fate = KEPT;
        any_named = true;
    }
    if (any_named && plain && (is_real_folder(blobs) || !path_exists(blobs))) return GESSO_OK;
    return error_set(err, GESSO_UNSUPPORTED, "no ref names a snapshot, or a folder is a link");
}

static gesso_status find_in_kept(void *context, const folder_entry *entry, gesso_error *err) {
    const repository *r = context;
    if (S_ISDIR(entry->info.st_mode)) return GESSO_OK;
    char path[PATH_MAX];
    for (const snapshot *s = r->snapshots; s < r->snapshots + r->snapshot_count; s++)
        if (s->fate == KEPT && path_join(path, s->path, entry->relative, NULL) == GESSO_OK && path_exists(path) &&
            !path_is_folder(path))
            return GESSO_OK;
    return error_set(err, GESSO_NOT_FOUND, "no kept snapshot has %s", entry->relative);
}

static gesso_status note_link(void *context, const folder_entry *entry, gesso_error *err) {
    if (!S_ISLNK(entry->info.st_mode)) return GESSO_OK;
    char target[PATH_MAX] = {0};
    if (readlink(entry->path, target, sizeof target - 1) < 0) return error_from_errno(err, "read", entry->path);
    const char *slash = strrchr(target, '/');
    return set_add(context, slash ? slash + 1 : target, err);
}

static gesso_status judge_blob(void *context, const folder_entry *entry, gesso_error *err) {
    repository *r = context;
    const bool is_blob = !S_ISDIR(entry->info.st_mode) && !strchr(entry->relative, '/') && *entry->name != '.' &&
                         fnmatch("*.incomplete", entry->name, 0) != 0 && fnmatch("*.lock", entry->name, 0) != 0;
    if (!is_blob || json_object_get(r->linked, entry->name)) return GESSO_OK;
    return name_list_add(&r->dead_blobs, entry->path) ? GESSO_OK : error_no_memory(err);
}

static bool is_spared(repository *r, const snapshot *s, gc_options options) {
    return hub_cache_is_wanted(s->path) || !options.runs(s->path) ||
           folder_walk(s->path, find_in_kept, r, NULL) != GESSO_OK;
}

static gesso_status plan(repository *r, gc_options options, gesso_error *err) {
    TRY(keep_named(r, err));
    bool any_runs = false;
    for (snapshot *s = r->snapshots; s < r->snapshots + r->snapshot_count; s++) {
        any_runs = any_runs || options.runs(s->path);
        if (s->fate == PRUNED && !options.force && is_spared(r, s, options)) s->fate = SKIPPED;
        r->pruned += s->fate == PRUNED;
        r->skipped += s->fate == SKIPPED;
        TRY(s->fate == PRUNED ? folder_add_bytes(s->path, &r->bytes, err)
                              : folder_walk(s->path, note_link, r->linked, err));
    }
    if (!any_runs && !options.force) return GESSO_OK;
    char blobs[PATH_MAX];
    TRY(path_join(blobs, r->folder, "blobs", err));
    return folder_walk(blobs, judge_blob, r, err);
}

/* ---- Deleting ---- */

/* Snapshots go first, so that an interruption leaves no link dangling. In a plan, this only counts the blobs' bytes. */
static gesso_status prune(repository *r, shared_blobs *store, gesso_error *err) {
    for (const snapshot *s = r->snapshots; store->execute && s < r->snapshots + r->snapshot_count; s++)
        if (s->fate == PRUNED) TRY(hub_cache_remove_snapshot(s->path, err));
    for (size_t i = 0; i < r->dead_blobs.count; i++)
        TRY(shared_blobs_drop(store, r->dead_blobs.names[i], &r->bytes, err));
    return GESSO_OK;
}

typedef struct {
    json_t *rows;
    json_int_t snapshots, blobs, bytes;
} totals;

static gesso_status count_in(totals *sum, const char *repo, const repository *r, gesso_error *err) {
    if (!r->pruned && !r->skipped && !r->dead_blobs.count) return GESSO_OK;
    sum->snapshots += (json_int_t)r->pruned;
    sum->blobs += (json_int_t)r->dead_blobs.count;
    sum->bytes += (json_int_t)r->bytes;
    json_t *row = json_pack("{ss sI sI sI sI}", "repo_id", repo, "prune_snapshots", (json_int_t)r->pruned,
                            "skipped_snapshots", (json_int_t)r->skipped, "dead_blobs", (json_int_t)r->dead_blobs.count,
                            "reclaim_bytes", (json_int_t)r->bytes);
    return json_array_append_new(sum->rows, row) == 0 ? GESSO_OK : error_no_memory(err);
}

/* A repository that is busy, or cannot be read in full, is left alone. */
static gesso_status collect(shared_blobs *store, const char *repo, gc_options options, totals *sum, gesso_error *err) {
    repository r;
    gesso_status status = GESSO_OK;
    if (lock_repository(&r, store->cache, repo, NULL) == GESSO_OK && plan(&r, options, NULL) == GESSO_OK) {
        status = prune(&r, store, err);
        if (status == GESSO_OK) status = count_in(sum, repo, &r, err);
    }
    unlock_repository(&r);
    return status;
}

gesso_status hub_gc(const char *cache, gc_options options, json_t **out, gesso_error *err) {
    *out = NULL;
    int turn = wait_for_turn(cache);
    totals sum = {.rows = json_array()};
    shared_blobs store = shared_blobs_open(cache, options.execute);
    name_list repos = {0};
    gesso_status status = hub_cache_repos(cache, &repos, err);
    for (size_t i = 0; status == GESSO_OK && i < repos.count; i++)
        status = collect(&store, repos.names[i], options, &sum, err);
    size_t orphans = 0;
    uint64_t orphan_bytes = 0;
    if (status == GESSO_OK) status = shared_blobs_sweep(&store, &orphans, &orphan_bytes, err);
    sum.blobs += (json_int_t)orphans;
    sum.bytes += (json_int_t)orphan_bytes;
    shared_blobs_close(&store);
    if (status == GESSO_OK)
        status = json_give(options.execute ? json_pack("{sI sI sI}", "snapshots", sum.snapshots, "blobs", sum.blobs,
                                                       "reclaimed_bytes", sum.bytes)
                                           : json_pack("{sO sI}", "superseded", sum.rows, "reclaim_bytes", sum.bytes),
                           out, err);
    json_decref(sum.rows);
    name_list_free(&repos);
    folder_unlock(&turn);
    return status;
}

static gesso_status remove_blobs(const repository *r, const char *cache, uint64_t *bytes, gesso_error *err) {
    char folder[PATH_MAX], path[PATH_MAX];
    TRY(path_join(folder, r->folder, "blobs", err));
    if (!is_real_folder(folder)) return GESSO_OK;
    shared_blobs store = shared_blobs_open(cache, true);
    name_list names = {0};
    gesso_status status = folder_list(folder, &names, err);
    for (size_t i = 0; status == GESSO_OK && i < names.count; i++)
        if ((status = path_join(path, folder, names.names[i], err)) == GESSO_OK)
            status = shared_blobs_drop(&store, path, bytes, err);
    name_list_free(&names);
    shared_blobs_close(&store);
    return status;
}

static gesso_status remove_locked(const repository *r, const char *cache, uint64_t *bytes, gesso_error *err) {
    for (size_t i = 0; i < r->snapshot_count; i++)
        if (r->snapshots[i].fate == KEPT) return busy(err);
    if (is_real_folder(r->folder)) {
        char snapshots[PATH_MAX];
        TRY(path_join(snapshots, r->folder, "snapshots", err));
        if (is_real_folder(snapshots)) TRY(folder_add_bytes(snapshots, bytes, err));
        TRY(folder_remove(snapshots, err));
        TRY(remove_blobs(r, cache, bytes, err));
        TRY(folder_add_bytes(r->folder, bytes, err));
    }
    return folder_remove(r->folder, err);
}

gesso_status hub_remove(const char *cache, const char *repo, uint64_t *reclaimed_bytes, gesso_error *err) {
    *reclaimed_bytes = 0;
    TRY(hub_check_repo(repo, err));
    int turn = wait_for_turn(cache);
    repository r;
    gesso_status status = lock_repository(&r, cache, repo, err);
    if (status == GESSO_OK && r.hold < 0) status = error_set(err, GESSO_NOT_FOUND, "it is not in %s", cache);
    if (status == GESSO_OK) status = remove_locked(&r, cache, reclaimed_bytes, err);
    if (status != GESSO_OK) error_prefix(err, "cannot remove %s", repo);
    unlock_repository(&r);
    folder_unlock(&turn);
    return status;
}
