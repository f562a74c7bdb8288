/* Caches whatever is new, and samples the next token from the last row.
 *
 * With speculative decoding, draft tokens follow that row in the same pass. Each of their rows is sampled just as the
 * request would have sampled it there, and the drafts are accepted for as long as they equal the samples. */
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/size.h"
#include "runtime/decode/decoder.h"

enum { ROWS_MAX = VERIFIED_ROWS_MAX };

/* A source that would not pay even if it were right this often is not tried. */
static const float BEST_CHANCE = 0.9f;

/* A row's mask and then its logit edits. The matcher and the sampler overwrite their own for the next row. */
typedef struct {
    char *memory;
    size_t capacity;
} row_lists;

typedef struct {
    decoder base;
    draft_source *source; /* or NULL */
    gesso_draft_kind kind;
    size_t fixed_length; /* of every draft; 0 if it adapts */
    bool recurrent;
    bool waited; /* the last pass had no room for the drafts that it wanted, and went without lookahead */
    draft_record record;
    draft_account account, *model_account;

    size_t planned_rows;
    size_t drafts, guesses; /* the last guess may have no row */
    bool late_masks;        /* they are written once the pass has begun */
    bool source_steps;      /* the pass has a span of the source's */
    float round_cost;       /* of the planned drafting, in tokens */
    float withheld_gain;    /* if the last guess is right, and only debt kept it from a row */
    draft_token guess[ROWS_MAX];
    sampling how[ROWS_MAX];
    int32_t forced[ROWS_MAX]; /* the only token that a row's mask allows, or NO_DRAFT */
    row_lists lists[ROWS_MAX];
    row_choice choices[ROWS_MAX];
    float logprobs[ROWS_MAX];
    gesso_logprob top[ROWS_MAX * GESSO_TOP_LOGPROBS_MAX];
} autoregressive;

/* ---- How a row is sampled ---- */

static size_t mask_bytes(const decoder *d) {
    return d->to.matcher ? token_set_words(d->vocabulary) * sizeof(uint32_t) : 0;
}

/* The mask is the same with or without drafts, so a forced draft cannot be wrong. */
static gesso_status write_mask(autoregressive *self, size_t row, gesso_error *err) {
    const uint32_t *allowed = NULL;
    TRY(matcher_forcing_mask(self->base.to.matcher, &allowed, &self->forced[row], err));
    memcpy(self->lists[row].memory, allowed, mask_bytes(&self->base));
    return GESSO_OK;
}

/* Walks the grammar along the planned drafts again. A row that no token could fill ends them. */
static void write_late_masks(void *context) {
    autoregressive *self = context;
    decoder *d = &self->base;
    gesso_error err;
    if (write_mask(self, 0, &err) != GESSO_OK) decoder_fail(d, &err);
    size_t row = 0;
    while (row < self->drafts && matcher_try(d->to.matcher, d->tokens[d->count + row]) &&
           write_mask(self, row + 1, NULL) == GESSO_OK)
        row++;
    self->drafts = row;
    matcher_commit(d->to.matcher, NULL, 0);
}

static gesso_status prepare_row(autoregressive *self, size_t row, gesso_error *err) {
    decoder *d = &self->base;
    const size_t count = d->count + row;
    sampling *how = &self->how[row];
    row_lists *kept = &self->lists[row];
    *how = sampler_step(d->sampler, d->tokens, count, count - d->end.prompt_tokens);
    const size_t edit_bytes = how->edit_count * sizeof *how->edits, bytes = mask_bytes(d) + edit_bytes;
    const size_t held = kept->capacity;
    if (bytes && !ARRAY_RESERVE(kept->memory, kept->capacity, bytes)) return error_no_memory(err);
    d->kind_bytes += kept->capacity - held;
    if (edit_bytes) how->edits = memcpy(kept->memory + mask_bytes(d), how->edits, edit_bytes);
    self->forced[row] = NO_DRAFT;
    if (!d->to.matcher) return GESSO_OK;
    how->allowed = (const void *)kept->memory;
    if (!self->late_masks) return write_mask(self, row, err);
    if (self->source) self->forced[row] = matcher_forced(d->to.matcher);
    return GESSO_OK;
}

