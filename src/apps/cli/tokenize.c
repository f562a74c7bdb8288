/* gesso tokenize: text to ids, and back. It reads only the tokenizer, so it needs no weights. */
#include <stdlib.h>

#include "apps/cli/command.h"
#include "apps/cli/input.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "base/file.h"
#include "text/tokenizer.h"

typedef struct {
    bool decode, no_special, json;
} tokenize_options;

static const setting rows[] = {
    {"decode", SETTING_BOOL, offsetof(tokenize_options, decode), NULL, "turn a JSON array of ids into text"},
    {"no-special", SETTING_BOOL, offsetof(tokenize_options, no_special), NULL,
     "add no BOS or other token around the text"},
    {"json", SETTING_BOOL, offsetof(tokenize_options, json), NULL, "print one JSON object"},
};
static const setting_table tokenize_flags = SETTING_TABLE("Flags", rows);

/* Prints without a JSON tree, which would take longer to build than the ids did. */
static void print_ids(const token_list *tokens, bool as_object) {
    fputs(as_object ? "{\"ids\": [" : "[", stdout);
    for (size_t i = 0; i < tokens->count; i++) printf(i ? ", %d" : "%d", tokens->ids[i]);
    puts(as_object ? "]}" : "]");
}

static gesso_status encode(const tokenizer *t, const tokenize_options *options, gesso_error *err) {
    buffer text = {0};
    token_list tokens = {0};
    gesso_status status = input_read_bytes("-", &text, err);
    if (status == GESSO_OK) status = text_decode(&text, input_name("-"), err); /* NUL has a token too */
    if (status == GESSO_OK) status = tokenizer_encode(t, text.data, text.length, !options->no_special, &tokens, err);
    if (status == GESSO_OK) print_ids(&tokens, options->json);
    free(tokens.ids);
    buffer_free(&text);
    return status;
}

/* Takes either form of print_ids. */
static gesso_status ids_from_json(const json_t *given, token_list *out, gesso_error *err) {
    const json_t *array = json_is_object(given) ? json_member(given, "ids") : given;
    if (!json_is_array(array)) return error_set(err, GESSO_INVALID, "standard input must hold a JSON array of ids");
    if (!ARRAY_RESERVE(out->ids, out->capacity, json_array_size(array))) return error_no_memory(err);
    for (; out->count < json_array_size(array); out->count++) {
        const json_t *item = json_array_get(array, out->count);
        const json_int_t id = json_is_integer(item) ? json_integer_value(item) : -1;
        if (id < 0 || id > INT32_MAX)
            return error_set(err, GESSO_INVALID, "item %zu of standard input is not a token id", out->count + 1);
        out->ids[out->count] = (int32_t)id;
    }
    return GESSO_OK;
}

static gesso_status decode(const tokenizer *t, const tokenize_options *options, gesso_error *err) {
    json_t *given = NULL;
    token_list tokens = {0};
    buffer text = {0};
    gesso_status status = input_read_json("-", &given, err);
    if (status == GESSO_OK) status = ids_from_json(given, &tokens, err);
    if (status == GESSO_OK) status = tokenizer_decode(t, tokens.ids, tokens.count, &text, err);
    if (status == GESSO_OK && options->json)
        status = print_json(json_pack("{ss%}", "text", text.data, text.length), err);
    if (status == GESSO_OK && !options->json) print_text(text.data, text.length);
    buffer_free(&text);
    free(tokens.ids);
    json_decref(given);
    return status;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    tokenize_options options = {0};
    flags_apply(args, &tokenize_flags, &options);
    char folder[PATH_MAX];
    tokenizer *t = NULL;
    TRY(model_find(args->operands[0], HUB_TOKENIZER, folder, err));
    TRY(tokenizer_open(folder, &t, err));
    const gesso_status status = options.decode ? decode(t, &options, err) : encode(t, &options, err);
    tokenizer_close(t);
    return status;
}

const command command_tokenize = {
    .name = "tokenize",
    .operands = "MODEL",
    .summary = "turn standard input into token ids, or ids into text",
    .least_operands = 1,
    .most_operands = 1,
    .tables = {&tokenize_flags},
    .run = run,
};
