/* The operations that only some families use (recurrent layers, per-layer inputs, clipping), against float64. */
#include <math.h>

#include "support/rig.h"

enum { TOKENS = 14, CHUNKS = 4, STATE_OFFSET = 5 };
#define EPSILON 1e-6f
/* Outputs are near 1, and the rule never enlarges an error in its state: a few hundred float32 roundings at most. */
static estimate as_output(const rig *r, double value) {
    return (estimate){value, 1e-4 + r->units.output * fabs(value)};
}

static double logistic(double x) { return 1 / (1 + exp(-x)); }

static double sum_of_squares(const double *x, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += x[i] * x[i];
    return sum;
}

typedef struct {
    gdn_shape d;
    size_t width, outputs;
    float *qkvz, *rates; /* [TOKENS, ...] */
} sequence;

static void reference_convolve(const sequence *s, size_t token, double *out) {
    const gdn_shape *d = &s->d;
    for (size_t c = 0; c < gdn_channels(d); c++) {
        double sum = 0;
        for (size_t back = 0; back < d->taps && back <= token; back++)
            sum += (double)s->qkvz[(token - back) * s->width + c] *
                   d->convolution->host[(d->taps - 1 - back) * gdn_channels(d) + c];
        out[c] = sum * logistic(sum);
    }
    for (double *x = out; x < out + 2 * d->key_heads * d->key_dim; x += d->key_dim) {
        const double length = sqrt(sum_of_squares(x, d->key_dim) + 1e-6);
        for (size_t i = 0; i < d->key_dim; i++) x[i] /= length;
    }
}

static void reference_step(const sequence *s, size_t token, size_t head, const double *qkv, double *state,
                           double *out) {
    const gdn_shape *d = &s->d;
    const size_t keys = d->key_heads * d->key_dim;
    const double *q = qkv + head * d->key_heads / d->value_heads * d->key_dim, *k = q + keys;
    const float *b = s->rates + token * 2 * d->value_heads + head;
    const double kept = exp(-d->decay->host[head] * log1p(exp((double)b[d->value_heads] + d->decay_bias->host[head])));
    for (size_t j = 0; j < d->value_dim; j++) {
        double *column = state + j * d->key_dim, change = qkv[2 * keys + head * d->value_dim + j];
        for (size_t i = 0; i < d->key_dim; i++) change -= k[i] * (column[i] *= kept);
        for (size_t i = 0; i < d->key_dim; i++) column[i] += k[i] * change * logistic(*b);
        for (size_t i = 0; i < d->key_dim; i++) out[j] += q[i] * column[i] / sqrt((double)d->key_dim);
    }
    const double size = sqrt(sum_of_squares(out, d->value_dim) / (double)d->value_dim + EPSILON);
    const float *z = s->qkvz + token * s->width + gdn_channels(d) + head * d->value_dim;
    for (size_t j = 0; j < d->value_dim; j++) out[j] *= d->out_norm->host[j] / size * z[j] * logistic(z[j]);
}

static const double *reference(rig *r, const sequence *s) {
    const gdn_shape *d = &s->d;
    const size_t floats = d->key_dim * d->value_dim;
    double *out = rig_host(r, TOKENS * s->outputs, sizeof *out), *qkv = rig_host(r, s->width, sizeof *qkv);
    double *states = rig_host(r, d->value_heads * floats, sizeof *states);
    for (size_t t = 0; t < TOKENS; t++) {
        reference_convolve(s, t, qkv);
        for (size_t h = 0; h < d->value_heads; h++)
            reference_step(s, t, h, qkv, states + h * floats, out + t * s->outputs + h * d->value_dim);
    }
    return out;
}

typedef struct {
    size_t count;
    span spans[2];
} chunk;

/* A sequence's passes. The state starts as NaN. The tentative rows come again, and must find the state as it was. */
static chunk *chunks_of(rig *r, size_t state_floats) {
    const chunk passes[CHUNKS] = {{1, {{.position = 0, .rows = 1}}},
                                  {2, {{.position = 1, .rows = 5}, {.position = 6, .rows = 4, .tentative = true}}},
                                  {1, {{.position = 6, .rows = 2}}},
                                  {1, {{.position = 8, .rows = TOKENS - 8}}}};
    chunk *chunks = memcpy(rig_host(r, CHUNKS, sizeof *chunks), passes, sizeof passes);
    float *state = rig_floats(r, NULL, STATE_OFFSET + state_floats);
    for (size_t i = 0; i < CHUNKS; i++) chunks[i].spans[0].recurrent_state = chunks[i].spans[1].recurrent_state = state;
    return chunks;
}

