#include "server/protocols/messages_input.h"

#include <string.h>

#include "server/protocols/settings.h"
#include "server/protocols/turns.h"

/* Some clients open the system text with a line that differs on every request, and would defeat the prefix cache. */
static void push_system_text(refusal *r, json_t *parts, const json_t *string) {
    static const char billing[] = "x-anthropic-billing-header:";
    const char *text = json_string_value(string);
    if (!text) return;
    size_t skipped = 0;
    if (strncmp(text, billing, strlen(billing)) == 0) {
        skipped = strcspn(text, "\n");
        skipped += strspn(text + skipped, "\r\n");
    }
    if (skipped < json_string_length(string))
        push(r, parts, json_stringn(text + skipped, json_string_length(string) - skipped));
}

static void read_system(refusal *r, const json_t *system, json_t *messages) {
    if (system && !json_is_string(system) && !json_is_array(system))
        refuse_field(r, "system", "must be a string or a list of text blocks");
    json_t *parts = json_array();
    push_system_text(r, parts, system);
    for (size_t i = 0; i < json_array_size(system); i++)
        push_system_text(r, parts, required(r, "system[].text", field_string(r, json_array_get(system, i), "text")));
    if (json_array_size(parts)) turns_add(r, messages, "system", parts);
    json_decref(parts);
}

static void read_assistant_block(refusal *r, json_t *block, json_t *messages) {
    if (has_type(block, "thinking")) {
        turns_add_thought(r, messages, field_string(r, block, "thinking"));
    } else if (has_type(block, "tool_use")) {
        json_t *id = required(r, "tool_use.id", field_string(r, block, "id"));
        json_t *name = required(r, "tool_use.name", field_string(r, block, "name"));
        turns_add_call(r, messages, id, name, field_object(r, block, "input"));
    } else if (!has_type(block, "redacted_thinking")) {
        turns_add_text(r, messages, block);
    }
}

/* Results become messages of their own, ahead of whatever else the user says. */
static void read_user_blocks(refusal *r, const char *role, const json_t *blocks, json_t *messages) {
    json_t *parts = json_array();
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        json_t *block = json_array_get(blocks, i);
        if (has_type(block, "tool_result"))
            turns_add_result(r, messages, required(r, "tool_result.tool_use_id", field_string(r, block, "tool_use_id")),
                             json_member(block, "content"));
        else
            push(r, parts, json_incref(block));
    }
    if (json_array_size(parts) || !json_array_size(blocks)) turns_add(r, messages, role, parts);
    json_decref(parts);
}

static void read_message(refusal *r, const json_t *message, json_t *messages) {
    enum { USER, ASSISTANT, SYSTEM };
    required(r, "messages[].role", json_member(message, "role"));
    const int role = field_choice(r, message, "role", "user|assistant|system");
    json_t *content = json_member(message, "content");
    if (!json_is_string(content) && !json_is_array(content))
        refuse_field(r, "messages[].content", "must be a string or a list of blocks");
    if (r->status) return;
    const char *name = role == SYSTEM ? "system" : "user";
    if (role == ASSISTANT && json_is_string(content))
        turns_add_text(r, messages, content);
    else if (role == ASSISTANT)
        for (size_t i = 0; i < json_array_size(content); i++)
            read_assistant_block(r, json_array_get(content, i), messages);
    else if (json_is_string(content))
        turns_add(r, messages, name, content);
    else
        read_user_blocks(r, name, content, messages);
}

/* A tool with a type of its own, such as web search, is one that Anthropic would run or describe. It is skipped. */
static json_t *read_tools(refusal *r, const json_t *given) {
    json_t *tools = json_array();
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *tool = json_array_get(given, i);
        if (json_member(tool, "type") && !has_type(tool, "custom")) continue;
        const char *name = json_string_value(required(r, "tools[].name", field_string(r, tool, "name")));
        push(r, tools,
             function_tool_json(name, field_string(r, tool, "description"), field_object(r, tool, "input_schema"),
                                field_flag(r, tool, "strict", false)));
    }
    return tools;
}

json_t *messages_read_chat(refusal *r, const served_model *served, const json_t *body) {
    json_t *chat = settings_new_chat(r, served, body, body, "reasoning_effort", THINKING_OFF), *messages = json_array();
    const json_t *given = field_array(r, body, "messages");
    if (!json_array_size(given)) refuse_field(r, "messages", "must be a list of one or more messages");
    read_system(r, json_member(body, "system"), messages);
    for (size_t i = 0; i < json_array_size(given); i++) read_message(r, json_array_get(given, i), messages);

    /* In this protocol, a closing assistant message is the start of the reply. */
    if (string_is(json_member(json_array_get(messages, json_array_size(messages) - 1), "role"), "assistant")) {
        put(r, chat, "continue_final_message", json_true());
        put(r, chat, "enable_thinking", json_false());
    }
    put(r, chat, "messages", messages);
    if (settings_read_tool_choice(r, body, chat)) put(r, chat, "tools", read_tools(r, field_array(r, body, "tools")));
    return chat;
}
