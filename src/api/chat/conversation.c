#include "api/chat/conversation.h"

#include <inttypes.h>
#include <string.h>

#include "api/chat/parts.h"
#include "api/chat/schema.h"
#include "api/chat/tool_text.h"
#include "base/python_json.h"
#include "base/random.h"
#include "base/size.h"
#include "base/text.h"
#include "text/reply/harmony.h"
#include "text/reply/shape.h"
#include "text/trim.h"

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

/* Releases the text. */
static gesso_status put_text(json_t *object, const char *key, buffer *text, gesso_error *err) {
    json_t *string = text->failed ? NULL : json_stringn_nocheck(buffer_text(text), text->length);
    buffer_free(text);
    return put(object, key, string, err);
}

/* A tool's result may be any JSON. */
static void append_content(buffer *text, const json_t *content) {
    if (json_is_string(content))
        buffer_append(text, json_string_value(content), json_string_length(content));
    else if (content)
        append_json(text, json_incref((json_t *)content));
}

/* Sets a member to two texts, either of which may be absent, with a blank line between them. */
static gesso_status put_joined(json_t *object, const char *key, const json_t *first, const json_t *second,
                               gesso_error *err) {
    buffer text = {0};
    append_content(&text, first);
    if (text.length && json_string_length(second)) buffer_append_string(&text, "\n\n");
    append_content(&text, second);
    return put_text(object, key, &text, err);
}

/* Moves a message's text to the end of the one before it. */
static gesso_status join_to_previous(json_t *messages, size_t index, gesso_error *err) {
    json_t *first = json_array_get(messages, index - 1);
    TRY(put_joined(first, "content", json_member(first, "content"),
                   json_member(json_array_get(messages, index), "content"), err));
    json_array_remove(messages, index);
    return GESSO_OK;
}

/* ---- One message ---- */

static gesso_status flatten_content(json_t *message, part_reader *parts, gesso_error *err) {
    const json_t *content = json_member(message, "content");
    if (!content && json_is_string(json_member(message, "refusal")))
        return put(message, "content", json_incref(json_member(message, "refusal")), err);
    if (json_is_string(content) || (content && !json_is_array(content) && member_is(message, "role", "tool")))
        return GESSO_OK; /* templates have their own ways to write a structured result */
    if (content && !json_is_array(content))
        return error_set(err, GESSO_INVALID, "content must be a string, a list of parts or null");
    buffer text = {0};
    const gesso_status status = parts_append(parts, content, &text, err);
    if (status == GESSO_OK) return put_text(message, "content", &text, err);
    buffer_free(&text);
    return status;
}

/* Arguments that hold no object, such as those of a call that was cut, are shown to the model as they were written. */
static gesso_status parse_arguments(json_t *function, bool replayed, gesso_error *err) {
    if (!json_is_string(json_member(function, "name")))
        return error_set(err, GESSO_INVALID, "a tool call needs a function with a name");
    json_t *arguments = json_member(function, "arguments"), *parsed = NULL;
    const char *text = json_string_value(arguments);
    if (!arguments || (text && !text[strspn(text, " \t\r\n")])) return put(function, "arguments", json_object(), err);
    if (json_is_object(arguments)) return GESSO_OK;
    const gesso_status status =
        text ? json_parse(text, json_string_length(arguments), "a tool call's arguments", &parsed, err) : GESSO_OK;
    if (json_is_object(parsed)) return put(function, "arguments", parsed, err);
    json_decref(parsed);
    if (replayed && status != GESSO_NO_MEMORY)
        return put(function, "arguments", json_pack("{sO}", "invalid_arguments", arguments), err);
    return status != GESSO_OK ? status : error_set(err, GESSO_INVALID, "a tool call's arguments must be a JSON object");
}

