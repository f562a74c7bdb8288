#include "workbench/hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/account.h"
#include "base/clock.h"
#include "base/model_folder.h"
#include "workbench/digest.h"
#include "workbench/hub/headers.h"

enum { LOCK_POLL_MS = 50 };
static const char partial_ending[] = ".incomplete";

typedef struct {
    const hub_settings *settings;
    int pin; /* on the repository: until they are linked, new blobs would look dead to gc */
    const hub_request *request;
    hub_client *client;
    hub_progress progress;
} download;

/* A blob on its way in: <id>.incomplete, and the digest of what that holds. */
typedef struct {
    download *owner;
    const hub_file *file;
    char path[PATH_MAX];
    int fd;
    uint64_t bytes;
    const struct nettle_hash *hash;
    digest_context digest;
} partial_blob;

static void report(const download *d, uint64_t bytes_of_file, bool waiting) {
    hub_progress progress = d->progress;
    progress.done_bytes += bytes_of_file;
    progress.waiting = waiting;
    if (d->request->on_progress) d->request->on_progress(d->request->context, &progress);
}

static void begin_digest(partial_blob *blob) {
    blob->bytes = 0;
    blob->hash = strlen(blob->file->id) == SHA256_DIGITS ? &nettle_sha256 : &nettle_sha1;
    blob->hash->init(&blob->digest);
    if (blob->hash == &nettle_sha256) return;
    char header[32];
    const int length = snprintf(header, sizeof header, "blob %" PRIu64, blob->file->bytes);
    blob->hash->update(&blob->digest, (size_t)length + 1, (const uint8_t *)header);
}

static void add_to_digest(partial_blob *blob, const char *bytes, size_t length) {
    blob->hash->update(&blob->digest, length, (const uint8_t *)bytes);
    blob->bytes += length;
    report(blob->owner, blob->bytes, false);
}

static gesso_status empty_blob(void *context, gesso_error *err) {
    partial_blob *blob = context;
    begin_digest(blob);
    return ftruncate(blob->fd, 0) == 0 ? GESSO_OK : error_from_errno(err, "empty", blob->path);
}

static gesso_status append_to_blob(void *context, const char *bytes, size_t length, gesso_error *err) {
    partial_blob *blob = context;
    if (length > blob->file->bytes - blob->bytes) {
        unlink(blob->path);
        return error_set(err, GESSO_IO, "the server sent more than the file's %" PRIu64 " bytes", blob->file->bytes);
    }
    for (size_t done = 0; done < length;) {
        const ssize_t written = write(blob->fd, bytes + done, length - done);
        if (written < 0 && errno != EINTR) return error_from_errno(err, "write", blob->path);
        if (written > 0) done += (size_t)written;
    }
    blob->owner->progress.fetched_bytes += length;
    add_to_digest(blob, bytes, length);
    return GESSO_OK;
}

/* Takes in what an earlier try left. */
static gesso_status read_partial(partial_blob *blob, gesso_error *err) {
    char chunk[1 << 16];
    begin_digest(blob);
    for (ssize_t got; (got = read(blob->fd, chunk, sizeof chunk));) {
        if (got < 0) return error_from_errno(err, "read", blob->path);
        if ((uint64_t)got > blob->file->bytes - blob->bytes) return empty_blob(blob, err);
        add_to_digest(blob, chunk, (size_t)got);
    }
    return GESSO_OK;
}

static gesso_status complete_blob(partial_blob *blob, const char *final_path, gesso_error *err) {
    const hub_file *file = blob->file;
    TRY(read_partial(blob, err));
    hub_sink sink = {.context = blob, .length = blob->bytes, .append = append_to_blob, .empty = empty_blob};
    if (blob->bytes < file->bytes) TRY(hub_get(blob->owner->client, file->route, &sink, err));
    if (blob->bytes < file->bytes)
        return error_set(err, GESSO_IO, "only %" PRIu64 " of %" PRIu64 " bytes came; run this again to resume",
                         blob->bytes, file->bytes);
    char id[sizeof file->id];
    digest_finish(blob->hash, &blob->digest, strlen(file->id), id);
    if (strcmp(id, file->id) != 0) {
        unlink(blob->path);
        return error_set(err, GESSO_IO, "its checksum is wrong, so it was discarded; run this again");
    }
    /* A blob is never checked again, so it must be on the disk before it has its name. */
    if (fsync(blob->fd) != 0 || rename(blob->path, final_path) != 0) return error_from_errno(err, "write", final_path);
    return GESSO_OK;
}

