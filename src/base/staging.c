#include "base/staging.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/folder.h"

gesso_status staging_check_free(const char *path, gesso_error *err) {
    if (!*path) return error_set(err, GESSO_INVALID, "the folder to make has no name");
    if (!path_exists(path)) return GESSO_OK;
    name_list entries = {0};
    const bool empty = path_is_folder(path) && folder_list(path, &entries, NULL) == GESSO_OK && !entries.count;
    name_list_free(&entries);
    return empty ? GESSO_OK
                 : error_set(err, GESSO_INVALID, "%s already exists; remove it, or name another folder", path);
}

static gesso_status make_partial(const char *path, char partial[PATH_MAX], gesso_error *err) {
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    for (unsigned number = 1;; number++) {
        if (snprintf(partial, PATH_MAX, "%.*s" STAGING_MARK "%u", (int)length, path, number) >= PATH_MAX)
            return error_set(err, GESSO_INVALID, "the path %.80s... is too long", path);
        TRY(make_parent_folders(partial, err));
        if (mkdir(partial, 0777) == 0) return GESSO_OK;
        if (errno != EEXIST) return error_from_errno(err, "create", path);
    }
}

/* Files are synced before the rename, or a power cut could leave a finished-looking folder with files missing. */
static gesso_status sync_entry(void *context, const folder_entry *entry, gesso_error *err) {
    (void)context;
    const int file = open(entry->path, O_RDONLY | O_CLOEXEC);
    const bool synced = file >= 0 && (fsync(file) == 0 || errno == EINVAL);
    const gesso_status status = synced ? GESSO_OK : error_from_errno(err, "write", entry->path);
    if (file >= 0) close(file);
    return status;
}

gesso_status staging_make_folder(const char *path, folder_filler *fill, void *context, gesso_error *err) {
    char partial[PATH_MAX];
    TRY(staging_check_free(path, err));
    TRY(make_partial(path, partial, err));
    gesso_status status = fill(context, partial, err);
    if (status == GESSO_OK) status = folder_walk(partial, sync_entry, NULL, err);
    if (status == GESSO_OK && rename(partial, path) != 0) status = error_from_errno(err, "create", path);
    if (status != GESSO_OK) folder_remove(partial, NULL);
    return status;
}

gesso_status staging_copy_file(const char *from_folder, const char *name, const char *to_folder, gesso_error *err) {
    char from[PATH_MAX], to[PATH_MAX];
    mapping source;
    TRY(path_join(from, from_folder, name, err));
    TRY(path_join(to, to_folder, name, err));
    TRY(file_map(from, &source, err));
    FILE *out = fopen(to, "wbxe");
    bool written = out && (!source.bytes || fwrite(source.data, source.bytes, 1, out) == 1);
    if (out && fclose(out) != 0) written = false;
    const gesso_status status = written ? mapping_check(&source, from, err) : error_from_errno(err, "write", to);
    file_unmap(&source);
    return status;
}
