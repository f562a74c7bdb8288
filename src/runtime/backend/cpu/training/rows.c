/* Training's table of operations, and the row-wise ones: RMSNorm, gates, RoPE, softmax, dropout and cross-entropy. */
#include <string.h>

#include "runtime/backend/cpu/pack.h"
#include "runtime/backend/cpu/rms_norm.h"

enum { ROWS_PER_TASK = 8, RUN = 256 /* values that are held on the stack at a time */ };

typedef void row_work(const row_kernels *kernels, const void *context, size_t row);

typedef struct {
    const row_kernels *kernels;
    row_work *work;
    const void *op;
    size_t rows;
} row_job;

static void run_rows(void *context, size_t index, size_t worker) {
    (void)worker;
    const row_job *job = context;
    for (size_t row = index * ROWS_PER_TASK; row < size_min(job->rows, (index + 1) * ROWS_PER_TASK); row++)
        job->work(job->kernels, job->op, row);
}

static void for_rows(backend *be, size_t rows, row_work *work, const void *op) {
    const cpu_backend *cpu = cpu_of(be);
    parallel_for(cpu->team, div_up(rows, ROWS_PER_TASK), run_rows, &(row_job){cpu->kernels->rows, work, op, rows});
}

static float *row_of(tensor_view s, size_t row) { return s.data + row * s.stride; }

enum { CLEAR_FLOATS = 1 << 13 };

static void clear_row(const row_kernels *kernels, const void *context, size_t row) {
    (void)kernels;
    const tensor_view *all = context;
    memset(all->data + row * CLEAR_FLOATS, 0, size_min(CLEAR_FLOATS, all->width - row * CLEAR_FLOATS) * sizeof(float));
}

static void clear(backend *be, float *values, size_t count) {
    const tensor_view all = dense_view(values, 1, count);
    for_rows(be, div_up(count, CLEAR_FLOATS), clear_row, &all);
}

static void look_up(backend *be, const matrix *table, const int32_t *ids, tensor_view out) {
    (void)be;
    for (size_t row = 0; row < out.rows; row++) matrix_read_row(table, (size_t)ids[row], row_of(out, row));
}

static void combine_row(const row_kernels *kernels, const void *context, size_t row) {
    (void)kernels;
    const combine_op *op = context;
    const size_t terms = op->picks ? op->terms : 1, width = op->out.width;
    float *out = row_of(op->out, row);
    for (size_t at = row * terms; at < (row + 1) * terms; at++) {
        const float *x = row_of(op->x, op->picks ? (size_t)op->picks[at] : row);
        const float gain = op->scale * (op->gains ? op->gains[at] : 1);
        if (op->add || at > row * terms)
            for (size_t i = 0; i < width; i++) out[i] += x[i] * gain;
        else
            scale_row(out, x, width, gain);
    }
}

static void dot_row(const row_kernels *kernels, const void *context, size_t row) {
    (void)kernels;
    const dots_op *op = context;
    op->out[row] = dot_product(row_of(op->a, row), row_of(op->b, (size_t)op->picks[row]), op->a.width);
}

/* With f = 1 / rms(x) and g = dy * weights: dx = f (g - x f^2 mean(g x)). */
static void norm_run_back(const norm_op *op, const float *x, const float *dy, float *restrict dx) {
    const float f = inverse_rms(x, op->length, op->epsilon);
    float g[RUN], along = 0;
    for (size_t first = 0; first < op->length; first += RUN) {
        const size_t count = size_min(RUN, op->length - first);
        if (op->weights)
            weigh_row(g, dy + first, count, f, op->weights->data + first);
        else
            scale_row(g, dy + first, count, f);
        along += dot_product(g, x + first, count);
        for (size_t i = 0; i < count; i++) dx[first + i] += g[i];
    }
    const float pull = along * f * f / (float)op->length;
    for (size_t i = 0; i < op->length; i++) dx[i] -= x[i] * pull;
}

static void norm_runs(const row_kernels *kernels, const void *context, size_t row) {
    (void)kernels;
    const norm_op *op = context;
    for (size_t first = 0; first < op->x.width; first += op->length) {
        const float *x = row_of(op->x, row) + first;
        float *y = row_of(op->y, row) + first;
        if (op->gradient.data)
            norm_run_back(op, x, y, row_of(op->gradient, row) + first);
        else if (op->weights)
            rms_norm(y, x, op->length, op->weights, op->epsilon);
        else
            scale_row(y, x, op->length, inverse_rms(x, op->length, op->epsilon));
    }
}

static void add_products(float *restrict sum, const float *a, const float *b, size_t count) {
    for (size_t i = 0; i < count; i++) sum[i] += a[i] * b[i];
}

static void gate_row(const row_kernels *kernels, const void *context, size_t row) {
    const gate_op *op = context;
    for (size_t first = 0; first < op->x.width; first += RUN) {
        const size_t count = size_min(RUN, op->x.width - first);
        const float *u = row_of(op->u, row) + first;
        float values[RUN], slopes[RUN], *y = row_of(op->y, row) + first;
        kernels->activate(row_of(op->x, row) + first, count, op->gate, values, slopes);
        if (!op->back) weigh_row(y, values, count, 1, u);
        if (op->u_gradient.data) add_products(row_of(op->u_gradient, row) + first, values, y, count);
        if (!op->x_gradient.data) continue;
        weigh_row(values, slopes, count, 1, u);
        add_products(row_of(op->x_gradient, row) + first, values, y, count);
    }
}

