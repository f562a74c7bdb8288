#include "runtime/checkpoint/gptq.h"

#include <string.h>

#include "base/size.h"

static uint32_t word_at(const tensor *t, size_t index) {
    uint32_t word;
    memcpy(&word, t->data + index * sizeof word, sizeof word);
    return word;
}

/* Where a row's code is in a tensor whose words run along the rows. */
typedef struct {
    size_t word, stride, shift;
} row_place;

static row_place place_of(const weight *w, size_t row) {
    const size_t per_word = 32 / gptq_stored_bits(w), own = row % per_word;
    const size_t slot = w->packing == PACKING_AWQ ? own / 2 + own % 2 * (per_word / 2) : own;
    return (row_place){row / per_word, w->scales.expert_rows / per_word, slot * gptq_stored_bits(w)};
}

void gptq_read_codes(const weight *w, size_t row, size_t col, size_t count, uint8_t *codes) {
    const size_t bits = gptq_stored_bits(w), per_word = 32 / bits;
    const uint32_t mask = (1U << bits) - 1;
    if (w->packing == PACKING_AWQ) {
        const row_place at = place_of(w, row);
        for (size_t i = 0; i < count; i++)
            codes[i] = (uint8_t)(word_at(&w->values, (col + i) * at.stride + at.word) >> at.shift & mask);
        return;
    }
    for (size_t line = col / per_word, end = (col + count) / per_word; line < end; line++) {
        const uint32_t word = word_at(&w->values, line * w->scales.expert_rows + row);
        for (size_t i = 0; i < per_word; i++) *codes++ = (uint8_t)(word >> i * bits & mask);
    }
}

void gptq_read_factors(const weight *w, size_t row, size_t col, size_t group, size_t count, float *scales,
                       float *biases) {
    const row_place at = place_of(w, row);
    const uint32_t mask = (1U << gptq_stored_bits(w)) - 1;
    for (size_t i = 0; i < count; i++) {
        const size_t stored = (col + i * group) / w->scales.block_cols;
        const uint32_t zero = word_at(&w->biases, stored * at.stride + at.word) >> at.shift;
        tensor_read_floats(&w->scales.values, stored * w->scales.expert_rows + row, 1, &scales[i]);
        biases[i] = -scales[i] * (float)((zero + (w->packing == PACKING_GPTQ)) & mask);
    }
}

void gptq_read_scattered(const weight *w, size_t row, size_t col, size_t count, float *out) {
    const size_t groups = w->scales.across;
    float scales[GPTQ_SCATTERED_GROUPS_MAX], biases[GPTQ_SCATTERED_GROUPS_MAX];
    gptq_read_factors(w, row, 0, w->scales.block_cols, groups, scales, biases);
    const tensor of_columns = {.type = DTYPE_U32, .data = w->scattered.of_columns};
    for (size_t run; count; col += run, out += run, count -= run) {
        uint8_t codes[256] = {0};
        uint32_t own[COUNT(codes)];
        run = size_min(count, COUNT(codes));
        gptq_read_codes(w, row, col, run, codes);
        tensor_read(&of_columns, col, run, own);
        for (size_t i = 0; i < run; i++) {
            const size_t group = size_min(own[i], groups - 1); /* the file may change while it is mapped */
            out[i] = scales[group] * (float)codes[i] + biases[group];
        }
    }
}
