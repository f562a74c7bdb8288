#include "support/reference.h"

#include "base/float16.h"
#include "runtime/checkpoint/gguf_blocks.h"

#define FORMAT(name, count, ...)                                                                                       \
    &(const stored_format) { name, {__VA_ARGS__}, count }
#define K_QUANT(bits)                                                                                                  \
    { DTYPE_OTHER, bits, 0, WEIGHT_AFFINE }

const stored_format format_f32 = {"f32", {{DTYPE_F32, 0, 0, WEIGHT_FLOAT}}, 1};
const stored_format format_f16 = {"f16", {{DTYPE_F16, 0, 0, WEIGHT_FLOAT}}, 1};
const stored_format format_bf16 = {"bf16", {{DTYPE_BF16, 0, 0, WEIGHT_FLOAT}}, 1};
const stored_format format_4bit = {"4bit/64", {{DTYPE_BF16, 4, 64, WEIGHT_AFFINE}}, 1};
const stored_format format_8bit = {"8bit/64", {{DTYPE_BF16, 8, 64, WEIGHT_AFFINE}}, 1};

const stored_format *const all_formats[] = {
    &format_f32,
    &format_f16,
    &format_bf16,
    &format_4bit,
    &format_8bit,
    FORMAT("2bit/32", 1, {DTYPE_BF16, 2, 32, WEIGHT_AFFINE}),
    FORMAT("2bit/128", 1, {DTYPE_BF16, 2, 128, WEIGHT_AFFINE}),
    FORMAT("3bit/64", 1, {DTYPE_BF16, 3, 64, WEIGHT_AFFINE}),
    FORMAT("4bit/32", 1, {DTYPE_BF16, 4, 32, WEIGHT_AFFINE}),
    FORMAT("4bit/128", 1, {DTYPE_BF16, 4, 128, WEIGHT_AFFINE}),
    FORMAT("5bit/32", 1, {DTYPE_BF16, 5, 32, WEIGHT_AFFINE}),
    FORMAT("6bit/64", 1, {DTYPE_BF16, 6, 64, WEIGHT_AFFINE}),
    FORMAT("6bit/32", 1, {DTYPE_F16, 6, 32, WEIGHT_AFFINE}),
    FORMAT("8bit/32", 1, {DTYPE_BF16, 8, 32, WEIGHT_AFFINE}),
    FORMAT("8bit/128", 1, {DTYPE_BF16, 8, 128, WEIGHT_AFFINE}),
    FORMAT("4bit/64/f16", 1, {DTYPE_F16, 4, 64, WEIGHT_AFFINE}),
    FORMAT("8bit/64/f32", 1, {DTYPE_F32, 8, 64, WEIGHT_AFFINE}),
    FORMAT("4bit/128+3bit/32", 2, {DTYPE_BF16, 4, 128, WEIGHT_AFFINE}, {DTYPE_BF16, 3, 32, WEIGHT_AFFINE}),
    FORMAT("4bit/64+8bit/128+6bit/64/f16", 3, {DTYPE_BF16, 4, 64, WEIGHT_AFFINE}, {DTYPE_BF16, 8, 128, WEIGHT_AFFINE},
           {DTYPE_F16, 6, 64, WEIGHT_AFFINE}),
    FORMAT("bf16+4bit/64", 2, {DTYPE_BF16, 0, 0, WEIGHT_FLOAT}, {DTYPE_BF16, 4, 64, WEIGHT_AFFINE}),
    FORMAT("e2m1/16", 1, {DTYPE_F32, 4, 16, WEIGHT_E2M1}),
    FORMAT("e2m1/32", 1, {DTYPE_BF16, 4, 32, WEIGHT_E2M1}),
    FORMAT("e2m1/128", 1, {DTYPE_BF16, 4, 128, WEIGHT_E2M1}),
    FORMAT("e4m3/32", 1, {DTYPE_BF16, 8, 32, WEIGHT_E4M3}),
    FORMAT("e4m3/128", 1, {DTYPE_F32, 8, 128, WEIGHT_E4M3}),
    FORMAT("e2m1/16+e4m3/64", 2, {DTYPE_F32, 4, 16, WEIGHT_E2M1}, {DTYPE_F32, 8, 64, WEIGHT_E4M3}),
};
const size_t all_format_count = COUNT(all_formats);

