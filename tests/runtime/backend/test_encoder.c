/* An encoder's operations, and the GEMM on 16-bit integers, against their formulas in float64. */
#include <stdlib.h>

#include "runtime/backend/encoder.h"
#include "support/reference.h"

static estimate as_float(double value) { return (estimate){value, 0x1p-17 * (1 + fabs(value))}; }

static estimate as_activation(const rig *r, double value) {
    return (estimate){value, as_float(value).bound + r->units.output * fabs(value)};
}

static double activation_of(activation kind, double x) {
    switch (kind) {
    case ACTIVATION_NONE: return x;
    case ACTIVATION_SILU: return x / (1 + exp(-x));
    case ACTIVATION_GELU_TANH: return 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ACTIVATION_GELU: return 0.5 * x * (1 + erf(x / sqrt(2)));
    case ACTIVATION_RELU: return fmax(x, 0);
    case ACTIVATION_TANH: return tanh(x);
    case ACTIVATION_CLAMPED_SWIGLU: break;
    }
    return NAN;
}

#define PASS(operation)                                                                                                \
    static void operation##_pass(backend *be, const batch *work, void *op) {                                           \
        (void)work;                                                                                                    \
        be->ops->encoder->operation(be, op);                                                                           \
    }
PASS(add_embeddings)
PASS(layer_norm)
PASS(activate)
PASS(attention)
PASS(pool_rows)
PASS(dense)

static void check_embeddings(rig *r, size_t hidden, int32_t padding_id) {
    enum { ROWS = 3 + 70 + 5, POSITIONS = 72, SEGMENTS = 3 };
    if (!rig_begin(r, (backend_limits){.rows = ROWS, .spans = 3, .hidden = hidden}, "embeddings hidden=%zu padding=%d",
                   hidden, padding_id))
        return;
    int32_t tokens[70];
    for (size_t i = 0; i < COUNT(tokens); i++) tokens[i] = (int32_t)(rig_word(r) % 9);
    span spans[] = {{.tokens = tokens + 9, .rows = 3, .segment = 2, .second_segment = 2},
                    {.tokens = tokens, .rows = 70, .second_segment = 33},
                    {.tokens = tokens + 1, .rows = 5, .segment = 1}};
    matrix *table = random_matrix(r, &format_bf16, (matrix){.rows = POSITIONS, .cols = hidden, .uses = USE_LOOKUP});
    rig_load(r, table);
    const float *x = rig_values(r, ROWS * hidden, 1);
    add_embeddings_op op = {hidden, table, padding_id, rig_vector(r, SEGMENTS * hidden, 0, 1),
                            rig_floats(r, x, ROWS * hidden)};
    rig_run(r, spans, COUNT(spans), add_embeddings_pass, &op);

    const float *got = rig_read_floats(r, op.residual, ROWS * hidden);
    double *position = rig_host(r, hidden, sizeof *position);
    tally t = {.what = "residual"};
    for (const span *s = spans; s < spans + COUNT(spans); s++)
        for (size_t i = 0, next = (size_t)padding_id + 1; i < s->rows; i++) {
            const size_t row = s->first_row + i, id = s->segment + (s->second_segment && i >= s->second_segment);
            const float *segment = op.segments->host + size_min(id, SEGMENTS - 1) * hidden;
            reference_row(table, s->tokens[i] == padding_id ? (size_t)padding_id : next++, position);
            for (size_t c = 0; c < hidden; c++)
                tally_add(&t, row, c, got[row * hidden + c], as_float(position[c] + segment[c] + x[row * hidden + c]));
        }
    rig_judge(r, &t);
    rig_end(r);
}

typedef struct {
    bool adds, biased, in_place, has_out;
} norm_case;

