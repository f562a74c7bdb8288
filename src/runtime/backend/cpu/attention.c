/* RoPE, the write to the KV cache, and flash attention: an online softmax takes the keys a page at a time. A query
 * meets the same pages in the same order whichever tile it is in, which keeps results independent of the batch. */
#include <string.h>

#include "runtime/backend/cpu/kv_cache.h"
#include "runtime/backend/cpu/rms_norm.h"

enum { QUERIES_MAX = 48, ROWS_PER_WRITE = 16 };

typedef struct {
    const cpu_backend *cpu;
    const attention_op *op;
    size_t gqa_ratio;    /* query heads for each KV head */
    size_t tile_queries; /* a query is one head of one row */
} attention_job;

size_t cpu_attention_floats(size_t head_dim) {
    return QUERIES_MAX * (PAGE_TOKENS + round_up(head_dim, PANEL)) + head_floats(head_dim);
}

/* ---- RMSNorm, RoPE and the KV cache write ---- */

typedef struct {
    size_t axes, pairs; /* a head has one part for each axis, of twice `pairs` dimensions */
    float cos[HEAD_DIM_MAX / 2], sin[HEAD_DIM_MAX / 2];
} rope_angles;

static void rope_angles_at(const attention_op *op, size_t position, rope_angles *out) {
    const size_t across = op->grid_across;
    out->axes = across ? 2 : 1;
    out->pairs = op->shape->frequencies->length;
    for (size_t axis = 0, at = 0; axis < out->axes; axis++) {
        const size_t place = !across ? position : axis ? position / across : position % across;
        for (size_t i = 0; i < out->pairs; i++, at++)
            sincosf((float)place * op->shape->frequencies->data[i], &out->sin[at], &out->cos[at]);
    }
}

static void apply_rope(float *restrict x, const rope_angles *restrict by) {
    const size_t pairs = by->pairs;
    for (size_t first = 0; first < by->axes * pairs; first += pairs, x += 2 * pairs)
        for (size_t i = 0; i < pairs; i++) {
            const float a = x[i], b = x[pairs + i];
            x[i] = a * by->cos[first + i] - b * by->sin[first + i];
            x[pairs + i] = b * by->cos[first + i] + a * by->sin[first + i];
        }
}

static void write_row(const attention_job *job, size_t row) {
    const attention_op *op = job->op;
    const attention_shape *shape = op->shape;
    const span *s = span_of_row(job->cpu->work, row);
    const size_t dim = shape->head_dim, position = s->position + row - s->first_row;
    const float *q = (const float *)op->qkv + row * attention_input_width(shape);

    rope_angles angles;
    rope_angles_at(op, position, &angles);
    const float gain = query_gain_at(shape->gain, (unsigned)position);
    for (size_t h = 0; op->out && h < shape->heads; h++) {
        float *query = job->cpu->scratch.queries + (row * shape->heads + h) * dim;
        rms_norm(query, q + h * dim * (shape->gated ? 2 : 1), dim, shape->q_norm, op->epsilon);
        apply_rope(query, &angles);
        if (gain != 1) scale_row(query, query, 2 * angles.pairs, gain);
        scale_row(query, query, dim, shape->scale);
    }
    if (shape->borrows_cache) return;
    const float *k = q + attention_query_width(shape), *v = shape->values_from_keys ? k : k + shape->kv_heads * dim;
    for (size_t h = 0; h < shape->kv_heads; h++, k += dim, v += dim) {
        float key[HEAD_DIM_MAX], value[HEAD_DIM_MAX];
        rms_norm(key, k, dim, shape->k_norm, op->epsilon);
        apply_rope(key, &angles);
        scale_row(value, v, dim, shape->normalize_values ? inverse_rms(v, dim, op->epsilon) : 1);
        kv_cache_store(job->cpu, shape, s, position, h, key, value);
    }
}

