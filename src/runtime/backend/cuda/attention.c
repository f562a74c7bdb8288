/* The attention operation, as launches: which flash attention kernel runs, and into how many splits the keys go. */
#include "base/size.h"
#include "runtime/backend/cuda/gpu.h"

enum { DETERMINISTIC_KEY_BOUND = 2048 }; /* replaces key_bound, which depends on the other spans */

/* Runs attention for the spans [first, end) in one launch. Unless the job has its splits, they fill the GPU. */
static void attend(gpu *c, attention_job job, const span *first, const span *end) {
    const bool paired = attends_in_pairs(&c->queue, &job);
    const size_t cluster = paired ? 2 : 1,
                 cluster_queries = cluster * (size_t)attention_block_queries((size_t)job.head_dim);
    size_t blocks = 0, widest = 0;
    for (const span *s = first; s < end; s++) {
        blocks += cluster * div_up(s->rows * (size_t)job.gqa_ratio.value, cluster_queries);
        widest = size_max(widest, s->rows);
    }
    const size_t bound = c->deterministic ? DETERMINISTIC_KEY_BOUND : c->key_bound;
    const size_t keys = job.window ? size_min(bound, (size_t)job.window + widest) : bound;
    const size_t splits =
        size_min((size_t)c->queue.sm_count / size_max(blocks * (size_t)job.kv_heads, 1), keys / (2 * PAGE_TOKENS));
    const bool fills_gpu = 2 * blocks * (size_t)job.kv_heads > (size_t)c->queue.sm_count;
    if (job.stripes == STRIPES_IN_REGISTERS && fills_gpu) job.splits = 1;
    if (!job.splits) job.splits = (int)size_max(splits, 1);
    job.first_span = (int)(first - c->work->spans);
    job.first_row = (int)first->first_row;
    job.rows = (int)(end[-1].first_row + end[-1].rows - first->first_row);
    (paired ? launch_paired_attention : launch_attention)(&c->queue, &job, (int)blocks);
    if (job.splits == 1) return;
    if (takes_int8(c, c->work->rows) && launch_merge_and_quantize(&c->queue, &job, c->scratch.quantized))
        c->quantized_of = job.out;
    else
        launch_merge_attention(&c->queue, &job);
}

/* Splits the keys by their positions alone. A sliding window bounds the work, so it stays whole. */
static attention_job in_stripes(const gpu *c, attention_job job) {
    if (!job.window) job.stripes = can_merge_in_registers(&c->queue, &job) ? STRIPES_IN_REGISTERS : STRIPES;
    job.splits = job.stripes ? (int)size_min(div_up(c->key_bound, STRIPE_KEYS), (size_t)job.stripes) : 1;
    return job;
}

/* A row's bits must not depend on the batch. A canvas always comes whole, so it gets the split-KV that it would get
 * alone. A causal row may come in a chunk of any size, so it gets stripes, in a prefill as in a decoding step. */
static void attend_deterministically(gpu *c, const attention_job *job) {
    const span *s = c->work->spans, *end = s + c->work->count;
    for (; s < end && s->role == ROLE_DENOISE; s++) attend(c, *job, s, s + 1);
    if (s < end) attend(c, in_stripes(c, *job), s, end);
}

static size_t most_keys(const gpu *c, const attention_job *job) {
    return job->window ? size_min(c->key_bound, (size_t)job->window) : c->key_bound;
}

static int decode_splits(const gpu *c, const attention_job *job, size_t to_fill) {
    return (int)size_max(size_min(size_min(to_fill, most_keys(c, job) / (2 * PAGE_TOKENS)), DECODE_SPLITS_MAX), 1);
}

static void attend_decoding(gpu *c, attention_job job, const attention_op *op) {
    job.splits = decode_splits(c, &job, 2 * (size_t)c->queue.sm_count / (c->work->rows * (size_t)job.kv_heads));
    launch_decode_attention(&c->queue, &job, op);
}

