/* Row-wise SIMD kernels: activations, the soft cap, softmax, KV cache dequantization and the gated delta rule. */
#pragma once

#include <math.h>

#include "base/size.h"
#include "runtime/backend/cpu/kernels.h"

/* e^x to about two units in the last place; NaN stays NaN. Below e^-60 it gives 0, because multiplying smaller values
 * gives subnormals, which some CPUs handle a hundred times more slowly. */
INLINE floats exponential(floats x) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    const floats bounded = choose(x > 88.0f, splat(88), x);
    const floats shifted = multiply_add(bounded, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
    /* r = x - n ln 2, with ln 2 in two parts so that the first product is exact */
    const floats r = multiply_add(n, splat(-0x1.7f7d1cp-20f), multiply_add(n, splat(-0x1.62e4p-1f), bounded));
    static const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    floats series = splat(1.0f / 720);
    UNROLL for (size_t i = 0; i < COUNT(taylor); i++) series = multiply_add(series, r, splat(taylor[i]));
    return choose(x < -60.0f, splat(0), series * (floats)(((uints)shifted + 127) << 23));
}

/* Both are x * sigmoid(t): SiLU with t = x, and GELU with t = 2 sqrt(2 / pi) (x + 0.044715 x^3). */
INLINE float linear_part(activation kind) { return kind == ACTIVATION_SILU ? 1 : 1.59576912f; }
INLINE float cubic_part(activation kind) { return kind == ACTIVATION_SILU ? 0 : 1.59576912f * 0.044715f; }

KERNEL void clamped_gate(float *sums, size_t rows) {
    const floats limit = splat(SWIGLU_LIMIT);
    for (float *row = sums; row < sums + rows * PANEL; row += PANEL)
        for (size_t i = 0; i < PANEL / 2; i += LANES) {
            const floats g = load(row + i), u = load(row + PANEL / 2 + i), x = choose(g > limit, limit, g);
            const floats held = choose(u > limit, limit, choose(u < -limit, -limit, u));
            store(row + i, x / (1.0f + exponential(x * -SWIGLU_SLOPE)) * (held + 1.0f));
        }
}

KERNEL void gate(float *sums, size_t rows, activation kind) {
    if (kind == ACTIVATION_CLAMPED_SWIGLU) {
        clamped_gate(sums, rows);
        return;
    }
    const float linear = linear_part(kind), cubic = cubic_part(kind);
    for (float *row = sums; row < sums + rows * PANEL; row += PANEL)
        for (size_t i = 0; i < PANEL / 2; i += LANES) {
            const floats x = load(row + i), t = x * multiply_add(x * cubic, x, splat(linear));
            store(row + i, x / (1.0f + exponential(-t)) * load(row + PANEL / 2 + i));
        }
}

KERNEL void activate(const float *from, size_t count, activation kind, float *values, float *slopes) {
    const float linear = linear_part(kind), cubic = cubic_part(kind);
    for (size_t i = 0; i < count; i += LANES) {
        const floats x = load_some(from + i, count - i, 0), square = x * x * cubic;
        const floats s = 1.0f / (1.0f + exponential(-x * (square + linear)));
        store_some(values + i, count - i, x * s);
        store_some(slopes + i, count - i, s + x * s * (1.0f - s) * (3.0f * square + linear));
    }
}

/* x times the normal distribution's CDF, whose tail is by Abramowitz and Stegun's 7.1.26, to within 1e-7. */
INLINE floats exact_gelu(floats x) {
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    const floats size = larger(-x, x), t = 1.0f / multiply_add(size, splat(0.3275911f * (float)M_SQRT1_2), splat(1));
    floats series = splat(1.061405429f / 2);
    UNROLL for (size_t i = 0; i < COUNT(terms); i++) series = multiply_add(series, t, splat(terms[i] / 2));
    return larger(splat(0), x) - size * t * series * exponential(x * x * -0.5f);
}

INLINE floats activation_of(activation kind, floats x) {
    switch (kind) {
    case ACTIVATION_NONE: return x;
    case ACTIVATION_GELU: return exact_gelu(x);
    case ACTIVATION_RELU: return larger(splat(0), x);
    case ACTIVATION_TANH: return 2.0f / (1.0f + exponential(x * -2.0f)) - 1.0f;
    default: return x / (1.0f + exponential(-x * multiply_add(x * cubic_part(kind), x, splat(linear_part(kind)))));
    }
}

