#include "runtime/decode/read.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/size.h"

typedef struct {
    size_t steps_done;
    row_choice *choices; /* [rows] */
    /* For a block-causal model: the probe after the tokens that cannot be cached, with masks to the end of a block. */
    int32_t *tokens;
    uint32_t *slots;
} progress;

typedef struct {
    decoder base;
    read_script script;
    bool denoises;
    size_t canvas_length, hidden;

    const probe *probes;
    progress *of_probe;
    row_choice *choices; /* of all the probes */
    int32_t *tokens;     /* likewise */
    uint32_t *slots;
    size_t probe_count;
    size_t first_open; /* probes go in order, so those before this one are done */
    size_t planned_causal_rows, planned_probes;
} reader;

/* With several steps, each probe under way holds a part of the request's soft embedding. */
static size_t most_at_once(const reader *self) {
    return self->script.steps > 1 ? size_max(self->canvas_length / self->probes->rows, 1) : SIZE_MAX;
}

static size_t rows_of(const reader *self, const probe *p) {
    const decoder *d = &self->base;
    return d->masks.block ? round_up(d->count % d->masks.block + p->rows, d->masks.block) : p->rows;
}

static span probe_span(const reader *self, size_t index) {
    const decoder *d = &self->base;
    const probe *p = &self->probes[index];
    const progress *so_far = &self->of_probe[index];
    span s = {.mask = self->denoises ? MASK_BIDIRECTIONAL : MASK_CAUSAL,
              .role = self->denoises ? ROLE_DENOISE : ROLE_CONTEXT,
              .tokens = p->tokens,
              .rows = p->rows,
              .position = d->count,
              .fork = index > self->first_open,
              .sampling.divisor = 1,
              .choices = so_far->choices};
    float *soft_embedding =
        self->script.steps > 1 ? d->soft_embedding + index % most_at_once(self) * p->rows * self->hidden : NULL;
    s.soft_embedding_in = so_far->steps_done ? soft_embedding : NULL;
    if (so_far->steps_done + 1 < self->script.steps) {
        s.outputs = p->rows;
        s.soft_embedding_out = soft_embedding;
    } else {
        s.outputs = p->slot_count;
        s.output_rows = p->slots;
        s.logprobs = p->logprobs;
    }
    if (!d->masks.block) return s;
    s.mask = MASK_BLOCK_CAUSAL;
    s.mask_block = d->masks.block;
    s.tokens = so_far->tokens;
    s.rows = rows_of(self, p);
    s.position = decoder_cacheable(d, d->count);
    s.output_rows = so_far->slots;
    return s;
}

static size_t plan(decoder *d, decoder_room room, span *spans) {
    reader *self = (reader *)d;
    const span causal = decoder_catch_up(d, size_min(room.rows, room.chunk_rows));
    size_t count = 0, rows = self->planned_causal_rows = causal.rows;
    size_t most = size_min(size_min(self->probe_count - self->first_open, most_at_once(self)), room.forks + 1);
    if (causal.rows) spans[count++] = causal;
    /* A lone probe rides with the end of its prompt. Several wait for it, since a fork needs a finished cache. */
    const size_t context = decoder_cacheable(d, d->count);
    if (d->cached < context) most = d->cached + causal.rows == context && self->probe_count == 1;
    for (self->planned_probes = 0; self->planned_probes < most; self->planned_probes++) {
        const size_t index = self->first_open + self->planned_probes;
        if ((rows += rows_of(self, &self->probes[index])) > room.rows) break;
        spans[count++] = probe_span(self, index);
    }
    return count;
}

static void fill_blocks(const reader *self, const probe *p, const progress *to) {
    const decoder *d = &self->base;
    const size_t lead = d->count % d->masks.block;
    for (size_t i = 0; i < rows_of(self, p); i++)
        to->tokens[i] = i < lead             ? d->tokens[d->count - lead + i]
                        : i < lead + p->rows ? p->tokens[i - lead]
                                             : d->masks.mask_id;
    for (size_t i = 0; i < p->slot_count; i++) to->slots[i] = (uint32_t)lead + p->slots[i];
}

