/* Attention, RoPE and the KV cache against float64. A page's layout is the backend's own, so earlier passes fill it. */
#include <stdio.h>

#include "base/float16.h"
#include "runtime/checkpoint/affine.h"
#include "support/reference.h"

enum { MASK_BLOCK = 16, MOST_SPANS = 4, HISTORY_CHUNK = 200, LAYERS = 2, QUERY_BUDGET = 10000000 };
static const float EPSILON = 1e-3f;

typedef enum { STYLE_LLAMA, STYLE_QWEN, STYLE_GEMMA, STYLE_GEMMA_FULL, STYLE_TOWER } style;
enum { GRID_ACROSS = 9 }; /* the patch grid of STYLE_TOWER, which is recognized by its fewer frequencies */

typedef struct {
    size_t heads, kv_heads, head_dim;
    style style;
} geometry;

typedef struct {
    const char *name;
    size_t window;
    struct {
        size_t sequence;
        span_mask mask;
        size_t position, rows;
    } spans[MOST_SPANS];
    bool stale_nan; /* the pages come from a request that overflowed */
} scenario;

/* Options that a case may have in addition to its geometry and scenario. */
typedef struct {
    bool images; /* the last span's sequence holds SHOWN */
    image_mask mask;
    size_t cache_bits, cache_group, plain_pages;
    bool sinks;
    query_gain gain;
    bool partial; /* RoPE leaves the last quarter of a head alone */
    unsigned mrope_pairs[2];
} extras;

static const image WIDE = {.tokens = 5, .across = 5}, TALL = {.tokens = 140, .across = 7};
static const placed_image SHOWN[] = {{&WIDE, 90}, {&TALL, 120}};

/* Positions [first, end) of a sequence. Those before `cached` are written by earlier passes. */
typedef struct {
    size_t first, cached, end;
    float *qkv;            /* [end - first, width] */
    double *keys, *values; /* [end - first, kv_heads, head_dim] */
    void **pages;
    size_t image_count; /* of SHOWN */
} sequence;

static void pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->attention(be, op);
}

static size_t qkv_width(const attention_shape *a) {
    return (a->heads + a->kv_heads * (a->values_from_keys ? 1 : 2)) * a->head_dim;
}

static attention_shape shape_of(rig *r, const geometry *g, size_t window) {
    const size_t dim = g->head_dim, turning = g->style == STYLE_GEMMA_FULL ? dim / 8 : dim / 2;
    float *frequencies = rig_host(r, dim / 2, sizeof *frequencies);
    for (size_t i = 0; i < turning; i++) frequencies[i] = powf(1e4f, -2.0f * (float)i / (float)dim);
    const bool gemma = g->style >= STYLE_GEMMA;
    const float sharpness = 1.5f / sqrtf((float)dim); /* scores then have a deviation of about 1.5 */
    attention_shape a = {.heads = g->heads,
                         .kv_heads = g->kv_heads,
                         .head_dim = dim,
                         .window = window,
                         .scale = gemma ? 1 : sharpness,
                         .normalize_values = gemma,
                         .values_from_keys = g->style == STYLE_GEMMA_FULL,
                         .frequencies = rig_vector_of(r, frequencies, g->style == STYLE_TOWER ? dim / 4 : dim / 2),
                         .cache_kind = window ? 1 : 0};
    if (g->style != STYLE_LLAMA) {
        a.q_norm = gemma ? rig_vector(r, dim, sharpness, sharpness / 3) : rig_vector(r, dim, 1, 0.3f);
        a.k_norm = rig_vector(r, dim, 1, 0.3f);
    }
    a.page_offset = (LAYERS - 1) * r->be->ops->page_bytes(r->be, &a);
    return a;
}

static size_t grid_across(const attention_shape *a) {
    return a->frequencies->length == a->head_dim / 4 ? GRID_ACROSS : 0;
}

typedef struct {
    size_t time, line, column;
} rope_place;

