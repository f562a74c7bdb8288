/* GGUF's tensor types. A quantized one cuts a row into blocks of 32 or 256 values, each with its own scales.
 * Any number of threads may read at once. */
#pragma once

#include "runtime/checkpoint/weight.h"

enum { BLOCK_GROUP = 32 };

/* 32 values of a block. Each is d * scale * (what its code stands for) - dmin * minimum, with the scale and the minimum
 * of its half. In a type with no minimums, a code stands for its distance from the middle code, 2^(bits - 1). */
typedef struct {
    uint8_t codes[BLOCK_GROUP];
    float d, dmin;              /* of the whole block */
    int scales[2], minimums[2]; /* 1, in a block of 32 */
} block_group;

typedef struct block_format {
    const char *name;
    size_t values, bytes; /* of a block; 0 in a type that gesso does not read */
    dtype type;           /* of a type with no blocks */
    weight_format format;
    size_t bits, group; /* of a code; and how many codes share a scale: 16 or 32 */
    enum { BLOCK_CENTRED, BLOCK_MINIMUMS, BLOCK_IQ4 } codes;
    void (*unpack)(const uint8_t *block, size_t group, block_group *out);
} block_format;

/* What IQ4's codes stand for, plus 128. */
static const uint8_t iq4_levels[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

#define GGUF_TYPES_READ "F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K to Q6_K, IQ4_NL, IQ4_XS and MXFP4"

/* The type with this number in ggml, or NULL. */
const block_format *block_format_of(uint32_t number);

/* For these, `w->blocks` is set, `row` is a stored row, and `col` and `count` are multiples of BLOCK_GROUP. */

void blocks_read_group(const weight *w, size_t row, size_t col, block_group *out);
/* The values, exactly: out [count]. */
void blocks_read_floats(const weight *w, size_t row, size_t col, size_t count, float *out);

/* As weight_read_packed, but exactly: codes of the type's own width, and a scale and a bias for every 16. Not for IQ4.
 */
void blocks_read_packed(const weight *w, size_t row, size_t rows, void *out, float *scales, float *biases);

/* The same weights as other formats have them: codes [count], a byte each;
 * scales and biases [count / BLOCK_GROUP]. IQ4's levels become 8-bit codes, and a type with a scale for each 16 values
 * is quantized again, to 8 bits. */
void blocks_read_codes(const weight *w, size_t row, size_t col, size_t count, uint8_t *codes, float *scales,
                       float *biases);
static inline size_t blocks_code_bits(const block_format *f) {
    return f->group < BLOCK_GROUP || f->codes == BLOCK_IQ4 ? 8 : f->bits;
}
