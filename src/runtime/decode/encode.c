#include "runtime/decode/encode.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    decoder base;
    span whole;
    uint32_t output_rows[];
} encoding;

static size_t plan(decoder *d, decoder_room room, span *spans) {
    *spans = ((encoding *)d)->whole;
    return d->count <= room.rows;
}

static void absorb(decoder *d, const pass_report *report) {
    decoder_advance(d, d->count, report);
    decoder_finish(d, GESSO_FINISH_STOP);
}

static void free_encoding(decoder *d) { free(d); }

gesso_status encode_new(const decoder_model *m, const encoder_input *input, const listener *to, decoder **out,
                        gesso_error *err) {
    static const decoder_ops ops = {.plan = plan, .absorb = absorb, .free = free_encoding};
    *out = NULL;
    const size_t row_bytes = input->outputs * sizeof *input->output_rows;
    encoding *self = calloc(1, sizeof *self + row_bytes);
    if (!self) return error_no_memory(err);
    const gesso_status status = decoder_init(&self->base, &ops, m, input->tokens, input->count, to, err);
    if (status != GESSO_OK) {
        decoder_free(&self->base);
        return status;
    }
    self->base.packed = self->base.transient = true;
    self->base.rows_owed = input->count - 1;
    memcpy(self->output_rows, input->output_rows, row_bytes);
    self->whole = (span){.mask = MASK_BIDIRECTIONAL,
                         .tokens = self->base.tokens,
                         .rows = input->count,
                         .segment = input->segment,
                         .second_segment = input->second_segment,
                         .outputs = input->outputs,
                         .output_rows = self->output_rows,
                         .results = input->results};
    *out = &self->base;
    return GESSO_OK;
}
