#include <unistd.h>

#include "base/folder.h"
#include "fuzz/fuzz.h"

static char folder[PATH_MAX];

static void remove_folder(void) { folder_remove(folder, NULL); }

const char *scratch_folder(void) {
    if (*folder) return folder;
    REQUIRE(path_join(folder, getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp", "gesso-fuzz-XXXXXX", NULL) == GESSO_OK);
    REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
    return folder;
}

const char *scratch_write(const char *name, const void *bytes, size_t length) {
    static char path[PATH_MAX];
    REQUIRE(path_join(path, scratch_folder(), name, NULL) == GESSO_OK);
    unlink(path); /* truncating it would have some file systems write it out first */
    FILE *file = fopen(path, "wb");
    REQUIRE(file && (!length || fwrite(bytes, length, 1, file) == 1) && fclose(file) == 0);
    return path;
}