/* Under M-RoPE text counts up on all axes. An image stands still in time, and text goes on after its longer side. */
static rope_place reference_place(const sequence *s, size_t position) {
    size_t next = 0, at = 0;
    for (const placed_image *p = SHOWN; p < SHOWN + s->image_count && p->position <= position; p++) {
        const size_t token = position - p->position, tokens = p->image->tokens, across = p->image->across;
        next += p->position - at;
        if (token < tokens) return (rope_place){next, next + token / across, next + token % across};
        next += size_max(across, tokens / across);
        at = p->position + tokens;
    }
    next += position - at;
    return (rope_place){next, next, next};
}

/* Pairs take the three axes in turn, until an axis has had its number. */
static void reference_rotate(const attention_shape *a, rope_place at, double *x) {
    const vector *frequencies = a->frequencies;
    const size_t half = frequencies->length;
    size_t places[256];
    for (size_t i = 0; i < half; i++) places[i] = at.time;
    for (size_t i = 0; i < a->mrope_pairs[0]; i++) places[3 * i + 1] = at.line;
    for (size_t i = 0; i < a->mrope_pairs[1]; i++) places[3 * i + 2] = at.column;
    for (size_t i = 0; i < half; i++) {
        const double angle = (float)places[i] * frequencies->host[i], low = x[i], high = x[half + i];
        const double cosine = cos(angle), sine = sin(angle);
        x[i] = low * cosine - high * sine;
        x[half + i] = high * cosine + low * sine;
    }
}

static void reference_rope(const attention_shape *a, const float *from, const vector *norm, const sequence *s,
                           size_t position, double *x) {
    for (size_t i = 0; i < a->head_dim; i++) x[i] = from[i];
    if (norm) reference_norm(x, a->head_dim, norm, EPSILON);
    const rope_place plain = {.time = grid_across(a) ? position % GRID_ACROSS : position};
    reference_rotate(a, a->mrope_pairs[0] ? reference_place(s, position) : plain, x);
    if (grid_across(a)) reference_rotate(a, (rope_place){.time = position / GRID_ACROSS}, x + a->head_dim / 2);
}

/* Gives a span the images that it overlaps, and the shift of those before them. */
static void show_images(const attention_shape *a, const sequence *seq, span *s) {
    size_t start = s->position;
    for (const placed_image *p = SHOWN; p < SHOWN + seq->image_count; p++) {
        if (image_end(p) <= s->position || p->position >= s->position + s->rows) continue;
        if (!s->image_count++) s->images = p;
        start = size_min(start, p->position);
    }
    if (a->mrope_pairs[0]) s->rope_shift = start - reference_place(seq, start).time;
}

/* Leaves in a page what a request that overflowed would. */
static void poison_page(rig *r, const attention_shape *a, void *page) {
    const size_t count = PAGE_TOKENS * qkv_width(a);
    float *qkv = rig_host(r, count, sizeof *qkv);
    for (size_t i = 0; i < count; i++) qkv[i] = i % 3 ? NAN : -INFINITY;
    span whole = {.rows = PAGE_TOKENS};
    whole.pages[a->cache_kind] = &page;
    rig_run(r, &whole, 1, pass, &(attention_op){.shape = a, .epsilon = EPSILON, .qkv = rig_activations(r, qkv, count)});
}

/* Replaces values by what their codes stand for. affine_quantize is itself checked against MLX. */
static void round_to_codes(const attention_shape *a, double *x, size_t count) {
    for (size_t first = 0; first < count; first += a->cache_group) {
        float values[128] = {0};
        uint8_t codes[128];
        for (size_t i = 0; i < a->cache_group; i++) values[i] = (float)x[first + i];
        const affine_factors f = affine_quantize(values, a->cache_group, a->cache_bits, codes);
        for (size_t i = 0; i < a->cache_group; i++)
            x[first + i] = (double)f16_to_f32(f32_to_f16(f.scale)) * codes[i] + f16_to_f32(f32_to_f16(f.bias));
    }
}

/* Without RoPE, keys reach the quantizer as they are given, so no earlier rounding can change a code. */
static void quantize_cache(rig *r, attention_shape *a, const extras *more) {
    a->frequencies = rig_vector(r, a->head_dim / 2, 0, 0);
    a->plain_pages = more->plain_pages;
    a->plain_page_offset = a->page_offset;
    a->cache_bits = more->cache_bits;
    a->cache_group = more->cache_group;
    a->page_offset = (LAYERS - 1) * r->be->ops->page_bytes(r->be, a);
}

