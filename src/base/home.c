#include "base/home.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

gesso_status home_path(char out[PATH_MAX], const char *leaf, gesso_error *err) {
    const char *root = getenv("GESSO_HOME"), *below = "";
    if (!root || !*root) {
        root = getenv("XDG_DATA_HOME");
        below = "/gesso";
        /* The XDG specification says to ignore a relative path. */
        if (!root || *root != '/') root = "~/.local/share";
    }
    /* An .env file or a quoted export leaves "~" unexpanded. */
    const bool tilde = root[0] == '~' && (!root[1] || root[1] == '/');
    const char *user = tilde ? getenv("HOME") : "";
    if (tilde && (!user || !*user))
        return error_set(err, GESSO_INVALID, "HOME is not set; set GESSO_HOME to a folder for gesso's data");
    if (snprintf(out, PATH_MAX, "%s%s%s/%s", user, root + tilde, below, leaf) < PATH_MAX) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "the path of %s is too long; set GESSO_HOME to a shorter one", leaf);
}

gesso_status home_make_parents(const char *path, gesso_error *err) {
    char folder[PATH_MAX];
    for (const char *slash = *path ? strchr(path + 1, '/') : NULL; slash; slash = strchr(slash + 1, '/')) {
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        if (!path_is_folder(folder) && mkdir(folder, 0700) != 0 && errno != EEXIST)
            return error_from_errno(err, "make the folder", folder);
    }
    return GESSO_OK;
}
