/* The model is loaded once. For each trial, one matrix is loaded again with the module quantized, and then put back. */

#include <stdlib.h>

#include "base/size.h"
#include "runtime/engine/placement.h"
#include "workbench/convert/calibration.h"
#include "workbench/convert/quantize.h"
#include "workbench/eval/kl.h"

enum { USUAL_ROWS = 2 };

struct probe {
    model *m;
    thread_pool *team;
    placement place;
    passages rows;
    float *reference; /* [tokens, vocabulary] */
    float *logits;    /* [CALIBRATION_TOKENS, vocabulary] */
    size_t first;     /* of the row in hand */
    double divergences[CALIBRATION_TOKENS];
};

static gesso_status run_row(probe *p, size_t first, float *logits, gesso_error *err) {
    return calibration_run(p->m, &p->place.pages, p->rows.tokens.ids + first, logits, err);
}

gesso_status probe_open(plan *from, thread_pool *team, probe **out, gesso_error *err) {
    probe *p = *out = calloc(1, sizeof *p);
    if (!p) return error_no_memory(err);
    *p = (probe){.m = from->m, .team = team};
    TRY(calibration_read(from, USUAL_ROWS, &p->rows, err));
    const size_t vocabulary = p->m->vocabulary;
    const size_t bytes = (p->rows.tokens.count + CALIBRATION_TOKENS) * vocabulary * sizeof(float);
    const gesso_model_options one_row =
        GESSO_MODEL_OPTIONS(.context = CALIBRATION_TOKENS, .max_requests = 1, .threads = from->options->threads);
    TRY(place_model_whole(p->m, &one_row, &p->place, err));
    const size_t model_bytes =
        p->place.weight_bytes + p->place.scratch_bytes + placement_sequence_bytes(&p->place, CALIBRATION_TOKENS);
    TRY(plan_claim_memory(from, bytes + model_bytes, err));
    p->reference = malloc(bytes);
    if (!p->reference) return error_no_memory(err);
    p->logits = p->reference + p->rows.tokens.count * vocabulary;

    TRY(model_load(p->m, p->place.be, &p->place.limits, err));
    for (size_t first = 0; first < p->rows.tokens.count; first += CALIBRATION_TOKENS)
        TRY(run_row(p, first, p->reference + first * vocabulary, err));
    return GESSO_OK;
}

void probe_close(probe *p) {
    if (!p) return;
    if (p->place.be) model_unload(p->m);
    placement_close(&p->place);
    passages_free(&p->rows);
    free(p->reference);
    free(p);
}

static void compare_position(void *context, size_t index, size_t worker) {
    (void)worker;
    probe *p = context;
    const size_t vocabulary = p->m->vocabulary;
    p->divergences[index] =
        kl_divergence(p->reference + (p->first + index) * vocabulary, p->logits + index * vocabulary, vocabulary);
}

static gesso_status mean_divergence(probe *p, double *kl, gesso_error *err) {
    *kl = 0;
    for (p->first = 0; p->first < p->rows.tokens.count; p->first += CALIBRATION_TOKENS) {
        TRY(run_row(p, p->first, p->logits, err));
        parallel_for(p->team, CALIBRATION_TOKENS, compare_position, p);
        for (size_t i = 0; i < CALIBRATION_TOKENS; i++) *kl += p->divergences[i] / (double)p->rows.tokens.count;
    }
    return GESSO_OK;
}

/* Appends rows [first, end) of a stack, and returns where the parts now end. */
static weight *append_rows(weight *to, const weight_stack *from, size_t first, size_t end) {
    for (; first < end; first += to++->rows) {
        size_t row = first;
        *to = *weight_stack_find(from, &row);
        to->rows = size_min(to->first_row + to->rows - row, end - first);
        to->first_row = row;
    }
    return to;
}

static gesso_status try_in_place(probe *p, const module *m, weight quantized, weight *parts, double *kl,
                                 gesso_error *err) {
    const matrix kept = *m->in;
    weight *end = parts;
    size_t done = 0;
    for (quantized.rows = m->rows; quantized.first_row < module_rows(m); quantized.first_row += m->rows) {
        const size_t start = module_stack_row(m, quantized.first_row);
        end = append_rows(end, &kept.source, done, start);
        *end++ = quantized;
        done = start + m->rows;
    }
    end = append_rows(end, &kept.source, done, kept.source.rows);
    m->in->source = weight_stack_of(parts, (size_t)(end - parts));
    m->in->packed = NULL;
    backend *be = p->place.be;
    gesso_status status = be->ops->load_matrix(be, m->in, err);
    if (status == GESSO_OK) status = mean_divergence(p, kl, err);
    be->ops->free_matrix(be, m->in);
    *m->in = kept;
    return status;
}

gesso_status probe_measure(probe *p, const planned_module *m, double *kl, gesso_error *err) {
    const size_t rows = module_rows(&m->from);
    const size_t code_bytes = rows * encoded_row_bytes(m), factor_bytes = rows * factor_row_bytes(m);
    unsigned char *memory = malloc(code_bytes + 2 * factor_bytes);
    weight *parts = calloc(m->from.in->source.part_count + 2 * m->from.experts, sizeof *parts);
    gesso_status status = memory && parts ? GESSO_OK : error_no_memory(err);
    if (status == GESSO_OK) {
        const encoded_rows at = {memory, memory + code_bytes, memory + code_bytes + factor_bytes};
        status = quantize_rows(p->team, NULL, m, 0, rows, at, err);
        if (status == GESSO_OK) status = try_in_place(p, &m->from, quantized_weight(m, at, rows), parts, kl, err);
    }
    free(parts);
    free(memory);
    return status;
}
