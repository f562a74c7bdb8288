#include "runtime/model/patch_embedder.h"

#include <math.h>
#include <stdlib.h>

#include "base/carver.h"
#include "base/size.h"
#include "runtime/model/vision.h"

static const double layer_norm_epsilon = 1e-5; /* torch's default, which no config states */

typedef struct {
    void *x, *y; /* activations: either GEMM's input and output */
    size_t widest, bytes;
} workspace;

static workspace lay_out(const vision_tower *t, const backend *be, char *memory) {
    carver c = {.memory = memory, .alignment = BACKEND_ALIGNMENT};
    workspace w = {.widest = size_max(size_max(t->embedder.dense->cols, t->projection->cols), t->projection->rows)};
    w.x = carve(&c, t->format.budget.most_tokens * w.widest * be->activation_bytes);
    w.y = carve(&c, t->format.budget.most_tokens * w.widest * be->activation_bytes);
    w.bytes = c.bytes;
    return w;
}

size_t patch_embedder_workspace_bytes(const vision_tower *t, const backend *be) { return lay_out(t, be, NULL).bytes; }

gesso_status patch_embedder_load(vision_tower *t, gesso_error *err) {
    const size_t count = t->format.budget.most_tokens * 2 * t->projection->cols;
    if (!(t->embedder.positions = calloc(count, sizeof(float)))) return error_no_memory(err);
    tensor_read_floats(&t->embedder.stored_positions, 0, count, t->embedder.positions);
    return GESSO_OK;
}

static void apply_layer_norm(layer_norm_weights norm, float *x) {
    const size_t width = norm.weight->length;
    double mean = 0, variance = 0;
    for (size_t i = 0; i < width; i++) mean += x[i];
    mean /= (double)width;
    for (size_t i = 0; i < width; i++) variance += (x[i] - mean) * (x[i] - mean);
    const double gain = 1 / sqrt(variance / (double)width + layer_norm_epsilon);
    for (size_t i = 0; i < width; i++) x[i] = (float)((x[i] - mean) * gain) * norm.weight->host[i] + norm.bias->host[i];
}

static void apply_rms_norm(float *x, size_t width, float epsilon) {
    double squares = 0;
    for (size_t i = 0; i < width; i++) squares += (double)x[i] * x[i];
    const float gain = (float)(1 / sqrt(squares / (double)width + epsilon));
    for (size_t i = 0; i < width; i++) x[i] *= gain;
}

static void issue_linear(backend *be, const batch *work, void *context) {
    (void)work;
    be->ops->linear(be, context);
}

static dtype activation_type(const backend *be) {
    return be->activation_bytes == sizeof(float) ? DTYPE_F32 : DTYPE_BF16;
}

/* w->y = x m^T. The host's `x` is overwritten. */
static gesso_status multiply(backend *be, const workspace *w, const matrix *m, float *x, size_t rows,
                             gesso_error *err) {
    floats_narrow(x, rows * m->cols, activation_type(be), x);
    TRY(be->ops->upload(be, w->x, x, rows * m->cols * be->activation_bytes, err));
    span all = {.mask = MASK_BIDIRECTIONAL, .rows = rows};
    batch work = {.spans = &all, .count = 1, .rows = rows};
    return be->ops->run(be, &work, issue_linear, &(linear_op){.w = m, .rows = rows, .x = w->x, .y = w->y}, err);
}

static void cut_patches(const bitmap *b, size_t side, float *out) {
    for (size_t top = 0; top < b->height; top += side)
        for (size_t left = 0; left < b->width; left += side)
            for (size_t line = top; line < top + side; line++)
                for (size_t i = 0; i < side * CHANNELS; i++)
                    *out++ = (float)b->rgb[(line * b->width + left) * CHANNELS + i] / 255;
}

/* `x` and `received` each have room for the widest rows. */
static gesso_status embed(const vision_tower *t, const workspace *w, const image *picture, float *x, void *received,
                          gesso_error *err) {
    const patch_embedder *e = &t->embedder;
    backend *be = t->be;
    const size_t rows = picture->tokens, hidden = t->projection->cols, side = t->format.budget.patch;
    cut_patches(&picture->pixels, side, x);
    for (size_t row = 0; row < rows; row++) apply_layer_norm(e->patch_norm, x + row * e->dense->cols);
    TRY(multiply(be, w, e->dense, x, rows, err));

    TRY(be->ops->download(be, received, w->y, rows * hidden * be->activation_bytes, err));
    tensor_read_floats(&(tensor){.type = activation_type(be), .data = received, .unmapped = true}, 0, rows * hidden, x);
    float *token = x;
    for (size_t line = 0; line < picture->pixels.height / side; line++)
        for (size_t column = 0; column < picture->pixels.width / side; column++, token += hidden) {
            const float *of_column = e->positions + column * 2 * hidden;
            const float *of_line = e->positions + (line * 2 + 1) * hidden;
            apply_layer_norm(e->dense_norm, token);
            for (size_t i = 0; i < hidden; i++) token[i] += of_column[i] + of_line[i];
            apply_layer_norm(e->position_norm, token);
            apply_rms_norm(token, hidden, t->program.epsilon);
        }
    return multiply(be, w, t->projection, x, rows, err);
}

gesso_status patch_embedder_encode(const vision_tower *t, const image *picture, const void **features,
                                   gesso_error *err) {
    const workspace w = lay_out(t, t->be, t->program.workspace);
    const size_t floats = picture->tokens * w.widest;
    float *host = calloc(2 * floats, sizeof *host);
    if (!host) return error_no_memory(err);
    const gesso_status status = embed(t, &w, picture, host, host + floats, err);
    free(host);
    *features = w.y;
    return status;
}