const stored_format *const narrow_formats[] = {
    FORMAT("2bit/64", 1, {DTYPE_BF16, 2, 64, WEIGHT_AFFINE}),
    FORMAT("3bit/32", 1, {DTYPE_BF16, 3, 32, WEIGHT_AFFINE}),
    FORMAT("5bit/64", 1, {DTYPE_BF16, 5, 64, WEIGHT_AFFINE}),
    FORMAT("6bit/32", 1, {DTYPE_BF16, 6, 32, WEIGHT_AFFINE}),
    FORMAT("Q2_K", 1, K_QUANT(2)),
    FORMAT("Q3_K", 1, K_QUANT(3)),
    FORMAT("Q6_K", 1, K_QUANT(6)),
    FORMAT("Q2_K+Q3_K", 2, K_QUANT(2), K_QUANT(3)),
    FORMAT("Q4_K+Q6_K", 2, K_QUANT(4), K_QUANT(6)),
};
const size_t narrow_format_count = COUNT(narrow_formats);

/* ---- Making matrices ---- */

/* Truncates: any nearby value will do. */
static f16 f16_near(float value) {
    const uint32_t bits = f32_to_bits(value * 0x1p-112f);
    return (f16)((bits >> 16 & 0x8000) | (bits >> 13 & 0x7FFF));
}

static void put_float(const tensor *t, size_t index, float value) {
    unsigned char *to = (unsigned char *)t->data + index * dtype_bytes(t->type);
    if (t->type == DTYPE_F32)
        memcpy(to, &value, 4);
    else
        memcpy(to, &(uint16_t){t->type == DTYPE_BF16 ? f32_to_bf16(value) : f16_near(value)}, 2);
}

/* At an odd address, as in a file whose header has an odd length. */
static tensor new_tensor(rig *r, dtype type, size_t count) {
    return (tensor){.type = type, .data = rig_mapping(r, count * dtype_bytes(type) + 1) + 1};
}

/* What a code stands for, from the formats' definitions. */
static double code_value(weight_format format, unsigned code) {
    if (format == WEIGHT_AFFINE) return code;
    const unsigned fraction_bits = format == WEIGHT_E2M1 ? 1 : 3, sign = format == WEIGHT_E2M1 ? 8 : 128;
    const int exponent = (int)((code & (sign - 1)) >> fraction_bits), exponent_bias = format == WEIGHT_E2M1 ? 1 : 7;
    const double fraction = (double)(code % (1U << fraction_bits)) / (1U << fraction_bits);
    return (code & sign ? -1 : 1) *
           (exponent ? ldexp(1 + fraction, exponent - exponent_bias) : ldexp(fraction, 1 - exponent_bias));
}

/* Random bytes, but for the two f16 factors of each block, which bring its values within `spread`. */
static weight random_blocks(rig *r, size_t bits, size_t rows, size_t cols, float spread) {
    static const struct {
        size_t d_offset;
        float d_range, dmin_range;
    } types[] = {[2] = {80, 45, 30}, [3] = {108, 128, 0}, [4] = {0, 945, 126}, [6] = {208, 4096, 0}};
    const block_format *f = block_format_of(8 + (uint32_t)bits);
    const size_t bytes = rows * cols / f->values * f->bytes;
    const weight w = {.format = WEIGHT_AFFINE,
                      .rows = rows,
                      .cols = cols,
                      .bits = blocks_code_bits(f),
                      .values = new_tensor(r, DTYPE_U8, bytes),
                      .scales.block_cols = BLOCK_GROUP,
                      .blocks = f};
    unsigned char *data = (unsigned char *)w.values.data;
    for (size_t i = 0; i < bytes; i++) data[i] = (unsigned char)rig_word(r);
    for (size_t at = types[bits].d_offset; at < bytes; at += f->bytes) {
        const tensor factors = {.type = DTYPE_F16, .data = data + at};
        put_float(&factors, 0, spread * (1.5f + 0.5f * rig_uniform(r)) / types[bits].d_range);
        if (types[bits].dmin_range) put_float(&factors, 1, 1.5f * spread / types[bits].dmin_range);
    }
    return w;
}