static void gdn_pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->gdn(be, op);
}

/* The spans follow each other in the sequence. */
static void check_pass(rig *r, const sequence *s, const double *want, span *spans, size_t count) {
    const size_t first = spans->position, rows = spans[count - 1].position + spans[count - 1].rows - first;
    const size_t rates = 2 * s->d.value_heads;
    gdn_op op = {.shape = &s->d,
                 .epsilon = EPSILON,
                 .qkvz = rig_activations(r, s->qkvz + first * s->width, rows * s->width),
                 .rates = rig_activations(r, s->rates + first * rates, rows * rates),
                 .out = rig_activations(r, NULL, rows * s->outputs)};
    rig_run(r, spans, count, gdn_pass, &op);
    const float *got = rig_read_activations(r, op.out, rows * s->outputs);
    tally t = {.what = "out"};
    for (size_t i = 0; i < rows * s->outputs; i++)
        tally_add(&t, first + i / s->outputs, i % s->outputs, got[i], as_output(r, want[first * s->outputs + i]));
    rig_judge(r, &t);
}

static void check_gdn(rig *r, size_t key_heads, size_t value_heads, size_t key_dim, size_t value_dim, size_t taps) {
    sequence s = {.d = {key_heads, value_heads, key_dim, value_dim, taps, .state_offset = STATE_OFFSET}};
    gdn_shape *d = &s.d;
    const backend_limits limits = {.rows = TOKENS,
                                   .spans = 2,
                                   .gdn_channels = gdn_channels(d),
                                   .gdn_heads = value_heads,
                                   .gdn_matrix = key_dim * value_dim};
    if (!rig_begin(r, limits, "delta %zu/%zu heads of %zu x %zu, %zu taps", key_heads, value_heads, key_dim, value_dim,
                   taps))
        return;
    d->convolution = rig_vector(r, taps * gdn_channels(d), 0, 1);
    d->decay = rig_vector(r, value_heads, 0.3f, 0.25f);
    d->decay_bias = rig_vector(r, value_heads, 0, 1);
    d->out_norm = rig_vector(r, value_dim, 1, 0.2f);
    s.outputs = value_heads * value_dim;
    s.width = gdn_channels(d) + s.outputs;
    s.qkvz = rig_values(r, TOKENS * s.width, 2);
    s.rates = rig_values(r, value_heads * 2 * TOKENS, 2);
    const double *want = reference(r, &s);

    chunk *chunks = chunks_of(r, gdn_state_floats(d));
    for (size_t i = 0; i < CHUNKS; i++) check_pass(r, &s, want, chunks[i].spans, chunks[i].count);
    rig_end(r);
}

static void short_conv_pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->short_conv(be, op);
}

/* `bcx` is the whole sequence's. */
static void check_conv_pass(rig *r, const short_conv_shape *d, const float *bcx, span *spans, size_t count) {
    const size_t first = spans->position, rows = spans[count - 1].position + spans[count - 1].rows - first,
                 width = d->width;
    short_conv_op op = {d, rig_activations(r, bcx + first * 3 * width, rows * 3 * width),
                        rig_activations(r, NULL, rows * width)};
    rig_run(r, spans, count, short_conv_pass, &op);
    const float *got = rig_read_activations(r, op.out, rows * width);
    tally t = {.what = "out"};
    for (size_t token = first; token < first + rows; token++)
        for (size_t c = 0; c < width; c++) {
            double sum = d->bias ? d->bias->host[c] : 0;
            for (size_t back = 0; back < d->taps && back <= token; back++) {
                const float *b = bcx + (token - back) * 3 * width + c;
                sum += (double)b[0] * b[2 * width] * d->convolution->host[(d->taps - 1 - back) * width + c];
            }
            tally_add(&t, token, c, *got++, as_output(r, sum * bcx[(token * 3 + 1) * width + c]));
        }
    rig_judge(r, &t);
}

