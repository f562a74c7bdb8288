/* An encoder's attention. A task takes one head of a run of a span's rows. It packs the keys and values that those rows
 * see into panels, once, so that both matmuls are the float GEMM microkernel on operands that are in cache. */
#include <string.h>

#include "base/size.h"
#include "runtime/backend/cpu/cpu.h"
#include "runtime/backend/cpu/rms_norm.h"

enum {
    TILE_QUERIES = 24,
    TASK_QUERIES = 16 * TILE_QUERIES,
    SOFTMAX_STEP = 16, /* whole vectors of every kernel set, so the softmax has no tail */
};

typedef struct {
    const cpu_backend *cpu;
    const encoder_attention_op *op;
} attention_job;

/* A task's part of the work, and of its worker's scratch. Rows are counted from the span's first. */
typedef struct {
    const kernel_set *kernels;
    const encoder_attention_op *op;
    size_t head, rows;
    const float *qkv;            /* the head's query in the span's first row */
    float *out;                  /* likewise */
    size_t first_key, key_count; /* of those that are packed, in whole panels */
    float *keys;                 /* [key_count / PANEL, head_dim, PANEL] */
    float *values;               /* [head_dim / PANEL, key_count, PANEL] */
    float *scores;               /* [TILE_QUERIES, key_count] */
} head_task;

size_t cpu_encoder_attention_floats(size_t head_dim, size_t rows) {
    return head_dim ? round_up(rows, PANEL) * (2 * round_up(head_dim, PANEL) + TILE_QUERIES) : 0;
}

static size_t first_key_of(const head_task *t, size_t row) {
    return t->op->radius ? row - size_min(row, t->op->radius) : 0;
}

static size_t end_key_of(const head_task *t, size_t row) {
    return t->op->radius ? size_min(row + t->op->radius + 1, t->rows) : t->rows;
}

enum { QUERY, KEY, VALUE };

static const float *part_of(const head_task *t, size_t row, size_t part) {
    return t->qkv + (3 * row + part) * t->op->heads * t->op->head_dim;
}

/* A query or a key after RoPE, which is written to `rotated` if the layer has that. */
static const float *rotate(const head_task *t, size_t row, size_t part, float *restrict rotated) {
    const float *x = part_of(t, row, part);
    if (!t->op->rotations) return x;
    const size_t half = t->op->head_dim / 2;
    const float *cosines = t->op->rotations->data + row * 2 * half, *sines = cosines + half;
    for (size_t i = 0; i < half; i++) {
        rotated[i] = x[i] * cosines[i] - x[half + i] * sines[i];
        rotated[half + i] = x[half + i] * cosines[i] + x[i] * sines[i];
    }
    return rotated;
}

/* Places past the last key or dimension repeat an earlier one or hold zeros; their results are dropped. */
static void pack_keys_and_values(const head_task *t) {
    const size_t dim = t->op->head_dim;
    float rotated[ENCODER_HEAD_DIM_MAX] = {0};
    for (size_t i = 0; i < t->key_count; i++) {
        const size_t row = size_min(t->first_key + i, t->rows - 1);
        float *column = t->keys + i / PANEL * dim * PANEL + i % PANEL;
        const float *key = rotate(t, row, KEY, rotated), *value = part_of(t, row, VALUE);
        for (size_t c = 0; c < dim; c++) column[c * PANEL] = key[c];
        for (size_t c = 0; c < dim; c += PANEL) {
            float *line = t->values + c * t->key_count + i * PANEL;
            if (c + PANEL <= dim) {
                memcpy(line, value + c, PANEL * sizeof *line);
                continue;
            }
            memset(line, 0, PANEL * sizeof *line);
            memcpy(line, value + c, (dim - c) * sizeof *line);
        }
    }
}

static void add_position_bias(const head_task *t, size_t row, size_t first, size_t end, float *scores) {
    const size_t reach = t->op->bias_reach;
    const float *bias = t->op->bias->data + t->head * (2 * reach + 1);
    for (size_t key = first; key < end; key++)
        scores[key - first] += bias[size_min(size_max(key + reach, row) - row, 2 * reach)];
}

