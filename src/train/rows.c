#include "train/rows.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/data_file.h"
#include "base/folder.h"
#include "base/size.h"
#include "chat/conversation.h"
#include "text/reply/reply.h"

typedef enum { ROW_PREFERENCE, ROW_MESSAGES, ROW_COMPLETION, ROW_TEXT } row_kind;

static const char *const kind_names[] = {"preference", "messages", "prompt-completion", "text"};

/* ---- Files ---- */

static gesso_status find_in(const char *folder, const name_list *entries, const char *name, char out[PATH_MAX],
                            gesso_error *err) {
    for (size_t i = 0; i < entries->count; i++)
        if (*out ? strcmp(entries->names[i], name) == 0 : strcasecmp(entries->names[i], name) == 0)
            TRY(path_join(out, folder, entries->names[i], err));
    return GESSO_OK;
}

static gesso_status check_rereadable(const char *path, gesso_error *err) {
    struct stat facts;
    if (stat(path, &facts) != 0 || S_ISREG(facts.st_mode)) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "%s is read twice, so it must be a file and not a pipe", path);
}

gesso_status data_files_find(const char *path, data_files *out, gesso_error *err) {
    *out->train = *out->valid = '\0';
    if (!path_exists(path)) return error_set(err, GESSO_NOT_FOUND, "there is no folder %s", path);
    if (!path_is_folder(path)) {
        snprintf(out->train, PATH_MAX, "%s", path);
        return check_rereadable(path, err);
    }
    name_list entries = {0};
    gesso_status status = folder_list(path, &entries, err);
    if (status == GESSO_OK) status = find_in(path, &entries, "train.jsonl", out->train, err);
    if (status == GESSO_OK) status = find_in(path, &entries, "valid.jsonl", out->valid, err);
    name_list_free(&entries);
    TRY(status);
    return *out->train ? GESSO_OK : error_set(err, GESSO_NOT_FOUND, "%s has no train.jsonl", path);
}

static bool is_assistant(const json_t *message) { return json_is_text(json_member(message, "role"), "assistant"); }
static json_t *last_of(const json_t *list) { return json_array_get(list, json_array_size(list) - 1); }

/* Templates print any role, and an empty turn for a misspelt member, so a typing error would be learned. */
static gesso_status check_message(const json_t *message, gesso_error *err) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool", "function", "ipython"};
    size_t role = 0;
    while (role < COUNT(roles) && !json_is_text(json_member(message, "role"), roles[role])) role++;
    if (role == COUNT(roles))
        return error_set(err, GESSO_INVALID, "the role must be system, user, assistant or tool, not \"%.40s\"",
                         json_text(message, "role"));
    if (json_member(message, "content") || json_member(message, "tool_calls")) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "a message needs \"content\" or \"tool_calls\"");
}

static gesso_status check_messages(const json_t *row, const char *key, gesso_error *err) {
    const json_t *messages = json_member(row, key);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        if (check_message(json_array_get(messages, i), err) == GESSO_OK) continue;
        error_prefix(err, "%s[%zu]", key, i);
        return GESSO_INVALID;
    }
    return GESSO_OK;
}

static gesso_status check_text(const json_t *row, const char *key, bool or_messages, gesso_error *err) {
    const json_t *value = json_member(row, key);
    if (json_is_string(value) || (or_messages && json_array_size(value))) return check_messages(row, key, err);
    return error_set(err, GESSO_INVALID, "\"%s\" must be a string%s", key, or_messages ? " or a list of messages" : "");
}

/* Many preference sets give each reply as the whole conversation, of which the prompt is a part. */
static bool is_whole_conversation(const json_t *reply) {
    return json_is_array(reply) && !is_assistant(json_array_get(reply, 0));
}

