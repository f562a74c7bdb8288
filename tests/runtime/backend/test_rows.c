/* The embedding and the fused residual add and RMSNorm, against their formulas in float64; device memory; and moving
 * rows. */
#include "support/reference.h"

static const float EPSILON = 1e-2f; /* large enough that leaving it out shows */

/* A few float32 operations and a sum of squares, on values of up to about `size`. */
static estimate in_float32(double value, double size) { return (estimate){value, 0x1p-18 * (fabs(value) + size)}; }

static estimate as_activation(const rig *r, double value) {
    return (estimate){value, in_float32(value, 4).bound + r->units.output * fabs(value)};
}

static void widen(double *to, const float *from, size_t count) {
    for (size_t i = 0; i < count; i++) to[i] = from[i];
}

/* ---- embed ---- */

static void embed_pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->embed(be, op);
}

static void compare_embeddings(rig *r, const embed_op *op, const int32_t *tokens, size_t rows) {
    const size_t hidden = op->table->cols;
    const float *got = rig_read_floats(r, op->residual, rows * hidden);
    double *want = rig_host(r, hidden, sizeof *want);
    tally t = {.what = "residual"};
    for (size_t row = 0; row < rows; row++) {
        reference_row(op->table, (size_t)tokens[row], want);
        double peak = 0;
        for (size_t i = 0; i < hidden; i++) peak = fmax(peak, fabs(want[i]) * op->scale);
        for (size_t i = 0; i < hidden; i++) {
            estimate e = in_float32(want[i] * op->scale, peak);
            e.bound += 2 * weight_rounding(r, op->table) * peak;
            tally_add(&t, row, i, got[row * hidden + i], e);
        }
    }
    rig_judge(r, &t);
}

/* `soft_embedding` holds the first `given` rows; the rest stand for zeros. */
static void compare_soft_embedding(rig *r, const embed_op *op, const float *soft_embedding, size_t given, size_t rows) {
    const size_t hidden = op->table->cols;
    const float *got = rig_read_activations(r, op->self_conditioning, rows * hidden);
    double *want = rig_host(r, hidden, sizeof *want);
    tally t = {.what = "soft embedding"};
    for (size_t row = 0; row < rows; row++) {
        for (size_t i = 0; i < hidden; i++) want[i] = row < given ? soft_embedding[row * hidden + i] : 0;
        reference_norm(want, hidden, op->self_conditioning_norm, EPSILON);
        for (size_t i = 0; i < hidden; i++) tally_add(&t, row, i, got[row * hidden + i], as_activation(r, want[i]));
    }
    rig_judge(r, &t);
}

static void check_embed(rig *r, const stored_format *format, size_t hidden, unsigned uses) {
    enum { VOCABULARY = 333, GIVEN = 33, CANVAS_ROWS = GIVEN + 5, ROWS = CANVAS_ROWS + 71 };
    const bool denoises = uses & USE_SOFT_EMBEDDING;
    const backend_limits limits = {
        .rows = ROWS, .spans = 4, .canvas_length = denoises ? 256 : 0, .hidden = hidden, .vocabulary = VOCABULARY};
    if (!rig_begin(r, limits, "embed %s hidden=%zu uses=%u", format->name, hidden, uses)) return;
    matrix *table = random_matrix(r, format, (matrix){.rows = VOCABULARY, .cols = hidden, .uses = uses});
    rig_load(r, table);
    int32_t tokens[ROWS] = {0, VOCABULARY - 1};
    for (size_t i = 2; i < ROWS; i++) tokens[i] = (int32_t)(rig_word(r) % VOCABULARY);
    const float *soft_embedding = rig_values(r, GIVEN * hidden, 0.3f);
    const span_role role = denoises ? ROLE_DENOISE : ROLE_CONTEXT;
    span spans[] = {
        {.role = role, .tokens = tokens, .rows = GIVEN},
        {.role = role, .tokens = tokens + GIVEN, .rows = CANVAS_ROWS - GIVEN},
        {.tokens = tokens + CANVAS_ROWS, .rows = 70},
        {.tokens = tokens + ROWS - 1, .rows = 1},
    };
    embed_op op = {.table = table, .scale = 7.5f, .epsilon = EPSILON, .residual = rig_floats(r, NULL, ROWS * hidden)};
    if (denoises) {
        spans[0].soft_embedding_in = rig_floats(r, soft_embedding, GIVEN * hidden);
        op.self_conditioning_norm = rig_vector(r, hidden, 1, 0.5f);
        op.self_conditioning = rig_activations(r, NULL, CANVAS_ROWS * hidden);
    }
    rig_run(r, spans, COUNT(spans), embed_pass, &op);
    compare_embeddings(r, &op, tokens, ROWS);
    if (denoises) compare_soft_embedding(r, &op, soft_embedding, GIVEN, CANVAS_ROWS);
    rig_end(r);
}

