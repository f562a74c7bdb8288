/* Finds where each row of JSONL, or of a JSON array, lies. Rows are parsed only when they are asked for, so a file
 * takes little more memory than its size, and an error names its row's line. */
#include <string.h>

#include "workbench/data/formats.h"

typedef struct {
    const char *at;
    size_t line;
} cursor;

static void move_to(cursor *c, const char *to) {
    for (; c->at < to; c->at++) c->line += *c->at == '\n';
}

static const char *after_space(const char *at) { return at + strspn(at, " \t\n"); }

/* The end of the value that starts here, judged by its quotes and brackets alone; NULL if it is never closed. */
static const char *value_end(const char *at) {
    if (!*at || !strchr("\"[{", *at)) return at + strcspn(at, ",] \t\n");
    size_t depth = 0;
    do {
        if (*at == '"')
            for (at++; *at && *at != '"';) at += *at == '\\' && at[1] ? 2 : 1;
        if (!*at) return NULL;
        depth += *at == '[' || *at == '{';
        depth -= *at == ']' || *at == '}';
        at++;
    } while (depth);
    return at;
}

bool json_rows_recognized(const data_file *f) {
    const char *start = after_space(f->text.data);
    if (*start != '{' && *start != '[') return false;
    /* JSON that is cut short or broken must get its error, and not pass for prose. */
    const char *inner = after_space(start + 1);
    if (*start == '[' && *inner == '{') inner = after_space(inner + 1);
    const char *end = *inner == '"' ? value_end(inner) : NULL;
    return end && *after_space(end) && strchr(":,]", *after_space(end));
}

static gesso_status add_row(data_file *f, cursor *c, const char *end, gesso_error *err) {
    const data_row row = {.line = c->line, .start = (size_t)(c->at - f->text.data), .length = (size_t)(end - c->at)};
    move_to(c, after_space(end));
    return data_file_add(f, row, err);
}

/* For the parser's account of what is wrong. */
static gesso_status refuse(const data_file *f, gesso_error *err) {
    json_t *whole = NULL;
    TRY(json_parse(f->text.data, f->text.length, f->name, &whole, err));
    json_decref(whole);
    return error_set(err, GESSO_INVALID, "%s is not a JSON array", f->name);
}

static gesso_status split_array(data_file *f, cursor c, gesso_error *err) {
    f->layout = "a JSON array";
    move_to(&c, after_space(c.at + 1));
    while (*c.at != ']') {
        const char *end = value_end(c.at);
        if (!end || end == c.at) return refuse(f, err);
        TRY(add_row(f, &c, end, err));
        if (*c.at != ',' && *c.at != ']') return refuse(f, err);
        if (*c.at == ',') move_to(&c, after_space(c.at + 1));
    }
    return GESSO_OK;
}

gesso_status json_rows_split(data_file *f, gesso_error *err) {
    cursor c = {f->text.data, 1};
    move_to(&c, after_space(c.at));
    const char *first_end = value_end(c.at);
    const bool alone = first_end && !*after_space(first_end);
    if (*c.at == '[' && (alone || !first_end)) return split_array(f, c, err);
    f->layout = "JSONL";
    while (*c.at) {
        /* A row ends with its line, so that a broken one spoils no other, unless it is indented, as jq prints it. */
        const char *end = alone || strncmp(c.at, "{\n", 2) == 0 ? value_end(c.at) : NULL;
        TRY(add_row(f, &c, end ? end : c.at + strcspn(c.at, "\n"), err));
    }
    return GESSO_OK;
}