/* The decoding kernel starts sooner than the others, but reads the keys again for each group of a span's queries.
 * Returns false, having launched nothing, if that would be slower. */
static bool attend_short_spans(gpu *c, attention_job job) {
    enum { REREAD_BYTES_MAX = 32 << 20 };
    const size_t kv_heads = (size_t)job.kv_heads, group_rows = DECODE_QUERIES / (size_t)job.gqa_ratio.value;
    const size_t cache_bytes = most_keys(c, &job) * kv_heads * 2 * (size_t)job.head_dim * sizeof(device_bf16);
    size_t groups = 0;
    for (size_t i = 0; i < c->work->count; i++) groups += div_up(c->work->spans[i].rows, group_rows);
    const size_t to_fill = (size_t)c->queue.sm_count / size_max(groups * kv_heads, 1);
    if (!to_fill || (groups - c->work->count) * cache_bytes > REREAD_BYTES_MAX) return false;
    job.splits = decode_splits(c, &job, to_fill);
    launch_short_attention(&c->queue, &job);
    return true;
}

/* As in Gemma 4's full attention, whose RoPE leaves three quarters of a head as they are. */
static bool has_keys_from_values(const gpu *c, const attention_shape *a) {
    if (!c->queue.hopper || a->cache_bits || a->head_dim != 512 || a->frequencies->length != a->head_dim / 2 ||
        !a->values_from_keys || !a->normalize_values || !a->k_norm || a->borrows_cache)
        return false;
    for (size_t i = ROTATED_DIMS; i < a->frequencies->length; i++)
        if (a->frequencies->host[i] != 0) return false;
    return true;
}

void gpu_attention(backend *be, const attention_op *op) {
    gpu *c = gpu_of(be);
    const attention_shape *shape = op->shape;
    const attention_job job = {.work = c->device_work,
                               .rows = (int)c->work->rows,
                               .qkv = take_parts(c, op->qkv, c->work->rows * attention_input_width(shape)),
                               .heads = (int)shape->heads,
                               .kv_heads = (int)shape->kv_heads,
                               .gqa_ratio = fast_divisor_of((int)(shape->heads / shape->kv_heads)),
                               .head_dim = (int)shape->head_dim,
                               .window = (int)shape->window,
                               .cache_kind = (int)shape->cache_kind,
                               .cache_bits = (int)shape->cache_bits,
                               .cache_group = (int)shape->cache_group,
                               .plain_pages = (int)shape->plain_pages,
                               .page_offset = shape->page_offset,
                               .plain_page_offset = shape->plain_page_offset,
                               .scale = shape->scale,
                               .sinks = shape->sinks ? shape->sinks->data : NULL,
                               .queries = c->scratch.queries,
                               .out = op->out,
                               .partial_out = c->scratch.partial_out,
                               .partial_lse = c->scratch.partial_lse,
                               .splits_done = c->scratch.splits_done,
                               .row_images = shape->images == IMAGE_MASK_CAUSAL ? NULL : c->row_images,
                               .whole_images = shape->images == IMAGE_MASK_WHOLE,
                               .keys_from_values = has_keys_from_values(c, shape)};
    const bool decodes = c->only_decodes && decode_attention_takes(op);
    if (decodes && !c->deterministic) {
        attend_decoding(c, job, op);
    } else if (decodes && c->queue.hopper) {
        launch_ordered_attention(&c->queue, in_stripes(c, job), op);
    } else {
        launch_rope_and_cache(&c->queue, &job, op, c->row_images);
        if (!op->out) return;
        if (c->deterministic)
            attend_deterministically(c, &job);
        else if (c->row_images || !decode_attention_takes(op) || !attend_short_spans(c, job))
            attend(c, job, c->work->spans, c->work->spans + c->work->count);
    }
    if (!shape->gated) return;
    launch_gate_heads(&c->queue, &job, op);
    c->quantized_of = NULL;
}