/* ---- Drafting ---- */

/* Appends a draft to the tokens, and prepares its row. False if no token could follow it. */
static bool add_draft(autoregressive *self, int32_t token) {
    decoder *d = &self->base;
    matcher *grammar = d->to.matcher;
    if (decoder_is_stop(d, token)) return false;
    if (grammar && (!matcher_try(grammar, token) || matcher_is_over(grammar))) return false;
    d->tokens[d->count + self->drafts] = token;
    if (prepare_row(self, self->drafts + 1, NULL) != GESSO_OK) return false;
    self->drafts++;
    return true;
}

/* A recurrent state cannot be rewound, so drafts leave it alone, and the accepted ones run again in the next pass. */
static float verifying_cost(const autoregressive *self, const draft_load *load, size_t drafts) {
    return rows_cost(load, self->recurrent ? 2 * drafts : drafts);
}

/* A request whose source has gained spends its own savings. Any other is making a try, which both accounts must allow.
 */
static bool may_spend(const autoregressive *self) {
    return self->fixed_length || draft_account_has_gained(&self->account) ||
           (draft_account_is_open(&self->account) && draft_account_is_open(self->model_account));
}

/* Whether to pay for a guess. The first of a round is how a source shows that it has become good, so only debt or the
 * load rules that out. */
static bool is_worth_asking(const autoregressive *self, round_estimate round, float cost) {
    if (self->fixed_length) return true;
    return may_spend(self) && round_gains(round, self->drafts ? self->record.overall : BEST_CHANCE, cost);
}

/* Fills the round with up to `longest` drafts, of which the pass has room for `most`. */
static void draft(autoregressive *self, const draft_load *load, size_t longest, size_t most) {
    decoder *d = &self->base;
    draft_source *source = self->source;
    const float guess_cost = tokens_lost(load, source->cost);
    round_estimate round = {1, 1, 1};
    bool asked = false;
    while (self->drafts < longest) {
        const float row_cost = verifying_cost(self, load, self->drafts + 1) - verifying_cost(self, load, self->drafts);
        draft_token guess = {.token = self->forced[self->drafts]};
        const bool forced = guess.token != NO_DRAFT;
        if (!forced) {
            if (guess_cost > 0 && !is_worth_asking(self, round, guess_cost + row_cost)) break;
            d->wants_to_draft |= guess_cost > 0;
            if (guess_cost > 0 && self->drafts == most) break;
            if (source->samples && self->late_masks && write_mask(self, self->drafts, NULL) != GESSO_OK) break;
            guess = source->next(source, &(draft_query){d, self->drafts, asked, &self->how[self->drafts]});
            asked = true;
            round.cost += tokens_lost(load, source->cost); /* which `next` may have waived */
        }
        if (guess.token == NO_DRAFT) break;
        self->guess[self->guesses++] = guess;
        const float chance = forced ? 1 : self->record.of_level[guess.confidence];
        if (!self->fixed_length && !round_gains(round, chance, row_cost)) break;
        /* A guess that has been paid for is verified even in debt. */
        if (!forced && guess_cost == 0 && !source->plan_step && !may_spend(self)) {
            self->withheld_gain = 1 - row_cost;
            break;
        }
        d->wants_to_draft = true;
        if (self->drafts == most || !add_draft(self, guess.token)) break;
        round = (round_estimate){round.reach * chance, round.tokens + round.reach * chance, round.cost + row_cost};
    }
    if (d->to.matcher) matcher_commit(d->to.matcher, NULL, 0); /* undoes the tries */
    self->round_cost = round.cost - 1;
    /* To ask a source that runs on the GPU, a step goes without lookahead even if it gets no row. */
    if (asked && guess_cost > 0 && !self->drafts) self->round_cost += stall_cost(load);
}

