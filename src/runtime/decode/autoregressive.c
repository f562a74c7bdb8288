/* Caches whatever is new, and samples the next token from the last row.
 *
 * With speculative decoding, draft tokens follow that row in the same pass. Each of their rows is sampled just as the
 * request would have sampled it there, and the drafts are accepted for as long as they equal the samples. */
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/size.h"
#include "runtime/decode/decoder.h"

enum { ROWS_MAX = GESSO_DRAFT_TOKENS_MAX + 1, RETRY_ROUNDS = 64 };

/* A copy of what a row's sampling points to, which the sampler and the matcher overwrite for the next row. */
typedef struct {
    char *memory;
    size_t capacity;
} row_lists;

typedef struct {
    decoder base;
    draft_source *source; /* or NULL */
    size_t fixed_length;  /* of every draft; 0 if it adapts */
    bool recurrent;
    acceptance accepted;

    size_t planned_rows;
    size_t drafts, guesses; /* the last guess may have no row */
    draft_token guess[ROWS_MAX];
    sampling how[ROWS_MAX];
    row_lists lists[ROWS_MAX];
    row_choice choices[ROWS_MAX];
    float logprobs[ROWS_MAX];
    gesso_logprob top[ROWS_MAX * GESSO_TOP_LOGPROBS_MAX];
} autoregressive;

/* ---- Drafting ---- */

static bool keep_lists(autoregressive *self, size_t row) {
    sampling *how = &self->how[row];
    row_lists *kept = &self->lists[row];
    const size_t edit_bytes = how->edit_count * sizeof *how->edits, held = kept->capacity;
    const size_t mask_bytes = how->allowed ? token_set_words(self->base.vocabulary) * sizeof *how->allowed : 0;
    if (edit_bytes + mask_bytes && !ARRAY_RESERVE(kept->memory, kept->capacity, edit_bytes + mask_bytes)) return false;
    self->base.kind_bytes += kept->capacity - held;
    if (edit_bytes) how->edits = memcpy(kept->memory, how->edits, edit_bytes);
    if (mask_bytes) how->allowed = memcpy(kept->memory + edit_bytes, how->allowed, mask_bytes);
    return true;
}

/* Appends a draft to the tokens, and works out how its row is sampled. False if no token could follow it. */
static bool add_draft(autoregressive *self, int32_t token) {
    decoder *d = &self->base;
    matcher *grammar = d->to.matcher;
    const size_t count = d->count + self->drafts + 1;
    if (decoder_is_stop(d, token) || !keep_lists(self, self->drafts)) return false;
    if (grammar && (!matcher_try(grammar, token) || matcher_is_over(grammar))) return false;
    d->tokens[count - 1] = token;
    sampling *how = &self->how[self->drafts + 1];
    *how = sampler_step(d->sampler, d->tokens, count, count - d->end.prompt_tokens);
    if (grammar && matcher_mask(grammar, &how->allowed, NULL) != GESSO_OK) return false;
    self->drafts++;
    return true;
}

static draft_token next_guess(autoregressive *self, round_estimate *round, float row_cost) {
    const decoder *d = &self->base;
    draft_source *source = self->source;
    const int32_t forced = d->to.matcher ? matcher_forced(d->to.matcher) : NO_DRAFT;
    if (forced >= 0) return (draft_token){forced, CONFIDENCE_LEVELS - 1};
    /* A source that costs time is rested while it is mostly wrong, and tried again now and then. */
    const bool retry = !self->drafts && self->accepted.idle_rounds >= RETRY_ROUNDS;
    if (source->cost > 0 && !self->fixed_length && !retry &&
        !round_gains(*round, self->accepted.overall, source->cost + row_cost))
        return (draft_token){NO_DRAFT, 0};
    round->cost += source->cost;
    return source->next(source, d->tokens, d->count + self->drafts, &self->how[self->drafts]);
}

static void draft(autoregressive *self, decoder_room room) {
    decoder *d = &self->base;
    const size_t longest =
        size_min(self->fixed_length ? self->fixed_length : self->source->longest, d->limit - d->count - 1);
    if (!ARRAY_RESERVE(d->tokens, d->capacity, d->count + longest)) return;
    /* A recurrent state cannot be rewound, so drafts leave it alone, and the accepted ones run again in the next pass.
     */
    const float row_cost = room.draft_row_cost * (self->recurrent ? 2 : 1);
    for (round_estimate round = {1, 1, 1}; self->drafts < longest;) {
        const draft_token guess = next_guess(self, &round, row_cost);
        if (guess.token == NO_DRAFT) break;
        self->guess[self->guesses++] = guess;
        const float chance = self->accepted.of_level[guess.confidence];
        if (!self->fixed_length && !round_gains(round, chance, row_cost)) break;
        d->wants_to_draft = true;
        if (self->drafts == size_min(room.draft_rows, room.rows - self->planned_rows) || !add_draft(self, guess.token))
            break;
        round = (round_estimate){round.reach * chance, round.tokens + round.reach * chance, round.cost + row_cost};
    }
    if (d->to.matcher) matcher_commit(d->to.matcher, NULL, 0); /* undoes the tries */
}

