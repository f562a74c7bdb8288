/* gesso template: renders a chat template over the JSON on standard input, and prints exactly the result. */
#include <fnmatch.h>

#include "apps/cli/command.h"
#include "apps/cli/input.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "base/gguf.h"
#include "text/chat_template.h"

typedef struct {
    const char *file;
    bool json;
} template_options;

static const setting rows[] = {
    {"chat-template", SETTING_TEXT, offsetof(template_options, file), "FILE",
     "use this template with MODEL's special tokens"},
    {"json", SETTING_BOOL, offsetof(template_options, json), NULL, "print one JSON object"},
};
static const setting_table template_flags = SETTING_TABLE("Flags", rows);

static bool names_a_file(const char *operand) {
    return !path_is_folder(operand) && !gguf_is_file(operand) &&
           (path_exists(operand) || fnmatch("*.jinja", operand, 0) == 0);
}

static gesso_status check(const arguments *args, gesso_error *err) {
    if (!names_a_file(args->operands[0]) || !flag_was_given(args, "chat-template")) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "--chat-template goes with a MODEL, not with another template");
}

static gesso_status load(const char *operand, const char *file, chat_template **out, gesso_error *err) {
    if (names_a_file(operand)) return chat_template_load(NULL, operand, out, err);
    char folder[PATH_MAX];
    TRY(model_find(operand, HUB_TOKENIZER, folder, err));
    return chat_template_load(folder, file, out, err);
}

static gesso_status run(const arguments *args, gesso_error *err) {
    template_options options = {0};
    flags_apply(args, &template_flags, &options);
    chat_template *template = NULL;
    json_t *variables = NULL;
    buffer text = {0};
    gesso_status status = load(args->operands[0], options.file, &template, err);
    if (status == GESSO_OK) status = input_read_chat("-", &variables, err);
    if (status == GESSO_OK) status = chat_template_render(template, variables, &text, err);
    if (status == GESSO_OK && options.json)
        status = print_json(json_pack("{ss%}", "text", buffer_text(&text), text.length), err);
    if (status == GESSO_OK && !options.json) print_text(text.data, text.length);
    buffer_free(&text);
    json_decref(variables);
    chat_template_free(template);
    return status;
}

const command command_template = {
    .name = "template",
    .operands = "MODEL|FILE.jinja",
    .summary = "render a chat template over the JSON on standard input",
    .least_operands = 1,
    .most_operands = 1,
    .tables = {&template_flags},
    .check = check,
    .run = run,
};
