#include "chat/conversation.h"

#include <string.h>

#include "chat/schema.h"
#include "text/trim.h"

static bool shows_late_system(const chat_template *template) {
    static const char note[] = "a late note";
    json_t *probe =
        json_pack("{s[{ssss}{ssss}{ssss}{ssss}]}", "messages", "role", "user", "content", "a", "role", "assistant",
                  "content", "b", "role", "system", "content", note, "role", "user", "content", "c");
    buffer prompt = {0};
    const bool shown =
        chat_template_render(template, probe, &prompt, NULL) == GESSO_OK && strstr(buffer_text(&prompt), note);
    buffer_free(&prompt);
    json_decref(probe);
    return shown;
}

template_traits template_traits_of(const chat_template *template) {
    const char *source = chat_template_source(template, true);
    return (template_traits){
        .late_system = shows_late_system(template),
        .developer_role = strstr(source, "'developer'") || strstr(source, "\"developer\""),
        .plain_schemas = strstr(source, "nullable") != NULL,
        .results_inline = strstr(source, "<|tool_response>") != NULL,
        .tool_responses = strstr(source, "tool_responses") != NULL,
    };
}

static bool member_is(const json_t *object, const char *key, const char *text) {
    return json_is_text(json_member(object, key), text);
}

static bool has_role(const json_t *messages, size_t index, const char *role) {
    return member_is(json_array_get(messages, index), "role", role);
}

static bool is_system(const json_t *messages, size_t index) {
    return has_role(messages, index, "system") || has_role(messages, index, "developer");
}

/* Takes the reference to `value`. */
static gesso_status put(json_t *object, const char *key, json_t *value, gesso_error *err) {
    return json_object_set_new(object, key, value) == 0 ? GESSO_OK : error_no_memory(err);
}

/* Sets a member to two strings, either of which may be absent, with `between` them. */
static gesso_status put_joined(json_t *object, const char *key, const json_t *first, const char *between,
                               const json_t *second, gesso_error *err) {
    buffer text = {0};
    buffer_append(&text, json_string_value(first), json_string_length(first));
    if (json_string_length(first) && json_string_length(second)) buffer_append_string(&text, between);
    buffer_append(&text, json_string_value(second), json_string_length(second));
    json_t *joined = text.failed ? NULL : json_stringn_nocheck(buffer_text(&text), text.length);
    buffer_free(&text);
    return put(object, key, joined, err);
}

/* ---- One message ---- */

/* A template that is given parts trims each text and puts nothing around an image, so the same is done here. */
static gesso_status append_parts(const json_t *parts, image_marks *images, buffer *out, gesso_error *err) {
    for (size_t i = 0; i < json_array_size(parts); i++) {
        json_t *part = json_array_get(parts, i);
        if (part_is_image(part)) {
            TRY(image_marks_add(images, part, out, err));
            continue;
        }
        const json_t *text = json_is_string(part) ? part : json_member(part, "text");
        const char *type = json_string_value(json_member(part, "type"));
        if (!json_is_string(text) && type && strcmp(type, "text") != 0)
            return error_set(err, GESSO_UNSUPPORTED,
                             "content of type \"%s\" is not supported; only text and images are", type);
        if (!json_is_string(text)) return error_set(err, GESSO_INVALID, "content[%zu] has no text", i);
        const bool after_image = i && part_is_image(json_array_get(parts, i - 1));
        const text_range kept = text_trimmed(json_string_value(text), json_string_length(text));
        const size_t end = part_is_image(json_array_get(parts, i + 1)) ? kept.end : json_string_length(text);
        const size_t start = after_image ? kept.start : 0;
        if (i && !after_image) buffer_append_byte(out, '\n');
        buffer_append(out, json_string_value(text) + start, end - start);
    }
    return out->failed ? error_no_memory(err) : GESSO_OK;
}

static gesso_status flatten_content(json_t *message, image_marks *images, gesso_error *err) {
    const json_t *content = json_member(message, "content");
    if (json_is_string(content) || (content && !json_is_array(content) && member_is(message, "role", "tool")))
        return GESSO_OK; /* templates have their own ways to write a structured result */
    if (content && !json_is_array(content))
        return error_set(err, GESSO_INVALID, "content must be a string, a list of parts or null");
    buffer text = {0};
    gesso_status status = append_parts(content, images, &text, err);
    if (status == GESSO_OK)
        status = put(message, "content", json_stringn_nocheck(buffer_text(&text), text.length), err);
    buffer_free(&text);
    return status;
}

