/* All other code trusts the shape of a saved message, so each is built afresh here from members that were checked. */
#include "workbench/chats/import.h"

#include <errno.h>
#include <string.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/settings/table.h"
#include "base/text.h"

typedef struct {
    const json_t *message;
    size_t parent; /* a number: its node's index, plus 1 */
    bool hidden;
    int64_t id;
} node;

typedef struct {
    chat_id chat;
    const char *title, *system;
    json_t *settings;
    node *nodes;
    size_t count;
} import;

static bool fits(const json_t *value, const char *format, const char *first, const char *second) {
    return json_unpack_ex((json_t *)value, NULL, JSON_VALIDATE_ONLY, format, first, second) == 0;
}

/* ---- A message ---- */

static bool add_image(json_t *message, json_t *url) {
    if (!json_member(message, "images")) json_object_set_new(message, "images", json_array());
    return json_is_string(url) && text_starts_with(json_string_value(url), "data:") &&
           json_array_append(json_member(message, "images"), url) == 0;
}

/* OpenAI's content may be null, or a list of parts. */
static bool take_content(json_t *message, json_t *content) {
    if (json_is_string(content)) return json_object_set(message, "content", content) == 0;
    buffer text = {0};
    bool valid = !content || json_is_array(content);
    for (size_t i = 0; valid && i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i);
        if (json_text_or_null(part, "text"))
            buffer_printf(&text, "%s%s", text.length ? "\n" : "", json_text(part, "text"));
        else
            valid = add_image(message, json_member(json_member(part, "image_url"), "url"));
    }
    valid = valid && !text.failed && json_object_set_new(message, "content", json_string(buffer_text(&text))) == 0;
    buffer_free(&text);
    return valid;
}

/* OpenAI's call has its name and arguments in `function`, and the arguments as text. NULL if it is neither form. */
static json_t *call_json(const json_t *call) {
    const json_t *function = json_member(call, "function") ? json_member(call, "function") : call;
    json_t *given = json_member(function, "arguments"), *arguments = json_is_string(given) ? NULL : json_incref(given);
    if (json_is_string(given))
        json_parse(json_string_value(given), json_string_length(given), "arguments", &arguments, NULL);
    json_t *out = json_is_object(arguments) ? json_pack("{ss ss sO}", "id", json_text_or_null(call, "id"), "name",
                                                        json_text_or_null(function, "name"), "arguments", arguments)
                                            : NULL;
    json_decref(arguments);
    return out;
}

static bool are_stats(json_t *stats) {
    return json_unpack_ex(stats, NULL, JSON_VALIDATE_ONLY, "{ss ss sI sI sI sF sF sI sI ss s?s s?I s?I}", "model",
                          "finish_reason", "prompt_tokens", "cached_tokens", "tokens", "prefill_ms", "decode_ms",
                          "blocks", "steps", "seed", "adapter", "context", "left_out") == 0;
}

static bool take_reply(json_t *message, const json_t *given) {
    const json_t *calls = json_member(given, "tool_calls");
    json_t *taken = json_array(), *stats = json_member(given, "stats");
    for (size_t i = 0; i < json_array_size(calls); i++) json_push(&taken, call_json(json_array_get(calls, i)));
    const char *thought = json_text_or_null(given, json_member(given, "reasoning") ? "reasoning" : "reasoning_content");
    const bool valid =
        taken && json_object_update_new(message, json_pack("{ss* sO* sO*}", "reasoning", thought, "tool_calls",
                                                           json_array_size(taken) ? taken : NULL, "stats",
                                                           are_stats(stats) ? stats : NULL)) == 0;
    json_decref(taken);
    return valid;
}

static bool take_question(json_t *message, const json_t *given) {
    json_t *images = json_member(given, "images"), *files = json_member(given, "files");
    bool valid = !files || (json_is_array(files) && json_object_set(message, "files", files) == 0);
    for (size_t i = 0; valid && i < json_array_size(files); i++)
        valid = fits(json_array_get(files, i), "{ss ss}", "name", "text");
    for (size_t i = 0; valid && i < json_array_size(images); i++) valid = add_image(message, json_array_get(images, i));
    return valid;
}

static bool take_result(json_t *message, const json_t *given) {
    const char *outcome = json_text(given, "outcome");
    return json_object_update_new(message,
                                  json_pack("{ss ss ss}", "tool_call_id", json_text_or_null(given, "tool_call_id"),
                                            "name", json_text(given, "name"), "outcome",
                                            choice_index("failed|denied", outcome) < 0 ? "done" : outcome)) == 0;
}

