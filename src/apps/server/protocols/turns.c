#include "apps/server/protocols/turns.h"

/* The assistant's message that is under way. */
static json_t *assistant_turn(refusal *r, json_t *messages) {
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    if (string_is(json_member(last, "role"), "assistant")) return last;
    push(r, messages, json_pack("{ss}", "role", "assistant"));
    return r->status ? NULL : json_array_get(messages, json_array_size(messages) - 1);
}

/* The turn's list under `key`, made if need be. */
static json_t *list_in(refusal *r, json_t *turn, const char *key) {
    if (!json_member(turn, key)) put(r, turn, key, json_array());
    return json_member(turn, key);
}

void turns_add(refusal *r, json_t *messages, const char *role, json_t *content) {
    push(r, messages, json_pack("{ss sO}", "role", role, "content", content));
}

void turns_add_thought(refusal *r, json_t *messages, json_t *text) {
    if (!json_string_length(text)) return;
    json_t *turn = assistant_turn(r, messages);
    const json_t *before = json_member(turn, "reasoning_content");
    put(r, turn, "reasoning_content",
        !before ? json_incref(text)
                : json_pack("s%++%", json_string_value(before), json_string_length(before), "\n\n",
                            json_string_value(text), json_string_length(text)));
}

void turns_add_text(refusal *r, json_t *messages, json_t *text) {
    push(r, list_in(r, assistant_turn(r, messages), "content"), json_incref(text));
}

void turns_add_call(refusal *r, json_t *messages, json_t *id, json_t *name, json_t *arguments) {
    push(
        r, list_in(r, assistant_turn(r, messages), "tool_calls"),
        json_pack("{sO ss s{sO sO*}}", "id", id, "type", "function", "function", "name", name, "arguments", arguments));
}

static bool is_part(const json_t *value) { return json_is_string(value) || json_is_string(json_member(value, "type")); }

static json_t *as_part(json_t *value) {
    return is_part(value) ? json_incref(value) : json_pack("{ss sO}", "type", "result", "value", value);
}

void turns_add_result(refusal *r, json_t *messages, json_t *call_id, json_t *content, bool failed) {
    json_t *parts = failed ? json_pack("[s]", "The tool failed.") : json_array();
    for (size_t i = 0; i < json_array_size(content); i++) push(r, parts, as_part(json_array_get(content, i)));
    if (content && !json_is_array(content)) push(r, parts, as_part(content));
    push(r, messages, json_pack("{ss sO so}", "role", "tool", "tool_call_id", call_id, "content", parts));
}

void turns_add_summary(refusal *r, json_t *messages, const char *summary) {
    json_t *text = summary
                       ? json_pack("s+", "This is a summary of the conversation so far. Go on from it.\n\n", summary)
                       : json_string("[The conversation so far was summarized by another server, and cannot be read.]");
    turns_add(r, messages, "user", text);
    json_decref(text);
}

json_t *turns_id(refusal *r, const json_t *item, const char *key) {
    json_t *id = field_string(r, item, key);
    return id ? id : json_null();
}

json_t *turns_withdrawal(const char *name) { return json_pack("s++", "The tool ", name, " can no longer be called."); }