static void fill_sequence(rig *r, const attention_shape *a, sequence *s, bool stale_nan) {
    const size_t dim = a->head_dim, width = qkv_width(a), tokens = s->end - s->first, kv = a->kv_heads * dim;
    s->qkv = rig_values(r, tokens * width, 1.7f);
    s->keys = rig_host(r, tokens * kv, sizeof(double));
    s->values = rig_host(r, tokens * kv, sizeof(double));
    for (size_t t = 0; t < tokens; t++) {
        float *k = s->qkv + t * width + a->heads * dim, *v = a->values_from_keys ? k : k + kv;
        /* One key too many or too few among thousands shows only if its value is large. */
        const size_t position = s->first + t;
        if (!a->normalize_values && (position + 1 == s->end || (a->window && position + a->window - s->cached <= 1)))
            for (size_t i = 0; i < kv; i++) v[i] *= 64;
        for (size_t i = 0; i < kv; i++) s->values[t * kv + i] = v[i];
        for (size_t i = 0; i < kv; i += dim) {
            reference_rope(a, k + i, a->k_norm, s, position, s->keys + t * kv + i);
            if (a->normalize_values) reference_norm(s->values + t * kv + i, dim, NULL, EPSILON);
        }
        if (!page_is_quantized(a, position)) continue;
        round_to_codes(a, s->keys + t * kv, kv);
        round_to_codes(a, s->values + t * kv, kv);
    }
    s->pages = (void **)rig_host(r, div_up(s->end, PAGE_TOKENS), sizeof(void *));
    const size_t first_page = span_first_key(&(span){.position = s->first}, 0, a->window) / PAGE_TOKENS;
    for (size_t page = first_page; page < div_up(s->end, PAGE_TOKENS); page++) {
        s->pages[page] = rig_device(r, offset_in_page(a, page * PAGE_TOKENS) / (LAYERS - 1) * LAYERS, 0x42);
        if (stale_nan && !a->plain_pages) poison_page(r, a, s->pages[page]);
    }
}

static void write_history(rig *r, const attention_shape *a, sequence *s) {
    const size_t width = qkv_width(a);
    for (size_t position = s->first; position < s->cached; position += HISTORY_CHUNK) {
        span chunk = {.position = position, .rows = size_min(HISTORY_CHUNK, s->cached - position)};
        chunk.pages[a->cache_kind] = s->pages;
        show_images(a, s, &chunk);
        const void *qkv = rig_activations(r, s->qkv + (position - s->first) * width, chunk.rows * width);
        rig_run(r, &chunk, 1, pass, &(attention_op){.shape = a, .epsilon = EPSILON, .qkv = qkv});
    }
    const size_t kept = span_first_key(&(span){.position = s->cached}, 0, a->window) / PAGE_TOKENS;
    for (size_t page = 0; page < kept; page++) s->pages[page] = NULL;
}

/* Rounding q and k moves a score by a share of the root of its terms' squares, and so a weight by that share of itself.
 * Rounding the weights and the values adds their own shares. `weights` is scratch for [keys, 2]. */
