#include "support/scratch.h"

#include <ftw.h>
#include <stdlib.h>
#include <string.h>

#include "support/check.h"

int scratch_make(void **state) {
    *state = strdup("/tmp/gesso-test-XXXXXX");
    return !*state || !mkdtemp(*state);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

int scratch_remove(void **state) {
    const int failed = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return failed;
}

const char *scratch_file(char path[PATH_MAX], void **state, const char *name, const void *bytes, size_t length) {
    gesso_error err;
    CHECK_OK(path_join(path, *state, name, &err));
    if (!bytes) return path;
    FILE *file = fopen(path, "wb");
    CHECK(file && fwrite(bytes, 1, length, file) == length && fclose(file) == 0, "cannot write %s", path);
    return path;
}
