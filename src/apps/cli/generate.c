/* gesso generate: one reply. It drives the model through the public API, as any other program would. */
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "apps/cli/command.h"
#include "apps/cli/input.h"
#include "apps/cli/interrupt.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "apps/cli/pipeline.h"
#include "apps/cli/printer.h"
#include "apps/cli/terminal.h"
#include "base/utf8.h"
#include "workbench/data/messages.h"

enum { INTERRUPT_CHECK_MS = 50, SILENT_INPUT_MS = 3000 };

typedef struct {
    const char *system, *messages, *json_schema;
    const char *const *images;
    size_t image_count;
    const int32_t *prompt_ids;
    size_t prompt_id_count;
    bool raw, think, json, plain;
} generate_options;

#define OPTION(member) offsetof(generate_options, member)

static const setting rows[] = {
    {"system", SETTING_TEXT, OPTION(system), "TEXT", "a system message"},
    {"messages", SETTING_TEXT, OPTION(messages), "FILE", "a conversation as JSON, which PROMPT continues"},
    {"image", SETTING_TEXTS, OPTION(images), "FILE", "a JPEG, PNG, WebP or GIF to show before PROMPT (repeatable)"},
    {"think", SETTING_BOOL, OPTION(think), NULL, "let the model think before it answers"},
    {"json-schema", SETTING_TEXT, OPTION(json_schema), "FILE", "a JSON Schema that the answer must fit"},
    {"raw", SETTING_BOOL, OPTION(raw), NULL, "continue PROMPT as it is, with no chat template"},
    {"prompt-ids", SETTING_IDS, OPTION(prompt_ids), "IDS", "continue these tokens, such as 2,105,9"},
    {"plain", SETTING_BOOL, OPTION(plain), NULL, "in a terminal, print as if piped: no live canvas"},
    {"json", SETTING_BOOL, OPTION(json), NULL, "print one JSON object"},
};
static const setting_table generate_flags =
    SETTING_TABLE("Prompt and output (piped text goes before PROMPT, or stands for it)", rows);

static gesso_status check(const arguments *args, gesso_error *err) {
    static const char *const chat_flags[] = {"system", "messages", "image", "think"};
    const bool ids = flag_was_given(args, "prompt-ids"), raw = flag_was_given(args, "raw");
    if (ids && args->operands[1]) return error_set(err, GESSO_INVALID, "give PROMPT or --prompt-ids, not both");
    if ((flag_was_given(args, "logprobs") || flag_was_given(args, "top-logprobs")) && !flag_was_given(args, "json"))
        return error_set(err, GESSO_INVALID, "logprobs are printed only with --json");
    for (size_t i = 0; i < COUNT(chat_flags); i++)
        if ((ids || raw) && flag_was_given(args, chat_flags[i]))
            return error_set(err, GESSO_INVALID, "--%s needs the chat template, which --%s leaves out", chat_flags[i],
                             ids ? "prompt-ids" : "raw");
    return GESSO_OK;
}

/* ---- The prompt ---- */

static gesso_status check_text(const char *name, const char *text, size_t length, gesso_error *err) {
    const size_t valid = utf8_valid_prefix(text, size_min(length, strlen(text)));
    if (valid == length) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "%s is not UTF-8 text: byte %zu is 0x%02X", name, valid,
                     (unsigned char)text[valid]);
}

/* How lines end, and that the last one does, belongs to the file and not to the message. */
static void unify_line_ends(buffer *text) {
    size_t kept = 0;
    for (size_t i = 0; i < text->length; i++)
        if (text->data[i] != '\r' || text->data[i + 1] != '\n') text->data[kept++] = text->data[i];
    while (kept && text->data[kept - 1] == '\n') kept--;
    buffer_truncate(text, kept);
}

static bool names_standard_input(const char *path) {
    return path && (!strcmp(path, "-") || !strcmp(path, "/dev/stdin"));
}

/* Whether standard input is a file or a pipe that no flag has taken. */
static bool may_have_piped_text(const generate_options *options) {
    bool taken = names_standard_input(options->messages) || names_standard_input(options->json_schema);
    for (size_t i = 0; i < options->image_count; i++) taken |= names_standard_input(options->images[i]);
    const int mode = fcntl(STDIN_FILENO, F_GETFL);
    return !taken && mode >= 0 && (mode & O_ACCMODE) != O_WRONLY && !isatty(STDIN_FILENO);
}

