/* RoPE, the write to the KV cache, and flash attention: an online softmax takes the keys a page at a time.
 *
 * It starts afresh at each partition of PARTITION_KEYS positions, and the partitions' results are merged in their
 * order. So when a pass has few queries, threads can share one query's keys. A query meets the same pages and merges in
 * the same order however the work is shared, which keeps results independent of the batch and the threads. */
#include <string.h>

#include "runtime/backend/cpu/kv_cache.h"
#include "runtime/backend/cpu/rms_norm.h"

enum { QUERIES_MAX = 48, ROWS_PER_WRITE = 16, PARTITION_KEYS = 4 * PAGE_TOKENS, TILES_PER_THREAD = 2 };

/* One query's softmax over some of its keys. */
typedef struct {
    float top, mass; /* the largest score, and the sum of e^(score - top) */
    float spare[14]; /* so that the sums start a cache line */
    float sums[];    /* [head_dim rounded up to PANEL]: of the values, with those weights */
} partial;

typedef struct {
    const cpu_backend *cpu;
    const attention_op *op;
    size_t gqa_ratio;    /* query heads for each KV head */
    size_t write_parts;  /* the tasks that share a row's KV heads */
    size_t tile_queries; /* a query is one head of one row */
    size_t tiles;
    size_t partitions; /* if each is a task, the most that any span has; else 0 */
} attention_job;

static size_t partial_floats(size_t head_dim) { return sizeof(partial) / sizeof(float) + round_up(head_dim, PANEL); }

size_t cpu_attention_floats(size_t head_dim) {
    return QUERIES_MAX * (PAGE_TOKENS + 2 * partial_floats(head_dim)) + head_floats(head_dim);
}

size_t cpu_attention_partial_floats(const backend_limits *l) {
    enum { SHORT_PASS = 64 }; /* the partitions of a few rows in a short context */
    return l->heads * (div_up(l->context, PARTITION_KEYS) + SHORT_PASS) * partial_floats(l->head_dim);
}

/* ---- RMSNorm, RoPE and the KV cache write ---- */

typedef struct {
    size_t axes, pairs; /* a head has one part for each axis, of twice `pairs` dimensions */
    float cos[HEAD_DIM_MAX / 2], sin[HEAD_DIM_MAX / 2];
} rope_angles;

static void mrope_angles_at(const attention_shape *shape, const span *s, size_t row, rope_angles *out) {
    int places[3];
    span_rope_places(s, row, places);
    out->axes = 1;
    out->pairs = shape->frequencies->length;
    for (size_t i = 0; i < out->pairs; i++) {
        const size_t axis = i % 3 && i / 3 < shape->mrope_pairs[i % 3 - 1] ? i % 3 : 0;
        sincosf((float)places[axis] * shape->frequencies->data[i], &out->sin[i], &out->cos[i]);
    }
}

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

static void write_row(const attention_job *job, size_t row, size_t first_head, size_t end_head) {
    const attention_op *op = job->op;
    const attention_shape *shape = op->shape;
    const span *s = span_of_row(job->cpu->work, row);
    const size_t dim = shape->head_dim, position = s->position + row - s->first_row;
    const float *q = (const float *)op->qkv + row * attention_input_width(shape);

    rope_angles angles;
    if (shape->mrope_pairs[0])
        mrope_angles_at(shape, s, row - s->first_row, &angles);
    else
        rope_angles_at(op, position, &angles);
    const float gain = query_gain_at(shape->gain, (unsigned)position);
    for (size_t h = first_head * job->gqa_ratio; op->out && h < end_head * job->gqa_ratio; h++) {
        float *query = job->cpu->scratch.queries + (row * shape->heads + h) * dim;
        rms_norm(query, q + h * dim * (shape->gated ? 2 : 1), dim, shape->q_norm, op->epsilon);
        apply_rope(query, &angles);
        if (gain != 1) scale_row(query, query, 2 * angles.pairs, gain);
        scale_row(query, query, dim, shape->scale);
    }
    if (shape->borrows_cache) return;
    const float *k = q + attention_query_width(shape) + first_head * dim;
    const float *v = shape->values_from_keys ? k : k + shape->kv_heads * dim;
    for (size_t h = first_head; h < end_head; h++, k += dim, v += dim) {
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
    const size_t first = index / job->write_parts * ROWS_PER_WRITE, part = index % job->write_parts;
    const size_t heads = job->op->shape->kv_heads;
    for (size_t row = first; row < size_min(job->cpu->work->rows, first + ROWS_PER_WRITE); row++)
        write_row(job, row, heads * part / job->write_parts, heads * (part + 1) / job->write_parts);
}

/* ---- Flash attention ---- */

/* Consecutive queries of one span that share a KV head. */
typedef struct {
    const span *s;
    size_t kv_head, count;
    size_t numbers[QUERIES_MAX]; /* row * heads + head, in the batch */
    const void *queries[QUERIES_MAX];
    size_t first_key[QUERIES_MAX], end_key[QUERIES_MAX];
    size_t first_partition, end_partition;
    size_t stride;      /* of a partial, in floats */
    float *scores;      /* [count, PAGE_TOKENS] */
    float *current;     /* [count] of partials, for the partition in hand */
    float *merged;      /* [count] of partials, for those before it */
    float *dequantized; /* [head_floats] */
} query_set;

static partial *partial_at(float *partials, const query_set *set, size_t index) {
    return (partial *)(partials + index * set->stride);
}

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
    partial *p = partial_at(set->current, set, q);
    if (top > p->top) {
        if (p->mass != 0) {
            const float shrink = expf(p->top - top);
            scale_row(p->sums, p->sums, set->stride - partial_floats(0), shrink);
            p->mass *= shrink;
        }
        p->top = top;
    }
    p->mass += (float)kernels->exponentiate(scores + first, end - first, p->top, true).mass;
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
                                          .out = partial_at(set->current, set, 0)->sums + i,
                                          .out_stride = set->stride,
                                          .accumulate = true});
}

