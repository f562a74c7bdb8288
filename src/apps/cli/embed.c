/* gesso embed: a vector for each text, as /v1/embeddings gives it. */
#include "apps/cli/command.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "apps/cli/progress.h"
#include "apps/cli/text_list.h"
#include "apps/server/protocols/embeddings.h"

typedef struct {
    const char *const *texts;
    size_t text_count;
    const char *input, *instruction, *prompt_name;
    size_t dimensions;
    enum { AS_FLOATS, AS_BASE64 } encoding_format;
    bool truncate, json;
} embed_options;

#define OPTION(member) offsetof(embed_options, member)
static const setting rows[] = {
    {"text", SETTING_TEXTS, OPTION(texts), "TEXT", "a text to embed (repeatable)"},
    {"input", SETTING_TEXT, OPTION(input), "FILE", "a data file with a text in each row or line"},
    {"instruction", SETTING_TEXT, OPTION(instruction), "TEXT", "what the queries are for; documents take none"},
    {"prompt-name", SETTING_TEXT, OPTION(prompt_name), "NAME", "one of the checkpoint's prompts, such as query"},
    {"truncate", SETTING_BOOL, OPTION(truncate), NULL, "cut a text that is too long, and do not refuse it"},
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

    gesso_status status = o.texts ? GESSO_OK : text_list_read(o.input, data_options_from(args), &list, err);
    if (status == GESSO_OK) status = model_open_named(args->operands[0], args, &model, err);
    if (status == GESSO_OK) {
        progress_bar bar = {.unit = "texts"};
        const gesso_embed_options wanted =
            GESSO_EMBED_OPTIONS(.texts = o.texts ? o.texts : list.starts,
                                .text_count = o.texts ? o.text_count : list.count, .text_lengths = list.lengths,
                                .instruction = o.instruction, .dimensions = o.dimensions, .truncate = o.truncate,
                                .prompt_name = o.prompt_name, .progress = {progress_follow, &bar});
        status = gesso_embed(model, &wanted, &vectors, err);
        progress_erase(&bar);
    }
    if (status == GESSO_OK) status = print_vectors(vectors, args->operands[0], &o, err);
    gesso_free(vectors);
    gesso_model_close(model);
    text_list_free(&list);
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
