/* How a panel, which is PANEL rows of a matrix, lies in memory.
 *
 * A panel of floats is [depth, PANEL], and one of 16-bit integers [depth / 2, PANEL, 2] and then float32 scales
 * [PANEL].
 *
 * A panel of codes keeps them at their stored width. It is a run of stripes of STRIPE columns, of which the last may be
 * shorter. A stripe has its factors, group by group, and then its codes, unit by unit.
 *
 * A unit is 32 columns, in 32-bit words [bits, PANEL]. Byte i of each of a row's words holds bits of the columns i,
 * 4 + i, 8 + i and so on. So shifts and masks turn them into quads, words of four adjacent codes, and a vector of quads
 * feeds a dot-product instruction, a weight row a lane.
 *
 * A group's factors are floats: scales [PANEL], and with a biased kind biases [PANEL]. GGUF's K-quants have bytes there
 * instead, a scale plus 128 and a minimum, or with CODES_2_BY_16 both as the nibbles of one byte. Before each
 * super-block of groups are then the float16 numbers that multiply those: d [PANEL], and with a biased kind -dmin
 * [PANEL]. */
#pragma once

#include "base/float16.h"
#include "base/size.h"
#include "runtime/checkpoint/gguf_blocks.h"

enum { PANEL = 32, UNIT = 32, STRIPE = 256, WORD_STRIDE = PANEL * sizeof(uint32_t) };

/* Twice each E2M1 value, plus 16. */
static const uint8_t e2m1_levels[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

/* A code's level is the code itself, or what it looks up. A weight is scale * level + bias if the kind is biased, and
 * else scale * (level - the middle level). A block is the columns whose products are added as integers.
 *    name              bits, of a level, block, biased, table */
#define CODE_KINDS(X)                                                                                                  \
    X(CODES_2, 2, 2, 32, true, NULL)                                                                                   \
    X(CODES_3, 3, 3, 32, true, NULL)                                                                                   \
    X(CODES_4, 4, 4, 32, true, NULL)                                                                                   \
    X(CODES_5, 5, 5, 32, true, NULL)                                                                                   \
    X(CODES_6, 6, 6, 16, true, NULL)                                                                                   \
    X(CODES_8, 8, 8, 32, true, NULL)                                                                                   \
    X(CODES_2_BY_16, 2, 2, 16, true, NULL)                                                                             \
    X(CODES_3_CENTRED, 3, 3, 16, false, NULL)                                                                          \
    X(CODES_4_CENTRED, 4, 4, 32, false, NULL)                                                                          \
    X(CODES_5_CENTRED, 5, 5, 32, false, NULL)                                                                          \
    X(CODES_6_CENTRED, 6, 6, 16, false, NULL)                                                                          \
    X(CODES_8_CENTRED, 8, 8, 32, false, NULL)                                                                          \
    X(CODES_IQ4, 4, 8, 32, false, iq4_levels)                                                                          \
    X(CODES_E2M1, 4, 5, 32, false, e2m1_levels)                                                                        \
    X(CODES_E2M1_BY_16, 4, 5, 16, false, e2m1_levels)

#define KIND_NAME(name, ...) name,
typedef enum { CODES_NONE, CODE_KINDS(KIND_NAME) CODE_KIND_END } code_kind;

#define KIND_ROW(name, ...) [name] = {__VA_ARGS__},
static const struct {
    size_t bits, level_bits, block;
    bool biased;
    const uint8_t *levels;
} code_kinds[] = {CODE_KINDS(KIND_ROW)};

/* Kernels call these with constants, and count on their being folded. */
#define FOLDED static inline __attribute__((always_inline))

FOLDED size_t code_bits(code_kind kind) { return code_kinds[kind].bits; }
FOLDED size_t level_bits(code_kind kind) { return code_kinds[kind].level_bits; }
FOLDED size_t block_length(code_kind kind) { return code_kinds[kind].block; }
FOLDED bool is_biased(code_kind kind) { return code_kinds[kind].biased; }
/* What kernels take off each level. Wide biased levels are centred too, so that their products have fewer bits. */
FOLDED float code_centre(code_kind kind) {
    return is_biased(kind) && level_bits(kind) <= 4 ? 0 : (float)(1 << level_bits(kind) >> 1);
}

/* Some bits of a quad: each byte's `mask`, after the unit's `word` is shifted right. */
typedef struct {
    size_t word;
    uint32_t shift, mask;
} code_piece;

enum { MOST_PIECES = 3 };

/* Each byte of a unit's words holds as many whole codes as fit. The other codes are cut up, to fill the bits above. */
FOLDED code_piece piece_of(size_t bits, size_t quad, size_t piece) {
    const size_t per_byte = 8 / bits, whole = per_byte * bits, spare = 8 - whole;
    if (quad < whole || !spare)
        return (code_piece){quad / per_byte, (uint32_t)(quad % per_byte * bits),
                            piece ? 0 : ((1U << bits) - 1) * 0x01010101};
    const size_t first = (quad - whole) * bits, word = first / spare + piece;
    const size_t low = size_max(first, word * spare), high = size_min(first + bits, (word + 1) * spare);
    if (low >= high) return (code_piece){0};
    return (code_piece){word, (uint32_t)(whole + first - word * spare),
                        (((1U << (high - low)) - 1) << (low - first)) * 0x01010101};
}

typedef struct {
    code_kind codes;
    size_t group;
    size_t super; /* the columns of a K-quant's super-block; else 0 */
    dtype type;   /* of the floats, or of the factors */
    bool int16;   /* in place of floats */
} panel_format;

static inline size_t group_factors(code_kind kind) { return is_biased(kind) ? 2 : 1; }
static inline size_t super_bytes(panel_format f) { return group_factors(f.codes) * PANEL * dtype_bytes(DTYPE_F16); }

static inline size_t group_bytes(panel_format f) {
    if (f.codes == CODES_2_BY_16) return PANEL;
    return group_factors(f.codes) * PANEL * (f.super ? 1 : dtype_bytes(f.type));
}

/* For some columns from the start of a stripe. Groups and super-blocks are powers of two. */
static inline size_t factor_bytes(panel_format f, size_t columns) {
    const size_t supers = f.super ? (columns + f.super - 1) >> __builtin_ctzl(f.super) : 0;
    return supers * super_bytes(f) + (columns >> __builtin_ctzl(f.group)) * group_bytes(f);
}

FOLDED size_t unit_bytes(code_kind kind) { return code_bits(kind) * WORD_STRIDE; }

/* Of a row of 16-bit integers, and its scale. */
static inline size_t int16_row_bytes(size_t count) { return count * sizeof(int16_t) + sizeof(float); }

/* A depth of codes is rounded up to whole units. */
static inline size_t panel_bytes(panel_format f, size_t depth) {
    if (f.int16) return PANEL * int16_row_bytes(depth);
    if (!f.codes) return depth * PANEL * dtype_bytes(f.type);
    return factor_bytes(f, round_up(depth, UNIT)) + div_up(depth, UNIT) * unit_bytes(f.codes);
}

static inline float panel_float(const unsigned char *values, dtype type, size_t index) {
    if (type == DTYPE_F32) return ((const float *)values)[index];
    const uint16_t half = ((const uint16_t *)values)[index];
    return type == DTYPE_BF16 ? bf16_to_f32(half) : f16_to_f32(half);
}
