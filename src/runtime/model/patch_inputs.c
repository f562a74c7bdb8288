#include "runtime/model/patch_inputs.h"

#include <math.h>
#include <stdlib.h>

#include "base/size.h"
#include "runtime/model/plan.h"
#include "runtime/model/vision.h"

typedef struct {
    size_t line, column, lines, columns;
} patch_place;

static patch_place place_of(const image *picture, size_t pool, size_t row) {
    const size_t token = row / (pool * pool), inside = row % (pool * pool);
    return (patch_place){token / picture->across * pool + inside / pool, token % picture->across * pool + inside % pool,
                         picture->tokens / picture->across * pool, picture->across * pool};
}

static void write_values(const patch_inputs *p, const bitmap *b, size_t side, patch_place at, float *out) {
    const size_t area = side * side;
    for (size_t pixel = 0; pixel < area; pixel++) {
        const uint8_t *rgb =
            b->rgb + ((at.line * side + pixel / side) * b->width + at.column * side + pixel % side) * CHANNELS;
        for (size_t c = 0; c < CHANNELS; c++)
            for (size_t frame = 0; frame < p->frames; frame++)
                out[p->channels_last ? (frame * area + pixel) * CHANNELS + c : (c * p->frames + frame) * area + pixel] =
                    (float)rgb[c] * (2.0f / 255) - 1;
    }
}

/* Where a patch falls between two of the table's places, with the corners aligned. */
typedef struct {
    size_t low, high;
    float share; /* of the higher */
} blend;

static blend blend_at(size_t place, size_t count, size_t side) {
    const float at = count > 1 ? (float)(place * (side - 1)) / (float)(count - 1) : 0;
    return (blend){(size_t)at, size_min((size_t)at + 1, side - 1), at - floorf(at)};
}

static void write_position(const patch_inputs *p, size_t hidden, patch_place at, float *out) {
    const size_t side = p->table_side;
    const blend y = blend_at(at.line, at.lines, side), x = blend_at(at.column, at.columns, side);
    const float *upper = p->positions->host + y.low * side * hidden,
                *lower = p->positions->host + y.high * side * hidden;
    for (size_t i = 0, left = x.low * hidden, right = x.high * hidden; i < hidden; i++)
        out[i] = (1 - y.share) * ((1 - x.share) * upper[left + i] + x.share * upper[right + i]) +
                 y.share * ((1 - x.share) * lower[left + i] + x.share * lower[right + i]);
}

static void write_rotations(const vector *frequencies, patch_place at, float *out) {
    const size_t count = frequencies->length;
    for (size_t i = 0; i < count; i++) {
        sincosf((float)at.line * frequencies->host[i], &out[2 * count + i], &out[i]);
        sincosf((float)at.column * frequencies->host[i], &out[3 * count + i], &out[count + i]);
    }
}

gesso_status patch_inputs_write(const vision_tower *t, const image *picture, gesso_error *err) {
    const patch_inputs *p = &t->inputs;
    backend *be = t->be;
    const size_t side = t->format.budget.patch, pool = t->format.budget.pool, rows = picture->tokens * pool * pool;
    const size_t width = CHANNELS * p->frames * side * side,
                 hidden = p->positions->length / (p->table_side * p->table_side);
    const size_t head_dim = 4 * p->frequencies->length;
    float *values = calloc(rows, (width + hidden + head_dim) * sizeof *values);
    if (!values) return error_no_memory(err);
    float *positions = values + rows * width, *rotations = positions + rows * hidden;
    for (size_t row = 0; row < rows; row++) {
        const patch_place at = place_of(picture, pool, row);
        write_values(p, &picture->pixels, side, at, values + row * width);
        write_position(p, hidden, at, positions + row * hidden);
        write_rotations(p->frequencies, at, rotations + row * head_dim);
    }
    floats_narrow(values, rows * width, be->activation_bytes == sizeof(float) ? DTYPE_F32 : DTYPE_BF16, values);
    const exec_plan *plan = t->program.plan;
    gesso_status status = be->ops->upload(be, plan->input, values, rows * width * be->activation_bytes, err);
    if (status == GESSO_OK) status = be->ops->upload(be, plan->stream, positions, rows * hidden * sizeof(float), err);
    if (status == GESSO_OK)
        status = be->ops->upload(be, (void *)p->rotations->data, rotations, rows * head_dim * sizeof(float), err);
    free(values);
    return status;
}
