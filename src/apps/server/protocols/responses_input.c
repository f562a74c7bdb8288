#include "apps/server/protocols/responses_input.h"

#include <stdio.h>
#include <string.h>

#include "apps/server/protocols/responses_tools.h"
#include "apps/server/protocols/settings.h"
#include "apps/server/protocols/tools.h"
#include "apps/server/protocols/turns.h"
#include "base/size.h"
#include "base/text.h"

/* ---- Gathering the items ---- */

void responses_refuse_missing(refusal *r, const char *id) {
    refuse(r, MHD_HTTP_NOT_FOUND, "there is no stored response \"%.80s\"; it may have expired", id);
}

static void add_history(refusal *r, response_store *responses, const char *id, json_t *items) {
    json_t *stored = NULL;
    if (!response_store_get(responses, id, &stored)) {
        responses_refuse_missing(r, id);
        r->field = "previous_response_id";
        r->code = "previous_response_not_found";
    } else if (json_array_extend(items, json_member(stored, "items")) != 0 ||
               json_array_extend(items, json_member(json_member(stored, "response"), "output")) != 0) {
        refuse_no_memory(r);
    }
    json_decref(stored);
}

static bool is_reference(const json_t *item) {
    return has_type(item, "item_reference") ||
           (!json_member(item, "type") && !json_member(item, "role") && json_is_string(json_member(item, "id")));
}

/* The digits of an output item's id start with its response's. The caller owns the result, which is NULL if memory ran
 * out. */
static json_t *resolve(response_store *responses, json_t *reference) {
    const char *id = json_text(reference, "id"), *digits = strchr(id, '_');
    char response_id[sizeof "resp_" + ID_DIGITS];
    snprintf(response_id, sizeof response_id, "resp_%.*s", ID_DIGITS, digits ? digits + 1 : "");
    json_t *stored = NULL, *found = reference, *item;
    if (response_store_get(responses, response_id, &stored) && !stored) return NULL;
    for (size_t i = 0; (item = json_array_get(json_member(json_member(stored, "response"), "output"), i)); i++)
        if (string_is(json_member(item, "id"), id)) found = item;
    json_incref(found);
    json_decref(stored);
    return found;
}

static void update_setting(refusal *r, json_t *body, const json_t *update, const char *name) {
    json_t *given = field_object(r, update, name), *before = field_object(r, body, name);
    if (!given) return;
    json_t *merged = before ? json_copy(before) : json_object();
    if (json_object_update(merged, given) != 0) refuse_no_memory(r);
    put(r, body, name, merged);
}

json_t *responses_read_items(refusal *r, response_store *responses, json_t *body) {
    json_t *items = json_array(), *input = json_member(body, "input"), *item;
    const char *previous = field_word(r, body, "previous_response_id");
    if (previous && !r->status) add_history(r, responses, previous, items);
    if (!previous) required(r, "input", input);
    if (json_is_string(input))
        push(r, items, json_pack("{ss sO}", "role", "user", "content", input));
    else if (input && !json_is_array(input))
        refuse_field(r, "input", "must be a string or a list of items");
    for (size_t i = 0; (item = json_array_get(input, i)) && !r->status; i++)
        push(r, items, is_reference(item) ? resolve(responses, item) : json_incref(item));
    for (size_t i = 0; (item = json_array_get(items, i)); i++) {
        if (!has_type(item, "configuration_update")) continue;
        update_setting(r, body, item, "reasoning");
        update_setting(r, body, item, "text");
    }
    return items;
}

/* ---- Reading them ---- */

typedef struct {
    refusal *r;
    tool_offer offer;
    json_t *messages;
    bool begun; /* there has been more than instructions */
} item_reader;

/* Takes the reference. */
static void add_note(const item_reader *in, const char *role, json_t *content) {
    turns_add(in->r, in->messages, role, content);
    json_decref(content);
}

