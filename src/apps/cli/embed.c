/* gesso embed: a vector for each text, as /v1/embeddings gives it. */
#include <stdlib.h>

#include "apps/cli/command.h"
#include "apps/cli/input.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "apps/cli/progress.h"
#include "apps/server/protocols/embeddings.h"
#include "workbench/data/example.h"

typedef struct {
    const char *const *texts;
    size_t text_count;
    const char *input, *instruction;
    size_t dimensions;
    enum { AS_FLOATS, AS_BASE64 } encoding_format;
    bool json;
} embed_options;

#define OPTION(member) offsetof(embed_options, member)
static const setting rows[] = {
    {"text", SETTING_TEXTS, OPTION(texts), "TEXT", "a text to embed (repeatable)"},
    {"input", SETTING_TEXT, OPTION(input), "FILE", "a data file with a text in each row or line"},
    {"instruction", SETTING_TEXT, OPTION(instruction), "TEXT", "what the queries are for; documents take none"},
    {"dimensions", SETTING_INT, OPTION(dimensions), "N", "keep this many values of each vector"},
    {"encoding-format", SETTING_ENUM, OPTION(encoding_format), "float|base64", "of the vectors in --json"},
    {"json", SETTING_BOOL, OPTION(json), NULL, "print the reply of /v1/embeddings, not an array on each line"},
};
static const setting_table embed_flags = SETTING_TABLE("Texts (without --text or --input, standard input)", rows);

static gesso_status check(const arguments *args, gesso_error *err) {
    if (flag_was_given(args, "text") && flag_was_given(args, "input"))
        return error_set(err, GESSO_INVALID, "give --text or --input, not both");
    if (flag_was_given(args, "encoding-format") && !flag_was_given(args, "json"))
        return error_set(err, GESSO_INVALID, "--encoding-format needs --json");
    return GESSO_OK;
}

/* The texts of a file. */
typedef struct {
    buffer bytes; /* one after another */
    size_t *lengths;
    size_t count, capacity;
    const char **starts;
} text_list;

static gesso_status add_text(text_list *list, const char *text, size_t length, gesso_error *err) {
    buffer_append(&list->bytes, text, length);
    if (list->bytes.failed || !ARRAY_RESERVE(list->lengths, list->capacity, list->count + 1))
        return error_no_memory(err);
    list->lengths[list->count++] = length;
    return GESSO_OK;
}

static gesso_status add_rows(data_file *file, text_list *list, gesso_error *err) {
    for (size_t i = 0; i < file->count; i++) {
        json_t *text = NULL;
        TRY(example_read_text(file, i, &text, err));
        const gesso_status status = add_text(list, json_string_value(text), json_string_length(text), err);
        json_decref(text);
        TRY(status);
    }
    return GESSO_OK;
}

static gesso_status read_texts(const char *path, data_options options, text_list *list, gesso_error *err) {
    data_file *file = NULL;
    TRY(data_file_open(path, &options, DATA_LINES, &file, err));
    const gesso_status status = add_rows(file, list, err);
    if (status == GESSO_OK && list->count) note_data(file);
    data_file_close(file);
    TRY(status);
    if (!list->count) return error_set(err, GESSO_INVALID, "%s holds no text to embed", input_name(path));
    if (!(list->starts = (const char **)calloc(list->count, sizeof *list->starts))) return error_no_memory(err);
    for (size_t i = 0, at = 0; i < list->count; at += list->lengths[i++])
        list->starts[i] = buffer_text(&list->bytes) + at;
    return GESSO_OK;
}

static bool show_progress(void *bar, size_t done, size_t total) {
    progress_show(bar, (double)done, (double)total);
    return true;
}

static gesso_status print_vectors(const gesso_embeddings *e, const char *model, const embed_options *o,
                                  gesso_error *err) {
    buffer line = {0};
    for (size_t i = 0; i < (o->json ? 1 : e->count) && !line.failed; i++) {
        buffer_truncate(&line, 0);
        if (o->json)
            embeddings_append_json(e, model, o->encoding_format == AS_BASE64, &line);
        else
            embedding_append_array(e->vectors + i * e->dimensions, e->dimensions, &line);
        buffer_append_byte(&line, '\n');
        if (!line.failed) print_text(line.data, line.length);
    }
    const gesso_status status = line.failed ? error_no_memory(err) : GESSO_OK;
    buffer_free(&line);
    return status;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    embed_options o = {.input = "-"};
    flags_apply(args, &embed_flags, &o);
    text_list list = {0};
    gesso_model *model = NULL;
    gesso_embeddings *vectors = NULL;

    gesso_status status = o.texts ? GESSO_OK : read_texts(o.input, data_options_from(args), &list, err);
    if (status == GESSO_OK) status = model_open_named(args->operands[0], args, &model, err);
    if (status == GESSO_OK) {
        progress_bar bar = {.unit = "texts"};
        const gesso_embed_options wanted =
            GESSO_EMBED_OPTIONS(.texts = o.texts ? o.texts : list.starts,
                                .text_count = o.texts ? o.text_count : list.count, .text_lengths = list.lengths,
                                .instruction = o.instruction, .dimensions = o.dimensions,
                                .progress = {show_progress, &bar});
        status = gesso_embed(model, &wanted, &vectors, err);
        progress_erase(&bar);
    }
    if (status == GESSO_OK) status = print_vectors(vectors, args->operands[0], &o, err);
    gesso_free(vectors);
    gesso_model_close(model);
    buffer_free(&list.bytes);
    free(list.lengths);
    free((void *)list.starts);
    return status;
}

const command command_embed = {
    .name = "embed",
    .operands = "MODEL",
    .summary = "turn texts into vectors",
    .least_operands = 1,
    .most_operands = 1,
    .tables = {&embed_flags, &data_settings, &model_settings},
    .check = check,
    .run = run,
};
