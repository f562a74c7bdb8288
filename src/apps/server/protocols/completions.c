/* POST /v1/completions: text or token ids, continued with no chat template. */
#include "apps/server/protocols/echo.h"
#include "apps/server/protocols/openai.h"
#include "apps/server/routes.h"

static const completion_kind kind = {"cmpl-", "text_completion", "text_completion"};

static const char prompt_forms[] = "prompt must be a string, a list of token ids, or a list of either";

/* The ids are checked here, since a prompt that is only echoed never reaches the engine. */
static gesso_prompt *read_ids(generation *g, const json_t *given) {
    refusal *r = &g->refusal;
    const size_t count = json_array_size(given), vocabulary = gesso_model_describe(g->model)->vocabulary;
    int32_t *ids = array_new(count + 1, sizeof *ids);
    if (!ids) refuse_no_memory(r);
    for (size_t i = 0; ids && i < count && !r->status; i++) {
        const json_int_t id = json_integer_value(json_array_get(given, i));
        if (!json_is_integer(json_array_get(given, i))) refuse(r, MHD_HTTP_BAD_REQUEST, "%s", prompt_forms);
        if ((uint64_t)id >= vocabulary)
            refuse(r, MHD_HTTP_BAD_REQUEST, "the prompt id %lld is outside the vocabulary of %zu", (long long)id,
                   vocabulary);
        ids[i] = (int32_t)id;
    }
    gesso_prompt *p = generation_prepare(g, GESSO_PROMPT_OPTIONS(.ids = ids, .id_count = count));
    ARRAY_FREE(ids, count + 1);
    return p;
}

static gesso_prompt *read_prompt(generation *g, const json_t *given) {
    const json_t *suffix = json_member(g->notes, "suffix");
    if (json_is_string(given))
        return generation_prepare(
            g, GESSO_PROMPT_OPTIONS(.text = json_string_value(given), .text_length = json_string_length(given),
                                    .suffix = json_string_value(suffix), .suffix_length = json_string_length(suffix)));
    if (json_is_array(given) && !suffix) return read_ids(g, given);
    refuse(&g->refusal, MHD_HTTP_BAD_REQUEST, "%s", suffix ? "with a suffix, a prompt must be text" : prompt_forms);
    return NULL;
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
    const bool fills = json_string_length(suffix) ||
                       (suffix && !echoes(g) && gesso_model_supports(g->model, GESSO_FEATURE_INFILL, NULL) == GESSO_OK);
    if (fills && echoes(g)) refuse_field(&g->refusal, "suffix", "cannot go with echo");
    if (fills) put(&g->refusal, g->notes, "suffix", json_incref(suffix));
    /* The other routes refuse both. */
    json_object_del(g->body, "echo");
    json_object_del(g->body, "suffix");
    openai_read(g, &kind);
}

/* The prompt's logprobs begin at `first_score` among the scores, which are NULL unless they are to be echoed. */
static void submit(generation *g, const gesso_prompt *p, json_t *given, const gesso_scores *scores,
                   size_t first_score) {
    const size_t first = g->choice_count;
    generation_submit(g, p);
    if (!echoes(g) || g->refusal.status) return;
    json_t *text = json_is_string(given) ? given : NULL;
    push(&g->refusal, echoes(g), text ? json_incref(text) : echo_spell(g, p));
    for (const choice *c = g->choices + first; c < g->choices + g->choice_count; c++)
        if (scores) echo_list_prompt(g, p, scores, first_score, text, c->logprobs);
}

static void read_request(generation *g) {
    refusal *r = &g->refusal;
    read_settings(g);
    json_t *given = required(r, "prompt", json_member(g->body, "prompt"));
    const bool several = json_array_size(given) && !json_is_number(json_array_get(given, 0));
    const size_t count = several ? json_array_size(given) : 1;
    generation_check_choices(g, count);
    if (r->status) return;

    gesso_prompt *prompts[CHOICES_MAX] = {0};
    for (size_t i = 0; i < count && !r->status; i++) {
        prompts[i] = read_prompt(g, several ? json_array_get(given, i) : given);
        if (!gesso_prompt_length(prompts[i])) refuse(r, MHD_HTTP_BAD_REQUEST, "the prompt is empty");
    }
    const bool scored = !r->status && echoes(g) && (g->options.logprobs || g->options.top_logprobs);
    gesso_scores *scores = scored ? echo_score(g, prompts, count) : NULL;
    for (size_t i = 0, first_score = 0; i < count; i++) {
        submit(g, prompts[i], several ? json_array_get(given, i) : given, scores, first_score);
        first_score += gesso_prompt_length(prompts[i]);
        gesso_prompt_free(prompts[i]);
    }
    gesso_free(scores);
}

static json_t *echo_of(const generation *g, const choice *c) {
    return json_array_get(echoes(g), c->index / g->replies_per_prompt);
}

/* Some text, with the logprobs of the tokens that came since the last call. Takes the reference. */
static json_t *piece_json(generation *g, const choice *c, json_t *text) {
    const bool any = c->logprobs && (!g->streamed || c->logprobs->sent < c->logprobs->count);
    json_t *logprobs = any ? logprobs_completion_json(&g->refusal, g->model, c->logprobs) : NULL;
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
    return openai_whole(g, choices);
}

static void extend_part(generation *g, const choice *c, const part *p, json_t *text) {
    (void)p;
    openai_send_choice(g, c, piece_json(g, c, text));
}

static void end_choice(generation *g, const choice *c) {
    if (echoes(g)) echo_list_stop(g, c);
    openai_send_choice(g, c, piece_json(g, c, json_string("")));
}

static void begin(generation *g) {
    for (const choice *c = g->choices; echoes(g) && c < g->choices + g->choice_count; c++)
        openai_send_choice(g, c, piece_json(g, c, json_incref(echo_of(g, c))));
    if (g->prompt_only) openai_finish(g);
}

void route_completions(exchange *x) {
    static const protocol completions = {.read = read_request,
                                         .whole = whole,
                                         .begin = begin,
                                         .extend_part = extend_part,
                                         .draft = openai_send_draft,
                                         .end_choice = end_choice,
                                         .finish = openai_finish,
                                         .fail = openai_fail};
    generation_run(x, &completions);
}
