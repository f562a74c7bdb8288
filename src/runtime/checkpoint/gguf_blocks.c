#include "runtime/checkpoint/gguf_blocks.h"

#include <math.h>

#include "base/minifloat.h"
#include "base/size.h"
#include "runtime/checkpoint/affine.h"

enum { HALF = BLOCK_GROUP / 2 };

/* Below, a block's members are listed in their order, with their sizes in bytes. `d` scales the whole block, and
 * `dmin` scales its minimums; both are f16. */

static float f16_at(const uint8_t *bytes) { return f16_to_f32((f16)(bytes[0] | bytes[1] << 8)); }

static void set_factors(block_group *g, float d, float dmin, int scale, int minimum) {
    g->d = d;
    g->dmin = dmin;
    g->scales[0] = g->scales[1] = scale;
    g->minimums[0] = g->minimums[1] = minimum;
}

static void set_scale(block_group *g, float d, int scale) { set_factors(g, d, 0, scale, 0); }

/* 16 bytes, with the first half's codes in their low nibbles and the second's in their high ones. */
static void split_nibbles(const uint8_t *restrict bytes, block_group *restrict g) {
    for (size_t i = 0; i < HALF; i++) {
        g->codes[i] = bytes[i] & 15;
        g->codes[HALF + i] = bytes[i] >> 4;
    }
}

/* Each of 32 bytes has `bits` bits of a code at `shift`, which go above the `below` bits that the code has so far. */
static inline void add_plane(const uint8_t *restrict bytes, size_t shift, unsigned bits, unsigned below,
                             block_group *restrict g) {
    for (size_t i = 0; i < BLOCK_GROUP; i++)
        g->codes[i] = (uint8_t)((below ? g->codes[i] : 0) | (bytes[i] >> shift & ((1U << bits) - 1)) << below);
}

/* ---- Blocks of 32 ---- */

/* d, nibbles 16. IQ4_NL lies so too. */
static void unpack_q4_0(const uint8_t *block, size_t group, block_group *g) {
    (void)group;
    split_nibbles(block + 2, g);
    set_scale(g, f16_at(block), 1);
}

/* d, bias 2, nibbles 16 */
static void unpack_q4_1(const uint8_t *block, size_t group, block_group *g) {
    (void)group;
    split_nibbles(block + 4, g);
    set_factors(g, f16_at(block), -f16_at(block + 2), 1, 1);
}

/* fifth bits 4, nibbles 16 */
static void five_bit_codes(const uint8_t *bytes, block_group *g) {
    split_nibbles(bytes + 4, g);
    for (size_t i = 0; i < BLOCK_GROUP; i++) g->codes[i] |= (uint8_t)((bytes[i / 8] >> i % 8 & 1) << 4);
}

/* d, codes 20 */
static void unpack_q5_0(const uint8_t *block, size_t group, block_group *g) {
    (void)group;
    five_bit_codes(block + 2, g);
    set_scale(g, f16_at(block), 1);
}

/* d, bias 2, codes 20 */
static void unpack_q5_1(const uint8_t *block, size_t group, block_group *g) {
    (void)group;
    five_bit_codes(block + 4, g);
    set_factors(g, f16_at(block), -f16_at(block + 2), 1, 1);
}

/* d, signed codes 32 */
static void unpack_q8_0(const uint8_t *restrict block, size_t group, block_group *restrict g) {
    (void)group;
    for (size_t i = 0; i < BLOCK_GROUP; i++) g->codes[i] = block[2 + i] ^ 128;
    set_scale(g, f16_at(block), 1);
}

/* An E8M0 scale 1, nibbles 16 */
static void unpack_mxfp4(const uint8_t *block, size_t group, block_group *g) {
    (void)group;
    split_nibbles(block + 1, g);
    set_scale(g, e8m0_to_f32(block[0]), 1);
}

/* ---- Blocks of 256 ---- */

