#include "base/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

bool name_list_add(name_list *list, const char *name) {
    const size_t bytes = strlen(name) + 1;
    char *copy = ARRAY_RESERVE(list->names, list->capacity, list->count + 1) ? array_new(bytes, 1) : NULL;
    if (copy) list->names[list->count++] = memcpy(copy, name, bytes);
    return copy != NULL;
}

void name_list_free(name_list *list) {
    for (size_t i = 0; i < list->count; i++) ARRAY_FREE(list->names[i], strlen(list->names[i]) + 1);
    ARRAY_FREE(list->names, list->capacity);
    *list = (name_list){0};
}

static int compare_names(const void *a, const void *b) { return strcmp(*(char *const *)a, *(char *const *)b); }

static gesso_status read_names(DIR *stream, const char *folder, name_list *out, gesso_error *err) {
    for (const struct dirent *entry; errno = 0, (entry = readdir(stream));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0 && !name_list_add(out, entry->d_name))
            return error_no_memory(err);
    return errno ? error_from_errno(err, "list", folder) : GESSO_OK;
}

/* scandir would read all the names before any could be charged to an account. */
gesso_status folder_list(const char *folder, name_list *out, gesso_error *err) {
    DIR *stream = opendir(folder);
    if (!stream) return errno == ENOENT ? GESSO_OK : error_from_errno(err, "list", folder);
    const size_t first = out->count;
    const gesso_status status = read_names(stream, folder, out, err);
    closedir(stream);
    if (out->count > first) qsort((void *)(out->names + first), out->count - first, sizeof *out->names, compare_names);
    return status;
}

/* ---- Walking ---- */

typedef struct {
    char path[PATH_MAX];
    size_t root_length;
    folder_visitor *visit;
    void *context;
} walk;

static gesso_status walk_below(walk *w, size_t length, gesso_error *err);

static gesso_status walk_entry(walk *w, size_t folder_length, const char *name, gesso_error *err) {
    const size_t length =
        folder_length + (size_t)snprintf(w->path + folder_length, PATH_MAX - folder_length, "/%s", name);
    if (length >= PATH_MAX) return error_set(err, GESSO_INVALID, "the path %.80s... is too long", w->path);
    folder_entry entry = {.path = w->path, .relative = w->path + w->root_length + 1, .name = name};
    if (lstat(w->path, &entry.info) != 0) return errno == ENOENT ? GESSO_OK : error_from_errno(err, "examine", w->path);
    if (S_ISDIR(entry.info.st_mode)) TRY(walk_below(w, length, err));
    return w->visit(w->context, &entry, err);
}

static gesso_status walk_below(walk *w, size_t length, gesso_error *err) {
    name_list entries = {0};
    gesso_status status = folder_list(w->path, &entries, err);
    for (size_t i = 0; status == GESSO_OK && i < entries.count; i++)
        status = walk_entry(w, length, entries.names[i], err);
    name_list_free(&entries);
    w->path[length] = '\0';
    return status;
}

gesso_status folder_walk(const char *folder, folder_visitor *visit, void *context, gesso_error *err) {
    walk w = {.root_length = strlen(folder), .visit = visit, .context = context};
    if (w.root_length >= PATH_MAX) return error_set(err, GESSO_INVALID, "the path %.80s... is too long", folder);
    memcpy(w.path, folder, w.root_length);
    return walk_below(&w, w.root_length, err);
}

static gesso_status add_size(void *bytes, const folder_entry *entry, gesso_error *err) {
    (void)err;
    if (S_ISREG(entry->info.st_mode)) *(uint64_t *)bytes += (uint64_t)entry->info.st_size;
    return GESSO_OK;
}

gesso_status folder_add_bytes(const char *folder, uint64_t *bytes, gesso_error *err) {
    return folder_walk(folder, add_size, bytes, err);
}

static gesso_status remove_one(const char *path, gesso_error *err) {
    return remove(path) == 0 || errno == ENOENT ? GESSO_OK : error_from_errno(err, "remove", path);
}

static gesso_status remove_entry(void *context, const folder_entry *entry, gesso_error *err) {
    (void)context;
    return remove_one(entry->path, err);
}

gesso_status folder_remove(const char *path, gesso_error *err) {
    struct stat info;
    if (lstat(path, &info) == 0 && S_ISDIR(info.st_mode)) TRY(folder_walk(path, remove_entry, NULL, err));
    return remove_one(path, err);
}

bool path_stays_inside(const char *path) {
    for (const char *at = path; *at; at++)
        if ((unsigned char)*at < ' ') return false;
    for (const char *part = path;; part++) {
        const size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length) return false; /* "", "." or ".." */
        part += length;
        if (!*part) return true;
    }
}

bool path_is_below(const char *path, const char *folder) {
    const size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 && path[length] == '/' && path[length + 1];
}

/* ---- Writing ---- */

gesso_status make_parents_with_mode(const char *path, mode_t mode, gesso_error *err) {
    char folder[PATH_MAX];
    for (const char *slash = strchr(path + (*path == '/'), '/'); slash; slash = strchr(slash + 1, '/')) {
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        if (!path_is_folder(folder) && mkdir(folder, mode) != 0 && errno != EEXIST)
            return error_from_errno(err, "make the folder", folder);
    }
    return GESSO_OK;
}

/* A name beside `path` that no other thread or process is using, to be renamed over it. */
static gesso_status temporary_beside(char out[PATH_MAX], const char *path, gesso_error *err) {
    TRY(make_parent_folders(path, err));
    const char *slash = strrchr(path, '/');
    if (snprintf(out, PATH_MAX, "%.*s.gesso-%d", slash ? (int)(slash + 1 - path) : 0, path, (int)gettid()) >= PATH_MAX)
        return error_set(err, GESSO_INVALID, "the path %.80s... is too long", path);
    unlink(out);
    return GESSO_OK;
}

static gesso_status move_into_place(const char *temporary, bool written, const char *path, gesso_error *err) {
    if (written && rename(temporary, path) == 0) return GESSO_OK;
    const gesso_status status = error_from_errno(err, "write", path);
    unlink(temporary);
    return status;
}

gesso_status file_replace(const char *path, const char *bytes, size_t length, mode_t mode, gesso_error *err) {
    char temporary[PATH_MAX];
    TRY(temporary_beside(temporary, path, err));
    const int fd = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (fd < 0) return error_from_errno(err, "write", path);
    for (ssize_t written = 0; length && (written = write(fd, bytes, length)) > 0; length -= (size_t)written)
        bytes += written;
    const bool stored = !length && fsync(fd) == 0;
    return move_into_place(temporary, close(fd) == 0 && stored, path, err);
}

gesso_status link_replace(const char *path, const char *target, gesso_error *err) {
    char temporary[PATH_MAX];
    TRY(temporary_beside(temporary, path, err));
    return move_into_place(temporary, symlink(target, temporary) == 0, path, err);
}

/* ---- Pins ---- */

int folder_pin(const char *folder) {
    const int hold = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    while (hold >= 0 && flock(hold, LOCK_SH) != 0 && errno == EINTR) continue;
    return hold;
}

bool folder_try_lock(const char *folder, int *hold) {
    *hold = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*hold < 0) return errno == ENOENT; /* what cannot be looked at may be in use */
    if (flock(*hold, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return true;
    folder_unlock(hold);
    return false;
}

void folder_unlock(int *hold) {
    if (*hold >= 0) close(*hold);
    *hold = -1;
}