static void reference_query(const rig *r, const attention_shape *a, const sequence *seq, const span *s, size_t row,
                            size_t head, double *weights, estimate *out) {
    const size_t dim = a->head_dim, kv = a->kv_heads * dim, position = s->position + row;
    size_t own_first = position, end = position + 1; /* the rows that all see each other */
    if (s->mask == MASK_BLOCK_CAUSAL) {
        own_first = s->position + row / MASK_BLOCK * MASK_BLOCK;
        end = size_min(own_first + MASK_BLOCK, s->position + s->rows);
    } else if (s->mask == MASK_BIDIRECTIONAL) {
        own_first = s->position;
        end = s->position + s->rows;
    }
    size_t first = a->window && own_first + 1 > a->window ? own_first + 1 - a->window : 0;
    for (size_t i = 0; a->images != IMAGE_MASK_CAUSAL && i < s->image_count; i++) {
        if (position - s->images[i].position >= s->images[i].image->tokens) continue;
        end = image_end(&s->images[i]);
        if (a->images == IMAGE_MASK_WHOLE) first = size_min(first, s->images[i].position);
    }
    const size_t keys = end - first;
    const size_t start = (first - seq->first) * kv + head / (a->heads / a->kv_heads) * dim;
    double q[512], mass = a->sinks ? exp((double)a->sinks->host[head]) : 0, *shifts = weights + keys;
    reference_rope(a, seq->qkv + (s->position + row - seq->first) * qkv_width(a) + head * dim, a->q_norm, seq,
                   s->position + row, q);
    const double periods = a->gain.period ? floor((double)position / a->gain.period) : 0;
    for (size_t i = 0; i < 2 * a->frequencies->length; i++)
        q[i] *= (1 + a->gain.excess) * (1 + a->gain.growth * log1p(periods));
    for (size_t j = 0; j < keys; j++) {
        double score = 0, squares = 0;
        for (size_t i = 0; i < dim; i++) {
            const double term = q[i] * seq->keys[start + j * kv + i] * a->scale;
            score += term;
            squares += term * term;
        }
        mass += weights[j] = exp(score);
        shifts[j] = 2 * squares + 1;
    }
    memset(out, 0, dim * sizeof *out);
    for (size_t j = 0; j < keys; j++)
        for (size_t i = 0; i < dim; i++) out[i].value += weights[j] / mass * seq->values[start + j * kv + i];
    for (size_t j = 0; j < keys; j++) {
        const double p = weights[j] / mass, *v = seq->values + start + j * kv;
        for (size_t i = 0; i < dim; i++)
            out[i].bound += p * p * (shifts[j] * (v[i] - out[i].value) * (v[i] - out[i].value) + 2 * v[i] * v[i]);
    }
    for (size_t i = 0; i < dim; i++)
        out[i].bound = MARGIN * r->units.cache * sqrt(out[i].bound) + (r->units.output + 0x1p-18) * fabs(out[i].value);
}

/* A long span is checked in its first and last rows, and in a sample that covers every head. All must be finite. */
static void compare_span(rig *r, const attention_shape *a, const sequence *seq, const span *s, const float *out,
                         tally *t) {
    const size_t dim = a->head_dim, keys = seq->end - seq->first, queries = s->rows * a->heads;
    const size_t stride = queries * keys * dim / QUERY_BUDGET / a->heads * a->heads + 1;
    double *scratch = rig_host(r, 2 * keys, sizeof *scratch);
    estimate *want = rig_host(r, dim, sizeof *want);
    for (size_t query = 0; query < queries; query++) {
        const size_t row = query / a->heads, head = query % a->heads;
        const bool chosen = query % stride == 0 || row == 0 || row + 1 == s->rows;
        if (chosen) reference_query(r, a, seq, s, row, head, scratch, want);
        const float *got = out + (s->first_row * a->heads + query) * dim;
        for (size_t i = 0; i < dim; i++)
            tally_add(t, s->first_row + row, head * dim + i, got[i], chosen ? want[i] : (estimate){0, 1e30});
    }
}