static void write_rows(void *context, size_t index, size_t worker) {
    (void)worker;
    const attention_job *job = context;
    const size_t end = size_min(job->cpu->work->rows, (index + 1) * ROWS_PER_WRITE);
    for (size_t row = index * ROWS_PER_WRITE; row < end; row++) write_row(job, row);
}

/* ---- Flash attention ---- */

/* Consecutive queries of one span that share a KV head. */
typedef struct {
    size_t count, stride;
    const void *queries[QUERIES_MAX];
    size_t first_key[QUERIES_MAX], end_key[QUERIES_MAX];
    float top[QUERIES_MAX], mass[QUERIES_MAX];
    float *scores; /* [count, PAGE_TOKENS] */
    float *sums;   /* [count, stride]: values weighted by e^(score - top) */
} query_set;

static size_t within_page(size_t position, size_t page_start) {
    return size_min(size_max(position, page_start) - page_start, PAGE_TOKENS);
}

/* Turns one query's scores for a page into weights, which are 0 for the keys that it does not see. */
static void weigh_scores(const row_kernels *kernels, query_set *set, size_t q, size_t page_start) {
    float *scores = set->scores + q * PAGE_TOKENS;
    const size_t first = within_page(set->first_key[q], page_start), end = within_page(set->end_key[q], page_start);
    if (first) memset(scores, 0, first * sizeof *scores);
    if (end < PAGE_TOKENS) memset(scores + end, 0, (PAGE_TOKENS - end) * sizeof *scores);
    const float top = kernels->largest(scores + first, end - first);
    if (top > set->top[q]) {
        const float shrink = expf(set->top[q] - top);
        scale_row(set->sums + q * set->stride, set->sums + q * set->stride, set->stride, shrink);
        set->mass[q] *= shrink;
        set->top[q] = top;
    }
    set->mass[q] += (float)kernels->exponentiate(scores + first, end - first, set->top[q], true).mass;
}

/* `next` is prefetched. It is the KV head in the following page, or in this page if there is no other. */
static void attend_page(const attention_job *job, query_set *set, float_head head, const unsigned char *next,
                        size_t page_start) {
    const kernel_set *kernels = job->cpu->kernels;
    const size_t dim = job->op->shape->head_dim, bytes = dtype_bytes(head.type);
    /* Tokens outside this range may hold anything, even NaN, so they must not be multiplied, not even by 0. */
    const size_t first = within_page(set->first_key[0], page_start);
    const size_t end = within_page(set->end_key[set->count - 1], page_start);
    for (size_t token = first / PANEL * PANEL; token < end; token += PANEL)
        kernels->floats->multiply(&(tile){.w = head.data + key_index(dim, token, 0) * bytes,
                                          .next = next + key_index(dim, token, 0) * bytes,
                                          .format.type = head.type,
                                          .depth = dim,
                                          .x = set->queries,
                                          .rows = set->count,
                                          .out = set->scores + token,
                                          .out_stride = PAGE_TOKENS});
    const void *weights[QUERIES_MAX];
    for (size_t q = 0; q < set->count; q++) {
        weigh_scores(kernels->rows, set, q, page_start);
        weights[q] = set->scores + q * PAGE_TOKENS + first;
    }
    for (size_t i = 0; i < dim; i += PANEL)
        kernels->floats->multiply(&(tile){.w = head.data + value_index(dim, first, i) * bytes,
                                          .next = next + value_index(dim, 0, i) * bytes,
                                          .format.type = head.type,
                                          .depth = end - first,
                                          .x = weights,
                                          .rows = set->count,
                                          .out = set->sums + i,
                                          .out_stride = set->stride,
                                          .accumulate = true});
}

static size_t tiles_per_head(const attention_job *job, const span *s) {
    return div_up(s->rows * job->gqa_ratio, job->tile_queries);
}

/* Applies gated attention's sigmoid to the head that starts at `offset` in the output. */
static void gate_output(const attention_op *op, size_t offset) {
    const size_t dim = op->shape->head_dim, width = op->shape->heads * dim;
    const float *gates =
        (const float *)op->qkv + offset / width * attention_input_width(op->shape) + 2 * (offset % width) + dim;
    for (size_t i = 0; i < dim; i++) ((float *)op->out)[offset + i] *= sigmoid(gates[i]);
}

