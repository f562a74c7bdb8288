/* POST /v1/completions: text or token ids, continued with no chat template. */
#include "apps/server/protocols/echo.h"
#include "apps/server/protocols/infill.h"
#include "apps/server/protocols/openai.h"
#include "apps/server/routes.h"

static const completion_kind kind = {"cmpl-", "text_completion", "text_completion"};

static gesso_status read_prompt(const generation *g, const json_t *given, prompt *p, gesso_error *err) {
    const gesso_model *model = g->server->served.model;
    const json_t *suffix = json_member(g->notes, "suffix");
    static const char forms[] = "prompt must be a string, a list of token ids, or a list of either";
    if (suffix && !json_is_string(given)) return error_set(err, GESSO_INVALID, "with a suffix, a prompt must be text");
    if (suffix) return prompt_from_infill(model, &(infill){.prefix = given, .suffix = suffix}, p, err);
    if (json_is_string(given))
        return prompt_from_text(model, json_string_value(given), json_string_length(given), p, err);
    if (!json_is_array(given)) return error_set(err, GESSO_INVALID, "%s", forms);
    token_list *tokens = &p->tokens;
    const size_t vocabulary = engine_info(model->engine)->vocabulary;
    if (!ARRAY_RESERVE(tokens->ids, tokens->capacity, json_array_size(given))) return error_no_memory(err);
    for (; tokens->count < json_array_size(given); tokens->count++) {
        const json_t *id = json_array_get(given, tokens->count);
        if (!json_is_integer(id)) return error_set(err, GESSO_INVALID, "%s", forms);
        if ((uint64_t)json_integer_value(id) >= vocabulary) /* here, since a prompt that is only echoed is never run */
            return error_set(err, GESSO_INVALID, "the prompt id %lld is outside the vocabulary of %zu",
                             (long long)json_integer_value(id), vocabulary);
        tokens->ids[tokens->count] = (int32_t)json_integer_value(id);
    }
    return GESSO_OK;
}

/* With `echo`, each prompt's text; else NULL. */
static json_t *echoes(const generation *g) { return json_object_get(g->notes, "echoes"); }

static void read_settings(generation *g) {
    if (field_flag(&g->refusal, g->body, "echo", false)) {
        put(&g->refusal, g->notes, "echoes", json_array());
        const json_t *limit = json_member(g->body, "max_tokens");
        g->prompt_only = json_is_number(limit) && json_number_value(limit) == 0;
    }
    /* An empty suffix is the end of a file to a model that fills in the middle, and nothing to any other. */
    json_t *suffix = field_string(&g->refusal, g->body, "suffix");
    const bool fills =
        json_string_length(suffix) || (suffix && !echoes(g) && infill_is_possible(g->server->served.model));
    if (fills && echoes(g)) refuse_field(&g->refusal, "suffix", "cannot go with echo");
    if (fills) put(&g->refusal, g->notes, "suffix", json_incref(suffix));
    /* The other routes refuse both. */
    json_object_del(g->body, "echo");
    json_object_del(g->body, "suffix");
    openai_read(g);
    if (fills) infill_add_stops(g);
}

static void submit(generation *g, const echo *e, json_t *given) {
    const size_t first = g->choice_count;
    generation_submit(g, &e->prompt);
    if (!echoes(g) || g->refusal.status) return;
    json_t *text = json_is_string(given) ? given : NULL;
    push(&g->refusal, echoes(g), text ? json_incref(text) : echo_spell(g, &e->prompt.tokens));
    for (const choice *c = g->choices + first; c < g->choices + g->choice_count; c++)
        if (c->logprobs) echo_list_prompt(g, e, text, c->logprobs);
}

static void read_request(generation *g) {
    refusal *r = &g->refusal;
    read_settings(g);
    json_t *given = required(r, "prompt", json_member(g->body, "prompt"));
    const bool several = json_array_size(given) && !json_is_number(json_array_get(given, 0));
    const size_t count = several ? json_array_size(given) : 1;
    generation_check_choices(g, count);
    if (r->status) return;

    echo prompts[CHOICES_MAX] = {0};
    for (size_t i = 0; i < count && !r->status; i++) {
        gesso_error err;
        prompts[i].prompt = generation_new_prompt(g);
        if (read_prompt(g, several ? json_array_get(given, i) : given, &prompts[i].prompt, &err) != GESSO_OK)
            generation_refuse_prompt(g, &prompts[i].prompt, &err);
        if (!prompts[i].prompt.tokens.count) refuse(r, MHD_HTTP_BAD_REQUEST, "the prompt is empty");
        generation_check_prompt(g, &prompts[i].prompt);
    }
    if (!r->status && echoes(g) && (g->options.logprobs || g->options.top_logprobs)) echo_score(g, prompts, count);
    for (size_t i = 0; i < count; i++) {
        submit(g, &prompts[i], several ? json_array_get(given, i) : given);
        echo_free(&prompts[i]);
    }
}

static json_t *echo_of(const generation *g, const choice *c) {
    return json_array_get(echoes(g), c->index / g->replies_per_prompt);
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
        const json_t *opening = echo_of(g, c);
        const buffer *reply = c->part_count ? &c->parts[0].text : &(buffer){0};
        json_t *text = json_pack("s%+%", opening ? json_string_value(opening) : "", json_string_length(opening),
                                 buffer_text(reply), reply->length);
        if (opening) echo_list_stop(g, c);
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
    if (echoes(g)) echo_list_stop(g, c);
    openai_send_choice(g, &kind, c, piece_json(g, c, json_string("")));
}

static void finish(generation *g) { openai_finish(g, &kind); }

static void begin(generation *g) {
    for (const choice *c = g->choices; echoes(g) && c < g->choices + g->choice_count; c++)
        openai_send_choice(g, &kind, c, piece_json(g, c, json_incref(echo_of(g, c))));
    if (g->prompt_only) finish(g);
}

void route_completions(exchange *x) {
    static const protocol completions = {.read = read_request,
                                         .whole = whole,
                                         .begin = begin,
                                         .extend_part = extend_part,
                                         .draft = draft,
                                         .end_choice = end_choice,
                                         .finish = finish,
                                         .fail = openai_fail};
    generation_run(x, &completions);
}
