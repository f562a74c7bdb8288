#include "convert/encode.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/size.h"
#include "checkpoint/affine.h"

enum { WIDEST_GROUP = 128 };

typedef struct {
    const planned_module *m;
    size_t first;
    encoded_rows out;
    float *rows;                /* [threads, 2, cols] */
    const adapter_pair **pairs; /* of the module's matrix */
    size_t pair_count;
    atomic_bool not_finite;
} encode_job;

static void add_pair(const adapter_pair *p, size_t stack_row, float *restrict values) {
    const size_t cols = p->target->cols, expert = stack_row / p->target->rows, row = stack_row % p->target->rows;
    if (row < p->first_row || row >= p->first_row + p->rows) return;
    const float *b = p->b + (expert * p->rows + row - p->first_row) * p->rank, *a = p->a + expert * p->rank * cols;
    for (size_t j = 0; j < p->rank; j++)
        for (size_t c = 0; c < cols; c++) values[c] += b[j] * a[j * cols + c];
}

static void encode_row(void *context, size_t index, size_t worker) {
    encode_job *job = context;
    const planned_module *m = job->m;
    const size_t cols = m->from.in->cols, bytes = dtype_bytes(m->type);
    float *row = job->rows + 2 * worker * cols;
    unsigned char *values = job->out.values + index * encoded_row_bytes(m);
    const size_t stack_row = module_stack_row(&m->from, job->first + index);
    weight_stack_read_floats(&m->from.in->source, stack_row, row);
    for (size_t i = 0; i < job->pair_count; i++) add_pair(job->pairs[i], stack_row, row);

    /* MLX quantizes values of the checkpoint's type, so they are rounded to that first. */
    unsigned char *narrow = m->bits ? (unsigned char *)(row + cols) : values;
    floats_narrow(row, cols, m->type, narrow);
    tensor_read_floats(&(tensor){.type = m->type, .data = narrow}, 0, cols, row);
    int finite = 1;
    for (size_t c = 0; c < cols; c++) finite &= fabsf(row[c]) < INFINITY;
    if (!finite) job->not_finite = true;

    for (size_t g = 0; m->bits && g < cols / m->group; g++) {
        uint8_t codes[WIDEST_GROUP];
        const affine_factors f = affine_quantize(row + g * m->group, m->group, m->bits, codes);
        affine_pack(codes, m->group, m->bits, values + g * m->group * m->bits / 8);
        floats_narrow(&f.scale, 1, m->type, job->out.scales + index * factor_row_bytes(m) + g * bytes);
        floats_narrow(&f.bias, 1, m->type, job->out.biases + index * factor_row_bytes(m) + g * bytes);
    }
}

gesso_status encode_rows(pool *team, const adapter *fused, const planned_module *m, size_t first, size_t count,
                         encoded_rows out, gesso_error *err) {
    const size_t pairs = fused ? fused->pair_count : 0;
    encode_job job = {.m = m,
                      .first = first,
                      .out = out,
                      .rows = malloc(pool_threads(team) * 2 * m->from.in->cols * sizeof(float)),
                      .pairs = (const adapter_pair **)calloc(pairs + 1, sizeof(adapter_pair *))};
    const bool ready = job.rows && job.pairs;
    for (size_t i = 0; ready && i < pairs; i++)
        if (fused->pairs[i].target == m->from.in) job.pairs[job.pair_count++] = &fused->pairs[i];
    if (ready) pool_run(team, count, encode_row, &job);
    free(job.rows);
    free((void *)job.pairs);
    if (!ready) return error_no_memory(err);
    const size_t from = module_stack_row(&m->from, first), last = module_stack_row(&m->from, first + count - 1);
    weight_stack_release(&m->from.in->source, from, last + 1 - from);
    if (!job.not_finite) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "%s has weights that are not finite%s", m->from.name,
                     m->type == DTYPE_F16 ? " in float16; try bfloat16" : "");
}
