/* The templates whose input holds the exchanges already: Q and A blocks, and JSON lines. */
#include <ctype.h>
#include <string.h>

#include "jobs/dataset/template.h"

/* The start of the first line, from `from` on, that opens with a label such as "Q:"; or `end`. */
static const char *find_label(const char *from, const char *end, char letter) {
    for (const char *line = from; line < end; line += strcspn(line, "\n") + 1) {
        const char *first = line + strspn(line, " \t");
        if (toupper((unsigned char)*first) == letter && first[1] == ':') return first;
    }
    return end;
}

static slice after_label(const char *label, const char *end) {
    return slice_trim((slice){label + strlen("Q:"), (size_t)(end - label) - strlen("Q:")});
}

gesso_status dataset_from_qa_pairs(dataset *d, gesso_error *err) {
    reader text = dataset_reader(d, "pairs_text");
    for (slice block; read_paragraph(&text, &block);) {
        const char *end = block.text + block.length;
        const char *q = find_label(block.text, end, 'Q'), *a = find_label(q, end, 'A');
        if (a == end || !after_label(q, a).length || !after_label(a, end).length)
            dataset_skip(d, text.line, "the block lacks a \"Q:\" line, or an \"A:\" line after it");
        else
            TRY(dataset_add_messages(
                d, messages_json(NULL, slice_json(after_label(q, a)), slice_json(after_label(a, end))), err));
    }
    return GESSO_OK;
}

/* A value that is no string, such as a number, becomes its JSON. */
static json_t *content_json(json_t *value) {
    if (json_is_string(value)) return json_incref(value);
    buffer text = {0};
    append_json(&text, json_incref(value));
    json_t *content = text.failed ? NULL : json_stringn(text.data, text.length);
    buffer_free(&text);
    return content;
}

static gesso_status convert_line(dataset *d, slice line, size_t number, gesso_error *err) {
    json_t *object = NULL;
    json_parse(line.text, line.length, "", &object, NULL);
    json_t *user = json_member(object, json_string_value(json_member(d->inputs, "user_key")));
    json_t *assistant = json_member(object, json_string_value(json_member(d->inputs, "assistant_key")));
    gesso_status status = GESSO_OK;
    if (user && assistant)
        status = dataset_add_messages(d, messages_json(NULL, content_json(user), content_json(assistant)), err);
    else
        dataset_skip(d, number,
                     json_is_object(object) ? "it lacks one of the two keys" : "it is not a JSON object on one line");
    json_decref(object);
    return status;
}

gesso_status dataset_from_jsonl(dataset *d, gesso_error *err) {
    reader text = dataset_reader(d, "input_jsonl");
    for (slice line; read_line(&text, &line);)
        if (slice_trim(line).length) TRY(convert_line(d, line, text.line, err));
    return GESSO_OK;
}