/* Turns a row's scores of the keys [first, end) into e^(score - top), or 0 where it sees none. Returns their sum. */
static float weigh_scores(const head_task *t, size_t row, size_t first, size_t end, float *scores) {
    const row_kernels *kernels = t->kernels->rows;
    const size_t count = round_up(end - first, SOFTMAX_STEP);
    if (t->op->bias) add_position_bias(t, row, first, end, scores);
    for (size_t i = 0, seen = first_key_of(t, row) - first; i < seen; i++) scores[i] = -INFINITY;
    for (size_t i = end_key_of(t, row) - first; i < count; i++) scores[i] = -INFINITY;
    return (float)kernels->exponentiate(scores, count, kernels->largest(scores, count), true).mass;
}

static void attend_tile(const head_task *t, size_t first_row, size_t count) {
    const size_t dim = t->op->head_dim, skipped = (first_key_of(t, first_row) - t->first_key) / PANEL * PANEL;
    const size_t first = t->first_key + skipped, end = end_key_of(t, first_row + count - 1);
    float queries[TILE_QUERIES][ENCODER_HEAD_DIM_MAX], sums[TILE_QUERIES][PANEL], masses[TILE_QUERIES];
    float rotated[ENCODER_HEAD_DIM_MAX] = {0};
    const void *x[TILE_QUERIES];
    for (size_t q = 0; q < count; q++) {
        scale_row(queries[q], rotate(t, first_row + q, QUERY, rotated), dim, t->op->scale);
        x[q] = queries[q];
    }
    tile work = {.format.type = DTYPE_F32, .depth = dim, .x = x, .rows = count, .out_stride = t->key_count};
    for (size_t key = 0; key < end - first; key += PANEL) {
        work.w = t->keys + (skipped + key) * dim;
        work.out = t->scores + key;
        t->kernels->floats->multiply(&work);
    }
    for (size_t q = 0; q < count; q++) {
        masses[q] = weigh_scores(t, first_row + q, first, end, t->scores + q * t->key_count);
        x[q] = t->scores + q * t->key_count;
    }
    work = (tile){
        .format.type = DTYPE_F32, .depth = end - first, .x = x, .rows = count, .out = *sums, .out_stride = PANEL};
    for (size_t c = 0; c < dim; c += PANEL) {
        work.w = t->values + c * t->key_count + skipped * PANEL;
        t->kernels->floats->multiply(&work);
        for (size_t q = 0; q < count; q++)
            scale_row(t->out + (first_row + q) * t->op->heads * dim + c, sums[q], size_min(PANEL, dim - c),
                      1 / masses[q]);
    }
}

static size_t tasks_of(const encoder_attention_op *op, const span *s) {
    return div_up(s->rows, TASK_QUERIES) * op->heads;
}

static void attend_head(void *context, size_t index, size_t worker) {
    const attention_job *job = context;
    const encoder_attention_op *op = job->op;
    const span *s = job->cpu->work->spans;
    for (; index >= tasks_of(op, s); s++) index -= tasks_of(op, s);
    const size_t head = index % op->heads, dim = op->head_dim;
    const size_t first = index / op->heads * TASK_QUERIES, end = size_min(first + TASK_QUERIES, s->rows);
    head_task t = {.kernels = job->cpu->kernels,
                   .op = op,
                   .head = head,
                   .rows = s->rows,
                   .qkv = (const float *)op->qkv + (3 * s->first_row * op->heads + head) * dim,
                   .out = (float *)op->out + (s->first_row * op->heads + head) * dim,
                   .keys = worker_scratch(job->cpu, worker)};
    t.first_key = first_key_of(&t, first);
    t.key_count = round_up(end_key_of(&t, end - 1) - t.first_key, PANEL);
    t.values = t.keys + t.key_count * dim;
    t.scores = t.values + t.key_count * round_up(dim, PANEL);
    pack_keys_and_values(&t);
    for (size_t row = first; row < end; row += TILE_QUERIES) attend_tile(&t, row, size_min(TILE_QUERIES, end - row));
}

void cpu_encoder_attention(backend *be, const encoder_attention_op *op) {
    const cpu_backend *cpu = cpu_of(be);
    size_t tasks = 0;
    for (size_t i = 0; i < cpu->work->count; i++) tasks += tasks_of(op, &cpu->work->spans[i]);
    parallel_for(cpu->team, tasks, attend_head, &(attention_job){cpu, op});
}