static gesso_status check_reply(const json_t *row, const char *key, gesso_error *err) {
    TRY(check_text(row, key, true, err));
    const json_t *reply = json_member(row, key), *prompt = json_member(row, "prompt");
    if (!is_whole_conversation(reply)) return GESSO_OK;
    const json_t *question = json_is_array(prompt) ? json_member(last_of(prompt), "content") : prompt;
    for (size_t i = 0; is_assistant(last_of(reply)) && i + 1 < json_array_size(reply); i++)
        if (json_equal(json_member(json_array_get(reply, i), "content"), question)) return GESSO_OK;
    return error_set(err, GESSO_INVALID,
                     "\"%s\" must start with an assistant's message, or repeat the prompt and end with one", key);
}

static gesso_status classify(const json_t *row, row_kind *kind, gesso_error *err) {
    if (json_member(row, "chosen") || json_member(row, "rejected")) {
        *kind = ROW_PREFERENCE;
        TRY(check_text(row, "prompt", true, err));
        TRY(check_reply(row, "chosen", err));
        return check_reply(row, "rejected", err);
    }
    if (json_member(row, "messages")) {
        *kind = ROW_MESSAGES;
        if (json_array_size(json_member(row, "messages"))) return check_messages(row, "messages", err);
        return error_set(err, GESSO_INVALID, "\"messages\" must be a list of one or more messages");
    }
    if (json_member(row, "completion") || (json_member(row, "prompt") && !json_member(row, "text"))) {
        *kind = ROW_COMPLETION;
        TRY(check_text(row, "prompt", true, err));
        return check_reply(row, "completion", err);
    }
    *kind = ROW_TEXT;
    if (json_member(row, "text")) return check_text(row, "text", false, err);
    return error_set(err, GESSO_INVALID,
                     "a row needs \"messages\", or \"prompt\" and \"completion\", or \"text\", or \"prompt\", "
                     "\"chosen\" and \"rejected\"");
}

typedef gesso_status row_visitor(void *context, const json_t *row, row_kind kind, gesso_error *err);

static gesso_status for_rows(const char *path, row_visitor *visit, void *context, gesso_error *err) {
    data_file *file = NULL;
    json_t *row = NULL;
    TRY(data_file_open(path, &file, err));
    gesso_status status = data_file_object(file, &row, err);
    while (status == GESSO_OK && row) {
        row_kind kind = ROW_TEXT;
        status = classify(row, &kind, err);
        if (status == GESSO_OK) status = visit(context, row, kind, err);
        json_decref(row);
        status = status == GESSO_OK ? data_file_object(file, &row, err) : data_file_blame(file, status, err);
    }
    data_file_close(file);
    return status;
}

/* ---- Inspecting ---- */

typedef struct {
    size_t rows;
    row_kind first;
    bool mixed;
} census;

static gesso_status count_row(void *context, const json_t *row, row_kind kind, gesso_error *err) {
    (void)row;
    census *c = context;
    if (!c->rows++) c->first = kind;
    c->mixed |= kind != c->first;
    if ((kind == ROW_PREFERENCE) == (c->first == ROW_PREFERENCE)) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "a %s row cannot stand among %s rows", kind_names[kind], kind_names[c->first]);
}

gesso_status data_inspect(const data_files *files, data_summary *out, gesso_error *err) {
    census c = {0};
    TRY(for_rows(files->train, count_row, &c, err));
    if (!(out->train_rows = c.rows)) return error_set(err, GESSO_INVALID, "%s has no rows", files->train);
    if (*files->valid) TRY(for_rows(files->valid, count_row, &c, err));
    out->valid_rows = c.rows - out->train_rows;
    out->format = c.mixed ? "mixed" : kind_names[c.first];
    return GESSO_OK;
}

gesso_status data_check_method(const data_summary *summary, train_method method, gesso_error *err) {
    const bool pairs = summary->format == kind_names[ROW_PREFERENCE];
    if (pairs == (method != METHOD_SFT)) return GESSO_OK;
    if (pairs) return error_set(err, GESSO_INVALID, "the rows are preferences, so the method must be dpo or orpo");
    return error_set(err, GESSO_INVALID, "%s needs rows with \"prompt\", \"chosen\" and \"rejected\"",
                     train_method_names[method]);
}

