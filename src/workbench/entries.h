/* Goes through a folder's own entries in order, where folder_walk would also enter its subfolders. */
#pragma once

#include "base/folder.h"

typedef gesso_status entry_visitor(void *context, const char *path, const char *name, gesso_error *err);

/* Stops at the first failure. A missing folder has no entries. */
static inline gesso_status entries_visit(const char *folder, entry_visitor *visit, void *context, gesso_error *err) {
    char path[PATH_MAX];
    name_list entries = {0};
    gesso_status status = folder_list(folder, &entries, err);
    for (size_t i = 0; status == GESSO_OK && i < entries.count; i++)
        if ((status = path_join(path, folder, entries.names[i], err)) == GESSO_OK)
            status = visit(context, path, entries.names[i], err);
    name_list_free(&entries);
    return status;
}
