#include "checkpoint/weight.h"

#include "base/size.h"

enum { RUN = 1024, SMALLEST_GROUP = 32 }; /* rows are read in runs of RUN values, a multiple of every group */

static dtype float_type(const weight *w) { return w->format == WEIGHT_AFFINE ? w->scales.type : w->values.type; }

weight_stack weight_stack_of(weight *parts, size_t count) {
    weight_stack stack = {.parts = parts,
                          .part_count = count,
                          .cols = parts->cols,
                          .format = parts->format,
                          .group = parts->group,
                          .type = float_type(parts)};
    for (const weight *part = parts; part < parts + count; part++) {
        stack.rows += part->rows;
        stack.bits = size_max(stack.bits, part->bits);
        stack.group = size_min(stack.group, part->group);
        if (part->format != parts->format) stack.format = WEIGHT_FLOAT;
        if (part->format != parts->format || float_type(part) != stack.type) stack.type = DTYPE_F32;
    }
    return stack;
}

const weight *weight_stack_find(const weight_stack *stack, size_t *row) {
    const weight *part = stack->parts;
    for (; *row >= part->rows; part++) *row -= part->rows;
    *row += part->first_row;
    return part;
}

/* `first` counts values from the start of the stored matrix; it and `count` are multiples of the group. */
static void read_codes(const weight *w, size_t first, size_t count, uint8_t *restrict codes) {
    uint32_t words[RUN / 4 + 1];
    const size_t bits = w->bits, word_count = count * bits / 32;
    tensor_read(&w->values, first * bits / 32, word_count, words);
    words[word_count] = 0;
    const uint8_t *bytes = (const uint8_t *)words;
    if (bits == 8) {
        for (size_t i = 0; i < count; i++) codes[i] = bytes[i];
    } else if (bits == 4) {
        for (size_t i = 0; i < count / 2; i++) {
            codes[2 * i] = bytes[i] & 15;
            codes[2 * i + 1] = bytes[i] >> 4;
        }
    } else {
        for (size_t i = 0, bit = 0; i < count; i++, bit += bits)
            codes[i] = (uint8_t)((bytes[bit / 8] | bytes[bit / 8 + 1] << 8) >> bit % 8 & ((1 << bits) - 1));
    }
}

void weight_stack_read_floats(const weight_stack *stack, size_t row, float *out) {
    const weight *w = weight_stack_find(stack, &row);
    if (w->format == WEIGHT_FLOAT) {
        tensor_read_floats(&w->values, row * w->cols, w->cols, out);
        return;
    }
    uint8_t codes[RUN];
    float scales[RUN / SMALLEST_GROUP], biases[RUN / SMALLEST_GROUP];
    for (size_t col = 0; col < w->cols; col += RUN) {
        const size_t first = row * w->cols + col, count = size_min(RUN, w->cols - col), groups = count / w->group;
        read_codes(w, first, count, codes);
        tensor_read_floats(&w->scales, first / w->group, groups, scales);
        tensor_read_floats(&w->biases, first / w->group, groups, biases);
        for (size_t g = 0; g < groups; g++)
            for (size_t i = g * w->group; i < (g + 1) * w->group; i++)
                out[col + i] = scales[g] * (float)codes[i] + biases[g];
    }
}

/* Reads a row's scales or biases, each repeated to suit groups that are `repeat` times smaller. */
static void read_group_values(const tensor *t, size_t row, size_t groups, size_t repeat, float *out) {
    tensor_read_floats(t, row * groups, groups, out);
    if (repeat > 1)
        for (size_t i = groups * repeat; i--;) out[i] = out[i / repeat];
}

void weight_stack_read_codes(const weight_stack *stack, size_t row, uint8_t *codes, float *scales, float *biases) {
    const weight *w = weight_stack_find(stack, &row);
    for (size_t col = 0; col < w->cols; col += RUN)
        read_codes(w, row * w->cols + col, size_min(RUN, w->cols - col), codes + col);
    read_group_values(&w->scales, row, w->cols / w->group, w->group / stack->group, scales);
    read_group_values(&w->biases, row, w->cols / w->group, w->group / stack->group, biases);
}

void weight_stack_release(const weight_stack *stack, size_t first_row, size_t rows) {
    for (size_t run; rows; first_row += run, rows -= run) {
        size_t row = first_row;
        const weight *w = weight_stack_find(stack, &row);
        run = size_min(rows, w->first_row + w->rows - row);
        if (w->format == WEIGHT_FLOAT) {
            tensor_release(&w->values, row * w->cols, run * w->cols);
            continue;
        }
        const size_t words = w->cols * w->bits / 32, groups = w->cols / w->group;
        tensor_release(&w->values, row * words, run * words);
        tensor_release(&w->scales, row * groups, run * groups);
        tensor_release(&w->biases, row * groups, run * groups);
    }
}
