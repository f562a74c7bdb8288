/* The one reader of users' data: JSONL, a JSON array, CSV, TSV or plain text, as rows of JSON. docs/data.md has the
 * rules. Errors name `file:line`. One thread at a time may use a file. */
#pragma once

#include "base/settings/table.h"
#include "workbench/data/columns.h"

typedef enum { DATA_AUTO, DATA_JSON, DATA_CSV, DATA_LINES, DATA_TEXT } data_format;
#define DATA_FORMAT_NAMES "auto|json|csv|lines|text"

/* What the user says of a file. Starts as {0}. Its strings must outlive the file. */
typedef struct {
    data_format format;
    column_names columns;
} data_options;

extern const setting_table data_settings; /* over data_options */

typedef struct {
    size_t line;
    size_t start, length; /* in the file's text: a row is parsed when it is asked for, which spares memory */
} data_row;

typedef struct {
    char *name;
    data_options options; /* its format is never DATA_AUTO */
    const char *layout;   /* the format, for people: "JSONL", "CSV" and so on */
    size_t header_line;   /* of a table that has lines above its header; else 0 */
    json_t *names;        /* of a table's columns, as an array */
    size_t dialect;       /* of a table */
    buffer text;          /* with LF line ends */
    data_row *rows;
    size_t count, capacity;

    /* Sets, as the keys of objects, of what workbench/data/example.h has found in the rows so far. */
    json_t *shapes, *taken, *seen;
} data_file;

/* "-" is standard input, and a missing file is GESSO_NOT_FOUND. `usual` is the format of a file whose name and content
 * show none. `options` may be NULL. */
gesso_status data_file_open(const char *path, const data_options *options, data_format usual, data_file **out,
                            gesso_error *err);
/* The same for the bytes of a file that was uploaded. It takes them, and leaves the buffer empty. */
gesso_status data_file_from_bytes(const char *name, buffer *bytes, const data_options *options, data_format usual,
                                  data_file **out, gesso_error *err);
void data_file_close(data_file *file); /* accepts NULL */

/* A JSON value, an object of a table's strings, or a string of plain text. The caller owns *out. */
gesso_status data_file_row(const data_file *file, size_t index, json_t **out, gesso_error *err);
/* Puts "<file>:<line>: " before the message in `err` if `status` is a failure, and returns `status`. */
gesso_status data_file_blame(const data_file *file, size_t index, gesso_status status, gesso_error *err);
/* Appends a line for people: the rows, their format and shape, and the columns that were taken and left. */
void data_file_describe(const data_file *file, buffer *out);

/* Refuses a row, with a message that need not say where it is. It may change the row. */
typedef gesso_status row_check(json_t *row, void *context, gesso_error *err);
/* All of a file's rows, which must be objects, as an array that the caller owns. `check` may be NULL. */
gesso_status data_read_objects(const char *path, row_check *check, void *context, json_t **out, gesso_error *err);

/* Makes a file's bytes plain UTF-8 with LF line ends, or says what they are instead. */
gesso_status data_decode(buffer *bytes, const char *name, gesso_error *err);
/* Finds the folder's data file with one of these names, which have no extension and end with NULL. Case does not
 * matter. `out` is empty if there is none, and two are an error. */
gesso_status data_find(const char *folder, const char *const *stems, char *out, gesso_error *err);
