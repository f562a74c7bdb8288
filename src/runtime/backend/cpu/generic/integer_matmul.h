/* The GEMM and GEMV microkernels for quantized weights. For a block of x = step * q, and w = scale * code + bias,
 *     x . w = (step * scale) * (q . code) + (step * sum of q) * bias
 * where q . code is exact, in integers.
 * Tiling:   a vector holds one word of codes from each of LANES weight rows, and four bytes of q are broadcast, so no
 *           sum crosses lanes. A tile is TILE_VECTORS by up to TILE_HEIGHT activation rows, which share the unpacking.
 *           A GEMV takes the panel's whole width, to read memory in order.
 * Budget:   the set's dot products, plus four float operations a block; a GEMV is bound by reading the weights.
 *
 * The kernel set defines TILE_VECTORS, TILE_HEIGHT, and for each kind of code:
 *     code_bytes   the size of a q: 1, 2, or 4 for a float that is not rounded at all
 *     store_codes  stores a vector of q
 *     unpack       extracts the codes (for E2M1, the levels) that multiply the `part`th four bytes of a word's q
 *     code_offset  what unpack subtracts from each code
 *     add_dots     adds the dot products of codes and q to sums that start as zero bits
 *     finish_dots  converts those sums to floats */
#pragma once

#include "runtime/backend/cpu/generic/panel.h"

enum { LONGEST_BLOCK = 32 };

typedef struct {
    float step, sum; /* the sum of step * q */
} block_header;

INLINE size_t block_size(code_kind kind) { return sizeof(block_header) + block_length(kind) * code_bytes(kind); }
KERNEL size_t quantized_bytes(code_kind kind, size_t count) { return count / block_length(kind) * block_size(kind); }

/* A value that is not finite reaches the block's sum, and so every output. */
INLINE void quantize_block(const float *x, size_t count, code_kind kind, unsigned char *out) {
    const float most = code_bytes(kind) == 1 ? 127 : 32767, rounder = 0x1.8p23f;
    floats values[LONGEST_BLOCK / LANES], peaks = splat(0), sums = splat(0);
    UNROLL for (size_t v = 0; v < block_length(kind) / LANES; v++) {
        values[v] = v * LANES < count ? load_some(x + v * LANES, count - v * LANES, 0) : splat(0);
        peaks = larger((floats)((uints)values[v] & 0x7FFFFFFF), peaks);
    }
    const float peak = lane_max(peaks), inverse = peak > 1e-20f ? most / peak : 0;
    const bool rounded = code_bytes(kind) < sizeof(float);
    UNROLL for (size_t v = 0; v < block_length(kind) / LANES; v++) {
        const floats q = rounded ? multiply_add(values[v], splat(inverse), splat(rounder)) - rounder : values[v];
        store_codes(kind, out + sizeof(block_header) + v * LANES * code_bytes(kind), q);
        sums += q;
    }
    const float step = !rounded ? 1 : inverse ? peak * (1 / most) : 0;
    memcpy(out, &(block_header){step, step * lane_sum(sums)}, sizeof(block_header));
}

INLINE void quantize_as(const float *x, size_t count, size_t padded, code_kind kind, unsigned char *out) {
    const size_t length = block_length(kind);
    size_t b = 0;
    for (; b < count / length; b++) quantize_block(x + b * length, length, kind, out + b * block_size(kind));
    for (size_t left = count % length; b < padded / length; b++, left = 0)
        quantize_block(x + count - left, left, kind, out + b * block_size(kind));
}

KERNEL void quantize(const float *x, size_t count, size_t padded, code_kind kind, void *out) {
    switch (kind) {
    case CODES_4: quantize_as(x, count, padded, CODES_4, out); break;
    case CODES_8: quantize_as(x, count, padded, CODES_8, out); break;
    default: quantize_as(x, count, padded, CODES_E2M1, out); break;
    }
}

