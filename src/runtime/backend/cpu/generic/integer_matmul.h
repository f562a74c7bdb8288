/* The GEMM and GEMV microkernels for quantized weights. For a block of x = step * q, and w = scale * level + bias,
 *     x . w = (step * scale) * (q . level) + (step * sum of q) * bias
 * where q . level is exact, in integers. Centring the levels costs nothing, since the sum starts from -centre * sum of
 * q. Tiling:   a vector holds a quad of codes from each of LANES weight rows, and four bytes of q are broadcast, so no
 * sum crosses lanes. A tile is TILE_VECTORS by up to TILE_HEIGHT activation rows, which share the unpacking. All tiles
 * take a stripe while it is in the L1 cache, and share its factors. A GEMV takes the panel's whole width, to read
 * memory in order. Budget:   the set's dot products, and three or four float operations a block. A GEMV is bound by
 * reading the weights.
 *
 * The kernel set defines TILE_VECTORS and TILE_HEIGHT, and for each kind of code:
 *     code_bytes   the size of a q: 1, 2, or 4 for a float that is not rounded at all
 *     store_codes  stores a vector of q
 *     look_up      replaces each byte with one of 16 levels
 *     operand      the part of a quad of levels that multiplies the `part`th four bytes of its q
 *     first_dots   the bits that the sums start from, given -centre * q summed over quads' low and high halves
 *     add_dots     adds the dot products of an operand and q to the sums
 *     finish_dots  converts the sums to floats */
#pragma once

#include <math.h>

#include "runtime/backend/cpu/generic/panel.h"

/* A set whose quads each take many instructions may leave the loop over them rolled. */
#ifndef UNROLL_QUADS
#define UNROLL_QUADS UNROLL
#endif

enum { QUAD = 4, SHORTEST_BLOCK = 16 };

/* ---- Quantizing activations ---- */

typedef struct {
    float step, sum; /* the sum of step * q */
    uint32_t first_dots;
} block_header;

INLINE size_t block_size(code_kind kind) { return sizeof(block_header) + block_length(kind) * code_bytes(kind); }
KERNEL size_t quantized_bytes(code_kind kind, size_t count) { return count / block_length(kind) * block_size(kind); }

/* Adds up the lanes that are at the same place in their quads. */
INLINE void sum_quads(floats v, float lanes[LANES]) {
    store(lanes, v);
    UNROLL for (size_t half = LANES / 2; half >= QUAD; half /= 2) {
        UNROLL for (size_t i = 0; i < half; i++) lanes[i] += lanes[i + half];
    }
}

/* A value that is not finite reaches the block's step, and so every output. */
INLINE void quantize_block(const float *x, size_t count, code_kind kind, float centre, unsigned char *out) {
    const float most = code_bytes(kind) == 1 ? 127 : 32767, rounder = 0x1.8p23f;
    floats values[UNIT / LANES], peaks = splat(0), sums = splat(0);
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
    float lanes[LANES];
    sum_quads(sums, lanes);
    const float low = lanes[0] + lanes[1], high = lanes[2] + lanes[3], sum = low + high;
    const float step = (!rounded ? 1 : inverse ? peak * (1 / most) : 0) + 0 * sum;
    const block_header header = {step, step * sum, isnan(sum) ? 0 : first_dots(kind, -centre * low, -centre * high)};
    memcpy(out, &header, sizeof header);
}

INLINE void quantize_as(const float *x, size_t count, size_t padded, code_kind kind, float centre, unsigned char *out) {
    const size_t length = block_length(kind);
    size_t b = 0;
    for (; b < count / length; b++) quantize_block(x + b * length, length, kind, centre, out + b * block_size(kind));
    for (size_t left = count % length; b < padded / length; b++, left = 0)
        quantize_block(x + count - left, left, kind, centre, out + b * block_size(kind));
}