/* d, the high two bits of each group's scale 2, their low nibbles 4, nibbles 128 */
static void unpack_iq4_xs(const uint8_t *block, size_t group, block_group *g) {
    const int high = block[2 + group / 4] >> group % 4 * 2 & 3, low = block[4 + group / 2] >> group % 2 * 4 & 15;
    split_nibbles(block + 8 + group * HALF, g);
    set_scale(g, f16_at(block), (high << 4 | low) - 32);
}

/* Each half's scale and minimum as nibbles 16, codes 64, d, dmin */
static void unpack_q2_k(const uint8_t *block, size_t group, block_group *g) {
    add_plane(block + 16 + group / 4 * BLOCK_GROUP, group % 4 * 2, 2, 0, g);
    set_factors(g, f16_at(block + 80), f16_at(block + 82), block[2 * group] & 15, block[2 * group] >> 4);
    g->scales[1] = block[2 * group + 1] & 15;
    g->minimums[1] = block[2 * group + 1] >> 4;
}

/* third bits 32, low bits 64, the low nibbles of each half's scale 8, their high two bits 4, d */
static void unpack_q3_k(const uint8_t *block, size_t group, block_group *g) {
    add_plane(block + 32 + group / 4 * BLOCK_GROUP, group % 4 * 2, 2, 0, g);
    add_plane(block, group, 1, 2, g);
    set_scale(g, f16_at(block + 108), 0);
    for (size_t half = 0; half < 2; half++) {
        const size_t i = 2 * group + half;
        const int low = block[96 + i % 8] >> i / 8 * 4 & 15, high = block[104 + i % 4] >> i / 4 * 2 & 3;
        g->scales[half] = (high << 4 | low) - 32;
    }
}

/* d, dmin, and 12 bytes of 6-bit scales and minimums. The first four groups' are the low bits of the first eight bytes.
 * The others' are the nibbles of the last four, below the bits that the first eight have left. */
static void six_bit_factors(const uint8_t *block, size_t group, block_group *g) {
    const uint8_t *own = block + 4 + group % 4;
    const int scale = group < 4 ? own[0] & 63 : (own[8] & 15) | own[0] >> 6 << 4;
    const int minimum = group < 4 ? own[4] & 63 : own[8] >> 4 | own[4] >> 6 << 4;
    set_factors(g, f16_at(block), f16_at(block + 2), scale, minimum);
}

/* factors 16, nibbles 128 */
static void unpack_q4_k(const uint8_t *block, size_t group, block_group *g) {
    add_plane(block + 16 + group / 2 * BLOCK_GROUP, group % 2 * 4, 4, 0, g);
    six_bit_factors(block, group, g);
}

/* factors 16, fifth bits 32, nibbles 128 */
static void unpack_q5_k(const uint8_t *block, size_t group, block_group *g) {
    add_plane(block + 48 + group / 2 * BLOCK_GROUP, group % 2 * 4, 4, 0, g);
    add_plane(block + 16, group, 1, 4, g);
    six_bit_factors(block, group, g);
}

/* nibbles 128, high bits 64, each half's signed scale 16, d */
static void unpack_q6_k(const uint8_t *block, size_t group, block_group *g) {
    add_plane(block + (group / 4 * 2 + group % 2) * BLOCK_GROUP, group % 4 / 2 * 4, 4, 0, g);
    add_plane(block + 128 + group / 4 * BLOCK_GROUP, group % 4 * 2, 2, 4, g);
    set_scale(g, f16_at(block + 208), 0);
    for (size_t half = 0; half < 2; half++) g->scales[half] = (block[192 + 2 * group + half] ^ 128) - 128;
}

/* ---- The types ---- */

