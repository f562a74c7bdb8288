/* POST /v1/completions: text or token ids, continued with no chat template. */
#include "server/protocols/openai.h"
#include "server/routes.h"

static const completion_kind kind = {"cmpl-", "text_completion", "text_completion"};

static gesso_status read_prompt(const gesso_model *model, const json_t *given, prompt *p, gesso_error *err) {
    static const char forms[] = "prompt must be a string, a list of token ids, or a list of either";
    if (json_is_string(given))
        return prompt_from_text(model, json_string_value(given), json_string_length(given), p, err);
    if (!json_is_array(given)) return error_set(err, GESSO_INVALID, "%s", forms);
    token_list *tokens = &p->tokens;
    if (!ARRAY_RESERVE(tokens->ids, tokens->capacity, json_array_size(given))) return error_no_memory(err);
    for (; tokens->count < json_array_size(given); tokens->count++) {
        const json_t *id = json_array_get(given, tokens->count);
        tokens->ids[tokens->count] = (int32_t)json_integer_value(id);
        if (!json_is_integer(id) || tokens->ids[tokens->count] != json_integer_value(id))
            return error_set(err, GESSO_INVALID, "%s", forms);
    }
    return GESSO_OK;
}

static void read_request(generation *g) {
    openai_read(g);
    const json_t *given = required(&g->refusal, "prompt", json_member(g->body, "prompt"));
    const bool several = json_array_size(given) && !json_is_number(json_array_get(given, 0));
    for (size_t i = 0; i < (several ? json_array_size(given) : 1) && !g->refusal.status; i++) {
        prompt p = {0};
        gesso_error err;
        if (read_prompt(g->server->served.model, several ? json_array_get(given, i) : given, &p, &err) != GESSO_OK)
            refuse_error(&g->refusal, &err);
        generation_submit(g, &p);
        prompt_free(&p);
    }
}

/* Some text, with the logprobs of the tokens that came since the last call. Takes the reference. */
static json_t *piece_json(generation *g, const choice *c, json_t *text) {
    const bool any = c->logprobs && (!g->streamed || c->logprobs->sent < c->logprobs->count);
    json_t *logprobs =
        any ? logprobs_completion_json(&g->refusal, g->server->served.model->tokenizer, c->logprobs) : NULL;
    return json_pack("{so so*}", "text", text, "logprobs", logprobs);
}

/* A raw reply is not split, so it has one part at most. */
static json_t *whole(generation *g) {
    json_t *choices = json_array();
    for (const choice *c = g->choices; c < g->choices + g->choice_count; c++) {
        json_t *text = c->part_count ? buffer_json(&c->parts[0].text) : json_string("");
        push(&g->refusal, choices, openai_choice(g, c, piece_json(g, c, text)));
    }
    return openai_whole(g, &kind, choices);
}

static void extend_part(generation *g, const choice *c, const part *p, json_t *text) {
    (void)p;
    openai_send_choice(g, &kind, c, piece_json(g, c, text));
}

static void draft(generation *g, json_t *canvas) { openai_send_draft(g, &kind, canvas); }

static void end_choice(generation *g, const choice *c) {
    openai_send_choice(g, &kind, c, piece_json(g, c, json_string("")));
}

static void finish(generation *g) { openai_finish(g, &kind); }

void route_completions(exchange *x) {
    static const protocol completions = {.read = read_request,
                                         .whole = whole,
                                         .extend_part = extend_part,
                                         .draft = draft,
                                         .end_choice = end_choice,
                                         .finish = finish,
                                         .fail = openai_fail};
    generation_run(x, &completions);
}