KERNEL void quantize(const float *x, size_t count, size_t padded, code_kind kind, void *out) {
    if (level_bits(kind) == 8)
        quantize_as(x, count, padded, CODES_8, code_centre(kind), out);
    else if (block_length(kind) == UNIT)
        quantize_as(x, count, padded, CODES_4, code_centre(kind), out);
    else
        quantize_as(x, count, padded, CODES_6, code_centre(kind), out);
}

/* ---- Unpacking weights ---- */

/* A block's factors. The biases allow for the centre. */
typedef struct {
    floats scales[PANEL_VECTORS], biases[PANEL_VECTORS];
} block_factors;

INLINE floats bytes_to_floats(uints bytes) { return __builtin_convertvector((ints)bytes, floats); }

INLINE void set_factors(bool biased, float centre, block_factors *to, size_t v, floats scales, floats biases) {
    to->scales[v] = scales;
    if (biased) to->biases[v] = centre ? multiply_add(scales, splat(centre), biases) : biases;
}

INLINE void unpack_floats(const panel_format *f, bool biased, dtype type, const unsigned char *w, size_t columns,
                          block_factors *out) {
    const size_t bytes = dtype_bytes(type), group = f->group, length = block_length(f->codes);
    const float centre = code_centre(f->codes);
    for (size_t end = length; end <= columns; end += length, out++) {
        UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) {
            set_factors(biased, centre, out, v, load_as(type, w + v * LANES * bytes),
                        biased ? load_as(type, w + (PANEL + v * LANES) * bytes) : splat(0));
        }
        if (!(end & (group - 1))) w += (biased ? 2 : 1) * PANEL * bytes;
    }
}

/* A K-quant's groups are as long as its blocks. Its factors are exact in float32. */
INLINE void unpack_bytes(const panel_format *f, bool biased, bool nibbles, const unsigned char *w, size_t columns,
                         block_factors *out) {
    const size_t super = f->super, group = f->group;
    const float centre = code_centre(f->codes);
    for (; columns; columns -= super) {
        floats d[PANEL_VECTORS], dmin[PANEL_VECTORS];
        UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) {
            d[v] = load_f16(w + v * LANES * sizeof(f16));
            dmin[v] = biased ? load_f16(w + (PANEL + v * LANES) * sizeof(f16)) : d[v] * -128;
        }
        w += (biased ? 2 : 1) * PANEL * sizeof(f16);
        for (size_t left = super; left; left -= group, w += biased && !nibbles ? 2 * PANEL : PANEL, out++) {
            UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) {
                const uints first = load_bytes(w + v * LANES);
                if (biased)
                    set_factors(true, centre, out, v, d[v] * bytes_to_floats(nibbles ? first & 15 : first),
                                dmin[v] * bytes_to_floats(nibbles ? first >> 4 : load_bytes(w + PANEL + v * LANES)));
                else
                    out->scales[v] = multiply_add(d[v], bytes_to_floats(first), dmin[v]);
            }
        }
    }
}

INLINE void unpack_factors_as(const panel_format *f, bool biased, const unsigned char *w, size_t columns,
                              block_factors *out) {
    if (f->super && biased && f->codes == CODES_2_BY_16)
        unpack_bytes(f, true, true, w, columns, out);
    else if (f->super)
        unpack_bytes(f, biased, false, w, columns, out);
    else if (f->type == DTYPE_F16)
        unpack_floats(f, biased, DTYPE_F16, w, columns, out);
    else if (f->type == DTYPE_BF16)
        unpack_floats(f, biased, DTYPE_BF16, w, columns, out);
    else
        unpack_floats(f, biased, DTYPE_F32, w, columns, out);
}

/* Those of the stripe at `w`. */
KERNEL __attribute__((noinline)) void unpack_factors(const panel_format *f, const unsigned char *w, size_t columns,
                                                     block_factors *out) {
    if (is_biased(f->codes))
        unpack_factors_as(f, true, w, columns, out);
    else
        unpack_factors_as(f, false, w, columns, out);
}

