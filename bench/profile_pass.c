/* Times one pass of a synthetic model on a GPU, by operation, each against its ceiling.
 *
 *     profile_pass CONFIG.json [prompt=1024] [rows=CANVAS] [batch=1] [experts=0] [prefill=0] [sm80=0] [peaked=0]
 * [int8=0]
 *
 * The pass is a denoising step, an autoregressive step, or with prefill=1 the prompt. Each kind of operation is timed
 * by running the model's own pass with all other kinds left out, so its weights are as cold as in a real pass. The
 * ceiling of arithmetic is bfloat16's, which INT8 may pass. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/size.h"
#include "runtime/engine/placement.h"
#include "runtime/model/forward.h"
#include "runtime/sample/random.h"

/* An H100's or H200's bfloat16 matrix rate, and the share of the memory's peak that a copy reaches on both. */
static const double FLOP_PER_MS = 786e9, COPY_SHARE = 0.9;
enum { RUNS = 9, BATCH_MAX = 16 };
static bool peaked;

typedef enum { ROWS, PROJECTIONS, SLIDING, FULL, DELTA, MLP, EXPERTS, HEAD, EVERYTHING, KINDS } kind;
static const char *const kind_names[KINDS] = {"embedding and norms",    "attention projections", "sliding attention",
                                              "full attention",         "recurrent layers",      "dense MLP",
                                              "experts and shared MLP", "head, soft embedding",  "the whole pass"};

/* A backend that passes on one kind of operation, and adds up what that kind must do. */
typedef struct {
    backend base;
    const model *m;
    const batch *work;
    kind wanted;
    double touched_share; /* of the experts */
    double bytes, flop;
} sieve;

static backend *passes(backend *be, kind k, double bytes, double flop) {
    sieve *s = (sieve *)be;
    if (s->wanted != k && s->wanted != EVERYTHING) return NULL;
    s->bytes += bytes;
    s->flop += flop;
    return s->m->be;
}

static double weight_bytes(const backend *be, const matrix *w) {
    const model *m = ((const sieve *)be)->m;
    return (double)m->be->ops->matrix_bytes(m->be, &m->limits, w);
}

static double matmul_flop(const matrix *w, size_t rows) { return 2.0 * (double)(rows * w->rows * w->cols); }

static void sift_embed(backend *be, const embed_op *op) {
    if ((be = passes(be, ROWS, 0, 0))) be->ops->embed(be, op);
}

static void sift_residual(backend *be, const residual_op *op) {
    const size_t value_bytes = 2 * sizeof(float) + (2 + op->experts_per_row) * be->activation_bytes;
    if ((be = passes(be, ROWS, (double)(op->rows * op->hidden * value_bytes), 0))) be->ops->residual(be, op);
}

static bool is_mixer(const program_step *s) {
    return s->kind == STEP_ATTENTION || s->kind == STEP_GDN || s->kind == STEP_SHORT_CONV;
}

static void sift_linear(backend *be, const linear_op *op) {
    const model *m = ((sieve *)be)->m;
    kind k = MLP;
    for (size_t i = 0; i < m->text.step_count; i++) {
        const program_step *s = m->text.steps[i];
        if (is_mixer(s) && s->in[0]->w == op->w) k = PROJECTIONS;
        if (s->kind == STEP_LINEAR && s->w == op->w && is_mixer(s->in[0])) k = PROJECTIONS;
    }
    if ((be = passes(be, k, weight_bytes(be, op->w), matmul_flop(op->w, op->rows)))) be->ops->linear(be, op);
}

static void sift_attention(backend *be, const attention_op *op) {
    const batch *work = ((sieve *)be)->work;
    const attention_shape *a = op->shape;
    size_t keys = 0, pairs = 0;
    for (const span *s = work->spans; op->out && s < work->spans + work->count; s++) {
        keys += s->position + s->rows - span_first_key(s, 0, a->window);
        for (size_t row = 0; row < s->rows; row++) pairs += span_end_key(s, row) - span_first_key(s, row, a->window);
    }
    const double bytes = 4.0 * (double)(keys * a->kv_heads * a->head_dim),
                 flop = 4.0 * (double)(pairs * a->heads * a->head_dim);
    if ((be = passes(be, a->window ? SLIDING : FULL, bytes, flop))) be->ops->attention(be, op);
}

static void sift_layer_input(backend *be, const layer_input_op *op) {
    if ((be = passes(be, ROWS, 0, 0))) be->ops->layer_input(be, op);
}

static void sift_gdn(backend *be, const gdn_op *op) {
    const batch *work = ((sieve *)be)->work;
    const double floats = (double)gdn_state_floats(op->shape);
    if ((be = passes(be, DELTA, 8 * floats * (double)work->count, 7 * floats * (double)work->rows)))
        be->ops->gdn(be, op);
}