static weight random_weight(rig *r, const stored_format *format, size_t part, size_t rows, size_t cols) {
    const float spread = 3 / sqrtf((float)cols);
    const dtype type = format->parts[part].type;
    const size_t bits = format->parts[part].bits, group = format->parts[part].group;
    if (type == DTYPE_OTHER) return random_blocks(r, bits, rows, cols, spread);
    weight w = {.format = format->parts[part].format, .rows = rows, .cols = cols, .bits = bits};
    if (!bits) {
        w.values = new_tensor(r, type, rows * cols);
        for (size_t i = 0; i < rows * cols; i++) put_float(&w.values, i, spread * rig_uniform(r));
        return w;
    }
    rig_require(r, cols % group == 0, "the groups do not divide the columns");
    const size_t words = rows * cols * bits / 32, groups = rows * cols / group;
    w.values = new_tensor(r, DTYPE_U32, words);
    w.scales = grid_of_groups(new_tensor(r, type, groups), cols, group);
    w.biases = new_tensor(r, type, groups);
    w.bias = w.format == WEIGHT_AFFINE ? BIAS_STORED : BIAS_NONE;
    unsigned char *bytes = (unsigned char *)w.values.data;
    for (size_t i = 0; i < words; i++) memcpy(bytes + 4 * i, &(uint32_t){rig_word(r)}, 4);
    for (size_t i = 0; w.format == WEIGHT_E4M3 && i < 4 * words; i++) bytes[i] -= (bytes[i] & 0x7F) == 0x7F; /* NaN */
    /* Random floating-point codes have the variance of values that are uniform within these. */
    const float range = w.format == WEIGHT_E2M1 ? 5 : 170;
    for (size_t i = 0; i < groups; i++) {
        const float edge = spread * (0.9f + 0.3f * rig_uniform(r)) * (rig_word(r) & 1 ? 1.0f : -1.0f);
        const float step = -edge * (1.9f + 0.1f * rig_uniform(r)) / (float)((1 << bits) - 1);
        put_float(&w.biases, i, w.bias ? edge : 0);
        put_float(&w.scales.values, i, w.bias ? step : edge / range);
    }
    return w;
}

/* As in checkpoints, each part is one stored tensor for all the experts, and the stack interleaves their rows. */
matrix *random_matrix(rig *r, const stored_format *format, matrix shape) {
    shape.count = size_max(shape.count, 1);
    const size_t shares = format->part_count, runs = shares > 1 ? shape.count : 1;
    weight *parts = rig_host(r, runs * shares, sizeof *parts);
    for (size_t i = 0; i < shares; i++) {
        const size_t rows = (shape.rows * (i + 1) / shares - shape.rows * i / shares) * shape.count;
        weight whole = random_weight(r, format, i, rows, shape.cols);
        whole.rows /= runs;
        for (size_t run = 0; run < runs; run++, whole.first_row += whole.rows) parts[run * shares + i] = whole;
    }
    matrix *m = rig_host(r, 1, sizeof *m);
    *m = shape;
    m->source = weight_stack_of(parts, runs * shares);
    return m;
}

static void copy_run(const tensor *t, size_t to, size_t from, size_t length) {
    const size_t bytes = length * dtype_bytes(t->type);
    memmove((unsigned char *)t->data + to * bytes, t->data + from * bytes, bytes);
}

void copy_matrix_row(matrix *m, size_t to, size_t from) {
    const weight *w = m->source.parts;
    copy_run(&w->values, to, from, weight_row_elements(w));
    if (!w->bits) return;
    copy_run(&w->scales.values, to, from, w->scales.across);
    copy_run(&w->biases, to, from, w->scales.across);
}

/* ---- The formulas ---- */

static double get_float(const tensor *t, size_t index) {
    float value;
    uint16_t half;
    if (t->type == DTYPE_F32) {
        memcpy(&value, t->data + 4 * index, 4);
        return value;
    }
    memcpy(&half, t->data + 2 * index, 2);
    return t->type == DTYPE_BF16 ? bf16_to_f32(half) : f16_to_f32(half);
}

void reference_row(const matrix *m, size_t row, double *out) {
    const weight *w = weight_stack_find(&m->source, &row);
    const size_t first = row * w->cols;
    if (w->blocks) { /* test_gguf.py holds this reader to the gguf package */
        float values[BLOCK_GROUP];
        for (size_t c = 0; c < w->cols; c++) {
            if (c % BLOCK_GROUP == 0) blocks_read_floats(w, row, c, BLOCK_GROUP, values);
            out[c] = values[c % BLOCK_GROUP];
        }
        return;
    }
    if (!w->bits) {
        for (size_t c = 0; c < w->cols; c++) out[c] = get_float(&w->values, first + c);
        return;
    }
    const size_t length = w->scales.block_cols;
    for (size_t start = 0; start < w->cols; start += length) {
        const size_t group = (first + start) / length;
        const double scale = get_float(&w->scales.values, group), bias = get_float(&w->biases, group);
        for (size_t c = start; c < start + length; c++) {
            const size_t bit = (first + c) * w->bits;
            const unsigned window = w->values.data[bit / 8] | w->values.data[(bit + w->bits - 1) / 8] << 8;
            out[c] = scale * code_value(w->format, window >> bit % 8 & ((1U << w->bits) - 1)) + bias;
        }
    }
}