static void free_round(reader *self) {
    free(self->of_probe);
    free(self->choices);
    free(self->tokens);
    free(self->slots);
}

static gesso_status begin_round(reader *self, const read_round *round, gesso_error *err) {
    decoder *d = &self->base;
    if (round->count < d->cached || memcmp(round->tokens, d->tokens, d->cached * sizeof *d->tokens) != 0) d->cached = 0;
    if (!ARRAY_RESERVE(d->tokens, d->capacity, round->count)) return error_no_memory(err);
    memcpy(d->tokens, round->tokens, round->count * sizeof *d->tokens);
    d->count = d->limit = round->count;

    size_t rows = 0;
    for (size_t i = 0; i < round->probe_count; i++) rows += rows_of(self, &round->probes[i]);
    free_round(self);
    self->of_probe = calloc(round->probe_count + 1, sizeof *self->of_probe);
    self->choices = calloc(rows + 1, sizeof *self->choices);
    self->tokens = calloc(rows + 1, sizeof *self->tokens);
    self->slots = calloc(rows + 1, sizeof *self->slots);
    if (!self->of_probe || !self->choices || !self->tokens || !self->slots) return error_no_memory(err);
    for (size_t i = 0, row = 0; i < round->probe_count; row += rows_of(self, &round->probes[i++])) {
        self->of_probe[i] = (progress){0, self->choices + row, self->tokens + row, self->slots + row};
        if (d->masks.block) fill_blocks(self, &round->probes[i], &self->of_probe[i]);
    }
    self->probes = round->probes;
    self->probe_count = round->probe_count;
    self->first_open = 0;
    return GESSO_OK;
}

static void end_round(reader *self) {
    gesso_error err;
    read_round next = {0};
    if (self->script.next(self->script.context, &next, &err) != GESSO_OK ||
        (next.probe_count && begin_round(self, &next, &err) != GESSO_OK))
        decoder_fail(&self->base, &err);
    if (!next.probe_count) decoder_finish(&self->base, GESSO_FINISH_STOP);
}

static void absorb(decoder *d, const pass_report *report) {
    reader *self = (reader *)d;
    decoder_advance(d, self->planned_causal_rows, report);
    for (size_t i = self->first_open, end = i + self->planned_probes; i < end; i++) {
        const probe *p = &self->probes[i];
        progress *so_far = &self->of_probe[i];
        const bool last = ++so_far->steps_done == self->script.steps;
        if (!decoder_check_choices(d, so_far->choices, last ? p->slot_count : p->rows)) return;
        for (size_t k = 0; !last && k < p->slot_count; k++) p->tokens[p->slots[k]] = so_far->choices[p->slots[k]].best;
        self->first_open += last;
    }
    if (self->first_open == self->probe_count) end_round(self);
}

static void free_reader(decoder *d) {
    free_round((reader *)d);
    free(d);
}

gesso_status read_new(const decoder_model *m, const read_script *script, const listener *to, decoder **out,
                      gesso_error *err) {
    static const decoder_ops ops = {.plan = plan, .absorb = absorb, .free = free_reader};
    *out = NULL;
    TRY(decoder_need_head(m, err));
    reader *self = calloc(1, sizeof *self);
    if (!self) return error_no_memory(err);
    *self = (reader){.base = {.packed = script->steps == 1, .options.resume_point = script->resume_point},
                     .script = *script,
                     .denoises = m->kind == GESSO_MODEL_DIFFUSION,
                     .canvas_length = m->canvas_length,
                     .hidden = m->hidden};
    gesso_status status = decoder_init(&self->base, &ops, m, script->first.tokens, script->first.count, to, err);
    if (status == GESSO_OK) status = begin_round(self, &script->first, err);
    if (status == GESSO_OK)
        *out = &self->base;
    else
        decoder_free(&self->base);
    return status;
}
