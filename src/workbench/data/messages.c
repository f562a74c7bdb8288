#include "workbench/data/messages.h"

#include <strings.h>

#include "base/size.h"
#include "base/text.h"

static const char *role_of(const char *written) {
    static const char *const roles[][2] = {
        {"system", "system"},  {"developer", "developer"}, {"user", "user"},       {"assistant", "assistant"},
        {"tool", "tool"},      {"function", "function"},   {"ipython", "ipython"}, {"human", "user"},
        {"gpt", "assistant"},  {"chatgpt", "assistant"},   {"model", "assistant"}, {"observation", "tool"},
        {"bing", "assistant"}, {"bard", "assistant"}};
    for (size_t i = 0; i < COUNT(roles); i++)
        if (strcasecmp(written, roles[i][0]) == 0) return roles[i][1];
    return NULL;
}

/* ShareGPT gives calls a turn of their own, whose value is the JSON of one call or of a list. */
static gesso_status add_calls(json_t *messages, const json_t *value, gesso_error *err) {
    json_t *written = NULL;
    TRY(json_parse_if_valid(json_string_value(value), json_string_length(value), &written, err));
    json_t *calls = json_array();
    bool named = true;
    for (size_t i = 0; named && i < size_max(json_array_size(written), 1); i++) {
        json_t *call = json_is_array(written) ? json_array_get(written, i) : written;
        named = *json_text(call, "name");
        json_push(&calls, json_pack("{ss sO}", "type", "function", "function", call));
    }
    json_decref(written);
    json_t *message = json_pack("{ss ss so}", "role", "assistant", "content", "", "tool_calls", calls);
    const bool whole = json_array_append_new(messages, message) == 0;
    if (!named)
        return error_set(err, GESSO_INVALID, "a function_call's value must be the JSON of a name and arguments");
    return whole ? GESSO_OK : error_no_memory(err);
}

/* ShareGPT writes "from" and "value". Templates print any role, and an empty turn for a misspelt member, so a typing
 * error would be learned. */
gesso_status messages_add(json_t *messages, json_t *written, gesso_error *err) {
    const bool sharegpt = !json_member(written, "role") && json_member(written, "from");
    const char *name = json_text(written, sharegpt ? "from" : "role"), *role = role_of(name);
    if (sharegpt && strcmp(name, "function_call") == 0) return add_calls(messages, json_member(written, "value"), err);
    if (!role)
        return error_set(err, GESSO_INVALID, "the role must be system, user, assistant or tool, not \"%.40s\"", name);
    json_t *content = json_member(written, sharegpt ? "value" : "content");
    if (!content && !json_member(written, "tool_calls"))
        return error_set(err, GESSO_INVALID, "a message needs %s",
                         sharegpt ? "a \"value\"" : "\"content\" or \"tool_calls\"");
    json_t *message =
        json_pack("{ss sO* sO*}", "role", role, "content", content, "weight", json_member(written, "weight"));
    if (json_array_append_new(messages, message) != 0 ||
        (!sharegpt && json_object_update_missing(message, written) != 0))
        return error_no_memory(err);
    return GESSO_OK;
}

gesso_status messages_add_list(json_t *messages, const json_t *list, const char *key, gesso_error *err) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const gesso_status status = messages_add(messages, json_array_get(list, i), err);
        if (status != GESSO_OK) error_prefix(err, "%s[%zu]", key, i);
        TRY(status);
    }
    return GESSO_OK;
}

gesso_status messages_add_turn(json_t *messages, const char *role, const char *text, size_t length, gesso_error *err) {
    json_t *turn = json_pack("{ss ss%}", "role", role, "content", text, length);
    return json_array_append_new(messages, turn) == 0 ? GESSO_OK : error_no_memory(err);
}

bool is_message(const json_t *value) {
    return json_member(value, "role") || json_member(value, "content") || json_member(value, "from");
}

bool holds_messages(const json_t *value) { return is_message(json_array_get(value, 0)); }

/* Anthropic's preference sets write a conversation as one text. */
static const char *const speakers[] = {"\n\nHuman: ", "\n\nAssistant: "};

bool is_transcript(const json_t *value) {
    return json_is_string(value) && text_starts_with(json_string_value(value), speakers[0]);
}

gesso_status messages_add_transcript(json_t *messages, const char *text, gesso_error *err) {
    for (size_t speaker = 0; text; speaker = !speaker) {
        const char *start = text + strlen(speakers[speaker]);
        text = strstr(start, speakers[!speaker]);
        TRY(messages_add_turn(messages, speaker ? "assistant" : "user", start,
                              text ? (size_t)(text - start) : strlen(start), err));
    }
    return GESSO_OK;
}

void message_append_text(buffer *out, const json_t *message) {
    const json_t *content = json_member(message, "content");
    if (json_is_string(content)) buffer_append(out, json_string_value(content), json_string_length(content));
    for (size_t part = 0; part < json_array_size(content); part++)
        buffer_append_string(out, json_text(json_array_get(content, part), "text"));
}

void messages_append_text(buffer *out, const json_t *messages, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (i) buffer_append_string(out, "\n\n");
        message_append_text(out, json_array_get(messages, i));
    }
}

/* ShareGPT lists bare functions, where templates expect OpenAI's tools. */
gesso_status tools_wrap_functions(json_t *tools, gesso_error *err) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *tool = json_array_get(tools, i);
        if (!json_member(tool, "name") || json_member(tool, "type")) continue;
        if (json_array_set_new(tools, i, json_pack("{ss sO}", "type", "function", "function", tool)) != 0)
            return error_no_memory(err);
    }
    return GESSO_OK;
}
