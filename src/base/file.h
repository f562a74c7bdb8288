/* Reading files. */
#pragma once

#include <limits.h>
#include <stdio.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/mapping.h"

gesso_status path_join(char out[PATH_MAX], const char *folder, const char *name, gesso_error *err);
/* Writes <path><suffix>, with $HOME in place of a leading "~", which an .env file or a quoted export leaves unexpanded.
 * `variable` is the one to advise if HOME is not set. */
gesso_status path_expand(char out[PATH_MAX], const char *path, const char *suffix, const char *variable,
                         gesso_error *err);
bool path_exists(const char *path);
bool path_exists_in(const char *folder, const char *name);
bool path_is_folder(const char *path);

/* Appends all that is left of the stream, which errors call `name`. */
gesso_status stream_read(FILE *stream, const char *name, buffer *out, gesso_error *err);
/* Appends the file's bytes. A missing file is GESSO_NOT_FOUND. A thread that works for a server's request is refused a
 * FIFO or a device, which could keep it waiting for ever. */
gesso_status file_read(const char *path, buffer *out, gesso_error *err);
/* The one place where bytes become text: UTF-8, or what a byte-order mark declares, which is dropped. Other bytes are
 * refused, and stay in the buffer. */
gesso_status text_decode(buffer *text, const char *name, gesso_error *err);
/* The same, but it refuses NUL too, which is valid UTF-8 and in no saved text. */
gesso_status text_from_saved(buffer *text, const char *name, gesso_error *err);
/* file_read into an empty buffer, then text_from_saved. */
gesso_status file_read_text(const char *path, buffer *out, gesso_error *err);
