#include "workbench/data/file.h"

#include <stdlib.h>
#include <strings.h>

#include "base/folder.h"
#include "base/size.h"
#include "base/text.h"
#include "workbench/data/formats.h"

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

/* ---- Names ---- */

static const struct {
    const char *ending;
    data_format format;
} extensions[] = {{".jsonl", DATA_JSON}, {".ndjson", DATA_JSON}, {".json", DATA_JSON},   {".csv", DATA_CSV},
                  {".tsv", DATA_CSV},    {".txt", DATA_AUTO},    {".parquet", DATA_AUTO}};

/* COUNT(extensions) if it has none of them. */
static size_t extension_of(const char *name) {
    const char *dot = strrchr(name, '.');
    size_t i = 0;
    while (i < COUNT(extensions) && !(dot && strcasecmp(dot, extensions[i].ending) == 0)) i++;
    return i;
}

static bool has_stem(const char *name, const char *const *stems) {
    const size_t extension = extension_of(name);
    if (extension == COUNT(extensions)) return false;
    const size_t length = strlen(name) - strlen(extensions[extension].ending);
    for (; *stems; stems++)
        if (strlen(*stems) == length && strncasecmp(name, *stems, length) == 0) return true;
    return false;
}

/* A folder often keeps the file that its JSONL was made from, so the earlier extension wins. */
gesso_status data_find(const char *folder, const char *const *stems, char *out, gesso_error *err) {
    *out = '\0';
    name_list entries = {0};
    gesso_status status = folder_list(folder, &entries, err);
    const char *best = NULL, *rival = NULL;
    for (size_t i = 0; i < entries.count; i++) {
        const char *name = entries.names[i];
        if (!has_stem(name, stems) || (best && extension_of(name) > extension_of(best))) continue;
        rival = best && extension_of(name) == extension_of(best) ? best : NULL;
        best = name;
    }
    if (status == GESSO_OK && rival)
        status = error_set(err, GESSO_INVALID, "%s has both %s and %s; keep one", folder, rival, best);
    if (status == GESSO_OK && best) status = path_join(out, folder, best, err);
    name_list_free(&entries);
    return status;
}

/* ---- Text ---- */

static gesso_status refuse_containers(const buffer *bytes, const char *name, gesso_error *err) {
    const char *start = buffer_text(bytes);
    if (bytes->length >= 8 && text_starts_with(start, "PAR1") && strcmp(start + bytes->length - 4, "PAR1") == 0)
        return error_set(err, GESSO_UNSUPPORTED,
                         "%s is Parquet; convert it with: python -c \"import pandas; "
                         "pandas.read_parquet('IN').to_json('OUT.jsonl', orient='records', lines=True)\"",
                         name);
    if (text_starts_with(start, "PK\3\4"))
        return error_set(err, GESSO_UNSUPPORTED, "%s is a workbook or a zip archive; save it as CSV UTF-8", name);
    if (text_starts_with(start, "\x1F\x8B"))
        return error_set(err, GESSO_UNSUPPORTED, "%s is compressed; unpack it with gunzip", name);
    return GESSO_OK;
}

gesso_status data_decode(buffer *bytes, const char *name, gesso_error *err) {
    if (!buffer_reserve(bytes, 0)) return error_no_memory(err);
    TRY(refuse_containers(bytes, name, err));
    TRY(text_from_saved(bytes, name, err));
    char *to = bytes->data;
    for (const char *at = bytes->data; *at; at++) {
        /* Files that were joined keep their marks. */
        if (to > bytes->data && to[-1] == '\n' && text_starts_with(at, BYTE_ORDER_MARK))
            at += strlen(BYTE_ORDER_MARK) - 1;
        else if (*at != '\r')
            *to++ = *at;
        else if (at[1] != '\n')
            *to++ = '\n';
    }
    buffer_truncate(bytes, (size_t)(to - bytes->data));
    return GESSO_OK;
}

/* ---- Rows ---- */

gesso_status data_file_add(data_file *f, data_row row, gesso_error *err) {
    if (!ARRAY_RESERVE(f->rows, f->capacity, f->count + 1)) return error_no_memory(err);
    f->rows[f->count++] = row;
    return GESSO_OK;
}

/* A blank line is a row too, so that row n is line n. Those at the end are dropped. */
static gesso_status split_lines(data_file *f, gesso_error *err) {
    f->layout = "plain text, a row on each line";
    size_t filled = 0;
    for (size_t start = 0, length; start < f->text.length; start += length + 1) {
        length = strcspn(f->text.data + start, "\n");
        const bool blank = strspn(f->text.data + start, " \t") == length;
        TRY(data_file_add(f, (data_row){.line = f->count + 1, .start = start, .length = blank ? 0 : length}, err));
        if (!blank) filled = f->count;
    }
    f->count = filled;
    return GESSO_OK;
}

/* However it was saved, the text ends in one newline. */
static gesso_status take_whole(data_file *f, gesso_error *err) {
    f->layout = "plain text, taken whole";
    size_t length = f->text.length;
    while (length && f->text.data[length - 1] == '\n') length--;
    if (!length) return GESSO_OK;
    buffer_truncate(&f->text, length);
    buffer_append_byte(&f->text, '\n');
    return f->text.failed ? error_no_memory(err) : data_file_add(f, (data_row){.line = 1, .length = length + 1}, err);
}

