/* POST /v1/messages: Anthropic's protocol. Each part of the reply is a content block. */
#include "apps/server/protocols/messages_input.h"
#include "apps/server/protocols/settings.h"
#include "apps/server/routes.h"

static void read_request(generation *g) {
    refusal *r = &g->refusal;
    settings_read(g);
    settings_read_stops(g, "stop_sequences");
    settings_read_format(g, g->body, "output_format");
    settings_read_format(g, field_object(r, g->body, "output_config"), "format");
    g->single_call |= field_flag(r, json_member(g->body, "tool_choice"), "disable_parallel_tool_use", false);
    settings_submit_chat(g, messages_read_chat(r, g->served, g->body));
}

/* A stream opens a block while its part has no text yet. Clients send a thought back only if it has a signature, so
 * it gets its id as one; nothing checks it. */
static json_t *block_json(const part *p) {
    if (p->kind == GESSO_EVENT_TEXT) return json_pack("{ss so}", "type", "text", "text", buffer_json(&p->text));
    if (p->kind == GESSO_EVENT_THOUGHT)
        return json_pack("{ss so ss}", "type", "thinking", "thinking", buffer_json(&p->text), "signature",
                         p->text.length ? p->id : "");
    json_t *input = NULL;
    if (json_parse_if_valid(p->text.data, p->text.length, &input, NULL) != GESSO_OK) return NULL;
    return json_pack("{ss so so so}", "type", "tool_use", "id", id_json("toolu_", p->id), "name", buffer_json(&p->name),
                     "input", input ? input : json_object());
}

static const char *stop_reason(const generation *g, const choice *c) {
    if (!c->ended) return NULL;
    if (c->end.finish == GESSO_FINISH_TOOL_CALLS) return "tool_use";
    if (c->end.finish == GESSO_FINISH_LENGTH)
        return c->end.generated_tokens == g->options.max_tokens ? "max_tokens" : "model_context_window_exceeded";
    return c->end.stop_string ? "stop_sequence" : "end_turn";
}

static const char *stop_sequence(const choice *c) {
    return c->ended && c->end.finish == GESSO_FINISH_STOP ? c->end.stop_string : NULL;
}

/* Here input_tokens leaves out the cached ones. Those are known only at the end, so a stream corrects the count. */
static json_t *usage_json(const choice *c) {
    const gesso_end *end = &c->end;
    return json_pack("{so so si so}", "input_tokens", count_json(end->prompt_tokens - end->cached_tokens),
                     "cache_read_input_tokens", count_json(end->cached_tokens), "cache_creation_input_tokens", 0,
                     "output_tokens", count_json(end->generated_tokens));
}

static json_t *whole(generation *g) {
    const choice *c = g->choices;
    json_t *content = json_array();
    for (size_t i = 0; i < c->part_count; i++) push(&g->refusal, content, block_json(&c->parts[i]));
    return json_pack("{so ss ss so so ss? ss? so sI}", "id", id_json("msg_", g->id), "type", "message", "role",
                     "assistant", "model", generation_model_json(g), "content", content, "stop_reason",
                     stop_reason(g, c), "stop_sequence", stop_sequence(c), "usage", usage_json(c), "seed",
                     (json_int_t)g->options.seed);
}

static void send_event(generation *g, const char *type, json_t *members) {
    put(&g->refusal, members, "type", json_string(type));
    generation_send(g, type, members);
}

static void send_block_event(generation *g, const char *type, json_t *members) {
    put(&g->refusal, members, "index", count_json(g->choices->part_count - 1));
    send_event(g, type, members);
}

static void send_delta(generation *g, const char *type, const char *key, json_t *value) {
    send_block_event(g, "content_block_delta", json_pack("{s{ss so}}", "delta", "type", type, key, value));
}

static void begin(generation *g) { send_event(g, "message_start", json_pack("{so}", "message", whole(g))); }

static void open_part(generation *g, const choice *c, const part *p) {
    (void)c;
    send_block_event(g, "content_block_start", json_pack("{so}", "content_block", block_json(p)));
}

static void extend_part(generation *g, const choice *c, const part *p, json_t *text) {
    (void)c;
    if (p->kind == GESSO_EVENT_TEXT)
        send_delta(g, "text_delta", "text", text);
    else if (p->kind == GESSO_EVENT_THOUGHT)
        send_delta(g, "thinking_delta", "thinking", text);
    else
        send_delta(g, "input_json_delta", "partial_json", text);
}

static void close_part(generation *g, const choice *c, const part *p) {
    (void)c;
    if (p->kind == GESSO_EVENT_THOUGHT) send_delta(g, "signature_delta", "signature", json_string(p->id));
    send_block_event(g, "content_block_stop", json_object());
}

static void draft(generation *g, json_t *canvas) { send_event(g, "draft", json_pack("{so}", "draft", canvas)); }

static void ping(generation *g) { send_event(g, "ping", json_object()); }

static void finish(generation *g) {
    const choice *c = g->choices;
    send_event(g, "message_delta",
               json_pack("{s{ss ss?} so}", "delta", "stop_reason", stop_reason(g, c), "stop_sequence", stop_sequence(c),
                         "usage", usage_json(c)));
    send_event(g, "message_stop", json_object());
}

static void fail(generation *g, const refusal *why) {
    generation_send(g, "error", refusal_json(why, DIALECT_ANTHROPIC));
}

void route_messages(exchange *x) {
    static const protocol messages = {.read = read_request,
                                      .whole = whole,
                                      .begin = begin,
                                      .open_part = open_part,
                                      .extend_part = extend_part,
                                      .close_part = close_part,
                                      .draft = draft,
                                      .ping = ping,
                                      .finish = finish,
                                      .fail = fail};
    generation_run(x, &messages);
}