/* The integer kernels round E2M1's scales to bfloat16, and quantize E4M3 again to 255 steps across a group. */
double weight_rounding(const rig *r, const matrix *m) {
    const bool float_codes = m->source.format == WEIGHT_E2M1 || m->source.format == WEIGHT_E4M3;
    return fmax(r->units.weight, float_codes ? 2 * r->units.table : 0);
}

estimate *estimates_of(rig *r, const float *values, size_t count) {
    estimate *x = rig_host(r, count, sizeof *x);
    for (size_t i = 0; i < count; i++) x[i].value = values[i];
    return x;
}

typedef struct {
    double peak, length;
} extent;

static extent extent_of(const double *x, size_t count) {
    double peak = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        if (fabs(x[i]) > peak) peak = fabs(x[i]);
        squares += x[i] * x[i];
    }
    return (extent){peak, sqrt(squares)};
}

static double dot(const double *a, const double *b, size_t count) {
    double sums[8] = {0}; /* apart, for speed */
    for (size_t i = 0; i < count; i += 8)
        for (size_t j = 0; j < 8; j++) sums[j] += a[i + j] * b[i + j];
    return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
}

/* The slope of either activation is at most 1.13. A device's fast tanh is good to about 2^-11 of 1. */
estimate reference_gate(const rig *r, activation kind, estimate g, estimate up) {
    const bool clamps = kind == ACTIVATION_CLAMPED_SWIGLU;
    const double x = clamps ? fmin(g.value, 7) : g.value;
    if (clamps) up.value = fmax(fmin(up.value, 7), -7) + 1;
    const double active = clamps                    ? x / (1 + exp(-1.702 * x))
                          : kind == ACTIVATION_SILU ? x / (1 + exp(-x))
                                                    : 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    const double slack = 1.13 * g.bound + 2 * r->units.output * fabs(x);
    return (estimate){active * up.value, slack * (fabs(up.value) + up.bound) + fabs(active) * up.bound};
}

estimate *reference_matmul(rig *r, const matrix *m, size_t expert, const estimate *x, size_t rows) {
    const size_t cols = m->cols, padded = round_up(cols, 8), width = matrix_width(m);
    double *values = rig_host(r, rows * padded, sizeof *values), *w = rig_host(r, padded, sizeof *w);
    double *carried = rig_host(r, rows, sizeof *carried); /* the root mean square of the inputs' own bounds */
    extent *inputs = rig_host(r, rows, sizeof *inputs);
    for (size_t t = 0; t < rows; t++) {
        for (size_t c = 0; c < cols; c++) {
            values[t * padded + c] = x[t * cols + c].value;
            carried[t] += x[t * cols + c].bound * x[t * cols + c].bound;
        }
        carried[t] = sqrt(carried[t] / (double)cols);
        inputs[t] = extent_of(values + t * padded, cols);
    }
    estimate *y = rig_host(r, rows * width, sizeof *y);
    for (size_t j = 0; j < m->rows; j++) {
        reference_row(m, expert * m->rows + j, w);
        const extent weights = extent_of(w, cols);
        for (size_t t = 0; t < rows; t++) {
            const double sum =
                dot(w, values + t * padded, padded) + (m->bias ? m->bias->host[expert * m->rows + j] : 0);
            const double operands = hypot(r->units.input * inputs[t].peak * weights.length,
                                          weight_rounding(r, m) * weights.peak * inputs[t].length);
            /* No partial sum exceeds the product of the lengths. */
            const double additions = 0x1p-24 * sqrt((double)cols) * weights.length * inputs[t].length;
            const estimate e = {sum, MARGIN * (operands + additions) + carried[t] * weights.length +
                                         2 * r->units.output * fabs(sum)};
            estimate *out = &y[t * width + j % width];
            *out = j < width ? e : reference_gate(r, m->gate, *out, e);
        }
    }
    return y;
}

void reference_norm(double *x, size_t count, const vector *norm, double epsilon) {
    const double length = extent_of(x, count).length, factor = 1 / sqrt(length * length / (double)count + epsilon);
    for (size_t i = 0; i < count; i++) x[i] *= factor * (norm ? norm->host[i] : 1);
}

size_t distinct_rows(size_t rows, size_t work_per_row) { return rows * work_per_row < 20000000 ? rows : 7; }

float *repeat_rows(rig *r, const float *values, size_t period, size_t rows, size_t cols) {
    float *all = rig_host(r, rows * cols, sizeof *all);
    for (size_t t = 0; t < rows; t++) memcpy(all + t * cols, values + t % period * cols, cols * sizeof *all);
    return all;
}
