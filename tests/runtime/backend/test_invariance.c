/* A row's results have the same bits whatever shares its pass: on the CPU, however many threads run it, and on a GPU
 * that is asked to be deterministic. */
#include <stdio.h>
#include <stdlib.h>

#include "support/reference.h"

enum { ROWS = 200, HIDDEN = 512, QKV = 1536, EXPERTS = 6, PER_ROW = 2, VOCABULARY = 1200 };
/* The rows then cross position 256, where keys begin to be split, or 4,096, where a GPU's stripes come round again. */
enum { EARLY = 140, LATE = 4000 };
enum {
    RESULTS = PER_ROW * HIDDEN + VOCABULARY + HIDDEN
}; /* of a row: its experts' outputs, logits and soft embedding */

/* One layer, each of whose operations reads the one before. */
typedef struct {
    linear_op project;
    attention_op attend;
    moe_op mix;
    head_op head;
} layer;

static void pass(backend *be, const batch *work, void *context) {
    layer *l = context;
    l->project.rows = l->mix.rows = work->rows;
    be->ops->linear(be, &l->project);
    be->ops->attention(be, &l->attend);
    be->ops->moe(be, &l->mix);
    be->ops->head(be, &l->head);
}

static matrix *loaded(rig *r, const stored_format *format, matrix shape) {
    matrix *m = random_matrix(r, format, shape);
    rig_load(r, m);
    return m;
}

static layer layer_new(rig *r, const stored_format *format, const attention_shape *shape) {
    void *qkv = rig_activations(r, NULL, ROWS * QKV), *attended = rig_activations(r, NULL, ROWS * HIDDEN);
    layer l = {.project = {.y = qkv, .read_once = true},
               .attend = {.shape = shape, .qkv = qkv, .out = attended},
               .mix = {.per_row = PER_ROW, .router_x = attended, .x = attended},
               .head = {.table_scale = 1, .cap = 30, .x = attended}};
    l.project.w = loaded(r, format, (matrix){.rows = attention_input_width(shape), .cols = HIDDEN, .uses = USE_LINEAR});
    l.mix.router = loaded(r, format, (matrix){.rows = EXPERTS, .cols = HIDDEN, .uses = USE_ROUTER});
    l.mix.gate_up =
        loaded(r, format,
               (matrix){.count = EXPERTS, .rows = 128, .cols = HIDDEN, .uses = USE_EXPERTS, .gate = ACTIVATION_SILU});
    l.mix.down = loaded(r, format, (matrix){.count = EXPERTS, .rows = HIDDEN, .cols = 64, .uses = USE_EXPERTS});
    l.mix.y = rig_activations(r, NULL, ROWS * PER_ROW * HIDDEN);
    l.head.w = l.head.table =
        loaded(r, format, (matrix){.rows = VOCABULARY, .cols = HIDDEN, .uses = USE_HEAD | USE_SOFT_EMBEDDING});
    return l;
}

/* Zeros on the CPU, whose pages have a layout of their own. */
static void *page_of_history(rig *r, const attention_shape *shape) {
    const size_t bytes = r->be->ops->page_bytes(r->be, shape), values = bytes / r->be->activation_bytes;
    return r->cuda ? rig_activations(r, rig_values(r, values, 1), values) : rig_device(r, bytes, 0);
}

/* results [ROWS, RESULTS] from position `start` on, in passes of `chunk` rows. */
static void run_in_chunks(rig *r, const stored_format *format, attention_shape shape, size_t start, size_t chunk,
                          float *results) {
    float *frequencies = rig_host(r, shape.head_dim / 2, sizeof *frequencies);
    for (size_t i = 0; i < shape.head_dim / (shape.values_from_keys ? 8 : 2); i++) frequencies[i] = 1 / (1 + (float)i);
    shape.scale = 2.4f / sqrtf((float)shape.head_dim);
    shape.frequencies = rig_vector_of(r, frequencies, shape.head_dim / 2);
    shape.cache_kind = 1;
    if (shape.window)
        shape.sinks = rig_vector(r, shape.heads, 0, 2);
    else
        shape.q_norm = shape.k_norm = rig_vector(r, shape.head_dim, 1, 0.5f);
    layer l = layer_new(r, format, &shape);
    const char *x = rig_activations(r, rig_values(r, ROWS * HIDDEN, 1), ROWS * HIDDEN);
    float *logits = rig_host(r, ROWS * VOCABULARY, sizeof *logits),
          *soft_embedding = rig_floats(r, NULL, ROWS * HIDDEN);
    void *pages[(LATE + ROWS) / PAGE_TOKENS + 1];
    for (size_t i = 0; i < div_up(start + ROWS, PAGE_TOKENS); i++) pages[i] = page_of_history(r, &shape);
    for (size_t position = 0; position < ROWS; position += chunk) {
        const size_t rows = size_min(chunk, ROWS - position);
        span s = {.rows = rows,
                  .position = start + position,
                  .pages = {NULL, pages},
                  .outputs = rows,
                  .sampling.divisor = 0.5f,
                  .choices = rig_host(r, rows, sizeof(row_choice)),
                  .logits = logits,
                  .soft_embedding_out = soft_embedding};
        l.project.x = x + position * HIDDEN * r->be->activation_bytes;
        rig_run(r, &s, 1, pass, &l);
        const float *mixed = rig_read_activations(r, l.mix.y, rows * PER_ROW * HIDDEN);
        const float *soft_embeddings = rig_read_floats(r, soft_embedding, rows * HIDDEN);
        for (size_t t = 0; t < rows; t++) {
            float *to = results + (position + t) * RESULTS;
            memcpy(to, mixed + t * PER_ROW * HIDDEN, sizeof *to * PER_ROW * HIDDEN);
            memcpy(to + PER_ROW * HIDDEN, logits + t * VOCABULARY, sizeof *to * VOCABULARY);
            /* A GPU makes a span's soft embedding as a whole, since a canvas never comes in chunks. */
            if (!r->cuda) memcpy(to + PER_ROW * HIDDEN + VOCABULARY, soft_embeddings + t * HIDDEN, sizeof *to * HIDDEN);
        }
    }
}

