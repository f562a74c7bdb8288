#include "base/home.h"

#include <stdlib.h>

gesso_status home_path(char out[PATH_MAX], const char *leaf, gesso_error *err) {
    const char *root = getenv("GESSO_HOME"), *below = "";
    if (!root || !*root) {
        root = getenv("XDG_DATA_HOME");
        below = "/gesso";
        /* The XDG specification says to ignore a relative path. */
        if (!root || *root != '/') root = "~/.local/share";
    }
    char home[PATH_MAX];
    TRY(path_expand(home, root, below, "GESSO_HOME", err));
    return path_join(out, home, leaf, err);
}
