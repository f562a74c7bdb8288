/* Makes a folder that appears whole or not at all: it is filled under another name, and then renamed. */
#pragma once

#include "base/file.h"

/* What is being filled is named <path>STAGING_MARK<anything>. A killed process leaves it behind. */
#define STAGING_MARK ".partial-"

typedef gesso_status folder_filler(void *context, const char *folder, gesso_error *err);

/* Fails unless `path` is missing or an empty folder. */
gesso_status staging_check_free(const char *path, gesso_error *err);
gesso_status staging_make_folder(const char *path, folder_filler *fill, void *context, gesso_error *err);
/* Makes a new file in `to_folder`. */
gesso_status staging_copy_file(const char *from_folder, const char *name, const char *to_folder, gesso_error *err);