KERNEL void apply(activation kind, const float *x, const float *factors, size_t count, float *y) {
    size_t i = 0;
    /* The common case gets a loop with no branch, whose long chains the CPU can overlap. */
    for (; kind == ACTIVATION_GELU && !factors && i + PANEL <= count; i += PANEL) {
        floats values[PANEL / LANES];
        UNROLL for (size_t v = 0; v < PANEL / LANES; v++) values[v] = exact_gelu(load(x + i + v * LANES));
        memcpy(y + i, values, sizeof values);
    }
    for (; i < count; i += LANES) {
        const floats value = activation_of(kind, load_some(x + i, count - i, 0));
        store_some(y + i, count - i, factors ? value * load_some(factors + i, count - i, 0) : value);
    }
}

KERNEL void cap_values(float *x, size_t count, float cap) {
    for (size_t i = 0; i < count; i += LANES) {
        const floats e = exponential(load_some(x + i, count - i, 0) * (2 / cap));
        store_some(x + i, count - i, (e - 1.0f) / (e + 1.0f) * cap);
    }
}

KERNEL void divide(float *x, size_t count, float divisor) {
    for (size_t i = 0; i < count; i += LANES) store_some(x + i, count - i, load_some(x + i, count - i, 0) / divisor);
}

enum { SCAN = 4 * LANES };

/* Each lane's maximum over SCAN values. It is separate from the running maximum, to shorten the dependency chain. */
INLINE floats largest_of_scan(const float *x) {
    floats top = splat(-INFINITY);
    UNROLL for (size_t i = 0; i < SCAN; i += LANES) top = larger(load(x + i), top);
    return top;
}

KERNEL float largest(const float *x, size_t count) {
    floats top = splat(-INFINITY);
    size_t i = 0;
    for (; i + SCAN <= count; i += SCAN) top = larger(largest_of_scan(x + i), top);
    for (; i < count; i += LANES) top = larger(load_some(x + i, count - i, -INFINITY), top);
    return lane_max(top);
}

KERNEL size_t find_at_least(const float *x, size_t count, float bar, uint16_t *places) {
    size_t found = 0;
    for (size_t i = 0; i < count; i += LANES) {
        if (i % SCAN == 0)
            while (i + SCAN <= count && !lanes_reaching(largest_of_scan(x + i), bar)) i += SCAN;
        const unsigned lanes = i < count ? lanes_reaching(load_some(x + i, count - i, NAN), bar) : 0;
        for (unsigned left = lanes; left; left &= left - 1) places[found++] = (uint16_t)(i + __builtin_ctz(left));
    }
    return found;
}

KERNEL softmax_sums exponentiate(float *z, size_t count, float top, bool keep) {
    enum { RUN = 256 }; /* in one long float32 sum, the top's 1 would swallow the whole tail */
    softmax_sums sums = {0};
    for (size_t first = 0; first < count; first += RUN) {
        floats mass = splat(0), moment = splat(0);
        for (size_t i = first; i < size_min(first + RUN, count); i += LANES) {
            const floats d = load_some(z + i, count - i, -0x1p127f) - top, e = exponential(d);
            mass += e;
            moment = multiply_add(e, larger(d, splat(-0x1p127f)), moment); /* a masked token adds 0, not NaN */
            if (keep) store_some(z + i, count - i, e);
        }
        sums.mass += lane_sum(mass);
        sums.moment += lane_sum(moment);
    }
    return sums;
}

KERNEL void narrow(const float *x, size_t count, uint16_t *out) {
    const float most = 65504;
    for (size_t i = 0; i < count; i += LANES) {
        const floats v = load_some(x + i, count - i, 0);
        store_f16(out + i, choose(v > most, splat(most), choose(v < -most, splat(-most), v)));
    }
}

INLINE floats expand(uints codes, floats scale, floats bias) {
    return multiply_add(__builtin_convertvector((ints)codes, floats), scale, bias);
}