static void attend_partition(const attention_job *job, query_set *set, size_t partition) {
    const attention_shape *shape = job->op->shape;
    memset(set->current, 0, set->count * set->stride * sizeof(float));
    for (size_t q = 0; q < set->count; q++) partial_at(set->current, set, q)->top = -INFINITY;
    const size_t first = size_max(set->first_key[0] / PAGE_TOKENS * PAGE_TOKENS, partition * PARTITION_KEYS);
    const size_t last_key = set->end_key[set->count - 1] - 1;
    for (size_t start = first; start <= last_key && start < (partition + 1) * PARTITION_KEYS; start += PAGE_TOKENS) {
        const float_head head = head_as_floats(job->cpu, shape, set->s, start, set->kv_head, set->dequantized);
        const size_t later = size_min(start + PAGE_TOKENS, last_key);
        const bool expanded = page_is_quantized(shape, later); /* such a page is too short to prefetch as floats */
        attend_page(job, set, head, expanded ? head.data : head_in_page(job->cpu, shape, set->s, later, set->kv_head),
                    start);
    }
}

static void merge(partial *restrict total, const partial *restrict next, size_t dim) {
    if (next->mass == 0) return; /* the query sees none of these keys */
    const float top = fmaxf(total->top, next->top), old = expf(total->top - top), new = expf(next->top - top);
    for (size_t i = 0; i < dim; i++) total->sums[i] = total->sums[i] * old + next->sums[i] * new;
    total->mass = total->mass * old + next->mass * new;
    total->top = top;
}

static size_t tiles_per_head(const attention_job *job, const span *s) {
    return div_up(s->rows * job->gqa_ratio, job->tile_queries);
}

/* Applies gated attention's sigmoid to one head of a row. */
static void gate_output(const attention_op *op, size_t row, size_t head) {
    const size_t dim = op->shape->head_dim;
    const float *gates = (const float *)op->qkv + row * attention_input_width(op->shape) + (2 * head + 1) * dim;
    float *out = (float *)op->out + (row * op->shape->heads + head) * dim;
    for (size_t i = 0; i < dim; i++) out[i] *= sigmoid(gates[i]);
}

static void find_queries(const attention_job *job, size_t index, size_t worker, query_set *set) {
    const attention_shape *shape = job->op->shape;
    const span *s = job->cpu->work->spans;
    for (; index >= tiles_per_head(job, s) * shape->kv_heads; s++) index -= tiles_per_head(job, s) * shape->kv_heads;
    /* Late rows see the most keys, so they go first and the short tiles fill the gaps at the end. */
    const size_t tiles = tiles_per_head(job, s), first_query = (tiles - 1 - index % tiles) * job->tile_queries;

    *set = (query_set){.s = s,
                       .kv_head = index / tiles,
                       .count = size_min(job->tile_queries, s->rows * job->gqa_ratio - first_query),
                       .stride = partial_floats(shape->head_dim),
                       .scores = worker_scratch(job->cpu, worker)};
    set->current = set->scores + set->count * PAGE_TOKENS;
    set->merged = set->current + set->count * set->stride;
    set->dequantized = set->merged + set->count * set->stride;
    for (size_t q = 0; q < set->count; q++) {
        const size_t row = (first_query + q) / job->gqa_ratio,
                     head = set->kv_head * job->gqa_ratio + (first_query + q) % job->gqa_ratio;
        set->numbers[q] = (s->first_row + row) * shape->heads + head;
        set->queries[q] = job->cpu->scratch.queries + set->numbers[q] * shape->head_dim;
        set->first_key[q] = span_first_key(s, row, shape->window);
        set->end_key[q] = span_end_key(s, row);
        const placed_image *own = shape->images == IMAGE_MASK_CAUSAL ? NULL : span_image_at(s, row);
        if (own) set->end_key[q] = image_end(own);
        if (own && shape->images == IMAGE_MASK_WHOLE) set->first_key[q] = size_min(set->first_key[q], own->position);
    }
    set->first_partition = set->first_key[0] / PARTITION_KEYS;
    set->end_partition = div_up(set->end_key[set->count - 1], PARTITION_KEYS);
}

