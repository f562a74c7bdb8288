#include "workbench/convert/quantize.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/float16.h"
#include "runtime/checkpoint/affine.h"
#include "runtime/sample/random.h"
#include "runtime/sample/shuffle.h"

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

/* Uniform in [-1/2, 1/2). Added before rounding to the nearest, it makes the rounding stochastic, and so unbiased. */
static float draw_dither(uint32_t *state) { return random_uniform(mulberry32(state)) - 0.5f; }

static void dither_floats(float *values, size_t count, dtype type, uint32_t *state) {
    const float last_place = type == DTYPE_BF16 ? 0x1p-7f : type == DTYPE_F16 ? 0x1p-10f : 0;
    for (size_t i = 0; i < count; i++) {
        const float binade = f32_from_bits(f32_to_bits(values[i]) & 0x7F800000);
        values[i] += draw_dither(state) * binade * last_place;
    }
}

static affine_factors quantize_group(const planned_module *m, const float *row, size_t first, uint32_t *state,
                                     uint8_t *codes) {
    if (m->rule == RULE_PLAIN) return affine_quantize(row + first, m->group, m->bits, codes);
    if (m->rule == RULE_SEARCH)
        return affine_search(row + first, m->importance ? m->importance + first : NULL, m->group, m->bits, m->type,
                             codes);
    float dither[AFFINE_GROUP_MAX];
    for (size_t i = 0; i < m->group; i++) dither[i] = draw_dither(state);
    return affine_dithered(row + first, dither, m->group, m->type, codes);
}

bool quantize_row(const planned_module *m, size_t number, float *row, encoded_rows out) {
    const size_t cols = m->from.in->cols, bytes = dtype_bytes(m->type);
    const bool dithered = m->rule == RULE_DITHERED;
    uint32_t state = threefry(random_seed(m->from.in->number), (uint32_t)module_stack_row(&m->from, number), 0).first;
    if (dithered && !m->bits) dither_floats(row, cols, m->type, &state);
    /* MLX quantizes values of the checkpoint's type. But rounding to that first would lose part of a small change. */
    if (!m->bits || !dithered) {
        unsigned char *narrow = m->bits ? (unsigned char *)(row + cols) : out.values;
        floats_narrow(row, cols, m->type, narrow);
        tensor_read_floats(&(tensor){.type = m->type, .data = narrow}, 0, cols, row);
    }
    int finite = 1;
    for (size_t c = 0; c < cols; c++) finite &= fabsf(row[c]) < INFINITY;

    for (size_t g = 0; m->bits && g < cols / m->group; g++) {
        uint8_t codes[AFFINE_GROUP_MAX];
        const affine_factors f = quantize_group(m, row, g * m->group, &state, codes);
        affine_pack(codes, m->group, m->bits, out.values + g * m->group * m->bits / 8);
        floats_narrow(&f.scale, 1, m->type, out.scales + g * bytes);
        floats_narrow(&f.bias, 1, m->type, out.biases + g * bytes);
    }
    return finite;
}

weight quantized_weight(const planned_module *m, encoded_rows at, size_t rows) {
    const size_t cols = m->from.in->cols;
    const tensor values = {.type = m->bits ? DTYPE_U32 : m->type, .data = at.values, .unmapped = true};
    if (!m->bits) return (weight){.format = WEIGHT_FLOAT, .rows = rows, .cols = cols, .values = values};
    return (weight){.format = WEIGHT_AFFINE,
                    .rows = rows,
                    .cols = cols,
                    .bits = m->bits,
                    .values = values,
                    .scales =
                        grid_of_groups((tensor){.type = m->type, .data = at.scales, .unmapped = true}, cols, m->group),
                    .bias = BIAS_STORED,
                    .biases = {.type = m->type, .data = at.biases, .unmapped = true}};
}

static void encode_task(void *context, size_t index, size_t worker) {
    encode_job *job = context;
    const planned_module *m = job->m;
    float *row = job->rows + 2 * worker * m->from.in->cols;
    weight_stack_read_floats(&m->from.in->source, module_stack_row(&m->from, job->first + index), row);
    if (m->adapted) encode_add_change(job->fused, m, job->first + index, row);
    const encoded_rows out = {job->out.values + index * encoded_row_bytes(m),
                              job->out.scales + index * factor_row_bytes(m),
                              job->out.biases + index * factor_row_bytes(m)};
    if (!quantize_row(m, job->first + index, row, out)) job->not_finite = true;
}

gesso_status quantize_rows(thread_pool *team, const adapter *fused, const planned_module *m, size_t first, size_t count,
                           encoded_rows out, gesso_error *err) {
    encode_job job = {.m = m,
                      .first = first,
                      .out = out,
                      .fused = fused,
                      .rows = malloc(thread_pool_size(team) * 2 * m->from.in->cols * sizeof(float))};
    if (!job.rows) return error_no_memory(err);
    parallel_for(team, count, encode_task, &job);
    free(job.rows);
    const size_t from = module_stack_row(&m->from, first), last = module_stack_row(&m->from, first + count - 1);
    weight_stack_release(&m->from.in->source, from, last + 1 - from);
    if (!job.not_finite) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "%s has weights that are not finite%s", m->from.name,
                     m->type == DTYPE_F16 ? " in float16; try bfloat16" : "");
}