/* A pipeline's earlier command may take any time. Whoever started gesso, and holds the pipe itself, sends at once. */
static bool input_is_coming(void) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    if (poll(&input, 1, SILENT_INPUT_MS) != 0) return true;
    if (pipeline_has_writer()) {
        note("waiting for standard input");
        return true;
    }
    if (poll(&input, 1, 0) != 0) return true; /* the writer has just finished */
    note("standard input is open but silent, so PROMPT alone is answered; </dev/null saves this wait");
    return false;
}

static gesso_status check_no_input_came(gesso_error *err) {
    int bytes = 0;
    if (ioctl(STDIN_FILENO, FIONREAD, &bytes) != 0 || !bytes) return GESSO_OK;
    return error_set(err, GESSO_IO,
                     "standard input came too late, and the reply lacks it; send the whole prompt there, with - as "
                     "PROMPT, and gesso waits for it");
}

/* Piped text comes before PROMPT, where a question about a document works best. */
static gesso_status read_prompt(const char *operand, const generate_options *options, buffer *out, bool *input_silent,
                                gesso_error *err) {
    const bool given = operand && strcmp(operand, "-") != 0, piped = given && may_have_piped_text(options);
    *input_silent = piped && !input_is_coming();
    if (!given || (piped && !*input_silent)) TRY(input_read_text("-", out, err));
    if (!options->raw) unify_line_ends(out);
    if (!given && !out->length)
        return error_set(err, GESSO_INVALID, "there is no prompt: give one after MODEL, or on standard input");
    if (given) buffer_printf(out, "%s%s", out->length && !options->raw ? "\n\n" : "", operand);
    return out->failed ? error_no_memory(err) : check_text("the prompt", buffer_text(out), out->length, err);
}