/* The levels of a unit's quad, in the rows whose first words are at `w`. */
INLINE uints unpack_quad(code_kind kind, const unsigned char *w, size_t quad) {
    uints codes = {0};
    UNROLL for (size_t i = 0; i < MOST_PIECES; i++) {
        const code_piece p = piece_of(code_bits(kind), quad, i);
        if (!i || p.mask) codes |= (uints)load(w + p.word * WORD_STRIDE) >> p.shift & p.mask;
    }
    return code_kinds[kind].levels ? look_up(code_kinds[kind].levels, codes) : codes;
}

INLINE size_t unit_blocks(code_kind kind) { return UNIT / block_length(kind); }

/* ---- Multiplying ---- */

INLINE uints broadcast(const unsigned char *from) {
    float bits;
    memcpy(&bits, from, sizeof bits);
    return (uints)splat(bits);
}

enum { SUMS_MAX = TILE_VECTORS * TILE_HEIGHT > PANEL_VECTORS ? TILE_VECTORS *TILE_HEIGHT : PANEL_VECTORS };

/* `rows` of activations, by `vectors` of a panel's rows from vector `first` on. The first two are constants. */
typedef struct {
    size_t rows, vectors, first;
} tile_shape;

INLINE void prefetch_lines(prefetcher *ahead, size_t bytes) {
    for (size_t line = 0; line < bytes; line += CACHE_LINE) prefetch_step(ahead);
}

/* dots [rows, vectors] += levels . q, for a quad of the unit at `w`. Its q lie `offset` bytes into each row of x. */
INLINE void dot_quad(code_kind kind, tile_shape shape, const unsigned char *w, size_t quad,
                     const unsigned char *const *x, size_t offset, ints *dots) {
    UNROLL for (size_t part = 0; part < code_bytes(kind); part++) {
        uints operands[PANEL_VECTORS];
        UNROLL for (size_t v = 0; v < shape.vectors; v++) operands[v] =
            operand(kind, unpack_quad(kind, w + (shape.first + v) * sizeof(uints), quad), part);
        UNROLL for (size_t t = 0; t < shape.rows; t++) {
            const uints q = broadcast(x[t] + offset + part * sizeof(uint32_t));
            UNROLL for (size_t v = 0; v < shape.vectors; v++) dots[t * shape.vectors + v] =
                add_dots(kind, dots[t * shape.vectors + v], operands[v], q);
        }
    }
}

/* Adds the products of one unit, which lies `offset` bytes into each row of x, to totals [rows, vectors]. */
INLINE void multiply_unit(code_kind kind, tile_shape shape, const unsigned char *w, const block_factors *f,
                          const unsigned char *const *x, size_t offset, floats *totals, prefetcher *ahead) {
    const size_t vectors = shape.vectors, quads = block_length(kind) / QUAD;
    UNROLL for (size_t b = 0; b < unit_blocks(kind); b++, offset += block_size(kind)) {
        ints dots[SUMS_MAX];
        UNROLL for (size_t i = 0; i < shape.rows * vectors; i++) {
            const unsigned char *first = x[i / vectors] + offset + offsetof(block_header, first_dots);
            dots[i] = code_centre(kind) ? (ints)broadcast(first) : (ints){0};
        }
        UNROLL_QUADS for (size_t i = 0; i < quads; i++) {
            if (b * quads + i < code_bits(kind)) prefetch_lines(ahead, vectors * sizeof(uints));
            dot_quad(kind, shape, w, b * quads + i, x, offset + sizeof(block_header) + i * QUAD * code_bytes(kind),
                     dots);
        }
        UNROLL for (size_t i = 0; i < shape.rows * vectors; i++) {
            const block_header *header = (const block_header *)(x[i / vectors] + offset);
            const size_t v = shape.first + i % vectors;
            if (is_biased(kind)) totals[i] = multiply_add(f[b].biases[v], splat(header->sum), totals[i]);
            totals[i] = multiply_add(finish_dots(kind, dots[i]), f[b].scales[v] * header->step, totals[i]);
        }
    }
}

