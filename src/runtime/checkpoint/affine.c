#include "runtime/checkpoint/affine.h"

#include <math.h>
#include <string.h>

#include "base/float16.h"
#include "base/size.h"

enum { LANES = 8 }; /* of independent sums, minima and maxima, so that the loops vectorize */

typedef struct {
    float low, high;
} range;

static range range_of(const float *values, size_t count) {
    float lows[LANES], highs[LANES];
    for (size_t j = 0; j < LANES; j++) lows[j] = highs[j] = values[j];
    for (size_t i = LANES; i < count; i += LANES)
        for (size_t j = 0; j < LANES; j++) {
            lows[j] = values[i + j] < lows[j] ? values[i + j] : lows[j];
            highs[j] = values[i + j] > highs[j] ? values[i + j] : highs[j];
        }
    range r = {lows[0], highs[0]};
    for (size_t j = 1; j < LANES; j++) {
        r.low = lows[j] < r.low ? lows[j] : r.low;
        r.high = highs[j] > r.high ? highs[j] : r.high;
    }
    return r;
}

static float top_code(size_t bits) { return (float)((1 << bits) - 1); }

/* The nearest code plus 2^23, whose low bits are that code. A NaN gives code 0. */
static float raised_code(float level, float top) {
    const float above = level > 0 ? level : 0;
    return (above < top ? above : top) + 0x1p23f;
}

static affine_factors write_codes(const float *values, size_t count, float top, affine_factors f,
                                  uint8_t *restrict codes) {
    for (size_t i = 0; i < count; i++) {
        const float nearest = raised_code((values[i] - f.bias) / f.scale, top);
        uint32_t word;
        memcpy(&word, &nearest, sizeof word);
        codes[i] = (uint8_t)word;
    }
    return f;
}

/* Code 0 stands for the end of the range that is farther from zero, and the step is stretched to put zero on the grid.
 */
static affine_factors mlx_factors(range r, float top) {
    const bool from_low = fabsf(r.low) > fabsf(r.high);
    const float size = fmaxf((r.high - r.low) / top, 1e-7f);
    const float edge = from_low ? r.low : r.high, step = from_low ? size : -size, steps = rintf(edge / step);
    return steps != 0 ? (affine_factors){edge / steps, edge} : (affine_factors){step, 0};
}

affine_factors affine_quantize(const float *values, size_t count, size_t bits, uint8_t *codes) {
    return write_codes(values, count, top_code(bits), mlx_factors(range_of(values, count), top_code(bits)), codes);
}

static float stored(float value, dtype type) {
    if (type == DTYPE_BF16) return bf16_to_f32(f32_to_bf16(value));
    return type == DTYPE_F16 ? f16_to_f32(f32_to_f16(value)) : value;
}

affine_factors affine_dithered(const float *values, const float *dither, size_t count, dtype type, uint8_t *codes) {
    const range r = range_of(values, count);
    /* Two steps to spare at each end, since rounding the factors moves the grid, and clamping would be biased. */
    const float top = top_code(8), scale = stored((r.high - r.low) / (top - 4), type);
    const float bias = stored(r.low - 2 * scale, type);
    float shaken[AFFINE_GROUP_MAX];
    for (size_t i = 0; i < count; i++) shaken[i] = values[i] + dither[i] * scale;
    return write_codes(shaken, count, top, (affine_factors){scale, bias}, codes);
}

/* ---- Searching ---- */

typedef struct {
    const float *values;
    size_t count;
    float top;
    dtype type;
    float shares[AFFINE_GROUP_MAX]; /* of the error; they sum to 1 */
} group;

/* A grid's error, and the grid that least squares fits to the same codes. */
typedef struct {
    affine_factors factors, refitted;
    float error;
} trial;

static float sum_lanes(const float lanes[LANES]) {
    float sum = 0;
    for (size_t j = 0; j < LANES; j++) sum += lanes[j];
    return sum;
}

/* The fit is a regression of the residuals on the codes, which keeps its sums small enough for float32. */
static trial try_grid(const group *g, affine_factors f) {
    const float inverse = 1 / f.scale, top = g->top, middle = top / 2;
    float codes[AFFINE_GROUP_MAX] = {0};
    for (size_t i = 0; i < g->count; i++) codes[i] = raised_code((g->values[i] - f.bias) * inverse, top);
    float c[LANES] = {0}, cc[LANES] = {0}, r[LANES] = {0}, cr[LANES] = {0}, rr[LANES] = {0};
    for (size_t i = 0; i < g->count; i += LANES)
#pragma GCC unroll 1 /* or GCC unrolls it first, and then vectorizes the outer loop, badly */
        for (size_t j = 0; j < LANES; j++) {
            const float code = codes[i + j] - 0x1p23f, centred = code - middle, share = g->shares[i + j];
            const float residual = g->values[i + j] - (f.scale * code + f.bias);
            c[j] += share * centred;
            cc[j] += share * centred * centred;
            r[j] += share * residual;
            cr[j] += share * centred * residual;
            rr[j] += share * residual * residual;
        }
    const float mean = sum_lanes(c), variance = sum_lanes(cc) - mean * mean, offset = sum_lanes(r);
    const float slope = variance > 1e-3f ? (sum_lanes(cr) - mean * offset) / variance : 0;
    const float scale = stored(f.scale + slope, g->type);
    return (trial){f, {scale, stored(f.bias + offset - (scale - f.scale) * (mean + middle), g->type)}, sum_lanes(rr)};
}

/* Keeps the better of `best` and a grid once it has been refitted. */
static void try_refitted(const group *g, affine_factors start, trial *best) {
    const trial t = try_grid(g, try_grid(g, start).refitted);
    if (t.error < best->error) *best = t;
}

affine_factors affine_search(const float *values, const float *importance, size_t count, size_t bits, dtype type,
                             uint8_t *codes) {
    /* Grids to start from, as the steps by which they fall short of each end of the range. */
    static const range insets[] = {{-0.3f, -0.3f}, {0.25f, 0.25f}, {0.55f, 0.55f}, {-0.2f, 0.5f},
                                   {0.5f, -0.2f},  {0.1f, 1},      {1, 0.1f}};
    group g = {.values = values, .count = count, .top = top_code(bits), .type = type};
    /* A short text leaves some channels quiet that others use, so each gets a share of the group's mean. */
    const float floor = 0.02f;
    float sum = 0;
    for (size_t i = 0; importance && i < count; i++) sum += importance[i];
    for (size_t i = 0; i < count; i++)
        g.shares[i] =
            importance && sum > 0 ? (importance[i] / sum + floor / (float)count) / (1 + floor) : 1 / (float)count;

    const range r = range_of(values, count);
    const affine_factors plain = mlx_factors(r, g.top);
    trial best = try_grid(&g, (affine_factors){stored(plain.scale, type), stored(plain.bias, type)});
    for (size_t i = 0; i < COUNT(insets); i++) {
        const float scale = (r.high - r.low) / (g.top + insets[i].low + insets[i].high);
        try_refitted(&g, (affine_factors){scale, r.low + insets[i].low * scale}, &best);
    }
    try_refitted(&g, best.refitted, &best);
    return write_codes(values, count, g.top, best.factors, codes);
}

void affine_pack(const uint8_t *codes, size_t count, size_t bits, uint8_t *out) {
    for (size_t first = 0; first < count; first += 8, out += bits) {
        uint64_t stream = 0;
        for (size_t i = 0; i < 8; i++) stream |= (uint64_t)codes[first + i] << i * bits;
        for (size_t i = 0; i < bits; i++) out[i] = (uint8_t)(stream >> 8 * i);
    }
}