static gesso_status parse_arguments(json_t *function, gesso_error *err) {
    if (!json_is_string(json_member(function, "name")))
        return error_set(err, GESSO_INVALID, "a tool call needs a function with a name");
    const json_t *arguments = json_member(function, "arguments");
    const char *text = json_string_value(arguments);
    if (!arguments || (text && !text[strspn(text, " \t\r\n")])) return put(function, "arguments", json_object(), err);
    if (text) {
        json_t *parsed = NULL;
        TRY(json_parse(text, json_string_length(arguments), "a tool call's arguments", &parsed, err));
        TRY(put(function, "arguments", parsed, err));
    }
    if (json_is_object(json_member(function, "arguments"))) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "a tool call's arguments must be a JSON object");
}

static gesso_status tidy_message(json_t *message, template_traits traits, image_marks *images, gesso_error *err) {
    if (!json_is_string(json_member(message, "role"))) return error_set(err, GESSO_INVALID, "a message needs a role");
    if (!traits.developer_role && member_is(message, "role", "developer"))
        TRY(put(message, "role", json_string("system"), err));
    TRY(flatten_content(message, images, err));

    json_t *reasoning = json_member(message, "reasoning"); /* the other name that clients use */
    if (json_is_string(reasoning)) {
        if (!json_member(message, "reasoning_content"))
            TRY(put(message, "reasoning_content", json_incref(reasoning), err));
        json_object_del(message, "reasoning");
    }

    const json_t *calls = json_member(message, "tool_calls");
    if (calls && !json_is_array(calls)) return error_set(err, GESSO_INVALID, "tool_calls must be a list");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i), *function = json_member(call, "function");
        TRY(parse_arguments(function ? function : call, err));
    }
    if (!json_array_size(calls)) json_object_del(message, "tool_calls"); /* Llama's template asks only if it is there */
    return GESSO_OK;
}

/* ---- A round of tool calls: the message at `caller`, and the results from there up to `end` ---- */

static bool answers(const json_t *result, const json_t *call) {
    return json_equal(json_member(result, "tool_call_id"), json_member(call, "id"));
}

/* Most templates write no ids, so order alone pairs a result with its call. */
static gesso_status order_results(json_t *messages, size_t caller, size_t end, gesso_error *err) {
    const json_t *calls = json_member(json_array_get(messages, caller), "tool_calls");
    for (size_t i = 0, placed = caller + 1; i < json_array_size(calls); i++) {
        size_t at = placed;
        while (at < end && !answers(json_array_get(messages, at), json_array_get(calls, i))) at++;
        if (at == end) continue;
        if (json_array_insert(messages, placed++, json_array_get(messages, at)) != 0) return error_no_memory(err);
        json_array_remove(messages, at + 1);
    }
    return GESSO_OK;
}

/* Gemma's templates write a message's text after its results and then close the turn, which leaves what the model says
 * next outside any turn. In the current turn the text joins the thought, which is written before the calls. Earlier
 * thoughts are not shown, so there it opens the model's next message. */
static gesso_status move_text_from_calls(json_t *messages, size_t caller, size_t end, bool current, gesso_error *err) {
    json_t *message = json_array_get(messages, caller), *next = json_array_get(messages, end);
    const json_t *text = json_member(message, "content");
    if (!json_string_length(text) || (!current && !member_is(next, "role", "assistant"))) return GESSO_OK;
    if (current)
        TRY(put_joined(message, "reasoning_content", json_member(message, "reasoning_content"), "\n\n", text, err));
    else
        TRY(put_joined(next, "content", text, "\n\n", json_member(next, "content"), err));
    return put(message, "content", json_string(""), err);
}

/* After messages of role `tool`, DiffusionGemma's template opens a second model turn inside the first. It does not
 * when the results are members of the call's message, and Gemma 4's renders both forms alike. */
static gesso_status embed_results(json_t *messages, size_t caller, size_t end, gesso_error *err) {
    json_t *message = json_array_get(messages, caller), *responses = json_array();
    const json_t *calls = json_member(message, "tool_calls");
    TRY(put(message, "tool_responses", responses, err));
    for (size_t left = end - caller - 1; left; left--) {
        const json_t *result = json_array_get(messages, caller + 1);
        json_t *name = json_member(result, "name");
        for (size_t i = 0; i < json_array_size(calls); i++)
            if (answers(result, json_array_get(calls, i)) || (!name && i == json_array_size(responses)))
                name = json_member(json_member(json_array_get(calls, i), "function"), "name");
        json_t *response = json_pack("{sO*sO}", "name", name, "response", json_member(result, "content"));
        if (json_array_append_new(responses, response) != 0) return error_no_memory(err);
        json_array_remove(messages, caller + 1);
    }
    return GESSO_OK;
}

