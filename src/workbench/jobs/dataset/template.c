#include "workbench/jobs/dataset/template.h"

#include <ctype.h>
#include <string.h>

enum { SKIPS_LOGGED = 20 };

slice slice_trim(slice s) {
    for (; s.length && isspace((unsigned char)*s.text); s.length--) s.text++;
    while (s.length && isspace((unsigned char)s.text[s.length - 1])) s.length--;
    return s;
}

reader dataset_reader(const dataset *d, const char *field) {
    return (reader){.rest = json_text_or_null(d->inputs, field)};
}

bool read_line(reader *r, slice *line) {
    if (!*r->rest) return false;
    *line = (slice){r->rest, strcspn(r->rest, "\n")};
    r->rest += line->length + (r->rest[line->length] == '\n');
    r->line = ++r->lines_read;
    return true;
}

bool read_paragraph(reader *r, slice *paragraph) {
    do {
        if (!read_line(r, paragraph)) return false;
    } while (!slice_trim(*paragraph).length);
    const size_t first_line = r->line;
    for (slice line; read_line(r, &line) && slice_trim(line).length;)
        paragraph->length = (size_t)(line.text + line.length - paragraph->text);
    *paragraph = slice_trim(*paragraph);
    r->line = first_line;
    return true;
}

static json_t *message_json(const char *role, json_t *content) {
    return json_pack("{ss so}", "role", role, "content", content);
}

json_t *messages_json(json_t *system, json_t *user, json_t *assistant) {
    return json_pack("[o* o o*]", message_json("system", system), message_json("user", user),
                     message_json("assistant", assistant));
}

gesso_status dataset_add(dataset *d, json_t *row, gesso_error *err) {
    buffer line = {0};
    append_json(&line, row);
    gesso_status status = line.failed ? error_no_memory(err) : GESSO_OK;
    if (status == GESSO_OK && fprintf(d->lines, "%s\n", line.data) < 0)
        status = error_from_errno(err, "write", "train.jsonl");
    buffer_free(&line);
    TRY(status);
    d->rows++;
    return *d->run->cancelled ? error_set(err, GESSO_IO, "cancelled") : GESSO_OK;
}

gesso_status dataset_add_messages(dataset *d, json_t *messages, gesso_error *err) {
    return dataset_add(d, json_pack("{so}", "messages", messages), err);
}

void dataset_skip(dataset *d, size_t line, const char *why) {
    if (++d->skipped <= SKIPS_LOGGED) job_log(d->run, "skipped at line %zu: %s", line, why);
}
