#include "server/protocols/turns.h"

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

void turns_add_result(refusal *r, json_t *messages, json_t *call_id, json_t *content) {
    push(r, messages, json_pack("{ss sO sO*}", "role", "tool", "tool_call_id", call_id, "content", content));
}