static void rope_row(const row_kernels *kernels, const void *context, size_t row) {
    (void)kernels;
    const rope_op *op = context;
    const size_t pairs = op->frequencies->length;
    float cosines[HEAD_DIM_MAX / 2], sines[HEAD_DIM_MAX / 2];
    const float gain = query_gain_at(op->gain, (unsigned)(op->position + row));
    for (size_t i = 0; i < pairs; i++) {
        sincosf((float)(op->position + row) * op->frequencies->data[i], &sines[i], &cosines[i]);
        sines[i] *= gain;
        cosines[i] *= gain;
    }
    for (size_t first = 0; first < op->x.width; first += op->head_dim) {
        float *restrict x = row_of(op->x, row) + first, *restrict y = row_of(op->y, row) + first;
        for (size_t i = 0; !op->back && i < pairs; i++) {
            y[i] = x[i] * cosines[i] - x[pairs + i] * sines[i];
            y[pairs + i] = x[pairs + i] * cosines[i] + x[i] * sines[i];
        }
        for (size_t i = 0; op->back && i < pairs; i++) {
            x[i] += y[i] * cosines[i] + y[pairs + i] * sines[i];
            x[pairs + i] += y[pairs + i] * cosines[i] - y[i] * sines[i];
        }
        for (size_t i = 2 * pairs; i < op->head_dim; i++)
            if (op->back)
                x[i] += y[i];
            else
                y[i] = x[i];
    }
}

static void softmax_row(const row_kernels *kernels, const void *context, size_t row) {
    const softmax_op *op = context;
    const size_t width = op->scores.width, end = op->causal ? op->diagonal + row % op->period + 1 : width;
    const size_t first = op->causal && op->window && end > op->window ? end - op->window : 0;
    float *p = row_of(op->scores, row);
    memset(p, 0, first * sizeof *p);
    memset(p + end, 0, (width - end) * sizeof *p);
    const double mass =
        kernels->exponentiate(p + first, end - first, kernels->largest(p + first, end - first), true).mass;
    scale_row(p + first, p + first, end - first, (float)(1 / mass));
    if (!op->gradient.data) return;
    float *restrict d = row_of(op->gradient, row);
    const float mean = dot_product(p + first, d + first, end - first);
    for (size_t i = 0; i < width; i++) d[i] = p[i] * (d[i] - mean);
}

static void dropout_row(const row_kernels *kernels, const void *context, size_t row) {
    (void)kernels;
    const dropout_op op = *(const dropout_op *)context;
    const float *x = row_of(op.x, row), gain = 1 / (1 - op.rate);
    float *restrict y = row_of(op.y, row);
    for (size_t i = 0; i < op.x.width; i++)
        y[i] += x[i] * gain * (float)dropout_keeps(op.seed, (uint32_t)(row * op.x.width + i), op.rate);
}

static void fold_row(const row_kernels *kernels, const void *context, size_t row) {
    const fold_op *op = context;
    const size_t width = op->logits.width, target = op->targets ? (size_t)op->targets[row] - op->first_id : SIZE_MAX;
    float *z = row_of(op->logits, row);
    logit_summary *known = &op->summaries[row];
    if (!op->first_id) *known = (logit_summary){.top = -INFINITY};
    if (op->cap) kernels->cap(z, width, op->cap);
    if (target < width) {
        known->target = z[target];
        z[target] = -INFINITY;
    }
    const float top = fmaxf(known->top, kernels->largest(z, width)), shrink = expf(known->top - top);
    if (op->sums.data && shrink != 1) scale_row(row_of(op->sums, row), row_of(op->sums, row), op->sums.width, shrink);
    double mass = known->others * shrink;
    for (size_t first = 0; first < width; first += RUN) {
        const size_t count = size_min(RUN, width - first), sloped = op->cap && op->sloped ? count : 0;
        float slopes[RUN];
        for (size_t i = 0; i < sloped; i++) slopes[i] = 1 - z[first + i] * z[first + i] / (op->cap * op->cap);
        mass += kernels->exponentiate(z + first, count, top, true).mass;
        weigh_row(z + first, z + first, sloped, 1, slopes);
    }
    if (target < width) z[target] = 0;
    known->top = top;
    known->others = (float)mass;
}

static void combine(backend *be, const combine_op *op) { for_rows(be, op->out.rows, combine_row, op); }
static void dots(backend *be, const dots_op *op) { for_rows(be, op->a.rows, dot_row, op); }
static void norm(backend *be, const norm_op *op) { for_rows(be, op->x.rows, norm_runs, op); }
static void gate(backend *be, const gate_op *op) { for_rows(be, op->x.rows, gate_row, op); }
static void rope(backend *be, const rope_op *op) { for_rows(be, op->x.rows, rope_row, op); }
static void softmax(backend *be, const softmax_op *op) { for_rows(be, op->scores.rows, softmax_row, op); }
static void dropout(backend *be, const dropout_op *op) { for_rows(be, op->x.rows, dropout_row, op); }
static void fold(backend *be, const fold_op *op) { for_rows(be, op->logits.rows, fold_row, op); }

const training_ops cpu_training = {
    .clear = clear,
    .look_up = look_up,
    .project = cpu_project,
    .matmul = cpu_matmul,
    .combine = combine,
    .dots = dots,
    .norm = norm,
    .gate = gate,
    .rope = rope,
    .softmax = softmax,
    .dropout = dropout,
    .fold = fold,
};
