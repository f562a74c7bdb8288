#include "runtime/checkpoint/weight.h"

#include "base/minifloat.h"
#include "base/size.h"
#include "runtime/checkpoint/affine.h"
#include "runtime/checkpoint/gguf_blocks.h"
#include "runtime/checkpoint/gptq.h"

enum { RUN = 1024, WIDEST_GROUP = 128 }; /* rows are read in runs of RUN values, a multiple of every group */

size_t weight_group(const weight *w) {
    const size_t both = w->cols | w->scales.block_cols | WIDEST_GROUP;
    return both & -both; /* the largest power of two that divides them all */
}

size_t weight_row_elements(const weight *w) {
    if (w->blocks) return w->cols / w->blocks->values * w->blocks->bytes;
    if (w->packing) return w->cols * gptq_stored_bits(w) / 32;
    return weight_packed_bytes(w) / dtype_bytes(w->values.type);
}

/* The type that holds the values, or the scales and biases, exactly. The factors of a K-quant are an f16 times a small
 * integer, and are rounded to f16. */
static dtype float_type(const weight *w) {
    if (w->format == WEIGHT_FLOAT) return w->values.type;
    if (w->blocks) return DTYPE_F16;
    return w->bias == BIAS_STORED || w->bias == BIAS_CENTRE ? w->scales.values.type : DTYPE_F32;
}

weight_stack weight_stack_of(weight *parts, size_t count) {
    weight_stack stack = {.parts = parts,
                          .part_count = count,
                          .cols = parts->cols,
                          .format = parts->format,
                          .group = WIDEST_GROUP,
                          .type = float_type(parts)};
    bool tiles = true, has_blocks = false;
    for (const weight *part = parts; part < parts + count; part++) {
        stack.rows += part->rows;
        stack.bits = size_max(stack.bits, part->bits);
        stack.group = size_min(stack.group, weight_group(part));
        if (float_type(part) != stack.type) stack.type = DTYPE_F32;
        tiles = tiles && part->format == parts->format;
        has_blocks = has_blocks || part->blocks;
    }
    if (!tiles || (stack.bits && stack.group < (stack.format == WEIGHT_E2M1 ? 16 : 32))) {
        stack.format = WEIGHT_FLOAT;
        stack.type = has_blocks ? DTYPE_F16 : DTYPE_F32;
    }
    return stack;
}

const weight *weight_stack_find(const weight_stack *stack, size_t *row) {
    const weight *part = stack->parts;
    for (; *row >= part->rows; part++) *row -= part->rows;
    *row += part->first_row;
    return part;
}

/* ---- Codes ---- */

static unsigned code_at(const uint8_t *bytes, size_t bit, size_t bits) {
    return (unsigned)(bytes[bit / 8] | bytes[bit / 8 + 1] << 8) >> bit % 8 & ((1U << bits) - 1);
}

/* `col` is a multiple of RUN, and `count` at most that. */
static void read_codes(const weight *w, size_t row, size_t col, size_t count, uint8_t *restrict codes) {
    if (w->packing) {
        gptq_read_codes(w, row, col, count, codes);
        return;
    }
    uint32_t words[RUN / 4 + 1];
    uint8_t *bytes = (uint8_t *)words;
    const size_t bits = w->bits, element_bits = 8 * dtype_bytes(w->values.type);
    tensor_read(&w->values, (row * w->cols + col) * bits / element_bits, count * bits / element_bits, words);
    bytes[count * bits / 8] = 0;
    if (bits == 8) {
        memcpy(codes, bytes, count);
    } else if (bits == 4) {
        for (size_t i = 0; i < count / 2; i++) {
            codes[2 * i] = bytes[i] & 15;
            codes[2 * i + 1] = bytes[i] >> 4;
        }
    } else {
        for (size_t i = 0; i < count; i++) codes[i] = (uint8_t)code_at(bytes, i * bits, bits);
    }
}

/* ---- Scales and biases ---- */

static size_t grid_row(const block_grid *grid, size_t row) {
    return row / grid->expert_rows * grid->expert_stride + row % grid->expert_rows / grid->block_rows * grid->across;
}

/* out [count]: the numbers in `values`, which lie as the grid says, of consecutive groups from column `col` on. */
static void read_grid(const block_grid *grid, const tensor *values, size_t row, size_t col, size_t group, size_t count,
                      float *out) {
    const size_t first = col / grid->block_cols, last = (col + (count - 1) * group) / grid->block_cols;
    tensor_read_floats(values, grid_row(grid, row) + first, last - first + 1, out);
    if (grid->block_cols != group)
        for (size_t i = count; i--;) out[i] = out[(col + i * group) / grid->block_cols - first];
}

static float zero_point(const weight *w, size_t row, size_t col) {
    const block_grid *grid = &w->scales;
    const size_t words_down = div_up(grid->expert_rows * w->bits, 32), bit = row % grid->expert_rows * w->bits;
    const size_t at = (row / grid->expert_rows * words_down + bit / 32) * grid->across + col / grid->block_cols;
    uint32_t words[2] = {0};
    tensor_read(&w->biases, at, 1, words);
    if (bit % 32 + w->bits > 32) tensor_read(&w->biases, at + grid->across, 1, words + 1);
    return (float)code_at((const uint8_t *)words, bit % 32, w->bits);
}

