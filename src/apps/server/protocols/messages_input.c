#include "apps/server/protocols/messages_input.h"

#include <string.h>

#include "apps/server/protocols/settings.h"
#include "apps/server/protocols/tools.h"
#include "apps/server/protocols/turns.h"
#include "base/text.h"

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

typedef struct {
    refusal *r;
    json_t *messages, *tools;
} block_reader;

/* A tool with a type of its own, such as web search, is one that Anthropic would run or describe. It is skipped. */
static void add_tool(const block_reader *in, const json_t *tool, bool deferred) {
    refusal *r = in->r;
    if (json_member(tool, "type") && !has_type(tool, "custom")) return;
    const char *name = json_string_value(required(r, "tools[].name", field_string(r, tool, "name")));
    json_t *made = function_tool_json(name, field_string(r, tool, "description"), field_object(r, tool, "input_schema"),
                                      field_flag(r, tool, "strict", false));
    if (deferred) put(r, made, "defer_loading", json_true());
    push(r, in->tools, made);
}

/* The part that stands for a block: itself, unless it adds or removes a tool. The caller owns it. */
static json_t *part_of(const block_reader *in, json_t *block) {
    if (!has_type(block, "tool_addition") && !has_type(block, "tool_removal")) return json_incref(block);
    const json_t *tool = json_member(block, "tool"), *definition = json_member(tool, "definition");
    const char *name = json_text(definition ? definition : tool, "name");
    if (has_type(block, "tool_removal")) return turns_withdrawal(name);
    if (definition) add_tool(in, definition, true);
    return json_pack("{ss ss}", "type", "tool_reference", "tool_name", name);
}

/* Of the client's own tools, or of one that another server ran. */
static bool is_result(const json_t *block) { return text_ends_with(json_text(block, "type"), "tool_result"); }

static void read_result(const block_reader *in, const json_t *block) {
    turns_add_result(in->r, in->messages,
                     required(in->r, "tool_result.tool_use_id", field_string(in->r, block, "tool_use_id")),
                     json_member(block, "content"), field_flag(in->r, block, "is_error", false));
}

/* A compaction block replaces all the messages before it. One with no content has failed, and changes nothing. */
static void read_compaction(const block_reader *in, const json_t *block, size_t opening_count) {
    if (!field_string(in->r, block, "content")) return;
    while (json_array_size(in->messages) > opening_count)
        json_array_remove(in->messages, json_array_size(in->messages) - 1);
    turns_add_summary(in->r, in->messages, json_text(block, "content"));
    json_t *changes = field_array(in->r, block, "tool_changes"), *parts = json_array();
    for (size_t i = 0; i < json_array_size(changes); i++) push(in->r, parts, part_of(in, json_array_get(changes, i)));
    if (json_array_size(parts)) turns_add(in->r, in->messages, "system", parts);
    json_decref(parts);
}

static void read_assistant_block(const block_reader *in, json_t *block) {
    refusal *r = in->r;
    if (has_type(block, "thinking")) {
        turns_add_thought(r, in->messages, field_string(r, block, "thinking"));
    } else if (text_ends_with(json_text(block, "type"), "tool_use")) {
        json_t *id = required(r, "tool_use.id", field_string(r, block, "id"));
        json_t *name = required(r, "tool_use.name", field_string(r, block, "name"));
        turns_add_call(r, in->messages, id, name, json_member(block, "input"));
    } else if (is_result(block)) {
        read_result(in, block);
    } else if (has_type(block, "compaction")) {
        read_compaction(in, block, string_is(json_member(json_array_get(in->messages, 0), "role"), "system"));
    } else if (!has_type(block, "redacted_thinking") && !has_type(block, "fallback")) { /* they hold nothing to read */
        json_t *text = part_of(in, block);
        turns_add_text(r, in->messages, text);
        json_decref(text);
    }
}

/* Results become messages of their own, ahead of whatever else the user says. */
static void read_user_blocks(const block_reader *in, const char *role, const json_t *blocks) {
    json_t *parts = json_array();
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        json_t *block = json_array_get(blocks, i);
        if (is_result(block))
            read_result(in, block);
        else
            push(in->r, parts, part_of(in, block));
    }
    if (json_array_size(parts) || !json_array_size(blocks)) turns_add(in->r, in->messages, role, parts);
    json_decref(parts);
}

static void read_message(const block_reader *in, const json_t *message) {
    refusal *r = in->r;
    json_t *messages = in->messages;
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
        for (size_t i = 0; i < json_array_size(content); i++) read_assistant_block(in, json_array_get(content, i));
    else if (json_is_string(content))
        turns_add(r, messages, name, content);
    else
        read_user_blocks(in, name, content);
}

json_t *messages_read_chat(refusal *r, const served_model *served, const json_t *body) {
    json_t *chat = settings_new_chat(r, served, body, THINKING_OFF);
    const block_reader in = {r, json_array(), json_array()};
    const json_t *given = field_array(r, body, "messages"), *tools = field_array(r, body, "tools"), *tool;
    if (!json_array_size(given)) refuse_field(r, "messages", "must be a list of one or more messages");
    const bool defers = !tools_have_hosted_search(tools);
    for (size_t i = 0; (tool = json_array_get(tools, i)); i++)
        add_tool(&in, tool, field_flag(r, tool, "defer_loading", false) && defers);
    read_system(r, json_member(body, "system"), in.messages);
    for (size_t i = 0; i < json_array_size(given); i++) read_message(&in, json_array_get(given, i));

    /* In this protocol, an assistant's closing text is the start of the reply. */
    const json_t *last = json_array_get(in.messages, json_array_size(in.messages) - 1);
    if (string_is(json_member(last, "role"), "assistant") && !json_member(last, "tool_calls")) {
        put(r, chat, "continue_final_message", json_true());
        put(r, chat, "enable_thinking", json_false());
    }
    tools_refuse_if_hosted(r, tools, in.tools);
    tools_read_choice(r, body, chat);
    put(r, chat, "messages", in.messages);
    put(r, chat, "tools", in.tools);
    return chat;
}