enum {
    WORD_STRIDE = PANEL * sizeof(uint32_t),
    SUMS_MAX = TILE_VECTORS * TILE_HEIGHT > PANEL_VECTORS ? TILE_VECTORS *TILE_HEIGHT : PANEL_VECTORS,
};

INLINE void prefetch_word(prefetcher *ahead, size_t vectors) {
    UNROLL for (size_t line = 0; line < vectors * sizeof(uints); line += CACHE_LINE) prefetch_step(ahead);
}

/* dots [rows, vectors] = q . code for one block, which lies `offset` bytes into each row of x. */
INLINE void dot_block(code_kind kind, const unsigned char *w, const unsigned char *const *x, size_t offset, size_t rows,
                      size_t vectors, ints *dots, prefetcher *ahead) {
    const size_t words = block_length(kind) * code_bits(kind) / 32,
                 parts = block_length(kind) * code_bytes(kind) / 4 / words;
    UNROLL for (size_t i = 0; i < rows * vectors; i++) dots[i] = (ints){0};
    UNROLL for (size_t word = 0; word < words; word++, w += WORD_STRIDE) {
        prefetch_word(ahead, vectors);
        UNROLL for (size_t part = 0; part < parts; part++) {
            uints codes[PANEL_VECTORS];
            UNROLL for (size_t v = 0; v < vectors; v++) codes[v] =
                unpack(kind, (uints)load(w + v * sizeof(uints)), part);
            UNROLL for (size_t t = 0; t < rows; t++) {
                float q;
                memcpy(&q, x[t] + offset + sizeof(block_header) + (word * parts + part) * sizeof q, sizeof q);
                UNROLL for (size_t v = 0; v < vectors; v++) {
                    dots[t * vectors + v] = add_dots(kind, dots[t * vectors + v], codes[v], (uints)splat(q));
                }
            }
        }
    }
}

/* Adds one group's products to totals [rows, vectors]. `kind`, `rows` and `vectors` are constants. */
INLINE void multiply_group(panel_format format, code_kind kind, const unsigned char *w, const unsigned char *const *x,
                           size_t offset, size_t rows, size_t place, size_t vectors, floats *totals,
                           prefetcher *ahead) {
    const size_t bytes = dtype_bytes(format.type);
    floats scales[PANEL_VECTORS], biases[PANEL_VECTORS];
    UNROLL for (size_t v = 0; v < vectors; v++) {
        scales[v] = load_as(format.type, w + (place + v * LANES) * bytes);
        if (kind == CODES_E2M1) {
            biases[v] = scales[v] * (code_offset(kind) - E2M1_RAISE);
            continue;
        }
        biases[v] = load_as(format.type, w + (PANEL + place + v * LANES) * bytes);
        if (code_offset(kind)) biases[v] = multiply_add(scales[v], splat(code_offset(kind)), biases[v]);
    }
    prefetch_word(ahead, vectors);
    if (format.type == DTYPE_F32) prefetch_word(ahead, vectors);
    w += factor_bytes(format) + place * sizeof(uint32_t);
    for (size_t left = format.group / block_length(kind); left; left--) {
        ints dots[SUMS_MAX];
        dot_block(kind, w, x, offset, rows, vectors, dots, ahead);
        UNROLL for (size_t t = 0; t < rows; t++) {
            const block_header *header = (const block_header *)(x[t] + offset);
            UNROLL for (size_t v = 0; v < vectors; v++) {
                floats *total = &totals[t * vectors + v];
                *total = multiply_add(finish_dots(kind, dots[t * vectors + v]), scales[v] * header->step,
                                      multiply_add(biases[v], splat(header->sum), *total));
            }
        }
        w += block_length(kind) * code_bits(kind) / 32 * WORD_STRIDE;
        offset += block_size(kind);
    }
}

