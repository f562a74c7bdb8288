#include "runtime/checkpoint/tensor.h"

#include <math.h>

#include "base/file.h"
#include "base/minifloat.h"
#include "base/size.h"

/* A multiply-xorshift hash of the value's number: any range can be made alone, and the loops below vectorize. */
static inline uint32_t random_word(uint64_t seed, size_t index) {
    uint32_t x = (uint32_t)index * 0x9E3779B1U + (uint32_t)seed;
    x = (x ^ x >> 16) * 0x85EBCA6BU ^ (uint32_t)(seed >> 32);
    x = (x ^ x >> 13) * 0xC2B2AE35U;
    return x ^ x >> 16;
}

/* A router's score for an expert is Gaussian with a deviation in proportion to the gain of its row. With this power
 * law and 8 of 84 experts chosen, the busiest expert takes over a third of the rows and the last under 3%. */
static float row_gain(const tensor_recipe *recipe, size_t row) {
    if (recipe->zipf) return powf((float)(row + 1) / (float)recipe->rows, -0.1f); /* see synthetic.c */
    const size_t rank = (row + recipe->seed % recipe->rows) % recipe->rows;
    return rank < recipe->skewed_rows ? powf((float)rank + 1, -0.4f) : 0.01f;
}

static void make_floats(const tensor_recipe *recipe, size_t first, size_t count, bf16 *restrict out) {
    const uint64_t seed = recipe->seed;
    for (size_t run; count; first += run, out += run, count -= run) {
        run = recipe->skewed_rows ? size_min(count, recipe->row_length - first % recipe->row_length) : count;
        const float gain = recipe->skewed_rows ? row_gain(recipe, first / recipe->row_length) : 1;
        const float mean = gain * recipe->mean, step = gain * recipe->spread * 0x1p-31f;
        for (size_t i = 0; i < run; i++)
            out[i] = (bf16)((f32_to_bits(mean + step * (float)(int32_t)random_word(seed, first + i)) + 0x8000) >> 16);
    }
}

static void make_words(uint64_t seed, size_t first, size_t count, uint32_t *out) {
    for (size_t i = 0; i < count; i++) out[i] = random_word(seed, first + i);
}

/* A run of them starts and ends on whole words. */
static void make_bytes(uint64_t seed, size_t first, size_t count, uint8_t *out) {
    for (size_t i = 0; i < count / 4; i++) memcpy(out + 4 * i, &(uint32_t){random_word(seed, first / 4 + i)}, 4);
}

/* Truncates, and takes what is under the least normal value for zero. */
static void make_e4m3(const tensor_recipe *recipe, size_t first, size_t count, uint8_t *restrict out) {
    bf16 wide[256];
    for (size_t run; count; first += run, out += run, count -= run) {
        run = size_min(count, COUNT(wide));
        make_floats(recipe, first, run, wide);
        for (size_t i = 0; i < run; i++) {
            const int size = ((wide[i] & 0x7FFF) >> 4) - (120 << 3);
            out[i] = (uint8_t)((wide[i] >> 8 & 0x80) | (size < 8 ? 0 : size));
        }
    }
}

static void read_reordered(const tensor *t, size_t first, size_t count, unsigned char *out) {
    const size_t each = dtype_bytes(t->type), start = t->order.start, unit = t->order.unit;
    for (size_t run; count; first += run, out += run * each, count -= run) {
        run = size_min(count, first < start ? start - first : unit - (first - start) % unit);
        memcpy(out, t->data + tensor_stored_index(t, first) * each, run * each);
    }
}

static const unsigned char *viewed_at(const tensor *t, size_t index) {
    const tensor_strides *v = &t->view;
    const size_t row = index / v->cols;
    return t->data +
           (row / v->rows * v->matrix_stride + row % v->rows * v->row_stride + index % v->cols * v->col_stride) *
               dtype_bytes(t->type);
}