static void sift_short_conv(backend *be, const short_conv_op *op) {
    const double values = (double)(((sieve *)be)->work->rows * op->shape->width);
    if ((be = passes(be, DELTA, 8 * values, 0))) be->ops->short_conv(be, op);
}

static void sift_moe(backend *be, const moe_op *op) {
    const size_t pairs = op->rows * op->per_row;
    double bytes = (weight_bytes(be, op->gate_up) + weight_bytes(be, op->down)) * ((sieve *)be)->touched_share;
    double flop = matmul_flop(op->gate_up, pairs) + matmul_flop(op->down, pairs);
    if (op->shared_down.w) {
        bytes += weight_bytes(be, op->shared_gate_up.w) + weight_bytes(be, op->shared_down.w);
        flop += matmul_flop(op->shared_gate_up.w, op->rows) + matmul_flop(op->shared_down.w, op->rows);
    }
    if ((be = passes(be, EXPERTS, bytes, flop))) be->ops->moe(be, op);
}

static void sift_keep_outputs(backend *be, void *rows, size_t row_bytes) {
    if ((be = passes(be, ROWS, 0, 0))) be->ops->keep_outputs(be, rows, row_bytes);
}

static void sift_head(backend *be, const head_op *op) {
    const batch *work = ((sieve *)be)->work;
    const bool mixes = work->spans->soft_embedding_out && !peaked; /* a sparse sum is little work */
    const double matmuls = mixes ? 2 : 1;
    const double table_bytes = mixes ? 2.0 * (double)(op->w->rows * op->w->cols) : 0;
    /* Where the head has a bfloat16 copy for the soft embedding, its bytes already count both. */
    const double held = weight_bytes(be, op->w), bytes = held > table_bytes ? held : held + table_bytes;
    if ((be = passes(be, HEAD, bytes, matmuls * matmul_flop(op->w, work->outputs)))) be->ops->head(be, op);
}

static void sifted_pass(backend *be, const batch *work, void *context) {
    (void)be;
    sieve *s = context;
    s->work = work;
    s->bytes = s->flop = 0;
    forward_pass(&s->base, work, (void *)s->m);
}

static gesso_error err;