static void read_factors(const weight *w, size_t row, size_t col, size_t group, size_t count, float *scales,
                         float *biases) {
    if (w->packing) {
        gptq_read_factors(w, row, col, group, count, scales, biases);
        return;
    }
    read_grid(&w->scales, &w->scales.values, row, col, group, count, scales);
    if (w->global.block_rows) {
        float global;
        tensor_read_floats(&w->global.values, grid_row(&w->global, row), 1, &global);
        global = w->global_divides ? 1 / global : global * w->global_gain;
        for (size_t i = 0; i < count; i++) scales[i] *= global;
    }
    if (w->bias == BIAS_STORED) {
        read_grid(&w->scales, &w->biases, row, col, group, count, biases);
        return;
    }
    const float centre = w->bias == BIAS_CENTRE ? (float)(1 << (w->bits - 1)) : 0;
    for (size_t i = 0; i < count; i++)
        biases[i] = -scales[i] * (w->bias == BIAS_ZERO_POINTS ? zero_point(w, row, col + i * group) : centre);
}

/* Codes of 8 bits, with their factors, for columns whose stored groups are scattered. `count` is at most RUN. */
static void gather_groups(const weight *w, size_t row, size_t col, size_t count, size_t group, uint8_t *codes,
                          float *scales, float *biases) {
    float values[RUN];
    gptq_read_scattered(w, row, col, count, values);
    for (size_t i = 0; i < count; i += group) {
        const affine_factors f = affine_quantize(values + i, group, 8, codes + i);
        scales[(col + i) / group] = f.scale;
        biases[(col + i) / group] = f.bias;
    }
}

/* For a row whose codes are not stored as one stream. */
static void pack_row(const weight *w, size_t row, uint8_t *out, float *scales, float *biases) {
    uint8_t codes[RUN];
    for (size_t col = 0; col < w->cols; col += RUN) {
        const size_t count = size_min(RUN, w->cols - col);
        if (w->blocks)
            blocks_read_codes(w, row, col, count, codes, scales + col / BLOCK_GROUP, biases + col / BLOCK_GROUP);
        else if (w->scattered.of_columns)
            gather_groups(w, row, col, count, weight_group(w), codes, scales, biases);
        else
            read_codes(w, row, col, count, codes);
        affine_pack(codes, count, w->bits, out + col * w->bits / 8);
    }
}

void weight_read_packed(const weight *w, size_t row, size_t rows, void *out, float *scales, float *biases) {
    const size_t group = weight_group(w), groups = w->cols / group, length = weight_row_elements(w);
    const bool as_stored = !w->blocks && !w->packing;
    if (as_stored) tensor_read(&w->values, row * length, rows * length, out);
    for (size_t i = 0; w->format != WEIGHT_FLOAT && i < rows; i++, scales += groups, biases += groups) {
        if (!as_stored) pack_row(w, row + i, (uint8_t *)out + i * weight_packed_bytes(w), scales, biases);
        if (!w->blocks && !w->scattered.of_columns) read_factors(w, row + i, 0, group, groups, scales, biases);
    }
}

/* ---- Rows of a stack ---- */

static void dequantize(weight_format format, const uint8_t *codes, size_t count, float scale, float bias,
                       float *restrict out) {
    if (format == WEIGHT_AFFINE)
        for (size_t i = 0; i < count; i++) out[i] = scale * (float)codes[i] + bias;
    else if (format == WEIGHT_E2M1)
        for (size_t i = 0; i < count; i++) out[i] = scale * e2m1_to_f32(codes[i]);
    else
        for (size_t i = 0; i < count; i++) out[i] = scale * e4m3_to_f32(codes[i]);
}

void weight_stack_read_floats(const weight_stack *stack, size_t row, float *out) {
    const weight *w = weight_stack_find(stack, &row);
    if (w->format == WEIGHT_FLOAT) {
        tensor_read_floats(&w->values, row * w->cols, w->cols, out);
        return;
    }
    if (w->blocks) {
        blocks_read_floats(w, row, 0, w->cols, out);
        return;
    }
    if (w->scattered.of_columns) {
        gptq_read_scattered(w, row, 0, w->cols, out);
        return;
    }
    const size_t group = weight_group(w);
    uint8_t codes[RUN];
    float scales[RUN], biases[RUN];
    for (size_t col = 0; col < w->cols; col += RUN) {
        const size_t count = size_min(RUN, w->cols - col), groups = count / group;
        read_codes(w, row, col, count, codes);
        read_factors(w, row, col, group, groups, scales, biases);
        for (size_t g = 0; g < groups; g++)
            dequantize(w->format, codes + g * group, group, scales[g], biases[g], out + col + g * group);
    }
}

void weight_stack_read_codes(const weight_stack *stack, size_t row, uint8_t *codes, float *scales, float *biases) {
    const weight *w = weight_stack_find(stack, &row);
    if (w->blocks) {
        blocks_read_codes(w, row, 0, w->cols, codes, scales, biases);
        return;
    }
    const bool scattered = w->scattered.of_columns;
    for (size_t col = 0; col < w->cols; col += RUN) {
        const size_t count = size_min(RUN, w->cols - col);
        if (scattered)
            gather_groups(w, row, col, count, stack->group, codes + col, scales, biases);
        else
            read_codes(w, row, col, count, codes + col);
    }
    if (!scattered) read_factors(w, row, 0, stack->group, w->cols / stack->group, scales, biases);
}

void weight_stack_release(const weight_stack *stack, size_t first_row, size_t rows) {
    for (size_t run; rows; first_row += run, rows -= run) {
        size_t row = first_row;
        const weight *w = weight_stack_find(stack, &row);
        run = size_min(rows, w->first_row + w->rows - row);
        tensor_release(&w->values, row * weight_row_elements(w), run * weight_row_elements(w));
        if (w->format == WEIGHT_FLOAT || w->blocks) continue;
        const size_t first = grid_row(&w->scales, row), end = grid_row(&w->scales, row + run - 1) + w->scales.across;
        tensor_release(&w->scales.values, first, end - first);
        if (w->bias == BIAS_STORED) tensor_release(&w->biases, first, end - first);
    }
}
