/* The GEMM microkernel for weights and activations that are both rounded to 16-bit integers. One instruction multiplies
 * twice as many of those as of floats. The including file defines add_pair_dots and store_rounded.
 * Tiling:   as float_matmul.h, with a pair of columns in each lane.
 * Numerics: each row of either operand is scaled to a Euclidean length of 32767. By the Cauchy-Schwarz inequality no
 *           sum can then overflow 32 bits, so a row needs one scale and no blocks, and its sums are exact. With 1,536
 *           columns a value is off by 0.00035 of its row's RMS, a third of what bfloat16 would cost. */
#pragma once

#include <math.h>

#include "runtime/backend/cpu/generic/panel.h"

enum { BLOCK_ROWS = ACCUMULATORS / 2, BLOCK_VECTORS = 2 };

KERNEL void round_row(const float *x, size_t count, void *out) {
    floats squares[PANEL_VECTORS] = {0};
    for (size_t i = 0; i < count; i += PANEL) {
        UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) {
            squares[v] = multiply_add(load(x + i + v * LANES), load(x + i + v * LANES), squares[v]);
        }
    }
    UNROLL for (size_t v = 1; v < PANEL_VECTORS; v++) squares[0] += squares[v];
    const float scale = sqrtf(lane_sum(squares[0])) / INT16_MAX, gain = scale > 0 ? 1 / scale : 0;
    for (size_t i = 0; i < count; i += LANES) store_rounded((int16_t *)out + i, load(x + i) * gain);
    memcpy((int16_t *)out + count, &scale, sizeof scale);
}

/* `rows` is a constant. */
INLINE void multiply_block(const tile *work, size_t row, size_t rows, size_t place, prefetcher *ahead) {
    const size_t pairs = work->depth / 2;
    const float *w = (const float *)work->w + place, *x[BLOCK_ROWS]; /* a pair is loaded as the bits of a float */
    ints sums[ACCUMULATORS] = {0};
    UNROLL for (size_t t = 0; t < rows; t++) x[t] = work->x[row + t];
    for (size_t c = 0; c < pairs; c++, w += PANEL) {
        prefetch_step(ahead);
        const ints weights[BLOCK_VECTORS] = {(ints)load(w), (ints)load(w + LANES)};
        UNROLL for (size_t t = 0; t < rows; t++) {
            const ints pair = (ints)splat(x[t][c]);
            UNROLL for (size_t v = 0; v < BLOCK_VECTORS; v++) {
                sums[t * BLOCK_VECTORS + v] = add_pair_dots(sums[t * BLOCK_VECTORS + v], weights[v], pair);
            }
        }
    }
    UNROLL for (size_t t = 0; t < rows; t++) {
        UNROLL for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            store(work->out + (row + t) * work->out_stride + place + v * LANES,
                  __builtin_convertvector(sums[t * BLOCK_VECTORS + v], floats) * load(w + v * LANES) * x[t][pairs]);
        }
    }
}

INLINE void multiply_rows(const tile *work, size_t row, size_t rows, prefetcher *ahead) {
    for (size_t place = 0; place < PANEL; place += (size_t)BLOCK_VECTORS * LANES)
        multiply_block(work, row, rows, place, ahead);
}

KERNEL void multiply(const tile *work) {
    const size_t lines_per_step = (size_t)BLOCK_VECTORS * LANES * sizeof(float) / CACHE_LINE;
    prefetcher ahead = prefetch_next(work, div_up(div_up(work->rows, BLOCK_ROWS), lines_per_step));
    size_t row = 0;
    for (; work->rows - row >= BLOCK_ROWS; row += BLOCK_ROWS) multiply_rows(work, row, BLOCK_ROWS, &ahead);
    for (; work->rows - row >= 2; row += 2) multiply_rows(work, row, 2, &ahead);
    if (row < work->rows) multiply_rows(work, row, 1, &ahead);
}

#define INT16_KERNELS                                                                                                  \
    { .round_row = round_row, .multiply = multiply }