static void check(rig *r, const stored_format *format, attention_shape shape, size_t start) {
    static const struct { size_t threads, chunk; } ways[] = {{1, ROWS}, {5, ROWS}, {1, 1}, {4, 2}, {3, 13}, {2, 37}};
    const backend_limits limits = {.rows = ROWS,
                                   .context = start + ROWS,
                                   .canvas_length = 64,
                                   .hidden = HIDDEN,
                                   .vocabulary = VOCABULARY,
                                   .widest_input = HIDDEN,
                                   .widest_output = QKV,
                                   .heads = shape.heads,
                                   .head_dim = shape.head_dim,
                                   .experts = EXPERTS,
                                   .experts_per_row = PER_ROW,
                                   .expert_width = 64};
    float *first = calloc(2 * ROWS * RESULTS, sizeof *first);
    if (!first) abort();
    for (size_t way = 0; way < COUNT(ways); way++) {
        r->options.threads = ways[way].threads;
        /* The name seeds the values, so it is the same each time. */
        if (!rig_begin(r, limits, "%s, heads of %zu from %zu", format->name, shape.head_dim, start)) break;
        float *results = way ? first + ROWS * RESULTS : first;
        run_in_chunks(r, format, shape, start, ways[way].chunk, results);
        char what[64];
        (void)snprintf(what, sizeof what, "%zu threads, chunks of %zu", ways[way].threads, ways[way].chunk);
        tally t = {.what = what};
        for (size_t i = 0; i < ROWS * RESULTS; i++)
            tally_add(&t, i / RESULTS, i % RESULTS, results[i], (estimate){first[i], 0});
        rig_judge(r, &t);
        rig_end(r);
    }
    free(first);
}

static void attend_only(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->attention(be, op);
}

/* With enough heads to fill a GPU, a whole prompt merges its splits in registers. Short chunks store theirs. */
static void check_many_heads(rig *r, size_t head_dim) {
    enum { HEADS = 64, KV_HEADS = 32 };
    attention_shape shape = {.heads = HEADS, .kv_heads = KV_HEADS, .head_dim = head_dim, .scale = 0.3f};
    const size_t width = HEADS * head_dim, qkv_width = attention_input_width(&shape);
    const backend_limits limits = {.rows = ROWS, .context = LATE + ROWS, .heads = HEADS, .head_dim = head_dim};
    if (!rig_begin(r, limits, "%d heads of %zu", HEADS, head_dim)) return;
    shape.frequencies = rig_vector(r, head_dim / 2, 0.5f, 0.5f);
    shape.sinks = rig_vector(r, HEADS, 8, 4);
    void *pages[(LATE + ROWS) / PAGE_TOKENS + 1];
    for (size_t i = 0; i < COUNT(pages); i++) pages[i] = page_of_history(r, &shape);
    const char *qkv = rig_activations(r, rig_values(r, ROWS * qkv_width, 1), ROWS * qkv_width);
    static const size_t chunks[] = {ROWS, 40, 1};
    const float *whole = NULL;
    for (const size_t *rows = chunks; rows < chunks + COUNT(chunks); rows++) {
        char *out = rig_activations(r, NULL, ROWS * width);
        for (size_t first = 0; first < ROWS; first += *rows) {
            attention_op op = {.shape = &shape,
                               .qkv = qkv + first * qkv_width * r->be->activation_bytes,
                               .out = out + first * width * r->be->activation_bytes};
            rig_run(r, &(span){.rows = *rows, .position = LATE + first, .pages = {pages}}, 1, attend_only, &op);
        }
        const float *got = rig_read_activations(r, out, ROWS * width);
        if (!whole) whole = got;
        tally t = {.what = *rows > 1 ? "chunks" : "steps"};
        for (size_t i = 0; i < ROWS * width; i++) tally_add(&t, i / width, i % width, got[i], (estimate){whole[i], 0});
        rig_judge(r, &t);
    }
    rig_end(r);
}

