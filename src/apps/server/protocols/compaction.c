#include "apps/server/protocols/compaction.h"

#include "apps/server/protocols/responses_input.h"
#include "base/size.h"

enum {
    SUMMARY_SHARE = 8, /* of the context, at most */
    SUMMARY_TOKENS_MAX = 8192,
};

static const char summary_request[] =
    "This conversation is about to be replaced by a summary, from which you will go on. Write that summary now, and "
    "call no tool. Say what the user wants, what has been done and found, which files, names and figures matter, and "
    "what is left to do.";

static size_t context_of(const generation *g) { return gesso_model_describe(g->model)->context; }

static bool has_role(const json_t *item, const char *role) { return string_is(json_member(item, "role"), role); }

static bool is_instruction(const json_t *item) { return has_role(item, "system") || has_role(item, "developer"); }

/* Whether it is what the model did, or what a tool answered. An earlier summary and tools that were loaded stay. */
static bool is_work(const json_t *item) {
    return !is_instruction(item) && !has_role(item, "user") && !has_type(item, "compaction") &&
           !has_type(item, "tool_search_output") && !has_type(item, "configuration_update");
}

/* Removes the older half of the work, or once that has gone, of the user's messages. False if nothing is left to go. */
static bool shorten(json_t *items) {
    size_t work = 0, said = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        work += is_work(json_array_get(items, i));
        said += has_role(json_array_get(items, i), "user");
    }
    for (size_t i = 0, left = div_up(work ? work : said, 2); left;) {
        const json_t *item = json_array_get(items, i);
        if (!(work ? is_work(item) : has_role(item, "user"))) {
            i++;
            continue;
        }
        json_array_remove(items, i);
        left--;
    }
    return work || said;
}

/* The request for a summary goes last, and the tools stay the same, so that the prefix cache has the rest. */
static json_t *chat_of(generation *g, const json_t *items) {
    refusal *r = &g->refusal;
    json_t *offered = json_object(), *chat = responses_read_chat(r, g->served, g->body, items, offered);
    push(r, json_member(chat, "messages"), json_pack("{ss ss}", "role", "user", "content", summary_request));
    put(r, chat, "tool_choice", json_string("none"));
    json_decref(offered);
    return chat;
}

/* A conversation that has outgrown the context is the one that needs compacting most, so its oldest items are dropped.
 */
void compaction_submit(generation *g, const json_t *items) {
    const size_t room = size_max(size_min(context_of(g) / SUMMARY_SHARE, SUMMARY_TOKENS_MAX), 1);
    g->options.json_schema = g->options.regex = NULL;
    g->options.max_tokens = room;
    g->options.thinking_budget = size_max(room / 4, 1);
    json_t *kept = json_copy((json_t *)items);
    for (bool done = false; !done && !g->refusal.status;) {
        json_t *chat = chat_of(g, kept);
        gesso_prompt *p = NULL;
        gesso_error err = {0};
        const gesso_prompt_options options = GESSO_PROMPT_OPTIONS(.chat_value = chat, .max_tokens = context_of(g) - 1);
        const gesso_status status = g->refusal.status ? GESSO_INVALID : gesso_prompt_new(g->model, &options, &p, &err);
        done = (status != GESSO_TOO_LONG && gesso_prompt_length(p) + room <= context_of(g)) || !shorten(kept);
        if (done && !p) refuse_error(&g->refusal, &err);
        if (done) generation_submit(g, p);
        gesso_prompt_free(p);
        json_decref(chat);
    }
    json_decref(kept);
}

json_t *compaction_item_json(generation *g) {
    buffer summary = {0};
    buffer_append_string(&summary, COMPACTION_MARK);
    for (const part *p = g->choices->parts; p < g->choices->parts + g->choices->part_count; p++)
        if (p->kind == GESSO_EVENT_TEXT) buffer_append(&summary, p->text.data, p->text.length);
    /* The client would replace its conversation with nothing. */
    if (summary.length == sizeof COMPACTION_MARK - 1)
        refuse(&g->refusal, MHD_HTTP_INTERNAL_SERVER_ERROR, "the model wrote no summary; try again");
    json_t *item = json_pack("{ss so so}", "type", "compaction", "id", id_json("cmp_", g->id), "encrypted_content",
                             summary.failed ? NULL : buffer_json(&summary));
    buffer_free(&summary);
    return item;
}

/* A client may leave out a message's type, and give its content as a string. */
static json_t *as_output(refusal *r, const json_t *item) {
    json_t *copy = json_copy((json_t *)item), *content = json_member(item, "content");
    if (!json_member(item, "type")) put(r, copy, "type", json_string("message"));
    if (json_is_string(content)) put(r, copy, "content", json_pack("[{ss sO}]", "type", "input_text", "text", content));
    return copy;
}

/* With a byte for each token of the context, the user's messages take about a quarter of it. */
json_t *compaction_kept_json(generation *g, const json_t *items) {
    json_t *kept = json_array();
    for (size_t i = json_array_size(items), bytes = 0; i--;) {
        const json_t *item = json_array_get(items, i);
        if (has_role(item, "user")) bytes += json_length(item);
        json_t *same =
            is_instruction(item) || (has_role(item, "user") && bytes <= context_of(g)) ? as_output(&g->refusal, item)
            : has_type(item, "configuration_update")                                   ? json_incref((json_t *)item)
            : has_type(item, "tool_search_output") ? json_pack("{ss ss sO*}", "type", "additional_tools", "role",
                                                               "developer", "tools", json_member(item, "tools"))
                                                   : NULL;
        if (same && json_array_insert_new(kept, 0, same) != 0) refuse_no_memory(&g->refusal);
    }
    return kept;
}
