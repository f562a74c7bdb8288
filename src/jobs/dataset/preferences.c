/* Preference pairs from RFC 4180 CSV, as spreadsheets save it: with any of the usual separators, columns in any order
 * and case, and perhaps a title above the header. */
#include <string.h>
#include <strings.h>

#include "base/size.h"
#include "jobs/dataset/template.h"

static const char *const columns[] = {"prompt", "chosen", "rejected"};
enum { COLUMNS = COUNT(columns), HEADER_LINES_MAX = 20 };

typedef struct {
    const char *rest;
    char separator;
    size_t line;
    size_t column_at[COLUMNS], width; /* from the header */
} csv;

/* Text after a closing quote is kept, as most readers keep it. */
static gesso_status read_field(csv *c, buffer *field, gesso_error *err) {
    const size_t first_line = c->line;
    while (*c->rest == ' ') c->rest++;
    bool quoted = *c->rest == '"';
    for (c->rest += quoted; *c->rest && (quoted || (*c->rest != c->separator && *c->rest != '\n')); c->rest++) {
        c->line += *c->rest == '\n';
        if (quoted && *c->rest == '"' && c->rest[1] != '"') {
            quoted = false;
            continue;
        }
        c->rest += quoted && *c->rest == '"';
        buffer_append_byte(field, *c->rest);
    }
    if (quoted) return error_set(err, GESSO_INVALID, "csv_text:%zu: a quote is never closed", first_line);
    return field->failed ? error_no_memory(err) : GESSO_OK;
}

/* Makes `fields` the next record's, trimmed. */
static gesso_status read_record(csv *c, json_t *fields, gesso_error *err) {
    json_array_clear(fields);
    buffer field = {0};
    gesso_status status = GESSO_OK;
    for (bool more = true; more && status == GESSO_OK; buffer_truncate(&field, 0)) {
        status = read_field(c, &field, err);
        if (json_array_append_new(fields, slice_json(slice_trim((slice){buffer_text(&field), field.length}))) != 0)
            status = error_no_memory(err);
        more = *c->rest == c->separator;
        c->rest += *c->rest != '\0';
    }
    c->line++;
    buffer_free(&field);
    return status;
}

static bool take_header(csv *c, const json_t *fields) {
    c->width = json_array_size(fields);
    for (size_t column = 0; column < COLUMNS; column++) {
        size_t at = 0;
        while (at < c->width && strcasecmp(json_string_value(json_array_get(fields, at)), columns[column]) != 0) at++;
        if (at == c->width) return false;
        c->column_at[column] = at;
    }
    return true;
}

static gesso_status find_header(const char *text, csv *c, json_t *fields, gesso_error *err) {
    for (const char *separator = ",;\t|"; *separator; separator++) {
        *c = (csv){.rest = text, .separator = *separator, .line = 1};
        while (*c->rest && c->line <= HEADER_LINES_MAX && read_record(c, fields, NULL) == GESSO_OK)
            if (take_header(c, fields)) return GESSO_OK;
    }
    return error_set(err, GESSO_INVALID, "csv_text has no header with the columns prompt, chosen and rejected");
}

static gesso_status take_record(dataset *d, const csv *c, size_t line, const json_t *fields, gesso_error *err) {
    bool blank = true, complete = true;
    for (size_t at = 0; at < json_array_size(fields); at++) {
        if (!json_string_length(json_array_get(fields, at))) continue;
        blank = false;
        /* The columns have shifted, so that chosen and rejected would be wrong. */
        if (at >= c->width)
            return error_set(err, GESSO_INVALID,
                             "csv_text:%zu: more fields than the header has; quote text that holds \"%c\"", line,
                             c->separator);
    }
    json_t *values[COLUMNS];
    for (size_t column = 0; column < COLUMNS; column++) {
        values[column] = json_array_get(fields, c->column_at[column]);
        complete = complete && json_string_length(values[column]);
    }
    if (!complete && !blank) dataset_skip(d, line, "prompt, chosen or rejected is empty");
    if (!complete) return GESSO_OK;
    return dataset_add(d, json_pack("{sO sO sO}", columns[0], values[0], columns[1], values[1], columns[2], values[2]),
                       err);
}

gesso_status dataset_from_preferences(dataset *d, gesso_error *err) {
    csv c = {.rest = ""};
    json_t *fields = json_array();
    gesso_status status = find_header(dataset_reader(d, "csv_text").rest, &c, fields, err);
    while (status == GESSO_OK && *c.rest) {
        const size_t line = c.line;
        status = read_record(&c, fields, err);
        if (status == GESSO_OK) status = take_record(d, &c, line, fields, err);
    }
    json_decref(fields);
    return status;
}