typedef struct {
    const attention_op *attend; /* or NULL */
    linear_op project;
} attention_block;

static void attend_and_project(backend *be, const batch *work, void *context) {
    const attention_block *block = context;
    if (block->attend) be->ops->attention(be, block->attend);
    if (block->attend && work->outputs < work->rows)
        be->ops->keep_outputs(be, block->attend->out, HIDDEN * be->activation_bytes);
    be->ops->linear(be, &block->project);
}

/* The merge of split-KV quantizes its output for the next GEMM. In a pass of its own, that GEMM has to do so itself. */
static void check_quantizing_merge(rig *r, size_t keys, size_t outputs) {
    attention_shape shape = {.heads = 8, .kv_heads = 2, .head_dim = 64, .scale = 0.3f, .cache_kind = 1};
    const backend_limits limits = {.rows = ROWS,
                                   .context = keys,
                                   .canvas_length = ROWS,
                                   .hidden = HIDDEN,
                                   .widest_input = HIDDEN,
                                   .widest_output = QKV,
                                   .heads = shape.heads,
                                   .head_dim = shape.head_dim};
    if (!rig_begin(r, limits, "int8 after a merge of %zu keys, for %zu rows", keys, outputs)) return;
    shape.frequencies = rig_vector(r, shape.head_dim / 2, 0.5f, 0.5f);
    void **pages = rig_host(r, div_up(keys, PAGE_TOKENS), sizeof *pages);
    for (size_t i = 0; i < div_up(keys, PAGE_TOKENS); i++)
        pages[i] = rig_device(r, r->be->ops->page_bytes(r->be, &shape), 0);
    span s = {.mask = MASK_BIDIRECTIONAL,
              .role = ROLE_DENOISE,
              .rows = ROWS,
              .position = keys - ROWS,
              .outputs = outputs,
              .pages = {NULL, pages}};
    const attention_op attend = {.shape = &shape,
                                 .qkv = rig_activations(r, rig_values(r, ROWS * QKV, 1), ROWS * QKV),
                                 .out = rig_activations(r, NULL, ROWS * HIDDEN)};
    attention_block block = {
        &attend,
        {.w = loaded(r, &format_4bit, (matrix){.rows = HIDDEN, .cols = HIDDEN, .uses = USE_LINEAR}),
         .rows = outputs,
         .x = attend.out}};
    const float *results[2];
    for (size_t way = 0; way < COUNT(results); way++, block.attend = NULL) {
        block.project.y = rig_activations(r, NULL, ROWS * HIDDEN);
        rig_run(r, &s, 1, attend_and_project, &block);
        results[way] = rig_read_activations(r, block.project.y, ROWS * HIDDEN);
    }
    tally t = {.what = "fused"};
    for (size_t i = 0; i < outputs * HIDDEN; i++)
        tally_add(&t, i / HIDDEN, i % HIDDEN, results[0][i], (estimate){results[1][i], 0});
    rig_judge(r, &t);
    rig_end(r);
}

static void cases(rig *r) {
    r->options.deterministic = true;
    const attention_shape sliding = {.heads = 8, .kv_heads = 2, .head_dim = 64, .window = 70},
                          full = {.heads = 4, .kv_heads = 1, .head_dim = 128};
    check(r, &format_bf16, sliding, EARLY);
    check(r, &format_4bit, full, EARLY);
    check(r, &format_8bit, sliding, EARLY);
    if (!r->cuda) check(r, &(stored_format){"6bit/64", {{DTYPE_BF16, 6, 64, WEIGHT_AFFINE}}, 1}, sliding, EARLY);
    if (!r->cuda) return;
    /* Each size of head has a kernel of its own. The last two are the 26B's. */
    const attention_shape others[] = {
        full,
        {.heads = 8, .kv_heads = 1, .head_dim = 64},
        {.heads = 2, .kv_heads = 1, .head_dim = 256},
        {.heads = 1, .kv_heads = 1, .head_dim = 512},
        {.heads = 2, .kv_heads = 1, .head_dim = 256, .window = 1024},
        {.heads = 1, .kv_heads = 1, .head_dim = 512, .values_from_keys = true, .normalize_values = true}};
    for (size_t i = 0; i < COUNT(others); i++) check(r, &format_4bit, others[i], LATE);
    check_many_heads(r, 64);
    check_many_heads(r, 128);
    r->options.int8 = true;
    check(r, &format_4bit, sliding, EARLY);
    check(r, &format_4bit, full, EARLY);
    r->options.deterministic = false;
    check_quantizing_merge(r, 256, ROWS); /* two splits */
    check_quantizing_merge(r, 512, ROWS); /* four */
    check_quantizing_merge(r, 512, 128);
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