INLINE void multiply_block(const tile *work, code_kind kind, size_t row, size_t rows, size_t place, size_t vectors,
                           prefetcher *ahead) {
    const panel_format format = {.codes = kind, .group = work->format.group, .type = work->format.type};
    const unsigned char *w = work->w, *x[TILE_HEIGHT];
    float *out = work->out + row * work->out_stride + place;
    floats totals[SUMS_MAX];
    UNROLL for (size_t t = 0; t < rows; t++) {
        x[t] = work->x[row + t];
        UNROLL for (size_t v = 0; v < vectors; v++) {
            totals[t * vectors + v] = work->accumulate ? load(out + t * work->out_stride + v * LANES) : splat(0);
        }
    }
    const size_t step = format.group / block_length(kind) * block_size(kind),
                 end = work->depth / block_length(kind) * block_size(kind);
    for (size_t offset = 0; offset < end; offset += step, w += group_bytes(format))
        multiply_group(format, kind, w, x, offset, rows, place, vectors, totals, ahead);
    UNROLL for (size_t t = 0; t < rows; t++) {
        UNROLL for (size_t v = 0; v < vectors; v++)
            store(out + t * work->out_stride + v * LANES, totals[t * vectors + v]);
    }
}

INLINE void multiply_streams(const tile *work, code_kind kind) {
    const panel_format format = {.codes = kind, .group = work->format.group, .type = work->format.type};
    const unsigned char *w = work->w, *x = work->x[0];
    floats totals[STREAMS][PANEL_VECTORS] = {0};
    prefetcher ahead[STREAMS];
    for (size_t i = 0; i < STREAMS; i++) ahead[i] = prefetch_near(w + i * work->stream_bytes);
    const size_t step = format.group / block_length(kind) * block_size(kind),
                 end = work->depth / block_length(kind) * block_size(kind);
    for (size_t offset = 0; offset < end; offset += step, w += group_bytes(format))
        for (size_t i = 0; i < STREAMS; i++)
            multiply_group(format, kind, w + i * work->stream_bytes, &x, offset, 1, 0, PANEL_VECTORS, totals[i],
                           &ahead[i]);
    for (size_t i = 0; i < STREAMS; i++) memcpy(work->out + i * work->out_stride, totals[i], sizeof totals[i]);
}

INLINE void multiply_rows(const tile *work, code_kind kind, size_t row, size_t rows, prefetcher *ahead) {
    if (rows > TILE_HEIGHT) return; /* never asked for, and this way never compiled */
    const size_t vectors = rows == 1 ? PANEL_VECTORS : TILE_VECTORS;
    for (size_t place = 0; place < PANEL; place += vectors * LANES)
        multiply_block(work, kind, row, rows, place, vectors, ahead);
}

/* Rows are divided evenly among tiles: 16 rows as 5, 5, 5 and 1 would unpack all the weights for the last row alone. */
INLINE void multiply_as(const tile *work, code_kind kind) {
    if (work->stream_bytes) {
        multiply_streams(work, kind);
        return;
    }
    size_t tiles = div_up(work->rows, TILE_HEIGHT);
    prefetcher ahead = prefetch_next(work, tiles);
    for (size_t row = 0; tiles; tiles--) {
        const size_t rows = div_up(work->rows - row, tiles);
        switch (rows) {
        case 1: multiply_rows(work, kind, row, 1, &ahead); break;
        case 2: multiply_rows(work, kind, row, 2, &ahead); break;
        case 3: multiply_rows(work, kind, row, 3, &ahead); break;
        case 4: multiply_rows(work, kind, row, 4, &ahead); break;
        case 5: multiply_rows(work, kind, row, 5, &ahead); break;
        default: multiply_rows(work, kind, row, 6, &ahead); break;
        }
        row += rows;
    }
}
_Static_assert(TILE_HEIGHT <= 6, "multiply_as needs a case for each height");

KERNEL void multiply(const tile *work) {
    switch (work->format.codes) {
    case CODES_4: multiply_as(work, CODES_4); break;
    case CODES_8: multiply_as(work, CODES_8); break;
    default: multiply_as(work, CODES_E2M1); break;
    }
}

#define INTEGER_KERNELS                                                                                                \
    { .quantized_bytes = quantized_bytes, .quantize = quantize, .multiply = multiply }
