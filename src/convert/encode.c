#include "convert/encode.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/size.h"

typedef struct {
    const planned_module *m;
    size_t first;
    encoded_rows out;
    const adapter *fused;
    float *rows; /* [threads, 2, cols] */
    atomic_bool not_finite;
} encode_job;

static void add_pair(const adapter_pair *p, size_t stack_row, float *restrict values) {
    const size_t cols = p->target->cols, expert = stack_row / p->target->rows, row = stack_row % p->target->rows;
    if (row < p->first_row || row >= p->first_row + p->rows) return;
    const float *b = p->b + (expert * p->rows + row - p->first_row) * p->rank, *a = p->a + expert * p->rank * cols;
    for (size_t j = 0; j < p->rank; j++)
        for (size_t c = 0; c < cols; c++) values[c] += b[j] * a[j * cols + c];
}

void encode_add_change(const adapter *fused, const planned_module *m, size_t row, float *values) {
    for (size_t i = 0; i < fused->pair_count; i++)
        if (fused->pairs[i].target == m->from.in) add_pair(&fused->pairs[i], module_stack_row(&m->from, row), values);
}

affine_factors encode_group(const planned_module *m, const float *row, size_t first, uint8_t *codes) {
    if (m->rule == RULE_PLAIN) return affine_quantize(row + first, m->group, m->bits, codes);
    if (m->rule == RULE_SPAN) return affine_span(row + first, m->group, m->bits, m->type, codes);
    return affine_search(row + first, m->importance ? m->importance + first : NULL, m->group, m->bits, m->type, codes);
}

static void encode_row(void *context, size_t index, size_t worker) {
    encode_job *job = context;
    const planned_module *m = job->m;
    const size_t cols = m->from.in->cols, bytes = dtype_bytes(m->type);
    float *row = job->rows + 2 * worker * cols;
    unsigned char *values = job->out.values + index * encoded_row_bytes(m);
    weight_stack_read_floats(&m->from.in->source, module_stack_row(&m->from, job->first + index), row);
    if (m->adapted) encode_add_change(job->fused, m, job->first + index, row);

    /* MLX quantizes values of the checkpoint's type. Rounding to that first would lose part of an adapter's change. */
    if (!m->bits || m->rule != RULE_SPAN) {
        unsigned char *narrow = m->bits ? (unsigned char *)(row + cols) : values;
        floats_narrow(row, cols, m->type, narrow);
        tensor_read_floats(&(tensor){.type = m->type, .data = narrow}, 0, cols, row);
    }
    int finite = 1;
    for (size_t c = 0; c < cols; c++) finite &= fabsf(row[c]) < INFINITY;
    if (!finite) job->not_finite = true;

    for (size_t g = 0; m->bits && g < cols / m->group; g++) {
        uint8_t codes[AFFINE_GROUP_MAX];
        const affine_factors f = encode_group(m, row, g * m->group, codes);
        affine_pack(codes, m->group, m->bits, values + g * m->group * m->bits / 8);
        floats_narrow(&f.scale, 1, m->type, job->out.scales + index * factor_row_bytes(m) + g * bytes);
        floats_narrow(&f.bias, 1, m->type, job->out.biases + index * factor_row_bytes(m) + g * bytes);
    }
}

gesso_status encode_rows(pool *team, const adapter *fused, const planned_module *m, size_t first, size_t count,
                         encoded_rows out, gesso_error *err) {
    encode_job job = {.m = m,
                      .first = first,
                      .out = out,
                      .fused = fused,
                      .rows = malloc(pool_threads(team) * 2 * m->from.in->cols * sizeof(float))};
    if (!job.rows) return error_no_memory(err);
    pool_run(team, count, encode_row, &job);
    free(job.rows);
    const size_t from = module_stack_row(&m->from, first), last = module_stack_row(&m->from, first + count - 1);
    weight_stack_release(&m->from.in->source, from, last + 1 - from);
    if (!job.not_finite) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "%s has weights that are not finite%s", m->from.name,
                     m->type == DTYPE_F16 ? " in float16; try bfloat16" : "");
}
