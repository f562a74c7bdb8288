#include "runtime/decode/score.h"

#include <stdlib.h>

#include "base/size.h"

typedef struct {
    decoder base;
    score_request wanted;
    size_t planned_rows, planned_outputs;
    row_choice choices[]; /* [outputs]; they tell whether the logits were finite */
} scorer;

/* The query of the outputs from number `done` on. */
static logprob_query rest_of(logprob_query query, size_t done) {
    if (query.id_count) {
        query.ids += done * query.id_count;
        query.of_ids += done * query.id_count;
    }
    if (query.top_count) query.top += done * query.top_count;
    return query;
}

static size_t plan(decoder *d, decoder_room room, span *spans) {
    scorer *self = (scorer *)d;
    span *s = spans;
    *s = decoder_catch_up(d, size_min(room.rows, room.chunk_rows));
    const size_t next_output = d->count - 1 - d->rows_owed, end = s->position + s->rows;
    self->planned_rows = s->rows;
    self->planned_outputs = s->outputs = end - size_min(next_output, end);
    if (!s->outputs) return s->rows > 0;

    const size_t done = next_output - self->wanted.first_row;
    s->sampling.divisor = 1;
    s->choices = self->choices;
    s->logprobs = rest_of(self->wanted.logprobs, done);
    s->logits = self->wanted.logits ? self->wanted.logits + done * d->vocabulary : NULL;
    return 1;
}

static void absorb(decoder *d, const pass_report *report) {
    scorer *self = (scorer *)d;
    decoder_advance(d, self->planned_rows, report);
    if (!decoder_check_choices(d, self->choices, self->planned_outputs)) return;
    if (d->cached == d->count)
        decoder_finish(d, GESSO_FINISH_STOP);
    else
        d->rows_owed -= self->planned_outputs;
}

static void free_scorer(decoder *d) { free(d); }

static gesso_status check_request(const decoder_model *m, const score_request *r, gesso_error *err) {
    TRY(decoder_need_causal(m, err));
    if (m->kind == GESSO_MODEL_DIFFUSION && !r->causal)
        return error_set(err, GESSO_UNSUPPORTED,
                         "a diffusion model does not predict the next token, so it cannot score a text unless its "
                         "decoding is \"causal\"");
    TRY(decoder_need_head(m, err));
    if (r->first_row >= r->count) return error_set(err, GESSO_INVALID, "there is no token to score");
    for (size_t i = 0; i < (r->count - r->first_row) * r->logprobs.id_count; i++)
        if ((size_t)r->logprobs.ids[i] >= m->vocabulary)
            return error_set(err, GESSO_INVALID, "the token id %d is outside the vocabulary of %zu", r->logprobs.ids[i],
                             m->vocabulary);
    return GESSO_OK;
}

gesso_status score_new(const decoder_model *m, const score_request *request, const listener *to, decoder **out,
                       gesso_error *err) {
    static const decoder_ops ops = {.plan = plan, .absorb = absorb, .free = free_scorer};
    *out = NULL;
    TRY(check_request(m, request, err));
    const size_t outputs = request->count - request->first_row;
    scorer *self = calloc(1, sizeof *self + outputs * sizeof *self->choices);
    if (!self) return error_no_memory(err);
    decoder *d = &self->base;
    self->wanted = *request;
    d->rows_owed = outputs - 1;
    d->packed = true;
    d->kind_bytes = outputs * sizeof *self->choices;
    d->transient = !request->keep;
    d->options.resume_point = request->resume_point;
    const gesso_status status = decoder_init(d, &ops, m, request->tokens, request->count, to, err);
    if (status == GESSO_OK)
        *out = d;
    else
        decoder_free(d);
    return status;
}
