/* Folders: listing, walking and removing them, replacing their entries, and marking them as in use. Nothing here
 * follows a link inside a folder. */
#pragma once

#include <stdint.h>
#include <sys/stat.h>

#include "base/file.h"

/* Starts as {0}. */
typedef struct {
    char **names;
    size_t count, capacity;
} name_list;

/* Copies the name. False if memory runs out. */
bool name_list_add(name_list *list, const char *name);
void name_list_free(name_list *list);

/* Appends a folder's entries, sorted. A missing folder has none. Free the list whether or not this succeeds. */
gesso_status folder_list(const char *folder, name_list *out, gesso_error *err);

typedef struct {
    const char *path;
    const char *relative; /* to the folder where the walk began */
    const char *name;
    struct stat info; /* of a link itself */
} folder_entry;

typedef gesso_status folder_visitor(void *context, const folder_entry *entry, gesso_error *err);
/* Visits everything below the folder, each folder after its contents, and stops at the first failure. */
gesso_status folder_walk(const char *folder, folder_visitor *visit, void *context, gesso_error *err);
/* Adds the sizes of the regular files below the folder. */
gesso_status folder_add_bytes(const char *folder, uint64_t *bytes, gesso_error *err);
/* Removes a folder with all that it holds, or a file, or a link. One that is missing is no error. */
gesso_status folder_remove(const char *path, gesso_error *err);

/* Whether `path` lies below `folder`. Neither may have links or dots in it. */
bool path_is_below(const char *path, const char *folder);
/* Whether a path that a file or a server gave is relative, and has no control character and no part that is empty, "."
 * or "..". */
bool path_stays_inside(const char *path);

/* Makes the folders that lead to a file. */
gesso_status make_parents_with_mode(const char *path, mode_t mode, gesso_error *err);
static inline gesso_status make_parent_folders(const char *path, gesso_error *err) {
    return make_parents_with_mode(path, 0777, err);
}
/* These two make the folders that lead to `path`, and put a new entry there whole or not at all. `mode` is open's. */
gesso_status file_replace(const char *path, const char *bytes, size_t length, mode_t mode, gesso_error *err);
gesso_status link_replace(const char *path, const char *target, gesso_error *err);

/* Folders are locked with flock on the folder itself, which writes nothing, and ends with its process however that
 * ends. On a file system without locks, every lock succeeds.
 *
 * A pin is a shared lock, and tells every thread and process that the folder is in use. folder_pin waits for any
 * exclusive lock to end. It gives a descriptor, or -1 if the folder cannot be opened. */
int folder_pin(const char *folder);
/* Takes the exclusive lock, or fails at once if the folder is pinned or locked. *hold is -1 if the folder is missing.
 */
bool folder_try_lock(const char *folder, int *hold);
/* Ends either kind of lock, and sets its descriptor to -1. Accepts -1. */
void folder_unlock(int *hold);