/* ---- residual ---- */

enum { BRANCH = 1, BRANCH_NORM = 2, EXPERTS = 4, EXPERTS_NORM = 8, SUM_NORM = 16, SCALAR = 32, NORMALIZE = 64 };

typedef struct {
    const char *name;
    unsigned parts;
    size_t readers;
} residual_form;

static void residual_pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->residual(be, op);
}

/* Updates x [hidden] from one row's branch and expert outputs. `scratch` is [2, hidden]. */
static void reference_residual(const residual_op *op, span_role role, const float *branch, const float *experts,
                               double *x, double *scratch) {
    const size_t hidden = op->hidden;
    double *sum = scratch, *mixture = scratch + hidden;
    memset(scratch, 0, 2 * hidden * sizeof *scratch);
    if (op->branch) widen(sum, branch, hidden);
    if (op->branch_norm) reference_norm(sum, hidden, op->branch_norm, EPSILON);
    for (size_t i = 0; op->experts && i < op->experts_per_row * hidden; i++) mixture[i % hidden] += experts[i];
    if (op->experts_norm) reference_norm(mixture, hidden, op->experts_norm, EPSILON);
    for (size_t i = 0; i < hidden; i++) sum[i] += mixture[i];
    if (op->sum_norm) reference_norm(sum, hidden, op->sum_norm, EPSILON);
    for (size_t i = 0; i < hidden; i++) x[i] = (x[i] + sum[i]) * op->scalar[role];
    if (op->normalize) reference_norm(x, hidden, NULL, EPSILON);
}

/* The batch has 3 more rows than the operation, and they must stay as they are. */
static void check_residual(rig *r, const residual_form *form, size_t rows, size_t hidden) {
    const size_t per_row = rows % 2 ? 8 : 3, canvas_rows = rows / 2, all = rows + 3;
    const backend_limits limits = {.rows = all, .spans = 2, .canvas_length = canvas_rows ? 256 : 0, .hidden = hidden};
    if (!rig_begin(r, limits, "residual %s rows=%zu hidden=%zu", form->name, rows, hidden)) return;
    const float *before = rig_values(r, all * hidden, 0.5f), *branch = rig_values(r, rows * hidden, 0.3f);
    const float *experts = rig_values(r, rows * per_row * hidden, 0.2f);
    residual_op op = {.rows = rows,
                      .hidden = hidden,
                      .epsilon = EPSILON,
                      .residual = rig_floats(r, before, all * hidden),
                      .scalar = {form->parts & SCALAR ? 0.7f : 1, form->parts & SCALAR ? 1.3f : 1},
                      .normalize = form->parts & NORMALIZE};
    if (form->parts & BRANCH) op.branch = rig_activations(r, branch, rows * hidden);
    if (form->parts & EXPERTS) op.experts = rig_activations(r, experts, rows * per_row * hidden);
    if (form->parts & EXPERTS) op.experts_per_row = per_row;
    if (form->parts & BRANCH_NORM) op.branch_norm = rig_vector(r, hidden, 1, 0.5f);
    if (form->parts & EXPERTS_NORM) op.experts_norm = rig_vector(r, hidden, 1, 0.5f);
    if (form->parts & SUM_NORM) op.sum_norm = rig_vector(r, hidden, 1, 0.5f);
    for (size_t i = 0; i < form->readers; i++) {
        op.readers[i].norm = rig_vector(r, hidden, 1, 0.5f);
        op.readers[i].out = rig_activations(r, NULL, rows * hidden);
    }
    span spans[] = {{.role = ROLE_DENOISE, .rows = canvas_rows}, {.rows = all - canvas_rows}};
    rig_run(r, spans + !canvas_rows, canvas_rows ? 2 : 1, residual_pass, &op);

    const float *after = rig_read_floats(r, op.residual, all * hidden);
    double *x = rig_host(r, all * hidden, sizeof *x), *scratch = rig_host(r, 2 * hidden, sizeof *scratch);
    widen(x, before, all * hidden);
    for (size_t row = 0; row < rows; row++)
        reference_residual(&op, row < canvas_rows ? ROLE_DENOISE : ROLE_CONTEXT, branch + row * hidden,
                           experts + row * per_row * hidden, x + row * hidden, scratch);
    tally t = {.what = "residual"};
    for (size_t i = 0; i < all * hidden; i++) tally_add(&t, i / hidden, i % hidden, after[i], in_float32(x[i], 2));
    rig_judge(r, &t);

    for (size_t reader = 0; reader < form->readers; reader++) {
        const float *out = rig_read_activations(r, op.readers[reader].out, rows * hidden);
        t = (tally){.what = "a reader"};
        for (size_t row = 0; row < rows; row++) {
            memcpy(scratch, x + row * hidden, hidden * sizeof *x);
            reference_norm(scratch, hidden, op.readers[reader].norm, EPSILON);
            for (size_t i = 0; i < hidden; i++)
                tally_add(&t, row, i, out[row * hidden + i], as_activation(r, scratch[i]));
        }
        rig_judge(r, &t);
    }
    rig_end(r);
}

