#include "apps/server/protocols/logprobs.h"

#include <math.h>
#include <string.h>

#include "base/utf8.h"

void logprobs_push(refusal *r, logprob_list *list, gesso_logprob token, bool in_text, const gesso_logprob *top,
                   size_t top_count) {
    if (!ARRAY_RESERVE(list->entries, list->capacity, list->count + 1)) {
        refuse_no_memory(r);
        return;
    }
    logprob_entry *entry = &list->entries[list->count++];
    *entry = (logprob_entry){.token = token, .in_text = in_text};
    for (size_t rank = 0; rank < top_count && top[rank].id >= 0; rank++) entry->top[entry->top_count++] = top[rank];
}

void logprobs_add(refusal *r, logprob_list *list, const gesso_event *event) {
    for (size_t i = event->uncounted_tokens; event->logprobs && i < event->token_count; i++)
        logprobs_push(r, list, (gesso_logprob){event->tokens[i], event->logprobs[i]}, event->in_text[i],
                      event->top_logprobs + i * event->top_logprob_count, event->top_logprob_count);
}

/* Part of a character is written as OpenAI writes it, such as "bytes:\xe2\x80", so that no two tokens look alike. So
 * is a NUL, which no key can hold. */
static json_t *spelling_json(const gesso_model *model, int32_t id) {
    size_t length = 0;
    const char *bytes = gesso_token_bytes(model, id, &length);
    if (utf8_is_valid(bytes, length) && !(length && memchr(bytes, 0, length)))
        return json_stringn(length ? bytes : "", length);
    buffer escaped = {0};
    buffer_append_string(&escaped, "bytes:");
    for (size_t i = 0; i < length; i++) buffer_printf(&escaped, "\\x%02x", (unsigned char)bytes[i]);
    json_t *spelling = escaped.failed ? NULL : buffer_json(&escaped);
    buffer_free(&escaped);
    return spelling;
}

static json_t *token_json(refusal *r, const gesso_model *model, gesso_logprob token) {
    size_t length = 0;
    const char *bytes = gesso_token_bytes(model, token.id, &length);
    json_t *numbers = json_array();
    for (size_t i = 0; i < length; i++) push(r, numbers, json_integer((unsigned char)bytes[i]));
    return json_pack("{si so so sf}", "id", token.id, "token", spelling_json(model, token.id), "bytes", numbers,
                     "logprob", token.logprob);
}

json_t *logprobs_content_json(refusal *r, const gesso_model *model, const logprob_list *list, size_t first, size_t end,
                              bool only_text) {
    json_t *content = json_array();
    for (size_t i = first; i < end; i++) {
        const logprob_entry *entry = &list->entries[i];
        if (only_text && !entry->in_text) continue;
        json_t *described = token_json(r, model, entry->token), *top = json_array();
        for (size_t rank = 0; rank < entry->top_count; rank++) push(r, top, token_json(r, model, entry->top[rank]));
        put(r, described, "top_logprobs", top);
        push(r, content, described);
    }
    return content;
}

/* Of tokens that are spelled alike, the first that is put stays. */
static void put_alternative(refusal *r, json_t *top, const gesso_model *model, gesso_logprob token) {
    json_t *spelling = spelling_json(model, token.id);
    const char *key = json_string_value(spelling);
    if (!json_object_get(top, key) && json_object_set_new(top, key, json_real(token.logprob)) != 0) refuse_no_memory(r);
    json_decref(spelling);
}

json_t *logprobs_completion_json(refusal *r, const gesso_model *model, logprob_list *list) {
    json_t *tokens = json_array(), *values = json_array(), *tops = json_array(), *offsets = json_array();
    for (; list->sent < list->count; list->sent++) {
        const logprob_entry *entry = &list->entries[list->sent];
        const bool known = !isnan(entry->token.logprob);
        json_t *top = known ? json_object() : json_null();
        for (size_t rank = 0; rank < entry->top_count; rank++) put_alternative(r, top, model, entry->top[rank]);
        if (known) put_alternative(r, top, model, entry->token);
        push(r, tokens, spelling_json(model, entry->token.id));
        push(r, values, known ? json_real(entry->token.logprob) : json_null());
        push(r, tops, top);
        push(r, offsets, count_json(list->characters));
        size_t length = 0;
        const char *bytes = gesso_token_bytes(model, entry->token.id, &length);
        for (size_t i = 0; entry->in_text && i < length; i++) list->characters += !utf8_is_continuation(bytes[i]);
    }
    return json_pack("{so so so so}", "tokens", tokens, "token_logprobs", values, "top_logprobs", tops, "text_offset",
                     offsets);
}