/* ---- A pass ---- */

static void ask_for_outputs(autoregressive *self, span *s, size_t first, size_t count) {
    const size_t top_count = self->base.options.top_logprobs;
    s->outputs = count;
    s->choices = self->choices + first;
    if (self->base.options.logprobs)
        s->logprobs = (logprob_query){
            .top_count = top_count, .top = self->top + first * top_count, .of_picks = self->logprobs + first};
}

static size_t plan(decoder *d, decoder_room room, span *spans) {
    autoregressive *self = (autoregressive *)d;
    self->planned_rows = size_min(d->count - d->cached, size_min(room.rows, room.chunk_rows));
    self->drafts = self->guesses = 0;
    d->wants_to_draft = false;
    if (!self->planned_rows) return 0;
    const bool samples = d->cached + self->planned_rows == d->count;
    if (samples) {
        self->how[0] = sampler_step(d->sampler, d->tokens, d->count, d->count - d->end.prompt_tokens);
        if (!decoder_mask(d, &self->how[0])) return 0;
        if (self->source && !decoder_in_prompt(d)) draft(self, room);
    }
    spans[0] = decoder_catch_up(d, self->planned_rows); /* after drafting, which may move the tokens */
    if (!samples) return 1;
    spans[0].sampling = self->how[0];
    ask_for_outputs(self, &spans[0], 0, 1);
    if (!self->drafts) return 1;
    spans[1] = (span){
        .tokens = d->tokens + d->count, .rows = self->drafts, .position = d->count, .row_sampling = self->how + 1};
    ask_for_outputs(self, &spans[1], 1, self->drafts);
    return 2;
}

/* Emits a row's sample. Returns whether the next row is the one that follows it. */
static bool take_row(autoregressive *self, size_t row) {
    decoder *d = &self->base;
    const int32_t pick = self->choices[row].pick;
    const size_t count = d->count;
    if (!decoder_check_choices(d, &self->choices[row], 1)) return false;
    if (row < self->guesses) acceptance_update(&self->accepted, self->guess[row], self->guess[row].token == pick);
    if (d->options.logprobs)
        d->to.logprobs(d->to.context,
                       (token_logprobs){&self->logprobs[row], self->top + row * d->options.top_logprobs});
    decoder_emit(d, &pick, 1, NULL);
    if (d->end.stop_id >= 0) d->end.stop_logprob = self->logprobs[row];
    /* The listener may have added tokens of its own, to close a thought. */
    return row < self->drafts && self->guess[row].token == pick && !d->finished && d->count == count + 1;
}

static void absorb(decoder *d, const pass_report *report) {
    autoregressive *self = (autoregressive *)d;
    decoder_advance(d, self->planned_rows, report);
    if (d->cached < d->count) return;
    self->accepted.idle_rounds++;
    size_t accepted = 0;
    while (take_row(self, accepted)) accepted++;
    if (self->source && self->source->commit) self->source->commit(self->source, d->cached + accepted);
    /* The keys and values of rejected drafts lie past the sequence's end, where later passes overwrite them. */
    if (!self->recurrent) d->cached += accepted;
    d->end.drafted_tokens += self->drafts;
    d->end.accepted_tokens += accepted;
    d->end.draft_rounds += self->drafts > 0;
}

/* ---- Making one ---- */

static void free_autoregressive(decoder *d) {
    autoregressive *self = (autoregressive *)d;
    if (self->source) self->source->free(self->source);
    for (size_t row = 0; row < ROWS_MAX; row++) free(self->lists[row].memory);
    free(self);
}

static gesso_status choose_source(const decoder_model *m, const gesso_request_options *o, draft_source **out,
                                  gesso_error *err) {
    gesso_draft_kind kind = o->draft_kind;
    if (kind == GESSO_DRAFT_AUTO) kind = o->prediction_id_count ? GESSO_DRAFT_NGRAM : m->default_draft_kind;
    if (kind == GESSO_DRAFT_NGRAM) return ngram_source_new(o, out, err);
    if (kind != GESSO_DRAFT_MODEL) return GESSO_OK;
    if (m->draft_model) return m->new_model_source(m->draft_model, out, err);
    return error_set(err, GESSO_INVALID, "draft_kind is \"model\", but no draft model is loaded; give --draft-model");
}

gesso_status autoregressive_new(const decoder_model *m, const gesso_request_options *options, decoder **out,
                                gesso_error *err) {
    static const decoder_ops ops = {plan, absorb, free_autoregressive};
    autoregressive *self = calloc(1, sizeof *self);
    if (!self) return error_no_memory(err);
    self->base.ops = &ops;
    self->fixed_length = options->num_draft_tokens;
    self->recurrent = m->recurrent;
    self->accepted = acceptance_prior();
    const gesso_status status = choose_source(m, options, &self->source, err);
    self->base.kind_bytes = sizeof *self + (self->source ? self->source->bytes : 0);
    if (status == GESSO_OK)
        *out = &self->base;
    else
        free(self);
    return status;
}