static void check_layer_norm(rig *r, size_t rows, size_t hidden, norm_case c) {
    if (!rig_begin(r, (backend_limits){.rows = rows, .hidden = hidden}, "layer_norm [%zu, %zu] %d%d%d%d", rows, hidden,
                   c.adds, c.biased, c.in_place, c.has_out))
        return;
    const size_t count = rows * hidden;
    float *x = rig_values(r, count, 1), *branch = rig_values(r, count, 1);
    for (size_t i = 0; i < count; i++) x[i] += (float)(i / hidden % 4); /* a mean that matters */
    layer_norm_op op = {.rows = rows,
                        .hidden = hidden,
                        .epsilon = 1e-2f,
                        .weight = rig_vector(r, hidden, 1, 0.5f),
                        .bias = c.biased ? rig_vector(r, hidden, 0, 1) : NULL,
                        .in_place = c.in_place,
                        .residual = rig_floats(r, x, count),
                        .branch = c.adds ? rig_activations(r, branch, count) : NULL,
                        .out = c.has_out ? rig_activations(r, NULL, count) : NULL};
    rig_run(r, &(span){.rows = rows}, 1, layer_norm_pass, &op);

    const float *residual = rig_read_floats(r, op.residual, count);
    const float *out = c.has_out ? rig_read_activations(r, op.out, count) : NULL;
    double *sum = rig_host(r, hidden, sizeof *sum);
    tally kept = {.what = "residual"}, normed = {.what = "out"};
    for (size_t row = 0, at = 0; row < rows; row++, at += hidden) {
        double mean = 0, variance = 0;
        for (size_t i = 0; i < hidden; i++)
            mean += (sum[i] = x[at + i] + (c.adds ? (double)branch[at + i] : 0)) / (double)hidden;
        for (size_t i = 0; i < hidden; i++) variance += (sum[i] - mean) * (sum[i] - mean) / (double)hidden;
        for (size_t i = 0; i < hidden; i++) {
            const double want =
                (sum[i] - mean) / sqrt(variance + op.epsilon) * op.weight->host[i] + (c.biased ? op.bias->host[i] : 0);
            tally_add(&kept, row, i, residual[at + i], as_float(c.in_place ? want : sum[i]));
            if (out) tally_add(&normed, row, i, out[at + i], as_activation(r, want));
        }
    }
    rig_judge(r, &kept);
    if (out) rig_judge(r, &normed);
    rig_end(r);
}

static void check_activate(rig *r, size_t width, activation kind, bool gated) {
    enum { ROWS = 9 };
    if (!rig_begin(r, (backend_limits){.rows = ROWS}, "activate width=%zu kind=%d gated=%d", width, kind, gated))
        return;
    const size_t cols = gated ? 2 * width : width;
    float *x = rig_values(r, ROWS * cols, 4);
    x[0] = 0x1p20f, x[1] = -0x1p20f, x[2] = 0;
    activate_op op = {
        ROWS, width, kind, gated, rig_activations(r, x, ROWS * cols), rig_activations(r, NULL, ROWS * width)};
    rig_run(r, &(span){.rows = ROWS}, 1, activate_pass, &op);
    const float *y = rig_read_activations(r, op.y, ROWS * width);
    tally t = {.what = "y"};
    for (size_t row = 0; row < ROWS; row++, x += cols)
        for (size_t i = 0; i < width; i++)
            tally_add(&t, row, i, y[row * width + i],
                      as_activation(r, activation_of(kind, x[i]) * (gated ? x[width + i] : 1)));
    rig_judge(r, &t);
    rig_end(r);
}

/* ---- Attention ---- */

static double rotated(const encoder_attention_op *op, const float *x, size_t position, size_t i) {
    if (!op->rotations) return x[i];
    const size_t half = op->head_dim / 2;
    const float *cosine = op->rotations->host + position * op->head_dim + (i < half ? i : i - half);
    return (double)x[i] * cosine[0] + (i < half ? -(double)x[i + half] : x[i - half]) * cosine[half];
}

