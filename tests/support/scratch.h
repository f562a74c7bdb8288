/* A folder of a test's own. */
#pragma once

#include "base/file.h"

/* cmocka's setup and teardown: *state is the folder's path. */
int scratch_make(void **state);
int scratch_remove(void **state);

/* Gives the path of `name` in the folder, and writes the bytes there unless they are NULL. */
const char *scratch_file(char path[PATH_MAX], void **state, const char *name, const void *bytes, size_t length);