static gesso_status write_blob(download *d, const hub_file *file, const char *final_path, gesso_error *err) {
    partial_blob blob = {.owner = d, .file = file};
    if (snprintf(blob.path, sizeof blob.path, "%s%s", final_path, partial_ending) >= PATH_MAX)
        return error_set(err, GESSO_INVALID, "the cache's path is too long");
    TRY(make_parent_folders(blob.path, err));
    blob.fd = open(blob.path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (blob.fd < 0) return error_from_errno(err, "open", blob.path);
    const gesso_status status = complete_blob(&blob, final_path, err);
    close(blob.fd);
    return status;
}

static bool has_blob(const char *path, const hub_file *file) {
    struct stat info;
    return stat(path, &info) == 0 && (uint64_t)info.st_size == file->bytes;
}

/* Any other failure of flock means a file system without locks, where the download goes ahead unguarded. */
static gesso_status wait_for_lock(const download *d, int lock, gesso_error *err) {
    for (bool told = false; flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; told = true) {
        if (hub_is_cancelled(d->settings)) return error_set(err, GESSO_IO, "cancelled");
        if (!told) report(d, 0, true);
        clock_sleep_ms(LOCK_POLL_MS);
    }
    return GESSO_OK;
}

static gesso_status fetch_blob(download *d, const hub_file *file, gesso_error *err) {
    char path[PATH_MAX];
    TRY(hub_cache_path(path, d->settings->cache, d->request->repo, "blobs", file->id, err));
    if (has_blob(path, file)) return GESSO_OK;

    int lock = -1;
    TRY(hub_cache_open_lock(d->settings->cache, d->request->repo, file->id, &lock, err));
    gesso_status status = wait_for_lock(d, lock, err);
    if (status == GESSO_OK && !has_blob(path, file)) status = write_blob(d, file, path, err);
    close(lock);
    return status;
}

static uint64_t bytes_to_come(const download *d, const hub_file *file) {
    char path[PATH_MAX + sizeof partial_ending];
    struct stat partial;
    if (hub_cache_path(path, d->settings->cache, d->request->repo, "blobs", file->id, NULL) != GESSO_OK ||
        has_blob(path, file))
        return 0;
    memcpy(path + strlen(path), partial_ending, sizeof partial_ending);
    if (stat(path, &partial) != 0) return file->bytes;
    return (uint64_t)partial.st_size < file->bytes ? file->bytes - (uint64_t)partial.st_size : 0;
}

/* Better to say so now than to fill the disk first. Some network file systems report no size at all. */
static gesso_status check_room(const download *d, const hub_listing *listing, gesso_error *err) {
    double needed = 0;
    for (size_t i = 0; i < listing->count; i++) needed += (double)bytes_to_come(d, &listing->files[i]);
    struct statvfs disk;
    if (fstatvfs(d->pin, &disk) != 0 || !disk.f_blocks) return GESSO_OK;
    const double room = (double)disk.f_bavail * (double)disk.f_frsize;
    if (needed <= room) return GESSO_OK;
    return error_set(err, GESSO_IO,
                     "it needs %.3g GB more, but the disk of %s has %.3g GB free; make room, or set HF_HUB_CACHE",
                     needed / 1e9, d->settings->cache, room / 1e9);
}

/* With `make`, the repository's folder is made if it is missing, as it may be again after the wait for `gesso rm`. */
static gesso_status pin_repo(download *d, bool make, gesso_error *err) {
    char folder[PATH_MAX], blobs[PATH_MAX];
    TRY(hub_cache_repo_folder(folder, d->settings->cache, d->request->repo, err));
    TRY(path_join(blobs, folder, "blobs", err));
    if (make) TRY(make_parent_folders(blobs, err));
    const int pin = folder_pin(folder);
    folder_unlock(&d->pin);
    d->pin = pin;
    return GESSO_OK;
}

static gesso_status check_config(const download *d, const hub_listing *listing, gesso_error *err) {
    const char *name = "config.json";
    for (size_t i = 0; i < listing->count; i++)
        if (strcmp(listing->files[i].path, LAYA_SETTINGS_FILE) == 0) name = LAYA_CONFIG_FILE;
    for (const hub_file *file = listing->files; file < listing->files + listing->count; file++) {
        if (strcmp(file->path, name) != 0) continue;
        buffer text = {0};
        json_t *config = NULL;
        gesso_status status = hub_get_text(d->client, file->route, &text, err);
        if (status == GESSO_OK) status = json_parse(text.data, text.length, file->path, &config, err);
        if (status == GESSO_OK) status = d->request->check_config(config, err);
        json_decref(config);
        buffer_free(&text);
        return status;
    }
    return error_set(err, GESSO_UNSUPPORTED, "it has no config.json, so it is no model that gesso can run");
}

static void report_pause(void *context, long seconds) {
    const hub_request *request = ((const download *)context)->request;
    if (request->on_progress) request->on_progress(request->context, &(hub_progress){.retry_in_s = seconds});
}

static gesso_status fetch_snapshot(download *d, const char *revision, const hub_listing *listing, hub_snapshot *out,
                                   gesso_error *err) {
    const hub_file *const end = listing->files + listing->count;
    account_settle(); /* the Hub's answer has been freed, and the files may take hours */
    TRY(pin_repo(d, true, err));
    TRY(check_room(d, listing, err));
    d->progress.total_files = listing->count;
    for (const hub_file *file = listing->files; file < end; file++) d->progress.total_bytes += file->bytes;
    for (const hub_file *file = listing->files; file < end; file++) {
        d->progress.file = file->path;
        const gesso_status status = fetch_blob(d, file, err);
        if (status != GESSO_OK) error_prefix(err, "%s", file->path);
        TRY(status);
        d->progress.done_bytes += file->bytes;
        d->progress.done_files++;
    }

    /* Links come after all the blobs and the ref after all the links, so no reader meets half a model. */
    TRY(hub_cache_path(out->folder, d->settings->cache, d->request->repo, "snapshots", listing->commit, err));
    for (const hub_file *file = listing->files; file < end; file++)
        TRY(hub_cache_link(out->folder, file->path, file->id, err));
    memcpy(out->commit, listing->commit, sizeof out->commit);
    out->fetched_bytes = d->progress.fetched_bytes;
    out->bytes = d->progress.total_bytes;
    out->files = listing->count;
    /* A later revision does not supersede a quantization that was fetched alone. */
    const bool by_commit = !strcmp(revision, listing->commit);
    if (by_commit || *listing->gguf) TRY(hub_cache_mark_wanted(out->folder, err));
    if (*listing->gguf) {
        char file[PATH_MAX];
        TRY(path_join(file, out->folder, listing->gguf, err));
        memcpy(out->folder, file, PATH_MAX);
    }
    if (by_commit) return GESSO_OK;
    return hub_cache_write_ref(d->settings->cache, d->request->repo, revision, listing->commit, err);
}

gesso_status hub_download(const hub_settings *settings, const hub_request *request, hub_snapshot *out,
                          gesso_error *err) {
    const char *revision = request->revision ? request->revision : "main";
    TRY(hub_check_repo(request->repo, err));
    TRY(hub_check_revision(revision, err));

    *out = (hub_snapshot){0};
    const bool tagged = request->tag && *request->tag;
    if (settings->offline && !tagged)
        TRY(hub_cache_find(settings->cache, request->repo, revision, request->parts, out->folder, err));
    if (*out->folder) {
        memcpy(out->commit, strrchr(out->folder, '/') + 1, sizeof out->commit);
        if (!strcmp(revision, out->commit)) hub_cache_mark_wanted(out->folder, NULL); /* the cache may be read-only */
        return GESSO_OK;
    }

    download d = {.settings = settings, .pin = -1, .request = request};
    TRY(pin_repo(&d, false, err));
    hub_listing listing = {0};
    gesso_status status = hub_client_new(settings, &d.client, err);
    if (status == GESSO_OK) hub_client_watch_pauses(d.client, report_pause, &d);
    if (status == GESSO_OK)
        status = hub_list(d.client, request->repo, revision, request->parts, request->tag, &listing, err);
    if (status == GESSO_OK && request->check_config && !*listing.gguf) status = check_config(&d, &listing, err);
    if (status == GESSO_OK && request->check_gguf && *listing.gguf)
        status = hub_with_listed_headers(d.client, &listing, request->check_gguf, NULL, err);
    if (status == GESSO_OK) status = fetch_snapshot(&d, revision, &listing, out, err);
    if (status != GESSO_OK) error_prefix(err, "cannot download %s", request->repo);
    hub_listing_free(&listing);
    hub_client_free(d.client);
    folder_unlock(&d.pin);
    return status;
}
