#include "base/data_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "base/utf8.h"

enum { END = -1, HALF_UNIT = -2 };

typedef enum { UTF8, UTF16_LITTLE, UTF16_BIG } encoding;

struct data_file {
    int descriptor;
    char *name;
    encoding encoding;
    size_t line_number;
    buffer line;
    int read_error;     /* an errno */
    off_t chunk_offset; /* in the file */
    size_t at, filled;
    unsigned char chunk[1 << 14];
};

/* ---- Code units ---- */

/* Whether `count` more bytes are in the chunk, after reading for them if need be. */
static bool have_bytes(data_file *f, size_t count) {
    while (f->filled - f->at < count && !f->read_error) {
        memmove(f->chunk, f->chunk + f->at, f->filled - f->at);
        f->chunk_offset += (off_t)f->at;
        f->filled -= f->at;
        f->at = 0;
        const ssize_t got = read(f->descriptor, f->chunk + f->filled, sizeof f->chunk - f->filled);
        if (got == 0) break;
        if (got > 0) f->filled += (size_t)got;
        if (got < 0 && errno != EINTR) f->read_error = errno;
    }
    return f->filled - f->at >= count;
}

static size_t unit_bytes(const data_file *f) { return f->encoding == UTF8 ? 1 : 2; }

static int32_t peek_unit(data_file *f) {
    if (!have_bytes(f, unit_bytes(f))) return f->at < f->filled ? HALF_UNIT : END;
    const unsigned char *b = f->chunk + f->at;
    return f->encoding == UTF8 ? b[0] : f->encoding == UTF16_BIG ? b[0] << 8 | b[1] : b[1] << 8 | b[0];
}

static int32_t take_unit(data_file *f) {
    const int32_t unit = peek_unit(f);
    f->at = unit < 0 ? f->filled : f->at + unit_bytes(f);
    return unit;
}

/* Without a mark, UTF-16 shows in the zero beside a first character that is ASCII, as it is in all JSON. */
static encoding guess_encoding(data_file *f) {
    if (!have_bytes(f, 2)) return UTF8;
    const unsigned char first = f->chunk[0], second = f->chunk[1];
    if ((first == 0xFF && second == 0xFE) || (first && !second)) return UTF16_LITTLE;
    if ((first == 0xFE && second == 0xFF) || (!first && second)) return UTF16_BIG;
    return UTF8;
}

/* Appends the UTF-16 character that starts with `unit`; false if it is broken. */
static bool append_utf16(data_file *f, int32_t unit) {
    if (unit >= 0xD800 && unit < 0xDC00) {
        const int32_t low = take_unit(f);
        if (low < 0xDC00 || low > 0xDFFF) return false;
        unit = 0x10000 + ((unit - 0xD800) << 10) + (low - 0xDC00);
    } else if (unit == HALF_UNIT || (unit >= 0xDC00 && unit <= 0xDFFF)) {
        return false;
    }
    utf8_append(&f->line, unit);
    return true;
}

/* ---- Lines ---- */

gesso_status data_file_open(const char *path, data_file **out, gesso_error *err) {
    *out = NULL;
    const bool standard_input = strcmp(path, "-") == 0;
    const char *name = standard_input ? "standard input" : path;
    if (!standard_input && path_is_folder(path))
        return error_set(err, GESSO_INVALID, "%s is a folder; name a file", path);
    const int descriptor = standard_input ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return error_from_errno(err, "open", name);
    data_file *f = calloc(1, sizeof *f);
    if (!f || !(f->name = strdup(name))) {
        close(descriptor);
        free(f);
        return error_no_memory(err);
    }
    f->descriptor = descriptor;
    f->encoding = guess_encoding(f);
    *out = f;
    return GESSO_OK;
}

void data_file_close(data_file *f) {
    if (!f) return;
    close(f->descriptor);
    buffer_free(&f->line);
    free(f->name);
    free(f);
}

gesso_status data_file_blame(const data_file *f, gesso_status status, gesso_error *err) {
    if (status != GESSO_OK) error_prefix(err, "%s:%zu", f->name, f->line_number);
    return status;
}

