#include "apps/server/protocols/chat_input.h"

#include "apps/server/protocols/settings.h"
#include "apps/server/protocols/tools.h"

/* Puts a custom tool's call, and the older `function_call` with its result, into the usual form. */
static void convert_calls(refusal *r, json_t *message) {
    json_t *older = json_member(message, "function_call"), *call;
    if (older && !json_member(message, "tool_calls"))
        put(r, message, "tool_calls", json_pack("[{ss sO}]", "type", "function", "function", older));
    if (string_is(json_member(message, "role"), "function")) put(r, message, "role", json_string("tool"));
    for (size_t i = 0; (call = json_array_get(json_member(message, "tool_calls"), i)); i++) {
        const json_t *custom = json_member(call, "custom");
        if (!custom) continue;
        put(r, call, "function",
            json_pack("{sO* so}", "name", json_member(custom, "name"), "arguments",
                      custom_arguments_json(json_member(custom, "input"))));
        put(r, call, "type", json_string("function"));
    }
}

/* A template would render a misspelt `content` as an empty turn, and the model would answer that. */
static json_t *read_messages(refusal *r, const json_t *body) {
    json_t *messages = required(r, "messages", field_array(r, body, "messages")), *message;
    for (size_t i = 0; (message = json_array_get(messages, i)); i++) {
        convert_calls(r, message);
        const json_t *role = json_member(message, "role");
        if (role && !string_is(role, "assistant") && !string_is(role, "tool") && !json_member(message, "content"))
            refuse_field(r, "messages", "need content, and messages[%zu] has none", i);
    }
    return json_incref(messages);
}

static json_t *read_tools(refusal *r, const json_t *given) {
    json_t *tools = json_array(), *tool;
    for (size_t i = 0; (tool = json_array_get(given, i)); i++) {
        const json_t *custom = has_type(tool, "custom") ? json_member(tool, "custom") : NULL;
        const char *name = json_text_or_null(custom ? custom : json_member(tool, "function"), "name");
        if (!name) refuse_field(r, "tools", "must each be a function with a name, and tools[%zu] is not", i);
        push(r, tools, custom ? custom_tool_json(r, name, custom) : json_incref(tool));
    }
    return tools;
}

json_t *chat_read(refusal *r, const served_model *served, const json_t *body) {
    json_t *chat = settings_new_chat(r, served, body, THINKING_UNSAID), *tools = field_array(r, body, "tools");
    json_t *documents = field_array(r, body, "documents");
    put(r, chat, "messages", read_messages(r, body));
    if (tools) put(r, chat, "tools", read_tools(r, tools));
    if (documents) put(r, chat, "documents", json_incref(documents));
    tools_read_choice(r, body, chat);
    if (field_flag(r, body, "continue_final_message", false)) put(r, chat, "continue_final_message", json_true());
    if (!field_flag(r, body, "add_generation_prompt", true)) put(r, chat, "add_generation_prompt", json_false());
    return chat;
}
