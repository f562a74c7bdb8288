/* One token a pass: cache whatever is new, and sample from the last row. */
#include <stdlib.h>

#include "base/size.h"
#include "runtime/decode/decoder.h"

typedef struct {
    decoder base;
    size_t planned_rows;
    row_choice choice;
    float logprob;
    gesso_logprob top[GESSO_TOP_LOGPROBS_MAX];
} autoregressive;

static size_t plan(decoder *d, decoder_room room, span *spans) {
    autoregressive *self = (autoregressive *)d;
    const decoder_options *o = &d->options;
    span *s = spans;
    *s = decoder_catch_up(d, size_min(room.rows, room.chunk_rows));
    self->planned_rows = s->rows;
    if (!s->rows) return 0;
    if (d->cached + s->rows < d->count) return 1;
    s->outputs = 1;
    s->choices = &self->choice;
    s->sampling = sampler_step(d->sampler, d->tokens, d->count, d->count - d->end.prompt_tokens);
    if (o->logprobs)
        s->logprobs = (logprob_query){.top_count = o->top_logprobs, .top = self->top, .of_picks = &self->logprob};
    return decoder_mask(d, &s->sampling) ? 1 : 0;
}

static void absorb(decoder *d, const pass_report *report) {
    autoregressive *self = (autoregressive *)d;
    decoder_advance(d, self->planned_rows, report);
    if (d->cached < d->count || !decoder_check_choices(d, &self->choice, 1)) return;
    if (d->options.logprobs) d->to.logprobs(d->to.context, (token_logprobs){&self->logprob, self->top});
    decoder_emit(d, &self->choice.pick, 1, NULL);
    if (d->end.stop_id >= 0) d->end.stop_logprob = self->logprob;
}

static void free_autoregressive(decoder *d) { free(d); }

gesso_status autoregressive_new(decoder **out, gesso_error *err) {
    static const decoder_ops ops = {plan, absorb, free_autoregressive};
    autoregressive *self = calloc(1, sizeof *self);
    if (!self) return error_no_memory(err);
    self->base.ops = &ops;
    *out = &self->base;
    return GESSO_OK;
}