/* `qkv` is the head's query in the span's first row. A score is off by the roundings of its terms, and changes its
 * weight by as large a share. */
static void reference_attention(const rig *r, const encoder_attention_op *op, const float *qkv, size_t rows,
                                size_t head, size_t row, estimate *out) {
    const size_t dim = op->head_dim, width = op->heads * dim;
    const long reach = (long)op->bias_reach;
    const double unit = r->cuda ? r->units.cache : 0x1p-20;
    double mass = 0;
    for (size_t i = 0; i < dim; i++) out[i] = (estimate){0};
    for (size_t key = 0; key < rows; key++) {
        const long offset = (long)key - (long)row, held = offset < -reach ? -reach : offset > reach ? reach : offset;
        if (op->radius && (size_t)labs(offset) > op->radius) continue;
        double score = op->bias ? op->bias->host[(long)head * (2 * reach + 1) + reach + held] : 0, squares = 0;
        for (size_t i = 0; i < dim; i++) {
            const double term = op->scale * rotated(op, qkv + 3 * row * width, row, i) *
                                rotated(op, qkv + (3 * key + 1) * width, key, i);
            score += term;
            squares += term * term;
        }
        const double share = exp(score), slack = share * unit * (1 + MARGIN * sqrt(2 * squares));
        mass += share;
        for (size_t i = 0; i < dim; i++) {
            out[i].value += share * qkv[(3 * key + 2) * width + i];
            out[i].bound += 4 * slack * slack; /* a value is within 2 of the weighted mean */
        }
    }
    for (size_t i = 0; i < dim; i++) {
        const estimate exact = as_activation(r, out[i].value / mass);
        out[i] = (estimate){exact.value, exact.bound + sqrt(out[i].bound) / mass};
    }
}

static void check_attention(rig *r, encoder_attention_op op, bool rope, size_t longest) {
    span spans[] = {{.rows = 1}, {.rows = 33}, {.rows = longest}, {.rows = 64}, {.rows = 24}};
    const size_t dim = op.head_dim, width = op.heads * dim, rows = 122 + longest;
    if (!rig_begin(r, (backend_limits){.rows = rows, .spans = COUNT(spans), .encoder_head_dim = dim},
                   "attention heads=%zu dim=%zu radius=%zu reach=%zu rope=%d longest=%zu", op.heads, dim, op.radius,
                   op.bias_reach, rope, longest))
        return;
    const float *qkv = rig_values(r, rows * 3 * width, 1);
    op.scale = 4 / sqrtf((float)dim);
    op.rotations = rope ? rig_vector(r, longest * dim, 0, 1) : NULL;
    op.bias = op.bias_reach ? rig_vector(r, op.heads * (2 * op.bias_reach + 1), 0, 2) : NULL;
    op.qkv = rig_activations(r, qkv, rows * 3 * width);
    op.out = rig_activations(r, NULL, rows * width);
    rig_run(r, spans, COUNT(spans), attention_pass, &op);

    const float *out = rig_read_activations(r, op.out, rows * width);
    tally t = {.what = "out"};
    for (const span *s = spans; s < spans + COUNT(spans); s++)
        for (size_t i = 0; i < s->rows; i++) {
            const size_t row = s->first_row + i, head = i % op.heads;
            estimate want[ENCODER_HEAD_DIM_MAX] = {0};
            reference_attention(r, &op, qkv + s->first_row * 3 * width + head * dim, s->rows, head, i, want);
            for (size_t c = 0; c < dim; c++)
                tally_add(&t, row, head * dim + c, out[row * width + head * dim + c], want[c]);
        }
    rig_judge(r, &t);
    rig_end(r);
}

/* ---- Pooling and heads ---- */