static gesso_status tidy_tool_rounds(json_t *messages, template_traits traits, gesso_error *err) {
    size_t current = json_array_size(messages); /* how many messages are left when the last user turn is over */
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (has_role(messages, i, "user")) current = json_array_size(messages) - i - 1;
    for (size_t caller = 0; caller < json_array_size(messages); caller++) {
        if (!json_member(json_array_get(messages, caller), "tool_calls")) continue;
        size_t end = caller + 1;
        while (has_role(messages, end, "tool")) end++;
        TRY(order_results(messages, caller, end, err));
        if (!traits.results_inline || end == caller + 1) continue;
        TRY(move_text_from_calls(messages, caller, end, json_array_size(messages) - caller <= current, err));
        if (traits.tool_responses && has_role(messages, end, "assistant"))
            TRY(embed_results(messages, caller, end, err));
    }
    return GESSO_OK;
}

/* ---- The whole ---- */

/* Into a neighbour, not to the front: that would change the prefix that the cache holds. */
static gesso_status fold_late_system(json_t *messages, gesso_error *err) {
    for (size_t i = 1; i < json_array_size(messages); i++) {
        if (!is_system(messages, i)) continue;
        const bool backwards = has_role(messages, i - 1, "user") || is_system(messages, i - 1);
        json_t *first = json_array_get(messages, i - backwards);
        if (!backwards) TRY(put(first, "role", json_string("user"), err));
        if (!backwards && !has_role(messages, i + 1, "user")) continue;
        const size_t second = i - backwards + 1;
        TRY(put_joined(first, "content", json_member(first, "content"), "\n\n",
                       json_member(json_array_get(messages, second), "content"), err));
        json_array_remove(messages, second);
        i -= backwards;
    }
    return GESSO_OK;
}

static gesso_status prepare_tools(conversation *c, template_traits traits, gesso_error *err) {
    const json_t *tools = json_member(c->variables, "tools");
    if (tools && !json_is_array(tools)) return error_set(err, GESSO_INVALID, "tools must be a list");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (!json_is_object(json_array_get(tools, i)))
            return error_set(err, GESSO_INVALID, "tools[%zu] must be an object", i);
    if (!json_array_size(tools) || member_is(c->variables, "tool_choice", "none"))
        return put(c->variables, "tools", json_null(), err);
    TRY(tools_simplify(tools, &c->tools, err));
    return traits.plain_schemas ? put(c->variables, "tools", json_incref(c->tools), err) : GESSO_OK;
}

static gesso_status take_opening(conversation *c, json_t *messages, gesso_error *err) {
    const size_t last = json_array_size(messages) - 1;
    const json_t *message = json_array_get(messages, last);
    if (!last || !has_role(messages, last, "assistant") || json_member(message, "tool_calls"))
        return error_set(err, GESSO_INVALID, "only an assistant's text, after another message, can be continued");
    c->opening = json_incref(json_member(message, "content"));
    json_array_remove(messages, last);
    return put(c->variables, "add_generation_prompt", json_true(), err);
}

static gesso_status prepare(conversation *c, template_traits traits, gesso_error *err) {
    json_t *messages = json_member(c->variables, "messages");
    if (!json_array_size(messages)) return error_set(err, GESSO_INVALID, "a chat needs a list of one or more messages");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const gesso_status status = tidy_message(json_array_get(messages, i), traits, &c->images, err);
        if (status == GESSO_OK) continue;
        error_prefix(err, "messages[%zu]", i);
        return status;
    }
    if (json_is_true(json_member(c->variables, "continue_final_message"))) TRY(take_opening(c, messages, err));
    if (!traits.late_system) TRY(fold_late_system(messages, err));
    TRY(tidy_tool_rounds(messages, traits, err));
    if (!json_member(c->variables, "add_generation_prompt"))
        TRY(put(c->variables, "add_generation_prompt", json_true(), err));
    return prepare_tools(c, traits, err);
}

gesso_status conversation_prepare(const json_t *chat, template_traits traits, conversation *out, gesso_error *err) {
    json_t *copy = json_deep_copy(chat);
    *out = (conversation){.variables = json_is_array(copy) ? json_pack("{so}", "messages", copy) : copy};
    const gesso_status status = out->variables ? prepare(out, traits, err) : error_no_memory(err);
    if (status != GESSO_OK) conversation_free(out);
    return status;
}

void conversation_free(conversation *c) {
    json_decref(c->variables);
    json_decref(c->tools);
    json_decref(c->opening);
    json_decref(c->images.parts);
    *c = (conversation){0};
}

json_t *conversation_preamble(const conversation *c) {
    const json_t *messages = json_member(c->variables, "messages");
    if (!c->tools && !is_system(messages, 0)) return NULL;
    json_t *variables = json_copy(c->variables), *opening = json_array();
    for (size_t i = 0; is_system(messages, i); i++) json_array_append(opening, json_array_get(messages, i));
    json_array_append_new(opening, json_pack("{ssss}", "role", "user", "content", "?"));
    if (json_object_set_new(variables, "messages", opening) == 0) return variables;
    json_decref(variables);
    return NULL;
}