INLINE void gemv(const tile *work, code_kind kind) {
    const size_t streams = work->stream_bytes ? STREAMS : 1, depth = round_up(work->depth, UNIT);
    const unsigned char *w = work->w, *x = work->x[0];
    floats totals[STREAMS][PANEL_VECTORS] = {0};
    block_factors factors[STREAMS][STRIPE / SHORTEST_BLOCK];
    if (work->accumulate) memcpy(totals[0], work->out, sizeof totals[0]);
    for (size_t first = 0; first < depth; first += STRIPE) {
        const size_t columns = size_min(STRIPE, depth - first), bytes = factor_bytes(work->format, columns);
        ROLLED for (size_t s = 0; s < streams; s++) {
            prefetcher ahead = prefetch_stream(w + s * work->stream_bytes);
            prefetch_lines(&ahead, bytes);
            unpack_factors(&work->format, w + s * work->stream_bytes, columns, factors[s]);
        }
        w += bytes;
        const size_t blocks = columns / block_length(kind);
        ROLLED for (size_t b = 0; b < blocks; b += unit_blocks(kind), w += unit_bytes(kind)) {
            ROLLED for (size_t s = 0; s < streams; s++) {
                prefetcher ahead = prefetch_stream(w + s * work->stream_bytes);
                multiply_unit(kind, (tile_shape){1, PANEL_VECTORS, 0}, w + s * work->stream_bytes, &factors[s][b], &x,
                              0, totals[s], &ahead);
            }
            x += unit_blocks(kind) * block_size(kind);
        }
    }
    for (size_t s = 0; s < streams; s++) memcpy(work->out + s * work->out_stride, totals[s], sizeof totals[s]);
}

typedef struct {
    block_factors factors[STRIPE / SHORTEST_BLOCK];
    const unsigned char *codes;
    size_t first_block, blocks;
    bool accumulate;
} stripe;

/* Multiplies `rows` activation rows by a stripe, in tiles of a constant `height`. Spare places repeat the last row. */
INLINE void gemm_tiles(const tile *work, code_kind kind, const stripe *s, size_t row, size_t rows, size_t height,
                       prefetcher *ahead) {
    const unsigned char *x[TILE_HEIGHT];
    float *out[TILE_HEIGHT];
    UNROLL for (size_t t = 0; t < height; t++) {
        x[t] = (const unsigned char *)work->x[row + size_min(t, rows - 1)] + s->first_block * block_size(kind);
        out[t] = work->out + (row + size_min(t, rows - 1)) * work->out_stride;
    }
    ROLLED for (size_t first = 0; first < PANEL_VECTORS; first += TILE_VECTORS) {
        floats totals[SUMS_MAX];
        UNROLL for (size_t i = 0; i < height * TILE_VECTORS; i++) totals[i] =
            s->accumulate ? load(out[i / TILE_VECTORS] + (first + i % TILE_VECTORS) * LANES) : splat(0);
        const unsigned char *w = s->codes;
        ROLLED for (size_t b = 0; b < s->blocks; b += unit_blocks(kind), w += unit_bytes(kind)) multiply_unit(
            kind, (tile_shape){height, TILE_VECTORS, first}, w, &s->factors[b], x, b * block_size(kind), totals, ahead);
        UNROLL for (size_t i = 0; i < height * TILE_VECTORS; i++)
            store(out[i / TILE_VECTORS] + (first + i % TILE_VECTORS) * LANES, totals[i]);
    }
}

/* Each height of each kind is much code to compile, so only the kinds that most models have get them all. */
INLINE bool has_height(code_kind kind, size_t height) {
    const bool common = (code_bits(kind) % 4 == 0 && !code_kinds[kind].levels) || kind == CODES_6_CENTRED;
    return height == TILE_HEIGHT || (height < TILE_HEIGHT && (common || height == div_up(TILE_HEIGHT, 2)));
}

