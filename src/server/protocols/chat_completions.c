/* POST /v1/chat/completions. Its messages are already in the form that chat templates take. */
#include "server/protocols/openai.h"
#include "server/protocols/settings.h"
#include "server/routes.h"

static const completion_kind kind = {"chatcmpl-", "chat.completion", "chat.completion.chunk"};

/* A template would render a misspelt `content` as an empty turn, and the model would answer that. */
static json_t *read_messages(refusal *r, const json_t *body) {
    json_t *messages = required(r, "messages", field_array(r, body, "messages"));
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i), *role = json_member(message, "role");
        if (role && !string_is(role, "assistant") && !string_is(role, "tool") && !json_member(message, "content"))
            refuse_field(r, "messages", "need content, and messages[%zu] has none", i);
    }
    return messages;
}

static void read_request(generation *g) {
    refusal *r = &g->refusal;
    openai_read(g);
    json_t *chat = settings_new_chat(r, &g->server->served, g->body, g->body, "reasoning_effort", THINKING_UNSAID);
    put(r, chat, "messages", json_incref(read_messages(r, g->body)));
    json_t *tools = field_array(r, g->body, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (!json_is_string(json_member(json_member(json_array_get(tools, i), "function"), "name")))
            refuse_field(r, "tools", "must each be a function with a name, and tools[%zu] is not", i);
    if (settings_read_tool_choice(r, g->body, chat) && tools) put(r, chat, "tools", json_incref(tools));
    if (field_flag(r, g->body, "continue_final_message", false)) put(r, chat, "continue_final_message", json_true());
    settings_submit_chat(g, chat);
}

static json_t *call_json(const part *p) {
    return json_pack("{so ss s{so so}}", "id", id_json("call_", p->id), "type", "function", "function", "name",
                     buffer_json(&p->name), "arguments", buffer_json(&p->text));
}

static json_t *message_json(generation *g, const choice *c) {
    refusal *r = &g->refusal;
    buffer text = {0}, thought = {0};
    json_t *calls = json_array();
    for (size_t i = 0; i < c->part_count; i++) {
        const part *p = &c->parts[i];
        if (p->kind == GESSO_EVENT_TOOL_CALL)
            push(r, calls, call_json(p));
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

/* Adds those of the tokens that came since the last call. */
static json_t *with_logprobs(generation *g, const choice *c, json_t *members) {
    logprob_list *list = c->logprobs;
    if (!list || (g->streamed && list->sent == list->count)) return members;
    json_t *content =
        logprobs_content_json(&g->refusal, g->server->served.model->tokenizer, list, list->sent, list->count, false);
    put(&g->refusal, members, "logprobs", json_pack("{so sn}", "content", content, "refusal"));
    list->sent = list->count;
    return members;
}

static json_t *whole(generation *g) {
    json_t *choices = json_array();
    for (const choice *c = g->choices; c < g->choices + g->choice_count; c++)
        push(&g->refusal, choices,
             openai_choice(g, c, with_logprobs(g, c, json_pack("{so}", "message", message_json(g, c)))));
    return openai_whole(g, &kind, choices);
}

static void send_delta(generation *g, const choice *c, json_t *delta) {
    openai_send_choice(g, &kind, c, with_logprobs(g, c, json_pack("{so}", "delta", delta)));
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
    json_decref(text); /* a call comes whole */
    json_t *call = call_json(p);
    put(&g->refusal, call, "index", count_json(c->calls - 1));
    send_delta(g, c, json_pack("{s[o]}", "tool_calls", call));
}

static void draft(generation *g, json_t *canvas) { openai_send_draft(g, &kind, canvas); }

static void end_choice(generation *g, const choice *c) { send_delta(g, c, json_object()); }

static void finish(generation *g) { openai_finish(g, &kind); }

void route_chat_completions(exchange *x) {
    static const protocol chat_completions = {.read = read_request,
                                              .whole = whole,
                                              .begin = begin,
                                              .extend_part = extend_part,
                                              .draft = draft,
                                              .end_choice = end_choice,
                                              .finish = finish,
                                              .fail = openai_fail};
    generation_run(x, &chat_completions);
}