static gesso_status insert_message(json_t *messages, size_t index, const char *role, const char *content,
                                   gesso_error *err) {
    json_t *message = json_pack("{ss ss}", "role", role, "content", content);
    return json_array_insert_new(messages, index, message) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status add_image(json_t *parts, const char *path, gesso_error *err) {
    json_t *url = NULL;
    TRY(image_file_read(path, &url, err));
    return json_array_append_new(parts, json_pack("{ss so}", "type", "image", "url", url)) == 0 ? GESSO_OK
                                                                                                : error_no_memory(err);
}

static gesso_status add_question(json_t *messages, const generate_options *options, const char *prompt,
                                 gesso_error *err) {
    const size_t last = json_array_size(messages);
    if (!options->image_count) return prompt ? insert_message(messages, last, "user", prompt, err) : GESSO_OK;
    if (json_array_append_new(messages, json_pack("{ss s[]}", "role", "user", "content")) != 0)
        return error_no_memory(err);
    json_t *parts = json_member(json_array_get(messages, last), "content");
    for (size_t i = 0; i < options->image_count; i++) TRY(add_image(parts, options->images[i], err));
    return !prompt || json_array_append_new(parts, json_string(prompt)) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status complete_chat(json_t *chat, const generate_options *options, const char *prompt, gesso_error *err) {
    json_t *messages = json_member(chat, "messages");
    if (!json_is_array(messages))
        return error_set(err, GESSO_INVALID, "%s has no array of \"messages\"", input_name(options->messages));
    if (options->system) {
        TRY(check_text("the system message", options->system, strlen(options->system), err));
        TRY(insert_message(messages, 0, "system", options->system, err));
    }
    TRY(add_question(messages, options, prompt, err));
    /* Some templates think unless they are told not to. */
    if (!options->think && json_member(chat, "enable_thinking")) return GESSO_OK;
    return json_object_set_new(chat, "enable_thinking", json_boolean(options->think)) == 0 ? GESSO_OK
                                                                                           : error_no_memory(err);
}

/* `prompt` may be NULL if there is a file of messages. The caller frees *out. */
static gesso_status make_chat(const generate_options *options, const char *prompt, char **out, gesso_error *err) {
    json_t *chat = NULL;
    if (options->messages) TRY(input_read_chat(options->messages, &chat, err));
    if (!chat && !(chat = json_pack("{s[]}", "messages"))) return error_no_memory(err);
    gesso_status status = complete_chat(chat, options, prompt, err);
    if (status == GESSO_OK && !(*out = json_to_text(chat, JSON_COMPACT))) status = error_no_memory(err);
    json_decref(chat);
    return status;
}

/* The caller frees *out. */
static gesso_status read_schema(const char *path, char **out, gesso_error *err) {
    json_t *schema = NULL;
    TRY(input_read_schema(path, &schema, err));
    *out = json_to_text(schema, JSON_COMPACT | JSON_ENCODE_ANY);
    json_decref(schema);
    return *out ? GESSO_OK : error_no_memory(err);
}

/* ---- The reply ---- */

/* The first Ctrl-C cancels the request, so that what it wrote is still reported. A second ends the program at once. */
static gesso_status follow(gesso_request *request, printer *p, gesso_error *err) {
    interrupts_catch();
    for (;;) {
        if (interrupted()) gesso_request_cancel(request);
        const gesso_event *event = gesso_request_next(request, INTERRUPT_CHECK_MS);
        if (!event) continue;
        TRY(printer_take(p, event, err));
        if (event->kind == GESSO_EVENT_END) return GESSO_OK;
    }
}

static gesso_status answer(gesso_model *model, gesso_request_options *wanted, const generate_options *options,
                           gesso_error *err) {
    const bool live = !options->plain && terminal_can_redraw(STDOUT_FILENO);
    const print_style style = options->json ? PRINT_JSON : live ? PRINT_TERMINAL : PRINT_PLAIN;
    const gesso_model_info *info = gesso_model_describe(model);
    wanted->drafts =
        style == PRINT_TERMINAL && info->kind == GESSO_MODEL_DIFFUSION && wanted->decoding == GESSO_DECODING_DIFFUSION;

    gesso_request *request;
    TRY(gesso_submit(model, wanted, &request, err));
    if (style != PRINT_JSON) note("%s on %s, with %s kernels", info->family, info->device, info->kernels);
    printer p = printer_new(style, model, wanted->seed);
    const gesso_status status = follow(request, &p, err);
    printer_free(&p);
    gesso_request_free(request);
    return status;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    generate_options options = {0};
    flags_apply(args, &generate_flags, &options);
    const char *operand = args->operands[1];
    const bool has_prompt = operand || (!options.messages && !options.prompt_ids);
    bool input_silent = false;
    buffer prompt = {0};
    char *chat = NULL, *schema = NULL;
    gesso_model *model = NULL;

    /* The prompt comes first: a fault in it should not cost a download or a load. */
    gesso_status status = has_prompt ? read_prompt(operand, &options, &prompt, &input_silent, err) : GESSO_OK;
    if (status == GESSO_OK && !options.raw && !options.prompt_ids)
        status = make_chat(&options, has_prompt ? buffer_text(&prompt) : NULL, &chat, err);
    if (status == GESSO_OK && options.json_schema) status = read_schema(options.json_schema, &schema, err);
    if (status == GESSO_OK) status = model_open_named(args->operands[0], args, &model, err);
    if (status == GESSO_OK) {
        gesso_request_options request = request_from_flags(model, args);
        request.chat = chat;
        request.json_schema = schema;
        request.prompt = has_prompt && !chat ? buffer_text(&prompt) : NULL;
        request.prompt_ids = options.prompt_ids;
        request.prompt_id_count = options.prompt_id_count;
        status = answer(model, &request, &options, err);
    }
    if (status == GESSO_OK && input_silent && !interrupted()) status = check_no_input_came(err);
    gesso_model_close(model);
    free(chat);
    free(schema);
    buffer_free(&prompt);

    /* A shell stops its script only if the program that it was running died of the signal. */
    if (status == GESSO_OK && interrupted() && (status = output_flush(err)) == GESSO_OK) interrupts_deliver();
    return status;
}

const command command_generate = {
    .name = "generate",
    .operands = "MODEL [PROMPT]",
    .summary = "answer one prompt",
    .least_operands = 1,
    .most_operands = 2,
    .tables = {&generate_flags, &sampling_settings, &diffusion_settings, &model_settings},
    .check = check,
    .run = run,
};