/* A message of a role that the template would pass over becomes a user turn, which starts with the role's name. */
static gesso_status keep_unknown_role(json_t *message, const chat_template *template, gesso_error *err) {
    static const char *const usual[] = {"system", "developer", "user", "assistant", "tool"};
    const json_t *role = json_member(message, "role");
    for (size_t i = 0; i < COUNT(usual); i++)
        if (json_is_text(role, usual[i])) return GESSO_OK;
    bool dropped = false;
    TRY(template_drops_role(template, role, &dropped, err));
    if (!dropped) return GESSO_OK;
    TRY(put_joined(message, "content", role, json_member(message, "content"), err));
    return put(message, "role", json_string("user"), err);
}

/* Mistral's templates take only ids of nine characters. The same id always becomes the same one. */
static gesso_status shorten_id(json_t *object, const char *key, gesso_error *err) {
    const char *id = json_text(object, key);
    if (strlen(id) == 9 && strspn(id, "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ") == 9)
        return GESSO_OK;
    uint64_t hash = 0xCBF29CE484222325U; /* FNV-1a */
    for (; *id; id++) hash = (hash ^ (unsigned char)*id) * 0x100000001B3U;
    return put(object, key, json_sprintf("%09" PRIx64, (hash ^ hash >> 36) & 0xFFFFFFFFF), err);
}

/* If the template cannot take both beside a call, the text joins the thought. */
static gesso_status rename_thought(json_t *message, bool takes_one, gesso_error *err) {
    const json_t *thought = json_member(message, "reasoning_content");
    if (!json_string_length(thought) || json_member(message, "thinking")) return GESSO_OK;
    const bool joins = takes_one && json_member(message, "tool_calls");
    TRY(put_joined(message, "thinking", thought, joins ? json_member(message, "content") : NULL, err));
    return joins ? put(message, "content", json_string(""), err) : GESSO_OK;
}

static gesso_status tidy_message(json_t *message, template_traits traits, part_reader *parts, gesso_error *err) {
    if (!json_is_string(json_member(message, "role"))) return error_set(err, GESSO_INVALID, "a message needs a role");
    if (!traits.developer_role && member_is(message, "role", "developer"))
        TRY(put(message, "role", json_string("system"), err));
    TRY(flatten_content(message, parts, err));
    TRY(keep_unknown_role(message, traits.template, err));

    json_t *reasoning = json_member(message, "reasoning"); /* the other name that clients use */
    if (json_is_string(reasoning)) {
        if (!json_member(message, "reasoning_content"))
            TRY(put(message, "reasoning_content", json_incref(reasoning), err));
        json_object_del(message, "reasoning");
    }

    const json_t *calls = json_member(message, "tool_calls");
    if (calls && !json_is_array(calls)) return error_set(err, GESSO_INVALID, "tool_calls must be a list");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        TRY(parse_arguments(tool_function(json_array_get(calls, i)), parts->replayed, err));
        if (traits.short_ids) TRY(shorten_id(json_array_get(calls, i), "id", err));
    }
    if (traits.short_ids && member_is(message, "role", "tool")) TRY(shorten_id(message, "tool_call_id", err));
    if (!json_array_size(calls)) json_object_del(message, "tool_calls"); /* Llama's template asks only if it is there */
    return GESSO_OK;
}

/* The user's newest message, or SIZE_MAX if the model has spoken since. Files alone, right after a tool's result, are
 * how some agents pass on what that tool read. */
static size_t newest_message(const json_t *messages, bool continues) {
    size_t end = json_array_size(messages) - continues;
    while (end && is_system(messages, end - 1)) end--;
    if (!has_role(messages, end - 1, "user")) return SIZE_MAX;
    const bool is_result = has_role(messages, end - 2, "tool") &&
                           !parts_have_words(json_member(json_array_get(messages, end - 1), "content"));
    return is_result ? SIZE_MAX : end - 1;
}