static void check_with(rig *r, const geometry *g, const scenario *c, extras more) {
    span spans[MOST_SPANS] = {0};
    sequence sequences[MOST_SPANS] = {0};
    backend_limits limits = {.heads = g->heads, .head_dim = g->head_dim, .window = c->window};
    size_t count = 0, rows = 0;
    for (; count < MOST_SPANS && c->spans[count].rows; count++) {
        const span s = {.mask = c->spans[count].mask,
                        .mask_block = MASK_BLOCK,
                        .role = c->spans[count].mask == MASK_BIDIRECTIONAL ? ROLE_DENOISE : ROLE_CONTEXT,
                        .position = c->spans[count].position,
                        .rows = c->spans[count].rows};
        sequence *seq = &sequences[c->spans[count].sequence];
        seq->cached = seq->end ? size_min(seq->cached, s.position) : s.position;
        seq->end = size_max(seq->end, s.position + s.rows);
        seq->first = c->window && seq->cached > c->window + 10 ? seq->cached - c->window - 10 : 0;
        limits.context = size_max(limits.context, seq->end);
        if (s.role == ROLE_DENOISE) limits.canvas_length = 256;
        spans[count] = s;
        rows += s.rows;
    }
    limits.spans = count;
    limits.rows = size_max(rows, HISTORY_CHUNK);
    if (!rig_begin(r, limits, "%s, heads=%zu/%zu head_dim=%zu cache_bits=%zu%s%s", c->name, g->heads, g->kv_heads,
                   g->head_dim, more.cache_bits, more.sinks ? " sinks" : "", more.gain.period ? " gain" : ""))
        return;

    attention_shape a = shape_of(r, g, c->window);
    if (more.cache_bits) quantize_cache(r, &a, &more);
    a.images = more.mask;
    a.gain = more.gain;
    if (more.sinks) a.sinks = rig_vector(r, a.heads, 4, 6); /* from no share of the softmax to nearly all of it */
    if (more.partial) a.frequencies = rig_vector_of(r, a.frequencies->host, a.head_dim * 3 / 8);
    memcpy(a.mrope_pairs, more.mrope_pairs, sizeof a.mrope_pairs);
    sequences[c->spans[count - 1].sequence].image_count = more.images ? COUNT(SHOWN) : 0;
    for (sequence *seq = sequences; seq < sequences + MOST_SPANS && seq->end; seq++) {
        fill_sequence(r, &a, seq, c->stale_nan);
        write_history(r, &a, seq);
    }
    const size_t width = qkv_width(&a), out_count = rows * a.heads * a.head_dim;
    float *qkv = rig_host(r, rows * width, sizeof *qkv), *next = qkv;
    for (size_t i = 0; i < count; next += spans[i++].rows * width) {
        const sequence *seq = &sequences[c->spans[i].sequence];
        memcpy(next, seq->qkv + (spans[i].position - seq->first) * width, spans[i].rows * width * sizeof *qkv);
        spans[i].pages[a.cache_kind] = seq->pages;
        show_images(&a, seq, &spans[i]);
    }
    attention_op op = {.shape = &a,
                       .epsilon = EPSILON,
                       .qkv = rig_activations(r, qkv, rows * width),
                       .out = rig_activations(r, NULL, out_count),
                       .grid_across = grid_across(&a)};
    rig_run(r, spans, count, pass, &op);

    const float *out = rig_read_activations(r, op.out, out_count);
    tally t = {.what = "out"};
    for (size_t i = 0; i < count; i++) compare_span(r, &a, &sequences[c->spans[i].sequence], &spans[i], out, &t);
    rig_judge(r, &t);
    rig_end(r);
}

static void check(rig *r, const geometry *g, const scenario *c) { check_with(r, g, c, (extras){0}); }

static void check_images(rig *r, const geometry *g) {
    static const char *const names[] = {"images, causal", "images, seen ahead", "images, seen whole"};
    for (image_mask mask = IMAGE_MASK_CAUSAL; mask <= IMAGE_MASK_WHOLE; mask++)
        check_with(r, g,
                   &(scenario){names[mask], 50, {{0, MASK_BIDIRECTIONAL, 7, 9}, {1, MASK_CAUSAL, 90, 200}}, false},
                   (extras){.images = true, .mask = mask});
}

static void check_mrope(rig *r) {
    static const scenario scenarios[] = {
        {"M-RoPE, two images", 0, {{0, MASK_CAUSAL, 7, 9}, {1, MASK_CAUSAL, 80, 200}}, false},
        {"M-RoPE, a chunk inside an image", 0, {{0, MASK_CAUSAL, 150, 33}}, false},
        {"M-RoPE, steps after images", 0, {{0, MASK_CAUSAL, 300, 1}, {1, MASK_CAUSAL, 300, 1}}, false},
    };
    for (const scenario *c = scenarios; c < scenarios + COUNT(scenarios); c++) {
        check_with(r, &(geometry){4, 2, 64, STYLE_QWEN}, c,
                   (extras){.images = true, .partial = true, .mrope_pairs = {4, 2}});
        check_with(r, &(geometry){4, 1, 256, STYLE_QWEN}, c,
                   (extras){.images = true, .partial = true, .mrope_pairs = {11, 10}});
    }
}