/* ---- Tokens ---- */

typedef struct {
    const spelling *how;
    template_traits traits;
    int32_t thought_open, thought_close; /* or NO_TOKEN */
    size_t max_length;
    example_list *out;
    token_list prompt, whole[2];
} reader;

/* The first `count` messages, as the server would render them. */
static gesso_status render(const reader *r, const json_t *row, const json_t *messages, size_t count, bool to_answer,
                           token_list *out, gesso_error *err) {
    json_t *some = json_array();
    bool whole = true;
    for (size_t i = 0; i < count; i++) whole = json_array_append(some, json_array_get(messages, i)) == 0 && whole;
    json_t *chat = json_pack("{so sO* sb}", "messages", some, "tools", json_member(row, "tools"),
                             "add_generation_prompt", to_answer);
    conversation c = {0};
    buffer text = {0};
    gesso_status status = chat && whole ? conversation_prepare(chat, r->traits, &c, err) : error_no_memory(err);
    json_decref(chat);
    TRY(status);
    status = c.images.parts ? error_set(err, GESSO_UNSUPPORTED, "training takes no images")
                            : chat_template_render(r->how->template, c.variables, &text, err);
    if (status == GESSO_OK)
        status = tokenizer_encode(r->how->tokenizer, buffer_text(&text), text.length, false, out, err);
    buffer_free(&text);
    conversation_free(&c);
    return status;
}

static size_t shared_start(const token_list *a, const token_list *b) {
    size_t count = 0;
    while (count < size_min(a->count, b->count) && a->ids[count] == b->ids[count]) count++;
    return count;
}

/* Gemma 4's template ends a prompt with an empty thought, which it leaves out of past turns. A reply that was learned
 * without it would not come after it. */
static gesso_status keep_empty_thought(const reader *r, token_list *whole, gesso_error *err) {
    const token_list *prompt = &r->prompt;
    const size_t shared = shared_start(prompt, whole), extra = prompt->count - shared;
    size_t close = shared;
    while (close < prompt->count && prompt->ids[close] != r->thought_close) close++;
    if (close == prompt->count || prompt->ids[shared] != r->thought_open) return GESSO_OK;
    if (!ARRAY_RESERVE(whole->ids, whole->capacity, whole->count + extra)) return error_no_memory(err);
    memmove(whole->ids + prompt->count, whole->ids + shared, (whole->count - shared) * sizeof *whole->ids);
    memcpy(whole->ids + shared, prompt->ids + shared, extra * sizeof *whole->ids);
    whole->count += extra;
    return GESSO_OK;
}

/* The messages from `answer` up to `end` are supervised. */
static gesso_status spell_chat(reader *r, const json_t *row, const json_t *messages, size_t answer, size_t end,
                               token_list *whole, gesso_error *err) {
    if (!r->how->template)
        return error_set(err, GESSO_UNSUPPORTED,
                         "the model has no chat template; name one, or give rows of plain text");
    TRY(render(r, row, messages, end, false, whole, err));
    if (answer) TRY(render(r, row, messages, answer, true, &r->prompt, err));
    return keep_empty_thought(r, whole, err);
}

/* Without an assistant's turn there is nothing to learn, and `whole` stays empty. */
static gesso_status spell_messages(reader *r, const json_t *row, const char *key, token_list *whole, gesso_error *err) {
    const json_t *messages = json_member(row, key);
    for (size_t end = json_array_size(messages); end; end--)
        if (is_assistant(json_array_get(messages, end - 1)))
            return spell_chat(r, row, messages, end - 1, end, whole, err);
    return GESSO_OK;
}