static void check_short_conv(rig *r, size_t width, size_t taps) {
    if (!rig_begin(r, (backend_limits){.rows = TOKENS, .spans = 2}, "short convolution of %zu, %zu taps", width, taps))
        return;
    const short_conv_shape d = {width, taps, rig_vector(r, taps * width, 0, 1),
                                taps % 2 ? NULL : rig_vector(r, width, 0, 1), STATE_OFFSET};
    const float *bcx = rig_values(r, width * 3 * TOKENS, 2);
    chunk *chunks = chunks_of(r, (taps - 1) * width);
    for (size_t i = 0; i < CHUNKS; i++) check_conv_pass(r, &d, bcx, chunks[i].spans, chunks[i].count);
    rig_end(r);
}

static void layer_input_pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->layer_input(be, op);
}

static void check_layer_input(rig *r, size_t width, activation gate) {
    enum { ROWS = 3, LAYERS = 2 };
    if (!rig_begin(r, (backend_limits){.rows = ROWS}, "layer_input of %zu", width)) return;
    const size_t stride = LAYERS * width;
    const float *x = rig_values(r, ROWS * width, 3), *projected = rig_values(r, ROWS * stride, 2);
    const float *looked_up = rig_values(r, ROWS * stride, 1);
    layer_input_op op = {ROWS,
                         width,
                         stride,
                         0.1f,
                         gate,
                         rig_vector(r, width, 1, 0.2f),
                         rig_activations(r, projected, ROWS * stride),
                         rig_floats(r, looked_up, ROWS * stride),
                         rig_activations(r, x, ROWS * width)};
    rig_run(r, &(span){.rows = ROWS}, 1, layer_input_pass, &op);
    const float *got = rig_read_activations(r, op.x, ROWS * width);
    tally t = {.what = "x"};
    for (size_t row = 0; row < ROWS; row++, projected += stride, looked_up += stride) {
        double mean = 0;
        for (size_t i = 0; i < width; i++) mean += (double)projected[i] * projected[i] / (double)width;
        for (size_t i = 0; i < width; i++) {
            const double g = x[row * width + i], gelu = (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g))) / 2;
            const double input = projected[i] / sqrt(mean + op.epsilon) * op.norm->host[i] + looked_up[i];
            const double want = g * (gate == ACTIVATION_SILU ? logistic(g) : gelu) * input / sqrt(2);
            tally_add(&t, row, i, got[row * width + i], as_output(r, want));
        }
    }
    rig_judge(r, &t);
    rig_end(r);
}

static void clip_pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->clip(be, op);
}

static void check_clip(rig *r, activation gate) {
    const size_t rows = 3, width = 21, stride = 30;
    if (!rig_begin(r, (backend_limits){.rows = rows}, "clip%s", gate ? " and gate" : "")) return;
    const float *x = rig_values(r, rows * width, 2), *y = rig_values(r, rows * stride, 2);
    clip_op op = {
        rows, width, -0.5f, 1, gate, rig_activations(r, x, rows * width), rig_activations(r, y, rows * stride), stride};
    rig_run(r, &(span){.rows = rows}, 1, clip_pass, &op);
    const float *got = rig_read_activations(r, op.y, rows * stride);
    tally t = {.what = "y"};
    for (size_t i = 0; i < rows * stride; i++) {
        const size_t row = i / stride, col = i % stride;
        const double gain = gate ? y[i] * logistic(y[i]) : 1;
        const double want = col < width ? fminf(fmaxf(x[row * width + col], op.low), op.high) * gain : y[i];
        tally_add(&t, row, col, got[i], as_output(r, want));
    }
    rig_judge(r, &t);
    rig_end(r);
}

static void cases(rig *r) {
    check_gdn(r, 1, 1, 8, 7, 1);
    check_gdn(r, 2, 6, 24, 85, 4);
    check_gdn(r, 1, 2, 128, 128, 4); /* Qwen3.5's heads */
    check_gdn(r, 1, 1, 200, 20, 2);
    check_short_conv(r, 8, 2);
    check_short_conv(r, 520, 3);
    check_short_conv(r, 257, 4);
    check_layer_input(r, 9, ACTIVATION_SILU);
    check_layer_input(r, 256, ACTIVATION_GELU_TANH);
    check_clip(r, ACTIVATION_NONE);
    check_clip(r, ACTIVATION_SILU);
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