/* ---- memory ---- */

static void check_memory(rig *r, size_t count) {
    if (!rig_begin(r, (backend_limits){.rows = 1}, "allocate and copy %zu floats", count)) return;
    const float *values = rig_values(r, count, 1);
    float *fresh = r->be->ops->allocate(r->be, 2 * count * sizeof *fresh);
    rig_require(r, fresh && (uintptr_t)fresh % 256 == 0, "no memory, or it is not aligned");
    gesso_error err;
    if (r->be->ops->copy(r->be, fresh + count, rig_floats(r, values, count), count * sizeof *fresh, &err) != GESSO_OK)
        rig_fail(r, "%s", err.message);
    const float *got = rig_read_floats(r, fresh, 2 * count);
    tally t = {.what = "zeros, then the copy"};
    for (size_t i = 0; i < 2 * count; i++)
        tally_add(&t, i / count, i % count, got[i], (estimate){i < count ? 0 : values[i - count], 0});
    rig_judge(r, &t);
    r->be->ops->release(r->be, fresh);
    rig_end(r);
}

/* ---- keep_outputs ---- */

typedef struct {
    float *rows;
    size_t width;
} kept_rows;

static void keep_pass(backend *be, const batch *work, void *context) {
    (void)work;
    const kept_rows *k = context;
    be->ops->keep_outputs(be, k->rows, k->width * sizeof *k->rows);
}

/* The outputs are rows 1 to 99, which move by one place, then rows 170 and 172, and then row 200. */
static void check_keep_outputs(rig *r, size_t width) {
    enum { ROWS = 201, OUTPUTS = 102 };
    if (!rig_begin(r, (backend_limits){.rows = ROWS, .spans = 4, .hidden = 8}, "keep_outputs width=%zu", width)) return;
    span spans[] = {
        {.rows = 100, .outputs = 99},
        {.rows = 70},
        {.rows = 10, .outputs = 2, .output_rows = (const uint32_t[]){0, 2}},
        {.rows = 21, .outputs = 1},
    };
    const float *given = rig_values(r, ROWS * width, 1);
    kept_rows k = {rig_floats(r, given, ROWS * width), width};
    rig_run(r, spans, COUNT(spans), keep_pass, &k);
    const float *got = rig_read_floats(r, k.rows, OUTPUTS * width);
    tally t = {.what = "rows"};
    for (size_t output = 0; output < OUTPUTS; output++) {
        const size_t row = output < 99 ? output + 1 : (const size_t[]){170, 172, 200}[output - 99];
        for (size_t i = 0; i < width; i++)
            tally_add(&t, output, i, got[output * width + i], (estimate){given[row * width + i], 0});
    }
    rig_judge(r, &t);
    rig_end(r);
}

static void cases(rig *r) {
    check_keep_outputs(r, 36);
    check_keep_outputs(r, 2816);
    check_memory(r, 3);
    check_memory(r, 600000);
    static const unsigned uses[] = {USE_LOOKUP, USE_LOOKUP | USE_HEAD, USE_LOOKUP | USE_HEAD | USE_SOFT_EMBEDDING};
    for (size_t u = 0; u < COUNT(uses); u++) {
        for (size_t i = 0; i < all_format_count; i++)
            if (all_formats[i]->part_count == 1) check_embed(r, all_formats[i], 256, uses[u]);
        for (size_t i = 0; r->cuda && i < narrow_format_count; i++) check_embed(r, narrow_formats[i], 256, uses[u]);
        check_embed(r, &format_bf16, 72, uses[u]);
        check_embed(r, &format_8bit, 2816, uses[u]);
    }
    static const residual_form forms[] = {
        {"first norm", 0, 1},
        {"plain sum", BRANCH, 1},
        {"self-conditioning", BRANCH | NORMALIZE, 0},
        {"after attention", BRANCH | BRANCH_NORM, 3},
        {"after a dense MLP", BRANCH | SUM_NORM | SCALAR, 2},
        {"plain experts", BRANCH | EXPERTS, 1},
        {"everything", BRANCH | BRANCH_NORM | EXPERTS | EXPERTS_NORM | SUM_NORM | SCALAR | NORMALIZE, 3},
    };
    static const size_t shapes[][2] = {{1, 1024}, {9, 72}, {300, 128}, {17, 2816}, {2, 8192}};
    for (size_t f = 0; f < COUNT(forms); f++)
        for (size_t i = 0; i < COUNT(shapes); i++) check_residual(r, &forms[f], shapes[i][0], shapes[i][1]);
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