gesso_status data_file_line(data_file *f, data_line *out, gesso_error *err) {
    *out = (data_line){0};
    buffer_truncate(&f->line, 0);
    bool well_formed = true;
    int32_t unit = END;
    while (well_formed && (unit = take_unit(f)) != END && unit != '\n' && unit != '\r') {
        if (f->encoding == UTF8)
            buffer_append_byte(&f->line, (char)unit);
        else
            well_formed = append_utf16(f, unit);
        well_formed = well_formed && unit != 0;
    }
    if (unit == '\r' && peek_unit(f) == '\n') take_unit(f);
    if (f->read_error) {
        errno = f->read_error;
        return error_from_errno(err, "read", f->name);
    }
    if (!buffer_reserve(&f->line, 0)) return error_no_memory(err);

    /* Any line may have a mark, since joining files leaves theirs in place. */
    const size_t mark = strncmp(f->line.data, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    if (well_formed && unit == END && f->line.length == mark) return GESSO_OK;
    f->line_number++;
    if (!well_formed || !utf8_is_valid(f->line.data, f->line.length))
        return data_file_blame(f, error_set(err, GESSO_INVALID, "not UTF-8 or UTF-16 text; save the file as UTF-8"),
                               err);
    *out = (data_line){f->line.data + mark, f->line.length - mark, unit != END};
    return GESSO_OK;
}

gesso_status data_file_filled_line(data_file *f, data_line *out, gesso_error *err) {
    do TRY(data_file_line(f, out, err));
    while (out->text && strspn(out->text, " \t") == out->length);
    return GESSO_OK;
}

data_place data_file_tell(const data_file *f) { return (data_place){f->chunk_offset + (off_t)f->at, f->line_number}; }

gesso_status data_file_seek(data_file *f, data_place place, gesso_error *err) {
    if (lseek(f->descriptor, place.offset, SEEK_SET) < 0) return error_from_errno(err, "go back in", f->name);
    f->chunk_offset = place.offset;
    f->at = f->filled = 0;
    f->line_number = place.lines_before;
    return GESSO_OK;
}

/* ---- JSONL ---- */

bool path_is_jsonl(const char *path) {
    const char *dot = strrchr(path, '.');
    return dot && (!strcasecmp(dot, ".jsonl") || !strcasecmp(dot, ".ndjson"));
}

gesso_status data_file_object(data_file *f, json_t **out, gesso_error *err) {
    *out = NULL;
    data_line line;
    TRY(data_file_filled_line(f, &line, err));
    if (!line.text) return GESSO_OK;
    TRY(json_parse_at(line.text, line.length, f->name, f->line_number, out, err));
    if (json_is_object(*out)) return GESSO_OK;
    json_decref(*out);
    *out = NULL;
    return data_file_blame(f, error_set(err, GESSO_INVALID, "each line must hold one JSON object"), err);
}

gesso_status data_file_text_member(data_file *f, json_t **out, gesso_error *err) {
    json_t *row = *out = NULL;
    TRY(data_file_object(f, &row, err));
    if (!row) return GESSO_OK;
    if (json_is_string(json_member(row, "text"))) *out = json_incref(json_member(row, "text"));
    json_decref(row);
    if (*out) return GESSO_OK;
    return data_file_blame(f, error_set(err, GESSO_INVALID, "each line needs a string called \"text\""), err);
}

static gesso_status read_rows(data_file *f, row_check *check, void *context, json_t *rows, gesso_error *err) {
    for (;;) {
        json_t *row = NULL;
        TRY(data_file_object(f, &row, err));
        if (!row) return GESSO_OK;
        if (json_array_append_new(rows, row) != 0) return error_no_memory(err);
        if (check) TRY(data_file_blame(f, check(row, context, err), err));
    }
}

gesso_status jsonl_read(const char *path, row_check *check, void *context, json_t **out, gesso_error *err) {
    *out = NULL;
    data_file *f = NULL;
    gesso_status status = data_file_open(path, &f, err);
    if (!f) return status;
    json_t *rows = json_array();
    status = rows ? read_rows(f, check, context, rows, err) : error_no_memory(err);
    data_file_close(f);
    if (status == GESSO_OK)
        *out = rows;
    else
        json_decref(rows);
    return status;
}