static void read_message(item_reader *in, json_t *item) {
    refusal *r = in->r;
    required(r, "input[].role", json_member(item, "role"));
    field_choice(r, item, "role", "user|assistant|system|developer");
    json_t *content = json_member(item, "content");
    if (!string_is(json_member(item, "role"), "assistant")) required(r, "input[].content", content);
    if (r->status || !content) return;
    const char *role = json_text(item, "role");
    in->begun |= !strcmp(role, "user") || !strcmp(role, "assistant");
    if (strcmp(role, "assistant") != 0)
        turns_add(r, in->messages, role, content);
    else if (!json_is_array(content))
        turns_add_text(r, in->messages, content);
    else
        for (size_t i = 0; i < json_array_size(content); i++)
            turns_add_text(r, in->messages, json_array_get(content, i));
}

static void read_reasoning(item_reader *in, json_t *item) {
    const json_t *parts = field_array(in->r, item, "content");
    if (!json_array_size(parts)) parts = field_array(in->r, item, "summary");
    for (size_t i = 0; i < json_array_size(parts); i++)
        turns_add_thought(in->r, in->messages, field_string(in->r, json_array_get(parts, i), "text"));
}

static json_t *call_id_of(const item_reader *in, const json_t *item) {
    return turns_id(in->r, item, json_member(item, "call_id") ? "call_id" : "id");
}

/* Takes the references. */
static void add_call(const item_reader *in, const json_t *item, json_t *name, json_t *arguments) {
    turns_add_call(in->r, in->messages, call_id_of(in, item), name, arguments);
    json_decref(name);
    json_decref(arguments);
}

static void read_function_call(item_reader *in, json_t *item) {
    add_call(in, item, responses_name_for_model(in->r, &in->offer, item), json_incref(json_member(item, "arguments")));
}

static void read_custom_call(item_reader *in, json_t *item) {
    add_call(in, item, responses_name_for_model(in->r, &in->offer, item),
             custom_arguments_json(json_member(item, "input")));
}

/* The members that say what a tool of OpenAI's was asked, or what it answered. */
static json_t *substance_of(const json_t *item) {
    static const char *const bookkeeping[] = {"type", "id", "call_id", "status", "caller", "execution", "fingerprint"};
    json_t *rest = json_copy((json_t *)item);
    for (size_t i = 0; i < COUNT(bookkeeping); i++) json_object_del(rest, bookkeeping[i]);
    return rest;
}

static const char *const result_keys[] = {"output", "outputs", "results", "result", "error"};

static void read_output(item_reader *in, json_t *item) {
    json_t *result = NULL;
    for (size_t i = 0; i < COUNT(result_keys) && !result; i++) result = json_member(item, result_keys[i]);
    /* An image generation's result is the image's bytes, which the model should not read as text. */
    json_t *made = has_type(item, "image_generation_call") ? json_string("An image was made.")
                   : result                                ? json_incref(result)
                                                           : json_string(json_text(item, "status"));
    turns_add_result(in->r, in->messages, call_id_of(in, item), made, false);
    json_decref(made);
}

/* A call of a tool that OpenAI defines. One that it runs itself has no call_id, and holds its own result. */
static void read_other_call(item_reader *in, json_t *item) {
    const char *type = json_text(item, "type");
    json_t *arguments =
        json_member(item, "arguments") ? json_incref(json_member(item, "arguments")) : substance_of(item);
    for (size_t i = 0; i < COUNT(result_keys) && !json_member(item, "arguments"); i++)
        json_object_del(arguments, result_keys[i]);
    const size_t length = strlen(type) - (text_ends_with(type, "_call") ? strlen("_call") : 0);
    json_t *name = field_string(in->r, item, "name");
    add_call(in, item, name ? json_incref(name) : json_stringn(type, length), arguments);
    if (!json_member(item, "call_id") && !has_type(item, "tool_search_call")) read_output(in, item);
}

static void read_search_output(item_reader *in, json_t *item) {
    json_t *references = json_array();
    responses_offer(in->r, &in->offer, field_array(in->r, item, "tools"), references);
    if (!json_array_size(references)) push(in->r, references, json_string("No tool was found."));
    turns_add_result(in->r, in->messages, call_id_of(in, item), references, false);
    json_decref(references);
}