static void read_viewed(const tensor *t, size_t first, size_t count, unsigned char *out) {
    const size_t each = dtype_bytes(t->type), step = t->view.col_stride * each;
    for (size_t run; count; first += run, out += run * each, count -= run) {
        run = size_min(count, t->view.cols - first % t->view.cols);
        const unsigned char *from = viewed_at(t, first);
        if (step == each)
            memcpy(out, from, run * each);
        else if (each == sizeof(bf16)) /* a constant size is copied with no call */
            for (size_t i = 0; i < run; i++) memcpy(out + i * sizeof(bf16), from + i * step, sizeof(bf16));
        else
            for (size_t i = 0; i < run; i++) memcpy(out + i * each, from + i * step, each);
    }
}

void tensor_read(const tensor *t, size_t first, size_t count, void *out) {
    if (t->view.rows)
        read_viewed(t, first, count, out);
    else if (t->order.unit && t->type != DTYPE_OTHER)
        read_reordered(t, first, count, out);
    else if (t->data)
        memcpy(out, t->data + first * dtype_bytes(t->type), count * dtype_bytes(t->type));
    else if (t->type == DTYPE_U32)
        make_words(t->recipe.seed, first, count, out);
    else if (t->type == DTYPE_E8M0 || (t->type == DTYPE_U8 && t->recipe.mean))
        memset(out, (int)t->recipe.mean, count);
    else if (t->type == DTYPE_U8)
        make_bytes(t->recipe.seed, first, count, out);
    else if (t->type == DTYPE_E4M3)
        make_e4m3(&t->recipe, first, count, out);
    else
        make_floats(&t->recipe, first, count, out);
}

void tensor_read_floats(const tensor *t, size_t first, size_t count, float *out) {
    if (t->type == DTYPE_F32) {
        tensor_read(t, first, count, out);
        return;
    }
    uint16_t halves[256] = {0};
    const uint8_t *bytes = (const uint8_t *)halves;
    for (size_t run; count; first += run, out += run, count -= run) {
        run = size_min(count, COUNT(halves));
        tensor_read(t, first, run, halves);
        if (t->type == DTYPE_BF16)
            for (size_t i = 0; i < run; i++) out[i] = bf16_to_f32(halves[i]);
        else if (t->type == DTYPE_F16)
            for (size_t i = 0; i < run; i++) out[i] = f16_to_f32(halves[i]);
        else if (t->type == DTYPE_E4M3)
            for (size_t i = 0; i < run; i++) out[i] = e4m3_to_f32(bytes[i]);
        else
            for (size_t i = 0; i < run; i++) out[i] = e8m0_to_f32(bytes[i]);
    }
}

void floats_narrow(const float *values, size_t count, dtype type, void *out) {
    if (type == DTYPE_F32) {
        memmove(out, values, count * sizeof *values);
        return;
    }
    uint16_t halves[256];
    for (size_t first = 0; first < count; first += COUNT(halves)) {
        const size_t run = size_min(count - first, COUNT(halves));
        if (type == DTYPE_BF16)
            for (size_t i = 0; i < run; i++) halves[i] = f32_to_bf16(values[first + i]);
        else
            for (size_t i = 0; i < run; i++) halves[i] = f32_to_f16(values[first + i]);
        memcpy((uint16_t *)out + first, halves, run * sizeof *halves);
    }
}

void tensor_release(const tensor *t, size_t first, size_t count) {
    if (!t->data || t->unmapped || !count) return;
    if (!t->view.rows) {
        mapping_release(t->data + first * dtype_bytes(t->type), count * dtype_bytes(t->type));
        return;
    }
    /* Other rows share a view's pages, so those are kept until the range reaches the end of a matrix. */
    const size_t each = t->view.rows * t->view.cols, start = first / each * each, end = (first + count) / each * each;
    if (end > start) mapping_release(viewed_at(t, start), (size_t)(viewed_at(t, end - 1) - viewed_at(t, start)));
}
