/* An encoder's row-wise operations. */
#include "base/size.h"
#include "runtime/backend/cpu/pack.h"
#include "runtime/backend/cpu/rms_norm.h"

enum { ROWS_PER_TASK = 8 };

typedef struct row_job row_job;
struct row_job {
    const cpu_backend *cpu;
    const void *op;
    size_t rows;
    void (*take_row)(const row_job *job, size_t row, size_t worker);
};

static void take_rows(void *context, size_t index, size_t worker) {
    const row_job *job = context;
    for (size_t row = index * ROWS_PER_TASK; row < size_min(job->rows, (index + 1) * ROWS_PER_TASK); row++)
        job->take_row(job, row, worker);
}

static void for_each_row(row_job job) { parallel_for(job.cpu->team, div_up(job.rows, ROWS_PER_TASK), take_rows, &job); }

/* ---- Learned embeddings ---- */

static size_t position_of(const span *s, size_t row, int32_t padding_id) {
    int32_t position = padding_id;
    for (size_t i = 0; s->tokens[row] != padding_id && i <= row; i++) position += s->tokens[i] != padding_id;
    return (size_t)position;
}

static void add_embeddings_to(const row_job *job, size_t row, size_t worker) {
    const add_embeddings_op *op = job->op;
    const span *s = span_of_row(job->cpu->work, row);
    float *x = op->residual + row * op->hidden, *position = worker_scratch(job->cpu, worker);
    if (op->segments) {
        const size_t id = size_min(span_segment(s, row - s->first_row), op->segments->length / op->hidden - 1);
        add_row(x, op->segments->data + id * op->hidden, op->hidden);
    }
    if (!op->positions) return;
    matrix_read_row(op->positions, position_of(s, row - s->first_row, op->padding_id), position);
    add_row(x, position, op->hidden);
}

static void add_embeddings(backend *be, const add_embeddings_op *op) {
    for_each_row((row_job){cpu_of(be), op, cpu_of(be)->work->rows, add_embeddings_to});
}

/* ---- LayerNorm ---- */

static float mean_of(const float *x, size_t count) {
    enum { CHAINS = 16 }; /* as in dot_product */
    float sums[CHAINS] = {0}, total = 0;
    size_t i = 0;
    for (; i + CHAINS <= count; i += CHAINS)
        for (size_t j = 0; j < CHAINS; j++) sums[j] += x[i + j];
    for (; i < count; i++) total += x[i];
    for (size_t j = 0; j < CHAINS; j++) total += sums[j];
    return total / (float)count;
}

static void layer_norm_row(const row_job *job, size_t row, size_t worker) {
    (void)worker;
    const layer_norm_op *op = job->op;
    const size_t hidden = op->hidden;
    float *x = op->residual + row * hidden, *out = op->out ? (float *)op->out + row * hidden : x;
    if (op->branch) add_row(x, (const float *)op->branch + row * hidden, hidden);
    const float mean = mean_of(x, hidden);
    for (size_t i = 0; i < hidden; i++) out[i] = x[i] - mean;
    rms_norm(out, out, hidden, op->weight, op->epsilon);
    if (op->bias) add_row(out, op->bias->data, hidden);
    if (op->in_place && out != x) scale_row(x, out, hidden, 1);
}

static void layer_norm(backend *be, const layer_norm_op *op) {
    for_each_row((row_job){cpu_of(be), op, op->rows, layer_norm_row});
}

/* ---- Activations, pooling and heads ---- */

static void activate_row(const row_job *job, size_t row, size_t worker) {
    (void)worker;
    const activate_op *op = job->op;
    const float *x = (const float *)op->x + row * op->width * (op->gated ? 2 : 1);
    job->cpu->kernels->rows->apply(op->kind, x, op->gated ? x + op->width : NULL, op->width,
                                   (float *)op->y + row * op->width);
}

static void activate(backend *be, const activate_op *op) {
    for_each_row((row_job){cpu_of(be), op, op->rows, activate_row});
}

static void pool_output(const row_job *job, size_t output, size_t worker) {
    (void)worker;
    const pool_rows_op *op = job->op;
    float *out = op->out + output * op->hidden;
    const span *s = job->cpu->work->spans;
    for (; output >= s->outputs; s++) output -= s->outputs;
    const size_t first = span_output_row(s, output);
    const size_t count = op->reduction == REDUCE_FIRST ? 1 : s->first_row + s->rows - first;
    scale_row(out, op->residual + first * op->hidden, op->hidden, 1);
    for (size_t row = first + 1; row < first + count; row++) {
        const float *x = op->residual + row * op->hidden;
        if (op->reduction == REDUCE_MEAN) add_row(out, x, op->hidden);
        for (size_t i = 0; op->reduction == REDUCE_MAX && i < op->hidden; i++) out[i] = x[i] > out[i] ? x[i] : out[i];
    }
    if (op->reduction == REDUCE_MEAN) scale_row(out, out, op->hidden, 1 / (float)count);
}

static void pool_rows(backend *be, const pool_rows_op *op) {
    for_each_row((row_job){cpu_of(be), op, cpu_of(be)->work->outputs, pool_output});
}

static void dense_row(const row_job *job, size_t row, size_t worker) {
    (void)worker;
    const dense_op *op = job->op;
    float *y = op->y + row * op->y_stride;
    for (size_t i = 0; i < op->width; i++)
        y[i] = dot_product(op->x + row * op->cols, op->w->data + i * op->cols, op->cols);
    if (op->bias) add_row(y, op->bias->data, op->width);
    job->cpu->kernels->rows->apply(op->kind, y, NULL, op->width, y);
}

static void dense(backend *be, const dense_op *op) { for_each_row((row_job){cpu_of(be), op, op->rows, dense_row}); }

const encoder_ops cpu_encoder = {.add_embeddings = add_embeddings,
                                 .layer_norm = layer_norm,
                                 .activate = activate,
                                 .attention = cpu_encoder_attention,
                                 .pool_rows = pool_rows,
                                 .dense = dense};