/* Where a task leaves a query's partial for attend_tile. */
static partial *saved_partial(const attention_job *job, const query_set *set, size_t q, size_t partition) {
    return partial_at(job->cpu->scratch.partials, set,
                      set->numbers[q] * job->partitions + partition - set->first_partition);
}

static void attend_part(void *context, size_t index, size_t worker) {
    const attention_job *job = context;
    query_set set;
    find_queries(job, index % job->tiles, worker, &set);
    const size_t partition = set.first_partition + index / job->tiles;
    if (partition >= set.end_partition) return;
    attend_partition(job, &set, partition);
    for (size_t q = 0; q < set.count; q++)
        memcpy(saved_partial(job, &set, q, partition), partial_at(set.current, &set, q), set.stride * sizeof(float));
}

static void attend_tile(void *context, size_t index, size_t worker) {
    const attention_job *job = context;
    const attention_shape *shape = job->op->shape;
    const size_t dim = shape->head_dim;
    query_set set;
    find_queries(job, index, worker, &set);
    memset(set.merged, 0, set.count * set.stride * sizeof(float));
    for (size_t q = 0; q < set.count; q++) {
        partial *total = partial_at(set.merged, &set, q);
        total->top = shape->sinks ? shape->sinks->data[set.numbers[q] % shape->heads] : -INFINITY;
        total->mass = shape->sinks ? 1 : 0;
    }
    for (size_t partition = set.first_partition; partition < set.end_partition; partition++) {
        if (!job->partitions) attend_partition(job, &set, partition);
        for (size_t q = 0; q < set.count; q++)
            merge(partial_at(set.merged, &set, q),
                  job->partitions ? saved_partial(job, &set, q, partition) : partial_at(set.current, &set, q), dim);
    }
    for (size_t q = 0; q < set.count; q++) {
        const partial *total = partial_at(set.merged, &set, q);
        scale_row((float *)job->op->out + set.numbers[q] * dim, total->sums, dim, 1 / total->mass);
        if (shape->gated) gate_output(job->op, set.numbers[q] / shape->heads, set.numbers[q] % shape->heads);
    }
}

static void set_tile_size(attention_job *job, size_t queries) {
    const batch *work = job->cpu->work;
    job->tile_queries = size_min(QUERIES_MAX, queries);
    job->tiles = 0;
    for (size_t i = 0; i < work->count; i++)
        job->tiles += tiles_per_head(job, &work->spans[i]) * job->op->shape->kv_heads;
}

/* 0 if the keys are not to be split. Sharing keys is better than sharing the heads that read the same keys. */
static size_t count_partitions(const attention_job *job, size_t threads) {
    const batch *work = job->cpu->work;
    const attention_shape *shape = job->op->shape;
    if (threads == 1 || job->tiles >= TILES_PER_THREAD * threads || work->has_images) return 0;
    size_t most = 0;
    for (const span *s = work->spans; s < work->spans + work->count; s++)
        most = size_max(most, div_up(span_end_key(s, s->rows - 1), PARTITION_KEYS) -
                                  span_first_key(s, 0, shape->window) / PARTITION_KEYS);
    const size_t floats = work->rows * shape->heads * most * partial_floats(shape->head_dim);
    return most > 1 && floats <= job->cpu->scratch.partial_floats ? most : 0;
}

void cpu_attention(backend *be, const attention_op *op) {
    const cpu_backend *cpu = cpu_of(be);
    const size_t threads = thread_pool_size(cpu->team), writes = div_up(cpu->work->rows, ROWS_PER_WRITE);
    attention_job job = {.cpu = cpu,
                         .op = op,
                         .gqa_ratio = op->shape->heads / op->shape->kv_heads,
                         .write_parts = size_min(op->shape->kv_heads, div_up(threads, size_max(writes, 1)))};
    parallel_for(cpu->team, writes * job.write_parts, write_rows, &job);
    if (!op->out || !writes) return;
    set_tile_size(&job, QUERIES_MAX);
    job.partitions = count_partitions(&job, threads);
    set_tile_size(&job, div_up(cpu->work->rows * op->shape->heads * size_max(job.partitions, 1), threads));
    parallel_for(cpu->team, job.tiles * job.partitions, attend_part, &job);
    parallel_for(cpu->team, job.tiles, attend_tile, &job);
}
