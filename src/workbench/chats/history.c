#include "workbench/chats/history.h"

#include "workbench/chats/attachment.h"

static json_t *content_of(const json_t *message, bool with_images) {
    const json_t *typed = json_member(message, "content");
    json_t *images = json_member(message, "images"), *url = NULL;
    buffer whole = {0};
    if (json_array_size(images) && !with_images) buffer_append_string(&whole, "[An image that you cannot see.]\n");
    attachments_write(&whole, json_member(message, "files"));
    buffer_append(&whole, json_string_value(typed), json_string_length(typed));
    json_t *text = whole.failed ? NULL : json_stringn(buffer_text(&whole), whole.length);
    buffer_free(&whole);
    if (!json_array_size(images) || !with_images) return text;
    json_t *parts = json_array();
    size_t i = 0;
    json_array_foreach (images, i, url) json_push(&parts, json_pack("{ss sO}", "type", "image", "url", url));
    json_push(&parts, json_pack("{ss so}", "type", "text", "text", text));
    return parts;
}

static json_t *call_json(const json_t *call) {
    return json_pack("{sO ss s{sO sO}}", "id", json_member(call, "id"), "type", "function", "function", "name",
                     json_member(call, "name"), "arguments", json_member(call, "arguments"));
}

static json_t *message_json(const json_t *message, bool with_images) {
    const json_t *saved_calls = json_member(message, "tool_calls");
    json_t *calls = saved_calls ? json_array() : NULL;
    for (size_t i = 0; i < json_array_size(saved_calls); i++)
        json_push(&calls, call_json(json_array_get(saved_calls, i)));
    return json_pack("{sO so sO* so* sO* sO*}", "role", json_member(message, "role"), "content",
                     calls || !saved_calls ? content_of(message, with_images) : NULL, "reasoning_content",
                     json_member(message, "reasoning"), "tool_calls", calls, "tool_call_id",
                     json_member(message, "tool_call_id"), "name", json_member(message, "name"));
}

static json_t *lost_result_json(const json_t *call) {
    return json_pack("{ss ss sO sO}", "role", "tool", "content", "The chat was interrupted before this call ended.",
                     "tool_call_id", json_member(call, "id"), "name", json_member(call, "name"));
}

json_t *history_for_template(const char *system, const json_t *messages, size_t first, bool model_sees) {
    json_t *out =
        system && *system ? json_pack("[{ss so}]", "role", "system", "content", text_json(system)) : json_array();
    const json_t *calls = NULL; /* of the last message that is no result */
    size_t answered = 0;
    for (size_t i = first, count = json_array_size(messages); i < count; i++) {
        const json_t *message = json_array_get(messages, i);
        if (json_member(message, "tool_call_id")) {
            answered++;
        } else {
            /* A process that was killed leaves calls without results, which templates refuse. */
            for (; answered < json_array_size(calls); answered++)
                json_push(&out, lost_result_json(json_array_get(calls, answered)));
            calls = json_member(message, "tool_calls");
            answered = 0;
        }
        json_push(&out, message_json(message, model_sees || i + 1 == count));
    }
    return out;
}