static gesso_status save_node(store *s, const import *in, node *n, gesso_error *err) {
    static bool (*const take_rest[])(json_t *, const json_t *) = {take_question, take_reply, take_result};
    const size_t number = (size_t)(n - in->nodes) + 1;
    const char *role = json_text(n->message, "role");
    const int kind = choice_index("user|assistant|tool", role);
    if (kind < 0)
        return error_set(err, GESSO_INVALID, "message %zu has the role \"%.40s\", not user, assistant or tool", number,
                         role);
    const json_int_t timestamp = json_number(n->message, "timestamp");
    const message_place place = {.parent = n->parent ? in->nodes[n->parent - 1].id : 0,
                                 .timestamp = timestamp > 0 ? timestamp : clock_epoch_ms(),
                                 .hidden = n->hidden};
    errno = 0; /* jansson's calls fail alike for a wrong shape and for lack of memory */
    json_t *message = json_pack("{ss}", "role", role);
    const bool taken =
        take_content(message, json_member(n->message, "content")) && take_rest[kind](message, n->message);
    const gesso_status status =
        errno == ENOMEM ? error_no_memory(err)
        : taken
            ? chats_insert_message(s, in->chat.text, message, place, &n->id, err)
            : error_set(err, GESSO_INVALID,
                        "message %zu has content other than text, data: images, files and whole tool calls", number);
    json_decref(message);
    return status;
}

static gesso_status save(store *s, void *context, gesso_error *err) {
    import *in = context;
    TRY(store_execute(s,
                      SQL("INSERT INTO chats (id, title, created_at, updated_at) VALUES (?1, nullif(?2, ''), ?3, ?3)",
                          store_text(in->chat.text), store_text(in->title), store_integer(clock_epoch_ms())),
                      NULL, err));
    TRY(chats_configure(s, in->chat.text, in->system, in->settings, err));
    for (size_t i = 0; i < in->count; i++) TRY(save_node(s, in, &in->nodes[i], err));
    return GESSO_OK;
}

/* ---- The tree ---- */

/* The messages that the chat shows are one path. Where they have no numbers, they count up. */
static gesso_status place_entries(import *in, const json_t *entries, size_t first, bool hidden, gesso_error *err) {
    for (size_t i = first, previous = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i), *message = json_member(entry, "message");
        const size_t number = json_member(entry, "number") ? (size_t)json_number(entry, "number") : previous + 1;
        const size_t parent = hidden ? (size_t)json_number(entry, "parent") : previous;
        if (parent >= number || number > in->count || in->nodes[number - 1].message)
            return error_set(err, GESSO_INVALID, "the number or the parent of message %zu is out of order", number);
        in->nodes[number - 1] = (node){.message = message ? message : entry, .parent = parent, .hidden = hidden};
        previous = number;
    }
    return GESSO_OK;
}

static gesso_status read_tree(import *in, const json_t *file, gesso_error *err) {
    const json_t *entries =
        json_is_array(file) ? file : json_member(file, json_member(file, "entries") ? "entries" : "messages");
    const json_t *versions = json_member(file, "versions"), *head = json_array_get(entries, 0);
    const bool has_info = json_is_text(json_member(head, "type"), "session_info");
    const bool has_system =
        choice_index("system|developer", json_text(head, "role")) >= 0 && json_text_or_null(head, "content");
    const size_t first = has_info || has_system;
    if (json_array_size(entries) <= first)
        return error_set(err, GESSO_INVALID,
                         "it has no messages; give a chat that gesso exported as JSON, or a list of messages");
    in->title = has_info ? json_text_or_null(head, "name") : NULL;
    in->system = first ? json_text_or_null(head, has_info ? "system" : "content") : NULL;
    in->settings = json_is_object(json_member(file, "settings")) ? json_member(file, "settings") : NULL;
    json_object_del(in->settings, "adapter_paths"); /* a file must not choose which folders are read */
    in->count = json_array_size(entries) - first + json_array_size(versions);
    if (!(in->nodes = array_new(in->count, sizeof *in->nodes))) return error_no_memory(err);
    TRY(place_entries(in, entries, first, false, err));
    return place_entries(in, versions, 0, true, err);
}

gesso_status chats_import(store *s, const char *name, buffer *file, chat_id *out, gesso_error *err) {
    json_t *parsed = NULL;
    TRY(text_from_saved(file, name, err));
    TRY(json_parse(buffer_text(file), file->length, name, &parsed, err));
import in = {.chat = * out = chat_id_draw() };
    gesso_status status = read_tree(&in, parsed, err);
    if (status == GESSO_OK) status = store_transaction(s, save, &in, err);
    if (status == GESSO_INVALID) error_prefix(err, "%s", name);
    ARRAY_FREE(in.nodes, in.count);
    json_decref(parsed);
    return status;
}
