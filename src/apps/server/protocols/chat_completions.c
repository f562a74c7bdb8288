/* POST /v1/chat/completions. */
#include "apps/server/protocols/chat_input.h"
#include "apps/server/protocols/openai.h"
#include "apps/server/protocols/settings.h"
#include "apps/server/protocols/tools.h"
#include "apps/server/routes.h"

static const completion_kind kind = {"chatcmpl-", "chat.completion", "chat.completion.chunk"};

static bool is_custom(const generation *g, const char *name) {
    const json_t *tool;
    for (size_t i = 0; (tool = json_array_get(json_member(g->notes, "custom"), i)); i++)
        if (string_is(tool, name)) return true;
    return false;
}

static void read_request(generation *g) {
    refusal *r = &g->refusal;
    openai_read(g, &kind);
    json_t *custom = json_array(), *tool;
    for (size_t i = 0; (tool = json_array_get(json_member(g->body, "tools"), i)); i++)
        if (has_type(tool, "custom")) push(r, custom, json_string(json_text(json_member(tool, "custom"), "name")));
    g->options.call_pieces &= !json_array_size(custom); /* this protocol has no delta for their input */
    put(r, g->notes, "custom", custom);
    settings_submit_chat(g, chat_read(r, g->served, g->body));
}

static json_t *call_json(const generation *g, const part *p) {
    const bool custom = is_custom(g, buffer_text(&p->name));
    const char *type = custom ? "custom" : "function";
    return json_pack("{so ss s{so so}}", "id", id_json("call_", p->id), "type", type, type, "name",
                     buffer_json(&p->name), custom ? "input" : "arguments",
                     custom ? custom_input_json(&p->text, true) : buffer_json(&p->text));
}

static json_t *message_json(generation *g, const choice *c) {
    refusal *r = &g->refusal;
    buffer text = {0}, thought = {0};
    json_t *calls = json_array();
    for (size_t i = 0; i < c->part_count; i++) {
        const part *p = &c->parts[i];
        if (p->kind == GESSO_EVENT_TOOL_CALL)
            push(r, calls, call_json(g, p));
        else
            buffer_append(p->kind == GESSO_EVENT_THOUGHT ? &thought : &text, p->text.data, p->text.length);
    }
    if (text.failed || thought.failed) refuse_no_memory(r);
    json_t *message = json_pack("{ss so}", "role", "assistant", "content",
                                text.length || !c->calls ? buffer_json(&text) : json_null());
    if (thought.length) put(r, message, "reasoning_content", buffer_json(&thought));
    if (c->calls) put(r, message, "tool_calls", json_incref(calls));
    json_decref(calls);
    buffer_free(&text);
    buffer_free(&thought);
    return message;
}

/* Adds the logprobs of the tokens that came since the last call. */
static json_t *with_logprobs(generation *g, const choice *c, json_t *members) {
    logprob_list *list = c->logprobs;
    if (!list || (g->streamed && list->sent == list->count)) return members;
    json_t *content = logprobs_content_json(&g->refusal, g->model, list, list->sent, list->count, false);
    put(&g->refusal, members, "logprobs", json_pack("{so sn}", "content", content, "refusal"));
    list->sent = list->count;
    return members;
}

static json_t *whole(generation *g) {
    json_t *choices = json_array();
    for (const choice *c = g->choices; c < g->choices + g->choice_count; c++)
        push(&g->refusal, choices,
             openai_choice(g, c, with_logprobs(g, c, json_pack("{so}", "message", message_json(g, c)))));
    return openai_whole(g, choices);
}

static void send_delta(generation *g, const choice *c, json_t *delta) {
    openai_send_choice(g, c, with_logprobs(g, c, json_pack("{so}", "delta", delta)));
}

static void begin(generation *g) {
    for (const choice *c = g->choices; c < g->choices + g->choice_count; c++)
        send_delta(g, c, json_pack("{ss ss}", "role", "assistant", "content", ""));
}

static void extend_part(generation *g, const choice *c, const part *p, json_t *text) {
    if (p->kind != GESSO_EVENT_TOOL_CALL) {
        send_delta(g, c, json_pack("{so}", p->kind == GESSO_EVENT_THOUGHT ? "reasoning_content" : "content", text));
        return;
    }
    const bool is_first = json_string_length(text) == p->text.length;
    json_t *call = is_first ? call_json(g, p) : json_pack("{s{sO}}", "function", "arguments", text);
    json_decref(text);
    put(&g->refusal, call, "index", count_json(c->calls - 1));
    send_delta(g, c, json_pack("{s[o]}", "tool_calls", call));
}

static void end_choice(generation *g, const choice *c) { send_delta(g, c, json_object()); }

static void ping(generation *g) {
    const choice *c = g->choices;
    while (c->ended) c++;
    send_delta(g, c, json_object());
}

void route_chat_completions(exchange *x) {
    static const protocol chat_completions = {.read = read_request,
                                              .whole = whole,
                                              .begin = begin,
                                              .extend_part = extend_part,
                                              .draft = openai_send_draft,
                                              .end_choice = end_choice,
                                              .ping = ping,
                                              .finish = openai_finish,
                                              .fail = openai_fail};
    generation_run(x, &chat_completions);
}
