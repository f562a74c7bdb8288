#include "apps/server/protocols/echo.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "apps/server/client_watch.h"
#include "runtime/decode/score.h"
#include "runtime/engine/bulk.h"

void echo_free(echo *e) {
    prompt_free(&e->prompt);
    free(e->logprobs);
    free(e->top);
}

typedef struct {
    echo *prompts[CHOICES_MAX]; /* those with a second token */
    size_t top_count;
    const char *adapter;
} scoring;

static gesso_status start_prompt(void *context, size_t index, const decoder_model *m, const listener *to, decoder **out,
                                 gesso_error *err) {
    const scoring *job = context;
    echo *e = job->prompts[index];
    const token_list *tokens = &e->prompt.tokens;
    const size_t rows = tokens->count - 1;
    if (!account_charge(rows * (sizeof *e->logprobs + job->top_count * sizeof *e->top))) return error_no_memory(err);
    e->logprobs = calloc(rows, sizeof *e->logprobs);
    e->top = calloc(rows * job->top_count + 1, sizeof *e->top);
    if (!e->logprobs || !e->top) return error_no_memory(err);
    const logprob_query wanted = {
        .id_count = 1, .ids = tokens->ids + 1, .of_ids = e->logprobs, .top_count = job->top_count, .top = e->top};
    const score_request request = {.tokens = tokens->ids, .count = rows, .logprobs = wanted, .keep = true};
    TRY(score_new(m, &request, to, out, err));
    (*out)->options.adapter = job->adapter;
    return GESSO_OK;
}

/* Each choice lists its whole prompt, as entries and then as JSON. A request that cannot hold that is refused before it
 * is scored. */
static bool listing_could_fit(const generation *g, const echo *prompts, size_t count) {
    enum { MEMBER_BYTES = 128 };
    size_t tokens = 0;
    for (size_t i = 0; i < count; i++) tokens += prompts[i].prompt.tokens.count;
    const size_t json_bytes = (g->options.top_logprobs + 2) * (g->streamed ? MEMBER_BYTES / 8 : MEMBER_BYTES);
    return account_could_hold(tokens * g->replies_per_prompt * (sizeof(logprob_entry) + json_bytes));
}

void echo_score(generation *g, echo *prompts, size_t count) {
    if (!listing_could_fit(g, prompts, count)) {
        refuse_no_memory(&g->refusal);
        return;
    }
    engine *e = g->server->served.model->engine;
    scoring job = {.top_count = g->options.top_logprobs, .adapter = g->options.adapter};
    client_watch client = {.server = g->server, .socket = g->socket};
    series work = {
        .window = series_window(e), .context = &job, .make = start_prompt, .watch = {client_is_waiting, &client}};
    for (size_t i = 0; i < count; i++)
        if (prompts[i].prompt.tokens.count > 1) job.prompts[work.count++] = &prompts[i];
    gesso_error err;
    if (series_run(e, &work, &err) != GESSO_OK) client_refuse(&client, &g->refusal, &err);
}

static logprob_entry *add_entry(generation *g, logprob_list *list, int32_t id, float logprob) {
    if (!ARRAY_RESERVE(list->entries, list->capacity, list->count + 1)) {
        refuse_no_memory(&g->refusal);
        return NULL;
    }
    list->entries[list->count] = (logprob_entry){.token = {id, logprob}};
    return &list->entries[list->count++];
}

/* Whether the tokenizer put this first token before the text, as it does a BOS. */
static bool was_added(const tokenizer *t, int32_t id, const json_t *text) {
    if (!text || !tokenizer_is_special(t, id)) return false;
    size_t length = 0;
    const char *bytes = tokenizer_bytes(t, id, &length);
    return length > json_string_length(text) || memcmp(bytes, json_string_value(text), length) != 0;
}

void echo_list_prompt(generation *g, const echo *e, const json_t *text, logprob_list *list) {
    const token_list *tokens = &e->prompt.tokens;
    const size_t top_count = g->options.top_logprobs;
    for (size_t i = 0; i < tokens->count; i++) {
        logprob_entry *entry = add_entry(g, list, tokens->ids[i], i ? e->logprobs[i - 1] : NAN);
        if (!entry) return;
        entry->in_text = i || !was_added(g->server->served.model->tokenizer, tokens->ids[i], text);
        for (size_t rank = 0; i && rank < top_count && e->top[(i - 1) * top_count + rank].id >= 0; rank++)
            entry->top[entry->top_count++] = e->top[(i - 1) * top_count + rank];
    }
}

void echo_list_stop(generation *g, const choice *c) {
    if (c->logprobs && c->end.stop_id >= 0) add_entry(g, c->logprobs, c->end.stop_id, c->end.stop_logprob);
}

json_t *echo_spell(const generation *g, const token_list *tokens) {
    detokenizer speller = {.tokenizer = g->server->served.model->tokenizer};
    buffer text = {0};
    for (size_t i = 0; speller.tokenizer && i < tokens->count; i++) detokenizer_push(&speller, tokens->ids[i], &text);
    if (speller.tokenizer) detokenizer_flush(&speller, &text);
    json_t *spelled = text.failed ? NULL : buffer_json(&text);
    buffer_free(&text);
    return spelled;
}