static gesso_status spell_plainly(reader *r, const json_t *prompt, const json_t *rest, token_list *whole,
                                  gesso_error *err) {
    const tokenizer *t = r->how->tokenizer;
    if (r->how->end_token == NO_TOKEN) return error_set(err, GESSO_UNSUPPORTED, "the model names no end token");
    buffer text = {0};
    buffer_append(&text, json_string_value(prompt), json_string_length(prompt));
    const size_t prompt_bytes = text.length;
    buffer_append(&text, json_string_value(rest), json_string_length(rest));
    gesso_status status = text.failed ? error_no_memory(err) : GESSO_OK;
    if (status == GESSO_OK) status = tokenizer_encode_sequence(t, buffer_text(&text), prompt_bytes, &r->prompt, err);
    if (status == GESSO_OK) status = tokenizer_encode_sequence(t, buffer_text(&text), text.length, whole, err);
    buffer_free(&text);
    TRY(status);
    if (whole->count && whole->ids[whole->count - 1] == r->how->end_token) return GESSO_OK;
    if (!ARRAY_RESERVE(whole->ids, whole->capacity, whole->count + 1)) return error_no_memory(err);
    whole->ids[whole->count++] = r->how->end_token;
    return GESSO_OK;
}

static bool append_turns(json_t *messages, json_t *turns, const char *role) {
    if (json_is_array(turns)) return json_array_extend(messages, turns) == 0;
    return json_array_append_new(messages, json_pack("{ss sO}", "role", role, "content", turns)) == 0;
}

static gesso_status spell_reply(reader *r, const json_t *row, const char *key, token_list *whole, gesso_error *err) {
    json_t *prompt = json_member(row, "prompt"), *reply = json_member(row, key);
    if (is_whole_conversation(reply)) return spell_messages(r, row, key, whole, err);
    if (!r->how->template && json_is_string(prompt) && json_is_string(reply))
        return spell_plainly(r, prompt, reply, whole, err);
    json_t *messages = json_array();
    const bool begun = append_turns(messages, prompt, "user");
    const size_t answer = json_array_size(messages);
    const gesso_status status = begun && append_turns(messages, reply, "assistant")
                                    ? spell_chat(r, row, messages, answer, json_array_size(messages), whole, err)
                                    : error_no_memory(err);
    json_decref(messages);
    return status;
}

static gesso_status read_row(void *context, const json_t *row, row_kind kind, gesso_error *err) {
    reader *r = context;
    if ((kind == ROW_PREFERENCE) != (r->out->sides == 2))
        return error_set(err, GESSO_INVALID, "the method takes no %s rows", kind_names[kind]);
    whole_sequence sides[2];
    for (size_t i = 0; i < r->out->sides; i++) {
        token_list *whole = &r->whole[i];
        r->prompt.count = whole->count = 0;
        if (kind == ROW_TEXT)
            TRY(spell_plainly(r, NULL, json_member(row, "text"), whole, err));
        else if (kind == ROW_MESSAGES)
            TRY(spell_messages(r, row, "messages", whole, err));
        else
            TRY(spell_reply(r, row, kind == ROW_COMPLETION ? "completion" : i ? "rejected" : "chosen", whole, err));
        sides[i] = (whole_sequence){whole->ids, whole->count, shared_start(&r->prompt, whole)};
        for (size_t j = 0; j < whole->count; j++)
            if ((size_t)whole->ids[j] >= r->how->vocabulary)
                return error_set(err, GESSO_INVALID, "token %d is outside the model's vocabulary", whole->ids[j]);
    }
    return examples_add(r->out, sides, r->max_length, err);
}

gesso_status rows_read(const char *path, const spelling *how, size_t max_length, example_list *out, gesso_error *err) {
    reader r = {.how = how, .max_length = max_length, .out = out};
    if (how->template) {
        const reply_markers marks =
            reply_format_markers(reply_format_detect(chat_template_source(how->template, true), how->tokenizer));
        r.traits = template_traits_of(how->template);
        r.thought_open = marks.thought_open ? tokenizer_find(how->tokenizer, marks.thought_open) : NO_TOKEN;
        r.thought_close = marks.thought_close ? tokenizer_find(how->tokenizer, marks.thought_close) : NO_TOKEN;
    }
    const gesso_status status = for_rows(path, read_row, &r, err);
    free(r.prompt.ids);
    free(r.whole[0].ids);
    free(r.whole[1].ids);
    return status;
}
