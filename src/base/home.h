/* The folder of the user's data: $GESSO_HOME, else $XDG_DATA_HOME/gesso, else ~/.local/share/gesso. */
#pragma once

#include "base/folder.h"

/* The path of `leaf` in that folder. Nothing is made. */
gesso_status home_path(char out[PATH_MAX], const char *leaf, gesso_error *err);
/* Makes the folders that lead to `path`, for their owner alone, since they will hold chats and tokens. */
static inline gesso_status home_make_parents(const char *path, gesso_error *err) {
    return make_parents_with_mode(path, 0700, err);
}
