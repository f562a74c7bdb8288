/* The GEMM and GEMV microkernels for floating-point weights, in float32.
 * Tiling:   a vector spans weight rows, and an activation is broadcast, so no sum crosses lanes. With many activation
 *           rows a tile is two vectors wide, to amortize converting the weights. With few it takes the panel's whole
 *           width, to read memory in order.
 * Budget:   one multiply-add for each weight and row; a GEMV is bound by reading the weights. */
#pragma once

#include "runtime/backend/cpu/generic/panel.h"

enum {
    WIDE_ROWS = ACCUMULATORS / PANEL_VECTORS < 2 ? 1 : 2,
    NARROW_ROWS = ACCUMULATORS / 2,
};

/* `type`, `rows` and `vectors` are constants. */
INLINE void multiply_block(const tile *work, dtype type, size_t row, size_t rows, size_t place, size_t vectors,
                           prefetcher *ahead) {
    const size_t bytes = dtype_bytes(type);
    const unsigned char *w = (const unsigned char *)work->w + place * bytes;
    float *out = work->out + row * work->out_stride + place;
    const float *x[NARROW_ROWS];
    floats sums[ACCUMULATORS];
    UNROLL for (size_t t = 0; t < rows; t++) {
        x[t] = work->x[row + t];
        UNROLL for (size_t v = 0; v < vectors; v++) {
            sums[t * vectors + v] = work->accumulate ? load(out + t * work->out_stride + v * LANES) : splat(0);
        }
    }
    const size_t step = type == DTYPE_F32 ? 1 + work->x_gap : 1;
    for (size_t c = 0, end = work->depth * step; c < end; c += step, w += PANEL * bytes) {
        UNROLL for (size_t line = 0; line < vectors * LANES * bytes; line += CACHE_LINE) prefetch_step(ahead);
        floats weights[PANEL_VECTORS];
        UNROLL for (size_t v = 0; v < vectors; v++) weights[v] = load_as(type, w + v * LANES * bytes);
        UNROLL for (size_t t = 0; t < rows; t++) {
            const floats value = splat(x[t][c]);
            UNROLL for (size_t v = 0; v < vectors; v++) {
                sums[t * vectors + v] = multiply_add(weights[v], value, sums[t * vectors + v]);
            }
        }
    }
    UNROLL for (size_t t = 0; t < rows; t++) {
        UNROLL for (size_t v = 0; v < vectors; v++)
            store(out + t * work->out_stride + v * LANES, sums[t * vectors + v]);
    }
}

INLINE void multiply_narrow(const tile *work, dtype type, size_t row, size_t rows, prefetcher *ahead) {
    for (size_t place = 0; place < PANEL; place += (size_t)2 * LANES)
        multiply_block(work, type, row, rows, place, 2, ahead);
}

INLINE void multiply_streams(const tile *work, dtype type) {
    const size_t bytes = dtype_bytes(type), stream_bytes = work->stream_bytes;
    const unsigned char *w = work->w;
    const float *x = work->x[0];
    floats sums[STREAMS][PANEL_VECTORS] = {0};
    for (size_t c = 0, depth = work->depth; c < depth; c++, w += PANEL * bytes) {
        UNROLL for (size_t i = 0; i < STREAMS; i++) {
            prefetcher ahead = prefetch_stream(w + i * stream_bytes);
            prefetch_step(&ahead);
            UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) {
                sums[i][v] =
                    multiply_add(load_as(type, w + i * stream_bytes + v * LANES * bytes), splat(x[c]), sums[i][v]);
            }
        }
    }
    UNROLL for (size_t i = 0; i < STREAMS; i++) {
        UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++)
            store(work->out + i * work->out_stride + v * LANES, sums[i][v]);
    }
}

INLINE void multiply_as(const tile *work, dtype type) {
    if (work->stream_bytes) {
        multiply_streams(work, type);
        return;
    }
    const size_t steps_per_line = work->rows < 4 ? 1 : div_up(CACHE_LINE, dtype_bytes(type) * 2 * LANES);
    prefetcher ahead = prefetch_next(work, div_up(work->rows, NARROW_ROWS) * steps_per_line);
    size_t row = 0;
    for (; work->rows - row >= NARROW_ROWS; row += NARROW_ROWS) multiply_narrow(work, type, row, NARROW_ROWS, &ahead);
    for (; NARROW_ROWS > 4 && work->rows - row >= 4; row += 4) multiply_narrow(work, type, row, 4, &ahead);
    for (; work->rows - row >= WIDE_ROWS; row += WIDE_ROWS)
        multiply_block(work, type, row, WIDE_ROWS, 0, PANEL_VECTORS, &ahead);
    if (row < work->rows) multiply_block(work, type, row, 1, 0, PANEL_VECTORS, &ahead);
}

KERNEL void multiply(const tile *work) {
    switch (work->format.type) {
    case DTYPE_F16: multiply_as(work, DTYPE_F16); break;
    case DTYPE_BF16: multiply_as(work, DTYPE_BF16); break;
    default: multiply_as(work, DTYPE_F32); break;
    }
}

INLINE void dot_step(floats sums[2][DOT_ROWS], const float *w, size_t cols, const float *const x[2], size_t c,
                     size_t left) {
    const floats values[2] = {load_some(x[0] + c, left, 0), load_some(x[1] + c, left, 0)};
    UNROLL for (size_t j = 0; j < DOT_ROWS; j++) {
        const floats weights = load_some(w + j * cols + c, left, 0);
        UNROLL for (size_t t = 0; t < 2; t++) sums[t][j] = multiply_add(weights, values[t], sums[t][j]);
    }
}

KERNEL void dot(const float *w, size_t cols, const void *const *x, size_t rows, float *out) {
    for (size_t first = 0; first < rows; first += 2) {
        const size_t second = size_min(first + 1, rows - 1); /* an odd row is paired with itself */
        const float *const pair[2] = {x[first], x[second]};
        floats sums[2][DOT_ROWS] = {0};
        size_t c = 0;
        for (; c + LANES <= cols; c += LANES) dot_step(sums, w, cols, pair, c, LANES);
        if (c < cols) dot_step(sums, w, cols, pair, c, cols - c);
        UNROLL for (size_t j = 0; j < DOT_ROWS; j++) {
            out[first * PANEL + j] = lane_sum(sums[0][j]);
            out[second * PANEL + j] = lane_sum(sums[1][j]);
        }
    }
}

#define FLOAT_KERNELS                                                                                                  \
    { .multiply = multiply, .dot = dot }