static void must(gesso_status status) {
    if (status == GESSO_OK) return;
    fprintf(stderr, "profile_pass: %s\n", err.message);
    exit(EXIT_FAILURE);
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_ms(sieve *s, batch *work) {
    backend *be = s->m->be;
    double times[RUNS];
    for (int run = -2; run < RUNS; run++) {
        forward_prepare(work);
        const double start = clock_ms();
        must(be->ops->run(be, work, sifted_pass, s, &err));
        must(be->ops->download(be, &(char){0}, s->m->text.workspace, 1, &err)); /* waits for the soft embedding */
        if (run >= 0) times[run] = clock_ms() - start;
    }
    qsort(times, RUNS, sizeof *times, by_value);
    return times[RUNS / 2];
}

static void report(const model *m, batch *work) {
    static const backend_ops sifting = {.embed = sift_embed,
                                        .residual = sift_residual,
                                        .linear = sift_linear,
                                        .attention = sift_attention,
                                        .moe = sift_moe,
                                        .keep_outputs = sift_keep_outputs,
                                        .head = sift_head,
                                        .layer_input = sift_layer_input,
                                        .gdn = sift_gdn,
                                        .short_conv = sift_short_conv};
    static sieve sieves[KINDS]; /* apart, because a backend tells its CUDA graphs apart by their context */
    const double bytes_per_ms = COPY_SHARE * m->be->ops->describe(m->be).bandwidth / 1e3;
    size_t expert_layers = 0;
    for (size_t i = 0; i + !work->spans->outputs < m->text.layer_count; i++)
        expert_layers += program_find(&m->text, i, STEP_MOE) != NULL;
    printf("%-24s %8s %8s %8s  %s\n", "operation", "ms", "GB", "TFLOP", "share of its ceiling");
    for (kind k = 0; k < KINDS; k++) {
        sieve *s = &sieves[k];
        *s = (sieve){.base = *m->be, .m = m, .wanted = k};
        s->base.ops = &sifting;
        must(model_forward(m, work, &err)); /* leaves real activations behind for the operations that run alone */
        const double ms = median_ms(s, work);
        const double touched = (double)work->experts_touched / (double)size_max(expert_layers, 1);
        s->touched_share = m->limits.experts ? touched / (double)m->limits.experts : 0;
        work->replayable = false;
        must(m->be->ops->run(m->be, work, sifted_pass, s, &err)); /* counts again, now with that share */
        const double memory_ms = s->bytes / bytes_per_ms, arithmetic_ms = s->flop / FLOP_PER_MS;
        if (s->bytes == 0) continue;
        printf("%-24s %8.3f %8.2f %8.2f  %3.0f%% of %s", kind_names[k], ms, s->bytes / 1e9, s->flop / 1e12,
               100 * fmax(memory_ms, arithmetic_ms) / ms, memory_ms > arithmetic_ms ? "memory" : "arithmetic");
        printf(touched > 0 ? " (%.1f experts a layer)\n" : "\n", touched);
    }
}

/* Kernels may be faster on NaNs, and routers are stuck on them. */
static void check_finite(const model *m, batch *work) {
    span *s = work->spans;
    if (!s->outputs) return;
    if (!(s->choices = calloc(s->outputs, sizeof *s->choices))) must(error_no_memory(&err));
    must(model_forward(m, work, &err));
    for (size_t i = 0; i < s->outputs; i++)
        if (!isfinite(s->choices[i].entropy)) must(error_set(&err, GESSO_FAULT, "the logits are not finite"));
    free(s->choices);
    s->choices = NULL;
}

static size_t setting(char **argv, const char *name, size_t fallback) {
    for (const size_t length = strlen(name); *argv; argv++)
        if (strncmp(*argv, name, length) == 0 && (*argv)[length] == '=') return strtoul(*argv + length + 1, NULL, 10);
    return fallback;
}

static span place_span(placement *p, kv_sequence *pages, span s) {
    must(kv_cache_prepare(&p->pages, pages, s.position, s.rows, &err));
    kv_cache_attach(pages, &s);
    return s;
}

int main(int argc, char **argv) {
    if (argc < 2)
        must(error_set(&err, GESSO_INVALID, "name a config.json; the top of profile_pass.c lists the settings"));
    const size_t prompt = setting(argv, "prompt", 1024), requests = size_min(setting(argv, "batch", 1), BATCH_MAX);
    peaked = setting(argv, "peaked", 0);
    const gesso_model_options options =
        GESSO_MODEL_OPTIONS(.path = argv[1], .synthetic = true, .device = "cuda",
                            .experts_touched = setting(argv, "experts", 0), .peaked = peaked,
                            .activations = setting(argv, "int8", 0) ? GESSO_ACTIVATIONS_INT8 : GESSO_ACTIVATIONS_BF16,
                            .kernels = setting(argv, "sm80", 0) ? "sm80" : NULL);
    static model *m;
    static placement p;
    must(model_describe(&options, &m, &err));
    must(place_model_whole(m, &options, &p, &err));
    must(model_load(m, p.be, &p.limits, &err));

    const size_t rows =
        m->kind == GESSO_MODEL_DIFFUSION ? size_min(setting(argv, "rows", m->canvas_length), m->canvas_length) : 1;
    static kv_sequence pages[BATCH_MAX];
    static span spans[BATCH_MAX];
    for (size_t i = 0; i < requests; i++) {
        int32_t *tokens = calloc(prompt + rows, sizeof *tokens);
        if (!tokens) must(error_no_memory(&err));
        random_integers(random_seed(i), m->vocabulary, prompt + rows, tokens);
        for (size_t first = 0; first < prompt; first += p.chunk_rows) {
            kv_cache_trim(&p.pages, &pages[i], first);
            const span chunk = {
                .tokens = tokens + first, .rows = size_min(p.chunk_rows, prompt - first), .position = first};
            spans[i] = place_span(&p, &pages[i], chunk);
            must(model_forward(m, &(batch){.spans = &spans[i], .count = 1}, &err));
        }
        if (setting(argv, "prefill", 0)) break;
        float *soft_embedding = model_self_conditions(m) ? p.be->ops->allocate(p.be, p.soft_embedding_bytes) : NULL;
        spans[i] = place_span(&p, &pages[i],
                              (span){.mask = m->kind == GESSO_MODEL_DIFFUSION ? MASK_BIDIRECTIONAL : MASK_CAUSAL,
                                     .role = m->kind == GESSO_MODEL_DIFFUSION ? ROLE_DENOISE : ROLE_CONTEXT,
                                     .tokens = tokens + prompt,
                                     .rows = rows,
                                     .position = prompt,
                                     .outputs = rows,
                                     .sampling.divisor = 0.6f,
                                     .soft_embedding_in = soft_embedding,
                                     .soft_embedding_out = soft_embedding});
    }
    printf("%s, %s kernels, synthetic weights of %s\n", p.be->name, p.be->kernels, argv[1]);
    batch work = {.spans = spans, .count = setting(argv, "prefill", 0) ? 1 : requests};
    check_finite(m, &work);
    report(m, &work);
    return 0;
}