static void attend_tile(void *context, size_t index, size_t worker) {
    const attention_job *job = context;
    const attention_shape *shape = job->op->shape;
    const span *s = job->cpu->work->spans;
    for (; index >= tiles_per_head(job, s) * shape->kv_heads; s++) index -= tiles_per_head(job, s) * shape->kv_heads;
    /* Late rows see the most keys, so they go first and the short tiles fill the gaps at the end. */
    const size_t tiles = tiles_per_head(job, s), kv_head = index / tiles, dim = shape->head_dim;
    const size_t first_query = (tiles - 1 - index % tiles) * job->tile_queries;

    query_set set = {.count = size_min(job->tile_queries, s->rows * job->gqa_ratio - first_query),
                     .stride = round_up(dim, PANEL),
                     .scores = worker_scratch(job->cpu, worker)};
    set.sums = set.scores + set.count * PAGE_TOKENS;
    memset(set.sums, 0, set.count * set.stride * sizeof(float));
    size_t offsets[QUERIES_MAX] = {0};
    for (size_t q = 0; q < set.count; q++) {
        const size_t row = (first_query + q) / job->gqa_ratio,
                     head = kv_head * job->gqa_ratio + (first_query + q) % job->gqa_ratio;
        offsets[q] = ((s->first_row + row) * shape->heads + head) * dim;
        set.queries[q] = job->cpu->scratch.queries + offsets[q];
        set.first_key[q] = span_first_key(s, row, shape->window);
        set.end_key[q] = span_end_key(s, row);
        const placed_image *own = shape->images == IMAGE_MASK_CAUSAL ? NULL : span_image_at(s, row);
        if (own) set.end_key[q] = image_end(own);
        if (own && shape->images == IMAGE_MASK_WHOLE) set.first_key[q] = size_min(set.first_key[q], own->position);
        set.top[q] = shape->sinks ? shape->sinks->data[head] : -INFINITY;
        set.mass[q] = shape->sinks ? 1 : 0;
    }
    const size_t end = set.end_key[set.count - 1];
    for (size_t start = set.first_key[0] / PAGE_TOKENS * PAGE_TOKENS; start < end; start += PAGE_TOKENS) {
        const float_head head = head_as_floats(job->cpu, shape, s, start, kv_head, set.sums + set.count * set.stride);
        const size_t later = size_min(start + PAGE_TOKENS, end - 1);
        const bool expanded = page_is_quantized(shape, later); /* such a page is too short to prefetch as floats */
        attend_page(job, &set, head, expanded ? head.data : head_in_page(job->cpu, shape, s, later, kv_head), start);
    }
    for (size_t q = 0; q < set.count; q++)
        scale_row((float *)job->op->out + offsets[q], set.sums + q * set.stride, dim, 1 / set.mass[q]);
    for (size_t q = 0; shape->gated && q < set.count; q++) gate_output(job->op, offsets[q]);
}

void cpu_attention(backend *be, const attention_op *op) {
    const cpu_backend *cpu = cpu_of(be);
    const batch *work = cpu->work;
    attention_job job = {.cpu = cpu,
                         .op = op,
                         .gqa_ratio = op->shape->heads / op->shape->kv_heads,
                         .tile_queries =
                             size_min(QUERIES_MAX, div_up(work->rows * op->shape->heads, thread_pool_size(cpu->team)))};
    parallel_for(cpu->team, div_up(work->rows, ROWS_PER_WRITE), write_rows, &job);
    if (!op->out) return;
    size_t tiles = 0;
    for (size_t i = 0; i < work->count; i++) tiles += tiles_per_head(&job, &work->spans[i]) * op->shape->kv_heads;
    parallel_for(cpu->team, tiles, attend_tile, &job);
}