/* A canvas's rows run at least twice: to be denoised, and to be verified. */
static void offer_step(autoregressive *self, const draft_load *load, size_t most) {
    const size_t rows = self->source->step_rows;
    const float cost = rows_cost(load, rows);
    const bool may_pay = may_spend(self) && 2 * cost < BEST_CHANCE * (float)rows;
    if (!self->fixed_length && !self->source->mid_draft && !may_pay) return;
    self->base.wants_to_draft = true;
    self->source_steps = rows <= most;
    if (self->source_steps) self->round_cost += cost;
}

static void speculate(autoregressive *self, decoder_room room) {
    decoder *d = &self->base;
    const size_t left = d->limit - d->count - 1, most = size_min(room.draft_rows, room.rows - self->planned_rows);
    const size_t longest = size_min(self->fixed_length ? self->fixed_length : self->source->longest, left);
    if (!ARRAY_RESERVE(d->tokens, d->capacity, d->count + longest)) return;
    draft(self, &room.load, longest, most);
    if (self->source->plan_step && !self->drafts && left > 1) offer_step(self, &room.load, most);
    if (self->waited && self->round_cost > 0) self->round_cost += stall_cost(&room.load);
    if (self->fixed_length || draft_account_has_gained(&self->account)) return;
    self->model_account->planned += self->round_cost;
    d->tries_source = (self->drafts || self->source_steps) && !draft_account_has_gained(self->model_account);
}

/* ---- A pass ---- */

static void ask_for_outputs(autoregressive *self, span *s, size_t first, size_t count) {
    const size_t top_count = self->base.options.top_logprobs;
    s->outputs = count;
    s->choices = self->choices + first;
    if (self->source && self->source->state_bytes)
        s->states_out = (char *)self->base.states + first * self->source->state_bytes;
    if (self->base.options.logprobs)
        s->logprobs = (logprob_query){
            .top_count = top_count, .top = self->top + first * top_count, .of_picks = self->logprobs + first};
}

static size_t plan(decoder *d, decoder_room room, span *spans) {
    autoregressive *self = (autoregressive *)d;
    draft_source *source = self->source;
    self->planned_rows = size_min(d->count - d->cached, size_min(room.rows, room.chunk_rows));
    self->drafts = self->guesses = 0;
    d->wants_to_draft = d->tries_source = self->source_steps = false;
    self->round_cost = self->withheld_gain = 0;
    self->model_account = source ? &room.accounts[self->kind] : NULL;
    self->late_masks = room.late_masks && d->to.matcher;
    if (!self->planned_rows) return 0;
    const bool samples = d->cached + self->planned_rows == d->count;
    if (samples) {
        gesso_error err;
        if (prepare_row(self, 0, &err) != GESSO_OK) {
            decoder_fail(d, &err);
            return 0;
        }
        if (source && !decoder_in_prompt(d)) speculate(self, room);
    }
    spans[0] = decoder_catch_up(d, self->planned_rows); /* after drafting, which may move the tokens */
    if (!samples) return 1;
    spans[0].sampling = self->how[0];
    spans[0].write_masks = self->late_masks ? write_late_masks : NULL;
    spans[0].mask_context = self;
    ask_for_outputs(self, &spans[0], 0, 1);
    if (source && self->source_steps) {
        spans[1] = source->plan_step(source, d);
    } else if (self->drafts) {
        spans[1] = (span){
            .tokens = d->tokens + d->count, .rows = self->drafts, .position = d->count, .row_sampling = self->how + 1};
        ask_for_outputs(self, &spans[1], 1, self->drafts);
    } else {
        return 1;
    }
    spans[1].speculative = true;
    return 2;
}

/* Emits a row's sample. Returns whether the next row is the one that follows it. */
static bool take_row(autoregressive *self, size_t row) {
    decoder *d = &self->base;
    const int32_t pick = self->choices[row].pick;
    const size_t count = d->count;
    if (!decoder_check_choices(d, &self->choices[row], 1)) return false;
    if (row < self->guesses && self->forced[row] == NO_DRAFT)
        draft_record_guess(&self->record, self->guess[row], self->guess[row].token == pick);
    if (d->options.logprobs)
        d->to.logprobs(d->to.context,
                       (token_logprobs){&self->logprobs[row], self->top + row * d->options.top_logprobs});
    decoder_emit(d, &pick, 1, NULL);
    if (d->end.stop_id >= 0) d->end.stop_logprob = self->logprobs[row];
    /* The listener may have added tokens of its own, to close a thought. */
    return row < self->drafts && self->guess[row].token == pick && !d->finished && d->count == count + 1;
}