const block_format *block_format_of(uint32_t number) {
    static const block_format formats[] = {
        [0] = {"F32", 1, 4, .type = DTYPE_F32},
        [1] = {"F16", 1, 2, .type = DTYPE_F16},
        [30] = {"BF16", 1, 2, .type = DTYPE_BF16},
        [2] = {"Q4_0", 32, 18, DTYPE_OTHER, WEIGHT_AFFINE, 4, 32, BLOCK_CENTRED, unpack_q4_0},
        [3] = {"Q4_1", 32, 20, DTYPE_OTHER, WEIGHT_AFFINE, 4, 32, BLOCK_MINIMUMS, unpack_q4_1},
        [6] = {"Q5_0", 32, 22, DTYPE_OTHER, WEIGHT_AFFINE, 5, 32, BLOCK_CENTRED, unpack_q5_0},
        [7] = {"Q5_1", 32, 24, DTYPE_OTHER, WEIGHT_AFFINE, 5, 32, BLOCK_MINIMUMS, unpack_q5_1},
        [8] = {"Q8_0", 32, 34, DTYPE_OTHER, WEIGHT_AFFINE, 8, 32, BLOCK_CENTRED, unpack_q8_0},
        [10] = {"Q2_K", 256, 84, DTYPE_OTHER, WEIGHT_AFFINE, 2, 16, BLOCK_MINIMUMS, unpack_q2_k},
        [11] = {"Q3_K", 256, 110, DTYPE_OTHER, WEIGHT_AFFINE, 3, 16, BLOCK_CENTRED, unpack_q3_k},
        [12] = {"Q4_K", 256, 144, DTYPE_OTHER, WEIGHT_AFFINE, 4, 32, BLOCK_MINIMUMS, unpack_q4_k},
        [13] = {"Q5_K", 256, 176, DTYPE_OTHER, WEIGHT_AFFINE, 5, 32, BLOCK_MINIMUMS, unpack_q5_k},
        [14] = {"Q6_K", 256, 210, DTYPE_OTHER, WEIGHT_AFFINE, 6, 16, BLOCK_CENTRED, unpack_q6_k},
        [20] = {"IQ4_NL", 32, 18, DTYPE_OTHER, WEIGHT_AFFINE, 4, 32, BLOCK_IQ4, unpack_q4_0},
        [23] = {"IQ4_XS", 256, 136, DTYPE_OTHER, WEIGHT_AFFINE, 4, 32, BLOCK_IQ4, unpack_iq4_xs},
        [39] = {"MXFP4", 32, 17, DTYPE_OTHER, WEIGHT_E2M1, 4, 32, BLOCK_CENTRED, unpack_mxfp4},
        /* The rest are here to be refused by name. */
        [9].name = "Q8_1",
        [15].name = "Q8_K",
        [16].name = "IQ2_XXS",
        [17].name = "IQ2_XS",
        [18].name = "IQ3_XXS",
        [19].name = "IQ1_S",
        [21].name = "IQ3_S",
        [22].name = "IQ2_S",
        [24].name = "I8",
        [25].name = "I16",
        [26].name = "I32",
        [27].name = "I64",
        [28].name = "F64",
        [29].name = "IQ1_M",
        [34].name = "TQ1_0",
        [35].name = "TQ2_0",
        [40].name = "NVFP4",
        [41].name = "Q1_0",
        [42].name = "Q2_0",
        [43].name = "F8_E4M3",
    };
    return number < COUNT(formats) && formats[number].name ? &formats[number] : NULL;
}

/* ---- Reading ---- */

void blocks_read_group(const weight *w, size_t row, size_t col, block_group *out) {
    const block_format *f = w->blocks;
    const size_t at = tensor_stored_index(&w->values, row * w->cols + col), shift = (size_t)__builtin_ctzl(f->values);
    f->unpack(w->values.data + (at >> shift) * f->bytes, (at & (f->values - 1)) / BLOCK_GROUP, out);
}

/* A group as codes * scale + bias, with the factors of each half. */
typedef struct {
    block_group stored;
    float scales[2], biases[2];
} affine_group;