/* Tools that are added before the conversation begins are offered as usual. Later ones are deferred. */
static void add_tools(const item_reader *in, const json_t *tools) {
    json_t *references = in->begun ? json_array() : NULL;
    responses_offer(in->r, &in->offer, tools, references);
    if (json_array_size(references)) turns_add(in->r, in->messages, "system", references);
    json_decref(references);
}

static void read_additional_tools(item_reader *in, json_t *item) { add_tools(in, field_array(in->r, item, "tools")); }

static void read_update(item_reader *in, json_t *item) {
    const json_t *tools = field_object(in->r, item, "tools"), *removed = field_array(in->r, tools, "remove");
    if (json_member(tools, "replace"))
        add_note(in, "system", json_string("The earlier tools can no longer be called."));
    for (size_t i = 0; i < json_array_size(removed); i++)
        add_note(in, "system", turns_withdrawal(json_text(json_array_get(removed, i), "name")));
    add_tools(in, field_array(in->r, tools, json_member(tools, "replace") ? "replace" : "add"));
}

static void read_compaction(item_reader *in, json_t *item) {
    const char *content = json_text(item, "encrypted_content");
    in->begun = true;
    turns_add_summary(in->r, in->messages,
                      text_starts_with(content, COMPACTION_MARK) ? content + strlen(COMPACTION_MARK) : NULL);
}

/* The item that this reference names has expired. The model is told so, unless the item was only a thought. */
static void read_lost_reference(item_reader *in, json_t *item) {
    if (!text_starts_with(json_text(item, "id"), "rs_"))
        add_note(in, "system", json_string("[An earlier part of this conversation is no longer stored.]"));
}

static void read_nothing(item_reader *in, json_t *item) {
    (void)in;
    (void)item;
}

/* Any other item, such as an MCP server's list of tools or an approval, is shown to the model as JSON. */
static void read_notice(item_reader *in, json_t *item) { add_note(in, "system", json_pack("[O]", item)); }

static void read_item(item_reader *in, json_t *item) {
    static const struct {
        const char *type;
        void (*read)(item_reader *in, json_t *item);
    } readers[] = {
        {"message", read_message},
        {"reasoning", read_reasoning},
        {"function_call", read_function_call},
        {"custom_tool_call", read_custom_call},
        {"program", read_other_call},
        {"tool_search_output", read_search_output},
        {"additional_tools", read_additional_tools},
        {"configuration_update", read_update},
        {"compaction", read_compaction},
        {"compaction_trigger", read_nothing}, /* the route has acted on it */
        {"item_reference", read_lost_reference},
    };
    const char *type = is_reference(item) ? "item_reference" : field_word(in->r, item, "type");
    size_t row = 0;
    while (type && row < COUNT(readers) && strcmp(readers[row].type, type) != 0) row++;
    (row < COUNT(readers)              ? readers[row].read
     : text_ends_with(type, "_call")   ? read_other_call
     : text_ends_with(type, "_output") ? read_output
                                       : read_notice)(in, item);
}

json_t *responses_read_chat(refusal *r, const served_model *served, const json_t *body, const json_t *items,
                            json_t *offered) {
    json_t *chat = settings_new_chat(r, served, body, THINKING_UNSAID),
           *instructions = field_string(r, body, "instructions");
    const json_t *given = field_array(r, body, "tools");
    item_reader in = {r, {json_array(), offered, tools_have_hosted_search(given)}, .messages = json_array()};
    responses_offer(r, &in.offer, given, NULL);
    if (json_string_length(instructions)) turns_add(r, in.messages, "system", instructions);
    for (size_t i = 0; i < json_array_size(items) && !r->status; i++) read_item(&in, json_array_get(items, i));
    tools_refuse_if_hosted(r, given, in.offer.tools);
    tools_read_choice(r, body, chat);
    put(r, chat, "tools", in.offer.tools);
    put(r, chat, "messages", in.messages);
    return chat;
}