static void check_pooling(rig *r, size_t hidden, row_reduction reduction) {
    enum { ROWS = 1 + 40 + 7, OUTPUTS = 5 };
    if (!rig_begin(r, (backend_limits){.rows = ROWS, .spans = 3, .hidden = hidden}, "pool hidden=%zu reduction=%d",
                   hidden, reduction))
        return;
    static const uint32_t firsts[] = {0, 3, 39};
    span spans[] = {{.rows = 1, .outputs = 1, .output_rows = firsts},
                    {.rows = 40, .outputs = 3, .output_rows = firsts},
                    {.rows = 7, .outputs = 1, .output_rows = firsts + 1}};
    const float *x = rig_values(r, ROWS * hidden, 1);
    pool_rows_op op = {hidden, reduction, rig_floats(r, x, ROWS * hidden), rig_floats(r, NULL, OUTPUTS * hidden)};
    rig_run(r, spans, COUNT(spans), pool_rows_pass, &op);

    const float *got = rig_read_floats(r, op.out, OUTPUTS * hidden);
    tally t = {.what = "out"};
    for (const span *s = spans; s < spans + COUNT(spans); s++)
        for (size_t output = 0; output < s->outputs; output++, got += hidden)
            for (size_t c = 0; c < hidden; c++) {
                const size_t first = s->first_row + s->output_rows[output], end = s->first_row + s->rows;
                double want[] = {[REDUCE_FIRST] = x[first * hidden + c], [REDUCE_MEAN] = 0, [REDUCE_MAX] = -INFINITY};
                for (size_t row = first; row < end; row++) {
                    want[REDUCE_MEAN] += x[row * hidden + c] / (double)(end - first);
                    want[REDUCE_MAX] = fmax(want[REDUCE_MAX], x[row * hidden + c]);
                }
                tally_add(&t, first, c, got[c], as_float(want[reduction]));
            }
    rig_judge(r, &t);
    rig_end(r);
}

static void check_dense(rig *r, size_t cols, size_t width, activation kind, bool biased) {
    enum { ROWS = 11, SPARE = 3 };
    if (!rig_begin(r, (backend_limits){.rows = ROWS}, "dense [%zu, %zu] kind=%d bias=%d", width, cols, kind, biased))
        return;
    const size_t stride = width + SPARE;
    const float *x = rig_values(r, ROWS * cols, 1), *before = rig_values(r, ROWS * stride, 1);
    dense_op op = {.rows = ROWS,
                   .cols = cols,
                   .width = width,
                   .w = rig_vector(r, width * cols, 0, 3 / sqrtf((float)cols)),
                   .bias = biased ? rig_vector(r, width, 0, 1) : NULL,
                   .kind = kind,
                   .x = rig_floats(r, x, ROWS * cols),
                   .y = rig_floats(r, before, ROWS * stride),
                   .y_stride = stride};
    rig_run(r, &(span){.rows = ROWS}, 1, dense_pass, &op);
    const float *y = rig_read_floats(r, op.y, ROWS * stride);
    tally t = {.what = "y"};
    for (size_t row = 0; row < ROWS; row++)
        for (size_t i = 0; i < stride; i++) {
            double sum = biased && i < width ? op.bias->host[i] : 0;
            for (size_t c = 0; c < cols && i < width; c++) sum += (double)x[row * cols + c] * op.w->host[i * cols + c];
            tally_add(&t, row, i, y[row * stride + i],
                      as_float(i < width ? activation_of(kind, sum) : before[row * stride + i]));
        }
    rig_judge(r, &t);
    rig_end(r);
}

/* ---- A matrix that may be rounded ---- */

static void linear_pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->linear(be, op);
}

/* Each value of either operand is within half a step, which is its row's length over 32767. Row 0 of x is a row of the
 * matrix, which gives the largest sum that there can be; row 1 is zeros, and row 2 has one huge value. */