static data_format format_of(const data_file *f, data_format usual) {
    const size_t extension = extension_of(f->name);
    if (extension < COUNT(extensions) && extensions[extension].format) return extensions[extension].format;
    return json_rows_recognized(f) ? DATA_JSON : table_recognized(f) ? DATA_CSV : usual;
}

static gesso_status split(data_file *f, data_format usual, gesso_error *err) {
    TRY(data_decode(&f->text, f->name, err));
    if (!f->options.format) f->options.format = format_of(f, usual);
    if (f->options.format == DATA_JSON) return json_rows_split(f, err);
    if (f->options.format == DATA_CSV) return table_split(f, err);
    return f->options.format == DATA_LINES ? split_lines(f, err) : take_whole(f, err);
}

gesso_status data_file_from_bytes(const char *name, buffer *bytes, const data_options *options, data_format usual,
                                  data_file **out, gesso_error *err) {
    data_file *f = *out = malloc(sizeof *f);
    if (!f) {
        buffer_free(bytes);
        return error_no_memory(err);
    }
    *f = (data_file){.name = strdup(name),
                     .options = options ? *options : (data_options){0},
                     .text = *bytes,
                     .shapes = json_object(),
                     .taken = json_object(),
                     .seen = json_object()};
    *bytes = (buffer){0};
    const gesso_status status =
        f->name && f->shapes && f->taken && f->seen ? split(f, usual, err) : error_no_memory(err);
    if (status == GESSO_OK) return GESSO_OK;
    data_file_close(f);
    *out = NULL;
    return status;
}

gesso_status data_file_open(const char *path, const data_options *options, data_format usual, data_file **out,
                            gesso_error *err) {
    *out = NULL;
    const bool piped = strcmp(path, "-") == 0;
    const char *name = piped ? "standard input" : path;
    if (!piped && path_is_folder(path)) return error_set(err, GESSO_INVALID, "%s is a folder; name a file", path);
    buffer bytes = {0};
    const gesso_status status = piped ? stream_read(stdin, name, &bytes, err) : file_read(path, &bytes, err);
    if (status == GESSO_OK) return data_file_from_bytes(name, &bytes, options, usual, out, err);
    buffer_free(&bytes);
    return status;
}

void data_file_close(data_file *f) {
    if (!f) return;
    json_decref(f->names);
    free(f->rows);
    buffer_free(&f->text);
    json_decref(f->shapes);
    json_decref(f->taken);
    json_decref(f->seen);
    free(f->name);
    free(f);
}

gesso_status data_file_row(const data_file *f, size_t index, json_t **out, gesso_error *err) {
    const data_row *row = &f->rows[index];
    const char *text = f->text.data + row->start;
    if (f->options.format == DATA_JSON) return json_parse_at(text, row->length, f->name, row->line, out, err);
    if (f->options.format == DATA_CSV) return table_row(f, row, out, err);
    return json_give(json_stringn(text, row->length), out, err);
}

gesso_status data_file_blame(const data_file *f, size_t index, gesso_status status, gesso_error *err) {
    if (status == GESSO_OK) return GESSO_OK;
    const size_t line = f->rows[index].line;
    const bool shares_line =
        (index && f->rows[index - 1].line == line) || (index + 1 < f->count && f->rows[index + 1].line == line);
    if (shares_line) error_prefix(err, "row %zu", index + 1);
    error_prefix(err, "%s:%zu", f->name, line);
    return status;
}

void data_file_describe(const data_file *f, buffer *out) {
    buffer_printf(out, "read %s: %zu row%s of %s", f->name, f->count, f->count == 1 ? "" : "s", f->layout);
    if (f->header_line) buffer_printf(out, " with its header on line %zu", f->header_line);
    const char *key, *joint = ", as ";
    const json_t *value;
    json_object_foreach (f->shapes, key, value) {
        buffer_printf(out, "%s%s", joint, key);
        joint = " and as ";
    }
    json_t *left = json_copy(f->seen);
    json_object_foreach (f->taken, key, value) json_object_del(left, key);
    if (json_object_size(f->taken)) buffer_printf(out, "; took %s", columns_of(f->taken).text);
    if (json_object_size(left)) buffer_printf(out, "; left %s", columns_of(left).text);
    json_decref(left);
}

static gesso_status add_object(const data_file *f, size_t index, row_check *check, void *context, json_t *rows,
                               gesso_error *err) {
    json_t *row = NULL;
    TRY(data_file_row(f, index, &row, err));
    if (json_array_append_new(rows, row) != 0) return error_no_memory(err);
    if (!json_is_object(row))
        return data_file_blame(f, index, error_set(err, GESSO_INVALID, "each row must be a JSON object"), err);
    return check ? data_file_blame(f, index, check(row, context, err), err) : GESSO_OK;
}

gesso_status data_read_objects(const char *path, row_check *check, void *context, json_t **out, gesso_error *err) {
    *out = NULL;
    data_file *f = NULL;
    TRY(data_file_open(path, NULL, DATA_JSON, &f, err));
    gesso_status status = json_give(json_array(), out, err);
    for (size_t i = 0; status == GESSO_OK && i < f->count; i++) status = add_object(f, i, check, context, *out, err);
    data_file_close(f);
    return json_keep_if_ok(status, out);
}
