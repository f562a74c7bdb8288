#include "apps/server/protocols/openai.h"

#include <math.h>

#include "apps/server/protocols/settings.h"

static bool wants_usage(generation *g) {
    return field_flag(&g->refusal, json_member(g->body, "stream_options"), "include_usage", false);
}

static bool wants_token_ids(generation *g) { return field_flag(&g->refusal, g->body, "return_token_ids", false); }

void openai_read(generation *g, const completion_kind *kind) {
    g->state = (void *)kind;
    settings_read(g);
    settings_read_stops(g, "stop");
    settings_read_format(g, g->body, "response_format");
    g->replies_per_prompt = field_count(&g->refusal, g->body, "n", 1, 1);
    /* They are used later, but a wrong type must be refused now. */
    wants_usage(g);
    wants_token_ids(g);
}

static const char *finish_reason(const choice *c) {
    if (c->end.finish == GESSO_FINISH_LENGTH) return "length";
    return c->end.finish == GESSO_FINISH_TOOL_CALLS ? "tool_calls" : "stop";
}

json_t *openai_choice(generation *g, const choice *c, json_t *members) {
    refusal *r = &g->refusal;
    put(r, members, "index", count_json(c->index));
    if (!json_object_get(members, "logprobs")) put(r, members, "logprobs", json_null());
    put(r, members, "finish_reason", c->ended ? json_string(finish_reason(c)) : json_null());
    if (!c->ended || !wants_token_ids(g)) return members;
    json_t *ids = json_array();
    for (size_t i = 0; i < c->tokens.count; i++) push(r, ids, json_integer(c->tokens.ids[i]));
    put(r, members, "token_ids", ids);
    return members;
}

static json_t *envelope(const generation *g, json_t *choices) {
    const completion_kind *kind = g->state;
    return json_pack("{so ss sI so so}", "id", id_json(kind->id_prefix, g->id), "object",
                     g->streamed ? kind->chunk_type : kind->whole_type, "created", g->created, "model",
                     generation_model_json(g), "choices", choices);
}

/* A prompt counts once, however many replies it has. Times are those of the slowest reply. */
static json_t *with_usage(generation *g, json_t *object) {
    size_t prompt_tokens = 0, cached = 0, generated = 0, thought = 0, blocks = 0, steps = 0;
    size_t drafted = 0, accepted = 0, rounds = 0;
    double prefill_ms = 0, decode_ms = 0;
    for (const choice *c = g->choices; c < g->choices + g->choice_count; c++) {
        const bool first = c->index % g->replies_per_prompt == 0;
        prompt_tokens += first ? c->end.prompt_tokens : 0;
        cached += first ? c->end.cached_tokens : 0;
        generated += c->end.generated_tokens;
        thought += c->end.thought_tokens;
        drafted += c->end.drafted_tokens;
        accepted += c->end.accepted_tokens;
        rounds += c->end.draft_rounds;
        blocks += c->blocks;
        steps += c->steps;
        prefill_ms = fmax(prefill_ms, c->end.prefill_ms);
        decode_ms = fmax(decode_ms, c->end.decode_ms);
    }
    put(&g->refusal, object, "usage",
        json_pack("{so so so s{so} s{so}}", "prompt_tokens", count_json(prompt_tokens), "completion_tokens",
                  count_json(generated), "total_tokens", count_json(prompt_tokens + generated), "prompt_tokens_details",
                  "cached_tokens", count_json(cached), "completion_tokens_details", "reasoning_tokens",
                  count_json(thought)));
    if (rounds && json_member(object, "usage"))
        put(&g->refusal, json_member(object, "usage"), "speculation",
            json_pack("{so so so}", "drafted", count_json(drafted), "accepted", count_json(accepted), "rounds",
                      count_json(rounds)));
    put(&g->refusal, object, "timings",
        json_pack("{sf sf so so}", "prefill_ms", prefill_ms, "decode_ms", decode_ms, "blocks", count_json(blocks),
                  "steps", count_json(steps)));
    put(&g->refusal, object, "seed", json_integer((json_int_t)g->options.seed));
    return object;
}

json_t *openai_whole(generation *g, json_t *choices) { return with_usage(g, envelope(g, choices)); }

void openai_send_choice(generation *g, const choice *c, json_t *members) {
    generation_send(g, NULL, envelope(g, json_pack("[o]", openai_choice(g, c, members))));
}

void openai_send_draft(generation *g, json_t *draft) {
    json_t *chunk = envelope(g, json_array());
    put(&g->refusal, chunk, "draft", draft);
    generation_send(g, NULL, chunk);
}

void openai_finish(generation *g) {
    if (wants_usage(g)) generation_send(g, NULL, openai_whole(g, json_array()));
    buffer_append_string(&g->out, "data: [DONE]\n\n");
}

void openai_fail(generation *g, const refusal *why) { generation_send(g, NULL, refusal_json(why, DIALECT_OPENAI)); }