/* A withheld guess that was right counts as if it had been drafted, so that debt ends when a reply starts to copy. A
 * fixed length is the caller's own choice, and is not held against other requests. */
static void settle_accounts(autoregressive *self, size_t count, size_t accepted) {
    const decoder *d = &self->base;
    if (self->fixed_length) return;
    float gain = (float)accepted - self->round_cost;
    if (self->withheld_gain > 0 && count + self->drafts < d->count &&
        d->tokens[count + self->drafts] == self->guess[self->drafts].token)
        gain += self->withheld_gain;
    draft_account_round(&self->account, gain, REQUEST_ALLOWANCE);
    draft_account_round(self->model_account, gain, MODEL_ALLOWANCE);
}

static void absorb(decoder *d, const pass_report *report) {
    autoregressive *self = (autoregressive *)d;
    decoder_advance(d, self->planned_rows, report);
    if (d->cached < d->count || d->finished) return;
    const size_t count = d->count;
    size_t accepted = 0;
    while (take_row(self, accepted)) accepted++;
    /* The keys and values of rejected drafts lie past the sequence's end, where later passes overwrite them. */
    if (!self->recurrent) d->cached += accepted;
    d->end.drafted_tokens += self->drafts;
    d->end.accepted_tokens += accepted;
    d->end.draft_rounds += self->drafts > 0;
    if (!self->source) return;
    self->waited = d->wants_to_draft && self->round_cost == 0;
    settle_accounts(self, count, accepted);
    if (self->source_steps && !d->finished)
        self->source->absorb_step(self->source, d);
    else if (self->source->commit)
        self->source->commit(self->source, d, count, accepted);
}

/* ---- Making one ---- */

static void free_autoregressive(decoder *d) {
    autoregressive *self = (autoregressive *)d;
    if (self->source) self->source->free(self->source);
    for (size_t row = 0; row < ROWS_MAX; row++) free(self->lists[row].memory);
    free(self);
}

static gesso_draft_kind choose_kind(const decoder_model *m, const gesso_request_options *o) {
    if (o->draft_kind != GESSO_DRAFT_AUTO) return o->draft_kind;
    return o->prediction_id_count ? GESSO_DRAFT_NGRAM : m->default_draft_kind;
}

static gesso_status new_source(const decoder_model *m, const gesso_request_options *o, gesso_draft_kind kind,
                               draft_source **out, gesso_error *err) {
    if (kind == GESSO_DRAFT_NGRAM) return ngram_source_new(o, out, err);
    if (kind == GESSO_DRAFT_CANVAS) return canvas_source_new(m, o, out, err);
    return kind == GESSO_DRAFT_NONE || !m->new_draft_source ? GESSO_OK
                                                            : m->new_draft_source(m->draft_context, kind, out, err);
}

gesso_status autoregressive_new(const decoder_model *m, const gesso_request_options *options, decoder **out,
                                gesso_error *err) {
    static const decoder_ops ops = {plan, absorb, free_autoregressive};
    autoregressive *self = calloc(1, sizeof *self);
    if (!self) return error_no_memory(err);
    self->base.ops = &ops;
    self->fixed_length = options->num_draft_tokens;
    self->recurrent = m->recurrent;
    self->record = draft_record_prior();
    self->kind = choose_kind(m, options);
    const gesso_status status = new_source(m, options, self->kind, &self->source, err);
    self->base.kind_bytes = sizeof *self + (self->source ? self->source->bytes : 0);
    if (status == GESSO_OK)
        *out = &self->base;
    else
        free(self);
    return status;
}
