#include "apps/server/protocols/echo.h"

#include <string.h>

#include "apps/server/client_watch.h"

/* Each choice lists its whole prompt, as entries and then as JSON. A request that cannot hold that is refused before it
 * is scored. */
static bool listing_could_fit(const generation *g, size_t tokens) {
    enum { MEMBER_BYTES = 128 };
    const size_t json_bytes = (g->options.top_logprobs + 2) * (g->streamed ? MEMBER_BYTES / 8 : MEMBER_BYTES);
    return account_could_hold(tokens * g->replies_per_prompt * (sizeof(logprob_entry) + json_bytes));
}

gesso_scores *echo_score(generation *g, gesso_prompt *const *prompts, size_t count) {
    const int32_t *sequences[CHOICES_MAX];
    size_t lengths[CHOICES_MAX], tokens = 0;
    for (size_t i = 0; i < count; i++) {
        sequences[i] = gesso_prompt_ids(prompts[i]);
        tokens += lengths[i] = gesso_prompt_length(prompts[i]);
    }
    client_watch client = client_watch_of(g->exchange);
    const gesso_score_options options =
        GESSO_SCORE_OPTIONS(.sequences = sequences, .lengths = lengths, .sequence_count = count,
                            .top_logprobs = g->options.top_logprobs, .adapter = g->options.adapter,
                            .decoding = g->options.decoding, .use_prefix_cache = true,
                            .progress = {client_is_waiting, &client});
    gesso_scores *scores = NULL;
    gesso_error err;
    if (!listing_could_fit(g, tokens))
        refuse_no_memory(&g->refusal);
    else if (gesso_score(g->model, &options, &scores, &err) != GESSO_OK)
        client_refuse(&client, &g->refusal, &err);
    return scores;
}

/* Whether the tokenizer put this first token before the text, as it does a BOS. */
static bool was_added(const gesso_model *model, int32_t id, const json_t *text) {
    if (!text || !gesso_token_is_special(model, id)) return false;
    size_t length = 0;
    const char *bytes = gesso_token_bytes(model, id, &length);
    return length > json_string_length(text) || memcmp(bytes, json_string_value(text), length) != 0;
}

void echo_list_prompt(generation *g, const gesso_prompt *p, const gesso_scores *scores, size_t first,
                      const json_t *text, logprob_list *list) {
    const int32_t *ids = gesso_prompt_ids(p);
    const size_t top_count = scores->top_logprob_count;
    for (size_t i = 0; i < gesso_prompt_length(p) && !g->refusal.status; i++)
        logprobs_push(&g->refusal, list, (gesso_logprob){ids[i], scores->logprobs[first + i]},
                      i || !was_added(g->model, ids[i], text), scores->top_logprobs + (first + i) * top_count,
                      top_count);
}

void echo_list_stop(generation *g, const choice *c) {
    if (c->logprobs && c->end.stop_id >= 0)
        logprobs_push(&g->refusal, c->logprobs, (gesso_logprob){c->end.stop_id, c->end.stop_logprob}, false, NULL, 0);
}

json_t *echo_spell(const generation *g, const gesso_prompt *p) {
    char *text = NULL;
    size_t length = 0;
    gesso_detokenize(g->model, gesso_prompt_ids(p), gesso_prompt_length(p), &text, &length, NULL);
    json_t *spelled = json_stringn(text, length);
    gesso_free(text);
    return spelled;
}