static gesso_status tidy_messages(conversation *c, template_traits traits, history_rule history, gesso_error *err) {
    json_t *messages = json_member(c->variables, "messages");
    const size_t newest = newest_message(messages, json_is_true(json_member(c->variables, "continue_final_message")));
    size_t images = 0;
    for (size_t i = 0; i < json_array_size(messages); i++)
        images += parts_count_images(json_member(json_array_get(messages, i), "content"));
    /* The oldest go many at a time, since each time changes the prompt's start. */
    const size_t surplus = round_up(images - size_min(images, CHAT_IMAGES_MAX), CHAT_IMAGES_MAX / 2);
    part_reader parts = {&c->images, json_member(c->variables, "tools"),
                         .images_to_omit = history == HISTORY_BLIND ? images : surplus};
    for (size_t i = 0; i < json_array_size(messages); i++) {
        parts.replayed = history != HISTORY_STRICT && i != newest;
        const gesso_status status = tidy_message(json_array_get(messages, i), traits, &parts, err);
        if (status == GESSO_OK) continue;
        error_prefix(err, "messages[%zu]", i);
        return status;
    }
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
 * thoughts are not shown, so there it opens the model's next message. gpt-oss's takes the text for a thought. */
static gesso_status move_text_from_calls(json_t *messages, size_t caller, size_t end, bool current, gesso_error *err) {
    json_t *message = json_array_get(messages, caller), *next = json_array_get(messages, end);
    const json_t *text = json_member(message, "content");
    if (!json_string_length(text) || (!current && !member_is(next, "role", "assistant"))) return GESSO_OK;
    if (current)
        TRY(put_joined(message, "reasoning_content", json_member(message, "reasoning_content"), text, err));
    else
        TRY(put_joined(next, "content", text, json_member(next, "content"), err));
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

/* Leaves the first call and its result, and moves the others to a message after those. */
static gesso_status split_calls(json_t *messages, size_t caller, size_t end, gesso_error *err) {
    json_t *message = json_array_get(messages, caller), *calls = json_member(message, "tool_calls");
    json_t *rest = json_pack("{ss ss sO}", "role", "assistant", "content", "", "tool_calls", calls);
    if (json_array_insert_new(messages, size_min(caller + 2, end), rest) != 0) return error_no_memory(err);
    TRY(put(message, "tool_calls", json_pack("[O]", json_array_get(calls, 0)), err));
    json_array_remove(calls, 0);
    return GESSO_OK;
}

/* Leaves the text in a message of its own, with the calls in the next. */
static gesso_status split_text_from_calls(json_t *messages, size_t caller, gesso_error *err) {
    json_t *message = json_array_get(messages, caller), *calling = json_copy(message);
    if (json_array_insert_new(messages, caller + 1, calling) != 0) return error_no_memory(err);
    json_object_del(message, "tool_calls");
    json_object_del(calling, "reasoning_content");
    return put(calling, "content", json_string(""), err);
}

static gesso_status write_calls_as_text(json_t *message, call_notation notation, gesso_error *err) {
    buffer text = {0};
    append_content(&text, json_member(message, "content"));
    if (text.length) buffer_append_byte(&text, '\n');
    tool_text_calls(json_member(message, "tool_calls"), notation, &text);
    json_object_del(message, "tool_calls");
    return put_text(message, "content", &text, err);
}

/* For a template that knows no results, or that would drop one whose call has gone from the history. */
static gesso_status write_results_as_text(json_t *messages, template_traits traits, gesso_error *err) {
    bool after_call = false, after_result = false;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        const bool is_result = has_role(messages, i, "tool"), joins = after_result;
        if (!is_result) after_call = json_member(message, "tool_calls");
        after_result = is_result && (traits.drops_results || (traits.drops_lone_results && !after_call));
        if (!after_result) continue;
        buffer text = {0};
        tool_text_result(json_member(message, "content"), &text);
        TRY(put_text(message, "content", &text, err));
        TRY(put(message, "role", json_string("user"), err));
        if (joins) TRY(join_to_previous(messages, i--, err));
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
        json_t *message = json_array_get(messages, caller);
        if (traits.text_or_thought)
            TRY(move_text_from_calls(messages, caller, end, json_array_size(messages) - caller <= current, err));
        if (traits.drops_calls)
            TRY(write_calls_as_text(message, traits.calls, err));
        else if (traits.drops_call_text && json_string_length(json_member(message, "content")))
            TRY(split_text_from_calls(messages, caller, err));
        else if (traits.single_calls && json_array_size(json_member(message, "tool_calls")) > 1)
            TRY(split_calls(messages, caller, end, err));
        if (!traits.results_inline || traits.drops_calls || end == caller + 1) continue;
        TRY(move_text_from_calls(messages, caller, end, json_array_size(messages) - caller <= current, err));
        if (traits.tool_responses && has_role(messages, end, "assistant"))
            TRY(embed_results(messages, caller, end, err));
    }
    return write_results_as_text(messages, traits, err);
}

/* ---- The whole ---- */

/* Into a neighbour, not to the front: that would change the prefix that the cache holds. After a tool's result it joins
 * that result, since at a new user turn templates drop the thoughts before it, which changes the prefix too. */
static gesso_status fold_system(json_t *messages, size_t first, gesso_error *err) {
    for (size_t i = first; i < json_array_size(messages); i++) {
        if (!is_system(messages, i)) continue;
        const bool backwards = i && !has_role(messages, i - 1, "assistant");
        if (!backwards) TRY(put(json_array_get(messages, i), "role", json_string("user"), err));
        if (backwards)
            TRY(join_to_previous(messages, i--, err));
        else if (has_role(messages, i + 1, "user"))
            TRY(join_to_previous(messages, i + 1, err));
    }
    return GESSO_OK;
}

static bool is_result_in_tags(const json_t *message) {
    const char *text = json_text(message, "content"), *close = "</tool_response>";
    const text_range kept = text_trimmed(text, strlen(text));
    return text_starts_with(text + kept.start, "<tool_response>") && kept.end >= strlen(close) &&
           text_starts_with(text + kept.end - strlen(close), close);
}

static bool counts_as_user(const json_t *messages, size_t index, template_traits traits) {
    return has_role(messages, index, "user") &&
           !(traits.needs_question && is_result_in_tags(json_array_get(messages, index)));
}

/* An empty turn, for a template that cannot do without one. */
static gesso_status open_with_user(json_t *messages, template_traits traits, bool has_tools, gesso_error *err) {
    size_t first = 0;
    while (is_system(messages, first)) first++;
    size_t user = first;
    while (user < json_array_size(messages) && !counts_as_user(messages, user, traits)) user++;
    const bool must_open = traits.user_first || (traits.tools_in_turn && has_tools);
    const bool is_wanted =
        user == json_array_size(messages) ? must_open || traits.needs_user : must_open && user > first;
    if (!is_wanted) return GESSO_OK;
    json_t *turn = json_pack("{ssss}", "role", "user", "content", "");
    return json_array_insert_new(messages, first, turn) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status join_runs(json_t *messages, gesso_error *err) {
    for (size_t i = 1; i < json_array_size(messages); i++) {
        const json_t *before = json_array_get(messages, i - 1), *message = json_array_get(messages, i);
        const bool calls = json_member(before, "tool_calls") || json_member(message, "tool_calls");
        if (has_role(messages, i - 1, json_text(message, "role")) && !has_role(messages, i, "tool") && !calls)
            TRY(join_to_previous(messages, i--, err));
    }
    return GESSO_OK;
}

/* To such a template, two turns with only calls and results between them are a run. A user's second turn joins the
 * result before it, and an assistant's first one joins its second. */
static gesso_status join_across_rounds(json_t *messages, gesso_error *err) {
    for (size_t i = 0, last = SIZE_MAX; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (has_role(messages, i, "tool") || json_member(message, "tool_calls")) continue;
        if (!has_role(messages, last, json_text(message, "role"))) {
            last = i;
        } else if (has_role(messages, i, "assistant")) {
            TRY(put_joined(message, "content", json_member(json_array_get(messages, last), "content"),
                           json_member(message, "content"), err));
            json_array_remove(messages, last);
            last = --i;
        } else if (has_role(messages, i - 1, "tool")) {
            TRY(join_to_previous(messages, i--, err));
        } else { /* after calls that got no result */
            TRY(put(message, "role", json_string("tool"), err));
            TRY(shorten_id(message, "tool_call_id", err));
        }
    }
    return GESSO_OK;
}

/* Puts the system text at the start of the last user turn, as the template itself would if that turn were the last. */
static gesso_status move_system_to_last_turn(json_t *messages, gesso_error *err) {
    size_t user = json_array_size(messages) - 1;
    if (!is_system(messages, 0) || has_role(messages, user, "user")) return GESSO_OK;
    while (user && !has_role(messages, user, "user")) user--;
    if (!user) return GESSO_OK;
    json_t *turn = json_array_get(messages, user);
    TRY(put_joined(turn, "content", json_member(json_array_get(messages, 0), "content"), json_member(turn, "content"),
                   err));
    json_array_remove(messages, 0);
    return GESSO_OK;
}

/* Templates cut a thought out of a message at its markers, and would cut as well at a marker that the text only quotes.
 * The guard splits each such marker until the prompt has been rendered. A thought that opens the text is a real one. */
static gesso_status guard_quoted_markers(conversation *c, json_t *message, reply_markers markers, gesso_error *err) {
    const json_t *content = json_member(message, "content");
    if (!json_is_string(content) || !markers.thought_open) return GESSO_OK;
    const char *text = json_string_value(content), *end = text + json_string_length(content);
    const char *at = text + strspn(text, " \n"), *copied = text;
    if (text_starts_with(at, markers.thought_open)) {
        const char *close = strstr(at, markers.thought_close);
        at = close ? close + 1 : end;
    }
    buffer guarded = {0};
    for (; (at = memchr(at, *markers.thought_open, (size_t)(end - at))); at++) {
        if (!text_starts_with(at, markers.thought_open) && !text_starts_with(at, markers.thought_close)) continue;
        if (!*c->guard) snprintf(c->guard, sizeof c->guard, "[%016" PRIx64 "]", random_fresh_seed());
        const char *middle = at + size_min(strlen(markers.thought_open), strlen(markers.thought_close)) / 2;
        buffer_append(&guarded, copied, (size_t)(middle - copied));
        buffer_append_string(&guarded, c->guard);
        copied = middle;
    }
    if (copied == text) return GESSO_OK;
    buffer_append(&guarded, copied, (size_t)(end - copied));
    return put_text(message, "content", &guarded, err);
}

static gesso_status check_tools(const json_t *tools, gesso_error *err) {
    if (tools && !json_is_array(tools)) return error_set(err, GESSO_INVALID, "tools must be a list");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (!json_is_object(json_array_get(tools, i)))
            return error_set(err, GESSO_INVALID, "tools[%zu] must be an object", i);
    return GESSO_OK;
}

/* Adds a paragraph to the system text, and releases it. */
static gesso_status extend_system_text(json_t *messages, buffer *paragraph, gesso_error *err) {
    buffer text = {.failed = paragraph->failed};
    if (!is_system(messages, 0))
        text.failed |= json_array_insert_new(messages, 0, json_pack("{ss}", "role", "system")) != 0;
    append_content(&text, json_member(json_array_get(messages, 0), "content"));
    if (text.length) buffer_append_string(&text, "\n\n");
    buffer_append(&text, paragraph->data, paragraph->length);
    buffer_free(paragraph);
    return put_text(json_array_get(messages, 0), "content", &text, err);
}

static gesso_status write_documents_as_text(json_t *messages, const json_t *documents, gesso_error *err) {
    if (!json_array_size(documents)) return GESSO_OK;
    buffer text = {0};
    buffer_append_string(&text, "You can use these documents:");
    for (size_t i = 0; i < json_array_size(documents); i++) {
        buffer_append_byte(&text, '\n');
        python_json_append(&text, json_array_get(documents, i), (python_style){0});
    }
    return extend_system_text(messages, &text, err);
}

static gesso_status declare_in_system(json_t *messages, const json_t *tools, gesso_error *err) {
    if (!is_system(messages, 0) &&
        json_array_insert_new(
            messages, 0,
            json_pack("{ss ss}", "role", "system", "content", "You are a helpful assistant with some tools.")) != 0)
        return error_no_memory(err);
    buffer text = {0};
    tool_text_declare(tools, &text);
    return put_text(json_array_get(messages, 0), "tools", &text, err);
}

/* The prompt's start has the same tools whatever `tool_choice` says, and none that come late, so that its cache lasts.
 */
static gesso_status prepare_tools(conversation *c, template_traits traits, gesso_error *err) {
    json_t *tools = json_member(c->variables, "tools");
    if (json_array_size(tools)) TRY(tools_simplify(tools, &c->tools, err));
    json_t *shown = traits.plain_schemas && c->tools ? tools_describe_keywords(c->tools, traits)
                    : tools                          ? json_copy(tools)
                                                     : json_array();
    TRY(put(c->variables, "tools", shown, err));
    for (size_t i = json_array_size(shown); i--;)
        if (tool_is_deferred(json_array_get(shown, i))) json_array_remove(shown, i);
    if (c->tools && traits.tools_in_system) TRY(declare_in_system(json_member(c->variables, "messages"), shown, err));
    if (c->tools && traits.drops_tools) {
        buffer offer = {0};
        tool_text_offer(shown, traits.calls, &offer);
        TRY(extend_system_text(json_member(c->variables, "messages"), &offer, err));
    }
    return json_array_size(shown) && !traits.drops_tools ? GESSO_OK : put(c->variables, "tools", json_null(), err);
}

static gesso_status take_opening(conversation *c, json_t *messages, reply_format format, gesso_error *err) {
    const size_t last = json_array_size(messages) - 1;
    const json_t *message = json_array_get(messages, last);
    if (!last || !has_role(messages, last, "assistant") || json_member(message, "tool_calls"))
        return error_set(err, GESSO_INVALID, "only an assistant's text, after another message, can be continued");
    buffer opening = {0};
    if (format.thoughts == THOUGHTS_HARMONY) buffer_append_string(&opening, HARMONY_ANSWER);
    append_content(&opening, json_member(message, "content"));
    c->opening = opening.failed ? NULL : json_stringn_nocheck(buffer_text(&opening), opening.length);
    buffer_free(&opening);
    if (!c->opening) return error_no_memory(err);
    json_array_remove(messages, last);
    return put(c->variables, "add_generation_prompt", json_true(), err);
}

/* gpt-oss knows three efforts, and cannot be told not to think. */
static gesso_status settle_effort(json_t *variables, gesso_error *err) {
    const json_t *effort = json_member(variables, "reasoning_effort");
    const bool least = effort ? json_is_text(effort, "none") || json_is_text(effort, "minimal")
                              : json_is_false(json_member(variables, "enable_thinking"));
    if (!least && !json_is_text(effort, "xhigh") && !json_is_text(effort, "max")) return GESSO_OK;
    return put(variables, "reasoning_effort", json_string(least ? "low" : "high"), err);
}

static gesso_status prepare(conversation *c, template_traits traits, history_rule history, gesso_error *err) {
    json_t *messages = json_member(c->variables, "messages");
    if (!json_array_size(messages)) return error_set(err, GESSO_INVALID, "a chat needs a list of one or more messages");
    TRY(check_tools(json_member(c->variables, "tools"), err));
    TRY(tidy_messages(c, traits, history, err));
    if (json_is_true(json_member(c->variables, "continue_final_message")))
        TRY(take_opening(c, messages, traits.format, err));
    TRY(prepare_tools(c, traits, err));
    if (traits.drops_documents) TRY(write_documents_as_text(messages, json_member(c->variables, "documents"), err));
    if (!traits.late_system) TRY(fold_system(messages, traits.lacks_system ? 0 : 1, err));
    TRY(tidy_tool_rounds(messages, traits, err));
    for (size_t i = 0; traits.reads_thinking && i < json_array_size(messages); i++)
        TRY(rename_thought(json_array_get(messages, i), traits.text_or_thought, err));
    TRY(open_with_user(messages, traits, json_member(c->variables, "tools"), err));
    if (traits.alternates) TRY(join_runs(messages, err));
    if (traits.alternates && traits.skips_rounds) TRY(join_across_rounds(messages, err));
    if (traits.format.thoughts == THOUGHTS_HARMONY) TRY(settle_effort(c->variables, err));
    if (traits.system_in_last_turn) TRY(move_system_to_last_turn(messages, err));
    for (size_t i = 0; i < json_array_size(messages); i++)
        TRY(guard_quoted_markers(c, json_array_get(messages, i), reply_format_markers(traits.format), err));
    if (json_member(c->variables, "add_generation_prompt")) return GESSO_OK;
    return put(c->variables, "add_generation_prompt", json_true(), err);
}

gesso_status conversation_prepare(const json_t *chat, template_traits traits, history_rule history, conversation *out,
                                  gesso_error *err) {
    json_t *copy = json_deep_copy(chat);
    *out = (conversation){.template = traits.template,
                          .variables = json_is_array(copy) ? json_pack("{so}", "messages", copy) : copy};
    const gesso_status status = out->variables ? prepare(out, traits, history, err) : error_no_memory(err);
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

static gesso_status render(const conversation *c, const json_t *variables, buffer *out, gesso_error *err) {
    if (!*c->guard) return chat_template_render(c->template, variables, out, err);
    buffer guarded = {0};
    const gesso_status status = chat_template_render(c->template, variables, &guarded, err);
    const size_t length = strlen(c->guard);
    const char *rest = buffer_text(&guarded), *end = rest + guarded.length;
    for (const char *guard; (guard = memmem(rest, (size_t)(end - rest), c->guard, length)); rest = guard + length)
        buffer_append(out, rest, (size_t)(guard - rest));
    buffer_append(out, rest, (size_t)(end - rest));
    buffer_free(&guarded);
    return status;
}

gesso_status conversation_render(const conversation *c, buffer *out, gesso_error *err) {
    TRY(render(c, c->variables, out, err));
    buffer_append(out, json_string_value(c->opening), json_string_length(c->opening));
    return out->failed ? error_no_memory(err) : GESSO_OK;
}

size_t conversation_preamble_bytes(const conversation *c, const buffer *prompt) {
    const json_t *messages = json_member(c->variables, "messages");
    if (!c->tools && !is_system(messages, 0)) return 0;
    json_t *variables = json_copy(c->variables), *opening = json_array();
    for (size_t i = 0; is_system(messages, i); i++) json_array_append(opening, json_array_get(messages, i));
    json_array_append_new(opening, json_pack("{ssss}", "role", "user", "content", "?"));
    buffer other = {0};
    size_t shared = 0;
    if (json_object_set_new(variables, "messages", opening) == 0 && render(c, variables, &other, NULL) == GESSO_OK)
        while (shared < size_min(other.length, prompt->length) && other.data[shared] == prompt->data[shared]) shared++;
    buffer_free(&other);
    json_decref(variables);
    return shared;
}