static void check_rounded_linear(rig *r, size_t rows, size_t outputs, size_t cols) {
    const backend_limits limits = {
        .rows = rows, .widest_input = cols, .widest_output = outputs, .encoder_head_dim = 32};
    if (!rig_begin(r, limits, "linear [%zu, %zu] rows=%zu", outputs, cols, rows)) return;
    matrix *w = random_matrix(r, &format_bf16, (matrix){.rows = outputs, .cols = cols, .uses = USE_LINEAR});
    w->may_round = true;
    rig_load(r, w);
    float *x = rig_values(r, rows * cols, 1);
    double *weights = rig_host(r, cols, sizeof *weights);
    reference_row(w, 0, weights);
    for (size_t c = 0; c < cols; c++) x[c] = (float)weights[c];
    if (rows > 2) memset(x + cols, 0, cols * sizeof *x), x[2 * cols + 5] = -4096;
    linear_op op = {w, rows, rig_activations(r, x, rows * cols), rig_activations(r, NULL, rows * outputs), false};
    rig_run(r, &(span){.rows = rows}, 1, linear_pass, &op);

    const float *y = rig_read_activations(r, op.y, rows * outputs);
    tally t = {.what = "y"};
    for (size_t i = 0; i < outputs; i++) {
        reference_row(w, i, weights);
        for (size_t row = 0; row < rows; row++) {
            double sum = 0, xs = 0, ws = 0;
            for (size_t c = 0; c < cols; c++) {
                sum += x[row * cols + c] * weights[c];
                xs += (double)x[row * cols + c] * x[row * cols + c];
                ws += weights[c] * weights[c];
            }
            const double rounded = MARGIN * sqrt(2 * xs * ws) * 0.5 / 32767;
            tally_add(&t, row, i, y[row * outputs + i], (estimate){sum, as_activation(r, sum).bound + rounded});
        }
    }
    rig_judge(r, &t);
    rig_end(r);
}

static void cases(rig *r) {
    check_embeddings(r, 72, NO_PADDING_ID);
    check_embeddings(r, 768, 1);
    check_layer_norm(r, 9, 384, (norm_case){.adds = true, .biased = true, .in_place = true, .has_out = true});
    check_layer_norm(r, 17, 72, (norm_case){.adds = true, .has_out = true});
    check_layer_norm(r, 3, 1024, (norm_case){.biased = true, .has_out = true});
    check_layer_norm(r, 1, 264, (norm_case){.in_place = true});
    for (activation kind = ACTIVATION_SILU; kind <= ACTIVATION_TANH; kind++) {
        if (kind == ACTIVATION_CLAMPED_SWIGLU) continue; /* only experts take it */
        check_activate(r, 72, kind, true);
        check_activate(r, 2056, kind, false);
    }
    check_attention(r, (encoder_attention_op){.heads = 3, .head_dim = 32}, false, 130);
    check_attention(r, (encoder_attention_op){.heads = 2, .head_dim = 8, .bias_reach = 20}, false, 400);
    check_attention(r, (encoder_attention_op){.heads = 2, .head_dim = 64, .radius = 64}, true, 450);
    check_attention(r, (encoder_attention_op){.heads = 1, .head_dim = 48, .radius = 3, .bias_reach = 2}, true, 65);
    check_attention(r, (encoder_attention_op){.heads = 2, .head_dim = 128}, true, 70);
    check_attention(r, (encoder_attention_op){.heads = 3, .head_dim = 72}, true, 90); /* Qwen3.5's tower */
    for (row_reduction reduction = REDUCE_FIRST; reduction <= REDUCE_MAX; reduction++) check_pooling(r, 264, reduction);
    check_dense(r, 384, 1, ACTIVATION_NONE, true);
    check_dense(r, 72, 41, ACTIVATION_TANH, true);
    check_dense(r, 64, 64, ACTIVATION_GELU, false);
    check_rounded_linear(r, 1, 400, 32);
    check_rounded_linear(r, 79, 72, 384);
    check_rounded_linear(r, 27, 32, 4096);
    check_rounded_linear(r, 7, 32, 72);
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
