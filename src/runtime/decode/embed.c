#include "runtime/decode/embed.h"

#include <stdlib.h>

#include "base/size.h"

typedef struct {
    decoder base;
    float *state;
    size_t planned_rows;
} embedder;

static size_t plan(decoder *d, decoder_room room, span *spans) {
    embedder *self = (embedder *)d;
    *spans = decoder_catch_up(d, size_min(room.rows, room.chunk_rows));
    self->planned_rows = spans->rows;
    if (d->cached + spans->rows == d->count) spans->last_state = self->state;
    return spans->rows > 0;
}

static void absorb(decoder *d, const pass_report *report) {
    decoder_advance(d, ((embedder *)d)->planned_rows, report);
    if (d->cached == d->count) decoder_finish(d, GESSO_FINISH_STOP);
}

static void free_embedder(decoder *d) { free(d); }

gesso_status embed_new(const decoder_model *m, const int32_t *tokens, size_t count, float *state, const listener *to,
                       decoder **out, gesso_error *err) {
    static const decoder_ops ops = {.plan = plan, .absorb = absorb, .free = free_embedder};
    *out = NULL;
    embedder *self = calloc(1, sizeof *self);
    if (!self) return error_no_memory(err);
    self->state = state;
    self->base.packed = self->base.transient = true;
    const gesso_status status = decoder_init(&self->base, &ops, m, tokens, count, to, err);
    if (status == GESSO_OK)
        *out = &self->base;
    else
        decoder_free(&self->base);
    return status;
}
