#include "server/protocols/responses_input.h"

#include <string.h>

#include "server/protocols/settings.h"
#include "server/protocols/turns.h"

/* ---- Tools ---- */

/* A function keeps its own name unless another has it; then its namespace goes in front. */
static void offer_function(refusal *r, const json_t *tool, const char *space, json_t *tools, json_t *offered) {
    if (!has_type(tool, "function")) return; /* the other kinds are ones that OpenAI would run, or constrain */
    const char *name = json_string_value(required(r, "tools[].name", field_string(r, tool, "name")));
    if (!name) return;
    json_t *known_as =
        space && json_object_get(offered, name) ? json_pack("s++", space, "__", name) : json_string(name);
    put(r, offered, json_string_value(known_as), json_pack("{ss ss*}", "name", name, "namespace", space));
    push(r, tools,
         function_tool_json(json_string_value(known_as), field_string(r, tool, "description"),
                            field_object(r, tool, "parameters"), field_flag(r, tool, "strict", false)));
    json_decref(known_as);
}

static json_t *read_tools(refusal *r, const json_t *given, json_t *offered) {
    json_t *tools = json_array();
    for (size_t i = 0; i < json_array_size(given); i++)
        offer_function(r, json_array_get(given, i), NULL, tools, offered);
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *group = json_array_get(given, i);
        if (!has_type(group, "namespace")) continue;
        const json_t *members = field_array(r, group, "tools");
        for (size_t j = 0; j < json_array_size(members); j++)
            offer_function(r, json_array_get(members, j), field_word(r, group, "name"), tools, offered);
    }
    return tools;
}

/* The name by which the model knows the function of an earlier call. The caller owns it. */
static json_t *name_for_model(refusal *r, const json_t *call, const json_t *offered) {
    json_t *name = required(r, "function_call.name", field_string(r, call, "name"));
    const char *space = field_word(r, call, "namespace");
    json_t *qualified = name && space ? json_pack("s++", space, "__", json_string_value(name)) : NULL;
    if (qualified && json_object_get(offered, json_string_value(qualified))) return qualified;
    json_decref(qualified);
    return json_incref(name);
}

/* ---- Items ---- */

static void read_message(refusal *r, const json_t *item, json_t *messages) {
    required(r, "input[].role", json_member(item, "role"));
    field_choice(r, item, "role", "user|assistant|system|developer");
    json_t *content = required(r, "input[].content", json_member(item, "content"));
    if (r->status) return;
    const char *role = json_string_value(json_member(item, "role"));
    if (strcmp(role, "assistant") != 0)
        turns_add(r, messages, role, content);
    else if (!json_is_array(content))
        turns_add_text(r, messages, content);
    else
        for (size_t i = 0; i < json_array_size(content); i++) turns_add_text(r, messages, json_array_get(content, i));
}

static void read_reasoning(refusal *r, const json_t *item, json_t *messages) {
    const json_t *parts = field_array(r, item, "content");
    if (!json_array_size(parts)) parts = field_array(r, item, "summary");
    for (size_t i = 0; i < json_array_size(parts); i++)
        turns_add_thought(r, messages, field_string(r, json_array_get(parts, i), "text"));
}

static void read_item(refusal *r, const json_t *item, const json_t *offered, json_t *messages) {
    const char *type = field_word(r, item, "type");
    if (!type || !strcmp(type, "message")) {
        read_message(r, item, messages);
    } else if (!strcmp(type, "reasoning")) {
        read_reasoning(r, item, messages);
    } else if (!strcmp(type, "function_call")) {
        json_t *name = name_for_model(r, item, offered);
        turns_add_call(r, messages, required(r, "function_call.call_id", field_string(r, item, "call_id")), name,
                       json_member(item, "arguments"));
        json_decref(name);
    } else if (!strcmp(type, "function_call_output")) {
        turns_add_result(r, messages, required(r, "function_call_output.call_id", field_string(r, item, "call_id")),
                         json_member(item, "output"));
    } else if (strcmp(type, "web_search_call") != 0) { /* that one holds nothing that a model could use */
        refuse_field(r, "input", "has an item of type \"%.80s\", which is not supported", type);
    }
}

json_t *responses_read_chat(refusal *r, const served_model *served, const json_t *body, const json_t *items,
                            json_t *offered) {
    json_t *chat = settings_new_chat(r, served, body, field_object(r, body, "reasoning"), "effort", THINKING_UNSAID);
    if (settings_read_tool_choice(r, body, chat))
        put(r, chat, "tools", read_tools(r, field_array(r, body, "tools"), offered));
    json_t *messages = json_array(), *instructions = field_string(r, body, "instructions");
    if (json_string_length(instructions)) turns_add(r, messages, "system", instructions);
    for (size_t i = 0; i < json_array_size(items); i++) read_item(r, json_array_get(items, i), offered, messages);
    put(r, chat, "messages", messages);
    return chat;
}