static void cases(rig *r) {
    static const geometry geometries[] = {
        {2, 2, 64, STYLE_LLAMA},  {3, 1, 64, STYLE_LLAMA}, {4, 1, 80, STYLE_QWEN},        {4, 2, 128, STYLE_QWEN},
        {2, 1, 256, STYLE_GEMMA}, {4, 2, 32, STYLE_GEMMA}, {8, 1, 512, STYLE_GEMMA_FULL},
    };
    static const scenario scenarios[] = {
        {"first token", 0, {{0, MASK_CAUSAL, 0, 1}}, false},
        {"prompt", 0, {{0, MASK_CAUSAL, 0, 65}}, false},
        {"later chunk", 0, {{0, MASK_CAUSAL, 100, 33}}, false},
        {"prompt past a short window", 5, {{0, MASK_CAUSAL, 0, 70}}, false},
        {"chunk in a window", 100, {{0, MASK_CAUSAL, 300, 63}}, false},
        {"steps at page edges", 0, {{0, MASK_CAUSAL, 63, 1}, {1, MASK_CAUSAL, 64, 1}, {2, MASK_CAUSAL, 129, 1}}, false},
        {"step deep in a long context", 0, {{0, MASK_CAUSAL, 2100, 1}}, false},
        {"steps in a far window", 128, {{0, MASK_CAUSAL, 100030, 1}, {1, MASK_CAUSAL, 191, 1}}, false},
        {"drafts across a page edge", 0, {{0, MASK_CAUSAL, 1085, 8}}, false},
        {"drafts beside a step",
         200,
         {{0, MASK_CAUSAL, 700, 5}, {1, MASK_CAUSAL, 255, 1}, {2, MASK_CAUSAL, 14, 3}},
         false},
        {"blocks, the last one short", 0, {{0, MASK_BLOCK_CAUSAL, 48, 83}}, false},
        {"blocks in a window", 30, {{0, MASK_BLOCK_CAUSAL, 120, 72}}, false},
        {"canvas alone", 0, {{0, MASK_BIDIRECTIONAL, 0, 17}}, false},
        {"canvas wider than its window", 24, {{0, MASK_BIDIRECTIONAL, 150, 64}}, false},
        {"canvas after its commit", 64, {{0, MASK_BIDIRECTIONAL, 121, 32}, {0, MASK_CAUSAL, 90, 31}}, false},
        {"mixed batch",
         0,
         {{0, MASK_BIDIRECTIONAL, 70, 16},
          {1, MASK_BIDIRECTIONAL, 5, 9},
          {2, MASK_CAUSAL, 200, 1},
          {3, MASK_CAUSAL, 60, 15}},
         false},
        {"pages that held NaN",
         40,
         {{0, MASK_BIDIRECTIONAL, 130, 8}, {1, MASK_CAUSAL, 200, 1}, {2, MASK_CAUSAL, 0, 7}},
         true},
    };
    for (size_t g = 0; g < COUNT(geometries); g++)
        for (size_t s = 0; s < COUNT(scenarios); s++) check(r, &geometries[g], &scenarios[s]);

    for (size_t s = 0; s < COUNT(scenarios); s++) {
        const extras cache = {.cache_bits = s % 2 ? 4 : 8, .cache_group = 32U << s % 3, .plain_pages = s % 4 == 2};
        check_with(r, &(geometry){4, 2, s % 3 ? 128 : 96, STYLE_LLAMA}, &scenarios[s], cache);
        if (r->cuda) /* where each size of head has a kernel of its own */
            check_with(r, &(geometry){4, 1, 64U << (s % 3 ? 2 + s / 2 % 2 : 0), STYLE_LLAMA}, &scenarios[s], cache);
    }
    for (size_t s = 0; s < COUNT(scenarios); s++) {
        check_with(r, &(geometry){8, 1, 64, STYLE_LLAMA}, &scenarios[s], (extras){.sinks = true});
        check_with(r, &geometries[s % COUNT(geometries)], &scenarios[s],
                   (extras){.sinks = s % 2, .gain = {0.2f, 0.1f, 20}, .partial = s % 3 == 1});
    }
    for (size_t g = 0; g < COUNT(geometries); g += r->cuda ? 1 : 5) check_images(r, &geometries[g]);
    check_mrope(r);
    check(r, &(geometry){3, 3, 72, STYLE_TOWER}, &(scenario){"patches", 0, {{0, MASK_BIDIRECTIONAL, 0, 135}}, false});
    check(r, &(geometry){2, 1, 32, STYLE_TOWER}, &(scenario){"patches", 0, {{0, MASK_BIDIRECTIONAL, 0, 27}}, false});

    static const size_t edges[] = {2, 7, 8, 9, 15, 16, 17, 31, 32, 64, 127, 128, 129, 300};
    for (size_t i = 0; i < COUNT(edges); i++) {
        char name[64];
        (void)snprintf(name, sizeof name, "chunk of %zu", edges[i]);
        const scenario c = {name, i % 2 ? 0 : 130, {{0, MASK_CAUSAL, 3 * edges[i], edges[i]}}, false};
        check(r, &geometries[i % 5], &c);
    }

    /* DiffusionGemma 26B-A4B's two kinds of layer, and Qwen3-0.6B's. */
    const size_t many = rig_heavy_rows(r, 256);
    const geometry sliding = {16, 8, 256, STYLE_GEMMA}, full = {16, 2, 512, STYLE_GEMMA_FULL};
    check(r, &sliding, &(scenario){"26B sliding step", 1024, {{0, MASK_BIDIRECTIONAL, 1500, many}}, false});
    check(r, &full, &(scenario){"26B full step", 0, {{0, MASK_BIDIRECTIONAL, 1024, many}}, false});
    if (!r->cuda) return;
    check(r, &sliding, &(scenario){"26B sliding chunk", 1024, {{0, MASK_CAUSAL, 900, 600}}, false});
    check(r, &full,
          &(scenario){"26B full commit", 0, {{0, MASK_BIDIRECTIONAL, 756, 256}, {0, MASK_CAUSAL, 500, 256}}, false});
    for (size_t s = 0; s < COUNT(scenarios); s++) /* keys that are not their values, as in Gemma 4 E2B */
        check(r, &(geometry){8, 1, 512, STYLE_GEMMA}, &scenarios[s]);
    check(r, &full, &(scenario){"26B long prompt", 0, {{0, MASK_BIDIRECTIONAL, 5000, 250}}, false});
    check(r, &(geometry){64, 8, 128, STYLE_QWEN},
          &(scenario){"steps of many heads",
                      700,
                      {{0, MASK_CAUSAL, 1500, 1}, {1, MASK_CAUSAL, 15, 1}, {2, MASK_CAUSAL, 400, 1}},
                      true});
    check(r, &(geometry){16, 8, 128, STYLE_QWEN}, &(scenario){"0.6B step", 0, {{0, MASK_CAUSAL, 9000, 1}}, false});

    r->options.deterministic = true; /* decoding then has a kernel of its own */
    for (size_t s = 0; s < COUNT(scenarios); s++) {
        check(r, &(geometry){4, 2, 128, STYLE_QWEN}, &scenarios[s]);
        check_with(r, &(geometry){8, 1, 64, STYLE_LLAMA}, &scenarios[s], (extras){.sinks = true});
    }
    const scenario striped = {
        "stripes", 0, {{0, MASK_CAUSAL, 2290, 70}, {1, MASK_CAUSAL, 5, 1}, {2, MASK_CAUSAL, 4500, 1}}, false};
    for (size_t g = 0; g < COUNT(geometries); g++) check(r, &geometries[g], &striped);
    check(r, &(geometry){8, 1, 512, STYLE_GEMMA}, &striped);
    check_with(r, &(geometry){4, 2, 128, STYLE_LLAMA}, &striped, (extras){.cache_bits = 8, .cache_group = 64});
    check_with(r, &(geometry){32, 16, 64, STYLE_LLAMA}, &striped, (extras){.sinks = true}); /* merged in registers */
    check(r, &(geometry){12, 12, 128, STYLE_QWEN}, &striped);
    const scenario steps = {
        "striped steps", 0, {{0, MASK_CAUSAL, 4500, 1}, {1, MASK_CAUSAL, 5, 1}, {2, MASK_CAUSAL, 767, 1}}, false};
    for (size_t kv_heads = 2; kv_heads <= 64; kv_heads *= 2) /* the more there are, the more splits share a block */
        check(r, &(geometry){kv_heads, kv_heads, 64, STYLE_LLAMA}, &steps);
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