INLINE void gemm_rows(const tile *work, code_kind kind, const stripe *s, size_t row, size_t rows, prefetcher *ahead) {
#ifdef LOOPS_STAY_ROLLED
    gemm_tiles(work, kind, s, row, rows, rows, ahead);
#else
    if (has_height(kind, 2) && rows <= 2)
        gemm_tiles(work, kind, s, row, rows, 2, ahead);
    else if (has_height(kind, 3) && rows <= 3)
        gemm_tiles(work, kind, s, row, rows, 3, ahead);
    else if (TILE_HEIGHT > 4 && has_height(kind, 4) && rows <= 4)
        gemm_tiles(work, kind, s, row, rows, 4, ahead);
    else if (TILE_HEIGHT > 5 && has_height(kind, 5) && rows <= 5)
        gemm_tiles(work, kind, s, row, rows, 5, ahead);
    else
        gemm_tiles(work, kind, s, row, rows, TILE_HEIGHT, ahead);
#endif
}

/* Rows are divided evenly among tiles: 16 rows as 5, 5, 5 and 1 would unpack all the weights for the last row alone.
 * While they take one stripe, they prefetch the next. */
INLINE void gemm(const tile *work, code_kind kind) {
    const size_t depth = round_up(work->depth, UNIT);
    const size_t tiles = div_up(work->rows, TILE_HEIGHT), least = work->rows / tiles, taller = work->rows % tiles;
    const size_t pace = div_up(CACHE_LINE, tiles);
    const unsigned char *w = work->w;
    stripe s;
    for (size_t first = 0; first < depth; first += STRIPE) {
        const size_t columns = size_min(STRIPE, depth - first), bytes = factor_bytes(work->format, columns);
        unpack_factors(&work->format, w, columns, s.factors);
        s.codes = w + bytes;
        s.first_block = first / block_length(kind);
        s.blocks = columns / block_length(kind);
        s.accumulate = work->accumulate || first;
        w = s.codes + columns / UNIT * unit_bytes(kind);
        prefetcher ahead = prefetch_near(w);
        prefetch_lines(&ahead, bytes);
        ahead.pace = pace;
        for (size_t i = 0, row = 0; i < tiles; row += least + (i++ < taller))
            gemm_rows(work, kind, &s, row, least + (i < taller), &ahead);
    }
}

/* A function for each kind keeps the compiler's work, and the stack frames, small. */
#define DEFINE_MULTIPLY(kind, ...)                                                                                     \
    KERNEL void multiply_##kind(const tile *work) { work->rows == 1 ? gemv(work, kind) : gemm(work, kind); }
#define NAME_MULTIPLY(kind, ...) [kind] = multiply_##kind,

/* Under a sanitizer each copy takes seconds to compile, so only the commonest kinds get their own. */
#ifdef LOOPS_STAY_ROLLED
#define COMPILED_KINDS(X) X(CODES_4, 4) X(CODES_8, 8)
KERNEL void multiply_any(const tile *work) {
    work->rows == 1 ? gemv(work, work->format.codes) : gemm(work, work->format.codes);
}
#else
#define COMPILED_KINDS CODE_KINDS
#define multiply_any NULL
#endif
COMPILED_KINDS(DEFINE_MULTIPLY)

KERNEL void multiply(const tile *work) {
    static void (*const kernels[CODE_KIND_END])(const tile *) = {multiply_any, COMPILED_KINDS(NAME_MULTIPLY)};
    kernels[kernels[work->format.codes] ? work->format.codes : CODES_NONE](work);
}

#define INTEGER_KERNELS                                                                                                \
    { .quantized_bytes = quantized_bytes, .quantize = quantize, .multiply = multiply }