static void read_affine(const weight *w, size_t row, size_t col, affine_group *out) {
    const block_format *f = w->blocks;
    block_group *g = &out->stored;
    blocks_read_group(w, row, col, g);
    for (size_t i = 0; f->codes == BLOCK_IQ4 && i < BLOCK_GROUP; i++) g->codes[i] = iq4_levels[g->codes[i]];
    const int zero = f->format == WEIGHT_E2M1 ? 0 : f->codes == BLOCK_IQ4 ? 128 : 1 << (f->bits - 1);
    for (size_t half = 0; half < 2; half++) {
        out->scales[half] = g->d * (float)g->scales[half];
        out->biases[half] =
            f->codes == BLOCK_MINIMUMS ? -g->dmin * (float)g->minimums[half] : (float)-zero * out->scales[half];
    }
}

static void dequantize(const affine_group *restrict g, weight_format format, float *restrict out) {
    if (format == WEIGHT_E2M1) {
        for (size_t i = 0; i < BLOCK_GROUP; i++) out[i] = g->scales[0] * e2m1_to_f32(g->stored.codes[i]);
        return;
    }
    for (size_t half = 0; half < 2; half++)
        for (size_t i = half * HALF; i < (half + 1) * HALF; i++)
            out[i] = g->scales[half] * (float)g->stored.codes[i] + g->biases[half];
}

void blocks_read_floats(const weight *w, size_t row, size_t col, size_t count, float *out) {
    for (size_t i = 0; i < count; i += BLOCK_GROUP) {
        affine_group g;
        read_affine(w, row, col + i, &g);
        dequantize(&g, w->format, out + i);
    }
}

void blocks_read_packed(const weight *w, size_t row, size_t rows, void *out, float *scales, float *biases) {
    const size_t groups = w->cols / BLOCK_GROUP, bits = w->blocks->bits;
    for (size_t i = 0; i < rows * groups; i++) {
        affine_group g;
        read_affine(w, row + i / groups, i % groups * BLOCK_GROUP, &g);
        affine_pack(g.stored.codes, BLOCK_GROUP, bits, (uint8_t *)out + i * BLOCK_GROUP * bits / 8);
        memcpy(scales + 2 * i, g.scales, sizeof g.scales);
        memcpy(biases + 2 * i, g.biases, sizeof g.biases);
    }
}

/* Gives both halves one scale that f16 holds, and 8-bit codes around 128. Their steps are about a quarter of those of
 * Q6_K's coarser half. */
static void join_halves(affine_group *g) {
    float values[BLOCK_GROUP];
    dequantize(g, WEIGHT_AFFINE, values);
    uint32_t peak = 0; /* the bits of magnitudes are ordered as they are, and integers vectorize */
    for (size_t i = 0; i < BLOCK_GROUP; i++) {
        const uint32_t size = f32_to_bits(values[i]) & INT32_MAX;
        peak = size > peak ? size : peak;
    }
    /* One step of the smallest f16 values is added, so that rounding one of those down clips nothing. */
    const float scale = f16_to_f32(f32_to_f16(f32_from_bits(peak) / 127 + 0x1p-24f)), inverse = 1 / scale;
    for (size_t i = 0; i < BLOCK_GROUP; i++) /* adding 2^23 leaves the nearest integer in the low bits */
        g->stored.codes[i] = (uint8_t)f32_to_bits(values[i] * inverse + (0x1p23f + 128));
    g->scales[0] = scale;
    g->biases[0] = -128 * scale;
}

void blocks_read_codes(const weight *w, size_t row, size_t col, size_t count, uint8_t *codes, float *scales,
                       float *biases) {
    for (size_t i = 0; i < count / BLOCK_GROUP; i++) {
        affine_group g;
        read_affine(w, row, col + i * BLOCK_GROUP, &g);
        if (w->blocks->group < BLOCK_GROUP) join_halves(&g);
        memcpy(codes + i * BLOCK_GROUP, g.stored.codes, BLOCK_GROUP);
        scales[i] = g.scales[0];
        biases[i] = g.biases[0];
    }
}