KERNEL void expand_keys(const code_lines *from, float *out) {
    const code_lines c = *from;
    for (size_t place = 0; place < PANEL; place += LANES) {
        const floats scale = load_f16(c.scales + place), bias = load_f16(c.biases + place);
        for (size_t line = 0; c.bits == 8 && line < c.lines; line++)
            store(out + line * PANEL + place, expand(load_bytes(c.codes + line * PANEL + place), scale, bias));
        for (size_t line = 0; c.bits == 4 && line < c.lines; line += 2) {
            const uints pairs = load_bytes(c.codes + line / 2 * PANEL + place);
            store(out + line * PANEL + place, expand(pairs & 15, scale, bias));
            store(out + (line + 1) * PANEL + place, expand(pairs >> 4, scale, bias));
        }
    }
}

KERNEL void expand_values(const code_lines *from, float *out) {
    const code_lines c = *from;
    float scales[PAGE_TOKENS], biases[PAGE_TOKENS];
    for (size_t line = 0; line < PAGE_TOKENS; line += LANES) {
        store(scales + line, load_f16(c.scales + line));
        store(biases + line, load_f16(c.biases + line));
    }
    for (size_t line = 0; line < PAGE_TOKENS; line++, out += PANEL) {
        const floats scale = splat(scales[line]), bias = splat(biases[line]);
        for (size_t place = 0; c.bits == 8 && place < PANEL; place += LANES)
            store(out + place, expand(load_bytes(c.codes + line * PANEL + place), scale, bias));
        for (size_t place = 0; c.bits == 4 && place < PANEL / 2; place += LANES) {
            const uints pairs = load_bytes(c.codes + line * PANEL / 2 + place);
            store(out + place, expand(pairs & 15, scale, bias));
            store(out + place + PANEL / 2, expand(pairs >> 4, scale, bias));
        }
    }
}

enum { DELTA_VECTORS = 4 }; /* independent accumulators, to hide the latency of each */

/* The state's columns are independent, so a strip of `count` is read twice while it is in the first-level cache. */
INLINE void delta_strip(const delta_step s, size_t first, size_t vectors, size_t count) {
    floats change[DELTA_VECTORS] = {0}, out[DELTA_VECTORS] = {0};
    for (size_t i = 0; i < s.key_dim; i++) {
        const float *line = s.state + i * s.value_dim + first;
        UNROLL for (size_t j = 0; j < vectors; j++) {
            change[j] = multiply_add(load_some(line + j * LANES, count - j * LANES, 0), splat(s.k[i]), change[j]);
        }
    }
    UNROLL for (size_t j = 0; j < vectors; j++) {
        change[j] = (load_some(s.v + first + j * LANES, count - j * LANES, 0) - change[j] * s.kept) * s.rate;
    }
    for (size_t i = 0; i < s.key_dim; i++) {
        float *line = s.state + i * s.value_dim + first;
        const floats k = splat(s.k[i]), q = splat(s.q[i]);
        UNROLL for (size_t j = 0; j < vectors; j++) {
            const floats now = multiply_add(change[j], k, load_some(line + j * LANES, count - j * LANES, 0) * s.kept);
            store_some(line + j * LANES, count - j * LANES, now);
            out[j] = multiply_add(now, q, out[j]);
        }
    }
    UNROLL for (size_t j = 0; j < vectors; j++) store_some(s.out + first + j * LANES, count - j * LANES, out[j]);
}

KERNEL void delta_rule(const delta_step *step) {
    enum { STRIP = DELTA_VECTORS * LANES };
    size_t first = 0;
    for (; first + STRIP <= step->value_dim; first += STRIP) delta_strip(*step, first, DELTA_VECTORS, STRIP);
    for (; first < step->value_dim; first += LANES) delta_strip(*step, first, 1, step->value_dim - first);
}

#define ROW_KERNELS                                                                                                    \
    {                                                                                                                  \
        .gate = gate, .activate = activate, .apply = apply, .cap = cap_values, .divide = divide, .largest = largest,   \
        .find_at_least = find_at_least, .exponentiate = exponentiate, .narrow = narrow, .expand_keys = expand_keys,    \
        .expand_values = expand_values, .delta_rule = delta_rule                                                       \
    }
