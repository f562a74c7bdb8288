/* Reading and mapping files. */
#pragma once

#include <limits.h>
#include <stdio.h>

#include "base/buffer.h"
#include "base/error.h"

gesso_status path_join(char out[PATH_MAX], const char *folder, const char *name, gesso_error *err);
bool path_exists(const char *path);
bool path_is_folder(const char *path);

/* Appends all that is left of the stream, which errors call `name`. */
gesso_status stream_read(FILE *stream, const char *name, buffer *out, gesso_error *err);
/* Appends the file's bytes. A missing file is GESSO_NOT_FOUND. */
gesso_status file_read(const char *path, buffer *out, gesso_error *err);
/* The one place where bytes become text: UTF-8, or what a byte-order mark declares, which is dropped. Other bytes, and
 * NUL, are refused, and stay in the buffer. */
gesso_status text_from_saved(buffer *text, const char *name, gesso_error *err);
/* file_read into an empty buffer, then text_from_saved. */
gesso_status file_read_text(const char *path, buffer *out, gesso_error *err);

typedef struct {
    const unsigned char *data; /* NULL for an empty file */
    size_t bytes;
} mapping;

gesso_status file_map(const char *path, mapping *out, gesso_error *err);
void file_unmap(mapping *map);
/* Takes the whole pages of a mapped range out of the resident set. They stay readable. */
void mapping_release(const void *data, size_t bytes);
