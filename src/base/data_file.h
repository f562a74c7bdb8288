/* Users' text and JSONL files, read a line at a time, as people save them: UTF-8 or UTF-16, with or without a
 * byte-order mark, with LF, CRLF or CR, and with or without a final newline. Errors name `file:line`. */
#pragma once

#include <sys/types.h>

#include "base/buffer.h"
#include "base/json.h"

typedef struct data_file data_file;

/* "-" is standard input. A missing file is GESSO_NOT_FOUND. */
gesso_status data_file_open(const char *path, data_file **out, gesso_error *err);
void data_file_close(data_file *file); /* accepts NULL */

typedef struct {
    const char *text; /* UTF-8 without its line end, followed by a NUL; valid until the next read. NULL at the end */
    size_t length;
    bool ended; /* a line end followed it */
} data_line;

gesso_status data_file_line(data_file *file, data_line *out, gesso_error *err);
/* The next line that is not blank. */
gesso_status data_file_filled_line(data_file *file, data_line *out, gesso_error *err);
/* The JSON object on the next line that is not blank, which the caller owns; NULL at the end. */
gesso_status data_file_object(data_file *file, json_t **out, gesso_error *err);
/* The string called `text` of the next such object, which the caller owns; NULL at the end. */
gesso_status data_file_text_member(data_file *file, json_t **out, gesso_error *err);
/* Puts "<file>:<line>: " of the last line read before the message in `err`, and returns `status`. */
gesso_status data_file_blame(const data_file *file, gesso_status status, gesso_error *err);

/* Where the next line starts, so that lines can be read in another order without holding them. A pipe cannot seek. */
typedef struct {
    off_t offset;
    size_t lines_before;
} data_place;

data_place data_file_tell(const data_file *file);
gesso_status data_file_seek(data_file *file, data_place place, gesso_error *err);

/* Whether the name ends in .jsonl or .ndjson, in any case. */
bool path_is_jsonl(const char *path);

/* Refuses a row, with a message that need not say where it is. It may change the row. */
typedef gesso_status row_check(json_t *row, void *context, gesso_error *err);
/* All of a JSONL file, as an array that the caller owns. `check` may be NULL. */
gesso_status jsonl_read(const char *path, row_check *check, void *context, json_t **out, gesso_error *err);
